"""The activation in a matmul's epilogue, for layers too wide for the whole-MLP kernels."""

import triton
import triton.language as tl
from torch import Tensor

from actfuse.kernels.config import TileConfig, cdiv, constants
from actfuse.kernels.hidden import (
    allocate_param_sums,
    hidden_backward,
    hidden_forward,
    load_params,
    load_z,
    store_param_sums,
    store_z,
    without_padding_rows,
)
from actfuse.kernels.launch import device_function, launch
from actfuse.kernels.partial_sums import PartialSums
from actfuse.kernels.tiles import (
    Pair,
    add_vector,
    dot,
    load_tile,
    store_column_sums,
    store_tile,
    zero_padding_rows,
    zeros,
)
from actfuse.spec import Spec, Tensors

GROUP_M = tl.constexpr(8)


@device_function
def _grouped_position(
    rows: tl.tensor, HIDDEN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> "Pair":
    """This program's row of tiles and first column.

    Programs go down GROUP_M rows of tiles before they move right, which keeps both operands in L2.
    """
    per_group = GROUP_M * ((HIDDEN + BLOCK_N - 1) // BLOCK_N)
    group, index = tl.program_id(0) // per_group, tl.program_id(0) % per_group
    height = tl.minimum((rows - 1) // BLOCK_M + 1 - group * GROUP_M, GROUP_M).to(tl.int32)
    return group * GROUP_M + index % height, index // height * BLOCK_N


@device_function
def _halves(tile: tl.tensor) -> "Pair":
    """The left and right columns. Each thread already holds its part of both."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@device_function
def _fc1(
    x_ptr: tl.tensor,
    w1_ptr: tl.tensor,
    b1_ptr: tl.tensor,
    w_up_ptr: tl.tensor,
    b_up_ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> "Pair":
    """One tile of z and of up."""
    z = zeros(BLOCK_M, BLOCK_N)
    up = z
    for k in range(0, WIDTH, BLOCK_K):
        x = load_tile(x_ptr, row, k, rows, WIDTH, BLOCK_M, BLOCK_K)
        z = dot(x, tl.trans(load_tile(w1_ptr, col, k, HIDDEN, WIDTH, BLOCK_N, BLOCK_K)), z)
        if w_up_ptr is not None:
            up = dot(x, tl.trans(load_tile(w_up_ptr, col, k, HIDDEN, WIDTH, BLOCK_N, BLOCK_K)), up)
    return add_vector(z, b1_ptr, col, HIDDEN), add_vector(up, b_up_ptr, col, HIDDEN)


@triton.jit(do_not_specialize=["rows", "keep_z"])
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
    keep_z: tl.tensor,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    ACT: tl.constexpr,
    PRECISE: tl.constexpr,
    PARAMS: tl.constexpr,
    PER_UNIT: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """h = act(x @ w1.T + b1)."""
    tile_m, col = _grouped_position(rows, HIDDEN, BLOCK_M, BLOCK_N)
    row = tile_m.to(tl.int64) * BLOCK_M
    z, up = _fc1(
        x_ptr, w1_ptr, b1_ptr, w_up_ptr, b_up_ptr, row, col, rows,
        WIDTH, HIDDEN, BLOCK_M, BLOCK_N, BLOCK_K,
    )  # fmt: skip
    if keep_z > 0:  # decided at run time, so that training and inference share one binary
        store_z(z_ptr, row, col, rows, HIDDEN, z, up, GATED)
    a = load_params(param_ptr, col, HIDDEN, BLOCK_N, PARAMS, PER_UNIT)
    store_tile(h_ptr, row, col, rows, HIDDEN, hidden_forward(z, up, a, ACT, PRECISE, GATED))


def forward(
    x: Tensor, z: Tensor | None, tensors: Tensors, spec: Spec, config: TileConfig
) -> Tensor:
    """Returns h, and fills `z` if it is given. `x` is fc1's input."""
    rows = x.shape[0]
    h = x.new_empty((rows, spec.hidden))
    launch(
        epilogue_forward_kernel,
        cdiv(rows, config.block_m) * cdiv(spec.hidden, config.block_n),
        constants(epilogue_forward_kernel, spec, config),
        x_ptr=x,
        w1_ptr=tensors.w1,
        b1_ptr=tensors.b1,
        w_up_ptr=tensors.w_up,
        b_up_ptr=tensors.b_up,
        param_ptr=tensors.param,
        z_ptr=h if z is None else z,  # an unused pointer of the right type
        h_ptr=h,
        rows=rows,
        keep_z=int(z is not None),
    )
    return h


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
    WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    ACT: tl.constexpr,
    PIECEWISE: tl.constexpr,
    PRECISE: tl.constexpr,
    PARAMS: tl.constexpr,
    PER_UNIT: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """dz = (dy @ w2) * act'(z). If forward did not keep z, it is recomputed from x."""
    tile_m, first_col = _grouped_position(rows, HIDDEN, BLOCK_M, BLOCK_N)
    row = tile_m.to(tl.int64) * BLOCK_M
    dh = zeros(BLOCK_M, BLOCK_N)
    for k in range(0, OUT_WIDTH, BLOCK_K):
        dy = load_tile(dy_ptr, row, k, rows, OUT_WIDTH, BLOCK_M, BLOCK_K)
        dh = dot(dy, load_tile(w2_ptr, k, first_col, OUT_WIDTH, HIDDEN, BLOCK_K, BLOCK_N), dh)
    if z_ptr is None:
        z, up = _fc1(
            x_ptr, w1_ptr, b1_ptr, w_up_ptr, b_up_ptr, row, first_col, rows,
            WIDTH, HIDDEN, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip
        z_halves, up_halves = _halves(z), _halves(up)
    dh_halves = _halves(dh)
    for half in tl.static_range(2):  # on the whole tile at once, the rest would spill registers
        col = first_col + half * (BLOCK_N // 2)
        if z_ptr is None:
            z, up = z_halves[half], up_halves[half]
        else:
            z, up = load_z(z_ptr, row, col, rows, HIDDEN, BLOCK_M, BLOCK_N // 2, GATED)
        a = load_params(param_ptr, col, HIDDEN, BLOCK_N // 2, PARAMS, PER_UNIT)
        h, dz, dup, da = hidden_backward(z, up, a, dh_halves[half], ACT, PRECISE, PIECEWISE, GATED)
        store_tile(h_ptr, row, col, rows, HIDDEN, h)
        store_z(dz_ptr, row, col, rows, HIDDEN, dz, dup, GATED)
        store_column_sums(db_ptr, tile_m, col, HIDDEN, zero_padding_rows(dz, row, rows))
        store_column_sums(db_up_ptr, tile_m, col, HIDDEN, zero_padding_rows(dup, row, rows))
        da = without_padding_rows(da, row, rows)
        store_param_sums(dparam_ptr, da, tile_m, col, HIDDEN, PER_UNIT)


def backward(
    dy: Tensor,
    x: Tensor | None,
    z: Tensor | None,
    tensors: Tensors,
    spec: Spec,
    sums: PartialSums,
    config: TileConfig,
    *,
    h: Tensor | None,
    dz: Tensor | None,
) -> None:
    """Fills `h` and `dz` where they are given, and sums the gradients of b1 and the parameter.

    It needs either `z` or `x`, which is fc1's input.
    """
    rows = dy.shape[0]
    splits = cdiv(rows, config.block_m)
    launch(
        epilogue_backward_kernel,
        splits * cdiv(spec.hidden, config.block_n),
        constants(epilogue_backward_kernel, spec, config),
        x_ptr=x if z is None else None,
        w1_ptr=tensors.w1,
        b1_ptr=tensors.b1,
        w_up_ptr=tensors.w_up,
        b_up_ptr=tensors.b_up,
        param_ptr=tensors.param,
        w2_ptr=tensors.w2,
        z_ptr=z,
        dy_ptr=dy,
        h_ptr=h,
        dz_ptr=dz,
        db_ptr=sums.allocate(splits, "b1"),
        db_up_ptr=sums.allocate(splits, "b_up"),
        dparam_ptr=allocate_param_sums(sums, spec, splits, config.block_n // 2),
        rows=rows,
    )
