"""The weights' gradients on the whole-MLP path: a program owns hidden units and walks the rows.

Tiles are hidden x rows, so that they enter the products from where they are. The rows are dealt
out among enough programs to fill the GPU, and `sums` adds up their shares.
"""

from typing import Any

import triton
import triton.language as tl

from actfuse.kernels.hidden import activation_options, differentiate, load_param
from actfuse.kernels.launch import Tiles, cdiv, inline, launch, multiprocessors, split_width
from actfuse.kernels.sums import Sums
from actfuse.kernels.tiles import (
    Pair,
    dot,
    inside,
    load_tile,
    load_vector,
    narrow,
    place,
    store_tile,
)
from actfuse.kernels.whole_backward import Transients
from actfuse.operands import Operands, Settings


@inline
def _zeros(C: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr) -> "Pair":
    return tl.full((C, N0), 0.0, tl.float32), tl.full((C, N1), 0.0, tl.float32)


@inline
def _first_row(slot: tl.tensor, rows: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """If the loop might not run at all, ptxas makes each product wait for the one before."""
    row = slot * R
    tl.assume(row < rows)
    return row


@inline
def _add_row_sums(tile: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Each of total's 16 columns gains the sums: tensor cores add them without a shuffle."""
    return dot(tile, narrow(tl.full((tile.shape[1], 16), 1.0, tl.float32), tile.dtype), total)


@inline
def _store_shares(
    dw_ptr: tl.tensor,
    db_ptr: tl.tensor,
    dw0: tl.tensor,
    dw1: tl.tensor,
    db: tl.tensor,
    slot: tl.tensor,
    col: tl.tensor,
    N: tl.constexpr,
    H: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    dw_ptr += slot * (H * N)
    if TRANSPOSED:
        store_tile(dw_ptr, 0, col, N, H, H, tl.trans(dw0))
        store_tile(dw_ptr, dw0.shape[1], col, N, H, H, tl.trans(dw1))
    else:
        store_tile(dw_ptr, col, 0, H, N, N, dw0)
        store_tile(dw_ptr, col, dw0.shape[1], H, N, N, dw1)
    if db_ptr is not None:
        store_tile(db_ptr + slot * H, col, 0, H, 1, 1, db)


@inline
def _product(
    hidden_ptr: tl.tensor,
    other_ptr: tl.tensor,
    dw_ptr: tl.tensor,
    db_ptr: tl.tensor,
    share: tl.tensor,
    slot: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    N: tl.constexpr,
    N0: tl.constexpr,
    N1: tl.constexpr,
    H: tl.constexpr,
    STRIDE: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    dw0, dw1 = _zeros(C, N0, N1)
    db = tl.full((C, 16), 0.0, tl.float32)
    for row in range(_first_row(slot, rows, R), rows, slots * R):
        tile = tl.trans(load_tile(hidden_ptr, row, col, rows, H, STRIDE, R, C))
        dw0 = dot(tile, load_tile(other_ptr, row, 0, rows, N, N, R, N0), dw0)
        dw1 = dot(tile, load_tile(other_ptr, row, N0, rows, N, N, R, N1), dw1)
        if db_ptr is not None:
            db = _add_row_sums(tile, db)
    _store_shares(dw_ptr, db_ptr, dw0, dw1, db, share, col, N, H, TRANSPOSED)


@triton.jit(do_not_specialize=["rows", "slots"])
def stored_weight_grads_kernel(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    h_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    dw1_ptr: tl.tensor,
    db1_ptr: tl.tensor,
    dw2_ptr: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    D: tl.constexpr,
    D0: tl.constexpr,
    D1: tl.constexpr,
    OUT: tl.constexpr,
    OUT0: tl.constexpr,
    OUT1: tl.constexpr,
    H: tl.constexpr,
    PARTS: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """dz' x and dy' h in one launch; each program works on one weight."""
    weight = tl.program_id(0) % (PARTS + 1)
    slot, col = place(tl.program_id(0) // (PARTS + 1), H, C)
    if weight == PARTS:
        _product(
            h_ptr, dy_ptr, dw2_ptr, None, slot, slot, col, rows, slots,
            OUT, OUT0, OUT1, H, H, R, C, True,
        )  # fmt: skip
    else:  # with a gate, the shares of the second half follow those of the first
        _product(
            dz_ptr + weight * H, x_ptr, dw1_ptr, db1_ptr, weight * slots + slot, slot, col, rows,
            slots, D, D0, D1, H, PARTS * H, R, C, False,
        )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "slots"])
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
    slots: tl.tensor,
    D: tl.constexpr,
    D0: tl.constexpr,
    D1: tl.constexpr,
    OUT: tl.constexpr,
    OUT0: tl.constexpr,
    OUT1: tl.constexpr,
    H: tl.constexpr,
    ACT: tl.constexpr,
    PRECISE: tl.constexpr,
    PER_UNIT: tl.constexpr,
    GATED: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Both gradients from x and dy alone: no tensor of the hidden width reaches memory."""
    slot, col = place(tl.program_id(0), H, C)
    w1_0 = load_tile(w1_ptr, col, 0, H, D, D, C, D0)
    w1_1 = load_tile(w1_ptr, col, D0, H, D, D, C, D1)
    w2_0 = tl.trans(load_tile(w2_ptr, 0, col, OUT, H, H, OUT0, C))
    w2_1 = tl.trans(load_tile(w2_ptr, OUT0, col, OUT, H, H, OUT1, C))
    a = load_param(param_ptr, col, H, C, PER_UNIT)
    if PER_UNIT:
        a = tl.trans(a)
    dw1_0, dw1_1 = _zeros(C, D0, D1)
    dw2_0, dw2_1 = _zeros(C, OUT0, OUT1)
    db = tl.full((C, 16), 0.0, tl.float32)
    for row in range(_first_row(slot, rows, R), rows, slots * R):
        x0 = load_tile(x_ptr, row, 0, rows, D, D, R, D0)
        x1 = load_tile(x_ptr, row, D0, rows, D, D, R, D1)
        dy0 = load_tile(dy_ptr, row, 0, rows, OUT, OUT, R, OUT0)
        dy1 = load_tile(dy_ptr, row, OUT0, rows, OUT, OUT, R, OUT1)
        z = dot(w1_1, tl.trans(x1), dot(w1_0, tl.trans(x0), None))
        if b1_ptr is not None:
            z += tl.trans(load_vector(b1_ptr, col, H, C))
        dh = dot(w2_1, tl.trans(dy1), dot(w2_0, tl.trans(dy0), None))
        h, dz, _, _ = differentiate(z, z, a, dh, ACT, PRECISE, GATED)
        real = inside(row, rows, R)[None, :]
        h, dz = narrow(tl.where(real, h, 0.0), x0.dtype), narrow(tl.where(real, dz, 0.0), x0.dtype)
        dw1_0, dw1_1 = dot(dz, x0, dw1_0), dot(dz, x1, dw1_1)
        dw2_0, dw2_1 = dot(h, dy0, dw2_0), dot(h, dy1, dw2_1)
        if db1_ptr is not None:
            db = _add_row_sums(dz, db)
    _store_shares(dw1_ptr, db1_ptr, dw1_0, dw1_1, db, slot, col, D, H, False)
    _store_shares(dw2_ptr, None, dw2_0, dw2_1, db, slot, col, OUT, H, True)


def backward(t: Transients, o: Operands, s: Settings, sums: Sums, tiles: Tiles) -> None:
    """Sum the gradients of every weight and of the first layer's biases."""
    (rows, width), out_width = t.x.shape, o.out_width
    options: dict[str, Any] = {"D": width, "OUT": out_width, **tiles.options}
    options["D0"], options["D1"] = split_width(width)
    options["OUT0"], options["OUT1"] = split_width(out_width)
    if t.h is None:
        kernel, weights = recomputed_weight_grads_kernel, 1
        inputs = [t.x, t.dy, o.w1, o.b1, o.param, o.w2]
        options.update(activation_options(o, s))
    else:
        kernel, weights, inputs = stored_weight_grads_kernel, s.parts + 1, list(t)
        options.update(H=o.hidden, PARTS=s.parts)
    per_slot = weights * cdiv(o.hidden, tiles.hidden)
    one_wave = multiprocessors(t.x.device) * max(1, 8 // tiles.warps)
    slots = max(1, min(one_wave // per_slot, cdiv(rows, 2 * tiles.rows)))
    groups = ("w1", "w_up")[: s.parts], ("b1", "b_up")[: s.parts], ("w2",)
    shares = [sums.partials(slots, *names) for names in groups]
    launch(kernel, slots * per_slot, *inputs, *shares, rows, slots, **options)
