"""The whole MLP backward on a tile of rows: it recomputes z and finishes dx.

The gradients of the weights, which are sums over all rows, are in `weight_grads`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from actfuse.kernels.config import TileConfig, cdiv, constants
from actfuse.kernels.hidden import hidden_backward, load_param, store_z
from actfuse.kernels.launch import launch
from actfuse.kernels.partial_sums import PartialSums
from actfuse.kernels.rows import (
    input_backward,
    load_branch_gradients,
    rows_per_sample,
    store_fc1_input,
)
from actfuse.kernels.tiles import (
    dot,
    load_tile,
    store_column_sums,
    store_tile,
    to_fp32,
    zero_padding_rows,
    zeros,
)
from actfuse.kernels.whole_forward import accumulate, band_rows, fc1_tile, needs_preparing
from actfuse.spec import Spec, Tensors


@triton.jit(do_not_specialize=["rows", "per_sample"])
def whole_backward_kernel(
    x_ptr: tl.tensor,
    w1_ptr: tl.tensor,
    b1_ptr: tl.tensor,
    w_up_ptr: tl.tensor,
    b_up_ptr: tl.tensor,
    param_ptr: tl.tensor,
    w2_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    input_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    scaled_ptr: tl.tensor,
    h_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    dinput_ptr: tl.tensor,
    dparam_ptr: tl.tensor,
    db2_ptr: tl.tensor,
    dnorm_weight_ptr: tl.tensor,
    dnorm_bias_ptr: tl.tensor,
    rows: tl.tensor,
    per_sample: tl.tensor,
    WIDTH: tl.constexpr,
    WIDTH0: tl.constexpr,
    WIDTH1: tl.constexpr,
    NORM: tl.constexpr,
    EPS: tl.constexpr,
    RESIDUAL: tl.constexpr,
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
    BAND: tl.constexpr,
    PREPARE: tl.constexpr,
) -> None:
    """The norm and the residual go BAND rows at a time, before and after the matmuls. Their
    results pass through this program's own rows of temporary buffers, which stay in L2."""
    split = tl.program_id(0)
    row = split.to(tl.int64) * BLOCK_M
    rows = tl.minimum(rows, row + BLOCK_M)
    if PREPARE:
        sum0, sum1 = zeros(BAND, OUT0), zeros(BAND, OUT1)
        # Addresses hoisted out of these loops would hold registers that the matmuls need.
        for band in tl.range(row, rows, BAND, num_stages=1, disable_licm=True):
            kept0, scaled0 = load_branch_gradients(
                dy_ptr, scale_ptr, keep_ptr, band, 0, rows, per_sample, OUT_WIDTH, BAND, OUT0
            )
            kept1, scaled1 = load_branch_gradients(
                dy_ptr, scale_ptr, keep_ptr, band, OUT0, rows, per_sample, OUT_WIDTH, BAND, OUT1
            )
            store_fc1_input(
                x_ptr, norm_weight_ptr, norm_bias_ptr, input_ptr, band, rows,
                WIDTH, WIDTH0, WIDTH1, NORM, EPS, BAND,
            )  # fmt: skip
            store_tile(kept_ptr, band, 0, rows, OUT_WIDTH, kept0)
            store_tile(kept_ptr, band, OUT0, rows, OUT_WIDTH, kept1)
            if scale_ptr is not None:
                store_tile(scaled_ptr, band, 0, rows, OUT_WIDTH, scaled0)
                store_tile(scaled_ptr, band, OUT0, rows, OUT_WIDTH, scaled1)
            sum0, sum1 = sum0 + to_fp32(kept0), sum1 + to_fp32(kept1)
        store_column_sums(db2_ptr, split, 0, OUT_WIDTH, sum0)
        store_column_sums(db2_ptr, split, OUT0, OUT_WIDTH, sum1)
        tl.debug_barrier()

    x0 = load_tile(input_ptr, row, 0, rows, WIDTH, BLOCK_M, WIDTH0)
    x1 = load_tile(input_ptr, row, WIDTH0, rows, WIDTH, BLOCK_M, WIDTH1)
    dy0 = load_tile(scaled_ptr, row, 0, rows, OUT_WIDTH, BLOCK_M, OUT0)
    dy1 = load_tile(scaled_ptr, row, OUT0, rows, OUT_WIDTH, BLOCK_M, OUT1)
    if not PREPARE:
        store_column_sums(db2_ptr, split, 0, OUT_WIDTH, to_fp32(dy0))
        store_column_sums(db2_ptr, split, OUT0, OUT_WIDTH, to_fp32(dy1))
    d0, d1 = zeros(BLOCK_M, WIDTH0), zeros(BLOCK_M, WIDTH1)
    for col in tl.range(0, HIDDEN, BLOCK_N, disable_licm=True):
        z, w0, w1 = fc1_tile(x0, x1, w1_ptr, b1_ptr, col, WIDTH, HIDDEN, BLOCK_N)
        up = z
        if GATED:
            up, w_up0, w_up1 = fc1_tile(x0, x1, w_up_ptr, b_up_ptr, col, WIDTH, HIDDEN, BLOCK_N)
        dh = dot(dy0, load_tile(w2_ptr, 0, col, OUT_WIDTH, HIDDEN, OUT0, BLOCK_N))
        dh = dot(dy1, load_tile(w2_ptr, OUT0, col, OUT_WIDTH, HIDDEN, OUT1, BLOCK_N), dh)
        a = load_param(param_ptr, col, HIDDEN, BLOCK_N, PER_UNIT)
        h, dz, dup, da = hidden_backward(z, up, a, dh, ACT, PRECISE, PIECEWISE, GATED)
        store_tile(h_ptr, row, col, rows, HIDDEN, h)
        store_z(dz_ptr, row, col, rows, HIDDEN, dz, dup, GATED)
        if dparam_ptr is not None:
            store_column_sums(dparam_ptr, split, col, HIDDEN, zero_padding_rows(da, row, rows))
        d0, d1 = accumulate(dz, w0, w1, d0, d1, col, HIDDEN)
        if GATED:
            d0, d1 = accumulate(dup, w_up0, w_up1, d0, d1, col, HIDDEN)
    store_tile(dinput_ptr, row, 0, rows, WIDTH, d0)
    store_tile(dinput_ptr, row, WIDTH0, rows, WIDTH, d1)

    if (NORM is not None or RESIDUAL) and dinput_ptr is not None:
        tl.debug_barrier()
        input_backward(
            dinput_ptr, x_ptr, norm_weight_ptr, dy_ptr, dx_ptr, dnorm_weight_ptr, dnorm_bias_ptr,
            row, rows, BAND, WIDTH, WIDTH0, WIDTH1, NORM, EPS, RESIDUAL, BAND,
        )  # fmt: skip


class Intermediates(NamedTuple):
    """What `weight_grads` multiplies, in the matmuls' type."""

    fc1_input: Tensor
    dy: Tensor  # times keep
    h: Tensor | None  # None if it is to be recomputed
    dz: Tensor | None


def backward(
    dy: Tensor,
    tensors: Tensors,
    spec: Spec,
    sums: PartialSums,
    config: TileConfig,
    *,
    store_hidden: bool,
) -> Intermediates:
    """Fills dx, and sums the gradients of the activation's parameter, b2 and the norm."""
    rows, grads = dy.shape[0], sums.grads

    def temporary(cols: int) -> Tensor:
        return dy.new_empty((rows, cols), dtype=spec.dtype)

    prepare = needs_preparing(spec)
    fc1_input = temporary(spec.width) if prepare else tensors.x
    kept = temporary(spec.out_width) if prepare else dy
    h, dz = (temporary(spec.hidden), temporary(spec.z_width)) if store_hidden else (None, None)
    is_dx = not (spec.norm or spec.residual) or not grads.any_before_fc1
    splits = cdiv(rows, config.block_m)
    launch(
        whole_backward_kernel,
        splits,
        constants(whole_backward_kernel, spec, config),
        x_ptr=tensors.x,
        w1_ptr=tensors.w1,
        b1_ptr=tensors.b1,
        w_up_ptr=tensors.w_up,
        b_up_ptr=tensors.b_up,
        param_ptr=tensors.param,
        w2_ptr=tensors.w2,
        norm_weight_ptr=tensors.norm_weight,
        norm_bias_ptr=tensors.norm_bias,
        scale_ptr=tensors.scale,
        keep_ptr=tensors.keep,
        dy_ptr=dy,
        dx_ptr=grads.x,
        input_ptr=fc1_input,
        kept_ptr=kept,
        scaled_ptr=kept if tensors.scale is None else temporary(spec.out_width),
        h_ptr=h,
        dz_ptr=dz,
        dinput_ptr=grads.x if is_dx else temporary(spec.width),
        dparam_ptr=sums.allocate(splits, "param"),
        db2_ptr=sums.allocate(splits, "b2"),
        dnorm_weight_ptr=sums.allocate(splits, "norm_weight"),
        dnorm_bias_ptr=sums.allocate(splits, "norm_bias"),
        rows=rows,
        per_sample=rows_per_sample(tensors, rows),
        BAND=band_rows(config, 4),
        PREPARE=prepare,
    )
    return Intermediates(fc1_input, kept, h, dz)
