"""Matmuls on tensor cores: `mma` for one warp, and Hopper's `wgmma` for a group of four."""

import functools
from typing import Any

import numpy as np

from ptx_emulator import races
from ptx_emulator.errors import KernelFault
from ptx_emulator.instructions.registry import handles
from ptx_emulator.numbers import to_floats
from ptx_emulator.ptx import Instruction
from ptx_emulator.threads import WARP, Threads

WARP_GROUP = 4 * WARP


def _fragments(threads: Threads, names: Any, type_: str) -> list[np.ndarray]:
    """Each register as an 8 x 8 matrix for each warp."""
    return [to_floats(threads.read(name, "b32"), type_).reshape(-1, 8, 8) for name in names]


def _left_operand(threads: Threads, names: Any, type_: str) -> np.ndarray:
    """(warps, 16, K). The registers go down the columns of 8 x 8 blocks."""
    blocks = _fragments(threads, names, type_)
    columns = [np.concatenate(blocks[index : index + 2], 1) for index in range(0, len(blocks), 2)]
    return np.concatenate(columns, 2)


def _as_registers(product: np.ndarray) -> np.ndarray:
    """(warps, 16, N) as (N / 2 registers, lanes).

    For each 8 columns a lane holds two neighbours in row lane / 4, then two in the row 8 below.
    """
    warps, _, columns = product.shape
    axes = product.reshape(warps, 2, 8, columns // 8, 4, 2)
    return axes.transpose(3, 1, 5, 0, 2, 4).reshape(columns // 2, warps * WARP)


@handles(mma=r"sync\.aligned\.m16n8k(8|16)\.row\.col\.f32\.(b?f16)\.\2\.f32")
def mma(threads: Threads, instruction: Instruction) -> None:
    threads.require_whole(WARP)
    results: Any
    addends: Any
    (results, left, right, addends), type_ = instruction.operands, instruction.modifiers[-2]
    b = np.concatenate(_fragments(threads, right, type_), 2).swapaxes(1, 2)
    product = _as_registers(_left_operand(threads, left, type_) @ b)
    totals = [
        value + threads.read(name, "f32") for name, value in zip(addends, product, strict=True)
    ]
    for name, total in zip(results, totals, strict=True):
        threads.write(name, total)


@functools.cache
def _operand_addresses(descriptor: int, rows: int, transposed: bool) -> np.ndarray:
    """The shared-memory address of each element of a (rows, 16) operand, flattened."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    swizzle = (16, 128, 64, 32)[descriptor >> 62]  # the bytes in one row of a swizzled block
    if descriptor >> 49 & 7:
        raise KernelFault("unknown instruction: a wgmma descriptor with a base offset")
    m, k = np.arange(rows)[:, None], np.arange(16)
    if transposed:
        along_m, along_k = (leading, stride) if swizzle > 16 else (stride, leading)
        offset = 2 * m % swizzle + 2 * m // swizzle * along_m + k % 8 * swizzle + k // 8 * along_k
    else:
        within_row = 2 * k if swizzle > 16 else k % 8 * 2 + k // 8 * leading
        offset = m % 8 * swizzle + m // 8 * stride + within_row
    address = (start + offset).ravel()
    return address ^ (address >> 7 & swizzle // 16 - 1) << 4


def _shared_operand(
    threads: Threads, descriptors: Any, rows: int, transposed: bool, type_: str
) -> np.ndarray:
    """(warp groups, rows, 16). Its shared memory stays in use until the wgmma is waited for."""
    leaders, shared = threads.lanes[::WARP_GROUP], threads.shared
    positions = threads.position[::WARP_GROUP]
    cells = []
    for position, descriptor in zip(
        positions, threads.read(descriptors, "u64")[::WARP_GROUP], strict=True
    ):
        addresses = _operand_addresses(int(descriptor), rows, transposed)
        cells.append(shared.cells(position, addresses, 2).T)

    def stamps(group: int) -> np.ndarray:
        return threads.warp_stamps(leaders[group : group + 1]) | races.SEVERAL_OWNERS

    def finish(done: np.ndarray) -> None:
        for group in np.flatnonzero(done):
            shared.finish_wgmma_read(cells[group], stamps(group))

    threads.matmuls.start(leaders, finish)
    data = [shared.start_wgmma_read(own, stamps(group)) for group, own in enumerate(cells)]
    return to_floats(np.concatenate(data), type_).reshape(-1, rows, 16)


def _hold_accumulators(threads: Threads, names: list[str]) -> None:
    """Until the wgmma is waited for, no other instruction may read them."""
    lanes = threads.lanes
    unfinished = threads.accumulating.get(names[0])
    if unfinished is None:
        unfinished = np.zeros(threads.count, np.int32)
        threads.accumulating.update(dict.fromkeys(names, unfinished))
    unfinished[lanes] += 1

    def finish(done: np.ndarray) -> None:
        unfinished[lanes[done]] -= 1

    threads.matmuls.start(lanes, finish)


@handles(
    wgmma=r"(fence|commit_group|wait_group)\.sync\.aligned"
    r"|mma_async\.sync\.aligned\.m64n\d+k16\.f32\.(b?f16)\.\2"
)
def wgmma(threads: Threads, instruction: Instruction) -> None:
    threads.require_whole(WARP_GROUP)
    action, operands = instruction.modifiers[0], instruction.operands
    if action == "commit_group":
        threads.matmuls.commit(threads.lanes)
    elif action == "wait_group":
        threads.matmuls.wait(threads.lanes, operands[0])  # type: ignore[arg-type]
    elif action == "mma_async":
        _multiply_accumulate(threads, operands, instruction.type)


def _multiply_accumulate(threads: Threads, operands: list[Any], type_: str) -> None:
    accumulators, left, right, accumulate, left_sign, right_sign, *transposed = operands
    if isinstance(left, list):
        a = _left_operand(threads, left, type_).reshape(-1, 64, 16)
    else:
        a = _shared_operand(threads, left, 64, bool(transposed[0]), type_)
    b = _shared_operand(threads, right, 2 * len(accumulators), bool(transposed[-1]), type_)
    product = (a @ b.swapaxes(1, 2)) * np.float32(left_sign * right_sign)
    totals = _as_registers(product.reshape(-1, 16, b.shape[1]))
    old = np.stack([threads.read(name, "f32", unfinished_ok=True) for name in accumulators])
    totals = np.where(threads.read(accumulate, "pred"), totals + old, totals)
    for name, total in zip(accumulators, totals, strict=True):
        threads.write(name, total)
    _hold_accumulators(threads, accumulators)
