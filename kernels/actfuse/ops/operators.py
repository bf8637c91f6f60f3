"""The two ways into the kernels: as PyTorch operators, or directly when nothing is watching.

torch.compile, torch.export and dispatch modes must see a call as one opaque operator. The operators
take the activation and the plan as text, so that a graph holds both. Going through the dispatcher
takes longer than a small layer does, so ordinary calls take `Direct` instead.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import register_flop_formula

from actfuse import _private, arguments
from actfuse.activations import get_activation
from actfuse.dispatch import selection
from actfuse.dispatch.plans import Plan
from actfuse.ops import autograd, execution
from actfuse.spec import Spec, Tensors

PLAIN_TYPES = frozenset((Tensor, nn.Parameter, type(None)))

# The fields of `Spec` that the tensors do not show, with their types in a schema.
_SETTINGS = {
    "act": "str",
    "dtype": "ScalarType",
    "gated": "bool",
    "eps": "float?",
    "norm": "str?",
    "residual": "bool?",
}
_TYPES = dict.fromkeys(Tensors._fields, "Tensor?") | _SETTINGS
_TYPES |= {"x": "Tensor", "plan": "str", "training": "bool"}
# Exported programs store calls of `forward`. The arguments of version 0.1.0 keep their order, and
# any other comes after them, with None as its default.
_FIRST = (
    *("x", "w1", "b1", "w_up", "b_up", "param", "w2", "b2", "norm_weight", "norm_bias", "scale"),
    *("keep", "act", "dtype", "gated", "eps", "plan", "training"),
)
_ARGUMENTS = (*_FIRST, *(name for name in _TYPES if name not in _FIRST))
_SCHEMA = ", ".join(f"{_TYPES[name]} {name}{'=None' * (name not in _FIRST)}" for name in _ARGUMENTS)

_library = torch.library.Library("actfuse", "DEF")
_library.define(f"forward({_SCHEMA}) -> (Tensor, Tensor)")
_library.define(f"backward(Tensor dy, Tensor? z, bool[] wanted, {_SCHEMA}) -> Tensor[]")
forward_op = torch.ops.actfuse.forward.default
backward_op = torch.ops.actfuse.backward.default


def _pack(tensors: Tensors, spec: Spec, plan: str, keep_z: bool) -> list[Any]:
    values = dict(zip(Tensors._fields, tensors))  # noqa: B905 (Dynamo in torch 2.11)
    values.update({name: getattr(spec, name) for name in _SETTINGS})
    values.update(act=spec.act.name, plan=plan, training=keep_z)
    return [values[name] for name in _ARGUMENTS]


def _unpack(args: tuple[Any, ...]) -> tuple[Tensors, dict[str, Any], Plan, bool]:
    """The tensors, the settings for `arguments.describe`, the plan, and whether z is kept."""
    values: dict[str, Any] = dict.fromkeys(_ARGUMENTS) | dict(zip(_ARGUMENTS, args, strict=False))
    if values["residual"] is None:  # version 0.1.0, where an eps meant LayerNorm and a residual
        normed = values["eps"] is not None
        values.update(norm="layer" if normed else None, residual=normed, eps=values["eps"] or 0.0)
    settings = {name: values[name] for name in _SETTINGS} | {"act": get_activation(values["act"])}
    tensors, plan = Tensors(*[values[name] for name in Tensors._fields]), Plan.parse(values["plan"])
    keep_z = values["training"] and tensors.w1 is not None and plan.forward.makes_z
    return tensors, settings, plan, keep_z


def _as_outputs(y: Tensor, z: Tensor | None, spec: Spec) -> tuple[Tensor, Tensor]:
    """An operator cannot return None, so a z that is not kept has no rows."""
    return y, y.new_empty((0, spec.z_width), dtype=spec.dtype) if z is None else z


def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    tensors, settings, plan, keep_z = _unpack(args)
    spec = arguments.checked_spec(tensors, True, **settings)
    plan = selection.runnable(plan, spec, tensors.x.device, tensors.x.numel() // spec.width)
    return _as_outputs(*execution.forward(tensors, spec, plan, keep_z), spec)


def _fake_forward(*args: Any) -> tuple[Tensor, Tensor]:
    tensors, settings, _, keep_z = _unpack(args)
    spec = arguments.describe(tensors, **settings)
    return _as_outputs(*execution.empty_outputs(tensors.x, spec, keep_z), spec)


def _backward(dy: Tensor, z: Tensor | None, wanted: list[bool], *args: Any) -> list[Tensor]:
    tensors, settings, plan, _ = _unpack(args)
    spec = arguments.describe(tensors, **settings)
    plan = selection.runnable(plan, spec, dy.device, dy.numel() // spec.out_width)
    if tensors.x.numel() == 0:  # see `_backward_as_operator`
        tensors = tensors._replace(x=None)
    grads = execution.backward(dy, z, tensors, spec, plan, Tensors(*wanted))
    return [grad for grad in grads if grad is not None]


def _fake_backward(dy: Tensor, z: Tensor | None, wanted: list[bool], *args: Any) -> list[Tensor]:
    tensors, settings, _, _ = _unpack(args)
    spec = arguments.describe(tensors, **settings)
    grads = execution.empty_gradients(dy, tensors, spec, Tensors(*wanted))
    return [grad for grad in grads if grad is not None]


def _backward_as_operator(
    dy: Tensor, z: Tensor | None, tensors: Tensors, spec: Spec, plan: Plan, wanted: Tensors
) -> Tensors:
    if tensors.x is None:  # it was not kept. One without rows still gives its width and its type
        tensors = tensors._replace(x=dy.new_empty((0, spec.width), dtype=spec.dtypes.x))
    grads = iter(backward_op(dy, z, list(wanted), *_pack(tensors, spec, str(plan), False)))
    return Tensors(*[next(grads) if flag else None for flag in wanted])


def _backward_with_kernels(dy: Tensor, *rest: Any) -> Tensors:
    # The dispatcher also gives memory to a gradient of zeros that has none.
    if is_watched(dy) or type(dy) is not Tensor or _private.is_zero_tensor(dy):
        return _backward_as_operator(dy, *rest)
    return execution.backward(dy, *rest)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, settings, plan, keep_z = _unpack(inputs)
    wanted = Tensors(*[tensor is not None and tensor.requires_grad for tensor in tensors])
    spec, z = arguments.describe(tensors, **settings), output[1]
    if not autograd.save(ctx, tensors, z if keep_z else None, spec, plan, wanted):
        ctx.mark_non_differentiable(z)


def _operator_backward(ctx: Any, dy: Tensor | None, dz: Tensor | None) -> tuple[Any, ...]:
    grads = autograd.gradients(ctx, dy, dz, _backward_with_kernels)._asdict()
    return tuple(grads.get(name) for name in _ARGUMENTS[: len(ctx.needs_input_grad)])


def is_watched(tensor: Tensor) -> bool:
    """True if a tracer or a mode needs to see calls as operators."""
    return (
        torch.compiler.is_compiling()
        or _private.is_in_torch_dispatch_mode()
        or torch.overrides.has_torch_function_unary(tensor)
        or torch.jit.is_tracing()
    )


def call_operator(tensors: Tensors, spec: Spec, plan: str, keep_z: bool) -> Tensor:
    return forward_op(*_pack(tensors, spec, plan, keep_z))[0]


class Direct(torch.autograd.Function):
    """The same as `call_operator`, without the dispatcher. Its result is y, or (y, z)."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Spec, Plan, bool, Tensors], *inputs: Any) -> Any:
        spec, plan, keep_z, wanted = call
        tensors = Tensors(*inputs)
        y, z = execution.forward(tensors, spec, plan, keep_z)
        return (y, z) if autograd.save(ctx, tensors, z, spec, plan, wanted) else y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dz: Tensor | None = None) -> Any:
        return None, *autograd.gradients(ctx, dy, dz, _backward_with_kernels)


def _matmul_flops(weight: Tensor | None, rows: int) -> int:
    return 0 if weight is None else 2 * rows * weight.numel()


@register_flop_formula(torch.ops.actfuse.forward, get_raw=True)
def _forward_flops(*args: Any, **_: Any) -> int:
    tensors = _unpack(args)[0]
    rows = tensors.x.shape[:-1].numel()
    return sum(_matmul_flops(weight, rows) for weight in (tensors.w1, tensors.w_up, tensors.w2))


@register_flop_formula(torch.ops.actfuse.backward, get_raw=True)
def _backward_flops(dy: Tensor, z: Tensor | None, flags: list[bool], *args: Any, **_: Any) -> int:
    """What eager would count: a matmul that the kernels repeat is counted once."""
    tensors, wanted, rows = _unpack(args)[0], Tensors(*flags), dy.shape[:-1].numel()
    dinput = wanted.x or wanted.norm_weight or wanted.norm_bias
    dh = dinput or wanted.w1 or wanted.b1 or wanted.w_up or wanted.b_up or wanted.param
    return (
        _matmul_flops(tensors.w1, rows) * (wanted.w1 + dinput)
        + _matmul_flops(tensors.w_up, rows) * (wanted.w_up + dinput)
        + _matmul_flops(tensors.w2, rows) * (wanted.w2 + dh)
    )


for _device in ("CPU", "CUDA"):
    _library.impl("forward", _forward, _device)
    _library.impl("backward", _backward, _device)
torch.library.register_fake(forward_op, _fake_forward, lib=_library)
torch.library.register_fake(backward_op, _fake_backward, lib=_library)
torch.library.register_autograd(
    forward_op, _operator_backward, setup_context=_setup_context, lib=_library
)
