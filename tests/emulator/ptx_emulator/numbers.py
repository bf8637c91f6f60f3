"""PTX's types in NumPy, and the error of the GPU's approximate instructions."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

UNSIGNED = {1: np.bool_, 2: np.uint16, 4: np.uint32, 8: np.uint64}  # a register, by its bytes

# 16-bit floats are held as their bits, since NumPy has no bf16.
DTYPES: dict[str, np.dtype] = {
    name: np.dtype(code)
    for code, names in {
        "?": "pred",
        "u2": "b16 u16 f16 bf16",
        "u4": "b32 u32 f16x2 bf16x2",
        "u8": "b64 u64 f32x2",
        "i2": "s16",
        "i4": "s32",
        "i8": "s64",
        "f4": "f32",
        "f8": "f64",
    }.items()
    for name in names.split()
}
FLOATS = frozenset(name for name in DTYPES if name.startswith(("f", "bf")))


def to_floats(bits: np.ndarray, type_: str) -> np.ndarray:
    """The numbers in registers of a float type. A pair type, such as f16x2, gives two a lane."""
    if type_.startswith("bf16"):
        return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if type_.startswith("f16"):
        return bits.view(np.float16).astype(np.float32)
    return bits.view(np.float32) if type_ == "f32x2" else bits


def from_floats(values: np.ndarray, type_: str) -> np.ndarray:
    """The inverse of `to_floats`. It rounds to nearest, ties to even."""
    if type_ == "f64":
        return values.astype(np.float64)
    values = values.astype(np.float32, copy=False)
    if type_.startswith("bf16"):
        bits = values.view(np.uint32)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        values = np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16)
    elif type_.startswith("f16"):
        values = values.astype(np.float16)
    return values.view(DTYPES[type_])


def flush_subnormals(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < 2.0**-126, values * 0, values)


class ApproximationError(enum.Enum):
    """Where the result of an approximate instruction, such as `ex2.approx`, lies in its range."""

    NONE = "correctly rounded"
    HIGH = "as far from zero as allowed"
    LOW = "as near to zero as allowed"
    MIXED = "one or the other, by a hash of the input"


_error = ApproximationError.NONE


@contextmanager
def approximation_error(error: ApproximationError) -> Iterator[None]:
    global _error
    previous, _error = _error, error
    try:
        yield
    finally:
        _error = previous


def approximate(exact: np.ndarray, argument: np.ndarray, relative_error: float) -> np.ndarray:
    if _error is ApproximationError.NONE:
        return exact
    if _error is ApproximationError.MIXED:
        hashed = argument.astype(np.float32).view(np.uint32) * np.uint32(2654435761)
        return exact * (1 + np.where(hashed >> 31, relative_error, -relative_error))
    return exact * (1 + (relative_error if _error is ApproximationError.HIGH else -relative_error))
