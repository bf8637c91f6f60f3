"""Runs a pass on tensors as users give them: any leading axes, any strides, any device index."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from actfuse.dispatch import passes, selection
from actfuse.dispatch.plans import SIMPLE, Plan, Step
from actfuse.dispatch.saved import Saved
from actfuse.dispatch.weights import cast_weights
from actfuse.kernels.normalised import allocate_normalised
from actfuse.spec import AnySpec, Spec, Tensors

Result = TypeVar("Result")


def forward(tensors: Tensors, spec: Spec, plan: Plan, save: Saved) -> tuple[Tensor, Saved]:
    """y, and the tensors that `save` asks for."""
    x = tensors.x
    if x.numel() == 0:
        return empty_outputs(x, spec, save)
    dense = _dense(tensors, plan.forward)
    return run_step(
        lambda step: passes.forward(dense, spec, step, save), plan.forward, plan, spec, x
    )


def weight_copies(tensors: Tensors, spec: Spec) -> dict[str, Tensor]:
    """`cast_weights`, on the weights' own device."""
    if spec.dtypes.w1 in (None, spec.dtype) and spec.dtypes.w2 in (None, spec.dtype):
        return {}
    with torch.cuda.device_of(tensors.x):
        return cast_weights(tensors, spec)


def empty_outputs(x: Tensor, spec: Spec, save: Saved) -> tuple[Tensor, Saved]:
    y, rows = (
        x.new_empty((*x.shape[:-1], spec.out_width), dtype=spec.output_dtype),
        x.numel() // spec.width,
    )
    z = x.new_empty((rows, spec.z_width), dtype=spec.dtype) if save.z else None
    return y, Saved(z, allocate_normalised(x, rows, spec) if save.normalised else None)


def backward(
    dy: Tensor, saved: Saved, tensors: Tensors, spec: Spec, plan: Plan, wanted: Tensors
) -> Tensors:
    """The gradient of each tensor for which `wanted` holds True."""
    grads = empty_gradients(dy, tensors, spec, wanted)
    if dy.numel() == 0:
        return Tensors(*[None if grad is None else grad.zero_() for grad in grads])
    dy, dense = dense_rows(dy, plan.backward), _dense(tensors, plan.backward)
    run_step(
        lambda step: passes.backward(dy, saved, dense, spec, step, grads),
        plan.backward,
        plan,
        spec,
        dy,
    )
    return grads


def empty_gradients(dy: Tensor, tensors: Tensors, spec: Spec, wanted: Tensors) -> Tensors:
    """In the types of the spec: `tensors` may hold copies of the weights, and may lack x."""
    dx = dy.new_empty((*dy.shape[:-1], spec.width), dtype=spec.dtypes.x) if wanted.x else None
    others = [
        torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)
        if flag
        else None
        for tensor, dtype, flag in zip(tensors[1:], spec.dtypes[1:], wanted[1:], strict=True)
    ]
    return Tensors(dx, *others)


def dense_rows(tensor: Tensor, step: Step) -> Tensor:
    """x or dy, contiguous. For the matmul kernels it must also start at a multiple of 16 bytes:
    otherwise Triton compiles a variant with slow loads, which Triton 3.6's ptxas gets wrong."""
    tensor = tensor.contiguous()
    return tensor.clone() if step.configs and tensor.data_ptr() % 16 else tensor


def _dense(tensors: Tensors, step: Step) -> Tensors:
    """Makes x and each vector contiguous. `ready_weights` does so for the weights."""
    x = None if tensors.x is None else dense_rows(tensors.x, step)
    return Tensors(x, *[t if t is None or t.dim() == 2 else t.contiguous() for t in tensors[1:]])


def run_step(
    work: Callable[[Step], Result], step: Step, plan: Plan, spec: AnySpec, on: Tensor
) -> Result:
    """`work(step)`, with the device of `on` as the current one."""
    if on.is_cuda and on.get_device() != torch.cuda.current_device():
        with torch.cuda.device_of(on):
            return run_step(work, step, plan, spec, on)
    try:
        return work(step)
    except OutOfResources as error:
        if plan.forced or step == SIMPLE:
            raise
        selection.abandon(step, spec, on.device, error)
        return work(SIMPLE)
