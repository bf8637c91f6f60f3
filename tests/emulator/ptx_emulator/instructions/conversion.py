"""Moves between registers, and conversions between types."""

import numpy as np

from ptx_emulator.instructions.registry import FLOAT, INTEGER, handles
from ptx_emulator.numbers import DTYPES, FLOATS, flush_subnormals, from_floats
from ptx_emulator.ptx import Instruction
from ptx_emulator.threads import WARP, Threads

_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@handles(mov=f"pred|{INTEGER}|f32|f64")
def move(threads: Threads, instruction: Instruction) -> None:
    """With a {vector} on either side, it packs or unpacks, the lowest bits first."""
    (result, source), type_ = instruction.operands, instruction.type
    if isinstance(source, list):
        part = f"b{int(type_[1:]) // len(source)}"
        parts = [threads.read(name, part, unfinished_ok=True) for name in source]
        threads.write(result, np.stack(parts, 1).view(DTYPES[type_])[:, 0])
        return
    # LLVM copies accumulators between two wgmmas. ptxas removes those copies.
    value = threads.read(source, type_, unfinished_ok=True)
    if isinstance(result, list):
        halves = value.view(DTYPES[f"b{int(type_[1:]) // len(result)}"])
        for index, name in enumerate(result):
            threads.write(name, halves[index :: len(result)])
    else:
        threads.write(result, value)


@handles(
    cvt=rf"((rn|{'|'.join(_TO_INTEGER)})\.)?(ftz\.)?({INTEGER}|{FLOAT})\.({INTEGER}|{FLOAT}|[su]8)"
)
def convert(threads: Threads, instruction: Instruction) -> None:
    (result, *sources), (*modes, to_type, from_type) = instruction.operands, instruction.modifiers
    if from_type in ("s8", "u8"):
        value = threads.read(sources[0], "u16").astype(np.int8 if from_type == "s8" else np.uint8)
    elif len(sources) == 2:  # the first goes to the upper half
        value = np.stack([threads.read(source, from_type) for source in sources[::-1]], 1).ravel()
    else:
        value = threads.read_numbers(sources[0], from_type)
    if "ftz" in modes:
        value = flush_subnormals(value)
    if modes and modes[0] in _TO_INTEGER:
        value = _TO_INTEGER[modes[0]](value)
    if to_type in FLOATS:
        threads.write(result, from_floats(value, to_type))
        return
    if from_type in FLOATS:  # it saturates, and NaN becomes 0
        limits = np.iinfo(DTYPES[to_type])
        value = np.nan_to_num(value.astype(np.float64)).clip(limits.min, limits.max)
    threads.write(result, value.astype(DTYPES[to_type]))


@handles(prmt="b32")
def permute_bytes(threads: Threads, instruction: Instruction) -> None:
    """Each of four nibbles picks one of eight bytes. Its top bit asks for that byte's sign."""
    result, *sources = instruction.operands
    low, high, selector = (threads.read(source, "u32") for source in sources)
    both, value = high.astype(np.uint64) << 32 | low, np.zeros_like(low)
    for index in range(4):
        nibble = selector >> 4 * index & 15
        byte = (both >> 8 * (nibble & 7)).astype(np.uint32) & 255
        value |= np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * index
    threads.write(result, value)


@handles(shfl=r"sync\.(bfly|idx)\.b32")
def shuffle(threads: Threads, instruction: Instruction) -> None:
    threads.require_whole(WARP)
    result, source, other, _, _ = instruction.operands  # Triton shuffles only whole warps
    value, lane = threads.read(source, "b32"), threads.read(other, "s32") % WARP
    own = np.arange(len(value))
    threads.write(
        result, value[own ^ lane if "bfly" in instruction.modifiers else own & -WARP | lane]
    )
