"""LayerNorm, LayerScale and the residual as kernels of their own, around a layered MLP."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from actfuse.kernels.bias_act import row_slots, tile_shape
from actfuse.kernels.launch import (
    INTERPRETED,
    cdiv,
    interpreter_rows,
    launch,
    multiprocessors,
    power_of_two,
)
from actfuse.kernels.residual import (
    input_options,
    load_output_gradient,
    norm_backward,
    rows_per_sample,
    store_input,
    store_output,
)
from actfuse.kernels.sums import Sums
from actfuse.kernels.tiles import (
    load_tile,
    place,
    store_column_sums,
    store_tile,
    widen,
)
from actfuse.operands import Operands, Settings, output_dtype


def _whole_rows(o: Operands, s: Settings) -> dict[str, Any]:
    """Options for a kernel whose tiles span the width, at 16 elements or fewer for each thread."""
    rows, padded = o.x.shape[0], power_of_two(o.x.shape[1])
    height = interpreter_rows(rows, padded) if INTERPRETED else max(1, 2048 // padded)
    return {**input_options(o, s), "R": height, "num_warps": min(max(4, padded // 512), 16)}


@triton.jit(do_not_specialize=["rows"])
def norm_forward_kernel(
    x_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    D: tl.constexpr,
    D0: tl.constexpr,
    D1: tl.constexpr,
    EPS: tl.constexpr,
    R: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * R
    store_input(x_ptr, norm_weight_ptr, norm_bias_ptr, out_ptr, row, rows, D, D0, D1, EPS, D, R)


def layer_input(o: Operands, s: Settings) -> Tensor:
    """x as the first product takes it."""
    if s.eps is None:
        return o.x.to(s.dtype)
    out, rows, options = torch.empty_like(o.x, dtype=s.dtype), o.x.shape[0], _whole_rows(o, s)
    programs = cdiv(rows, options["R"])
    launch(norm_forward_kernel, programs, o.x, o.norm_weight, o.norm_bias, out, rows, **options)
    return out


@triton.jit(do_not_specialize=["rows", "slots"])
def norm_backward_kernel(
    x_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    dnorm_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dweight_ptr: tl.tensor,
    dbias_ptr: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    D: tl.constexpr,
    D0: tl.constexpr,
    D1: tl.constexpr,
    EPS: tl.constexpr,
    R: tl.constexpr,
) -> None:
    norm_backward(
        dnorm_ptr, x_ptr, norm_weight_ptr, dy_ptr, dx_ptr, dweight_ptr, dbias_ptr,
        tl.program_id(0).to(tl.int64) * R, rows, slots * R, D, D0, D1, EPS, R,
    )  # fmt: skip


def input_gradient(dnorm: Tensor, dy: Tensor, o: Operands, s: Settings, sums: Sums) -> None:
    """Fill dx, the residual's share included, from the gradient of LayerNorm's output."""
    rows, options = o.x.shape[0], _whole_rows(o, s)
    slots = min(cdiv(rows, options["R"]), 4 * multiprocessors(dy.device))
    launch(
        norm_backward_kernel,
        slots,
        *(o.x, o.norm_weight, dnorm, dy, sums.grads.x),
        *(sums.partials(slots, "norm_weight"), sums.partials(slots, "norm_bias"), rows, slots),
        **options,
    )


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
    D: tl.constexpr,
    EPS: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
) -> None:
    line, col = place(tl.program_id(0), D, C)
    row = line * R
    branch = widen(load_tile(branch_ptr, row, col, rows, D, D, R, C))
    store_output(
        branch, b2_ptr, scale_ptr, keep_ptr, x_ptr, y_ptr, row, col, rows, per_sample, D, EPS
    )


def add_residual(branch: Tensor, o: Operands, s: Settings) -> Tensor:
    """x + keep scale (branch + b2)."""
    rows, width = branch.shape
    y = torch.empty_like(branch, dtype=output_dtype(o, s.dtype, residual=True))
    height, cols = tile_shape(rows, width)
    launch(
        residual_forward_kernel,
        cdiv(rows, height) * cdiv(width, cols),
        *(branch, o.b2, o.scale, o.keep, o.x, y, rows, rows_per_sample(o)),
        *(width, s.eps, height, cols),
    )
    return y


@triton.jit(do_not_specialize=["rows", "per_sample", "slots"])
def residual_backward_kernel(
    dy_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    scaled_ptr: tl.tensor,
    db2_ptr: tl.tensor,
    rows: tl.tensor,
    per_sample: tl.tensor,
    slots: tl.tensor,
    D: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
) -> None:
    slot, col = place(tl.program_id(0), D, C)
    db2 = tl.full((R, C), 0.0, tl.float32)
    for row in range(slot * R, rows, slots * R):
        kept, scaled = load_output_gradient(
            dy_ptr, scale_ptr, keep_ptr, row, col, rows, per_sample, D, R, C
        )
        store_tile(kept_ptr, row, col, rows, D, D, kept)
        store_tile(scaled_ptr, row, col, rows, D, D, scaled)
        db2 += widen(kept)
    store_column_sums(db2_ptr, slot, col, D, db2)


def branch_gradients(dy: Tensor, o: Operands, s: Settings, sums: Sums) -> tuple[Tensor, Tensor]:
    """keep dy and scale keep dy, as the products take them. Sums the first for b2."""
    rows, width = dy.shape
    ready = o.keep is None and dy.dtype == s.dtype
    kept = None if ready else torch.empty_like(dy, dtype=s.dtype)
    scaled = None if o.scale is None else torch.empty_like(dy, dtype=s.dtype)
    height, cols = tile_shape(rows, width)
    blocks = cdiv(width, cols)
    slots = row_slots(cdiv(rows, height), blocks, dy.device)
    outs = (kept, scaled, sums.partials(slots, "b2"))
    if any(out is not None for out in outs):
        args = (dy, o.scale, o.keep, *outs, rows, rows_per_sample(o), slots, width, height, cols)
        launch(residual_backward_kernel, slots * blocks, *args)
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
    D: tl.constexpr,
    H: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
) -> None:
    row = tl.program_id(0) * R
    scale = widen(load_tile(scale_ptr, row, 0, D, 1, 1, R, 1))
    dscale = tl.full((R, 1), 0.0, tl.float32)
    if unscaled_dw2_ptr is not None:
        for col in range(0, H, C):
            dw2 = load_tile(unscaled_dw2_ptr, row, col, D, H, H, R, C)
            dscale += tl.sum(dw2 * widen(load_tile(w2_ptr, row, col, D, H, H, R, C)), 1)[:, None]
            store_tile(dw2_ptr, row, col, D, H, H, dw2 * scale)
    if unscaled_db2_ptr is not None:
        db2 = load_tile(unscaled_db2_ptr, row, 0, D, 1, 1, R, 1)
        dscale += db2 * widen(load_tile(b2_ptr, row, 0, D, 1, 1, R, 1))
        store_tile(db2_ptr, row, 0, D, 1, 1, db2 * scale)
    store_tile(dscale_ptr, row, 0, D, 1, 1, dscale)


def apply_layer_scale(o: Operands, unscaled: Operands, grads: Operands) -> None:
    """The gradients of w2, b2 and scale, from those that w2 and b2 would have at scale 1.

    dscale = sum(w2 dw2) + b2 db2 in those terms, which spares computing the branch again.
    """
    width, hidden = o.w2.shape
    cols = min(power_of_two(hidden), 512)
    height = interpreter_rows(width, cols) if INTERPRETED else 1024 // cols
    launch(
        layer_scale_kernel,
        cdiv(width, height),
        *(o.w2.contiguous(), o.b2, o.scale, unscaled.w2, unscaled.b2),
        *(grads.w2, grads.b2, grads.scale, width, hidden, height, cols),
    )
