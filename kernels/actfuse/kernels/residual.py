"""Device functions for what surrounds the MLP in y = x + keep * scale * mlp(layer_norm(x)).

A tile of whole rows is a pair of tiles, D0 and D1 columns wide (see `split_width`). `EPS` is None
for a bare MLP, where these functions only load and round.
"""

from typing import Any

import triton.language as tl

from actfuse.kernels.launch import Tiles, inline, split_width
from actfuse.kernels.tiles import (
    Pair,
    add_vector,
    inside,
    load_tile,
    store_column_sums,
    store_tile,
    times_vector,
    widen,
    zero_rows_outside,
)
from actfuse.operands import Operands, Settings


def input_options(o: Operands, s: Settings) -> dict[str, Any]:
    """The compile-time arguments of `store_input`."""
    width = o.x.shape[1]
    first, second = split_width(width)
    return {"D": width, "D0": first, "D1": second, "EPS": s.eps}


def needs_preparing(o: Operands, s: Settings) -> bool:
    return s.eps is not None or o.x.dtype != s.dtype


def band_rows(tiles: Tiles, per_warp: int) -> int:
    """A tile's rows in fp32 would spill, so the whole-MLP kernels take this many at a time."""
    return tiles.rows if tiles.rows > 128 else min(tiles.rows, per_warp * tiles.warps)


def rows_per_sample(o: Operands) -> int:
    return 1 if o.keep is None else o.x.shape[0] // o.keep.numel()


@inline
def _row_mean(first: tl.tensor, second: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return ((tl.sum(first, 1) + tl.sum(second, 1)) * (1 / D))[:, None]


@inline
def standardise(
    x_ptr: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    D: tl.constexpr,
    D0: tl.constexpr,
    D1: tl.constexpr,
    EPS: tl.constexpr,
    R: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Rows with mean 0 and variance 1, and the factor that scaled each."""
    x0 = widen(load_tile(x_ptr, row, 0, rows, D, D, R, D0))
    x1 = widen(load_tile(x_ptr, row, D0, rows, D, D, R, D1))
    # Twice: in a row that is nearly constant, the mean's rounding error would pass for signal.
    for _ in tl.static_range(2):
        mean = _row_mean(x0, x1, D)
        x0 = tl.where(inside(0, D, D0)[None, :], x0 - mean, 0.0)
        x1 = tl.where(inside(D0, D, D1)[None, :], x1 - mean, 0.0)
    factor = tl.rsqrt(_row_mean(x0 * x0, x1 * x1, D) + EPS)
    if EPS == 0:  # rows outside have no variance
        factor = zero_rows_outside(factor, row, rows)
    return x0 * factor, x1 * factor, factor


@inline
def store_input(
    x_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    input_ptr: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    D: tl.constexpr,
    D0: tl.constexpr,
    D1: tl.constexpr,
    EPS: tl.constexpr,
    STRIDE: tl.constexpr,
    R: tl.constexpr,
) -> None:
    """Write rows as the first product takes them."""
    if EPS is None:
        x0 = widen(load_tile(x_ptr, row, 0, rows, D, D, R, D0))
        x1 = widen(load_tile(x_ptr, row, D0, rows, D, D, R, D1))
    else:
        x0, x1, _ = standardise(x_ptr, row, rows, D, D0, D1, EPS, R)
        x0 = add_vector(times_vector(x0, norm_weight_ptr, 0, D), norm_bias_ptr, 0, D)
        x1 = add_vector(times_vector(x1, norm_weight_ptr, D0, D), norm_bias_ptr, D0, D)
    store_tile(input_ptr, row, 0, rows, D, STRIDE, x0)
    store_tile(input_ptr, row, D0, rows, D, STRIDE, x1)


@inline
def times_keep(
    tile: tl.tensor, keep_ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, per_sample: tl.tensor
) -> tl.tensor:
    if keep_ptr is not None:
        # One 64-bit division for the tile; those for its rows have 32.
        offsets = ((row % per_sample).to(tl.int32) + tl.arange(0, tile.shape[0])) // per_sample
        keep = tl.load(
            keep_ptr + row // per_sample + offsets, inside(row, rows, tile.shape[0]), 0.0
        )
        tile = widen(tile) * widen(keep)[:, None]
    return tile


@inline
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
    OUT: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """Finish a tile of the second product."""
    y = add_vector(branch, b2_ptr, col, OUT)
    if EPS is not None:
        y = times_keep(times_vector(y, scale_ptr, col, OUT), keep_ptr, row, rows, per_sample)
        y += widen(load_tile(x_ptr, row, col, rows, OUT, OUT, y.shape[0], y.shape[1]))
    store_tile(y_ptr, row, col, rows, OUT, OUT, y)


@inline
def load_output_gradient(
    dy_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    per_sample: tl.tensor,
    OUT: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
) -> "Pair":
    """keep dy, from which the second layer's gradients follow, and the branch's own gradient."""
    kept = load_tile(dy_ptr, row, col, rows, OUT, OUT, R, C)
    kept = times_keep(kept, keep_ptr, row, rows, per_sample)
    scaled = kept
    if scale_ptr is not None:
        scaled = times_vector(widen(kept), scale_ptr, col, OUT)
    return kept, scaled


@inline
def norm_backward(
    dnorm_ptr: tl.tensor,
    x_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dweight_ptr: tl.tensor,
    dbias_ptr: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    D: tl.constexpr,
    D0: tl.constexpr,
    D1: tl.constexpr,
    EPS: tl.constexpr,
    R: tl.constexpr,
) -> None:
    """LayerNorm and the residual backward, from the gradient d of LayerNorm's output.

    With g = d weight and n the standardised rows: dx = dy + factor (g - mean(g) - n mean(g n)).
    """
    dweight0, dweight1 = tl.full((R, D0), 0.0, tl.float32), tl.full((R, D1), 0.0, tl.float32)
    dbias0, dbias1 = dweight0, dweight1
    for row in tl.range(start, rows, step, num_stages=1):
        d0 = widen(load_tile(dnorm_ptr, row, 0, rows, D, D, R, D0))
        d1 = widen(load_tile(dnorm_ptr, row, D0, rows, D, D, R, D1))
        dy0 = widen(load_tile(dy_ptr, row, 0, rows, D, D, R, D0))
        dy1 = widen(load_tile(dy_ptr, row, D0, rows, D, D, R, D1))
        n0, n1, factor = standardise(x_ptr, row, rows, D, D0, D1, EPS, R)
        g0, g1 = times_vector(d0, norm_weight_ptr, 0, D), times_vector(d1, norm_weight_ptr, D0, D)
        mean = _row_mean(g0, g1, D)
        slope = _row_mean(g0 * n0, g1 * n1, D)
        store_tile(dx_ptr, row, 0, rows, D, D, dy0 + (g0 - mean - n0 * slope) * factor)
        store_tile(dx_ptr, row, D0, rows, D, D, dy1 + (g1 - mean - n1 * slope) * factor)
        dweight0, dweight1 = dweight0 + d0 * n0, dweight1 + d1 * n1
        dbias0, dbias1 = dbias0 + d0, dbias1 + d1
    store_column_sums(dweight_ptr, tl.program_id(0), 0, D, dweight0)
    store_column_sums(dweight_ptr, tl.program_id(0), D0, D, dweight1)
    store_column_sums(dbias_ptr, tl.program_id(0), 0, D, dbias0)
    store_column_sums(dbias_ptr, tl.program_id(0), D0, D, dbias1)
