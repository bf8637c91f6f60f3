"""The forward and backward pass of every op, put together from kernels and cuBLAS.

Here x and dy are contiguous matrices with at least one row. Matmuls write to `out=`, which autocast
leaves alone: the type was settled when the op was called.
"""

import torch
from torch import Tensor

from actfuse.dispatch.plans import SIMPLE, Step
from actfuse.kernels import (
    bias_act,
    epilogue,
    norm,
    residual,
    weight_grads,
    whole_backward,
    whole_forward,
)
from actfuse.kernels.partial_sums import PartialSums, cast_all
from actfuse.spec import WEIGHTS, Spec, Tensors


def forward(tensors: Tensors, spec: Spec, step: Step, keep_z: bool) -> tuple[Tensor, Tensor | None]:
    """y, and with `keep_z` the pre-activation."""
    if not spec.has_fc1:
        return bias_act.forward(tensors.x, tensors.b1, tensors.param, spec), None
    tensors = _with_ready_weights(tensors, spec, step)
    if step.path == "whole":
        return whole_forward.forward(tensors.unpacked(spec), spec, step.configs[0]), None
    x = norm.fc1_input(tensors, spec)
    if step.path == "epilogue":
        z = _new_matrix(x, spec.z_width, spec) if keep_z else None
        h = epilogue.forward(x, z, tensors.unpacked(spec), spec, step.configs[0])
    else:
        z = _fc1(x, tensors, spec)
        h = bias_act.forward(z, None, tensors.param, spec)
        z = z if keep_z else None
    if not spec.has_fc2:
        return h, z
    branch = _new_matrix(h, spec.out_width, spec)
    if not spec.residual:
        return _linear(h, tensors.w2, tensors.b2, out=branch), z
    return residual.forward(_linear(h, tensors.w2, None, out=branch), tensors, spec), z


def backward(
    dy: Tensor, z: Tensor | None, tensors: Tensors, spec: Spec, step: Step, grads: Tensors
) -> None:
    """Fills those of `grads` that are not None, and computes no other.

    `z` and `tensors.x` are each None if forward did not keep it (see `actfuse.dispatch.saved`).
    """
    # Two kinds of gradient take a last step after the sum over rows.
    sums_param = grads.param is not None and not spec.per_unit and spec.hidden > 1
    applies_scale = tensors.scale is not None and _any(grads.w2, grads.b2, grads.scale)
    row_sums = grads
    if sums_param:
        row_sums = row_sums._replace(param=dy.new_empty(spec.hidden, dtype=torch.float32))
    if applies_scale:
        row_sums = row_sums._replace(**_unscaled_fc2_grads(tensors, grads))

    sums = PartialSums(row_sums.unpacked(spec))
    if not spec.has_fc1:
        x = _unread_z(dy, spec) if tensors.x is None else tensors.x
        bias_act.backward(dy, x, tensors.b1, tensors.param, spec, sums, h=None, dz=grads.x)
    elif step.path in ("whole", "recompute") and _suits_whole_backward(tensors, row_sums):
        _whole_backward(dy, _with_ready_weights(tensors, spec, step), spec, step, sums)
    else:
        step = step if step.path == "epilogue" else SIMPLE
        tensors_ready = _with_ready_weights(tensors, spec, step)
        _layered_backward(dy, z, tensors_ready, spec, step, row_sums, sums)
    sums.finish()

    if sums_param:
        grads.param.copy_(row_sums.param.sum())
    if applies_scale:
        residual.layer_scale_backward(row_sums, tensors, spec, grads)


def _any(*tensors: Tensor | None) -> bool:
    return any(tensor is not None for tensor in tensors)


def _new_matrix(same_rows: Tensor, cols: int, spec: Spec) -> Tensor:
    return same_rows.new_empty((same_rows.shape[0], cols), dtype=spec.dtype)


def _unread_z(dy: Tensor, spec: Spec) -> Tensor:
    """Stands in for z when no wanted gradient depends on it, and so forward kept nothing."""
    return _new_matrix(dy, spec.z_width, spec).zero_()


def _with_ready_weights(tensors: Tensors, spec: Spec, step: Step) -> Tensors:
    """The weights in the matmuls' type. cuBLAS takes any strides, but the kernels do not."""
    copies = spec.transposed and step.path != "simple"
    changed, to_cast = {}, []
    for name in WEIGHTS:
        dtype = getattr(spec.dtypes, name)
        if dtype is not None and (copies or dtype != spec.dtype):
            changed[name] = getattr(tensors, name).contiguous()
            if dtype != spec.dtype:
                to_cast.append(name)
    if to_cast:
        casts = cast_all([changed[name] for name in to_cast], spec.dtype)
        changed.update(zip(to_cast, casts, strict=True))
    return tensors._replace(**changed) if changed else tensors


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    if bias is None:
        return torch.mm(x, weight.T, out=out)
    return torch.addmm(bias.to(x.dtype), x, weight.T, out=out)


def _fc1(x: Tensor, tensors: Tensors, spec: Spec) -> Tensor:
    z = _new_matrix(x, spec.z_width, spec)
    if tensors.w_up is None:
        return _linear(x, tensors.w1, tensors.b1, out=z)
    _linear(x, tensors.w1, tensors.b1, out=z[:, : spec.hidden])
    _linear(x, tensors.w_up, tensors.b_up, out=z[:, spec.hidden :])
    return z


def _weight_grad(grad: Tensor, x: Tensor, out: Tensor | None) -> None:
    """grad.T @ x in out's type, rounded once."""
    if out is None:
        return
    if out.dtype == x.dtype:
        torch.mm(grad.T, x, out=out)
    elif out.is_cuda and out.dtype == torch.float32:
        torch.mm(grad.T, x, out_dtype=out.dtype, out=out)  # only CUDA has this
    else:
        exact = torch.empty_like(out, dtype=torch.float32)
        out.copy_(torch.mm(grad.T.float(), x.float(), out=exact))


def _unscaled_fc2_grads(tensors: Tensors, grads: Tensors) -> dict[str, Tensor]:
    """Room for dw2 and db2 before LayerScale, from which dscale also follows."""
    return {
        name: tensor.new_empty(tensor.shape, dtype=torch.float32)
        for name, tensor in (("w2", tensors.w2), ("b2", tensors.b2))
        if tensor is not None and _any(getattr(grads, name), grads.scale)
    }


def _suits_whole_backward(tensors: Tensors, grads: Tensors) -> bool:
    """The whole-MLP kernels need x, and compute the gradients of all weights or of none."""
    if tensors.x is None:
        return False
    if grads.w1 is not None and grads.w2 is not None:
        return (grads.w_up is None) == (tensors.w_up is None)
    return grads.any_before_fc1 and not _any(grads.w1, grads.b1, grads.w_up, grads.b_up, grads.w2)


def _whole_backward(
    dy: Tensor, tensors: Tensors, spec: Spec, step: Step, sums: PartialSums
) -> None:
    tensors, trains_weights = tensors.unpacked(spec), sums.grads.w1 is not None
    dx_config, dw_config = step.configs
    store_hidden = trains_weights and step.path == "whole"
    stored = whole_backward.backward(dy, tensors, spec, sums, dx_config, store_hidden=store_hidden)
    if trains_weights:
        weight_grads.backward(stored, tensors, spec, sums, dw_config)


def _layered_backward(
    dy: Tensor,
    z: Tensor | None,
    tensors: Tensors,
    spec: Spec,
    step: Step,
    grads: Tensors,
    sums: PartialSums,
) -> None:
    """One layer at a time. Each temporary is freed as soon as it can be."""
    kept, scaled = residual.backward(dy, tensors, spec, sums) if spec.has_fc2 else (dy, dy)
    trains_fc1 = _any(grads.w1, grads.w_up)
    h = None if grads.w2 is None else _new_matrix(dy, spec.hidden, spec)
    dz = _new_matrix(dy, spec.z_width, spec) if grads.any_before_fc1 or trains_fc1 else None
    through_activation = _any(dz, grads.b1, grads.b_up, grads.param)
    if h is None and not through_activation:
        return

    x = None  # fc1's input
    if tensors.x is not None and (z is None or trains_fc1):
        x = norm.fc1_input(tensors, spec)
    in_epilogue = through_activation and step.path == "epilogue"
    if z is None and x is None:
        z = _unread_z(dy, spec)
    if in_epilogue:
        unpacked = tensors.unpacked(spec)
        epilogue.backward(scaled, x, z, unpacked, spec, sums, step.configs[0], h=h, dz=dz)
    else:
        if z is None:
            assert x is not None
            z = _fc1(x, tensors, spec)
        if through_activation:
            dh = dy
            if spec.has_fc2:
                dh = torch.mm(scaled, tensors.w2, out=_new_matrix(dy, spec.hidden, spec))
            bias_act.backward(dh, z, None, tensors.param, spec, sums, h=h, dz=dz)
            del dh
        else:
            h = bias_act.forward(z, None, tensors.param, spec)
    del z
    if h is not None:
        _weight_grad(kept, h, out=grads.w2)
    del h
    if dz is not None:
        _fc1_backward(dy, dz, x, tensors, spec, grads, sums)


def _fc1_backward(
    dy: Tensor,
    dz: Tensor,
    x: Tensor | None,
    tensors: Tensors,
    spec: Spec,
    grads: Tensors,
    sums: PartialSums,
) -> None:
    """From dz: the gradients of fc1's weights, of the norm and of x. `x` is fc1's input."""
    dup = None
    if tensors.w_up is not None:
        dz, dup = dz.chunk(2, 1)
    if x is not None:
        _weight_grad(dz, x, out=grads.w1)
        if dup is not None:
            _weight_grad(dup, x, out=grads.w_up)
    if not grads.any_before_fc1:
        return
    has_last_step = spec.norm is not None or spec.residual
    is_dx = not has_last_step and grads.x.dtype == spec.dtype
    dinput = grads.x if is_dx else _new_matrix(dy, spec.width, spec)
    torch.mm(dz, tensors.w1, out=dinput)
    if dup is not None:
        dinput.addmm_(dup, tensors.w_up)
    if has_last_step:
        norm.backward(dinput, dy, tensors, spec, sums)
    elif not is_dx:
        grads.x.copy_(dinput)
