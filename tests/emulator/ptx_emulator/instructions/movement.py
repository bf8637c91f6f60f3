"""Loads, stores, asynchronous copies and fences."""

from typing import Any

import numpy as np

from ptx_emulator.instructions.registry import INTEGER, handles
from ptx_emulator.memory import cells_at
from ptx_emulator.numbers import DTYPES
from ptx_emulator.ptx import Instruction
from ptx_emulator.threads import WARP, Threads

_VALUES = rf"(\.v[248])?\.({INTEGER}|f32)"
_MATRICES = r"sync\.aligned\.m8n8\.x[124](\.trans)?\.shared\.b16"


def _as_list(operand: Any) -> list[Any]:
    return operand if isinstance(operand, list) else [operand]


def _write_loaded(threads: Threads, name: str, values: np.ndarray) -> None:
    """A load extends its value to the width of its register, which LLVM's names give away."""
    size = 8 if name.startswith("%rd") else 2 if name.startswith("%rs") else 4
    wider = size > values.itemsize
    threads.write(name, values.astype(f"{values.dtype.kind}{size}") if wider else values)


@handles(ld=rf"(param(::entry)?|global(\.nc|\.L[12]::\w+)*|shared|local){_VALUES}")
def load(threads: Threads, instruction: Instruction) -> None:
    (results, address, *_cache_policy), space = instruction.operands, instruction.modifiers[0]
    names, dtype = _as_list(results), DTYPES[instruction.type]
    if space.startswith("param"):
        return _write_loaded(threads, names[0], threads.read(address.base, instruction.type))  # type: ignore[union-attr]
    addresses, size = threads.address(address), len(names) * dtype.itemsize
    if space == "global":
        data = threads.launch.memory.load(addresses, size, threads.thread_stamps())
    elif space == "shared":
        cells = threads.shared.cells(threads.position, addresses, size)
        data = threads.shared.load(cells, threads.warp_stamps(threads.lanes))
    else:
        data = threads.local[threads.lanes[:, None], cells_at(addresses, size)]
    for name, values in zip(names, data.view(dtype).T, strict=True):
        _write_loaded(threads, name, values)


@handles(st=f"(global|shared|local){_VALUES}")
def store(threads: Threads, instruction: Instruction) -> None:
    (address, sources), space = instruction.operands, instruction.modifiers[0]
    values = [threads.read(source, instruction.type) for source in _as_list(sources)]
    addresses, data = threads.address(address), np.stack(values, 1).view(np.uint16)
    if space == "global":
        threads.launch.memory.store(addresses, data, threads.thread_stamps())
    elif space == "shared":
        cells = threads.shared.cells(threads.position, addresses, 2 * data.shape[1])
        threads.shared.store(cells, data, threads.warp_stamps(threads.lanes))
    else:
        threads.local[threads.lanes[:, None], cells_at(addresses, 2 * data.shape[1])] = data


@handles(cp=r"async\.(c[ag]\.shared\.global|commit_group|wait_group)")
def copy_async(threads: Threads, instruction: Instruction) -> None:
    lanes, operands = threads.lanes, instruction.operands
    if "commit_group" in instruction.modifiers:
        return threads.copies.commit(lanes)
    if "wait_group" in instruction.modifiers:
        return threads.copies.wait(lanes, operands[0])  # type: ignore[arg-type]
    target, source, size, *source_size = operands
    assert isinstance(size, int)
    # Triton masks a copy by giving it a source of 0 bytes, and the rest is then filled with zeros.
    real = threads.read(source_size[0] if source_size else size, "u32") > 0
    data = np.zeros((len(lanes), size // 2), np.uint16)
    if real.any():
        addresses, stamps = threads.address(source)[real], threads.thread_stamps()[real]
        data[real] = threads.launch.memory.load(addresses, size, stamps)
    cells = threads.shared.cells(threads.position, threads.address(target), size)
    threads.shared.start_copy(cells, threads.warp_stamps(lanes))

    def finish(done: np.ndarray) -> None:
        threads.shared.finish_copy(cells[done], data[done], threads.warp_stamps(lanes[done]))

    threads.copies.start(lanes, finish)


def _matrix_rows(threads: Threads, address: Any, matrices: int) -> tuple[np.ndarray, np.ndarray]:
    """The cells of 8 x 8 matrices, and their stamps. Lanes 8i to 8i + 7 give matrix i's rows."""
    threads.require_whole(WARP)
    lanes = threads.lanes
    used = lanes % WARP < 8 * matrices
    cells = threads.shared.cells(threads.position[used], threads.address(address)[used], 16)
    return cells, threads.warp_stamps(lanes[used])


def _transposed_if(asked: bool, matrices: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(matrices.swapaxes(-1, -2)) if asked else matrices


@handles(ldmatrix=_MATRICES)
def load_matrices(threads: Threads, instruction: Instruction) -> None:
    """A register holds one matrix across the warp: two elements a lane, in row-major order."""
    names, address = _as_list(instruction.operands[0]), instruction.operands[1]
    data = threads.shared.load(*_matrix_rows(threads, address, len(names)))
    matrices = _transposed_if("trans" in instruction.modifiers, data.reshape(-1, len(names), 8, 8))
    for index, name in enumerate(names):
        threads.write(name, matrices.view(np.uint32)[:, index].ravel())


@handles(stmatrix=_MATRICES)
def store_matrices(threads: Threads, instruction: Instruction) -> None:
    address, names = instruction.operands[0], _as_list(instruction.operands[1])
    matrices = [threads.read(name, "b32").view(np.uint16).reshape(-1, 8, 8) for name in names]
    data = _transposed_if("trans" in instruction.modifiers, np.stack(matrices, 1))
    cells, stamps = _matrix_rows(threads, address, len(names))
    threads.shared.store(cells, data.reshape(-1, 8), stamps)


@handles(movmatrix=r"sync\.aligned\.m8n8\.trans\.b16")
def transpose_matrix(threads: Threads, instruction: Instruction) -> None:
    threads.require_whole(WARP)
    result, source = instruction.operands
    matrices = threads.read(source, "b32").view(np.uint16).reshape(-1, 8, 8)
    threads.write(result, _transposed_if(True, matrices).view(np.uint32).ravel())


@handles(fence=r"proxy\.async(\.shared)?")
def fence(threads: Threads, instruction: Instruction) -> None:
    """Makes ordinary stores to shared memory visible to wgmma."""
    threads.shared.fence(np.unique(threads.position))


@handles(createpolicy=r"fractional\.L2::\w+\.b64")
def cache_policy(threads: Threads, instruction: Instruction) -> None:
    """There are no caches here."""


@handles(bar=r"warp\.sync")
def warp_barrier(threads: Threads, instruction: Instruction) -> None:
    """A warp's threads already run in step. The scheduler handles a program's barrier."""
