"""The norm as kernels of its own, for the paths that run the MLP layer by layer."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from actfuse.kernels.config import (
    TileConfig,
    cdiv,
    constants,
    interpreter_block_m,
    multiprocessors,
    next_power_of_two,
)
from actfuse.kernels.launch import INTERPRETED, launch
from actfuse.kernels.normalised import store_normalised
from actfuse.kernels.partial_sums import PartialSums
from actfuse.kernels.rows import (
    add_rows,
    affine,
    load_rows,
    multiply_rows,
    norm_weight_backward,
    normalise,
    rows_in_fp32,
    store_dx,
    store_rows,
    store_sums_of_rows,
    zero_rows,
)
from actfuse.spec import Spec, Tensors


def _config(rows: int, width: int) -> TileConfig:
    """Tiles of whole rows, with 16 elements for each thread where the width allows."""
    padded = next_power_of_two(width)
    block_m = interpreter_block_m(rows, padded) if INTERPRETED else max(1, 2048 // padded)
    return TileConfig(block_m=block_m, block_n=padded, num_warps=min(max(4, padded // 512), 16))


@triton.jit(do_not_specialize=["rows"])
def norm_forward_kernel(
    x_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    input_ptr: tl.tensor,
    normalised_ptr: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    NORM: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_M
    x = load_rows(x_ptr, row, rows, WIDTH, BLOCK_M, TILE)
    n, rstd = normalise(x, row, rows, WIDTH, NORM, EPS)
    store_normalised(normalised_ptr, row, rows, WIDTH, n, rstd)
    store_rows(input_ptr, row, rows, WIDTH, affine(n, norm_weight_ptr, norm_bias_ptr, WIDTH))


def fc1_input(tensors: Tensors, spec: Spec, normalised: Tensor | None = None) -> Tensor:
    """x after the norm, in the matmuls' type. It also fills `normalised` if that is given."""
    x = tensors.x
    if spec.norm is None:
        return x if x.dtype == spec.dtype else x.to(spec.dtype)
    normed, rows = torch.empty_like(x, dtype=spec.dtype), x.shape[0]
    config = _config(rows, spec.width)
    launch(
        norm_forward_kernel,
        cdiv(rows, config.block_m),
        constants(norm_forward_kernel, spec, config),
        x_ptr=x,
        norm_weight_ptr=tensors.norm_weight,
        norm_bias_ptr=tensors.norm_bias,
        input_ptr=normed,
        normalised_ptr=normalised,
        rows=rows,
    )
    return normed


@triton.jit(do_not_specialize=["rows", "splits"])
def norm_backward_kernel(
    x_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    dinput_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dweight_ptr: tl.tensor,
    dbias_ptr: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    NORM: tl.constexpr,
    EPS: tl.constexpr,
    RESIDUAL: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """A program takes every `splits`-th tile of rows."""
    split = tl.program_id(0)
    dweight, dbias = zero_rows(BLOCK_M, WIDTH, TILE), zero_rows(BLOCK_M, WIDTH, TILE)
    for row in tl.range(split.to(tl.int64) * BLOCK_M, rows, splits * BLOCK_M, num_stages=1):
        dinput = rows_in_fp32(load_rows(dinput_ptr, row, rows, WIDTH, BLOCK_M, TILE))
        n, rstd = dinput, 1.0
        if NORM is not None:
            x = load_rows(x_ptr, row, rows, WIDTH, BLOCK_M, TILE)
            n, rstd = normalise(x, row, rows, WIDTH, NORM, EPS)
            dweight, dbias = add_rows(dweight, multiply_rows(dinput, n)), add_rows(dbias, dinput)
        g = norm_weight_backward(dinput, norm_weight_ptr, WIDTH, NORM)
        store_dx(g, n, rstd, dy_ptr, dx_ptr, row, rows, WIDTH, NORM, RESIDUAL)
    store_sums_of_rows(dweight_ptr, split, WIDTH, dweight)
    store_sums_of_rows(dbias_ptr, split, WIDTH, dbias)


def backward(dinput: Tensor, dy: Tensor, tensors: Tensors, spec: Spec, sums: PartialSums) -> None:
    """From the gradient of fc1's input: fills dx, residual included, and sums the norm's."""
    rows = dy.shape[0]
    config = _config(rows, spec.width)
    splits = min(cdiv(rows, config.block_m), 4 * multiprocessors(dy.device))
    launch(
        norm_backward_kernel,
        splits,
        constants(norm_backward_kernel, spec, config),
        x_ptr=tensors.x,
        norm_weight_ptr=tensors.norm_weight,
        dinput_ptr=dinput,
        dy_ptr=dy,
        dx_ptr=sums.grads.x,
        dweight_ptr=sums.allocate(splits, "norm_weight"),
        dbias_ptr=sums.allocate(splits, "norm_bias"),
        rows=rows,
        splits=splits,
    )
