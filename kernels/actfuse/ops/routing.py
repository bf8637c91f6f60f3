"""Sends a checked call to the reference or to the kernels."""

import torch
from torch import Tensor

from actfuse import _private, arguments, reference
from actfuse.dispatch import devices, selection
from actfuse.dispatch.plans import Plan
from actfuse.dispatch.saved import NOTHING, Saved, route_for
from actfuse.ops import execution, operators
from actfuse.spec import Spec, Tensors

_NONE_WANTED = Tensors(*[False] * len(Tensors._fields))
_KERNEL_TYPES = operators.PLAIN_TYPES | frozenset(_private.TRACING_TENSOR_TYPES)


def kernels_can_take(x: Tensor, dtype: torch.dtype, tensor_types: list[type]) -> bool:
    if (
        dtype == torch.float64
        or not _KERNEL_TYPES.issuperset(tensor_types)  # a subclass has arithmetic of its own
        or devices.backend(x.device) == "eager"
        or _private.in_function_transform()  # a kernel would drop the tangents
    ):
        return False
    if torch.jit.is_tracing():
        raise TypeError(
            "torch.jit cannot trace actfuse's kernels: use torch.compile or torch.export"
        )
    return True


def run(tensors: Tensors, spec: Spec) -> Tensor:
    x, types = tensors.x, list(map(type, tensors))
    if x.dim() == 0 or spec.width == 0 or not kernels_can_take(x, spec.dtype, types):
        return reference.evaluate(tensors, spec)

    wanted, rows = _wanted(tensors), x.numel() // spec.width
    plan: Plan | str
    if not operators.PLAIN_TYPES.issuperset(types) or operators.is_watched(x):
        from actfuse.ops import tracing  # imports Dynamo, which is slow

        plan, save, mlp_only = tracing.constant_route(spec, x.device, rows, wanted)
    else:
        plan = selection.plan_for(spec, x.device, rows)
        if wanted == _NONE_WANTED:
            return execution.forward(tensors, spec, plan, NOTHING)[0]
        plan, save, mlp_only = route_for(plan, spec, wanted)
    if not mlp_only:
        return _call(tensors, spec, plan, save, wanted)

    inner = tensors._replace(norm_weight=None, norm_bias=None, scale=None, keep=None)
    inner = inner._replace(x=reference.fc1_input(tensors, spec))
    inner_spec = arguments.checked_spec(
        inner, True, act=spec.act, dtype=spec.dtype, gated=spec.gated
    )
    y = _call(inner, inner_spec, plan, save, _wanted(inner))
    return reference.add_residual(x, y, tensors.scale, tensors.keep) if spec.residual else y


def _wanted(tensors: Tensors) -> Tensors:
    """True for each tensor that will get a gradient."""
    if not torch.is_grad_enabled():
        return _NONE_WANTED
    return Tensors(*[tensor is not None and tensor.requires_grad for tensor in tensors])


def _call(tensors: Tensors, spec: Spec, plan: Plan | str, save: Saved, wanted: Tensors) -> Tensor:
    """A traced call has its plan as text, and goes through the operator."""
    if isinstance(plan, str):
        return operators.call_operator(tensors, spec, plan, save)
    result = operators.Direct.apply((spec, plan, save, wanted), *tensors)
    return result[0] if isinstance(result, tuple) else result
