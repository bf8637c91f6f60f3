"""The whole MLP forward: a program holds a tile of rows and walks the hidden axis."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from actfuse.kernels.hidden import (
    activate,
    activation_options,
    load_param,
)
from actfuse.kernels.launch import Tiles, cdiv, inline, launch, split_width
from actfuse.kernels.residual import (
    band_rows,
    input_options,
    needs_preparing,
    rows_per_sample,
    store_input,
    store_output,
)
from actfuse.kernels.tiles import (
    Pair,
    add_vector,
    dot,
    load_tile,
    narrow,
    place,
    zero_columns_outside,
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
def accumulate(
    tile: tl.tensor,
    w0: tl.tensor,
    w1: tl.tensor,
    total0: tl.tensor,
    total1: tl.tensor,
    col: tl.tensor,
    H: tl.constexpr,
) -> "Pair":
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
    input_ptr: tl.tensor,
    y_ptr: tl.tensor,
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
    STRIDE: tl.constexpr,
) -> None:
    """Where the outputs outgrow the registers, several programs share a row tile's columns."""
    line, out = place(tl.program_id(0), OUT, OUT0 + OUT1)
    row = line * R
    if PREPARE:
        for band in tl.range(row, tl.minimum(rows, row + R), BAND, num_stages=1):
            store_input(
                x_ptr, norm_weight_ptr, norm_bias_ptr, input_ptr,
                band, rows, D, D0, D1, EPS, STRIDE, BAND,
            )  # fmt: skip
        tl.debug_barrier()
    x0 = load_tile(input_ptr, row, 0, rows, D, STRIDE, R, D0)
    x1 = load_tile(input_ptr, row, D0, rows, D, STRIDE, R, D1)
    y0, y1 = tl.full((R, OUT0), 0.0, tl.float32), tl.full((R, OUT1), 0.0, tl.float32)
    for col in range(0, H, C):
        z, _, _ = project(x0, x1, w1_ptr, b1_ptr, col, D, H, C)
        up = z
        if GATED:
            up, _, _ = project(x0, x1, w_up_ptr, b_up_ptr, col, D, H, C)
        h = activate(z, up, load_param(param_ptr, col, H, C, PER_UNIT), ACT, PRECISE, GATED)
        w0 = tl.trans(load_tile(w2_ptr, out, col, OUT, H, H, OUT0, C))
        w1 = tl.trans(load_tile(w2_ptr, out + OUT0, col, OUT, H, H, OUT1, C))
        y0, y1 = accumulate(h, w0, w1, y0, y1, col, H)
    # The narrower tile first: its registers are then free for the wider one's residual.
    store_output(
        y1, b2_ptr, scale_ptr, keep_ptr, x_ptr, y_ptr, row, out + OUT0, rows, per_sample, OUT, EPS
    )
    store_output(
        y0, b2_ptr, scale_ptr, keep_ptr, x_ptr, y_ptr, row, out, rows, per_sample, OUT, EPS
    )


def forward(o: Operands, s: Settings, tiles: Tiles) -> Tensor:
    rows, out_width = o.x.shape[0], o.out_width
    dtype = output_dtype(o, s.dtype, residual=s.eps is not None)
    y = torch.empty((rows, out_width), dtype=dtype, device=o.x.device)
    first, second = split_width(min(out_width, tiles.width))
    width, shares, prepare = o.x.shape[1], cdiv(out_width, first + second), needs_preparing(o, s)
    # The prepared rows pass through L2. Where a program alone owns its rows of y they go there,
    # and the output overwrites them before they reach memory.
    prepared = y.view(s.dtype) if prepare else o.x
    if prepare and (shares > 1 or prepared.shape[1] < width):
        prepared = torch.empty_like(o.x, dtype=s.dtype)
    launch(
        whole_forward_kernel,
        cdiv(rows, tiles.rows) * shares,
        *(*o, prepared, y, rows, rows_per_sample(o)),
        BAND=band_rows(tiles, 8 if width <= 192 else 4),
        PREPARE=prepare,
        STRIDE=prepared.shape[1],
        OUT=out_width,
        OUT0=first,
        OUT1=second,
        **input_options(o, s),
        **activation_options(o, s),
        **tiles.options,
    )
    return y
