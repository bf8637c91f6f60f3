"""Checks a layer against float64 on every plan that a search could choose for it."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from actfuse import reference
from actfuse.dispatch import selection
from actfuse.dispatch.attention import example_inputs, sdpa
from actfuse.dispatch.examples import example_tensors
from actfuse.dispatch.plans import SIMPLE_PLAN, Plan
from actfuse.dispatch.tables import layer_key
from actfuse.ops import fused_attention, routing
from actfuse.spec import AnySpec, AttentionSpec, Spec, Tensors

LEADING = (3, 67)  # 201 rows: more than one tile, with the last one partly filled
FP32_SLACK = 1e-5
# fp32 rounding moves z by less than this. If that carries it across a kink, such as ReLU's, the
# gradient jumps, and both sides of the jump are right.
NUDGE = 1e-5

Inputs = dict[str, Tensor]


class LayerCheck(NamedTuple):
    """The result that came closest to its bound, or went furthest past it."""

    layer: str
    plans: int  # how many there are
    plan: str
    result: str  # y, or a gradient such as dw1
    error: float
    bound: float

    @property
    def passed(self) -> bool:
        return self.error <= self.bound


@contextmanager
def without_tf32() -> Iterator[None]:
    """fp32 matmuls and convolutions in full precision, whatever PyTorch is set to."""
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before = on_gpu, on_cpu, _ = [backend.fp32_precision for backend in backends]
    # PyTorch has an older setting beside these, and raises if the two disagree.
    older = "medium" if on_cpu == "bf16" else "high" if on_gpu == "tf32" else "highest"
    torch.set_float32_matmul_precision("highest")
    backends[2].fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


def plans_to_check(spec: AnySpec, device: torch.device) -> list[Plan]:
    """Each forward step, and each backward step both with z saved and with z recomputed."""
    if selection.is_always_simple(spec):
        return [SIMPLE_PLAN]
    forwards, backwards = selection.candidates_on(device, spec, math.prod(LEADING))
    if isinstance(spec, AttentionSpec):
        return [Plan(step, step) for step in forwards]
    plans = []
    for _, group in itertools.groupby(forwards, lambda step: step.makes_z):
        steps = list(group)
        for index in range(max(len(steps), len(backwards))):
            plans.append(Plan(steps[index % len(steps)], backwards[index % len(backwards)]))
    return plans


class _Layer(NamedTuple):
    inputs: Inputs
    fused: Callable[[Inputs], Tensor]
    eager: Callable[[Inputs], Tensor]
    exact: Callable[[Inputs], Tensor]  # takes float64
    constants: tuple[str, ...]


def _mlp(spec: Spec, device: torch.device, generator: torch.Generator) -> _Layer:
    tensors = example_tensors(spec, LEADING, device, generator)
    return _Layer(
        {name: tensor for name, tensor in tensors._asdict().items() if tensor is not None},
        lambda inputs: routing.run(Tensors(**inputs), spec),
        lambda inputs: reference.evaluate(Tensors(**inputs), spec),
        lambda inputs: reference.evaluate(Tensors(**inputs), spec._replace(dtype=torch.float64)),
        ("keep",),
    )


def _attention(spec: AttentionSpec, device: torch.device, generator: torch.Generator) -> _Layer:
    qkv, bias = example_inputs(spec, 2 * spec.bias_groups, device, generator)

    def eager(inputs: Inputs) -> Tensor:
        return sdpa(inputs["qkv"], inputs.get("bias"), spec)

    return _Layer(
        {"qkv": qkv} | ({} if bias is None else {"bias": bias}),
        lambda inputs: fused_attention.run(inputs["qkv"], inputs.get("bias"), spec),
        eager,
        eager,
        () if spec.trains_bias else ("bias",),
    )


def _results(op: Callable[[Inputs], Tensor], inputs: Inputs, constants: tuple[str, ...]) -> Inputs:
    """y and each gradient, in float64."""
    leaves = {n: t.detach().requires_grad_() for n, t in inputs.items() if n not in constants}
    with torch.enable_grad():
        y = op(inputs | leaves)
    # Exact in every type, so that every run gets the same one.
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().half()
    grads = torch.autograd.grad(y, list(leaves.values()), dy.to(y))
    named = zip(["y", *(f"d{name}" for name in leaves)], [y.detach(), *grads], strict=True)
    return {name: tensor.double() for name, tensor in named}


def _errors(found: Inputs, truth: Inputs) -> dict[str, float]:
    """Relative L2 errors, where the truth is finite."""
    errors = {}
    for name, true in truth.items():
        difference, size = (t.where(true.isfinite(), 0).norm() for t in (found[name] - true, true))
        if name == "dparam":  # a sum of terms of about 1, which may cancel to any degree
            size = size.clamp(min=truth["y"].numel() ** 0.5)
        errors[name] = float((difference / size.clamp(min=1e-300)).nan_to_num(math.inf, math.inf))
    return errors


def _checks(spec: AnySpec, device: torch.device) -> Iterator[LayerCheck]:
    generator = torch.Generator(device).manual_seed(0)
    if isinstance(spec, Spec):
        inputs, fused, eager, exact, constants = _mlp(spec, device, generator)
    else:
        inputs, fused, eager, exact, constants = _attention(spec, device, generator)
    doubled = {name: tensor.double() for name, tensor in inputs.items()}
    truth = _results(exact, doubled, constants)
    also_right = [_results(eager, inputs, constants)]
    eps = torch.finfo(spec.dtype).eps
    rounding = max(NUDGE, eps / 4)  # of z, from that of the matmul's operands
    for nudge in (rounding, -rounding) if "b1" in inputs else ():
        also_right.append(_results(exact, doubled | {"b1": doubled["b1"] + nudge}, constants))
    allowed = [_errors(results, truth) for results in also_right]
    slack = max(eps, FP32_SLACK)

    plans = plans_to_check(spec, device)
    for plan in plans:
        try:
            with selection.force_path(str(plan)):
                errors = _errors(_results(fused, inputs, constants), truth)
        except OutOfResources:  # it does not fit this GPU, so no search would choose it
            continue
        for name, error in errors.items():
            bound = slack + 2 * max(own[name] for own in allowed)
            yield LayerCheck(layer_key(spec), len(plans), str(plan), name, error, bound)


@without_tf32()
def check_layers(specs: Iterable[AnySpec], device: torch.device) -> list[LayerCheck]:
    """On random tensors. The bound is twice eager's error, plus a rounding error of the type."""
    by_layer: dict[str, list[LayerCheck]] = defaultdict(list)
    for spec in dict.fromkeys(specs):
        by_layer[layer_key(spec)].extend(_checks(spec, device))
    return [max(checks, key=lambda c: c.error / c.bound) for checks in by_layer.values()]
