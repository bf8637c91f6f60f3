"""Device functions on whole rows: the norm, the residual, and matmuls that span the width.

Triton's tiles are powers of two, so whole rows are held as a tuple of equal tiles side by side:
192 columns are three tiles of 64. `TILE` is their width. Equal tiles have the same layout in
registers, so a sum along the rows adds the tiles first, and then exchanges values only once.
"""

import triton.language as tl

from actfuse.kernels.launch import device_function
from actfuse.kernels.tiles import (
    add_vector,
    dot,
    in_bounds,
    load_tile,
    load_tile_repeating,
    round_to,
    store_column_sums,
    store_tile,
    times_vector,
    to_fp32,
    zero_padding_columns,
    zero_padding_rows,
    zeros,
)
from actfuse.spec import Tensors

Tiles = tuple[tl.tensor, ...]


def rows_per_sample(tensors: Tensors, rows: int) -> int:
    """How many consecutive rows share one element of `keep`."""
    return 1 if tensors.keep is None else rows // tensors.keep.shape[0]


@device_function
def zero_rows(BLOCK_M: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr) -> "Tiles":
    tiles = ()
    for _ in tl.static_range(0, WIDTH, TILE):
        tiles += (zeros(BLOCK_M, TILE),)
    return tiles


@device_function
def load_rows(
    ptr: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    TILE: tl.constexpr,
) -> "Tiles":
    tiles = ()
    for col in tl.static_range(0, WIDTH, TILE):
        tiles += (load_tile(ptr, row, col, rows, WIDTH, BLOCK_M, TILE),)
    return tiles


@device_function
def load_rows_repeating(
    ptr: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    TILE: tl.constexpr,
    LAST_USE: tl.constexpr = False,
) -> "Tiles":
    """As `load_rows`, with `load_tile_repeating`: for rows that are never summed together."""
    tiles = ()
    for col in tl.static_range(0, WIDTH, TILE):
        tiles += (load_tile_repeating(ptr, row, col, rows, WIDTH, BLOCK_M, TILE, LAST_USE),)
    return tiles


@device_function
def store_rows(
    ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, tiles: "Tiles"
) -> None:
    for i in tl.static_range(len(tiles)):
        store_tile(ptr, row, i * tiles[i].shape[1], rows, WIDTH, tiles[i])


@device_function
def store_sums_of_rows(
    ptr: tl.tensor, split: tl.tensor, WIDTH: tl.constexpr, tiles: "Tiles"
) -> None:
    for i in tl.static_range(len(tiles)):
        store_column_sums(ptr, split, i * tiles[i].shape[1], WIDTH, tiles[i])


@device_function
def rows_in_fp32(tiles: "Tiles") -> "Tiles":
    result = ()
    for i in tl.static_range(len(tiles)):
        result += (to_fp32(tiles[i]),)
    return result


@device_function
def round_rows(tiles: "Tiles", DTYPE: tl.constexpr) -> "Tiles":
    result = ()
    for i in tl.static_range(len(tiles)):
        result += (round_to(tiles[i], DTYPE),)
    return result


@device_function
def add_rows(first: "Tiles", second: "Tiles") -> "Tiles":
    result = ()
    for i in tl.static_range(len(first)):
        result += (first[i] + to_fp32(second[i]),)
    return result


@device_function
def multiply_rows(first: "Tiles", second: "Tiles") -> "Tiles":
    result = ()
    for i in tl.static_range(len(first)):
        result += (first[i] * to_fp32(second[i]),)
    return result


@device_function
def affine(
    tiles: "Tiles", weight_ptr: tl.tensor, bias_ptr: tl.tensor, WIDTH: tl.constexpr
) -> "Tiles":
    """tiles * weight + bias, with a vector along the width for each."""
    TILE: tl.constexpr = tiles[0].shape[1]
    result = ()
    for i in tl.static_range(len(tiles)):
        scaled = times_vector(tiles[i], weight_ptr, i * TILE, WIDTH)
        result += (add_vector(scaled, bias_ptr, i * TILE, WIDTH),)
    return result


@device_function
def dot_along_rows(tiles: "Tiles", other: "Tiles") -> tl.tensor:
    """tiles @ other.T, which sums over the width."""
    acc = dot(tiles[0], tl.trans(other[0]))
    for i in tl.static_range(1, len(tiles)):
        acc = dot(tiles[i], tl.trans(other[i]), acc)
    return acc


@device_function
def dot_into_rows(tile: tl.tensor, other: "Tiles", acc: "Tiles") -> "Tiles":
    """acc + tile @ other."""
    result = ()
    for i in tl.static_range(len(acc)):
        result += (dot(tile, other[i], acc[i]),)
    return result


@device_function
def _row_mean(tiles: "Tiles", WIDTH: tl.constexpr) -> tl.tensor:
    total = tiles[0]
    for i in tl.static_range(1, len(tiles)):
        total += tiles[i]
    return (tl.sum(total, 1) * (1 / WIDTH))[:, None]


@device_function
def _centred(tiles: "Tiles", WIDTH: tl.constexpr) -> "Tiles":
    mean, result = _row_mean(tiles, WIDTH), ()
    for i in tl.static_range(len(tiles)):
        result += (zero_padding_columns(tiles[i] - mean, i * tiles[i].shape[1], WIDTH),)
    return result


@device_function
def normalise(
    x: "Tiles",
    row: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    NORM: tl.constexpr,
    EPS: tl.constexpr,
) -> tuple["Tiles", tl.tensor]:
    """The norm before its weight and bias, and each row's reciprocal standard deviation."""
    x = rows_in_fp32(x)
    if NORM == "layer":
        x = _centred(x, WIDTH)
        # The mean's rounding error. In a row that is nearly constant, it would pass for signal.
        offset = _row_mean(x, WIDTH)
        variance = tl.abs(_row_mean(multiply_rows(x, x), WIDTH) - offset * offset)
    else:
        variance = _row_mean(multiply_rows(x, x), WIDTH)
    rstd = tl.rsqrt(variance + EPS)
    if EPS == 0:  # padding rows have no variance
        rstd = zero_padding_rows(rstd, row, rows)
    normalised = ()
    for i in tl.static_range(len(x)):
        normalised += (x[i] * rstd - offset * rstd if NORM == "layer" else x[i] * rstd,)
    return normalised, rstd


@device_function
def norm_weight_backward(
    dinput: "Tiles", norm_weight_ptr: tl.tensor, WIDTH: tl.constexpr, NORM: tl.constexpr
) -> "Tiles":
    """g = dinput * weight, minus its mean for LayerNorm. `dinput` belongs to fc1's input."""
    g = affine(dinput, norm_weight_ptr, None, WIDTH)
    if NORM == "layer":
        g = _centred(g, WIDTH)
    return g


@device_function
def store_dx(
    g: "Tiles",
    n: "Tiles",
    rstd: tl.tensor,
    dy_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    NORM: tl.constexpr,
    RESIDUAL: tl.constexpr,
) -> None:
    """dx = dy + rstd * (g - n * mean(g * n)), with g from `norm_weight_backward`."""
    if NORM is not None:
        along_n, projected = _row_mean(multiply_rows(g, n), WIDTH), ()
        for i in tl.static_range(len(g)):
            projected += (g[i] - n[i] * along_n,)
        g = projected
    for i in tl.static_range(len(g)):
        col, dx = i * g[i].shape[1], g[i] * rstd
        if RESIDUAL:
            dx += to_fp32(
                load_tile_repeating(dy_ptr, row, col, rows, WIDTH, *dx.shape, LAST_USE=True)
            )
        store_tile(dx_ptr, row, col, rows, WIDTH, dx)


@device_function
def load_keep(
    keep_ptr: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    per_sample: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tl.tensor:
    """Stochastic depth's factor for each row, as a column."""
    if keep_ptr is None:
        keep = 1.0
    else:
        # In the type of `rows`, which has 32 bits unless it needs 64. Division is costly.
        INDEX: tl.constexpr = tl.uint32 if rows.dtype == tl.int32 else tl.uint64
        sample = (tl.cast(row, INDEX) + tl.arange(0, BLOCK_M).to(INDEX)) // per_sample.to(INDEX)
        keep = to_fp32(tl.load(keep_ptr + sample, in_bounds(row, rows, BLOCK_M), 0.0))[:, None]
    return keep


@device_function
def times_keep(
    tiles: "Tiles", keep_ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, per_sample: tl.tensor
) -> "Tiles":
    keep, result = load_keep(keep_ptr, row, rows, per_sample, tiles[0].shape[0]), ()
    for i in tl.static_range(len(tiles)):
        result += (to_fp32(tiles[i]) * keep,)
    return result


@device_function
def store_output(
    branch: tl.tensor,
    keep: tl.tensor,
    b2_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    OUT_WIDTH: tl.constexpr,
    RESIDUAL: tl.constexpr,
) -> None:
    """Writes a tile of y, given that tile of h @ w2.T."""
    y = add_vector(branch, b2_ptr, col, OUT_WIDTH)
    if RESIDUAL:
        x = load_tile_repeating(x_ptr, row, col, rows, OUT_WIDTH, *y.shape, LAST_USE=True)
        y = times_vector(y, scale_ptr, col, OUT_WIDTH) * keep + to_fp32(x)
    store_tile(y_ptr, row, col, rows, OUT_WIDTH, y)
