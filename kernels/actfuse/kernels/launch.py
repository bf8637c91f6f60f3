"""Launches kernels. Every launch goes through here, so that it can be recorded or only compiled."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import triton

from actfuse._private import interpreter_without_overflow_checks

INTERPRETED: bool = triton.knobs.runtime.interpret


def device_function(function: Callable[..., Any]) -> Any:
    """`triton.jit` for a function that only kernels call.

    On each call of a jitted function the interpreter patches `triton.language` again, which costs
    more than the arithmetic. Inside a kernel it is already patched, so the plain function will do.
    """
    return function if INTERPRETED else triton.jit(function)


class Launch(NamedTuple):
    """One launch of a kernel."""

    kernel: Any
    programs: int
    arguments: dict[str, Any]  # with the compile-time ones, and options such as num_warps

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__

    def compile(self) -> Any:
        """The binary for this launch, built for the active GPU and not run."""
        return self.kernel.warmup(grid=(self.programs,), **self.arguments)


class _DryRun(threading.local):
    launches: list[Launch] | None = None


_dry_run = _DryRun()
_recorders: dict[int, list[Launch]] = {}  # shared by threads: autograd runs CUDA work on its own


def launch(kernel: Any, programs: int, constants: dict[str, Any], **arguments: Any) -> None:
    """Runs `kernel` on a one-dimensional grid. `constants` are its compile-time arguments."""
    arguments["enable_fp_fusion"] = True  # Triton has announced that its default will change
    if _dry_run.launches is not None:
        _dry_run.launches.append(Launch(kernel, programs, arguments | constants))
        return
    if INTERPRETED:
        with _interpreter_settings():
            kernel.run(grid=(programs,), warmup=False, **arguments, **constants)
    else:
        kernel.run(grid=(programs,), warmup=False, **arguments, **constants)
    for launches in _recorders.values():
        launches.append(Launch(kernel, programs, arguments | constants))


@contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Collects the kernels that run inside the block."""
    launches: list[Launch] = []
    _recorders[id(launches)] = launches
    try:
        yield launches
    finally:
        del _recorders[id(launches)]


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
def _interpreter_settings() -> Iterator[None]:
    import numpy

    if (
        triton.__version__.startswith("3.6.")
        and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0"
    ):
        raise ValueError(
            f"Triton 3.6's interpreter cannot run loops under NumPy {numpy.__version__}: "
            "install 'numpy<2.4', or a newer torch with its Triton"
        )
    # The kernels rely on IEEE overflow, which NumPy would warn about.
    with interpreter_without_overflow_checks(), numpy.errstate(all="ignore"):
        yield
