"""The cases that time one op: against its peers, or a formula against the built-in."""

import math
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

import actfuse
from actfuse.activations import get_activation
from actfuse.dispatch.candidates import forward_paths
from actfuse.dispatch.examples import example_spec, example_tensors
from actfuse.dispatch.selection import plan_for
from actfuse.spec import Spec, Tensors
from harness import peers
from harness.comparison import Comparison, Impl, Inputs, forward_backward
from harness.machine import Gpu, Timed
from harness.results import COPY, MATMUL, OURS, Key, timed_row

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
COMPILE_MODES = {"compile": None, "max-autotune": "max-autotune-no-cudagraphs"}
BUILT_IN = "built-in"

# Beside x. The gated MLP is Llama's, without biases. The scaled one is CaiT's, with LayerScale.
_NORM_MLP = ("w1", "b1", "w2", "b2", "norm_weight", "norm_bias", "keep")
OPERANDS = {
    "bias_act": ("b1",),
    "linear_act": ("w1", "b1"),
    "mlp": ("w1", "b1", "w2", "b2"),
    "gated_mlp": ("w1", "w_up", "w2"),
    "norm_mlp": _NORM_MLP,
    "scaled_norm_mlp": (*_NORM_MLP, "scale"),
}


class Shape(NamedTuple):
    rows: int
    width: int
    hidden: int

    def __str__(self) -> str:
        return "x".join(map(str, self))

    def shrunk(self) -> "Shape":
        """A tiny shape, for a rehearsal."""
        return Shape(16 + self.rows % 8, 16, 32)


def call_op(module: ModuleType, op: str, act: str) -> peers.Call:
    """The op of `actfuse` or of `actfuse.reference`."""
    if op == "bias_act":
        return lambda tensors: module.bias_act(tensors.x, tensors.b1, act, param=tensors.param)
    if op == "linear_act":
        return lambda tensors: module.linear_act(
            tensors.x, tensors.w1, tensors.b1, act, param=tensors.param
        )
    if op == "mlp":
        return lambda tensors: module.mlp(
            tensors.x, tensors.w1, tensors.b1, tensors.w2, tensors.b2, act, param=tensors.param
        )
    if op == "gated_mlp":
        return lambda tensors: module.mlp(
            tensors.x,
            (tensors.w1, tensors.w_up),
            None,
            tensors.w2,
            None,
            act,
            param=tensors.param,
            gated=True,
        )
    return lambda tensors: module.norm_mlp(
        *(
            tensors.x,
            tensors.norm_weight,
            tensors.norm_bias,
            tensors.w1,
            tensors.b1,
            tensors.w2,
            tensors.b2,
            act,
        ),
        eps=peers.EPS,
        scale=tensors.scale,
        keep=tensors.keep,
        param=tensors.param,
    )


def _inputs(tensors: Tensors, dy: Tensor) -> Inputs:
    leaves = [t.requires_grad_() for t in tensors._replace(keep=None) if t is not None]
    return Inputs(tensors, leaves, dy)


@dataclass(frozen=True)
class OpCase:
    """The norm_mlp ops get fp32 inputs and run under autocast to `dtype`, as in training."""

    op: str
    act: str
    shape: Shape
    dtype: str = "bf16"
    wall_clock: bool = False

    @property
    def key(self) -> Key:
        rows, _, hidden = self.shape
        shape = f"{rows}x{hidden}" if self.op == "bias_act" else str(self.shape)
        return Key(self.op, self.act, self.dtype, shape)

    @property
    def normed(self) -> bool:
        return "keep" in OPERANDS[self.op]

    @property
    def spec(self) -> Spec:
        settings = {"eps": peers.EPS, "storage_dtype": torch.float32} if self.normed else {}
        return example_spec(
            "norm_mlp" if self.normed else self.op,
            self.act,
            self.shape.width,
            self.shape.hidden,
            DTYPES[self.dtype],
            names=("x", *OPERANDS[self.op]),
            gated=self.op == "gated_mlp",
            **settings,
        )

    def draw(self, device: torch.device | str) -> Inputs:
        rows, spec = self.shape.rows, self.spec
        batch = math.gcd(rows, 256)
        leading = (batch, rows // batch) if self.normed else (rows,)
        dy = torch.randn(*leading, spec.out_width, dtype=spec.dtypes.x, device=device)
        return _inputs(example_tensors(spec, leading, device), dy)

    def truth(self, inputs: Inputs) -> list[Tensor]:
        wide = torch.float64 if self.dtype == "fp32" else torch.float32
        tensors = Tensors(*(None if t is None else t.detach().to(wide) for t in inputs.argument))
        reference = call_op(actfuse.reference, self.op, self.act)
        return forward_backward(reference, [_inputs(tensors, inputs.dy)])

    def work(self) -> dict[str, dict[str, int]]:
        """Each pass reads its inputs once and writes its outputs once, and recomputes nothing."""
        tensors, leaves, dy = self.draw("meta")
        read = sum(leaf.nbytes for leaf in leaves)
        unread = tensors.x.nbytes if (self.op, self.act) == ("bias_act", "identity") else 0
        flops = (
            2
            * self.shape.rows
            * sum(w.numel() for w in (tensors.w1, tensors.w_up, tensors.w2) if w is not None)
        )
        fwd = {"bytes": read + dy.nbytes, "flops": flops}
        bwd = {"bytes": 2 * read - unread + dy.nbytes, "flops": 2 * flops}
        return {"fwd": fwd, "bwd": bwd, "fwd_bwd": {name: fwd[name] + bwd[name] for name in fwd}}

    def under_autocast(self, call: peers.Call) -> peers.Call:
        def cast_call(tensors: Tensors) -> Tensor:
            with torch.autocast(tensors.x.device.type, DTYPES[self.dtype], cache_enabled=False):
                return call(tensors)

        return cast_call if self.normed else call

    def eager(self) -> Impl:
        return Impl(self.under_autocast(peers.eager(self.act)))

    def fused(self, act: str, path: str | None = None) -> Impl:
        def plan(tensors: Tensors) -> str:
            spec = self.spec._replace(act=get_activation(act))
            return str(plan_for(spec, tensors.x.device, self.shape.rows))

        call = self.under_autocast(call_op(actfuse, self.op, act))
        return Impl(call, fused=True, context=partial(actfuse.force_path, path), plan=plan)

    def fused_paths(self) -> dict[str, Impl]:
        paths = [] if self.op == "bias_act" else forward_paths(self.spec)
        return {f"{OURS}:{path}": self.fused(self.act, path) for path in paths}

    def impls(self, machine: Gpu) -> dict[str, Impl]:
        found = {"eager": self.eager(), OURS: self.fused(self.act), **self.fused_paths()}
        for name, mode in COMPILE_MODES.items():
            compiled = machine.compile(peers.eager(self.act), mode)
            found[name] = Impl(self.under_autocast(compiled))
        if call := peers.addmm_activation(self.op, self.act):
            found["_addmm_activation"] = Impl(call, forward_only=True)
        if not machine.rehearsal and (call := peers.liger(self.op, self.act)):
            found["liger"] = Impl(call)
        return found

    def run(self, machine: Gpu) -> None:
        case = replace(self, shape=self.shape.shrunk()) if machine.rehearsal else self
        # Autocast's copies of the weights would be counted, and hooks make a compiled peer retrace.
        counted = () if self.normed else ("eager", OURS, *case.fused_paths())
        comparison = Comparison(
            key=self.key,
            draw=partial(case.draw, machine.device),
            truth=case.truth,
            impls=case.impls(machine),
            work=case.work(),
            dtype=DTYPES[self.dtype],
            counts_kept=counted,
            wall_clock=self.wall_clock,
        )
        comparison.run(machine)


@dataclass(frozen=True, kw_only=True)
class FormulaCase(OpCase):
    """`formula` is another spelling of `act`."""

    formula: str

    @property
    def key(self) -> Key:
        return super().key._replace(op=f"formula_{self.op}")

    def impls(self, machine: Gpu) -> dict[str, Impl]:
        fused = {OURS: self.fused(self.formula), BUILT_IN: self.fused(self.act)}
        return {"eager": self.eager(), **fused}


@dataclass(frozen=True)
class Ceilings:
    """A large copy and a large bf16 matmul: the rates behind every floor."""

    key = Key("ceilings", "", "", "")

    def run(self, machine: Gpu) -> None:
        side = 16 if machine.rehearsal else 8192
        random = partial(torch.randn, dtype=torch.bfloat16, device=machine.device)
        source, a, b = random(8 * side, side), random(side, side), random(side, side)
        target, matmul = torch.empty_like(source), torch.empty_like(a)
        trials = [
            (COPY, source.shape, lambda: target.copy_(source), {"bytes": 2 * source.nbytes}),
            (MATMUL, [side] * 3, lambda: torch.mm(a, b.T, out=matmul), {"flops": 2 * side**3}),
        ]
        rows = []
        with machine.alone():
            for op, shape, work, amount in trials:
                times = machine.device_times({op: Timed(work)}, seconds=0.03)[op]
                key = Key(op, "", "bf16", "x".join(map(str, shape)))
                rows.append(timed_row(key, "fwd", "torch", times, **amount))
        machine.emit(rows)
