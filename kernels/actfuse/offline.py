"""Compiles the kernels for a GPU that is not there, and reads what the compiler made.

None of this is a timing. It needs a process without `TRITON_INTERPRET`.
"""

import functools
import re
import subprocess
import tempfile
from collections import Counter
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from actfuse._private import triton_driver
from actfuse.dispatch.examples import example_spec, example_tensors
from actfuse.dispatch.plans import SIMPLE, Step
from actfuse.dispatch.search import backward_work, forward_work
from actfuse.kernels.launch import INTERPRETED, Launch, dry_run
from actfuse.spec import Spec

# Bytes that one program may use, by compute capability.
SHARED_MEMORY = {
    arch: 1024 * kib for arch, kib in {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}.items()
}


class Resources(NamedTuple):
    name: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    opcodes: Counter[str]  # with their modifiers, such as LDG.E.128
    elements: float  # of the kernel's BLOCK_M x BLOCK_N tile, for each thread

    def count_of(self, prefix: str) -> int:
        return sum(count for opcode, count in self.opcodes.items() if opcode.startswith(prefix))

    @property
    def instructions_per_element(self) -> float:
        """Of a `bias_act` kernel: the whole binary, set-up included, over one tile's elements."""
        return (self.opcodes.total() - self.opcodes["NOP"]) / self.elements


class _Driver(NamedTuple):
    """Enough of a Triton driver to compile. Binaries are cached by device, so each has its own."""

    arch: int

    def get_current_device(self) -> int:
        return 1000 + self.arch

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)


def resources(launch: Launch, arch: int = 90) -> Resources:
    """Compile a launch, specialised on its real arguments, and disassemble it."""
    if INTERPRETED:
        raise RuntimeError("kernels cannot be compiled in a process with TRITON_INTERPRET=1")
    with triton_driver(_Driver(arch)):
        binary = launch.compile()
    assert binary.metadata.target.arch == arch
    registers, stack, opcodes = _disassemble(binary.asm["cubin"])
    area = launch.arguments.get("BLOCK_M", 0) * launch.arguments.get("BLOCK_N", 0)
    elements = area / (32 * binary.metadata.num_warps)
    return Resources(launch.name, registers, stack, binary.metadata.shared, opcodes, elements)


@functools.cache
def _disassemble(binary: bytes) -> tuple[int, int, Counter[str]]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary)
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", listing)[0]
    opcodes = Counter(re.findall(r"^\s+/\*\w{4,}\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", listing, re.M))
    return int(registers), int(stack), opcodes


def bias_act_launches(
    act: str, dtype: torch.dtype = torch.bfloat16, rows: int = 16640, hidden: int = 384
) -> list[Launch]:
    """Forward, backward with every gradient, and the sum that finishes it."""
    spec = example_spec("bias_act", act, hidden, hidden, dtype)
    return layer_launches(spec, rows, SIMPLE) + layer_launches(spec, rows, SIMPLE, backward=True)


def layer_launches(
    spec: Spec, rows: int, step: Step, *, backward: bool = False, keeps_z: bool = False
) -> list[Launch]:
    """The launches of one pass in training. `keeps_z` says whether forward kept z for backward."""
    tensors = example_tensors(spec, (rows,), "meta")
    if not backward:
        return dry_run(lambda: forward_work(tensors, spec, step))
    dy = tensors.x.new_empty((rows, spec.out_width), dtype=spec.output_dtype)
    z = tensors.x.new_empty((rows, spec.z_width), dtype=spec.dtype) if keeps_z else None
    return dry_run(lambda: backward_work(dy, z, tensors, spec, step))
