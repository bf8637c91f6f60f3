"""Stands in for a GPU. Triton's real JIT and compiler run, and their PTX goes to the emulator."""

import ctypes
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from actfuse.dispatch import devices, search
from actfuse.dispatch.candidates import Candidates
from actfuse.dispatch.plans import Plan
from actfuse.offline import SHARED_MEMORY
from actfuse.spec import AnySpec
from ptx_emulator import ptx, scheduler
from ptx_emulator.memory import GlobalMemory
from ptx_emulator.threads import WARP, Launch

ARCH_VARIABLE = "ACTFUSE_EMULATED_ARCH"  # tells pytest's worker processes to install it too
ARCHITECTURES = (70, 75, 80, 86, 89, 90, 120)  # on the first two, actfuse runs eager PyTorch

real_search = search.fastest_plans


class Gpu:
    """As much of a Triton driver as compiling and launching need."""

    def __init__(self, arch: int) -> None:
        self.launches: list[scheduler.Counts] = []
        self.edit_ptx: Callable[[str], str] = str  # how tests plant a fault in a kernel
        self.is_capturing = False  # then launches are counted and not run, as in a CUDA graph
        self.captured_launches = 0
        self.utils = self
        self.arch = arch

    def get_current_device(self) -> int:
        return self.arch  # Triton keeps its binaries by device, so each architecture is one

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, WARP)

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": SHARED_MEMORY[device]}

    def load_binary(self, name: str, *_: Any) -> tuple[str, str, int, int, int]:
        """Two handles, no count of registers or spills, and the usual limit on threads."""
        assert not self.is_capturing, f"{name} was loaded during a graph capture"
        return name, name, 0, 0, 1024

    def unload_module(self, handle: str) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        path = get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ptx")
        text, types = Path(path).read_text(), tuple(source.signature.values())
        parsed: dict[Callable[[str], str], ptx.Kernel] = {}

        def launch(*everything: Any) -> None:
            grid, arguments = everything[:3], everything[9:]
            assert grid[1:] == (1, 1), "the emulator runs one-dimensional grids only"
            if self.is_capturing:
                self.captured_launches += 1
                return
            if self.edit_ptx not in parsed:
                kernel = ptx.parse(self.edit_ptx(text))
                scheduler.check_instructions(kernel)
                parsed[self.edit_ptx] = kernel
            values = list(_runtime_arguments(arguments, types))
            self.launches.append(_run(parsed[self.edit_ptx], grid[0], metadata, values))

        return launch


def _runtime_arguments(arguments: Any, types: Any) -> Iterator[Any]:
    """Flattens tuples, and leaves out what was compiled in."""
    for argument, type_ in zip(arguments, types, strict=True):
        if isinstance(type_, tuple):
            yield from _runtime_arguments(argument, type_)
        elif type_ != "constexpr":
            yield argument


def _bits(argument: Any) -> int:
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return struct.unpack("I", struct.pack("f", argument))[0]
    return int(argument)


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _run(kernel: ptx.Kernel, programs: int, metadata: Any, values: list[Any]) -> scheduler.Counts:
    # Triton appends pointers to scratch memory, which these kernels do not use.
    symbols = dict.fromkeys(kernel.parameters, 0)
    symbols.update(zip(kernel.parameters, map(_bits, values), strict=False))
    spans = [_span(value) for value in values if isinstance(value, torch.Tensor) and value.numel()]
    tables = {name: ctypes.create_string_buffer(data) for name, data in kernel.tables.items()}
    for name, table in tables.items():
        symbols[name] = ctypes.addressof(table)
        spans.append((symbols[name], symbols[name] + len(kernel.tables[name])))
    threads_each, memory = WARP * metadata.num_warps, GlobalMemory(spans)
    return scheduler.run(Launch(kernel, programs, threads_each, metadata.shared, symbols, memory))


def _first_candidates(
    spec: AnySpec, device: torch.device, rows: int, steps: Candidates
) -> tuple[Plan, Plan]:
    """In the place of the search, since nothing here can be timed."""
    return (steps.first_plan("whole"),) * 2


_installed: Gpu | None = None


def install(arch: int) -> Gpu:
    """From now on, actfuse sends CPU tensors through kernels compiled for `arch`."""
    global _installed
    if arch not in ARCHITECTURES:
        raise ValueError(f"the emulator runs {', '.join(map(str, ARCHITECTURES))}, not {arch}")
    if _installed is None:
        _installed = gpu = Gpu(arch)
        triton.runtime.driver.set_active(gpu)
        devices.architecture = lambda device: gpu.arch if device.type == "cpu" else None
        devices.device_name = lambda device: f"emulated-sm{gpu.arch}"
        search.fastest_plans = _first_candidates
        search.is_capturing = lambda device: gpu.is_capturing
    _installed.arch, os.environ[ARCH_VARIABLE] = arch, str(arch)
    return _installed
