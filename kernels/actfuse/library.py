"""The kernels as two opaque PyTorch operators, forward and backward, joined by autograd.

They take the activation and the plan as text, so that a compiled or exported graph holds both.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from triton.runtime.errors import OutOfResources

from actfuse import passes
from actfuse.activations import get_activation
from actfuse.checks import Call
from actfuse.operands import Operands, Settings, output_dtype
from actfuse.plans import SIMPLE, Plan, Step
from actfuse.reference import evaluate

T = TypeVar("T")

_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None)))
_COUNT = len(Operands._fields)
_TENSORS = "Tensor x, " + ", ".join(f"Tensor? {name}" for name in Operands._fields[1:])
_CALL = f"{_TENSORS}, str act, ScalarType dtype, bool gated, float? eps, str plan"
_library = torch.library.Library("actfuse", "DEF")
_library.define(f"forward({_CALL}, bool training) -> (Tensor, Tensor)")
_library.define(f"backward({_CALL}, Tensor dy, Tensor z, bool[] wanted) -> Tensor[]")
forward = torch.ops.actfuse.forward.default
backward = torch.ops.actfuse.backward.default


def _parse(args: tuple[Any, ...]) -> tuple[Operands, Settings, Plan]:
    act, dtype, gated, eps, plan = args[_COUNT : _COUNT + 5]
    settings = Settings(get_activation(act), dtype, gated, eps)
    return Operands(*args[:_COUNT]), settings, Plan.parse(plan)


def _rows(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous()
    return tensor if tensor.dim() == 2 else tensor.view(-1, tensor.shape[-1])


def _dense(o: Operands) -> Operands:
    """x as a contiguous matrix, and every vector contiguous."""
    rest = [t if t is None or t.dim() == 2 else t.contiguous() for t in o[1:]]
    return Operands(_rows(o.x), *rest)


def _on_device(x: Tensor, step: Step, work: Callable[[Step], T]) -> T:
    """Run on x's device. A step that does not fit that device gives way to the simple path."""
    if x.is_cuda and x.get_device() != torch.cuda.current_device():
        with torch.cuda.device_of(x):
            return _on_device(x, step, work)
    try:
        return work(step)
    except OutOfResources:
        return work(SIMPLE)


def _keeps_z(o: Operands, plan: Plan, training: bool) -> bool:
    return training and o.w1 is not None and plan.forward.keeps_z


def _empty_outputs(*args: Any) -> tuple[Tensor, Tensor]:
    o, s, plan = _parse(args)
    lead = o.x.shape[:-1]
    y = o.x.new_empty((*lead, o.out_width), dtype=output_dtype(o, s.dtype, s.eps is not None))
    kept_rows = math.prod(lead) if _keeps_z(o, plan, args[-1]) else 0
    return y, o.x.new_empty((kept_rows, s.parts * o.hidden), dtype=s.dtype)


def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    o, s, plan = _parse(args)
    if o.x.numel() == 0:
        return _empty_outputs(*args)
    dense, keep_z = _dense(o), _keeps_z(o, plan, args[-1])
    y, z = _on_device(o.x, plan.forward, lambda step: passes.forward(dense, s, step, keep_z))
    # A view of y would refuse a later in-place op, such as a residual add.
    return y.resize_(*o.x.shape[:-1], y.shape[1]), z


def _empty_gradients(*args: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, wanted in zip(args, args[-1], strict=False) if wanted]


def _spread(grads: list[Tensor], wanted: list[bool]) -> Operands:
    remaining = iter(grads)
    return Operands(*(next(remaining) if flag else None for flag in wanted))


def _backward(*args: Any) -> list[Tensor]:
    (o, s, plan), (dy, z, wanted) = _parse(args), args[-3:]
    outs = _empty_gradients(*args)
    if o.x.numel() == 0:
        return [out.zero_() for out in outs]
    dense, grads = _dense(o), _spread(outs, wanted)
    if grads.x is not None:
        grads = grads._replace(x=_rows(grads.x))
    dy, z = _rows(dy), z.contiguous() if z.shape[0] else None
    _on_device(o.x, plan.backward, lambda step: passes.backward(dy, z, dense, s, step, grads))
    return outs


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:_COUNT], output[1])
    ctx.settings = inputs[_COUNT:-1]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiable_gradients(
    dy: Tensor, tensors: list[Tensor | None], settings: tuple[Any, ...], wanted: list[bool]
) -> list[Tensor]:
    """Through the reference, for `create_graph=True` and for a batch of gradients."""
    act, dtype, gated, eps, _ = settings
    with torch.enable_grad(), torch.autocast(dy.device.type, enabled=False):
        # Views, so that a tensor passed twice, or made from another, gets only its own share.
        o = Operands(*(None if t is None else t.view_as(t) for t in tensors))
        y = evaluate(Call(o, dtype, gated, eps), get_activation(act))
    inputs = [t for t, flag in zip(o, wanted, strict=True) if flag]
    graph = torch.is_grad_enabled()
    return list(torch.autograd.grad(y, inputs, dy, create_graph=graph, materialize_grads=True))


def _is_batched(dy: Tensor) -> bool:
    functorch = torch._C._functorch
    return not torch.compiler.is_compiling() and (
        functorch.is_legacy_batchedtensor(dy) or functorch.is_functorch_wrapped_tensor(dy)
    )


def _observed(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether a tracer, a mode or a tensor subclass needs to see the call as an operator."""
    return (
        torch.compiler.is_compiling()
        or is_in_torch_dispatch_mode()
        or torch.overrides.has_torch_function(tensors[:1])
        or torch.jit.is_tracing()
        or not _PLAIN.issuperset(map(type, tensors))
    )


def _autograd(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return (None,) * len(ctx.needs_input_grad)
    *tensors, z = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[:_COUNT])
    if torch.is_grad_enabled() or _is_batched(dy):
        grads = _differentiable_gradients(dy, tensors, ctx.settings, wanted)
    else:
        # The dispatcher also gives memory to the zeros that some derivatives leave without any.
        operator = backward if _observed((*tensors, dy)) or dy._is_zerotensor() else _backward
        grads = operator(*tensors, *ctx.settings, dy, z, wanted)
    return (*_spread(grads, wanted), *[None] * (len(ctx.needs_input_grad) - _COUNT))


class _Direct(torch.autograd.Function):
    """The forward operator without the dispatcher, which takes longer than a small layer does."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        outputs = _forward(*args)
        _save(ctx, args, outputs)
        return outputs

    backward = staticmethod(_autograd)


def apply(call: Call, act: str, plan: str) -> Tensor:
    o = call.operands
    training = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in o)
    operator = forward if _observed(o) else _Direct.apply if training else _forward
    return operator(*o, act, call.dtype, call.gated, call.eps, plan, training)[0]


for _device in ("CPU", "CUDA"):
    _library.impl("forward", _forward, _device)
    _library.impl("backward", _backward, _device)
torch.library.register_fake(forward, _empty_outputs, lib=_library)
torch.library.register_fake(backward, _empty_gradients, lib=_library)
torch.library.register_autograd(forward, _autograd, setup_context=_save, lib=_library)
