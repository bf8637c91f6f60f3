"""Device functions for the hidden layer on one tile, forward and backward. All kernels use them.

With a gate, h = act(z) * up, and `up` lies beside `z` in memory. Without one, `up` is never read.
`a` is a tuple of the activation's learnable parameters, and `da` one of their gradients.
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
    zero_padding_rows,
)
from actfuse.spec import Spec


@device_function
def load_params(
    param_ptr: tl.tensor,
    col: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PARAMS: tl.constexpr,
    PER_UNIT: tl.constexpr,
) -> tl.tuple:
    """Each parameter, as a scalar or a row. If there is none, one zero that nothing reads."""
    a = (tl.zeros((), tl.float32),) if param_ptr is None else ()
    for i in tl.static_range(PARAMS):
        if PER_UNIT:
            a += (load_vector(param_ptr + i * HIDDEN, col, HIDDEN, BLOCK_N),)
        else:
            a += (to_fp32(tl.load(param_ptr + i)),)
    return a


@device_function
def without_padding_rows(da: tl.tuple, row: tl.tensor, rows: tl.tensor) -> tl.tuple:
    result = ()
    for i in tl.static_range(len(da)):
        result += (zero_padding_rows(da[i], row, rows),)
    return result


@device_function
def store_param_sums(
    dparam_ptr: tl.tensor,
    da: tl.tuple,
    split: tl.tensor,
    col: tl.tensor,
    HIDDEN: tl.constexpr,
    PER_UNIT: tl.constexpr,
) -> None:
    """Writes partial sums of each parameter's gradient: for each unit, or one for the tile."""
    BLOCK_N: tl.constexpr = da[0].shape[1]
    for i in tl.static_range(len(da)):
        if PER_UNIT:
            store_column_sums(dparam_ptr, split * len(da) + i, col, HIDDEN, da[i])
        elif dparam_ptr is not None:
            tile = tl.cast(split, tl.int64) * ((HIDDEN + BLOCK_N - 1) // BLOCK_N) + col // BLOCK_N
            total = tl.sum(zero_padding_columns(da[i], col, HIDDEN))
            tl.store(dparam_ptr + tile * len(da) + i, total, col < HIDDEN)


def allocate_param_sums(sums: PartialSums, spec: Spec, splits: int, block_n: int) -> Tensor | None:
    """Where `store_param_sums` writes, for tiles `block_n` wide."""
    return sums.allocate(splits if spec.per_unit else splits * cdiv(spec.hidden, block_n), "param")


@device_function
def _activation(
    z: tl.tensor, a: tl.tuple, ACT: tl.constexpr, PRECISE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    """An activation takes and returns a tuple only if it has several parameters."""
    if len(a) > 1:
        h, slope_z, slopes_a = ACT(z, a, PRECISE)
    else:
        h, slope_z, slope_a = ACT(z, a[0], PRECISE)
        slopes_a = (slope_a,)
    return h, slope_z, slopes_a


@device_function
def hidden_forward(
    z: tl.tensor,
    up: tl.tensor,
    a: tl.tuple,
    ACT: tl.constexpr,
    PRECISE: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    h, _, _ = _activation(z, a, ACT, PRECISE)
    if GATED:
        h *= up
    return h


@device_function
def hidden_backward(
    z: tl.tensor,
    up: tl.tensor,
    a: tl.tuple,
    dh: tl.tensor,
    ACT: tl.constexpr,
    PRECISE: tl.constexpr,
    PIECEWISE: tl.constexpr,
    GATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tuple]:
    """h, recomputed, and the gradients dz, dup and da of each element."""
    h, slope_z, slopes_a = _activation(z, a, ACT, PRECISE)
    dup = dh * h
    if GATED:
        h, dh = h * up, dh * up
    dz, da = _chain(dh, slope_z, PIECEWISE), ()
    for i in tl.static_range(len(a)):
        da += (_chain(dh, slopes_a[i], PIECEWISE),)
    return h, dz, dup, da


@device_function
def _chain(dh: tl.tensor, slope: tl.tensor, PIECEWISE: tl.constexpr) -> tl.tensor:
    """On a flat piece, an infinite dh times a slope of 0 would be NaN."""
    return tl.where(slope == 0, 0.0, dh * slope) if PIECEWISE else dh * slope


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
