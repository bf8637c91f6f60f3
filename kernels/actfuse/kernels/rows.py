"""Device functions for what surrounds the MLP in y = x + keep * scale * mlp(norm(x)).

Whole rows are held as two tiles, WIDTH0 and WIDTH1 columns wide (see `split_width`).
"""

import triton.language as tl

from actfuse.kernels.launch import device_function
from actfuse.kernels.tiles import (
    Pair,
    add_vector,
    in_bounds,
    load_tile,
    store_column_sums,
    store_tile,
    times_vector,
    to_fp32,
    zero_padding_rows,
    zeros,
)
from actfuse.spec import Tensors


def rows_per_sample(tensors: Tensors, rows: int) -> int:
    """How many consecutive rows share one element of `keep`."""
    return 1 if tensors.keep is None else rows // tensors.keep.shape[0]


@device_function
def _row_mean(first: tl.tensor, second: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return ((tl.sum(first, 1) + tl.sum(second, 1)) * (1 / WIDTH))[:, None]


@device_function
def _normalised_rows(
    x_ptr: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    WIDTH0: tl.constexpr,
    WIDTH1: tl.constexpr,
    NORM: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The norm of x before its weight and bias, and each row's reciprocal standard deviation."""
    x0 = to_fp32(load_tile(x_ptr, row, 0, rows, WIDTH, BLOCK_M, WIDTH0))
    x1 = to_fp32(load_tile(x_ptr, row, WIDTH0, rows, WIDTH, BLOCK_M, WIDTH1))
    # LayerNorm subtracts the mean twice: in a row that is nearly constant, the first one's rounding
    # error would pass for signal. RMSNorm does not subtract it.
    for _ in tl.static_range(2 if NORM == "layer" else 0):
        mean = _row_mean(x0, x1, WIDTH)
        x0 = tl.where(in_bounds(0, WIDTH, WIDTH0)[None, :], x0 - mean, 0.0)
        x1 = tl.where(in_bounds(WIDTH0, WIDTH, WIDTH1)[None, :], x1 - mean, 0.0)
    rstd = tl.rsqrt(_row_mean(x0 * x0, x1 * x1, WIDTH) + EPS)
    if EPS == 0:  # padding rows have no variance
        rstd = zero_padding_rows(rstd, row, rows)
    return x0 * rstd, x1 * rstd, rstd


@device_function
def store_fc1_input(
    x_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    input_ptr: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    WIDTH0: tl.constexpr,
    WIDTH1: tl.constexpr,
    NORM: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    STRIDE: tl.constexpr = None,
) -> None:
    """Writes rows of x after the norm, in the matmuls' type."""
    if NORM is None:
        x0 = to_fp32(load_tile(x_ptr, row, 0, rows, WIDTH, BLOCK_M, WIDTH0))
        x1 = to_fp32(load_tile(x_ptr, row, WIDTH0, rows, WIDTH, BLOCK_M, WIDTH1))
    else:
        x0, x1, _ = _normalised_rows(x_ptr, row, rows, WIDTH, WIDTH0, WIDTH1, NORM, EPS, BLOCK_M)
        x0 = add_vector(times_vector(x0, norm_weight_ptr, 0, WIDTH), norm_bias_ptr, 0, WIDTH)
        x1 = times_vector(x1, norm_weight_ptr, WIDTH0, WIDTH)
        x1 = add_vector(x1, norm_bias_ptr, WIDTH0, WIDTH)
    store_tile(input_ptr, row, 0, rows, WIDTH, x0, STRIDE)
    store_tile(input_ptr, row, WIDTH0, rows, WIDTH, x1, STRIDE)


@device_function
def times_keep(
    tile: tl.tensor, keep_ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, per_sample: tl.tensor
) -> tl.tensor:
    if keep_ptr is not None:
        # One 64-bit division for the tile. Those for its rows have 32 bits.
        offsets = ((row % per_sample).to(tl.int32) + tl.arange(0, tile.shape[0])) // per_sample
        mask = in_bounds(row, rows, tile.shape[0])
        keep = tl.load(keep_ptr + row // per_sample + offsets, mask, 0.0)
        tile = to_fp32(tile) * to_fp32(keep)[:, None]
    return tile


@device_function
def store_output(
    branch: tl.tensor,
    b2_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    per_sample: tl.tensor,
    OUT_WIDTH: tl.constexpr,
    RESIDUAL: tl.constexpr,
) -> None:
    """Writes a tile of y, given that tile of h @ w2.T."""
    y = add_vector(branch, b2_ptr, col, OUT_WIDTH)
    if RESIDUAL:
        y = times_keep(times_vector(y, scale_ptr, col, OUT_WIDTH), keep_ptr, row, rows, per_sample)
        y += to_fp32(load_tile(x_ptr, row, col, rows, OUT_WIDTH, y.shape[0], y.shape[1]))
    store_tile(y_ptr, row, col, rows, OUT_WIDTH, y)


@device_function
def load_branch_gradients(
    dy_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    per_sample: tl.tensor,
    OUT_WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> "Pair":
    """keep * dy, from which dw2 and db2 follow, and scale * keep * dy, from which dh does."""
    kept = load_tile(dy_ptr, row, col, rows, OUT_WIDTH, BLOCK_M, BLOCK_N)
    kept = times_keep(kept, keep_ptr, row, rows, per_sample)
    scaled = kept
    if scale_ptr is not None:
        scaled = times_vector(to_fp32(kept), scale_ptr, col, OUT_WIDTH)
    return kept, scaled


@device_function
def input_backward(
    dinput_ptr: tl.tensor,
    x_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dweight_ptr: tl.tensor,
    dbias_ptr: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    WIDTH: tl.constexpr,
    WIDTH0: tl.constexpr,
    WIDTH1: tl.constexpr,
    NORM: tl.constexpr,
    EPS: tl.constexpr,
    RESIDUAL: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """The backward pass of the norm and the residual, from the gradient d of fc1's input.

    With g = d * weight and n the normalised rows, dx = dy + rstd * (g - mean(g) - n * mean(g * n)).
    RMSNorm has no mean(g).
    """
    dweight0, dweight1 = zeros(BLOCK_M, WIDTH0), zeros(BLOCK_M, WIDTH1)
    dbias0, dbias1 = dweight0, dweight1
    for row in tl.range(start, rows, step, num_stages=1):
        d0 = to_fp32(load_tile(dinput_ptr, row, 0, rows, WIDTH, BLOCK_M, WIDTH0))
        d1 = to_fp32(load_tile(dinput_ptr, row, WIDTH0, rows, WIDTH, BLOCK_M, WIDTH1))
        if RESIDUAL:
            dy0 = to_fp32(load_tile(dy_ptr, row, 0, rows, WIDTH, BLOCK_M, WIDTH0))
            dy1 = to_fp32(load_tile(dy_ptr, row, WIDTH0, rows, WIDTH, BLOCK_M, WIDTH1))
        if NORM is None:
            dx0, dx1 = d0, d1
        else:
            n0, n1, rstd = _normalised_rows(
                x_ptr, row, rows, WIDTH, WIDTH0, WIDTH1, NORM, EPS, BLOCK_M
            )
            g0 = times_vector(d0, norm_weight_ptr, 0, WIDTH)
            g1 = times_vector(d1, norm_weight_ptr, WIDTH0, WIDTH)
            mean = _row_mean(g0, g1, WIDTH) if NORM == "layer" else 0.0
            slope = _row_mean(g0 * n0, g1 * n1, WIDTH)
            dx0, dx1 = (g0 - mean - n0 * slope) * rstd, (g1 - mean - n1 * slope) * rstd
            dweight0, dweight1 = dweight0 + d0 * n0, dweight1 + d1 * n1
            dbias0, dbias1 = dbias0 + d0, dbias1 + d1
        if RESIDUAL:
            dx0, dx1 = dy0 + dx0, dy1 + dx1
        store_tile(dx_ptr, row, 0, rows, WIDTH, dx0)
        store_tile(dx_ptr, row, WIDTH0, rows, WIDTH, dx1)
    store_column_sums(dweight_ptr, tl.program_id(0), 0, WIDTH, dweight0)
    store_column_sums(dweight_ptr, tl.program_id(0), WIDTH0, WIDTH, dweight1)
    store_column_sums(dbias_ptr, tl.program_id(0), 0, WIDTH, dbias0)
    store_column_sums(dbias_ptr, tl.program_id(0), WIDTH0, WIDTH, dbias1)
