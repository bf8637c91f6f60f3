"""The normalised input, as one flat tensor that the whole-MLP kernels pass from one to the next.

It holds the rows of x after the norm but before its weight and bias, in the matmuls' type, and
then each row's reciprocal standard deviation (rstd) in fp32. Backward needs nothing else of x.
"""

import torch
import triton.language as tl
from torch import Tensor

from actfuse.kernels.launch import device_function
from actfuse.kernels.rows import Tiles, store_rows
from actfuse.kernels.tiles import store_tile
from actfuse.spec import Spec


def allocate_normalised(like: Tensor, rows: int, spec: Spec) -> Tensor:
    per_row = spec.width + spec.width % 2 + 4 // spec.dtype.itemsize
    return like.new_empty(rows * per_row, dtype=spec.dtype)


@device_function
def rstd_pointer(normalised_ptr: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The width is rounded up to an even number, which aligns the fp32 values."""
    start = normalised_ptr + rows.to(tl.int64) * (WIDTH + WIDTH % 2)
    return start.to(tl.pointer_type(tl.float32), bitcast=True)


@device_function
def store_normalised(
    normalised_ptr: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    n: "Tiles",
    rstd: tl.tensor,
) -> None:
    if normalised_ptr is not None:
        store_rows(normalised_ptr, row, rows, WIDTH, n)
        store_tile(rstd_pointer(normalised_ptr, rows, WIDTH), row, 0, rows, 1, rstd)


def split_normalised(normalised: Tensor, spec: Spec) -> tuple[Tensor, Tensor]:
    """The normalised rows, and their rstd as a column. The second is never differentiable."""
    even_width = spec.width + spec.width % 2
    rows = normalised.numel() // (even_width + 4 // spec.dtype.itemsize)
    rstd = normalised.detach()[rows * even_width :].view(torch.float32)
    return normalised[: rows * spec.width].view(rows, spec.width), rstd[:, None]


def equivalent_x(normalised: Tensor, spec: Spec) -> Tensor:
    """A matrix with the same norm as x, and so the same gradients. It lacks LayerNorm's mean."""
    n, rstd = split_normalised(normalised, spec)
    return (n / rstd).to(spec.dtypes.x)
