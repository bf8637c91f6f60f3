"""The one door through which every kernel is launched, and what runs behind it."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret


def backend(device: torch.device | str) -> str:
    """What the ops run on `device`: `triton`, `triton-interpreter` or `eager`."""
    kind = device.type if isinstance(device, torch.device) else torch.device(device).type
    if INTERPRETED and kind in ("cpu", "cuda"):
        return "triton-interpreter"
    return "triton" if kind == "cuda" else "eager"


def inline(function: Callable[..., Any]) -> Any:
    """`triton.jit` for a function that only kernels call.

    The interpreter patches the whole language again on each call of a jitted function, which costs
    more than the arithmetic. Inside a kernel it is already patched, so the plain function serves.
    """
    return function if INTERPRETED else triton.jit(function)


def cdiv(count: int, size: int) -> int:
    """As `triton.cdiv`, without the microsecond that its wrapper adds to every call."""
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """How many programs run side by side; the interpreter gains nothing from more than a few."""
    if INTERPRETED or device.type != "cuda":
        return 4
    return torch.cuda.get_device_properties(device).multi_processor_count


class Tiles(NamedTuple):
    """The shape of one program's work in a kernel that multiplies."""

    rows: int
    hidden: int
    width: int  # epilogue: depth of a product's step. Whole forward: outputs. Otherwise unused
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {
            "R": self.rows,
            "C": self.hidden,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


def split_width(width: int) -> tuple[int, int]:
    """Two tile widths that cover `width`: 192 is 128 + 64, where one tile would pad it to 256."""
    first = max(16, power_of_two(width) // 2)
    return first, max(16, power_of_two(width - first))


def interpreter_rows(rows: int, cols: int) -> int:
    """The cheapest tile height for the interpreter, where a program costs about 2^18 elements."""
    heights = [1 << n for n in range(14) if cols << n <= 2**20 or n == 0]
    return min(heights, key=lambda height: cdiv(rows, height) * (2**18 + height * cols))


class Launch(NamedTuple):
    """One launch of a kernel, with the arguments it was given."""

    kernel: Any
    programs: int
    args: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__

    def compile(self) -> Any:
        """The binary that this launch runs, built for the active target and not run."""
        return self.kernel.warmup(*self.args, grid=(self.programs,), **self.options)


class _DryRun(threading.local):
    launches: list[Launch] | None = None


_dry_run = _DryRun()
_records: dict[int, list[Launch]] = {}  # for all threads: autograd runs CUDA work on its own


@contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Collect the kernels that run inside the block."""
    launches: list[Launch] = []
    _records[id(launches)] = launches
    try:
        yield launches
    finally:
        del _records[id(launches)]


def dry_run(work: Callable[[], object]) -> list[Launch]:
    """The launches that `work` makes, none of which is run."""
    launches: list[Launch] = []
    _dry_run.launches = launches
    try:
        work()
    finally:
        _dry_run.launches = None
    return launches


@contextmanager
def _lean_interpreter() -> Iterator[None]:
    """Without NumPy's warnings, since the kernels rely on IEEE overflow, and without the integer
    overflow checks that the interpreter computes and then ignores: they are half of its time."""
    import numpy
    from triton.runtime.interpreter import interpreter_builder as builder

    if (
        triton.__version__.startswith("3.6.")
        and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0"
    ):
        raise ValueError(
            f"Triton 3.6's interpreter cannot run loops under NumPy {numpy.__version__}: "
            "install 'numpy<2.4', or torch 2.14 with its Triton"
        )
    options = builder.options
    builder.options = dataclasses.replace(options, sanitize_overflow=options.debug)
    try:
        with numpy.errstate(all="ignore"):
            yield
    finally:
        builder.options = options


def launch(kernel: Any, programs: int, *args: Any, **options: Any) -> None:
    if _dry_run.launches is not None:
        _dry_run.launches.append(Launch(kernel, programs, args, options))
        return
    if INTERPRETED:
        with _lean_interpreter():
            kernel.run(*args, grid=(programs,), warmup=False, **options)
    else:
        kernel.run(*args, grid=(programs,), warmup=False, **options)
    for launches in _records.values():
        launches.append(Launch(kernel, programs, args, options))
