"""The whole MLP backward on a tile of rows: it computes z again and finishes dx.

The sums over rows that make the weights' gradients are in `weight_grads`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from actfuse.kernels.hidden import activation_options, differentiate, load_param, store_parts
from actfuse.kernels.launch import Tiles, cdiv, launch, split_width
from actfuse.kernels.residual import (
    band_rows,
    input_options,
    load_output_gradient,
    needs_preparing,
    norm_backward,
    rows_per_sample,
    store_input,
)
from actfuse.kernels.sums import Sums
from actfuse.kernels.tiles import (
    dot,
    load_tile,
    store_column_sums,
    store_tile,
    widen,
    zero_rows_outside,
)
from actfuse.kernels.whole_forward import accumulate, project
from actfuse.operands import Operands, Settings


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
    D: tl.constexpr,
    D0: tl.constexpr,
    D1: tl.constexpr,
    EPS: tl.constexpr,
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
    BAND: tl.constexpr,
    PREPARE: tl.constexpr,
) -> None:
    """LayerNorm and the residual go BAND rows at a time, before and after the products. Their
    results pass through this program's own rows of the transients, which L2 holds."""
    slot = tl.program_id(0)
    row = slot.to(tl.int64) * R
    rows = tl.minimum(rows, row + R)
    if PREPARE:
        sum0, sum1 = tl.full((BAND, OUT0), 0.0, tl.float32), tl.full((BAND, OUT1), 0.0, tl.float32)
        # Addresses hoisted out of these loops would hold registers that the products need.
        for band in tl.range(row, rows, BAND, num_stages=1, disable_licm=True):
            kept0, scaled0 = load_output_gradient(
                dy_ptr, scale_ptr, keep_ptr, band, 0, rows, per_sample, OUT, BAND, OUT0
            )
            kept1, scaled1 = load_output_gradient(
                dy_ptr, scale_ptr, keep_ptr, band, OUT0, rows, per_sample, OUT, BAND, OUT1
            )
            store_input(
                x_ptr,
                norm_weight_ptr,
                norm_bias_ptr,
                input_ptr,
                band,
                rows,
                D,
                D0,
                D1,
                EPS,
                D,
                BAND,
            )
            store_tile(kept_ptr, band, 0, rows, OUT, OUT, kept0)
            store_tile(kept_ptr, band, OUT0, rows, OUT, OUT, kept1)
            if scale_ptr is not None:
                store_tile(scaled_ptr, band, 0, rows, OUT, OUT, scaled0)
                store_tile(scaled_ptr, band, OUT0, rows, OUT, OUT, scaled1)
            sum0, sum1 = sum0 + widen(kept0), sum1 + widen(kept1)
        store_column_sums(db2_ptr, slot, 0, OUT, sum0)
        store_column_sums(db2_ptr, slot, OUT0, OUT, sum1)
        tl.debug_barrier()

    x0 = load_tile(input_ptr, row, 0, rows, D, D, R, D0)
    x1 = load_tile(input_ptr, row, D0, rows, D, D, R, D1)
    dy0 = load_tile(scaled_ptr, row, 0, rows, OUT, OUT, R, OUT0)
    dy1 = load_tile(scaled_ptr, row, OUT0, rows, OUT, OUT, R, OUT1)
    if not PREPARE:
        store_column_sums(db2_ptr, slot, 0, OUT, widen(dy0))
        store_column_sums(db2_ptr, slot, OUT0, OUT, widen(dy1))
    d0, d1 = tl.full((R, D0), 0.0, tl.float32), tl.full((R, D1), 0.0, tl.float32)
    for col in tl.range(0, H, C, disable_licm=True):
        z, w0, w1 = project(x0, x1, w1_ptr, b1_ptr, col, D, H, C)
        up = z
        if GATED:
            up, w_up0, w_up1 = project(x0, x1, w_up_ptr, b_up_ptr, col, D, H, C)
        dh = dot(dy0, load_tile(w2_ptr, 0, col, OUT, H, H, OUT0, C), None)
        dh = dot(dy1, load_tile(w2_ptr, OUT0, col, OUT, H, H, OUT1, C), dh)
        a = load_param(param_ptr, col, H, C, PER_UNIT)
        h, dz, dup, da = differentiate(z, up, a, dh, ACT, PRECISE, GATED)
        store_tile(h_ptr, row, col, rows, H, H, h)
        store_parts(dz_ptr, row, col, rows, H, dz, dup, GATED)
        if dparam_ptr is not None:
            store_column_sums(dparam_ptr, slot, col, H, zero_rows_outside(da, row, rows))
        d0, d1 = accumulate(dz, w0, w1, d0, d1, col, H)
        if GATED:
            d0, d1 = accumulate(dup, w_up0, w_up1, d0, d1, col, H)
    store_tile(dinput_ptr, row, 0, rows, D, D, d0)
    store_tile(dinput_ptr, row, D0, rows, D, D, d1)

    if EPS is not None and dinput_ptr is not None:
        tl.debug_barrier()
        norm_backward(
            dinput_ptr, x_ptr, norm_weight_ptr, dy_ptr, dx_ptr, dnorm_weight_ptr, dnorm_bias_ptr,
            row, rows, BAND, D, D0, D1, EPS, BAND,
        )  # fmt: skip


class Transients(NamedTuple):
    """What backward hands on to the weights' gradients, in the products' type."""

    x: Tensor  # after LayerNorm
    dy: Tensor  # times keep
    h: Tensor | None
    dz: Tensor | None


def backward(
    dy: Tensor, o: Operands, s: Settings, sums: Sums, tiles: Tiles, *, store_hidden: bool
) -> Transients:
    """Fill dx, and sum the gradients of the activation's parameter, b2 and LayerNorm."""
    (rows, width), out_width, g = o.x.shape, o.out_width, sums.grads

    def transient(cols: int) -> Tensor:
        return torch.empty((rows, cols), dtype=s.dtype, device=dy.device)

    prepare = needs_preparing(o, s)
    x, kept = (transient(width), transient(out_width)) if prepare else (o.x, dy)
    scaled = kept if o.scale is None else transient(out_width)
    h, dz = (transient(o.hidden), transient(s.parts * o.hidden)) if store_hidden else (None, None)
    dinput = transient(width) if s.eps is not None and g.reach_input else g.x
    slots, (first, second) = cdiv(rows, tiles.rows), split_width(out_width)
    launch(
        whole_backward_kernel,
        slots,
        *(o.x, o.w1, o.b1, o.w_up, o.b_up, o.param, o.w2, o.norm_weight, o.norm_bias, o.scale),
        *(o.keep, dy, g.x, x, kept, scaled, h, dz, dinput),
        *(sums.partials(slots, name) for name in ("param", "b2", "norm_weight", "norm_bias")),
        *(rows, rows_per_sample(o)),
        OUT=out_width,
        OUT0=first,
        OUT1=second,
        BAND=band_rows(tiles, 4),
        PREPARE=prepare,
        **input_options(o, s),
        **activation_options(o, s),
        **tiles.options,
    )
    return Transients(x, kept, h, dz)
