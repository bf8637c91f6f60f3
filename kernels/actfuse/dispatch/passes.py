"""The forward and backward pass of every op, put together from kernels and cuBLAS.

Here x and dy are contiguous and not empty. Matmuls write to `out=`, which autocast leaves alone:
the type was settled when the op was called.
"""

from torch import Tensor

from actfuse.dispatch import layered
from actfuse.dispatch.plans import SIMPLE, Step
from actfuse.dispatch.saved import NOTHING, Saved, suits_whole_backward
from actfuse.dispatch.weights import ready_weights
from actfuse.kernels import bias_act, weight_grads, whole_backward, whole_forward
from actfuse.kernels.normalised import allocate_normalised, equivalent_x
from actfuse.kernels.partial_sums import PartialSums
from actfuse.spec import Spec, Tensors


def forward(tensors: Tensors, spec: Spec, step: Step, save: Saved) -> tuple[Tensor, Saved]:
    """y, and the tensors that `save` asks for. The whole-MLP path cannot save z."""
    x = tensors.x
    if not spec.has_fc1:
        return bias_act.forward(x, tensors.b1, tensors.param, spec), NOTHING
    tensors = ready_weights(tensors, spec, contiguous=step.path != "simple")
    normalised = allocate_normalised(x, x.numel() // spec.width, spec) if save.normalised else None
    if step.path == "whole":
        y = whole_forward.forward(normalised, tensors.unpacked(spec), spec, step.configs[0])
        return y, Saved(normalised=normalised)
    y, z = layered.forward(normalised, _with_matrix_x(tensors), spec, step, keep_z=bool(save.z))
    if x.dim() != 2:
        y.resize_(*x.shape[:-1], spec.out_width)  # a view would refuse a later in-place op
    return y, Saved(z, normalised)


def backward(
    dy: Tensor, saved: Saved, tensors: Tensors, spec: Spec, step: Step, grads: Tensors
) -> None:
    """Fills those of `grads` that are not None, and computes no other.

    `tensors.x` is None if forward did not keep it.
    """
    if not spec.has_fc1:
        sums, x = PartialSums(grads), layered.unread_z(dy, spec) if tensors.x is None else tensors.x
        bias_act.backward(dy, x, tensors.b1, tensors.param, spec, sums, h=None, dz=grads.x)
        return sums.finish()
    if step.path == "whole":
        has_input = tensors.x is not None or saved.normalised is not None
        if has_input and suits_whole_backward(spec, Tensors(*[g is not None for g in grads])):
            tensors = ready_weights(tensors, spec, contiguous=True)
            return _whole_backward(dy, saved.normalised, tensors.unpacked(spec), spec, step, grads)
        step = SIMPLE
    if tensors.x is None and saved.normalised is not None:
        tensors = tensors._replace(x=equivalent_x(saved.normalised, spec))
    tensors = ready_weights(_with_matrix_x(tensors), spec, contiguous=step.path != "simple")
    layered.backward(
        dy.view(-1, spec.out_width), saved.z, tensors, spec, step, _with_matrix_x(grads)
    )


def _with_matrix_x(tensors: Tensors) -> Tensors:
    x = tensors.x
    return tensors if x is None or x.dim() == 2 else tensors._replace(x=x.view(-1, x.shape[-1]))


def _whole_backward(
    dy: Tensor, normalised: Tensor | None, tensors: Tensors, spec: Spec, step: Step, grads: Tensors
) -> None:
    sums, (dx_config, dw_config) = PartialSums(grads.unpacked(spec)), step.configs
    stored = whole_backward.backward(dy, normalised, tensors, spec, sums, dx_config)
    if stored is not None:
        weight_grads.backward(stored, tensors, spec, sums, dw_config)
    sums.finish()
