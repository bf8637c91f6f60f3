"""The state of a batch of programs that run in step, with one NumPy lane for each thread."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ptx_emulator import races
from ptx_emulator.errors import KernelFault
from ptx_emulator.memory import POISON, GlobalMemory, SharedMemory
from ptx_emulator.numbers import DTYPES, FLOATS, UNSIGNED, to_floats
from ptx_emulator.ptx import Address, Kernel

WARP = 32


@dataclass
class Launch:
    kernel: Kernel
    programs: int
    threads_each: int
    shared_bytes: int
    symbols: dict[str, int]  # the value of each parameter, and the address of each table
    memory: GlobalMemory


class AsyncQueue:
    """Operations that a thread starts, commits in groups, and later waits for."""

    def __init__(self, lanes: int) -> None:
        self._committed = np.zeros(lanes, np.int64)
        self._pending: list[tuple[np.ndarray, np.ndarray, Callable[[np.ndarray], None]]] = []

    def start(self, lanes: np.ndarray, finish: Callable[[np.ndarray], None]) -> None:
        """`finish` is called with a mask over `lanes`, until it has had them all."""
        self._pending.append((lanes, self._committed[lanes], finish))

    def commit(self, lanes: np.ndarray) -> None:
        self._committed[lanes] += 1

    def wait(self, lanes: np.ndarray, groups_left: int) -> None:
        """Finishes all but the last `groups_left` groups that these lanes have committed."""
        first_left = np.zeros_like(self._committed)
        first_left[lanes] = self._committed[lanes] - groups_left
        never = np.iinfo(np.int64).max
        for owners, groups, finish in self._pending:
            done = groups < first_left[owners]
            if done.any():
                finish(done)
                groups[done] = never
        self._pending = [entry for entry in self._pending if entry[1].min() != never]


class Threads:
    """`read` and `write` act on the lanes that run the current instruction, and on no others."""

    def __init__(self, launch: Launch, program_ids: np.ndarray) -> None:
        self.launch = launch
        self.count = len(program_ids) * launch.threads_each
        self._all = np.arange(self.count)
        self._position, self._thread = np.divmod(self._all, launch.threads_each)
        self._program_id = program_ids[self._position]
        self._registers: dict[str, np.ndarray] = {
            "%tid.x": self._thread.astype(np.uint32),
            "%laneid": (self._thread % WARP).astype(np.uint32),
            "%ctaid.x": self._program_id.astype(np.uint32),
            "%nctaid.x": np.full(self.count, launch.programs, np.uint32),
        }
        self._constants: dict[tuple[int, str], np.ndarray] = {}
        self._selected: np.ndarray | None = None  # None: all lanes
        self.epoch = 0  # barriers passed
        self.shared = SharedMemory(len(program_ids), launch.shared_bytes)
        self.local = np.full((self.count, launch.kernel.local_bytes // 2), POISON, np.uint16)
        self.copies, self.matmuls = AsyncQueue(self.count), AsyncQueue(self.count)
        # For the accumulators of unfinished wgmmas: how many of those each lane has.
        self.accumulating: dict[str, np.ndarray] = {}

    def select(self, mask: np.ndarray | None) -> bool:
        """Chooses the lanes that run the next instruction. False if there are none."""
        self._selected = None if mask is None or mask.all() else np.flatnonzero(mask)
        return self._selected is None or len(self._selected) > 0

    def _pick(self, values: np.ndarray) -> np.ndarray:
        return values if self._selected is None else values[self._selected]

    @property
    def lanes(self) -> np.ndarray:
        return self._pick(self._all)

    @property
    def position(self) -> np.ndarray:
        """Of each selected lane's program in the batch."""
        return self._pick(self._position)

    def require_whole(self, size: int) -> None:
        """For an instruction that a whole warp, or warp group, must run together."""
        lanes = self._selected
        if lanes is not None and (
            len(lanes) % size or (lanes % size != self._all[: len(lanes)] % size).any()
        ):
            raise KernelFault(f"only some of a group of {size} threads run this instruction")

    def thread_stamps(self) -> np.ndarray:
        return races.stamps(self._pick(self._program_id), self.epoch, self._pick(self._thread))

    def warp_stamps(self, lanes: np.ndarray) -> np.ndarray:
        return races.stamps(self._program_id[lanes], self.epoch, self._thread[lanes] // WARP)

    def predicate(self, name: str) -> np.ndarray:
        """In all lanes."""
        found = self._registers.get(name)
        return np.zeros(self.count, bool) if found is None else found

    def read(self, operand: Any, type_: str, *, unfinished_ok: bool = False) -> np.ndarray:
        bits = self._registers.get(operand)
        if bits is None:
            return self._constant(operand, type_)
        if operand in self.accumulating and not unfinished_ok:  # noqa: SIM102
            if self._pick(self.accumulating[operand]).any():
                raise KernelFault(f"{operand} is read while a wgmma still writes it")
        dtype = DTYPES[type_]
        if bits.itemsize != dtype.itemsize:  # a register may be wider than the instruction's type
            bits = bits.astype(UNSIGNED[dtype.itemsize])
        return (bits if self._selected is None else bits[self._selected]).view(dtype)

    def read_numbers(self, operand: Any, type_: str) -> np.ndarray:
        """As `read`, with 16-bit floats widened to fp32."""
        values = self.read(operand, type_)
        return to_floats(values, type_) if type_ in FLOATS else values

    def _constant(self, operand: Any, type_: str) -> np.ndarray:
        """A number, a symbol, or a register that was never written and so holds NaN."""
        if isinstance(operand, str):
            if operand.startswith("%") and not operand[-1].isdigit():
                raise KernelFault(f"unknown special register {operand}")
            operand = self.launch.symbols.get(operand, POISON * 0x0001_0001_0001_0001)
        values = self._constants.get((operand, type_))
        if values is None:
            dtype, bits = DTYPES[type_], np.full(self.count, operand % 2**64, np.uint64)
            values = bits.astype(UNSIGNED[dtype.itemsize]).view(dtype)
            self._constants[operand, type_] = values
        return values if self._selected is None else values[: len(self._selected)]

    def write(self, name: Any, values: np.ndarray) -> None:
        bits = np.ascontiguousarray(values).view(UNSIGNED[values.itemsize])
        if self._selected is not None:
            old = self._registers.get(name)  # never changed in place: others may share it
            merged = np.zeros(self.count, bits.dtype) if old is None else old.astype(bits.dtype)
            merged[self._selected] = bits
            bits = merged
        self._registers[name] = bits

    def address(self, operand: Any) -> np.ndarray:
        assert isinstance(operand, Address)
        register = self._registers.get(operand.base)  # type: ignore[arg-type]
        type_ = "s32" if register is not None and register.itemsize == 4 else "s64"
        return self.read(operand.base, type_).astype(np.int64) + operand.offset
