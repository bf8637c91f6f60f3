"""Device functions that move and multiply tiles of row-major matrices.

A matrix is a pointer, a row count and a width; a tile is its corner and its shape. Loads give zero
outside the matrix. An optional operand is a pointer that is `None`, which costs nothing.
"""

import triton.language as tl

from actfuse.kernels.launch import INTERPRETED, inline

# The interpreter holds bf16 as integers: it multiplies those, and its cast truncates.
EMULATE_BF16 = tl.constexpr(INTERPRETED)

Pair = tuple[tl.tensor, tl.tensor]


@inline
def widen(x: tl.tensor) -> tl.tensor:
    if EMULATE_BF16 and x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@inline
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round to nearest, ties to even."""
    if EMULATE_BF16 and tl.bfloat16 == DTYPE and x.dtype == tl.float32:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(DTYPE)


@inline
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a b in fp32, never through TF32. `total` may be None."""
    if EMULATE_BF16:
        a, b = widen(a), widen(b)
    return tl.dot(a, b, total, input_precision="ieee")


@inline
def place(program: tl.tensor, COLS: tl.constexpr, C: tl.constexpr) -> "Pair":
    """Programs go along a matrix's rows, C columns each: this one's line and first column."""
    return (program // ((COLS + C - 1) // C)).to(tl.int64), program % ((COLS + C - 1) // C) * C


@inline
def inside(start: tl.tensor, end: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Which of the SIZE indices from `start` on lie before `end`."""
    return tl.arange(0, SIZE) < tl.minimum(end - start, SIZE).to(tl.int32)


@inline
def _locate(
    ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    COLS: tl.constexpr,
    STRIDE: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
) -> "Pair":
    # Only the corner needs 64 bits, unless a tile itself spans 2^31 elements.
    r, c = tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    if R * STRIDE >= 2**31:
        r = r.to(tl.int64)
    corner = ptr + (tl.cast(row, tl.int64) * STRIDE + col)
    return corner + (r * STRIDE + c), inside(row, rows, R)[:, None] & (c + col < COLS)


@inline
def load_tile(
    ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    COLS: tl.constexpr,
    STRIDE: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    ptrs, mask = _locate(ptr, row, col, rows, COLS, STRIDE, R, C)
    return tl.load(ptrs, mask, 0.0)


@inline
def store_tile(
    ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    COLS: tl.constexpr,
    STRIDE: tl.constexpr,
    tile: tl.tensor,
) -> None:
    if ptr is not None:
        ptrs, mask = _locate(ptr, row, col, rows, COLS, STRIDE, tile.shape[0], tile.shape[1])
        tl.store(ptrs, narrow(tile, ptr.dtype.element_ty), mask)


@inline
def load_vector(ptr: tl.tensor, col: tl.tensor, COLS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """C elements in fp32, as one row."""
    cols = col + tl.arange(0, C)
    return widen(tl.load(ptr + cols, cols < COLS, 0.0))[None, :]


@inline
def add_vector(tile: tl.tensor, ptr: tl.tensor, col: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    if ptr is not None:
        tile += load_vector(ptr, col, COLS, tile.shape[1])
    return tile


@inline
def times_vector(tile: tl.tensor, ptr: tl.tensor, col: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    if ptr is not None:
        tile *= load_vector(ptr, col, COLS, tile.shape[1])
    return tile


@inline
def store_column_sums(
    ptr: tl.tensor, slot: tl.tensor, col: tl.tensor, COLS: tl.constexpr, tile: tl.tensor
) -> None:
    """Write a program's share of a sum over rows to its own row of a matrix of partial sums."""
    if ptr is not None:
        cols = col + tl.arange(0, tile.shape[1])
        tl.store(ptr + tl.cast(slot, tl.int64) * COLS + cols, tl.sum(tile, 0), cols < COLS)


@inline
def fold_rows(tile: tl.tensor, HEIGHT: tl.constexpr) -> tl.tensor:
    """Add up a tile's bands of HEIGHT rows. Threads span one band, so none exchanges a value."""
    return tl.sum(tl.reshape(tile, (tile.shape[0] // HEIGHT, HEIGHT, tile.shape[1])), 0)


@inline
def zero_rows_outside(tile: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Before a sum over rows: an activation may be infinite on padding, and 0 x inf is NaN."""
    return tl.where(inside(row, rows, tile.shape[0])[:, None], tile, 0.0)


@inline
def zero_columns_outside(tile: tl.tensor, col: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    """Likewise before a sum over columns. `col` is a multiple of the tile's width."""
    if tl.constexpr(COLS) % tile.shape[1] != 0:
        tile = tl.where(inside(col, COLS, tile.shape[1])[None, :], tile, 0.0)
    return tile
