"""Runs a pass on tensors as users give them: any leading axes, any strides, any device index."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from actfuse.dispatch import passes, selection
from actfuse.dispatch.plans import SIMPLE, Plan, Step
from actfuse.spec import Spec, Tensors

Result = TypeVar("Result")


def forward(tensors: Tensors, spec: Spec, plan: Plan, keep_z: bool) -> tuple[Tensor, Tensor | None]:
    """y, and with `keep_z` the pre-activation as a matrix."""
    x = tensors.x
    if x.numel() == 0:
        return empty_outputs(x, spec, keep_z)
    dense = _dense(tensors)
    y, z = _run(lambda step: passes.forward(dense, spec, step, keep_z), plan.forward, plan, spec, x)
    if x.dim() != 2:
        y.resize_(*x.shape[:-1], spec.out_width)  # a view would refuse a later in-place op
    return y, z


def empty_outputs(x: Tensor, spec: Spec, keep_z: bool) -> tuple[Tensor, Tensor | None]:
    y = x.new_empty((*x.shape[:-1], spec.out_width), dtype=spec.output_dtype)
    z = x.new_empty((x.numel() // spec.width, spec.z_width), dtype=spec.dtype) if keep_z else None
    return y, z


def backward(
    dy: Tensor, z: Tensor | None, tensors: Tensors, spec: Spec, plan: Plan, wanted: Tensors
) -> Tensors:
    """The gradient of each tensor for which `wanted` holds True."""
    grads = empty_gradients(dy, tensors, spec, wanted)
    if dy.numel() == 0:
        return Tensors(*[None if grad is None else grad.zero_() for grad in grads])
    matrices = grads if grads.x is None or dy.dim() == 2 else grads._replace(x=_matrix(grads.x))
    dy, z, dense = _matrix(dy), None if z is None else z.contiguous(), _dense(tensors)
    _run(
        lambda step: passes.backward(dy, z, dense, spec, step, matrices),
        plan.backward,
        plan,
        spec,
        dy,
    )
    return grads


def empty_gradients(dy: Tensor, tensors: Tensors, spec: Spec, wanted: Tensors) -> Tensors:
    dx = dy.new_empty((*dy.shape[:-1], spec.width), dtype=spec.dtypes.x) if wanted.x else None
    others = zip(tensors[1:], wanted[1:], strict=True)
    return Tensors(dx, *[t.new_empty(t.shape) if is_wanted else None for t, is_wanted in others])


def _matrix(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous()
    return tensor if tensor.dim() == 2 else tensor.view(-1, tensor.shape[-1])


def _dense(tensors: Tensors) -> Tensors:
    """x as a contiguous matrix, and each vector contiguous. The passes see to the weights."""
    x = None if tensors.x is None else _matrix(tensors.x)
    return Tensors(x, *[t if t is None or t.dim() == 2 else t.contiguous() for t in tensors[1:]])


def _run(work: Callable[[Step], Result], step: Step, plan: Plan, spec: Spec, on: Tensor) -> Result:
    """`work(step)`, with the device of `on` as the current one."""
    if on.is_cuda and on.get_device() != torch.cuda.current_device():
        with torch.cuda.device_of(on):
            return _run(work, step, plan, spec, on)
    try:
        return work(step)
    except OutOfResources as error:
        if plan.forced or step == SIMPLE:
            raise
        selection.abandon(step, spec, on.device, error)
        return work(SIMPLE)
