"""The whole MLP forward: a program holds a tile of rows, and loops over the hidden units."""

import triton
import triton.language as tl
from torch import Tensor

from actfuse.kernels.config import TileConfig, cdiv, constants
from actfuse.kernels.hidden import hidden_forward, load_params
from actfuse.kernels.launch import device_function, launch
from actfuse.kernels.normalised import store_normalised
from actfuse.kernels.rows import (
    Tiles,
    affine,
    dot_along_rows,
    dot_into_rows,
    load_keep,
    load_rows,
    load_rows_repeating,
    normalise,
    round_rows,
    rows_per_sample,
    store_output,
    zero_rows,
)
from actfuse.kernels.tiles import add_vector, load_tile, round_to, zero_padding_columns
from actfuse.spec import Spec, Tensors


@device_function
def fc1_tile(
    x: "Tiles",
    w_ptr: tl.tensor,
    b_ptr: tl.tensor,
    col: tl.tensor,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, "Tiles"]:
    """BLOCK_N pre-activations of each row, and the rows of the weight that made them."""
    w = load_rows(w_ptr, col, HIDDEN, WIDTH, BLOCK_N, x[0].shape[1])
    return add_vector(dot_along_rows(x, w), b_ptr, col, HIDDEN), w


@device_function
def load_w2_columns(
    w2_ptr: tl.tensor,
    col: tl.tensor,
    OUT_WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    OUT_TILE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> "Tiles":
    """BLOCK_N rows of w2.T."""
    tiles = ()
    for out in tl.static_range(0, OUT_WIDTH, OUT_TILE):
        tiles += (tl.trans(load_tile(w2_ptr, out, col, OUT_WIDTH, HIDDEN, OUT_TILE, BLOCK_N)),)
    return tiles


@device_function
def sum_over_hidden(
    tile: tl.tensor, w: "Tiles", acc: "Tiles", col: tl.tensor, HIDDEN: tl.constexpr
) -> "Tiles":
    """acc + tile @ w, for an fp32 tile of hidden units."""
    return dot_into_rows(round_to(zero_padding_columns(tile, col, HIDDEN), w[0].dtype), w, acc)


@triton.jit(do_not_specialize=["rows", "per_sample", "keep_normalised"])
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
    normalised_ptr: tl.tensor,
    y_ptr: tl.tensor,
    rows: tl.tensor,
    per_sample: tl.tensor,
    keep_normalised: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    OUT_TILE: tl.constexpr,
    HIDDEN: tl.constexpr,
    NORM: tl.constexpr,
    EPS: tl.constexpr,
    RESIDUAL: tl.constexpr,
    ACT: tl.constexpr,
    PRECISE: tl.constexpr,
    PARAMS: tl.constexpr,
    PER_UNIT: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_M
    x = load_rows_repeating(x_ptr, row, rows, WIDTH, BLOCK_M, TILE)
    if NORM is not None:
        n, rstd = normalise(x, row, rows, WIDTH, NORM, EPS)
        if keep_normalised > 0:  # at run time, so that training and inference share one binary
            store_normalised(normalised_ptr, row, rows, WIDTH, n, rstd)
        x = affine(n, norm_weight_ptr, norm_bias_ptr, WIDTH)
    x = round_rows(x, w1_ptr.dtype.element_ty)

    branch = zero_rows(BLOCK_M, OUT_WIDTH, OUT_TILE)
    for col in range(0, HIDDEN, BLOCK_N):
        z, _w1 = fc1_tile(x, w1_ptr, b1_ptr, col, WIDTH, HIDDEN, BLOCK_N)
        up = z
        if GATED:
            up, _w_up = fc1_tile(x, w_up_ptr, b_up_ptr, col, WIDTH, HIDDEN, BLOCK_N)
        a = load_params(param_ptr, col, HIDDEN, BLOCK_N, PARAMS, PER_UNIT)
        h = hidden_forward(z, up, a, ACT, PRECISE, GATED)
        w2 = load_w2_columns(w2_ptr, col, OUT_WIDTH, HIDDEN, OUT_TILE, BLOCK_N)
        branch = sum_over_hidden(h, w2, branch, col, HIDDEN)

    keep = load_keep(keep_ptr, row, rows, per_sample, BLOCK_M)
    for i in tl.static_range(len(branch)):
        store_output(
            branch[i], keep, b2_ptr, scale_ptr, x_ptr, y_ptr, row, i * OUT_TILE, rows,
            OUT_WIDTH, RESIDUAL,
        )  # fmt: skip


def forward(normalised: Tensor | None, tensors: Tensors, spec: Spec, config: TileConfig) -> Tensor:
    """Returns y in the shape of x, and fills `normalised` if it is given."""
    x = tensors.x
    rows = x.numel() // spec.width
    y = x.new_empty((*x.shape[:-1], spec.out_width), dtype=spec.output_dtype)
    unused = tensors.w1 if spec.norm_shrinks_x else None  # a pointer of the right type
    launch(
        whole_forward_kernel,
        cdiv(rows, config.block_m),
        constants(whole_forward_kernel, spec, config),
        x_ptr=x,
        w1_ptr=tensors.w1,
        b1_ptr=tensors.b1,
        w_up_ptr=tensors.w_up,
        b_up_ptr=tensors.b_up,
        param_ptr=tensors.param,
        w2_ptr=tensors.w2,
        b2_ptr=tensors.b2,
        norm_weight_ptr=tensors.norm_weight,
        norm_bias_ptr=tensors.norm_bias,
        scale_ptr=tensors.scale,
        keep_ptr=tensors.keep,
        normalised_ptr=unused if normalised is None else normalised,
        y_ptr=y,
        rows=rows,
        per_sample=rows_per_sample(tensors, rows),
        keep_normalised=int(normalised is not None),
    )
    return y
