"""The whole MLP backward on a tile of rows: it recomputes z and finishes dx.

The gradients of the weights, which are sums over all rows, are in `weight_grads`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from actfuse.kernels.config import TileConfig, cdiv, constants
from actfuse.kernels.hidden import (
    allocate_param_sums,
    hidden_backward,
    load_params,
    store_param_sums,
    store_z,
    without_padding_rows,
)
from actfuse.kernels.launch import device_function, launch
from actfuse.kernels.normalised import allocate_normalised, rstd_pointer, store_normalised
from actfuse.kernels.partial_sums import PartialSums
from actfuse.kernels.rows import (
    Tiles,
    affine,
    dot_along_rows,
    load_rows_repeating,
    norm_weight_backward,
    normalise,
    round_rows,
    rows_in_fp32,
    rows_per_sample,
    store_dx,
    store_rows,
    times_keep,
    zero_rows,
)
from actfuse.kernels.tiles import (
    load_tile,
    round_to,
    store_tile,
    to_fp32,
)
from actfuse.kernels.whole_forward import fc1_tile, load_w2_columns, sum_over_hidden
from actfuse.spec import Spec, Tensors


@device_function
def _leave_matmul_layout(tiles: "Tiles", DTYPE: tl.constexpr) -> "Tiles":
    """Lets the tiles take the layout of those that they meet next.

    Triton would instead convert all of those to the tensor cores' layout, and the result back. A
    sum over an axis of one element stops that. In bf16, which has fp32's range and to which eager
    rounds this gradient too, the one conversion that remains moves half the bytes.
    """
    result = ()
    for i in tl.static_range(len(tiles)):
        tile = tl.sum(tl.reshape(tiles[i], (tiles[i].shape[0], tiles[i].shape[1], 1)), 2)
        result += (to_fp32(round_to(tile, DTYPE)) if tl.bfloat16 == DTYPE else tile,)
    return result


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
    input_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    h_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dparam_ptr: tl.tensor,
    rows: tl.tensor,
    per_sample: tl.tensor,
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
    PIECEWISE: tl.constexpr,
    PARAMS: tl.constexpr,
    PER_UNIT: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`input_ptr` is x in the matmuls' type, or with a norm the normalised input. The kernel writes
    it, unless `x_ptr` is None because forward kept it."""
    DTYPE: tl.constexpr = w1_ptr.dtype.element_ty
    split = tl.program_id(0)
    row = split.to(tl.int64) * BLOCK_M
    if x_ptr is None:
        x = load_rows_repeating(input_ptr, row, rows, WIDTH, BLOCK_M, TILE)
    else:
        x = load_rows_repeating(x_ptr, row, rows, WIDTH, BLOCK_M, TILE)
        if NORM is not None:
            x, rstd = normalise(x, row, rows, WIDTH, NORM, EPS)
            store_normalised(input_ptr, row, rows, WIDTH, x, rstd)
        else:
            store_rows(input_ptr, row, rows, WIDTH, x)
    if NORM is not None:
        x = affine(rows_in_fp32(x), norm_weight_ptr, norm_bias_ptr, WIDTH)
    x = round_rows(x, DTYPE)

    dy = load_rows_repeating(dy_ptr, row, rows, OUT_WIDTH, BLOCK_M, OUT_TILE)
    kept = times_keep(dy, keep_ptr, row, rows, per_sample)
    store_rows(kept_ptr, row, rows, OUT_WIDTH, kept)
    dbranch = round_rows(affine(kept, scale_ptr, None, OUT_WIDTH), DTYPE)

    dinput = zero_rows(BLOCK_M, WIDTH, TILE)
    # Addresses hoisted out of this loop would hold registers that the matmuls need.
    for col in tl.range(0, HIDDEN, BLOCK_N, disable_licm=True):
        z, w1 = fc1_tile(x, w1_ptr, b1_ptr, col, WIDTH, HIDDEN, BLOCK_N)
        up = z
        if GATED:
            up, w_up = fc1_tile(x, w_up_ptr, b_up_ptr, col, WIDTH, HIDDEN, BLOCK_N)
        w2 = load_w2_columns(w2_ptr, col, OUT_WIDTH, HIDDEN, OUT_TILE, BLOCK_N)
        dh = dot_along_rows(dbranch, w2)
        a = load_params(param_ptr, col, HIDDEN, BLOCK_N, PARAMS, PER_UNIT)
        h, dz, dup, da = hidden_backward(z, up, a, dh, ACT, PRECISE, PIECEWISE, GATED)
        store_tile(h_ptr, row, col, rows, HIDDEN, h)
        store_z(dz_ptr, row, col, rows, HIDDEN, dz, dup, GATED)
        if dparam_ptr is not None:
            da = without_padding_rows(da, row, rows)
            store_param_sums(dparam_ptr, da, split, col, HIDDEN, PER_UNIT)
        dinput = sum_over_hidden(dz, w1, dinput, col, HIDDEN)
        if GATED:
            dinput = sum_over_hidden(dup, w_up, dinput, col, HIDDEN)

    g = norm_weight_backward(dinput, norm_weight_ptr, WIDTH, NORM)
    n, rstd = g, 1.0
    if NORM is not None and dx_ptr is not None:
        g = _leave_matmul_layout(g, DTYPE)
        if x_ptr is not None:
            tl.debug_barrier()  # other threads of this program wrote what is loaded next
        n = rows_in_fp32(
            load_rows_repeating(input_ptr, row, rows, WIDTH, BLOCK_M, TILE, LAST_USE=True)
        )
        rstd = load_tile(rstd_pointer(input_ptr, rows, WIDTH), row, 0, rows, 1, BLOCK_M, 1)
    store_dx(g, n, rstd, dy_ptr, dx_ptr, row, rows, WIDTH, NORM, RESIDUAL)


class Intermediates(NamedTuple):
    """What `weight_grads` multiplies, in the matmuls' type."""

    x: Tensor  # with a norm, the normalised input
    dy: Tensor  # times keep
    h: Tensor
    dz: Tensor


def backward(
    dy: Tensor,
    normalised: Tensor | None,
    tensors: Tensors,
    spec: Spec,
    sums: PartialSums,
    config: TileConfig,
) -> Intermediates | None:
    """Fills dx, and sums the gradient of the activation's parameter.

    It needs x or `normalised`. It returns None if the weights are frozen.
    """
    rows, trains_weights = dy.numel() // spec.out_width, sums.grads.w1 is not None

    def temporary(cols: int) -> Any:
        return dy.new_empty((rows, cols), dtype=spec.dtype) if trains_weights else None

    x: Any = tensors.x if normalised is None else None
    fc1_input = normalised
    if x is not None and spec.norm is not None:
        fc1_input = allocate_normalised(dy, rows, spec)
    elif x is not None and x.dtype != spec.dtype:
        fc1_input = temporary(spec.width)
    kept = temporary(spec.out_width) if tensors.keep is not None or dy.dtype != spec.dtype else None
    h, dz = temporary(spec.hidden), temporary(spec.z_width)
    splits = cdiv(rows, config.block_m)
    launch(
        whole_backward_kernel,
        splits,
        constants(whole_backward_kernel, spec, config),
        x_ptr=x,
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
        input_ptr=fc1_input,
        kept_ptr=kept,
        h_ptr=h,
        dz_ptr=dz,
        dx_ptr=sums.grads.x,
        dparam_ptr=allocate_param_sums(sums, spec, splits, config.block_n),
        rows=rows,
        per_sample=rows_per_sample(tensors, rows),
    )
    if not trains_weights:
        return None
    return Intermediates(x if fc1_input is None else fc1_input, dy if kept is None else kept, h, dz)
