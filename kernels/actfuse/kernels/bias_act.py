"""h = act(z + bias) as one pass over memory, forward and backward."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from actfuse.kernels.hidden import (
    activate,
    activation_options,
    differentiate,
    load_param,
    load_parts,
    store_parts,
)
from actfuse.kernels.launch import (
    INTERPRETED,
    cdiv,
    interpreter_rows,
    launch,
    multiprocessors,
    power_of_two,
)
from actfuse.kernels.sums import Sums
from actfuse.kernels.tiles import (
    add_vector,
    fold_rows,
    load_tile,
    place,
    store_column_sums,
    store_tile,
    widen,
    zero_rows_outside,
)
from actfuse.operands import Operands, Settings


@triton.jit(do_not_specialize=["rows"])
def bias_act_forward_kernel(
    z_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    param_ptr: tl.tensor,
    h_ptr: tl.tensor,
    rows: tl.tensor,
    H: tl.constexpr,
    ACT: tl.constexpr,
    PRECISE: tl.constexpr,
    PER_UNIT: tl.constexpr,
    GATED: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
) -> None:
    line, col = place(tl.program_id(0), H, C)
    row = line * R
    z, up = load_parts(z_ptr, row, col, rows, H, R, C, GATED)
    a = load_param(param_ptr, col, H, C, PER_UNIT)
    h = activate(add_vector(z, bias_ptr, col, H), up, a, ACT, PRECISE, GATED)
    store_tile(h_ptr, row, col, rows, H, H, h)


@triton.jit(do_not_specialize=["rows", "slots"])
def bias_act_backward_kernel(
    z_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    param_ptr: tl.tensor,
    dh_ptr: tl.tensor,
    h_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    db_ptr: tl.tensor,
    db_up_ptr: tl.tensor,
    dparam_ptr: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    H: tl.constexpr,
    ACT: tl.constexpr,
    PRECISE: tl.constexpr,
    PER_UNIT: tl.constexpr,
    GATED: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """A program walks every `slots`-th row tile of its columns, and sums across threads once."""
    slot, col = place(tl.program_id(0), H, C)
    a = load_param(param_ptr, col, H, C, PER_UNIT)
    db = tl.full((BAND, C), 0.0, tl.float32)
    db_up, dparam = db, db
    for row in range(slot * R, rows, slots * R):
        z, up = load_parts(z_ptr, row, col, rows, H, R, C, GATED)
        dh = widen(load_tile(dh_ptr, row, col, rows, H, H, R, C))
        z = add_vector(z, bias_ptr, col, H)
        h, dz, dup, da = differentiate(z, up, a, dh, ACT, PRECISE, GATED)
        store_tile(h_ptr, row, col, rows, H, H, h)
        store_parts(dz_ptr, row, col, rows, H, dz, dup, GATED)
        if db_ptr is not None:
            db += fold_rows(zero_rows_outside(dz, row, rows), BAND)
        if db_up_ptr is not None:
            db_up += fold_rows(zero_rows_outside(dup, row, rows), BAND)
        if dparam_ptr is not None:
            dparam += fold_rows(zero_rows_outside(da, row, rows), BAND)
    store_column_sums(db_ptr, slot, col, H, db)
    store_column_sums(db_up_ptr, slot, col, H, db_up)
    store_column_sums(dparam_ptr, slot, col, H, dparam)


def tile_shape(rows: int, width: int, area: int = 4096) -> tuple[int, int]:
    """Height and width of a tile for a pass over memory: 32 elements for each of 128 threads."""
    if INTERPRETED:
        cols = min(power_of_two(width), 2**12)
        return interpreter_rows(rows, cols), cols
    cols = min((128, 64, 32), key=lambda cols: cdiv(width, cols) * (cols + 1))
    return area // cols, cols


def row_slots(row_tiles: int, blocks: int, device: torch.device) -> int:
    """Among how many programs to deal out the rows of each column block.

    Twelve programs for each multiprocessor make whole waves whether 2, 3, 4 or 6 fit on one.
    """
    return max(1, min(row_tiles, 12 * multiprocessors(device) // blocks))


def forward(z: Tensor, bias: Tensor | None, o: Operands, s: Settings) -> Tensor:
    rows, hidden = z.shape[0], o.hidden
    h = torch.empty((rows, hidden), dtype=s.dtype, device=z.device)
    height, cols = tile_shape(rows, hidden)
    programs = cdiv(rows, height) * cdiv(hidden, cols)
    options = activation_options(o, s)
    launch(
        bias_act_forward_kernel, programs, z, bias, o.param, h, rows, R=height, C=cols, **options
    )
    return h


def backward(
    z: Tensor,
    bias: Tensor | None,
    dh: Tensor,
    h: Tensor | None,
    dz: Tensor | None,
    o: Operands,
    s: Settings,
    sums: Sums,
) -> None:
    """Fill `dz` and the hidden value `h`, where given."""
    rows, hidden = dh.shape
    height, cols = tile_shape(rows, hidden, 4096 // s.parts)  # a gate doubles the live tiles
    blocks = cdiv(hidden, cols)
    slots = row_slots(cdiv(rows, height), blocks, z.device)
    launch(
        bias_act_backward_kernel,
        slots * blocks,
        *(z, bias, o.param, dh, h, dz),
        *(sums.partials(slots, name) for name in ("b1", "b_up", "param")),
        *(rows, slots),
        R=height,
        C=cols,
        BAND=max(1, min(height, 1024 // cols)),
        **activation_options(o, s),
    )
