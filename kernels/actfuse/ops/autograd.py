"""Saves tensors for backward, and computes the gradients with the kernels or with the reference."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actfuse import _private, reference
from actfuse.dispatch.plans import Plan
from actfuse.dispatch.saved import Saved, keeps_x, kept_copies
from actfuse.kernels.normalised import equivalent_x, split_normalised
from actfuse.spec import Spec, Tensors

# (dy, saved, tensors, the weights' copies, spec, plan, wanted) -> gradients
Backward = Callable[[Tensor, Saved, Tensors, dict[str, Tensor], Spec, Plan, Tensors], Tensors]


def save(
    ctx: Any,
    tensors: Tensors,
    copies: dict[str, Tensor],
    saved: Saved,
    spec: Spec,
    plan: Plan,
    wanted: Tensors,
) -> Tensor | None:
    """Returns the tensor that is kept in the place of x, if any. It must become a differentiable
    output, because a second derivative reaches x through it."""
    ctx.spec, ctx.plan, ctx.wanted = spec, plan, wanted
    stand_in = None
    if not keeps_x(spec, wanted, saved):
        ctx.leading, tensors = tensors.x.shape[:-1], tensors._replace(x=None)
        stand_in = saved.normalised if saved.z is None else saved.z
    if copies:
        copies = kept_copies(copies, wanted)
    ctx.copied = tuple(copies)
    ctx.save_for_backward(*saved, *tensors, *copies.values())
    ctx.set_materialize_grads(False)
    return stand_in


def gradients(
    ctx: Any, dy: Tensor | None, dsaved: Tensor | None, with_kernels: Backward
) -> Tensors:
    """`dsaved` is the gradient of the tensor that `save` returned."""
    if dy is None and dsaved is None:
        return Tensors()
    z, normalised, *rest = ctx.saved_tensors
    count = len(Tensors._fields)
    saved, tensors = Saved(z, normalised), Tensors(*rest[:count])
    if dy is None or dsaved is not None or torch.is_grad_enabled() or _is_batched(dy):
        return _reference_gradients(dy, dsaved, saved, tensors, ctx)
    copies = dict(zip(ctx.copied, rest[count:], strict=True))
    return with_kernels(dy, saved, tensors, copies, ctx.spec, ctx.plan, ctx.wanted)


def _is_batched(dy: Tensor) -> bool:
    return not torch.compiler.is_compiling() and _private.is_batched(dy)


def _reference_gradients(
    dy: Tensor | None, dsaved: Tensor | None, saved: Saved, tensors: Tensors, ctx: Any
) -> Tensors:
    """Gradients that can be differentiated again, or that come in a batch."""
    given = dsaved if dy is None else dy
    assert given is not None
    create_graph, spec = torch.is_grad_enabled(), ctx.spec
    with torch.enable_grad(), torch.autocast(given.device.type, enabled=False):
        # Through views, a tensor that was passed twice gets each gradient separately.
        tensors = Tensors(*[None if t is None else t.view_as(t) for t in tensors])
        if saved.normalised is not None:
            tensors, replayed = _replay_from_normalised(
                saved.normalised, tensors, spec, ctx.leading
            )
            z_and_up = reference.pre_activation(tensors, spec)
        elif tensors.x is None:
            tensors, z_and_up, replayed = _replay_from_z(
                saved.z, tensors, spec, ctx.leading, given.device
            )
        else:
            z_and_up, replayed = reference.pre_activation(tensors, spec), None
        y = reference.output(z_and_up, tensors, spec)
    pairs: list[Any] = [pair for pair in ((y, dy), (replayed, dsaved)) if pair[1] is not None]
    names = [name for name, flag in zip(Tensors._fields, ctx.wanted, strict=True) if flag]
    grads = torch.autograd.grad(
        [output for output, _ in pairs],
        [getattr(tensors, name) for name in names],
        [grad for _, grad in pairs],
        create_graph=create_graph,
        materialize_grads=True,
    )
    return Tensors(**dict(zip(names, grads, strict=True)))


def _replay_from_normalised(
    normalised: Tensor, tensors: Tensors, spec: Spec, leading: tuple[int, ...]
) -> tuple[Tensors, Tensor]:
    """The tensors with an x that has the same norm, and `normalised` as a function of that x.

    Both directions treat rstd as a constant, so together they pass a gradient on to x unchanged.
    """
    x = equivalent_x(normalised, spec).view(*leading, spec.width)
    n = (x.view(-1, spec.width) * split_normalised(normalised, spec)[1]).to(spec.dtype).flatten()
    return tensors._replace(x=x), F.pad(n, (0, normalised.numel() - n.numel()))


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
