"""The whole MLP on a tile of rows: a program holds the rows and walks the hidden axis.

Forward never writes the hidden value. Backward computes it again, and finishes all that belongs to
a row; the sums over rows that make the weights' gradients are in `weight_grads`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from actfuse.kernels.hidden import (
    activate,
    activation_options,
    differentiate,
    load_param,
    store_parts,
)
from actfuse.kernels.launch import Tiles, cdiv, inline, launch, split_width
from actfuse.kernels.residual import (
    input_options,
    load_input,
    load_output_gradient,
    norm_backward,
    rows_per_sample,
    store_output,
)
from actfuse.kernels.sums import Sums
from actfuse.kernels.tiles import (
    Pair,
    add_vector,
    dot,
    load_tile,
    narrow,
    store_column_sums,
    store_tile,
    widen,
    zero_columns_outside,
    zero_rows_outside,
)
from actfuse.operands import Operands, Settings, output_dtype


@inline
def project(
    x0: tl.tensor,
    x1: tl.tensor,
    w_ptr: tl.tensor,
    b_ptr: tl.tensor,
    col: tl.tensor,
    D: tl.constexpr,
    H: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """C pre-activations of each row, and the two tiles of the weight that made them."""
    w0 = load_tile(w_ptr, col, 0, H, D, D, C, x0.shape[1])
    w1 = load_tile(w_ptr, col, x0.shape[1], H, D, D, C, x1.shape[1])
    return add_vector(dot(x1, tl.trans(w1), dot(x0, tl.trans(w0), None)), b_ptr, col, H), w0, w1


@inline
def _accumulate(
    tile: tl.tensor,
    w0: tl.tensor,
    w1: tl.tensor,
    total0: tl.tensor,
    total1: tl.tensor,
    col: tl.tensor,
    H: tl.constexpr,
) -> Pair:
    tile = narrow(zero_columns_outside(tile, col, H), w0.dtype)
    return dot(tile, w0, total0), dot(tile, w1, total1)


@triton.jit(do_not_specialize=["rows", "per_sample"])
def whole_forward_kernel(
    x_ptr: tl.tensor,
    w1_ptr: tl.tensor,
    b1_ptr: tl.tensor,
    w_up_ptr: tl.tensor,
    b_up_ptr: tl.tensor,
    param_ptr: tl.tensor,
    w2_ptr: tl.tensor,
    b2_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    y_ptr: tl.tensor,
    rows: tl.tensor,
    per_sample: tl.tensor,
    D: tl.constexpr,
    D0: tl.constexpr,
    D1: tl.constexpr,
    EPS: tl.constexpr,
    DTYPE: tl.constexpr,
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
    """Where the outputs outgrow the registers, several programs share a row tile's columns."""
    row = (tl.program_id(0) // ((OUT - 1) // (OUT0 + OUT1) + 1)).to(tl.int64) * R
    out = tl.program_id(0) % ((OUT - 1) // (OUT0 + OUT1) + 1) * (OUT0 + OUT1)
    x0, x1 = load_input(x_ptr, norm_weight_ptr, norm_bias_ptr, row, rows, D, D0, D1, EPS, DTYPE, R)
    y0, y1 = tl.full((R, OUT0), 0.0, tl.float32), tl.full((R, OUT1), 0.0, tl.float32)
    for col in range(0, H, C):
        z, _, _ = project(x0, x1, w1_ptr, b1_ptr, col, D, H, C)
        up = z
        if GATED:
            up, _, _ = project(x0, x1, w_up_ptr, b_up_ptr, col, D, H, C)
        h = activate(z, up, load_param(param_ptr, col, H, C, PER_UNIT), ACT, PRECISE, GATED)
        w0 = tl.trans(load_tile(w2_ptr, out, col, OUT, H, H, OUT0, C))
        w1 = tl.trans(load_tile(w2_ptr, out + OUT0, col, OUT, H, H, OUT1, C))
        y0, y1 = _accumulate(h, w0, w1, y0, y1, col, H)
    RESIDUAL: tl.constexpr = EPS is not None
    store_output(
        y0, b2_ptr, scale_ptr, keep_ptr, x_ptr, y_ptr, row, out, rows, per_sample, OUT, RESIDUAL
    )
    out += OUT0
    store_output(
        y1, b2_ptr, scale_ptr, keep_ptr, x_ptr, y_ptr, row, out, rows, per_sample, OUT, RESIDUAL
    )


def forward(o: Operands, s: Settings, tiles: Tiles) -> Tensor:
    rows, out_width = o.x.shape[0], o.out_width
    dtype = output_dtype(o, s.dtype, residual=s.eps is not None)
    y = torch.empty((rows, out_width), dtype=dtype, device=o.x.device)
    first, second = split_width(min(out_width, tiles.width))
    launch(
        whole_forward_kernel,
        cdiv(rows, tiles.rows) * cdiv(out_width, first + second),
        *(*o, y, rows, rows_per_sample(o)),
        OUT=out_width,
        OUT0=first,
        OUT1=second,
        **input_options(o, s),
        **activation_options(o, s),
        **tiles.options,
    )
    return y


@inline
def _branch_gradient(
    dy_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    db2_ptr: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    per_sample: tl.tensor,
    OUT: tl.constexpr,
    DTYPE: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    kept, scaled = load_output_gradient(
        dy_ptr, scale_ptr, keep_ptr, row, col, rows, per_sample, OUT, R, C
    )
    store_tile(kept_ptr, row, col, rows, OUT, OUT, kept)
    store_column_sums(db2_ptr, tl.program_id(0), col, OUT, widen(kept))
    return narrow(scaled, DTYPE)


@triton.jit(do_not_specialize=["rows", "per_sample"])
def whole_backward_kernel(
    x_ptr: tl.tensor,
    w1_ptr: tl.tensor,
    b1_ptr: tl.tensor,
    w_up_ptr: tl.tensor,
    b_up_ptr: tl.tensor,
    param_ptr: tl.tensor,
    w2_ptr: tl.tensor,
    b2_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    keep_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    input_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    h_ptr: tl.tensor,
    dz_ptr: tl.tensor,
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
    DTYPE: tl.constexpr,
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
    slot = tl.program_id(0)
    row = slot.to(tl.int64) * R
    x0, x1 = load_input(x_ptr, norm_weight_ptr, norm_bias_ptr, row, rows, D, D0, D1, EPS, DTYPE, R)
    store_tile(input_ptr, row, 0, rows, D, D, x0)
    store_tile(input_ptr, row, D0, rows, D, D, x1)
    dy0 = _branch_gradient(
        dy_ptr,
        scale_ptr,
        keep_ptr,
        kept_ptr,
        db2_ptr,
        row,
        0,
        rows,
        per_sample,
        OUT,
        DTYPE,
        R,
        OUT0,
    )
    dy1 = _branch_gradient(
        dy_ptr,
        scale_ptr,
        keep_ptr,
        kept_ptr,
        db2_ptr,
        row,
        OUT0,
        rows,
        per_sample,
        OUT,
        DTYPE,
        R,
        OUT1,
    )
    d0, d1 = tl.full((R, D0), 0.0, tl.float32), tl.full((R, D1), 0.0, tl.float32)
    for col in range(0, H, C):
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
        d0, d1 = _accumulate(dz, w0, w1, d0, d1, col, H)
        if GATED:
            d0, d1 = _accumulate(dup, w_up0, w_up1, d0, d1, col, H)
    if EPS is None:
        store_tile(dx_ptr, row, 0, rows, D, D, d0)
        store_tile(dx_ptr, row, D0, rows, D, D, d1)
    else:
        store_column_sums(dnorm_bias_ptr, slot, 0, D, zero_rows_outside(d0, row, rows))
        store_column_sums(dnorm_bias_ptr, slot, D0, D, zero_rows_outside(d1, row, rows))
        term0, term1 = norm_backward(
            d0, d1, x_ptr, norm_weight_ptr, dy_ptr, dx_ptr, row, rows, D, D0, D1, EPS, R
        )
        store_column_sums(dnorm_weight_ptr, slot, 0, D, zero_rows_outside(term0, row, rows))
        store_column_sums(dnorm_weight_ptr, slot, D0, D, zero_rows_outside(term1, row, rows))


class Transients(NamedTuple):
    """What backward hands on to the weights' gradients, in the products' type."""

    x: Tensor  # after LayerNorm
    dy: Tensor  # times keep
    h: Tensor | None
    dz: Tensor | None


def backward(
    dy: Tensor, o: Operands, s: Settings, sums: Sums, tiles: Tiles, *, weights: bool, hidden: bool
) -> Transients:
    """Fill dx. Write the transients if `weights` have gradients, h and dz only if `hidden` too."""
    (rows, width), out_width = o.x.shape, o.out_width

    def transient(cols: int, wanted: bool) -> Tensor | None:
        if not (weights and wanted):
            return None
        return torch.empty((rows, cols), dtype=s.dtype, device=dy.device)

    x = transient(width, s.eps is not None or o.x.dtype != s.dtype)
    kept = transient(out_width, o.keep is not None or dy.dtype != s.dtype)
    h, dz = transient(o.hidden, hidden), transient(s.parts * o.hidden, hidden)
    slots, (first, second) = cdiv(rows, tiles.rows), split_width(out_width)
    launch(
        whole_backward_kernel,
        slots,
        *(*o, dy, sums.grads.x, x, kept, h, dz),
        *(sums.partials(name, slots) for name in ("param", "b2", "norm_weight", "norm_bias")),
        *(rows, rows_per_sample(o)),
        OUT=out_width,
        OUT0=first,
        OUT1=second,
        **input_options(o, s),
        **activation_options(o, s),
        **tiles.options,
    )
    return Transients(o.x if x is None else x, dy if kept is None else kept, h, dz)
