"""Global and shared memory. Every access is checked for bounds, alignment and races.

Data moves as a matrix of uint16 with one row for each access, so a byte is too small to move.
"""

import ctypes
from collections.abc import Iterator

import numpy as np

from ptx_emulator.errors import KernelFault
from ptx_emulator.races import RaceDetector

POISON = 0x7FC1  # NaN as bf16, as fp16, and twice over as fp32


def cells_at(offsets: np.ndarray, size: int) -> np.ndarray:
    return (offsets >> 1)[:, None] + np.arange(size // 2)


def _require_aligned(addresses: np.ndarray, size: int, space: str) -> None:
    if (addresses & (size - 1)).any():
        raise KernelFault(f"misaligned access of {size} bytes to {space} memory")


class _Buffer:
    """A stretch of the process's own memory that a tensor occupies."""

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end, count = start, end, (end - start) // 2
        self.data = np.frombuffer((ctypes.c_uint16 * count).from_address(start), np.uint16)
        self.races = RaceDetector("global", count)


class GlobalMemory:
    """The tensors of one launch, as (start, end) addresses. All else is out of bounds."""

    def __init__(self, spans: list[tuple[int, int]]) -> None:
        merged: list[list[int]] = []
        for start, end in sorted(spans):
            if merged and start < merged[-1][1]:  # views of one tensor
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        self._buffers = [_Buffer(start, end) for start, end in merged]
        self._starts = np.array([buffer.start for buffer in self._buffers])
        self.bytes_loaded = self.bytes_stored = 0

    def _by_buffer(
        self, addresses: np.ndarray, size: int
    ) -> Iterator[tuple[_Buffer, np.ndarray | slice, np.ndarray]]:
        """Each buffer that is accessed, which of the accesses go there, and their offsets."""
        _require_aligned(addresses, size, "global")
        numbers = np.searchsorted(self._starts, addresses, side="right") - 1
        lowest, highest = numbers.min(), numbers.max()
        for number in [lowest] if lowest == highest else np.unique(numbers):
            which = slice(None) if lowest == highest else numbers == number
            buffer = self._buffers[number]
            if number < 0 or addresses[which].max() + size > buffer.end:
                raise KernelFault("out-of-bounds access to global memory")
            yield buffer, which, addresses[which] - buffer.start

    def load(self, addresses: np.ndarray, size: int, stamps: np.ndarray) -> np.ndarray:
        self.bytes_loaded += size * len(addresses)
        data = np.empty((len(addresses), size // 2), np.uint16)
        for buffer, which, offsets in self._by_buffer(addresses, size):
            buffer.races.read(lambda offsets=offsets: cells_at(offsets, size), stamps[which, None])
            data[which] = buffer.data[cells_at(offsets, size)]
        return data

    def store(self, addresses: np.ndarray, data: np.ndarray, stamps: np.ndarray) -> None:
        self.bytes_stored += data.nbytes
        size = 2 * data.shape[1]
        for buffer, which, offsets in self._by_buffer(addresses, size):
            cells = cells_at(offsets, size)
            if buffer.races.write(cells, stamps[which, None], harmless=False):
                raise KernelFault("race in global memory: two threads write one place at once")
            buffer.data[cells] = data[which]


class SharedMemory:
    """That of a batch of programs, one after another.

    Its stamps name warps, not threads: a warp's threads run in step.
    """

    def __init__(self, programs: int, bytes_each: int) -> None:
        self._bytes_each, self._stride = bytes_each, bytes_each + -bytes_each % 16
        count = programs * self._stride // 2
        self._data = np.full(count, POISON, np.uint16)
        self._races = RaceDetector("shared", count)
        self._being_copied = np.zeros(count, bool)  # by a cp.async that has not been waited for
        self._wgmma_readers = np.zeros(count, np.int16)  # likewise
        self._needs_fence = np.zeros(count, bool)  # written since the last fence.proxy.async

    def cells(self, program: np.ndarray, addresses: np.ndarray, size: int) -> np.ndarray:
        """`program` is each access's position in the batch."""
        _require_aligned(addresses, size, "shared")
        if addresses.min() < 0 or addresses.max() + size > self._bytes_each:
            raise KernelFault("out-of-bounds access to shared memory")
        return cells_at(addresses + program * self._stride, size)

    def barrier(self) -> None:
        self._races.barrier()

    def load(self, cells: np.ndarray, stamps: np.ndarray) -> np.ndarray:
        self._require_no_copy(cells)
        self._races.read(lambda: cells, stamps[:, None])
        return self._data[cells]

    def store(self, cells: np.ndarray, data: np.ndarray, stamps: np.ndarray) -> None:
        self._require_no_copy(cells)
        if self._wgmma_readers[cells].any():
            raise KernelFault("race in shared memory: a write to what an unfinished wgmma reads")
        # Triton lets several warps store the same value. They must then all agree.
        overlap = self._races.write(cells, stamps[:, None], harmless=self._data[cells] == data)
        self._data[cells] = data
        if overlap and (self._data[cells] != data).any():
            raise KernelFault("race in shared memory: two warps write different values at once")
        self._needs_fence[cells] = True

    def start_copy(self, cells: np.ndarray, stamps: np.ndarray) -> None:
        self.store(cells, np.full(cells.shape, POISON, np.uint16), stamps)
        self._being_copied[cells], self._needs_fence[cells] = True, False

    def finish_copy(self, cells: np.ndarray, data: np.ndarray, stamps: np.ndarray) -> None:
        """The write counts from here: other warps may read it only after another barrier."""
        self._races.write(cells, stamps[:, None], harmless=True)
        self._data[cells], self._being_copied[cells] = data, False

    def start_wgmma_read(self, cells: np.ndarray, stamps: np.ndarray) -> np.ndarray:
        """One warp group's operand. `cells` has no duplicates."""
        if self._needs_fence[cells].any():
            raise KernelFault("wgmma reads a store to shared memory with no fence.proxy.async")
        self._wgmma_readers[cells] += 1
        return self.load(cells, stamps)

    def finish_wgmma_read(self, cells: np.ndarray, stamps: np.ndarray) -> None:
        """The read counts again here: its cells may be overwritten only after another barrier."""
        self._wgmma_readers[cells] -= 1
        self._races.read(lambda: cells, stamps[:, None])

    def fence(self, programs: np.ndarray) -> None:
        self._needs_fence.reshape(-1, self._stride // 2)[programs] = False

    def _require_no_copy(self, cells: np.ndarray) -> None:
        if self._being_copied[cells].any():
            raise KernelFault("race in shared memory: an access to an unfinished cp.async")
