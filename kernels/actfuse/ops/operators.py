"""The two ways into the kernels: as PyTorch operators, or directly when nothing is watching.

torch.compile, torch.export and dispatch modes must see a call as one opaque operator. The operators
take the activation and the plan as text, so that a graph holds both. Going through the dispatcher
takes longer than a small layer does, so ordinary calls take `Direct` instead.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import register_flop_formula

from actfuse import _private, arguments
from actfuse.activations import stored_activation
from actfuse.dispatch import selection
from actfuse.dispatch.plans import Plan
from actfuse.dispatch.saved import NOTHING, Saved, needs_dh, needs_dinput
from actfuse.dispatch.weights import cast_weights
from actfuse.ops import autograd, execution
from actfuse.spec import WEIGHTS, Spec, Tensors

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
_TYPES |= {f"{name}_copy": "Tensor?" for name in WEIGHTS}  # in the matmuls' type
_TYPES |= {"x": "Tensor", "plan": "str"}
_TYPES |= {"training": "bool", "save_normalised": "bool?"}  # the fields of `Saved`
# Exported programs store calls of `forward`. The arguments of version 0.1.0 keep their order, and
# any other comes after them, with None as its default.
_FIRST = (
    *("x", "w1", "b1", "w_up", "b_up", "param", "w2", "b2", "norm_weight", "norm_bias", "scale"),
    *("keep", "act", "dtype", "gated", "eps", "plan", "training"),
)
_ARGUMENTS = (*_FIRST, *(name for name in _TYPES if name not in _FIRST))
_SCHEMA = ", ".join(f"{_TYPES[name]} {name}{'=None' * (name not in _FIRST)}" for name in _ARGUMENTS)

library = torch.library.Library("actfuse", "DEF")
library.define(f"forward({_SCHEMA}) -> (Tensor, Tensor)")
library.define(
    f"backward(Tensor dy, Tensor? z, Tensor? normalised, bool[] wanted, {_SCHEMA}) -> Tensor[]"
)
forward_op = torch.ops.actfuse.forward.default
backward_op = torch.ops.actfuse.backward.default


class _Call(NamedTuple):
    """The arguments of an operator."""

    tensors: Tensors
    copies: dict[str, Tensor]
    settings: dict[str, Any]  # for `arguments.describe`
    plan: Plan
    save: Saved

    @property
    def spec(self) -> Spec:
        return arguments.describe(self.tensors, **self.settings)


def _pack(
    tensors: Tensors, copies: dict[str, Tensor], spec: Spec, plan: str, save: Saved
) -> list[Any]:
    values = {name: getattr(tensors, name) for name in Tensors._fields}
    values.update({f"{name}_copy": copies.get(name) for name in WEIGHTS})
    values.update({name: getattr(spec, name) for name in _SETTINGS})
    values.update(
        act=spec.act.name, plan=plan, training=bool(save.z), save_normalised=save.normalised
    )
    return [values[name] for name in _ARGUMENTS]


def _unpack(args: tuple[Any, ...]) -> _Call:
    values: dict[str, Any] = dict.fromkeys(_ARGUMENTS) | dict(zip(_ARGUMENTS, args, strict=False))
    if values["residual"] is None:  # version 0.1.0, where an eps meant LayerNorm and a residual
        normed = values["eps"] is not None
        values.update(norm="layer" if normed else None, residual=normed, eps=values["eps"] or 0.0)
    plan = Plan.parse(values["plan"])
    save_z = values["training"] and values["w1"] is not None and plan.forward.makes_z
    return _Call(
        tensors=Tensors(*[values[name] for name in Tensors._fields]),
        copies={w: values[f"{w}_copy"] for w in WEIGHTS if values[f"{w}_copy"] is not None},
        settings={name: values[name] for name in _SETTINGS}
        | {"act": stored_activation(values["act"])},
        plan=plan,
        save=Saved(save_z, values["save_normalised"]),
    )


def _as_outputs(y: Tensor, saved: Saved, spec: Spec) -> tuple[Tensor, Tensor]:
    """At most one tensor is saved. An operator cannot return None, so none is an empty one."""
    tensor = saved.normalised if saved.z is None else saved.z
    return y, y.new_empty((0, spec.z_width), dtype=spec.dtype) if tensor is None else tensor


def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    tensors, copies, settings, plan, save = _unpack(args)
    spec = arguments.checked_spec(tensors, True, **settings)
    plan = selection.runnable(plan, spec, tensors.x.device, tensors.x.numel() // spec.width)
    return _as_outputs(*execution.forward(tensors._replace(**copies), spec, plan, save), spec)


def _fake_forward(*args: Any) -> tuple[Tensor, Tensor]:
    call = _unpack(args)
    return _as_outputs(*execution.empty_outputs(call.tensors.x, call.spec, call.save), call.spec)


def _backward(dy: Tensor, z: Any, normalised: Any, wanted: list[bool], *args: Any) -> list[Tensor]:
    call = _unpack(args)
    spec, tensors = call.spec, call.tensors._replace(**call.copies)
    plan = selection.runnable(call.plan, spec, dy.device, dy.numel() // spec.out_width)
    if tensors.x.numel() == 0:  # see `_backward_with_kernels`
        tensors = tensors._replace(x=None)
    saved = Saved(None if z is None else z.contiguous(), normalised)
    grads = execution.backward(dy, saved, tensors, spec, plan, Tensors(*wanted))
    return [grad for grad in grads if grad is not None]


def _fake_backward(
    dy: Tensor, z: Any, normalised: Any, wanted: list[bool], *args: Any
) -> list[Tensor]:
    call = _unpack(args)
    grads = execution.empty_gradients(dy, call.tensors, call.spec, Tensors(*wanted))
    return [grad for grad in grads if grad is not None]


def _backward_with_kernels(
    dy: Tensor,
    saved: Saved,
    tensors: Tensors,
    copies: dict[str, Tensor],
    spec: Spec,
    plan: Plan,
    wanted: Tensors,
) -> Tensors:
    if not needs_dispatcher(dy):
        tensors = tensors._replace(**copies) if copies else tensors
        return execution.backward(dy, saved, tensors, spec, plan, wanted)
    if tensors.x is None:  # it was not kept. One without rows still gives its width and its type
        tensors = tensors._replace(x=dy.new_empty((0, spec.width), dtype=spec.dtypes.x))
    args = _pack(tensors, copies, spec, str(plan), NOTHING)
    grads = iter(backward_op(dy, *saved, list(wanted), *args))
    return Tensors(*[next(grads) if flag else None for flag in wanted])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    call = _unpack(inputs)
    wanted = Tensors(*[tensor is not None and tensor.requires_grad for tensor in call.tensors])
    saved = Saved(*[output[1] if flag else None for flag in call.save])
    if autograd.save(ctx, call.tensors, call.copies, saved, call.spec, call.plan, wanted) is None:
        ctx.mark_non_differentiable(output[1])


def _operator_backward(ctx: Any, dy: Tensor | None, dsaved: Tensor | None) -> tuple[Any, ...]:
    grads = autograd.gradients(ctx, dy, dsaved, _backward_with_kernels)._asdict()
    return tuple(grads.get(name) for name in _ARGUMENTS[: len(ctx.needs_input_grad)])


def is_watched(tensor: Tensor) -> bool:
    """True if a tracer or a mode needs to see calls as operators."""
    return (
        torch.compiler.is_compiling()
        or _private.is_in_torch_dispatch_mode()
        or torch.overrides.has_torch_function_unary(tensor)
    )


def needs_dispatcher(gradient: Tensor) -> bool:
    """The dispatcher also gives memory to a gradient of zeros that has none."""
    return is_watched(gradient) or type(gradient) is not Tensor or _private.is_zero_tensor(gradient)


def call_operator(tensors: Tensors, spec: Spec, plan: str, save: Saved) -> Tensor:
    copies = cast_weights(tensors, spec, traced=True)
    return forward_op(*_pack(tensors, copies, spec, plan, save))[0]


class Direct(torch.autograd.Function):
    """The same as `call_operator`, without the dispatcher. Its result is y, or a pair with y."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Spec, Plan, Saved, Tensors], *inputs: Any) -> Any:
        spec, plan, save, wanted = call
        tensors = Tensors(*inputs)
        copies = execution.weight_copies(tensors, spec)
        y, saved = execution.forward(
            tensors._replace(**copies) if copies else tensors, spec, plan, save
        )
        stand_in = autograd.save(ctx, tensors, copies, saved, spec, plan, wanted)
        return y if stand_in is None else (y, stand_in)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dsaved: Tensor | None = None) -> Any:
        return None, *autograd.gradients(ctx, dy, dsaved, _backward_with_kernels)


def _matmul_flops(weight: Tensor | None, rows: int) -> int:
    return 0 if weight is None else 2 * rows * weight.numel()


@register_flop_formula(torch.ops.actfuse.forward, get_raw=True)
def _forward_flops(*args: Any, **_: Any) -> int:
    tensors = _unpack(args).tensors
    rows = tensors.x.shape[:-1].numel()
    return sum(_matmul_flops(weight, rows) for weight in (tensors.w1, tensors.w_up, tensors.w2))


@register_flop_formula(torch.ops.actfuse.backward, get_raw=True)
def _backward_flops(
    dy: Tensor, z: Any, normalised: Any, flags: list[bool], *args: Any, **_: Any
) -> int:
    """What eager would count: a matmul that the kernels repeat is counted once."""
    tensors, wanted, rows = _unpack(args).tensors, Tensors(*flags), dy.shape[:-1].numel()
    dinput, dh = needs_dinput(wanted), needs_dh(wanted)
    return (
        _matmul_flops(tensors.w1, rows) * (wanted.w1 + dinput)
        + _matmul_flops(tensors.w_up, rows) * (wanted.w_up + dinput)
        + _matmul_flops(tensors.w2, rows) * (wanted.w2 + dh)
    )


for _device in ("CPU", "CUDA"):
    library.impl("forward", _forward, _device)
    library.impl("backward", _backward, _device)
torch.library.register_fake(forward_op, _fake_forward, lib=library)
torch.library.register_fake(backward_op, _fake_backward, lib=library)
torch.library.register_autograd(
    forward_op, _operator_backward, setup_context=_setup_context, lib=library
)
