"""The weights' gradients on the whole-MLP path: a program takes hidden units and loops over rows.

The rows are split among enough programs to fill the GPU, and `partial_sums` adds up the results.
The accumulators are (hidden, width) for both weights, so that one loop serves both.
"""

import triton
import triton.language as tl

from actfuse.kernels.config import TileConfig, cdiv, constants, multiprocessors
from actfuse.kernels.hidden import hidden_backward, load_param
from actfuse.kernels.launch import device_function, launch
from actfuse.kernels.partial_sums import PartialSums
from actfuse.kernels.tiles import (
    dot,
    grid_position,
    in_bounds,
    load_tile,
    load_vector,
    round_to,
    store_tile,
    zeros,
)
from actfuse.kernels.whole_backward import Intermediates
from actfuse.spec import Spec, Tensors


@device_function
def _first_row(split: tl.tensor, rows: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Unless ptxas knows that the loop runs, it makes each wgmma wait for the one before."""
    row = split * BLOCK_M
    tl.assume(row < rows)
    return row


@device_function
def _add_row_sums(tile: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Adds the sums to each of acc's 16 columns. A matmul with ones needs no shuffle."""
    return dot(tile, round_to(tl.full((tile.shape[1], 16), 1.0, tl.float32), tile.dtype), acc)


@device_function
def _store_partial_sums(
    dw_ptr: tl.tensor,
    db_ptr: tl.tensor,
    dw0: tl.tensor,
    dw1: tl.tensor,
    db: tl.tensor,
    split: tl.tensor,
    col: tl.tensor,
    COLS: tl.constexpr,
    HIDDEN: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    dw_ptr += split * (HIDDEN * COLS)
    if TRANSPOSED:
        store_tile(dw_ptr, 0, col, COLS, HIDDEN, tl.trans(dw0))
        store_tile(dw_ptr, dw0.shape[1], col, COLS, HIDDEN, tl.trans(dw1))
    else:
        store_tile(dw_ptr, col, 0, HIDDEN, COLS, dw0)
        store_tile(dw_ptr, col, dw0.shape[1], HIDDEN, COLS, dw1)
    if db_ptr is not None:
        store_tile(db_ptr + split * HIDDEN, col, 0, HIDDEN, 1, db)


@device_function
def _weight_grad(
    hidden_ptr: tl.tensor,
    other_ptr: tl.tensor,
    dw_ptr: tl.tensor,
    db_ptr: tl.tensor,
    out_split: tl.tensor,
    split: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    COLS: tl.constexpr,
    COLS0: tl.constexpr,
    COLS1: tl.constexpr,
    HIDDEN: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """hidden.T @ other over one split of the rows. `other` has COLS columns."""
    dw0, dw1, db = zeros(BLOCK_N, COLS0), zeros(BLOCK_N, COLS1), zeros(BLOCK_N, 16)
    for row in range(_first_row(split, rows, BLOCK_M), rows, splits * BLOCK_M):
        tile = tl.trans(load_tile(hidden_ptr, row, col, rows, HIDDEN, BLOCK_M, BLOCK_N, STRIDE))
        dw0 = dot(tile, load_tile(other_ptr, row, 0, rows, COLS, BLOCK_M, COLS0), dw0)
        dw1 = dot(tile, load_tile(other_ptr, row, COLS0, rows, COLS, BLOCK_M, COLS1), dw1)
        if db_ptr is not None:
            db = _add_row_sums(tile, db)
    _store_partial_sums(dw_ptr, db_ptr, dw0, dw1, db, out_split, col, COLS, HIDDEN, TRANSPOSED)


@triton.jit(do_not_specialize=["rows", "splits"])
def stored_weight_grads_kernel(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    h_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    dw1_ptr: tl.tensor,
    db1_ptr: tl.tensor,
    dw2_ptr: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    WIDTH0: tl.constexpr,
    WIDTH1: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    OUT0: tl.constexpr,
    OUT1: tl.constexpr,
    HIDDEN: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """dw1 = dz.T @ x and dw2 = dy.T @ h in one launch. Each program works on one weight."""
    FC1_WEIGHTS: tl.constexpr = 2 if GATED else 1
    weight = tl.program_id(0) % (FC1_WEIGHTS + 1)
    split, col = grid_position(tl.program_id(0) // (FC1_WEIGHTS + 1), HIDDEN, BLOCK_N)
    if weight == FC1_WEIGHTS:
        _weight_grad(
            h_ptr, dy_ptr, dw2_ptr, None, split, split, col, rows, splits,
            OUT_WIDTH, OUT0, OUT1, HIDDEN, HIDDEN, BLOCK_M, BLOCK_N, TRANSPOSED=True,
        )  # fmt: skip
    else:  # with a gate, the partial sums of dw_up follow those of dw1
        _weight_grad(
            dz_ptr + weight * HIDDEN, x_ptr, dw1_ptr, db1_ptr, weight * splits + split, split,
            col, rows, splits,
            WIDTH, WIDTH0, WIDTH1, HIDDEN, FC1_WEIGHTS * HIDDEN, BLOCK_M, BLOCK_N, TRANSPOSED=False,
        )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "splits"])
def recomputed_weight_grads_kernel(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    w1_ptr: tl.tensor,
    b1_ptr: tl.tensor,
    param_ptr: tl.tensor,
    w2_ptr: tl.tensor,
    dw1_ptr: tl.tensor,
    db1_ptr: tl.tensor,
    dw2_ptr: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    WIDTH0: tl.constexpr,
    WIDTH1: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    OUT0: tl.constexpr,
    OUT1: tl.constexpr,
    HIDDEN: tl.constexpr,
    ACT: tl.constexpr,
    PIECEWISE: tl.constexpr,
    PRECISE: tl.constexpr,
    PER_UNIT: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Both gradients from x and dy alone: no tensor of the hidden width reaches memory."""
    split, col = grid_position(tl.program_id(0), HIDDEN, BLOCK_N)
    w1_0 = load_tile(w1_ptr, col, 0, HIDDEN, WIDTH, BLOCK_N, WIDTH0)
    w1_1 = load_tile(w1_ptr, col, WIDTH0, HIDDEN, WIDTH, BLOCK_N, WIDTH1)
    w2_0 = tl.trans(load_tile(w2_ptr, 0, col, OUT_WIDTH, HIDDEN, OUT0, BLOCK_N))
    w2_1 = tl.trans(load_tile(w2_ptr, OUT0, col, OUT_WIDTH, HIDDEN, OUT1, BLOCK_N))
    a = load_param(param_ptr, col, HIDDEN, BLOCK_N, PER_UNIT)
    if PER_UNIT:
        a = tl.trans(a)
    dw1_0, dw1_1 = zeros(BLOCK_N, WIDTH0), zeros(BLOCK_N, WIDTH1)
    dw2_0, dw2_1 = zeros(BLOCK_N, OUT0), zeros(BLOCK_N, OUT1)
    db = zeros(BLOCK_N, 16)
    for row in range(_first_row(split, rows, BLOCK_M), rows, splits * BLOCK_M):
        x0 = load_tile(x_ptr, row, 0, rows, WIDTH, BLOCK_M, WIDTH0)
        x1 = load_tile(x_ptr, row, WIDTH0, rows, WIDTH, BLOCK_M, WIDTH1)
        dy0 = load_tile(dy_ptr, row, 0, rows, OUT_WIDTH, BLOCK_M, OUT0)
        dy1 = load_tile(dy_ptr, row, OUT0, rows, OUT_WIDTH, BLOCK_M, OUT1)
        z = dot(w1_1, tl.trans(x1), dot(w1_0, tl.trans(x0)))
        if b1_ptr is not None:
            z += tl.trans(load_vector(b1_ptr, col, HIDDEN, BLOCK_N))
        dh = dot(w2_1, tl.trans(dy1), dot(w2_0, tl.trans(dy0)))
        h, dz, _, _ = hidden_backward(z, z, a, dh, ACT, PRECISE, PIECEWISE, GATED)
        real = in_bounds(row, rows, BLOCK_M)[None, :]
        h = round_to(tl.where(real, h, 0.0), x0.dtype)
        dz = round_to(tl.where(real, dz, 0.0), x0.dtype)
        dw1_0, dw1_1 = dot(dz, x0, dw1_0), dot(dz, x1, dw1_1)
        dw2_0, dw2_1 = dot(h, dy0, dw2_0), dot(h, dy1, dw2_1)
        if db1_ptr is not None:
            db = _add_row_sums(dz, db)
    _store_partial_sums(dw1_ptr, db1_ptr, dw1_0, dw1_1, db, split, col, WIDTH, HIDDEN, False)
    _store_partial_sums(dw2_ptr, None, dw2_0, dw2_1, db, split, col, OUT_WIDTH, HIDDEN, True)


def backward(
    stored: Intermediates, tensors: Tensors, spec: Spec, sums: PartialSums, config: TileConfig
) -> None:
    """Sums the gradients of every weight and of fc1's biases."""
    rows = stored.dy.shape[0]
    if stored.h is None:
        kernel, weights = recomputed_weight_grads_kernel, 1
        inputs = {"w1_ptr": tensors.w1, "b1_ptr": tensors.b1, "param_ptr": tensors.param}
        inputs["w2_ptr"] = tensors.w2
    else:
        kernel, weights = stored_weight_grads_kernel, 3 if spec.gated else 2
        inputs = {"h_ptr": stored.h, "dz_ptr": stored.dz}
    per_split = weights * cdiv(spec.hidden, config.block_n)
    one_wave = multiprocessors(stored.dy.device) * max(1, 8 // config.num_warps)
    splits = max(1, min(one_wave // per_split, cdiv(rows, 2 * config.block_m)))
    launch(
        kernel,
        splits * per_split,
        constants(kernel, spec, config),
        x_ptr=stored.fc1_input,
        dy_ptr=stored.dy,
        **inputs,
        dw1_ptr=sums.allocate(splits, "w1", "w_up" if spec.gated else None),
        db1_ptr=sums.allocate(splits, "b1", "b_up" if spec.gated else None),
        dw2_ptr=sums.allocate(splits, "w2"),
        rows=rows,
        splits=splits,
    )
