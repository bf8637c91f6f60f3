"""Arithmetic, logic and comparisons."""

from collections.abc import Callable

import numpy as np

from ptx_emulator.instructions.registry import FLOAT, INTEGER, handles
from ptx_emulator.numbers import DTYPES, FLOATS, approximate, flush_subnormals, from_floats
from ptx_emulator.ptx import Instruction
from ptx_emulator.threads import Threads

# sm_100 and later can mix types: add.f32.f16 takes its first operand as f16.
_ROUNDED = rf"(rn\.)?(ftz\.)?{FLOAT}(\.b?f16)?"
_LOGICAL = f"pred|{INTEGER}"
_EXTREME = rf"{INTEGER}|(ftz\.)?(NaN\.)?{FLOAT}"

_EXACT: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "copysign": lambda sign, value: np.copysign(value, sign),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "ex2": np.exp2,
    "lg2": np.log2,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "rcp": np.reciprocal,
}
# The largest relative error of each approximate form.
_RELATIVE_ERROR = {
    "ex2": 2**-22,
    "lg2": 2**-22,
    "div": 2**-22,
    "rsqrt": 2**-22.9,
    "sqrt": 2**-23,
    "rcp": 2**-23,
}


def _float_operation(threads: Threads, instruction: Instruction) -> None:
    opcode, modifiers, (result, *sources) = (
        instruction.opcode,
        instruction.modifiers,
        instruction.operands,
    )
    type_ = modifiers[-1]
    types = [type_] * len(sources)
    if len(modifiers) > 1 and modifiers[-2] in FLOATS:  # mixed types: the last operand is wide
        type_ = types[-1] = modifiers[-2]
    values = [threads.read_numbers(*pair) for pair in zip(sources, types, strict=True)]
    if "ftz" in modifiers:
        values = [flush_subnormals(value) for value in values]
    if "NaN" in modifiers:
        value = (np.minimum if opcode == "min" else np.maximum)(*values)
    elif "approx" in modifiers or "full" in modifiers:
        exact = _EXACT[opcode](*(value.astype(np.float64) for value in values))
        value = approximate(exact, values[0], _RELATIVE_ERROR[opcode])
        value = np.where(values[0] == 0, exact, value)  # the manual gives these results exactly
    else:
        value = _EXACT[opcode](*values)
    threads.write(
        result, from_floats(flush_subnormals(value) if "ftz" in modifiers else value, type_)
    )


@handles(
    add=f"{INTEGER}|{_ROUNDED}",
    sub=f"{INTEGER}|{_ROUNDED}",
    fma=_ROUNDED,
    neg=rf"{INTEGER}|(ftz\.)?{FLOAT}",
    abs=rf"{INTEGER}|(ftz\.)?{FLOAT}",
    min=_EXTREME,
    max=_EXTREME,
    copysign="f32",
    and_=_LOGICAL,
    or_=_LOGICAL,
    xor=_LOGICAL,
    not_=_LOGICAL,
    ex2=r"approx(\.ftz)?\.f32",
    lg2=r"approx(\.ftz)?\.f32",
    rsqrt=r"approx(\.ftz)?\.f32",
    sqrt=r"(approx|rn)(\.ftz)?\.f32",
    rcp=r"(approx|rn)(\.ftz)?\.f32",
)
def elementwise(threads: Threads, instruction: Instruction) -> None:
    type_ = instruction.type
    if type_ in FLOATS:
        return _float_operation(threads, instruction)
    result, *sources = instruction.operands
    threads.write(result, _EXACT[instruction.opcode](*[threads.read(s, type_) for s in sources]))


@handles(
    mul=rf"(lo|hi|wide)\.{INTEGER}|{_ROUNDED}",
    mad=rf"(lo|hi|wide)\.{INTEGER}|lo\.cc\.u32",
    madc=r"hi\.u32",
)
def multiply(threads: Threads, instruction: Instruction) -> None:
    if instruction.type in FLOATS:
        return _float_operation(threads, instruction)
    result, first, second, *addend = instruction.operands
    part, type_ = instruction.modifiers[0], instruction.type
    a, b = threads.read(first, type_), threads.read(second, type_)
    bits = 8 * a.itemsize
    if part == "lo":
        value = a * b
    elif part == "wide":
        type_ = f"{type_[0]}{2 * bits}"
        value = a.astype(DTYPES[type_]) * b
    else:
        wide = object if bits == 64 else DTYPES[f"{type_[0]}{2 * bits}"]
        value = (a.astype(wide) * b.astype(wide) >> bits).astype(a.dtype)
    if addend:
        product, value = value, value + threads.read(addend[0], type_)
        if "cc" in instruction.modifiers:
            threads.write("carry", value < product)
        if instruction.opcode == "madc":
            value = value + threads.read("carry", "pred")
    threads.write(result, value)


@handles(div=rf"{INTEGER}|(full|rn)(\.ftz)?\.f32", rem=INTEGER)
def divide(threads: Threads, instruction: Instruction) -> None:
    if instruction.type in FLOATS:
        return _float_operation(threads, instruction)
    result, *sources = instruction.operands
    a, b = (threads.read(source, instruction.type) for source in sources)
    remainder = np.fmod(a, b)  # as in C, the quotient is rounded toward zero
    threads.write(result, remainder if instruction.opcode == "rem" else (a - remainder) // b)


@handles(shl=INTEGER, shr=INTEGER)
def shift(threads: Threads, instruction: Instruction) -> None:
    result, source, amount = instruction.operands
    value = threads.read(source, instruction.type)
    # In NumPy as in PTX, a shift by the whole width leaves only the sign.
    distance = np.minimum(threads.read(amount, "u32"), 8 * value.itemsize).astype(value.dtype)
    threads.write(result, value << distance if instruction.opcode == "shl" else value >> distance)


@handles(shf=r"[lr]\.(wrap|clamp)\.b32")
def funnel_shift(threads: Threads, instruction: Instruction) -> None:
    result, *sources = instruction.operands
    low, high, amount = (threads.read(source, "u32").astype(np.uint64) for source in sources)
    amount = amount % 32 if "wrap" in instruction.modifiers else np.minimum(amount, 32)
    both = high << 32 | low
    value = both << amount >> 32 if instruction.modifiers[0] == "l" else both >> amount
    threads.write(result, value.astype(np.uint32))


@handles(bfe="[su](32|64)")
def extract_bits(threads: Threads, instruction: Instruction) -> None:
    result, source, *field = instruction.operands
    value = threads.read(source, instruction.type)
    start, length = (threads.read(number, "u32").astype(value.dtype) for number in field)
    bits = 8 * value.itemsize
    threads.write(result, value << (bits - start - length) >> (bits - length))


@handles(bfi="b(32|64)")
def insert_bits(threads: Threads, instruction: Instruction) -> None:
    result, *sources = instruction.operands
    inserted, base = (threads.read(source, instruction.type) for source in sources[:2])
    start, length = (threads.read(number, "u32").astype(base.dtype) for number in sources[2:])
    field = ((np.ones_like(base) << length) - 1) << start
    threads.write(result, base & ~field | inserted << start & field)


_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
}


@handles(setp=rf"(({'|'.join(_COMPARISONS)})u?|nan|num)(\.ftz)?\.({INTEGER}|{FLOAT})")
def compare(threads: Threads, instruction: Instruction) -> None:
    """A trailing `u`, for unordered, makes a comparison with NaN true."""
    results, *sources = instruction.operands
    test, type_ = instruction.modifiers[0], instruction.type
    a, b = (threads.read_numbers(source, type_) for source in sources)
    if type_ not in FLOATS:
        return threads.write(results, _COMPARISONS[test](a, b))
    if "ftz" in instruction.modifiers:
        a, b = flush_subnormals(a), flush_subnormals(b)
    unordered = np.isnan(a) | np.isnan(b)
    if test in ("nan", "num"):
        value = unordered == (test == "nan")
    else:
        value = np.where(unordered, test.endswith("u"), _COMPARISONS[test[:2]](a, b))
    if isinstance(results, list):  # one for each half of a pair
        for half, name in enumerate(results):
            threads.write(name, value[half::2])
    else:
        threads.write(results, value)


@handles(selp=f"{INTEGER}|f32|f64")
def select(threads: Threads, instruction: Instruction) -> None:
    result, first, second, condition = instruction.operands
    a, b = threads.read(first, instruction.type), threads.read(second, instruction.type)
    threads.write(result, np.where(threads.read(condition, "pred"), a, b))
