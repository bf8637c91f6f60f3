"""The residual, LayerScale and stochastic depth as kernels of their own."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from actfuse.kernels.config import (
    TileConfig,
    cdiv,
    constants,
    elementwise_config,
    elementwise_splits,
    interpreter_block_m,
    next_power_of_two,
)
from actfuse.kernels.launch import INTERPRETED, launch
from actfuse.kernels.partial_sums import PartialSums
from actfuse.kernels.rows import load_keep, rows_per_sample, store_output
from actfuse.kernels.tiles import (
    grid_position,
    load_tile,
    store_column_sums,
    store_tile,
    times_vector,
    to_fp32,
    zeros,
)
from actfuse.spec import Spec, Tensors


@triton.jit(do_not_specialize=["rows", "per_sample"])
def residual_forward_kernel(
    branch_ptr: tl.tensor,
    b2_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    rows: tl.tensor,
    per_sample: tl.tensor,
    OUT_WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    tile_m, col = grid_position(tl.program_id(0), OUT_WIDTH, BLOCK_N)
    row = tile_m * BLOCK_M
    branch = to_fp32(load_tile(branch_ptr, row, col, rows, OUT_WIDTH, BLOCK_M, BLOCK_N))
    keep = load_keep(keep_ptr, row, rows, per_sample, BLOCK_M)
    store_output(branch, keep, b2_ptr, scale_ptr, x_ptr, y_ptr, row, col, rows, OUT_WIDTH, True)


def forward(branch: Tensor, tensors: Tensors, spec: Spec) -> Tensor:
    """x + keep * scale * (branch + b2)."""
    rows = branch.shape[0]
    y = torch.empty_like(branch, dtype=spec.output_dtype)
    config = elementwise_config(rows, spec.out_width)
    launch(
        residual_forward_kernel,
        cdiv(rows, config.block_m) * cdiv(spec.out_width, config.block_n),
        constants(residual_forward_kernel, spec, config),
        branch_ptr=branch,
        b2_ptr=tensors.b2,
        scale_ptr=tensors.scale,
        keep_ptr=tensors.keep,
        x_ptr=tensors.x,
        y_ptr=y,
        rows=rows,
        per_sample=rows_per_sample(tensors, rows),
    )
    return y


@triton.jit(do_not_specialize=["rows", "per_sample", "splits"])
def residual_backward_kernel(
    dy_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    scaled_ptr: tl.tensor,
    db2_ptr: tl.tensor,
    rows: tl.tensor,
    per_sample: tl.tensor,
    splits: tl.tensor,
    OUT_WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    split, col = grid_position(tl.program_id(0), OUT_WIDTH, BLOCK_N)
    db2 = zeros(BLOCK_M, BLOCK_N)
    for row in range(split * BLOCK_M, rows, splits * BLOCK_M):
        dy = to_fp32(load_tile(dy_ptr, row, col, rows, OUT_WIDTH, BLOCK_M, BLOCK_N))
        kept = dy * load_keep(keep_ptr, row, rows, per_sample, BLOCK_M)
        store_tile(kept_ptr, row, col, rows, OUT_WIDTH, kept)
        scaled = times_vector(kept, scale_ptr, col, OUT_WIDTH)
        store_tile(scaled_ptr, row, col, rows, OUT_WIDTH, scaled)
        db2 += kept
    store_column_sums(db2_ptr, split, col, OUT_WIDTH, db2)


def backward(dy: Tensor, tensors: Tensors, spec: Spec, sums: PartialSums) -> tuple[Tensor, Tensor]:
    """keep * dy and scale * keep * dy, in the matmuls' type. It also sums db2."""
    rows = dy.shape[0]
    usable_as_is = tensors.keep is None and dy.dtype == spec.dtype
    kept = None if usable_as_is else torch.empty_like(dy, dtype=spec.dtype)
    scaled = None if tensors.scale is None else torch.empty_like(dy, dtype=spec.dtype)
    if kept is not None or scaled is not None or sums.grads.b2 is not None:
        config = elementwise_config(rows, spec.out_width)
        splits = elementwise_splits(rows, spec.out_width, config, dy.device)
        launch(
            residual_backward_kernel,
            splits * cdiv(spec.out_width, config.block_n),
            constants(residual_backward_kernel, spec, config),
            dy_ptr=dy,
            scale_ptr=tensors.scale,
            keep_ptr=tensors.keep,
            kept_ptr=kept,
            scaled_ptr=scaled,
            db2_ptr=sums.allocate(splits, "b2"),
            rows=rows,
            per_sample=rows_per_sample(tensors, rows),
            splits=splits,
        )
    kept = dy if kept is None else kept
    return kept, kept if scaled is None else scaled


@triton.jit
def layer_scale_kernel(
    w2_ptr: tl.tensor,
    b2_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    unscaled_dw2_ptr: tl.tensor,
    unscaled_db2_ptr: tl.tensor,
    dw2_ptr: tl.tensor,
    db2_ptr: tl.tensor,
    dscale_ptr: tl.tensor,
    OUT_WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A program takes BLOCK_M rows of w2. The vectors are loaded as matrices of one column."""
    row = tl.program_id(0) * BLOCK_M
    scale = to_fp32(load_tile(scale_ptr, row, 0, OUT_WIDTH, 1, BLOCK_M, 1))
    dscale = zeros(BLOCK_M, 1)
    if unscaled_dw2_ptr is not None:
        for col in range(0, HIDDEN, BLOCK_N):
            dw2 = load_tile(unscaled_dw2_ptr, row, col, OUT_WIDTH, HIDDEN, BLOCK_M, BLOCK_N)
            w2 = to_fp32(load_tile(w2_ptr, row, col, OUT_WIDTH, HIDDEN, BLOCK_M, BLOCK_N))
            dscale += tl.sum(dw2 * w2, 1)[:, None]
            store_tile(dw2_ptr, row, col, OUT_WIDTH, HIDDEN, dw2 * scale)
    if unscaled_db2_ptr is not None:
        db2 = load_tile(unscaled_db2_ptr, row, 0, OUT_WIDTH, 1, BLOCK_M, 1)
        dscale += db2 * to_fp32(load_tile(b2_ptr, row, 0, OUT_WIDTH, 1, BLOCK_M, 1))
        store_tile(db2_ptr, row, 0, OUT_WIDTH, 1, db2 * scale)
    store_tile(dscale_ptr, row, 0, OUT_WIDTH, 1, dscale)


def layer_scale_backward(unscaled: Tensors, tensors: Tensors, spec: Spec, grads: Tensors) -> None:
    """Fills dw2, db2 and dscale, from the gradients that w2 and b2 would have at scale 1.

    In terms of those, dscale = sum(w2 * dw2) + b2 * db2, so fc2's output need not be recomputed.
    """
    block_n = min(next_power_of_two(spec.hidden), 512)
    block_m = interpreter_block_m(spec.out_width, block_n) if INTERPRETED else 1024 // block_n
    launch(
        layer_scale_kernel,
        cdiv(spec.out_width, block_m),
        constants(layer_scale_kernel, spec, TileConfig(block_m=block_m, block_n=block_n)),
        w2_ptr=tensors.w2.contiguous(),
        b2_ptr=tensors.b2,
        scale_ptr=tensors.scale,
        unscaled_dw2_ptr=unscaled.w2,
        unscaled_db2_ptr=unscaled.b2,
        dw2_ptr=grads.w2,
        db2_ptr=grads.b2,
        dscale_ptr=grads.scale,
    )
