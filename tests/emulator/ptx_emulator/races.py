"""Finds data races: two accesses to one place, at least one a write, with nothing to order them.

Memory is tracked in cells of two bytes. Each access carries a stamp, which says which program made
it, how many barriers that program had passed (its epoch), and which of its threads or warps made
it (its owner). Two accesses of one program are ordered if they differ in epoch or share an owner.
"""

from collections.abc import Callable

import numpy as np

from ptx_emulator.errors import KernelFault

_OWNER_BITS, _PROGRAM_SHIFT = 11, 36
SEVERAL_OWNERS = 2**_OWNER_BITS - 1
_SEVERAL_PROGRAMS = 2**62


def stamps(program: np.ndarray, epoch: int, owner: np.ndarray | int) -> np.ndarray:
    """Never 0, which marks a cell that nobody has touched."""
    return (program + 1) << _PROGRAM_SHIFT | epoch << _OWNER_BITS | owner


def _other_program(earlier: np.ndarray, now: np.ndarray) -> np.ndarray:
    return (earlier != 0) & (earlier >> _PROGRAM_SHIFT != now >> _PROGRAM_SHIFT)


def _same_epoch_other_owner(earlier: np.ndarray, now: np.ndarray) -> np.ndarray:
    return (earlier >> _OWNER_BITS == now >> _OWNER_BITS) & (earlier != now)


class RaceDetector:
    """For one buffer. `cells` is (accesses, cells of each), and `now` a column of their stamps."""

    def __init__(self, space: str, size: int) -> None:
        self._space = space
        self._last_write = np.zeros(size, np.int64)
        self._last_read = np.zeros(size, np.int64)
        # Most reads are never followed by a write, so they are only recorded when one comes.
        self._unrecorded_reads: list[tuple[Callable[[], np.ndarray], np.ndarray]] = []
        self._any_write = False

    def read(self, cells: Callable[[], np.ndarray], now: np.ndarray) -> None:
        """`cells` is a function, so that the list of unrecorded reads stays small."""
        if self._any_write:
            self._check(self._last_write[cells()], now, "read after write")
        self._unrecorded_reads.append((cells, now))

    def write(self, cells: np.ndarray, now: np.ndarray, harmless: np.ndarray | bool) -> bool:
        """Returns True if two of these writes, with different owners, go to the same cell.

        Where a write is `harmless`, it does not race with an earlier write.
        """
        for read_cells, stamp in self._unrecorded_reads:
            self._record_read(read_cells(), stamp)
        self._unrecorded_reads.clear()
        self._check(self._last_read[cells], now, "write after read")
        self._check(np.where(harmless, 0, self._last_write[cells]), now, "write after write")
        self._last_write[cells] = now
        self._any_write = True
        return bool((self._last_write[cells] != now).any())

    def barrier(self) -> None:
        """For memory that is private to a program: nothing before a barrier can race any more."""
        self._unrecorded_reads.clear()
        self._any_write = False

    def _record_read(self, cells: np.ndarray, now: np.ndarray) -> None:
        earlier = self._last_read[cells]
        self._last_read[cells] = now
        at_once = self._last_read[cells]
        owners = _same_epoch_other_owner(earlier, now) | _same_epoch_other_owner(at_once, now)
        self._last_read[cells[owners]] |= SEVERAL_OWNERS
        programs = _other_program(earlier, now) | _other_program(at_once, now)
        self._last_read[cells[programs]] = _SEVERAL_PROGRAMS

    def _check(self, earlier: np.ndarray, now: np.ndarray, kind: str) -> None:
        if _same_epoch_other_owner(earlier, now).any():
            raise KernelFault(f"race in {self._space} memory: {kind}, with no barrier between")
        if _other_program(earlier, now).any():
            raise KernelFault(f"race in {self._space} memory: {kind}, by different programs")
