"""The paths that run an MLP one layer at a time: `epilogue` and `simple`.

Here x and dy are matrices, and the weights are in the matmuls' type.
"""

import torch
from torch import Tensor

from actfuse.dispatch.plans import Step
from actfuse.kernels import bias_act, epilogue, norm, residual
from actfuse.kernels.partial_sums import PartialSums
from actfuse.spec import Spec, Tensors


def forward(
    normalised: Tensor | None, tensors: Tensors, spec: Spec, step: Step, keep_z: bool
) -> tuple[Tensor, Tensor | None]:
    """y, and with `keep_z` the pre-activation. It fills `normalised` if that is given."""
    x = norm.fc1_input(tensors, spec, normalised)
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
    applies_scale = tensors.scale is not None and _any(grads.w2, grads.b2, grads.scale)
    unscaled = grads._replace(**_unscaled_fc2_grads(tensors, grads)) if applies_scale else grads
    sums = PartialSums(unscaled.unpacked(spec))
    _backward_without_scale(dy, z, tensors, spec, step, unscaled, sums)
    sums.finish()
    if applies_scale:
        residual.layer_scale_backward(unscaled, tensors, spec, grads)


def _any(*tensors: Tensor | None) -> bool:
    return any(tensor is not None for tensor in tensors)


def _new_matrix(same_rows: Tensor, cols: int, spec: Spec) -> Tensor:
    return same_rows.new_empty((same_rows.shape[0], cols), dtype=spec.dtype)


def unread_z(dy: Tensor, spec: Spec) -> Tensor:
    """Stands in for z when no wanted gradient depends on it, and so forward kept nothing."""
    return dy.new_zeros((*dy.shape[:-1], spec.z_width), dtype=spec.dtype)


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


def _backward_without_scale(
    dy: Tensor,
    z: Tensor | None,
    tensors: Tensors,
    spec: Spec,
    step: Step,
    grads: Tensors,
    sums: PartialSums,
) -> None:
    """Leaves LayerScale out of dw2 and db2. Each temporary is freed as soon as it can be."""
    kept, scaled = residual.backward(dy, tensors, spec, sums) if spec.has_fc2 else (dy, dy)
    trains_fc1 = _any(grads.w1, grads.w_up)
    h = None if grads.w2 is None else _new_matrix(dy, spec.hidden, spec)
    needs_dinput = _any(grads.x, grads.norm_weight, grads.norm_bias)
    dz = _new_matrix(dy, spec.z_width, spec) if needs_dinput or trains_fc1 else None
    through_activation = _any(dz, grads.b1, grads.b_up, grads.param)
    if h is None and not through_activation:
        return

    x = None  # fc1's input
    if tensors.x is not None and (z is None or trains_fc1):
        x = norm.fc1_input(tensors, spec)
    in_epilogue = through_activation and step.path == "epilogue"
    if z is None and x is None:
        z = unread_z(dy, spec)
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
    if not _any(grads.x, grads.norm_weight, grads.norm_bias):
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
