"""Device functions for the hidden layer on one tile, forward and backward. All kernels use them.

With a gate, h = act(z) * up, and `up` lies beside `z` in memory. Without one, `up` is never read.
`a` is the activation's learnable parameter.
"""

import triton.language as tl
from torch import Tensor

from actfuse.kernels.config import cdiv
from actfuse.kernels.launch import device_function
from actfuse.kernels.partial_sums import PartialSums
from actfuse.kernels.tiles import (
    Pair,
    load_tile,
    load_vector,
    store_column_sums,
    store_tile,
    to_fp32,
    zero_padding_columns,
)
from actfuse.spec import Spec


@device_function
def load_param(
    param_ptr: tl.tensor,
    col: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PER_UNIT: tl.constexpr,
) -> tl.tensor:
    if param_ptr is None:
        a = 0.0
    elif PER_UNIT:
        a = load_vector(param_ptr, col, HIDDEN, BLOCK_N)
    else:
        a = to_fp32(tl.load(param_ptr))
    return a


@device_function
def store_param_sums(
    dparam_ptr: tl.tensor,
    da: tl.tensor,
    split: tl.tensor,
    col: tl.tensor,
    HIDDEN: tl.constexpr,
    PER_UNIT: tl.constexpr,
) -> None:
    """Writes partial sums of the parameter's gradient: for each unit, or one for the whole tile."""
    if PER_UNIT:
        store_column_sums(dparam_ptr, split, col, HIDDEN, da)
    elif dparam_ptr is not None:
        BLOCK_N: tl.constexpr = da.shape[1]
        tile = tl.cast(split, tl.int64) * ((HIDDEN + BLOCK_N - 1) // BLOCK_N) + col // BLOCK_N
        tl.store(dparam_ptr + tile, tl.sum(zero_padding_columns(da, col, HIDDEN)), col < HIDDEN)


def allocate_param_sums(sums: PartialSums, spec: Spec, splits: int, block_n: int) -> Tensor | None:
    """Where `store_param_sums` writes, for tiles `block_n` wide."""
    return sums.allocate(splits if spec.per_unit else splits * cdiv(spec.hidden, block_n), "param")


@device_function
def hidden_forward(
    z: tl.tensor,
    up: tl.tensor,
    a: tl.tensor,
    ACT: tl.constexpr,
    PRECISE: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    h, _, _ = ACT(z, a, PRECISE)
    if GATED:
        h *= up
    return h


@device_function
def hidden_backward(
    z: tl.tensor,
    up: tl.tensor,
    a: tl.tensor,
    dh: tl.tensor,
    ACT: tl.constexpr,
    PRECISE: tl.constexpr,
    PIECEWISE: tl.constexpr,
    GATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """h, recomputed, and the gradients dz, dup and da of each element."""
    h, slope_z, slope_a = ACT(z, a, PRECISE)
    dup = dh * h
    if GATED:
        h, dh = h * up, dh * up
    dz, da = dh * slope_z, dh * slope_a
    if PIECEWISE:  # an infinite dh times a slope of 0 would be NaN
        dz, da = tl.where(slope_z == 0, 0.0, dz), tl.where(slope_a == 0, 0.0, da)
    return h, dz, dup, da


@device_function
def load_z(
    z_ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GATED: tl.constexpr,
) -> "Pair":
    """z and up from a stored pre-activation, in fp32."""
    STRIDE: tl.constexpr = 2 * HIDDEN if GATED else HIDDEN
    z = to_fp32(load_tile(z_ptr, row, col, rows, HIDDEN, BLOCK_M, BLOCK_N, STRIDE))
    up = z
    if GATED:
        up = to_fp32(load_tile(z_ptr + HIDDEN, row, col, rows, HIDDEN, BLOCK_M, BLOCK_N, STRIDE))
    return z, up


@device_function
def store_z(
    z_ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    HIDDEN: tl.constexpr,
    z: tl.tensor,
    up: tl.tensor,
    GATED: tl.constexpr,
) -> None:
    """Stores z and up, or their gradients."""
    if z_ptr is not None:
        STRIDE: tl.constexpr = 2 * HIDDEN if GATED else HIDDEN
        store_tile(z_ptr, row, col, rows, HIDDEN, z, STRIDE)
        if GATED:
            store_tile(z_ptr + HIDDEN, row, col, rows, HIDDEN, up, STRIDE)
