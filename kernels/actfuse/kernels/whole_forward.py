"""The whole MLP forward: a program holds a tile of rows, and loops over the hidden units."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from actfuse.kernels.config import TileConfig, cdiv, constants
from actfuse.kernels.hidden import hidden_forward, load_param
from actfuse.kernels.launch import device_function, launch
from actfuse.kernels.rows import rows_per_sample, store_fc1_input, store_output
from actfuse.kernels.tiles import (
    Pair,
    add_vector,
    dot,
    grid_position,
    load_tile,
    round_to,
    zero_padding_columns,
    zeros,
)
from actfuse.spec import Spec, Tensors


def needs_preparing(spec: Spec) -> bool:
    """Whether x and dy need more than a load before they can enter the matmuls."""
    return spec.norm is not None or spec.residual or spec.dtypes.x != spec.dtype


def band_rows(config: TileConfig, per_warp: int) -> int:
    """A whole tile of rows in fp32 would spill, so they are prepared this many at a time."""
    if config.block_m > 128:
        return config.block_m
    return min(config.block_m, per_warp * config.num_warps)


@device_function
def fc1_tile(
    x0: tl.tensor,
    x1: tl.tensor,
    w_ptr: tl.tensor,
    b_ptr: tl.tensor,
    col: tl.tensor,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """BLOCK_N pre-activations of each row, and the two tiles of the weight that made them."""
    w0 = load_tile(w_ptr, col, 0, HIDDEN, WIDTH, BLOCK_N, x0.shape[1])
    w1 = load_tile(w_ptr, col, x0.shape[1], HIDDEN, WIDTH, BLOCK_N, x1.shape[1])
    z = dot(x1, tl.trans(w1), dot(x0, tl.trans(w0)))
    return add_vector(z, b_ptr, col, HIDDEN), w0, w1


@device_function
def accumulate(
    tile: tl.tensor,
    w0: tl.tensor,
    w1: tl.tensor,
    acc0: tl.tensor,
    acc1: tl.tensor,
    col: tl.tensor,
    HIDDEN: tl.constexpr,
) -> "Pair":
    """acc + tile @ w, for a tile of hidden units."""
    tile = round_to(zero_padding_columns(tile, col, HIDDEN), w0.dtype)
    return dot(tile, w0, acc0), dot(tile, w1, acc1)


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
    PRECISE: tl.constexpr,
    PER_UNIT: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BAND: tl.constexpr,
    PREPARE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """If whole rows of y would not fit in registers, several programs divide their columns."""
    tile_m, out = grid_position(tl.program_id(0), OUT_WIDTH, OUT0 + OUT1)
    row = tile_m * BLOCK_M
    if PREPARE:
        for band in tl.range(row, tl.minimum(rows, row + BLOCK_M), BAND, num_stages=1):
            store_fc1_input(
                x_ptr, norm_weight_ptr, norm_bias_ptr, input_ptr, band, rows,
                WIDTH, WIDTH0, WIDTH1, NORM, EPS, BAND, STRIDE,
            )  # fmt: skip
        tl.debug_barrier()
    x0 = load_tile(input_ptr, row, 0, rows, WIDTH, BLOCK_M, WIDTH0, STRIDE)
    x1 = load_tile(input_ptr, row, WIDTH0, rows, WIDTH, BLOCK_M, WIDTH1, STRIDE)
    y0, y1 = zeros(BLOCK_M, OUT0), zeros(BLOCK_M, OUT1)
    for col in range(0, HIDDEN, BLOCK_N):
        z, _, _ = fc1_tile(x0, x1, w1_ptr, b1_ptr, col, WIDTH, HIDDEN, BLOCK_N)
        up = z
        if GATED:
            up, _, _ = fc1_tile(x0, x1, w_up_ptr, b_up_ptr, col, WIDTH, HIDDEN, BLOCK_N)
        a = load_param(param_ptr, col, HIDDEN, BLOCK_N, PER_UNIT)
        h = hidden_forward(z, up, a, ACT, PRECISE, GATED)
        w0 = tl.trans(load_tile(w2_ptr, out, col, OUT_WIDTH, HIDDEN, OUT0, BLOCK_N))
        w1 = tl.trans(load_tile(w2_ptr, out + OUT0, col, OUT_WIDTH, HIDDEN, OUT1, BLOCK_N))
        y0, y1 = accumulate(h, w0, w1, y0, y1, col, HIDDEN)
    # The narrower tile first: its registers are then free for the wider one's residual.
    store_output(
        y1, b2_ptr, scale_ptr, keep_ptr, x_ptr, y_ptr, row, out + OUT0, rows, per_sample,
        OUT_WIDTH, RESIDUAL,
    )  # fmt: skip
    store_output(
        y0, b2_ptr, scale_ptr, keep_ptr, x_ptr, y_ptr, row, out, rows, per_sample,
        OUT_WIDTH, RESIDUAL,
    )  # fmt: skip


def forward(tensors: Tensors, spec: Spec, config: TileConfig) -> Tensor:
    x, rows = tensors.x, tensors.x.shape[0]
    y = x.new_empty((rows, spec.out_width), dtype=spec.output_dtype)
    fixed = constants(whole_forward_kernel, spec, config)
    column_blocks = cdiv(spec.out_width, fixed["OUT0"] + fixed["OUT1"])
    # fc1's input passes through L2. If a program has its rows of y to itself, it goes there, and
    # the output overwrites it before it reaches memory.
    prepare = needs_preparing(spec)
    fc1_input = y.view(spec.dtype) if prepare else x
    if prepare and (column_blocks > 1 or fc1_input.shape[1] < spec.width):
        fc1_input = torch.empty_like(x, dtype=spec.dtype)
    launch(
        whole_forward_kernel,
        cdiv(rows, config.block_m) * column_blocks,
        fixed,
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
        input_ptr=fc1_input,
        y_ptr=y,
        rows=rows,
        per_sample=rows_per_sample(tensors, rows),
        BAND=band_rows(config, 8 if spec.width <= 192 else 4),
        PREPARE=prepare,
        STRIDE=fc1_input.shape[1],
    )
    return y
