"""Runs a launch: its programs in batches, and each batch's threads in step.

Where threads diverge, those at the lowest address go first, so they meet again where their paths
join. A thread that reaches a barrier waits until no thread of the batch can run any further.
"""

from dataclasses import dataclass

import numpy as np

from ptx_emulator.errors import KernelFault
from ptx_emulator.instructions import HANDLERS, require_known
from ptx_emulator.ptx import Instruction, Kernel
from ptx_emulator.threads import Launch, Threads

LANES_PER_BATCH = 4096  # enough to hide Python's cost for each instruction


@dataclass
class Counts:
    """Of one launch, summed over its programs. An instruction counts once for a program, however
    many of its threads run it. These are PTX instructions, and none of this is a time."""

    kernel: str
    programs: int
    instructions: int = 0
    barriers: int = 0
    bytes_loaded: int = 0  # from global memory
    bytes_stored: int = 0


def _is_barrier(instruction: Instruction) -> bool:
    return instruction.modifiers == ("sync",) and instruction.operands == [0]


def _is_control(instruction: Instruction) -> bool:
    opcode = instruction.opcode
    if opcode in ("bar", "barrier"):
        return _is_barrier(instruction)
    return opcode in ("bra", "brx", "ret")


def check_instructions(kernel: Kernel) -> None:
    """Refuses a kernel that holds an unknown instruction, even one that would not be reached."""
    for instruction in kernel.instructions:
        if not _is_control(instruction):
            require_known(instruction)


def run(launch: Launch) -> Counts:
    counts = Counts(launch.kernel.name, launch.programs)
    size = max(1, LANES_PER_BATCH // launch.threads_each)
    with np.errstate(all="ignore"):
        for first in range(0, launch.programs, size):
            program_ids = np.arange(first, min(first + size, launch.programs))
            _run_batch(Threads(launch, program_ids), counts)
    counts.bytes_loaded, counts.bytes_stored = (
        launch.memory.bytes_loaded,
        launch.memory.bytes_stored,
    )
    return counts


def _add(places: dict[int, np.ndarray], address: int, mask: np.ndarray) -> None:
    if mask.any():
        places[address] = places[address] | mask if address in places else mask


def _run_batch(threads: Threads, counts: Counts) -> None:
    kernel, threads_each = threads.launch.kernel, threads.launch.threads_each
    # The threads that are about to run each address, and those that wait at a barrier before it.
    ready, waiting = {0: np.ones(threads.count, bool)}, {}
    while ready or waiting:
        if not ready:
            programs = [mask.reshape(-1, threads_each).any(1) for mask in waiting.values()]
            if np.sum(programs, 0).max() > 1:
                raise KernelFault(f"{kernel.name}: a program's threads wait at different barriers")
            counts.barriers += int(np.sum(programs))
            threads.epoch += 1
            threads.shared.barrier()
            ready, waiting = waiting, {}
        start = min(ready)
        active = ready.pop(start)
        end = _run_straight(threads, active, start, min(ready, default=len(kernel.instructions)))
        stop = kernel.instructions[end] if end not in ready else None
        programs_active = int(active.reshape(-1, threads_each).any(1).sum())
        counts.instructions += (end - start + (stop is not None)) * programs_active
        if stop is None:  # they have caught up with other threads
            _add(ready, end, active)
            continue
        taken = _guarded(threads, active, stop)
        _add(ready, end + 1, active & ~taken)
        if stop.opcode == "bra":
            _add(ready, kernel.labels[str(stop.operands[0])], taken)
        elif stop.opcode == "brx":
            _jump_by_table(threads, stop, taken, ready)
        elif stop.opcode != "ret":
            _add(waiting, end + 1, taken)


def _jump_by_table(
    threads: Threads, jump: Instruction, taken: np.ndarray, ready: dict[int, np.ndarray]
) -> None:
    kernel, (index, table) = threads.launch.kernel, jump.operands
    threads.select(None)
    indices, labels = threads.read(index, "u32"), kernel.jump_tables[str(table)]
    if (taken & (indices >= len(labels))).any():
        raise KernelFault(f"{kernel.name}: index outside the jump table, at {jump.text}")
    for number, label in enumerate(labels):
        _add(ready, kernel.labels[label], taken & (indices == number))


def _guarded(threads: Threads, active: np.ndarray, instruction: Instruction) -> np.ndarray:
    if instruction.guard is None:
        return active
    return active & (threads.predicate(instruction.guard) ^ instruction.guard_negated)


def _run_straight(threads: Threads, active: np.ndarray, start: int, limit: int) -> int:
    """Runs up to `limit`, or to the next branch, barrier or return. Returns where it stopped."""
    kernel = threads.launch.kernel
    threads.select(active)
    for address in range(start, limit):
        instruction = kernel.instructions[address]
        if _is_control(instruction):
            return address
        try:
            if instruction.guard is None:
                HANDLERS[instruction.opcode](threads, instruction)
                continue
            if threads.select(_guarded(threads, active, instruction)):
                HANDLERS[instruction.opcode](threads, instruction)
            threads.select(active)
        except KernelFault as fault:
            raise KernelFault(f"{kernel.name}: {fault}, at {instruction.text}") from None
    return limit
