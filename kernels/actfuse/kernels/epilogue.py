"""The activation in a product's epilogue: for layers too wide to hold in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from actfuse.kernels.hidden import (
    activate,
    activation_options,
    differentiate,
    load_param,
    load_parts,
    store_parts,
)
from actfuse.kernels.launch import Tiles, cdiv, inline, launch
from actfuse.kernels.sums import Sums
from actfuse.kernels.tiles import (
    Pair,
    add_vector,
    dot,
    load_tile,
    store_column_sums,
    store_tile,
    zero_rows_outside,
)
from actfuse.operands import Operands, Settings


@inline
def _own_tile(rows: tl.tensor, H: tl.constexpr, R: tl.constexpr, C: tl.constexpr) -> "Pair":
    """Row tile and first column. Bands of 8 row tiles keep both operands of a wave in L2."""
    band = tl.program_id(0) // (8 * ((H + C - 1) // C))
    place = tl.program_id(0) % (8 * ((H + C - 1) // C))
    height = tl.minimum((rows - 1) // R + 1 - band * 8, 8).to(tl.int32)
    return band * 8 + place % height, place // height * C


@inline
def _halves(tile: tl.tensor) -> "Pair":
    """The left and right columns. Each thread already holds its part of both."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@inline
def _project(
    x_ptr: tl.tensor,
    w1_ptr: tl.tensor,
    b1_ptr: tl.tensor,
    w_up_ptr: tl.tensor,
    b_up_ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    D: tl.constexpr,
    H: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
) -> "Pair":
    z = tl.full((R, C), 0.0, tl.float32)
    up = z
    for k in range(0, D, K):
        x = load_tile(x_ptr, row, k, rows, D, D, R, K)
        z = dot(x, tl.trans(load_tile(w1_ptr, col, k, H, D, D, C, K)), z)
        if w_up_ptr is not None:
            up = dot(x, tl.trans(load_tile(w_up_ptr, col, k, H, D, D, C, K)), up)
    return add_vector(z, b1_ptr, col, H), add_vector(up, b_up_ptr, col, H)


@triton.jit(do_not_specialize=["rows", "kept_rows"])
def epilogue_forward_kernel(
    x_ptr: tl.tensor,
    w1_ptr: tl.tensor,
    b1_ptr: tl.tensor,
    w_up_ptr: tl.tensor,
    b_up_ptr: tl.tensor,
    param_ptr: tl.tensor,
    z_ptr: tl.tensor,
    h_ptr: tl.tensor,
    rows: tl.tensor,
    kept_rows: tl.tensor,
    D: tl.constexpr,
    H: tl.constexpr,
    ACT: tl.constexpr,
    PRECISE: tl.constexpr,
    PER_UNIT: tl.constexpr,
    GATED: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
) -> None:
    slot, col = _own_tile(rows, H, R, C)
    row = slot.to(tl.int64) * R
    z, up = _project(x_ptr, w1_ptr, b1_ptr, w_up_ptr, b_up_ptr, row, col, rows, D, H, R, C, K)
    if kept_rows > 0:  # decided at run time, so that training and inference share one binary
        store_parts(z_ptr, row, col, rows, H, z, up, GATED)
    h = activate(z, up, load_param(param_ptr, col, H, C, PER_UNIT), ACT, PRECISE, GATED)
    store_tile(h_ptr, row, col, rows, H, H, h)


@triton.jit(do_not_specialize=["rows"])
def epilogue_backward_kernel(
    x_ptr: tl.tensor,
    w1_ptr: tl.tensor,
    b1_ptr: tl.tensor,
    w_up_ptr: tl.tensor,
    b_up_ptr: tl.tensor,
    param_ptr: tl.tensor,
    w2_ptr: tl.tensor,
    z_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    h_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    db_ptr: tl.tensor,
    db_up_ptr: tl.tensor,
    dparam_ptr: tl.tensor,
    rows: tl.tensor,
    D: tl.constexpr,
    OUT: tl.constexpr,
    H: tl.constexpr,
    ACT: tl.constexpr,
    PRECISE: tl.constexpr,
    PER_UNIT: tl.constexpr,
    GATED: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """dz = (dy w2) act'(z). Where forward did not keep z, it is computed again from x."""
    slot, col = _own_tile(rows, H, R, C)
    row = slot.to(tl.int64) * R
    dh = tl.full((R, C), 0.0, tl.float32)
    for k in range(0, OUT, K):
        dy = load_tile(dy_ptr, row, k, rows, OUT, OUT, R, K)
        dh = dot(dy, load_tile(w2_ptr, k, col, OUT, H, H, K, C), dh)
    if z_ptr is None:
        z, up = _project(x_ptr, w1_ptr, b1_ptr, w_up_ptr, b_up_ptr, row, col, rows, D, H, R, C, K)
        z_halves, up_halves = _halves(z), _halves(up)
    dh_halves = _halves(dh)
    for half in tl.static_range(2):  # all that follows, for the whole tile at once, would spill
        at = col + half * (C // 2)
        if z_ptr is None:
            z, up = z_halves[half], up_halves[half]
        else:
            z, up = load_parts(z_ptr, row, at, rows, H, R, C // 2, GATED)
        a = load_param(param_ptr, at, H, C // 2, PER_UNIT)
        h, dz, dup, da = differentiate(z, up, a, dh_halves[half], ACT, PRECISE, GATED)
        store_tile(h_ptr, row, at, rows, H, H, h)
        store_parts(dz_ptr, row, at, rows, H, dz, dup, GATED)
        store_column_sums(db_ptr, slot, at, H, zero_rows_outside(dz, row, rows))
        store_column_sums(db_up_ptr, slot, at, H, zero_rows_outside(dup, row, rows))
        store_column_sums(dparam_ptr, slot, at, H, zero_rows_outside(da, row, rows))


def forward(x: Tensor, z: Tensor, o: Operands, s: Settings, tiles: Tiles) -> Tensor:
    """The hidden value. `z` receives the pre-activation, unless it has no rows."""
    (rows, width), hidden = x.shape, o.hidden
    h = torch.empty((rows, hidden), dtype=s.dtype, device=x.device)
    launch(
        epilogue_forward_kernel,
        cdiv(rows, tiles.rows) * cdiv(hidden, tiles.hidden),
        *(x, o.w1, o.b1, o.w_up, o.b_up, o.param, z, h, rows, z.shape[0]),
        D=width,
        K=tiles.width,
        **activation_options(o, s),
        **tiles.options,
    )
    return h


def backward(
    x: Tensor | None,
    z: Tensor | None,
    dy: Tensor,
    h: Tensor | None,
    dz: Tensor | None,
    o: Operands,
    s: Settings,
    sums: Sums,
    tiles: Tiles,
) -> None:
    """Fill `dz` and the hidden value `h`, where given. Needs one of `x` and `z`."""
    rows, out_width = dy.shape
    slots = cdiv(rows, tiles.rows)
    launch(
        epilogue_backward_kernel,
        slots * cdiv(o.hidden, tiles.hidden),
        *(x, o.w1, o.b1, o.w_up, o.b_up, o.param, o.w2, z, dy, h, dz),
        *(sums.partials(slots, name) for name in ("b1", "b_up", "param")),
        rows,
        D=o.x.shape[1],
        OUT=out_width,
        K=tiles.width,
        **activation_options(o, s),
        **tiles.options,
    )
