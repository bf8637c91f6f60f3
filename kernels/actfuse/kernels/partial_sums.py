"""Finishes sums over rows without atomics, so that the same inputs always give the same bits.

A backward kernel divides the rows among its programs. Each of these splits writes its partial sum
to its own row of an fp32 matrix. One last launch adds up the rows of all those matrices, and rounds
each total to its gradient's type.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from actfuse.kernels.config import cdiv, next_power_of_two
from actfuse.kernels.launch import INTERPRETED, launch
from actfuse.kernels.tiles import load_tile, store_tile, to_fp32, zeros
from actfuse.spec import Tensors

# A matrix with more columns than this fills the GPU even if each program takes many of them.
_WIDE = 2**13


class PartialSums:
    """The partial sums of one backward pass, and the gradients that they add up to."""

    def __init__(self, grads: Tensors) -> None:
        self.grads = grads
        self._matrices: list[Tensor] = []
        self._totals: list[Tensor] = []

    def allocate(self, splits: int, name: str, second_name: str | None = None) -> Tensor | None:
        """A matrix for `splits` partial sums of the named gradient, or None if it is not wanted.

        With two names, the rows for the second gradient follow those for the first.
        """
        grad = getattr(self.grads, name)
        if second_name is None:
            if grad is None:
                return None
            matrix = grad.new_empty((splits, grad.numel()), dtype=torch.float32)
            self._add(matrix, grad)
            return matrix
        second = getattr(self.grads, second_name)
        either = second if grad is None else grad
        if either is None:
            return None
        matrix = either.new_empty((2 * splits, either.numel()), dtype=torch.float32)
        self._add(matrix[:splits], grad)
        self._add(matrix[splits:], second)
        return matrix

    def _add(self, matrix: Tensor, total: Tensor | None) -> None:
        if total is not None:
            self._matrices.append(matrix)
            self._totals.append(total)

    def finish(self) -> None:
        """Writes every gradient for which a matrix was allocated."""
        if self._matrices:
            rows = [matrix.shape[0] for matrix in self._matrices]
            sum_rows(self._matrices, self._totals, rows)


def cast_all(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Contiguous tensors in another type, in one launch: each is the sum of its single row."""
    casts = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    sum_rows(tensors, casts, [1] * len(tensors), block_m=1)
    return casts


@triton.jit
def sum_rows_kernel(
    in_ptrs: tl.tuple,
    out_ptrs: tl.tuple,
    rows_times_16: tl.tuple,
    WIDTHS: tl.constexpr,
    BLOCK_MS: tl.constexpr,
    FIRST_PROGRAMS: tl.constexpr,
    AREA: tl.constexpr,
) -> None:
    """Matrix i belongs to the programs from FIRST_PROGRAMS[i] up to FIRST_PROGRAMS[i + 1]."""
    for i in tl.static_range(len(in_ptrs)):
        program = tl.program_id(0) - FIRST_PROGRAMS[i]
        if (program >= 0) & (tl.program_id(0) < FIRST_PROGRAMS[i + 1]):
            rows = rows_times_16[i] // 16
            col = program * (AREA // BLOCK_MS[i])
            total = zeros(BLOCK_MS[i], AREA // BLOCK_MS[i])
            for row in range(0, rows, BLOCK_MS[i]):
                total += to_fp32(load_tile(in_ptrs[i], row, col, rows, WIDTHS[i], *total.shape))
            store_tile(out_ptrs[i], 0, col, 1, WIDTHS[i], tl.sum(total, 0)[None, :], STRIDE=0)


@functools.cache
def _constants(widths: tuple[int, ...], block_m: int | None, interpreted: bool) -> dict[str, Any]:
    if interpreted:
        area = min(2 * next_power_of_two(max(widths)), 2**16)
        block_ms = (block_m or 2,) * len(widths)
    else:
        area = 4096
        block_ms = tuple(
            block_m or (8 if width > _WIDE else area if width == 1 else 256) for width in widths
        )
    first = [0]
    for width, height in zip(widths, block_ms, strict=True):
        first.append(first[-1] + cdiv(width, area // height))
    return {"WIDTHS": widths, "BLOCK_MS": block_ms, "FIRST_PROGRAMS": tuple(first), "AREA": area}


def sum_rows(
    matrices: list[Tensor], totals: list[Tensor], rows: list[int], block_m: int | None = None
) -> None:
    """Writes the sum of each matrix's `rows` rows to its total, all in one launch."""
    constants = _constants(tuple([total.numel() for total in totals]), block_m, INTERPRETED)
    launch(
        sum_rows_kernel,
        constants["FIRST_PROGRAMS"][-1],
        constants,
        in_ptrs=tuple(matrices),
        out_ptrs=tuple(totals),
        # Triton compiles again when an integer in a tuple becomes 1 or a multiple of 16.
        rows_times_16=tuple([16 * count for count in rows]),
    )
