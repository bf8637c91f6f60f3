"""h = act(z + bias) in one pass over memory, forward and backward."""

import triton
import triton.language as tl
from torch import Tensor

from actfuse.kernels.config import cdiv, constants, elementwise_config, elementwise_splits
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
    add_vector,
    fold_rows,
    grid_position,
    load_tile,
    store_column_sums,
    store_tile,
    to_fp32,
    zero_padding_rows,
    zeros,
)
from actfuse.spec import Spec


@triton.jit(do_not_specialize=["rows"])
def bias_act_forward_kernel(
    z_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    param_ptr: tl.tensor,
    h_ptr: tl.tensor,
    rows: tl.tensor,
    HIDDEN: tl.constexpr,
    ACT: tl.constexpr,
    PRECISE: tl.constexpr,
    PARAMS: tl.constexpr,
    PER_UNIT: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    tile_m, col = grid_position(tl.program_id(0), HIDDEN, BLOCK_N)
    row = tile_m * BLOCK_M
    z, up = load_z(z_ptr, row, col, rows, HIDDEN, BLOCK_M, BLOCK_N, GATED)
    a = load_params(param_ptr, col, HIDDEN, BLOCK_N, PARAMS, PER_UNIT)
    h = hidden_forward(add_vector(z, bias_ptr, col, HIDDEN), up, a, ACT, PRECISE, GATED)
    store_tile(h_ptr, row, col, rows, HIDDEN, h)


def forward(z: Tensor, bias: Tensor | None, param: Tensor | None, spec: Spec) -> Tensor:
    rows = z.numel() // spec.z_width
    h = z.new_empty((*z.shape[:-1], spec.hidden), dtype=spec.dtype)
    config = elementwise_config(rows, spec.hidden)
    launch(
        bias_act_forward_kernel,
        cdiv(rows, config.block_m) * cdiv(spec.hidden, config.block_n),
        constants(bias_act_forward_kernel, spec, config),
        z_ptr=z,
        bias_ptr=bias,
        param_ptr=param,
        h_ptr=h,
        rows=rows,
    )
    return h


@device_function
def _accumulate(totals: tl.tuple, tiles: tl.tuple, SUM_ROWS: tl.constexpr) -> tl.tuple:
    result = ()
    for i in tl.static_range(len(tiles)):
        result += (totals[i] + fold_rows(tiles[i], SUM_ROWS),)
    return result


@triton.jit(do_not_specialize=["rows", "splits"])
def bias_act_backward_kernel(
    z_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    param_ptr: tl.tensor,
    dh_ptr: tl.tensor,
    h_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    db_ptr: tl.tensor,
    db_up_ptr: tl.tensor,
    dparam_ptr: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    HIDDEN: tl.constexpr,
    ACT: tl.constexpr,
    PIECEWISE: tl.constexpr,
    PRECISE: tl.constexpr,
    PARAMS: tl.constexpr,
    PER_UNIT: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SUM_ROWS: tl.constexpr,
) -> None:
    """A program takes every `splits`-th tile of its columns.

    Each thread accumulates its own part of the column sums, in SUM_ROWS rows. The threads combine
    those once, at the end.
    """
    split, col = grid_position(tl.program_id(0), HIDDEN, BLOCK_N)
    a = load_params(param_ptr, col, HIDDEN, BLOCK_N, PARAMS, PER_UNIT)
    db = zeros(SUM_ROWS, BLOCK_N)
    db_up, dparam = db, ()
    for _ in tl.static_range(len(a)):
        dparam += (db,)
    for row in range(split * BLOCK_M, rows, splits * BLOCK_M):
        z, up = load_z(z_ptr, row, col, rows, HIDDEN, BLOCK_M, BLOCK_N, GATED)
        dh = to_fp32(load_tile(dh_ptr, row, col, rows, HIDDEN, BLOCK_M, BLOCK_N))
        z = add_vector(z, bias_ptr, col, HIDDEN)
        h, dz, dup, da = hidden_backward(z, up, a, dh, ACT, PRECISE, PIECEWISE, GATED)
        store_tile(h_ptr, row, col, rows, HIDDEN, h)
        store_z(dz_ptr, row, col, rows, HIDDEN, dz, dup, GATED)
        if db_ptr is not None:
            db += fold_rows(zero_padding_rows(dz, row, rows), SUM_ROWS)
        if db_up_ptr is not None:
            db_up += fold_rows(zero_padding_rows(dup, row, rows), SUM_ROWS)
        if dparam_ptr is not None:
            dparam = _accumulate(dparam, without_padding_rows(da, row, rows), SUM_ROWS)
    store_column_sums(db_ptr, split, col, HIDDEN, db)
    store_column_sums(db_up_ptr, split, col, HIDDEN, db_up)
    store_param_sums(dparam_ptr, dparam, split, col, HIDDEN, PER_UNIT)


def backward(
    dh: Tensor,
    z: Tensor,
    bias: Tensor | None,
    param: Tensor | None,
    spec: Spec,
    sums: PartialSums,
    *,
    h: Tensor | None,
    dz: Tensor | None,
) -> None:
    """Fills `h` and `dz` where they are given, and sums the gradients of b1 and `param`."""
    rows = dh.numel() // spec.hidden
    # A gate doubles the tiles held in registers, and each parameter adds one.
    params = len(spec.act.params)
    area = 1024 if params > 4 else 2048 if spec.gated or params > 2 else 4096
    config = elementwise_config(rows, spec.hidden, area)
    splits = elementwise_splits(rows, spec.hidden, config, dh.device)
    launch(
        bias_act_backward_kernel,
        splits * cdiv(spec.hidden, config.block_n),
        constants(bias_act_backward_kernel, spec, config),
        z_ptr=z,
        bias_ptr=bias,
        param_ptr=param,
        dh_ptr=dh,
        h_ptr=h,
        dz_ptr=dz,
        db_ptr=sums.allocate(splits, "b1"),
        db_up_ptr=sums.allocate(splits, "b_up"),
        dparam_ptr=allocate_param_sums(sums, spec, splits, config.block_n),
        rows=rows,
        splits=splits,
        SUM_ROWS=max(1, min(config.block_m, 1024 // config.block_n)),
    )
