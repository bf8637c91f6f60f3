"""Device functions that load, store and multiply tiles of row-major matrices.

A matrix is given as its pointer, `rows` and `COLS`, with `STRIDE` if its rows are further apart
than `COLS`. A tile is given as its top left corner, `row` and `col`, and its shape. Loads give zero
outside the matrix. An optional tensor is a pointer that is `None`, which compiles to nothing.
"""

import triton.language as tl

from actfuse.kernels.launch import INTERPRETED, device_function

# The interpreter holds bf16 as integers: it would multiply those, and its cast truncates.
EMULATE_BF16 = tl.constexpr(INTERPRETED)

Pair = tuple[tl.tensor, tl.tensor]


@device_function
def to_fp32(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.bfloat16:  # one instruction, where the cast takes two for every other element
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@device_function
def round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds to nearest, ties to even."""
    if EMULATE_BF16 and tl.bfloat16 == DTYPE and x.dtype == tl.float32:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(DTYPE)


@device_function
def zeros(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """An fp32 accumulator. `tl.zeros` is a jitted function, and so slow in the interpreter."""
    return tl.full((BLOCK_M, BLOCK_N), 0.0, tl.float32)


@device_function
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """acc + a @ b in fp32, never through TF32."""
    if EMULATE_BF16:
        a, b = to_fp32(a), to_fp32(b)
    return tl.dot(a, b, acc, input_precision="ieee")


@device_function
def grid_position(program: tl.tensor, COLS: tl.constexpr, BLOCK_N: tl.constexpr) -> "Pair":
    """For programs that cover a matrix in row-major order: the row of tiles, and the column."""
    per_row = (COLS + BLOCK_N - 1) // BLOCK_N
    return (program // per_row).to(tl.int64), program % per_row * BLOCK_N


@device_function
def in_bounds(start: tl.tensor, end: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Which of the SIZE indices from `start` on lie before `end`."""
    return tl.arange(0, SIZE) < tl.minimum(end - start, SIZE).to(tl.int32)


@device_function
def _pointers_and_mask(
    ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    COLS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STRIDE: tl.constexpr,
) -> "Pair":
    PITCH: tl.constexpr = COLS if STRIDE is None else STRIDE
    m, n = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N)[None, :]
    # Only the corner needs 64 bits, unless the tile itself spans 2^31 elements.
    if BLOCK_M * PITCH >= 2**31:
        m = m.to(tl.int64)
    corner = ptr + (tl.cast(row, tl.int64) * PITCH + col)
    return corner + (m * PITCH + n), in_bounds(row, rows, BLOCK_M)[:, None] & (n + col < COLS)


@device_function
def load_tile(
    ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    COLS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STRIDE: tl.constexpr = None,
) -> tl.tensor:
    ptrs, mask = _pointers_and_mask(ptr, row, col, rows, COLS, BLOCK_M, BLOCK_N, STRIDE)
    return tl.load(ptrs, mask, 0.0)


@device_function
def load_tile_repeating(
    ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    COLS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LAST_USE: tl.constexpr = False,
) -> tl.tensor:
    """As `load_tile`, but rows past the end repeat the last one, which saves filling in zeros.

    Set LAST_USE to load a tile for the second time. Otherwise the compiler would merge the two
    loads, and hold the tile in registers between them.
    """
    m = tl.minimum(tl.arange(0, BLOCK_M), tl.minimum(rows - row, BLOCK_M).to(tl.int32) - 1)
    n = tl.arange(0, BLOCK_N)[None, :]
    ptrs = ptr + row * COLS + (m[:, None] * COLS + n) + col
    POLICY: tl.constexpr = "evict_first" if LAST_USE else ""
    if tl.constexpr(COLS) % BLOCK_N == 0:
        tile = tl.load(ptrs, eviction_policy=POLICY)
    else:
        tile = tl.load(ptrs, n + col < COLS, 0.0, eviction_policy=POLICY)
    return tile


@device_function
def store_tile(
    ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    COLS: tl.constexpr,
    tile: tl.tensor,
    STRIDE: tl.constexpr = None,
) -> None:
    if ptr is not None:
        ptrs, mask = _pointers_and_mask(
            ptr, row, col, rows, COLS, tile.shape[0], tile.shape[1], STRIDE
        )
        tl.store(ptrs, round_to(tile, ptr.dtype.element_ty), mask)


@device_function
def load_vector(
    ptr: tl.tensor, col: tl.tensor, COLS: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """BLOCK_N elements in fp32, as one row."""
    cols = col + tl.arange(0, BLOCK_N)
    return to_fp32(tl.load(ptr + cols, cols < COLS, 0.0))[None, :]


@device_function
def add_vector(tile: tl.tensor, ptr: tl.tensor, col: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    if ptr is not None:
        tile += load_vector(ptr, col, COLS, tile.shape[1])
    return tile


@device_function
def times_vector(tile: tl.tensor, ptr: tl.tensor, col: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    if ptr is not None:
        tile *= load_vector(ptr, col, COLS, tile.shape[1])
    return tile


@device_function
def store_column_sums(
    ptr: tl.tensor, split: tl.tensor, col: tl.tensor, COLS: tl.constexpr, tile: tl.tensor
) -> None:
    """Writes a tile's column sums to row `split` of a matrix of partial sums."""
    if ptr is not None:
        cols = col + tl.arange(0, tile.shape[1])
        tl.store(ptr + tl.cast(split, tl.int64) * COLS + cols, tl.sum(tile, 0), cols < COLS)


@device_function
def fold_rows(tile: tl.tensor, HEIGHT: tl.constexpr) -> tl.tensor:
    """Adds a tile's groups of HEIGHT rows. The threads span one group, so none exchanges values."""
    return tl.sum(tl.reshape(tile, (tile.shape[0] // HEIGHT, HEIGHT, tile.shape[1])), 0)


@device_function
def zero_padding_rows(tile: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Use before a sum over rows: an activation may be infinite on padding, and 0 * inf is NaN."""
    return tl.where(in_bounds(row, rows, tile.shape[0])[:, None], tile, 0.0)


@device_function
def zero_padding_columns(tile: tl.tensor, col: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    """The same before a sum over columns. `col` is a multiple of the tile's width."""
    if tl.constexpr(COLS) % tile.shape[1] != 0:
        tile = tl.where(in_bounds(col, COLS, tile.shape[1])[None, :], tile, 0.0)
    return tile
