"""Copies of fp32 weights in the matmuls' 16-bit type, which autocast calls for.

A call casts its weights once, and keeps the copies for backward as eager does. Inside
`cast_weights_once`, it takes copies that were made beforehand.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from actfuse import _private
from actfuse.kernels.partial_sums import cast_all
from actfuse.spec import WEIGHTS, Spec, Tensors

# An attribute of the weight, and not an entry in a table, because torch.compile can follow that.
_COPY = "_actfuse_copy"


class _Copy:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A weight that is pickled or deep-copied gets None in its place."""
        return type(None), ()


@contextmanager
def cast_weights_once(weights: Iterable[Tensor], dtype: torch.dtype) -> Iterator[None]:
    """Casts `weights` to `dtype` together. Inside the block, the ops use those copies.

    Put it around the forward passes of one training step under autocast, to save a launch in each
    call. Changing a weight inside the block is an error. Gradients still arrive in their own type.
    """
    originals = [weight for weight in dict.fromkeys(weights) if weight.dtype != dtype]
    copies = [torch.empty_like(weight, dtype=dtype) for weight in originals]
    if originals:
        _private.foreach_copy(copies, [weight.detach() for weight in originals])
    for weight, copy in zip(originals, copies, strict=True):
        setattr(weight, _COPY, _Copy(copy))
    counts = list(map(_private.change_count, originals))
    try:
        yield
    finally:
        for weight in originals:
            vars(weight).pop(_COPY, None)
    if counts != list(map(_private.change_count, originals)):
        raise RuntimeError(
            "a weight changed inside cast_weights_once, where the ops kept using its old value: "
            "put the block around one forward pass, and the optimizer's step outside it"
        )


def cast_weights(tensors: Tensors, spec: Spec, *, traced: bool = False) -> dict[str, Tensor]:
    """A copy, by name, of each weight that is not yet in the matmuls' type."""
    copies, together = {}, []
    for name in WEIGHTS:
        weight = getattr(tensors, name)
        if weight is None or weight.dtype == spec.dtype:
            continue
        copy = getattr(weight, _COPY, None)
        if copy is not None and copy.tensor.dtype == spec.dtype:
            copies[name] = copy.tensor
        elif traced or not weight.is_contiguous():
            copies[name] = weight.detach().to(spec.dtype)
        else:
            together.append(name)
    if together:
        casts = cast_all([getattr(tensors, name) for name in together], spec.dtype)
        copies.update(zip(together, casts, strict=True))
    return copies


def ready_weights(tensors: Tensors, spec: Spec, contiguous: bool) -> Tensors:
    """Casts every weight to the matmuls' type. The kernels, unlike cuBLAS, need `contiguous`."""
    changed = cast_weights(tensors, spec)
    if contiguous and spec.transposed:
        for name in WEIGHTS:
            if (weight := changed.get(name, getattr(tensors, name))) is not None:
                changed[name] = weight.contiguous()
    return tensors._replace(**changed) if changed else tensors
