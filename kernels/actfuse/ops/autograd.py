"""Saves tensors for backward, and computes the gradients with the kernels or with the reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from actfuse import _private, reference
from actfuse.dispatch.plans import Plan
from actfuse.dispatch.saved import keeps_x
from actfuse.spec import Spec, Tensors

# (dy, z, tensors, spec, plan, wanted) -> gradients
Backward = Callable[[Tensor, Tensor | None, Tensors, Spec, Plan, Tensors], Tensors]


def save(
    ctx: Any, tensors: Tensors, z: Tensor | None, spec: Spec, plan: Plan, wanted: Tensors
) -> bool:
    """Returns True if `z` is kept in the place of x. It must then be a differentiable output."""
    drops_x = not keeps_x(spec, wanted, has_z=z is not None)
    ctx.save_for_backward(z, *(tensors._replace(x=None) if drops_x else tensors))
    ctx.spec, ctx.plan, ctx.wanted = spec, plan, wanted
    ctx.set_materialize_grads(False)
    if drops_x:
        ctx.leading = tensors.x.shape[:-1]
    return drops_x and z is not None


def gradients(ctx: Any, dy: Tensor | None, dz: Tensor | None, with_kernels: Backward) -> Tensors:
    """`dz` is the gradient of the saved z, which only a second derivative has."""
    if dy is None and dz is None:
        return Tensors()
    z, *saved = ctx.saved_tensors
    tensors = Tensors(*saved)
    if dy is None or dz is not None or torch.is_grad_enabled() or _is_batched(dy):
        return _reference_gradients(dy, dz, z, tensors, ctx)
    return with_kernels(dy, z, tensors, ctx.spec, ctx.plan, ctx.wanted)


def _is_batched(dy: Tensor) -> bool:
    return not torch.compiler.is_compiling() and _private.is_batched(dy)


def _reference_gradients(
    dy: Tensor | None, dz: Tensor | None, z: Tensor | None, tensors: Tensors, ctx: Any
) -> Tensors:
    """Gradients that can be differentiated again, or that come in a batch."""
    given = dz if dy is None else dy
    assert given is not None
    create_graph, spec = torch.is_grad_enabled(), ctx.spec
    with torch.enable_grad(), torch.autocast(given.device.type, enabled=False):
        # Through views, a tensor that was passed twice gets each gradient separately.
        tensors = Tensors(*[None if t is None else t.view_as(t) for t in tensors])
        if tensors.x is None:
            tensors, z_and_up, new_z = _replay_from_z(z, tensors, spec, ctx.leading, given.device)
        else:
            z_and_up, new_z = reference.pre_activation(tensors, spec), None
        y = reference.output(z_and_up, tensors, spec)
    pairs: list[Any] = [(out, grad) for out, grad in ((y, dy), (new_z, dz)) if grad is not None]
    names = [name for name, flag in zip(Tensors._fields, ctx.wanted, strict=True) if flag]
    grads = torch.autograd.grad(
        [out for out, _ in pairs],
        [getattr(tensors, name) for name in names],
        [grad for _, grad in pairs],
        create_graph=create_graph,
        materialize_grads=True,
    )
    return Tensors(**dict(zip(names, grads, strict=True)))


def _replay_from_z(
    z: Tensor | None, tensors: Tensors, spec: Spec, leading: tuple[int, ...], device: torch.device
) -> tuple[Tensors, tuple[Tensor, ...], Tensor]:
    """The reference's pre-activation when x was not kept.

    fc1's weights are then frozen, so z is linear in x and in the biases. Any values for those give
    the right Jacobian, and the saved z gives the right value. Returns the tensors with those
    stand-ins, z and up, and the stand-ins' own z as a matrix.
    """
    zeros = torch.zeros((*leading, spec.width), dtype=spec.dtypes.x, device=device)
    stand_ins = {"x": zeros, "b1": tensors.b1, "b_up": tensors.b_up}
    tensors = tensors._replace(
        **{name: t.detach().requires_grad_() for name, t in stand_ins.items() if t is not None}
    )
    linear = torch.cat(reference.pre_activation(tensors, spec._replace(norm=None)), -1)
    replayed = linear if z is None else z.view(linear.shape) + (linear - linear.detach())
    return tensors, replayed.chunk(2 if spec.gated else 1, -1), linear.view(-1, spec.z_width)
