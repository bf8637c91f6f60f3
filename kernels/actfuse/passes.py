"""Forward and backward of every op, put together from kernels and cuBLAS as a plan's step says.

Here x is a contiguous matrix of at least one row. Products write to `out=`, which autocast leaves
alone: the type was settled when the op was called.
"""

import torch
from torch import Tensor

from actfuse.kernels import bias_act, epilogue, norm, weight_grads, whole_backward, whole_forward
from actfuse.kernels.sums import Sums, convert, sum_rows
from actfuse.operands import Operands, Settings
from actfuse.plans import SIMPLE, Step


def _with_weights(o: Operands, s: Settings, step: Step) -> Operands:
    """The weights in the products' type. cuBLAS takes any strides; the kernels do not."""
    changed = {}
    for name in ("w1", "w_up", "w2"):
        w = getattr(o, name)
        if w is not None and (w.dtype != s.dtype or (step != SIMPLE and not w.is_contiguous())):
            changed[name] = w.contiguous()
    if not changed:
        return o
    stale = [name for name, w in changed.items() if w.dtype != s.dtype]
    changed.update(zip(stale, convert([changed[name] for name in stale], s.dtype), strict=True))
    return o._replace(**changed)


def _matrix(rows: int, cols: int, o: Operands, s: Settings) -> Tensor:
    return torch.empty((rows, cols), dtype=s.dtype, device=o.x.device)


def _linear(x: Tensor, w: Tensor, b: Tensor | None, out: Tensor) -> Tensor:
    if b is None:
        return torch.mm(x, w.T, out=out)
    return torch.addmm(b.to(x.dtype), x, w.T, out=out)


def _product(a: Tensor, b: Tensor, out: Tensor) -> None:
    """a b in out's type, rounded once."""
    if out.dtype == a.dtype:
        torch.mm(a, b, out=out)
    elif out.is_cuda and out.dtype == torch.float32:
        torch.mm(a, b, out_dtype=out.dtype, out=out)  # only CUDA has this
    else:
        out.copy_(torch.mm(a.float(), b.float(), out=torch.empty_like(out, dtype=torch.float32)))


def _blocks(z: Tensor, o: Operands) -> list[tuple[Tensor, str, str]]:
    """The columns of a pre-activation that each weight makes, and the names of it and its bias."""
    if o.w_up is None:
        return [(z, "w1", "b1")]
    return [(z[:, : o.hidden], "w1", "b1"), (z[:, o.hidden :], "w_up", "b_up")]


def _project(x: Tensor, o: Operands, s: Settings) -> Tensor:
    z = _matrix(x.shape[0], s.parts * o.hidden, o, s)
    for block, w, b in _blocks(z, o):
        _linear(x, getattr(o, w), getattr(o, b), block)
    return z


def forward(o: Operands, s: Settings, step: Step, keep_z: bool) -> tuple[Tensor, Tensor]:
    """The output, and the pre-activation, which has no rows unless `keep_z`."""
    rows, hidden = o.x.shape[0], o.hidden
    z = _matrix(rows if keep_z and step != SIMPLE else 0, s.parts * hidden, o, s)
    if o.w1 is None:
        return bias_act.forward(o.x, o.b1, o, s), z
    o = _with_weights(o, s, step)
    if step.path == "whole":
        return whole_forward.forward(o.unpacked(hidden), s, step.tiles[0]), z
    x = norm.layer_input(o, s)
    if step.path == "epilogue":
        h = epilogue.forward(x, z, o.unpacked(hidden), s, step.tiles[0])
    else:
        projected = _project(x, o, s)
        h, z = bias_act.forward(projected, None, o, s), projected if keep_z else z
    if o.w2 is None:
        return h, z
    branch = _matrix(rows, o.out_width, o, s)
    if s.eps is None:
        return _linear(h, o.w2, o.b2, branch), z
    return norm.add_residual(_linear(h, o.w2, None, branch), o, s), z


def backward(
    dy: Tensor, z: Tensor | None, o: Operands, s: Settings, step: Step, grads: Operands
) -> None:
    """Fill those of `grads` that are not None, and compute no other."""
    hidden, direct = o.hidden, _direct_gradients(o, grads)
    sums = Sums(direct.unpacked(hidden))
    if o.w1 is None:
        bias_act.backward(o.x, o.b1, dy, None, grads.x, o, s, sums)
    elif step.path in ("whole", "recompute") and _suits_whole(o, direct):
        halves = _with_weights(o, s, step).unpacked(hidden)
        stored = direct.w1 is not None and step.path == "whole"
        transients = whole_backward.backward(
            dy, halves, s, sums, step.tiles[0], store_hidden=stored
        )
        if direct.w1 is not None:
            weight_grads.backward(transients, halves, s, sums, step.tiles[1])
    else:
        step = step if step.path == "epilogue" else SIMPLE
        _layered_backward(dy, z, _with_weights(o, s, step), s, step, direct, sums)
    sum_rows(sums.jobs)
    if direct.param is not grads.param:
        grads.param.copy_(direct.param.sum())
    if direct.w2 is not grads.w2 or direct.b2 is not grads.b2:
        norm.apply_layer_scale(o, direct, grads)


def _direct_gradients(o: Operands, grads: Operands) -> Operands:
    """What the passes over the rows must sum: `grads`, with fp32 stand-ins where a step follows."""
    stand_ins = {}
    if grads.param is not None and o.param.shape[0] != o.hidden:
        stand_ins["param"] = o.x.new_empty(o.hidden, dtype=torch.float32)
    if o.scale is not None:
        for name, value in (("w2", o.w2), ("b2", o.b2)):
            if value is not None and (getattr(grads, name) is not None or grads.scale is not None):
                stand_ins[name] = value.new_empty(value.shape, dtype=torch.float32)
    return grads._replace(**stand_ins) if stand_ins else grads


def _any(*grads: Tensor | None) -> bool:
    return any(grad is not None for grad in grads)


def _suits_whole(o: Operands, g: Operands) -> bool:
    """The whole-MLP kernels sum the gradients of all weights or of none."""
    if g.w1 is not None and g.w2 is not None:
        return (g.w_up is None) == (o.w_up is None)
    return g.reach_input and not _any(g.w1, g.b1, g.w_up, g.b_up, g.w2)


def _layered_backward(
    dy: Tensor, z: Tensor | None, o: Operands, s: Settings, step: Step, g: Operands, sums: Sums
) -> None:
    rows, hidden = o.x.shape[0], o.hidden
    x = norm.layer_input(o, s) if z is None or _any(g.w1, g.w_up) else None
    h = _matrix(rows, hidden, o, s) if g.w2 is not None else None
    dz = _matrix(rows, s.parts * hidden, o, s) if g.reach_input or _any(g.w1, g.w_up) else None
    kept, scaled = (dy, dy) if o.w2 is None else norm.branch_gradients(dy, o, s, sums)

    def pre_activation() -> Tensor:
        if z is not None:
            return z
        assert x is not None
        return _project(x, o, s)

    if not _any(dz, g.b1, g.b_up, g.param):
        h = None if h is None else bias_act.forward(pre_activation(), None, o, s)
    elif step.path == "epilogue":
        source = x if z is None else None
        epilogue.backward(source, z, scaled, h, dz, o.unpacked(hidden), s, sums, step.tiles[0])
    else:
        dh = dy if o.w2 is None else torch.mm(scaled, o.w2, out=_matrix(rows, hidden, o, s))
        bias_act.backward(pre_activation(), None, dh, h, dz, o, s, sums)
        del dh
    if h is not None:
        _product(kept.T, h, g.w2)
    del h
    if dz is None:
        return

    blocks = _blocks(dz, o)
    for block, w, _ in blocks:
        if getattr(g, w) is not None:
            assert x is not None
            _product(block.T, x, getattr(g, w))
    if g.reach_input:
        in_place = s.eps is None and g.x.dtype == s.dtype
        dx = g.x if in_place else _matrix(rows, o.x.shape[1], o, s)
        torch.mm(blocks[0][0], o.w1, out=dx)
        if o.w_up is not None:
            dx.addmm_(blocks[1][0], o.w_up)
        if s.eps is not None:
            norm.input_gradient(dx, dy, o, s, sums)
        elif not in_place:
            g.x.copy_(dx)
