"""The cases that time `actfuse.attention` against each of SDPA's backends."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import actfuse
from actfuse.dispatch.attention import example_inputs, sdpa
from actfuse.dispatch.selection import plan_for
from actfuse.spec import AttentionSpec
from harness.comparison import Comparison, Impl, Inputs, forward_backward
from harness.machine import Gpu
from harness.results import OURS, Key

BACKENDS = {
    "sdpa-flash": SDPBackend.FLASH_ATTENTION,
    "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "sdpa-cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa-math": SDPBackend.MATH,
}


def _inputs(qkv: Tensor, bias: Tensor | None, dy: Tensor) -> Inputs:
    return Inputs((qkv, bias), [t.requires_grad_() for t in (qkv, bias) if t is not None], dy)


@dataclass(frozen=True)
class AttentionCase:
    """From packed qkv to the projection's input, in bf16. Swin has a trained bias in fp32."""

    batch: int
    tokens: int
    heads: int
    head_width: int
    bias_groups: int = 0  # 0 for no bias; with Swin's shift mask, the windows of one image

    @property
    def key(self) -> Key:
        shape = f"{self.batch}x{self.tokens}x{self.heads}x{self.head_width}"
        return Key("attention", "", "bf16", shape + "+bias" * bool(self.bias_groups))

    @property
    def spec(self) -> AttentionSpec:
        spec = AttentionSpec(self.tokens, self.heads, self.head_width, torch.bfloat16)
        if not self.bias_groups:
            return spec
        return spec._replace(
            bias_dtype=torch.float32, bias_groups=self.bias_groups, trains_bias=True
        )

    def draw(self, device: torch.device | str) -> Inputs:
        qkv, bias = example_inputs(self.spec, self.batch, device)
        return _inputs(qkv, bias, torch.randn_like(qkv[..., : self.spec.width].contiguous()))

    def eager(self, argument: tuple[Tensor, Tensor | None]) -> Tensor:
        return sdpa(*argument, self.spec)

    def truth(self, inputs: Inputs) -> list[Tensor]:
        qkv, bias = (None if t is None else t.detach().float() for t in inputs.argument)
        assert qkv is not None
        with sdpa_kernel(SDPBackend.MATH):
            return forward_backward(self.eager, [_inputs(qkv, bias, inputs.dy)])

    def work(self) -> dict[str, dict[str, int]]:
        """Each pass reads its inputs once and writes its outputs once, and recomputes nothing."""
        _, leaves, dy = self.draw("meta")
        read, flops = sum(leaf.nbytes for leaf in leaves), 4 * self.tokens * dy.numel()
        fwd = {"bytes": read + dy.nbytes, "flops": flops}
        bwd = {"bytes": 2 * read + dy.nbytes, "flops": 2 * flops}
        return {"fwd": fwd, "bwd": bwd, "fwd_bwd": {name: fwd[name] + bwd[name] for name in fwd}}

    def _takes(self, backend: SDPBackend, device: torch.device) -> bool:
        """PyTorch warns with its reasons, and then raises, if a backend does not take a call."""
        with warnings.catch_warnings(action="ignore"), sdpa_kernel(backend):
            try:
                self.eager(self.draw(device).argument)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                return False
        return True

    def impls(self, machine: Gpu) -> dict[str, Impl]:
        def fused(argument: tuple[Tensor, Tensor | None]) -> Tensor:
            return actfuse.attention(argument[0], self.heads, bias=argument[1])

        def plan(_: object) -> str:
            return str(plan_for(self.spec, machine.device, self.batch * self.tokens))

        whole: Callable = partial(actfuse.force_path, "whole")
        return {
            "eager": Impl(self.eager),
            OURS: Impl(fused, plan=plan),  # the search may choose SDPA, so no kernel need run
            f"{OURS}:whole": Impl(fused, fused=True, context=whole, plan=plan),
            "compile": Impl(machine.compile(self.eager)),
            **{
                name: Impl(self.eager, context=partial(sdpa_kernel, backend))
                for name, backend in BACKENDS.items()
                if self._takes(backend, machine.device)
            },
        }

    def run(self, machine: Gpu) -> None:
        case = self
        if machine.rehearsal:
            case = replace(self, batch=2, heads=1, bias_groups=min(self.bias_groups, 2))
        draw, impls = partial(case.draw, machine.device), case.impls(machine)
        Comparison(self.key, draw, case.truth, impls, case.work(), torch.bfloat16).run(machine)
