"""Finishes sums over rows, without atomics, so that the same inputs give the same bits.

Each program of a backward kernel writes its share of a sum to its own row of an fp32 matrix. One
launch then adds up the rows of all those matrices, and rounds to each gradient's type.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from actfuse.kernels.launch import INTERPRETED, cdiv, launch, power_of_two
from actfuse.kernels.tiles import load_tile, store_tile, widen
from actfuse.operands import Operands

# Beyond this a matrix is wide enough to fill the GPU with programs that take few rows at a time.
_WIDE = 2**13


class Sums:
    """The partial sums of one backward pass, and the gradients that they end in."""

    def __init__(self, grads: Operands) -> None:
        self.grads = grads
        self.jobs: list[tuple[Tensor, Tensor]] = []

    def partials(self, slots: int, *names: str) -> Tensor | None:
        """Room for `slots` shares of each named gradient, or None if none of them is wanted."""
        outs = [getattr(self.grads, name) for name in names]
        wanted = [(index, out) for index, out in enumerate(outs) if out is not None]
        if not wanted:
            return None
        first = wanted[0][1]
        shares = first.new_empty((len(names) * slots, first.numel()), dtype=torch.float32)
        for index, out in wanted:
            own = shares if len(names) == 1 else shares[index * slots : (index + 1) * slots]
            self.jobs.append((own, out))
        return shares


@triton.jit
def sum_rows_kernel(
    in_ptrs: tl.tuple,
    out_ptrs: tl.tuple,
    sixteenfold_rows: tl.tuple,
    WIDTHS: tl.constexpr,
    HEIGHTS: tl.constexpr,
    ENDS: tl.constexpr,
    AREA: tl.constexpr,
) -> None:
    for job in tl.static_range(len(in_ptrs)):
        program = tl.program_id(0) - ENDS[job]
        if (program >= 0) & (tl.program_id(0) < ENDS[job + 1]):
            rows = sixteenfold_rows[job] // 16
            col = program * (AREA // HEIGHTS[job])
            total = tl.full((HEIGHTS[job], AREA // HEIGHTS[job]), 0.0, tl.float32)
            for row in range(0, rows, HEIGHTS[job]):
                tile = load_tile(
                    in_ptrs[job], row, col, rows, WIDTHS[job], WIDTHS[job], *total.shape
                )
                total += widen(tile)
            store_tile(out_ptrs[job], 0, col, 1, WIDTHS[job], 0, tl.sum(total, 0)[None, :])


def sum_rows(jobs: list[tuple[Tensor, Tensor]], height: int | None = None) -> None:
    """For each (matrix, out), write the sum of the matrix's rows to `out`."""
    if not jobs:
        return
    widths = tuple(out.numel() for _, out in jobs)
    if INTERPRETED:
        area = min(2 * power_of_two(max(widths)), 2**16)
        heights = (height or 2,) * len(jobs)
    else:
        area = 4096
        heights = tuple(height or (8 if width > _WIDE else 256) for width in widths)
    ends = [0]
    for width, tile_height in zip(widths, heights, strict=True):
        ends.append(ends[-1] + cdiv(width, area // tile_height))
    # Triton compiles anew when an integer in a tuple becomes 1 or a multiple of 16.
    rows = tuple(16 * (matrix.numel() // out.numel()) for matrix, out in jobs)
    ins, outs = zip(*jobs, strict=True)
    launch(sum_rows_kernel, ends[-1], ins, outs, rows, widths, heights, tuple(ends), area)


def convert(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Contiguous tensors in another type, in one launch: each is the sum of its single row."""
    outs = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    sum_rows(list(zip(tensors, outs, strict=True)), height=1)
    return outs
