"""The cases that time one op: against its peers, or a formula against the built-in."""

import math
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

import actfuse
from actfuse import checks, plans
from actfuse.activations import get_activation
from actfuse.choice import plan_for
from actfuse.operands import Operands
from harness import peers
from harness.contest import Contest, Contestant, Inputs, forward_backward
from harness.machine import Gpu, Timed
from harness.results import COPY, OURS, PRODUCT, Key, timed_row

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
COMPILE_MODES = {"compile": None, "max-autotune": "max-autotune-no-cudagraphs"}
BUILT_IN = "built-in"
KEEP_PROBABILITY = 0.9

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
        """For a rehearsal."""
        return Shape(16 + self.rows % 8, 16, 32)


def call_op(module: ModuleType, op: str, act: str) -> peers.Call:
    """The op of `actfuse` or of `actfuse.reference`."""
    if op == "bias_act":
        return lambda o: module.bias_act(o.x, o.b1, act, param=o.param)
    if op == "linear_act":
        return lambda o: module.linear_act(o.x, o.w1, o.b1, act, param=o.param)
    if op == "mlp":
        return lambda o: module.mlp(o.x, o.w1, o.b1, o.w2, o.b2, act, param=o.param)
    if op == "gated_mlp":
        return lambda o: module.mlp(
            o.x, (o.w1, o.w_up), None, o.w2, None, act, param=o.param, gated=True
        )
    return lambda o: module.norm_mlp(
        *(o.x, o.norm_weight, o.norm_bias, o.w1, o.b1, o.w2, o.b2, act),
        eps=peers.EPS,
        scale=o.scale,
        keep=o.keep,
        param=o.param,
    )


def _inputs(o: Operands, dy: Tensor) -> Inputs:
    leaves = [t.requires_grad_() for t in o._replace(keep=None) if t is not None]
    return Inputs(o, leaves, dy)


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

    def draw(self, device: torch.device | str) -> Inputs:
        rows, width, hidden = self.shape
        dtype = torch.float32 if self.normed else DTYPES[self.dtype]
        random = partial(torch.randn, dtype=dtype, device=device)
        batch = math.gcd(rows, 256)
        lead = (batch, rows // batch) if self.normed else (rows,)
        makers = {
            "w1": lambda: random(hidden, width) * width**-0.5,
            "w_up": lambda: random(hidden, width) * width**-0.5,
            "b1": lambda: random(hidden) * 0.1,
            "w2": lambda: random(width, hidden) * hidden**-0.5,
            "b2": lambda: random(width) * 0.1,
            "norm_weight": lambda: random(width) * 0.1 + 1,
            "norm_bias": lambda: random(width) * 0.1,
            "scale": lambda: random(width) * 0.1 + 1,
            # Every tenth sample is dropped, and never the only one.
            "keep": lambda: (torch.arange(batch, device=device) % 10 < 9) / KEEP_PROBABILITY,
        }
        tensors = {name: makers[name]() for name in OPERANDS[self.op]}
        if (init := get_activation(self.act).param_init) is not None:
            tensors["param"] = torch.full((1,), init, dtype=dtype, device=device)
        o = Operands(random(*lead, hidden if self.op == "bias_act" else width), **tensors)
        return _inputs(o, random(*lead, o.out_width))

    def truth(self, inputs: Inputs) -> list[Tensor]:
        wide = torch.float64 if self.dtype == "fp32" else torch.float32
        o = Operands(*(None if t is None else t.detach().to(wide) for t in inputs.argument))
        reference = call_op(actfuse.reference, self.op, self.act)
        return forward_backward(reference, [_inputs(o, inputs.dy)])

    def work(self) -> dict[str, dict[str, int]]:
        """Each pass reads its inputs once and writes its outputs once, and recomputes nothing."""
        o, leaves, dy = self.draw("meta")
        read = sum(leaf.nbytes for leaf in leaves)
        unread = o.x.nbytes if (self.op, self.act) == ("bias_act", "identity") else 0
        flops = 2 * self.shape.rows * sum(w.numel() for w in (o.w1, o.w_up, o.w2) if w is not None)
        fwd = {"bytes": read + dy.nbytes, "flops": flops}
        bwd = {"bytes": 2 * read - unread + dy.nbytes, "flops": 2 * flops}
        return {"fwd": fwd, "bwd": bwd, "fwd_bwd": {name: fwd[name] + bwd[name] for name in fwd}}

    def under_autocast(self, call: peers.Call) -> peers.Call:
        def cast_call(o: Operands) -> Tensor:
            with torch.autocast(o.x.device.type, DTYPES[self.dtype], cache_enabled=False):
                return call(o)

        return cast_call if self.normed else call

    def eager(self) -> Contestant:
        return Contestant(self.under_autocast(peers.eager(self.act)))

    def fused(self, act: str, path: str | None = None) -> Contestant:
        def plan(o: Operands) -> str:
            eps = peers.EPS if self.normed else None
            call = checks.Call(o, DTYPES[self.dtype], o.w_up is not None, eps)
            return plan_for(call, get_activation(act).name)

        call = self.under_autocast(call_op(actfuse, self.op, act))
        return Contestant(call, fused=True, context=partial(actfuse.force_path, path), plan=plan)

    @property
    def layer(self) -> plans.Layer:
        dtype, (_, width, hidden) = DTYPES[self.dtype], self.shape
        return plans.Layer(
            *(self.act, dtype, torch.float32 if self.normed else dtype, width, hidden),
            out_width=width if "w2" in OPERANDS[self.op] else 0,
            gated=self.op == "gated_mlp",
            normed=self.normed,
            scaled="scale" in OPERANDS[self.op],
        )

    def fused_paths(self) -> dict[str, Contestant]:
        paths = [] if self.op == "bias_act" else plans.forward_paths(self.layer)
        return {f"{OURS}:{path}": self.fused(self.act, path) for path in paths}

    def contestants(self, machine: Gpu) -> dict[str, Contestant]:
        found = {"eager": self.eager(), OURS: self.fused(self.act), **self.fused_paths()}
        for name, mode in COMPILE_MODES.items():
            compiled = machine.compile(peers.eager(self.act), mode)
            found[name] = Contestant(self.under_autocast(compiled))
        if call := peers.addmm_activation(self.op, self.act):
            found["_addmm_activation"] = Contestant(call, forward_only=True)
        if not machine.rehearsal and (call := peers.liger(self.op, self.act)):
            found["liger"] = Contestant(call)
        return found

    def run(self, machine: Gpu) -> None:
        case = replace(self, shape=self.shape.shrunk()) if machine.rehearsal else self
        # Autocast's copies of the weights would be counted, and hooks make a compiled peer retrace.
        counted = () if self.normed else ("eager", OURS, *case.fused_paths())
        contest = Contest(
            key=self.key,
            draw=partial(case.draw, machine.device),
            truth=case.truth,
            contestants=case.contestants(machine),
            work=case.work(),
            dtype=DTYPES[self.dtype],
            counts_kept=counted,
            wall_clock=self.wall_clock,
        )
        contest.run(machine)


@dataclass(frozen=True, kw_only=True)
class FormulaCase(OpCase):
    """`formula` is another spelling of `act`."""

    formula: str

    @property
    def key(self) -> Key:
        return super().key._replace(op=f"formula_{self.op}")

    def contestants(self, machine: Gpu) -> dict[str, Contestant]:
        fused = {OURS: self.fused(self.formula), BUILT_IN: self.fused(self.act)}
        return {"eager": self.eager(), **fused}


@dataclass(frozen=True)
class Ceilings:
    """A large copy and a large bf16 product: the rates behind every floor."""

    key = Key("ceilings", "", "", "")

    def run(self, machine: Gpu) -> None:
        side = 16 if machine.rehearsal else 8192
        random = partial(torch.randn, dtype=torch.bfloat16, device=machine.device)
        source, a, b = random(8 * side, side), random(side, side), random(side, side)
        target, product = torch.empty_like(source), torch.empty_like(a)
        trials = [
            (COPY, source.shape, lambda: target.copy_(source), {"bytes": 2 * source.nbytes}),
            (PRODUCT, [side] * 3, lambda: torch.mm(a, b.T, out=product), {"flops": 2 * side**3}),
        ]
        rows = []
        with machine.alone():
            for op, shape, work, amount in trials:
                times = machine.device_times({op: Timed(work)}, seconds=0.03)[op]
                key = Key(op, "", "bf16", "x".join(map(str, shape)))
                rows.append(timed_row(key, "fwd", "torch", times, **amount))
        machine.emit(rows)
