"""Device functions for what surrounds the MLP in y = x + keep * scale * mlp(layer_norm(x)).

A tile of whole rows is a pair of tiles, D0 and D1 columns wide (see `split_width`). `EPS` is None
for a bare MLP, where these functions only load and round.
"""

from typing import Any

import torch
import triton.language as tl

from actfuse.kernels.launch import inline, split_width
from actfuse.kernels.tiles import (
    Pair,
    add_vector,
    inside,
    load_tile,
    narrow,
    store_tile,
    times_vector,
    widen,
)
from actfuse.operands import Operands, Settings

_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


def input_options(o: Operands, s: Settings) -> dict[str, Any]:
    """The compile-time arguments of `load_input`."""
    width = o.x.shape[1]
    first, second = split_width(width)
    return {"D": width, "D0": first, "D1": second, "EPS": s.eps, "DTYPE": _DTYPES[s.dtype]}


def rows_per_sample(o: Operands) -> int:
    return 1 if o.keep is None else o.x.shape[0] // o.keep.numel()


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
    mean = ((tl.sum(x0, 1) + tl.sum(x1, 1)) / D)[:, None]
    x0 = tl.where(inside(0, D, D0)[None, :], x0 - mean, 0.0)
    x1 = tl.where(inside(D0, D, D1)[None, :], x1 - mean, 0.0)
    factor = tl.rsqrt((tl.sum(x0 * x0, 1) + tl.sum(x1 * x1, 1)) / D + EPS)[:, None]
    return x0 * factor, x1 * factor, factor


@inline
def load_input(
    x_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    D: tl.constexpr,
    D0: tl.constexpr,
    D1: tl.constexpr,
    EPS: tl.constexpr,
    DTYPE: tl.constexpr,
    R: tl.constexpr,
) -> Pair:
    """Rows as the first product takes them."""
    if EPS is None:
        x0 = load_tile(x_ptr, row, 0, rows, D, D, R, D0)
        x1 = load_tile(x_ptr, row, D0, rows, D, D, R, D1)
    else:
        x0, x1, _ = standardise(x_ptr, row, rows, D, D0, D1, EPS, R)
        x0 = add_vector(times_vector(x0, norm_weight_ptr, 0, D), norm_bias_ptr, 0, D)
        x1 = add_vector(times_vector(x1, norm_weight_ptr, D0, D), norm_bias_ptr, D0, D)
    return narrow(x0, DTYPE), narrow(x1, DTYPE)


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
    RESIDUAL: tl.constexpr,
) -> None:
    """Finish a tile of the second product."""
    y = add_vector(branch, b2_ptr, col, OUT)
    if RESIDUAL:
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
) -> Pair:
    """keep dy, from which the second layer's gradients follow, and the branch's own gradient."""
    kept = load_tile(dy_ptr, row, col, rows, OUT, OUT, R, C)
    kept = times_keep(kept, keep_ptr, row, rows, per_sample)
    scaled = kept
    if scale_ptr is not None:
        scaled = times_vector(widen(kept), scale_ptr, col, OUT)
    return kept, scaled


@inline
def norm_backward(
    d0: tl.tensor,
    d1: tl.tensor,
    x_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    D: tl.constexpr,
    D0: tl.constexpr,
    D1: tl.constexpr,
    EPS: tl.constexpr,
    R: tl.constexpr,
) -> Pair:
    """Store dx, given the gradient d of LayerNorm's output; return the terms of its weight's.

    With g = d weight and n the standardised rows: dx = dy + factor (g - mean(g) - n mean(g n)).
    """
    n0, n1, factor = standardise(x_ptr, row, rows, D, D0, D1, EPS, R)
    if dx_ptr is not None:
        g0, g1 = times_vector(d0, norm_weight_ptr, 0, D), times_vector(d1, norm_weight_ptr, D0, D)
        mean = ((tl.sum(g0, 1) + tl.sum(g1, 1)) / D)[:, None]
        slope = ((tl.sum(g0 * n0, 1) + tl.sum(g1 * n1, 1)) / D)[:, None]
        dy0 = widen(load_tile(dy_ptr, row, 0, rows, D, D, R, D0))
        store_tile(dx_ptr, row, 0, rows, D, D, dy0 + (g0 - mean - n0 * slope) * factor)
        dy1 = widen(load_tile(dy_ptr, row, D0, rows, D, D, R, D1))
        store_tile(dx_ptr, row, D0, rows, D, D, dy1 + (g1 - mean - n1 * slope) * factor)
    return d0 * n0, d1 * n1
