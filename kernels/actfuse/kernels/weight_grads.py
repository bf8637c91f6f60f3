"""The weights' gradients on the whole-MLP path: a program takes hidden units and loops over rows.

The rows are split among enough programs to fill the GPU, and `partial_sums` adds up the results.
Both weights are handled as (hidden, width), so that one loop serves both.

The norm's weight and LayerScale each multiply one side of a weight, along the width. Their
gradients therefore follow from the weight's own, with no further pass over the rows. For fc1, with
n the normalised input and G = dz.T @ n:

    dw1 = G * norm_weight + db1 * norm_bias
    dnorm_weight = sum(w1 * G)        dnorm_bias = sum(w1 * db1)        both over the hidden units

For fc2, with G = h.T @ (keep * dy) and s the column sums of keep * dy:

    dw2.T = G * scale        db2 = s * scale        dscale = sum(w2.T * G) + b2 * s

All of these are linear in the sums over rows, so each program applies them to its own partial sums.
"""

import triton
import triton.language as tl

from actfuse.kernels.config import TileConfig, cdiv, constants, multiprocessors
from actfuse.kernels.launch import device_function, launch
from actfuse.kernels.partial_sums import PartialSums
from actfuse.kernels.rows import Tiles, dot_into_rows, load_rows, zero_rows
from actfuse.kernels.tiles import (
    dot,
    grid_position,
    load_tile,
    load_vector,
    round_to,
    store_column_sums,
    store_tile,
    times_vector,
    to_fp32,
    zeros,
)
from actfuse.kernels.whole_backward import Intermediates
from actfuse.spec import Spec, Tensors


@device_function
def _sum_over_rows(
    hidden_ptr: tl.tensor,
    other_ptr: tl.tensor,
    split: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    COLS: tl.constexpr,
    TILE: tl.constexpr,
    HIDDEN: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SUM_HIDDEN: tl.constexpr = False,
    SUM_OTHER: tl.constexpr = False,
) -> tuple["Tiles", tl.tensor, "Tiles"]:
    """hidden.T @ other over one split of the rows, and on request the column sums of either.

    The sums are matmuls with ones, which need no shuffles. Those of `hidden` come as 16 equal
    columns, and those of `other` as SUM_ROWS equal rows.
    """
    DTYPE: tl.constexpr = hidden_ptr.dtype.element_ty
    SUM_ROWS: tl.constexpr = min(BLOCK_N, 64)  # the fewest that wgmma takes
    product = zero_rows(BLOCK_N, COLS, TILE)
    hidden_sums, other_sums = zeros(BLOCK_N, 16), zero_rows(SUM_ROWS, COLS, TILE)
    # A fully masked load puts the ones in shared memory. A constant would be in registers, and
    # each wgmma would then wait for the one before.
    offsets = zeros(SUM_ROWS, BLOCK_M).to(tl.int32)
    ones = tl.load(hidden_ptr + offsets, offsets > rows, 1.0)
    first = split * BLOCK_M
    tl.assume(first < rows)  # or ptxas makes each wgmma wait for the one before
    for row in range(first, rows, splits * BLOCK_M):
        hidden = tl.trans(load_tile(hidden_ptr, row, col, rows, HIDDEN, BLOCK_M, BLOCK_N, STRIDE))
        other = load_rows(other_ptr, row, rows, COLS, BLOCK_M, TILE)
        product = dot_into_rows(hidden, other, product)
        if SUM_HIDDEN:
            hidden_sums = dot(hidden, round_to(zeros(BLOCK_M, 16) + 1.0, DTYPE), hidden_sums)
        if SUM_OTHER:
            other_sums = dot_into_rows(ones, other, other_sums)
    return product, hidden_sums, other_sums


@device_function
def _store_first_row(
    ptr: tl.tensor, row: tl.tensor, col: tl.tensor, COLS: tl.constexpr, tile: tl.tensor
) -> None:
    store_tile(ptr, row, col, row + 1, COLS, tile)


@triton.jit(do_not_specialize=["rows", "splits"])
def weight_grads_kernel(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    h_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    w1_ptr: tl.tensor,
    w_up_ptr: tl.tensor,
    w2_ptr: tl.tensor,
    b2_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    dw1_ptr: tl.tensor,
    db1_ptr: tl.tensor,
    dw2_ptr: tl.tensor,
    db2_ptr: tl.tensor,
    dnorm_weight_ptr: tl.tensor,
    dnorm_bias_ptr: tl.tensor,
    dscale_ptr: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    OUT_TILE: tl.constexpr,
    HIDDEN: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Each program works on one weight: w1, w_up if there is a gate, or w2."""
    FC1_WEIGHTS: tl.constexpr = 2 if GATED else 1
    weight, block = tl.program_id(0) % (FC1_WEIGHTS + 1), tl.program_id(0) // (FC1_WEIGHTS + 1)
    split, col = grid_position(block, HIDDEN, BLOCK_N)
    if weight == FC1_WEIGHTS:
        g2, _unused, db2 = _sum_over_rows(
            h_ptr, dy_ptr, split, col, rows, splits,
            OUT_WIDTH, OUT_TILE, HIDDEN, HIDDEN, BLOCK_M, BLOCK_N, SUM_OTHER=b2_ptr is not None,
        )  # fmt: skip
        for i in tl.static_range(len(g2)):
            out = i * OUT_TILE
            dw2 = tl.trans(times_vector(g2[i], scale_ptr, out, OUT_WIDTH))
            store_tile(dw2_ptr + split * (HIDDEN * OUT_WIDTH), out, col, OUT_WIDTH, HIDDEN, dw2)
            if dscale_ptr is not None:
                w2 = to_fp32(load_tile(w2_ptr, out, col, OUT_WIDTH, HIDDEN, OUT_TILE, BLOCK_N))
                store_column_sums(dscale_ptr, block, out, OUT_WIDTH, g2[i] * tl.trans(w2))
        if b2_ptr is not None:  # noqa: SIM102 (the first test is made when compiling)
            if col == 0:  # the programs of the other columns have the same sums
                blocks = tl.num_programs(0) // (FC1_WEIGHTS + 1)
                for i in tl.static_range(len(db2)):
                    out = i * OUT_TILE
                    scaled = times_vector(db2[i], scale_ptr, out, OUT_WIDTH)
                    _store_first_row(db2_ptr, split, out, OUT_WIDTH, scaled)
                    from_b2 = times_vector(db2[i], b2_ptr, out, OUT_WIDTH)
                    _store_first_row(dscale_ptr, blocks + split, out, OUT_WIDTH, from_b2)
    else:
        g1, db_columns, _no_sums = _sum_over_rows(
            dz_ptr + weight * HIDDEN, x_ptr, split, col, rows, splits,
            WIDTH, TILE, HIDDEN, FC1_WEIGHTS * HIDDEN, BLOCK_M, BLOCK_N,
            SUM_HIDDEN=db1_ptr is not None or norm_bias_ptr is not None,
        )  # fmt: skip
        db = tl.sum(db_columns, 1)[:, None] * (1 / 16)
        out_split = weight * splits + split  # the partial sums of dw_up follow those of dw1
        if db1_ptr is not None:
            store_tile(db1_ptr + out_split * HIDDEN, col, 0, HIDDEN, 1, db)
        w_ptr = w1_ptr
        if GATED:
            w_ptr = w1_ptr if weight == 0 else w_up_ptr
        for i in tl.static_range(len(g1)):
            dw = times_vector(g1[i], norm_weight_ptr, i * TILE, WIDTH)
            if norm_bias_ptr is not None:
                dw += db * load_vector(norm_bias_ptr, i * TILE, WIDTH, TILE)
            store_tile(dw1_ptr + out_split * (HIDDEN * WIDTH), col, i * TILE, HIDDEN, WIDTH, dw)
            w = to_fp32(load_tile(w_ptr, col, i * TILE, HIDDEN, WIDTH, BLOCK_N, TILE))
            own = block * FC1_WEIGHTS + weight
            store_column_sums(dnorm_weight_ptr, own, i * TILE, WIDTH, w * g1[i])
            store_column_sums(dnorm_bias_ptr, own, i * TILE, WIDTH, w * db)


def backward(
    stored: Intermediates, tensors: Tensors, spec: Spec, sums: PartialSums, config: TileConfig
) -> None:
    """Sums the gradients of every weight and bias, of the norm, and of LayerScale."""
    rows, hidden_blocks = stored.h.shape[0], cdiv(spec.hidden, config.block_n)
    # As many splits as fill the GPU once, with at least two tiles of rows for each.
    one_wave = multiprocessors(stored.h.device) * max(1, 8 // config.num_warps)
    per_split = (3 if spec.gated else 2) * hidden_blocks
    splits = max(1, min(one_wave // per_split, cdiv(rows, 2 * config.block_m)))
    blocks = splits * hidden_blocks
    fc1_blocks = 2 * blocks if spec.gated else blocks
    launch(
        weight_grads_kernel,
        fc1_blocks + blocks,
        constants(weight_grads_kernel, spec, config),
        x_ptr=stored.x,
        dy_ptr=stored.dy,
        h_ptr=stored.h,
        dz_ptr=stored.dz,
        w1_ptr=tensors.w1,
        w_up_ptr=tensors.w_up,
        w2_ptr=tensors.w2,
        b2_ptr=tensors.b2,
        norm_weight_ptr=tensors.norm_weight,
        norm_bias_ptr=tensors.norm_bias,
        scale_ptr=tensors.scale,
        dw1_ptr=sums.allocate(splits, "w1", "w_up" if spec.gated else None),
        db1_ptr=sums.allocate(splits, "b1", "b_up" if spec.gated else None),
        dw2_ptr=sums.allocate(splits, "w2"),
        db2_ptr=sums.allocate(splits, "b2"),
        dnorm_weight_ptr=sums.allocate(fc1_blocks, "norm_weight"),
        dnorm_bias_ptr=sums.allocate(fc1_blocks, "norm_bias"),
        dscale_ptr=sums.allocate(blocks + (0 if tensors.b2 is None else splits), "scale"),
        rows=rows,
        splits=splits,
    )
