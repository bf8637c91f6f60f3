"""Compiles the kernels for a GPU that is not there, and reads what the compiler made.

None of this is a timing. It needs a process without `TRITON_INTERPRET`.
"""

import functools
import re
import subprocess
import tempfile
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from actfuse._private import triton_driver
from actfuse.dispatch.attention import example_inputs
from actfuse.dispatch.examples import example_spec, example_tensors
from actfuse.dispatch.plans import SIMPLE, Step
from actfuse.dispatch.saved import Saved
from actfuse.dispatch.search import attention_work, backward_work, forward_work
from actfuse.dispatch.weights import cast_weights
from actfuse.kernels.config import cdiv
from actfuse.kernels.launch import INTERPRETED, Launch, dry_run
from actfuse.kernels.normalised import allocate_normalised
from actfuse.spec import AttentionSpec, Spec

# Bytes that one program may use, by compute capability.
SHARED_MEMORY = {
    arch: 1024 * kib for arch, kib in {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}.items()
}


# The limits of one SM on sm_90, for `Resources.blocks_per_sm`.
_SM_REGISTERS, _SM_SHARED_BYTES, _SM_WARPS = 65536, 228 * 1024, 64
_SASS_LINE = re.compile(r"^\s+/\*(\w{4,})\*/\s+(?:@(\S+)\s+)?([A-Z][\w.]*)\s*([^;]*);", re.M)


class Instruction(NamedTuple):
    """One line of SASS, the GPU's machine code."""

    address: int
    guard: str  # its predicate, or ""
    opcode: str  # with its modifiers, such as LDG.E.128
    operands: tuple[str, ...]


class Resources(NamedTuple):
    name: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    warps: int
    instructions: tuple[Instruction, ...]  # without NOPs
    elements: float  # of the kernel's BLOCK_M x BLOCK_N tile, for each thread

    def count_of(self, prefix: str) -> int:
        return sum(instruction.opcode.startswith(prefix) for instruction in self.instructions)

    @property
    def instructions_per_element(self) -> float:
        """For a `bias_act` kernel: all its instructions, divided by a thread's elements."""
        return len(self.instructions) / self.elements

    @property
    def blocks_per_sm(self) -> int:
        """How many programs fit on one SM of an H100 at a time."""
        registers = cdiv(self.registers, 8) * 8 * 32 * self.warps
        by_shared = _SM_SHARED_BYTES // (self.shared_bytes + 1024)  # CUDA reserves 1 KB for each
        return min(_SM_REGISTERS // registers, by_shared, _SM_WARPS // self.warps, 32)

    def outside_main_loop(self) -> "Resources":
        """The same without the loops that hold matmuls: what a program runs only once."""
        rest = self.instructions
        for branch in self.instructions:
            if branch.opcode.startswith("BRA"):
                body = range(int(branch.operands[-1], 16), branch.address + 1)
                if any(i.opcode.startswith(("HGMMA", "HMMA")) for i in rest if i.address in body):
                    rest = tuple(i for i in rest if i.address not in body)
        return self._replace(instructions=rest)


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
    registers, stack, instructions = _disassemble(binary.asm["cubin"])
    area = launch.arguments.get("BLOCK_M", 0) * launch.arguments.get("BLOCK_N", 0)
    elements = area / (32 * binary.metadata.num_warps)
    shared, warps = binary.metadata.shared, binary.metadata.num_warps
    return Resources(launch.name, registers, stack, shared, warps, instructions, elements)


@functools.cache
def _disassemble(binary: bytes) -> tuple[int, int, tuple[Instruction, ...]]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary)
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", listing)[0]
    instructions = tuple(
        Instruction(int(address, 16), guard, opcode, tuple(map(str.strip, operands.split(","))))
        for address, guard, opcode, operands in _SASS_LINE.findall(listing)
        if opcode != "NOP"
    )
    return int(registers), int(stack), instructions


def bias_act_launches(
    act: str, dtype: torch.dtype = torch.bfloat16, rows: int = 16640, hidden: int = 384
) -> list[Launch]:
    """Forward, backward with every gradient, and the sum that finishes it."""
    spec = example_spec("bias_act", act, hidden, hidden, dtype)
    return layer_launches(spec, rows, SIMPLE) + layer_launches(spec, rows, SIMPLE, backward=True)


def layer_launches(
    spec: Spec, rows: int, step: Step, *, backward: bool = False, keeps_z: bool = False
) -> list[Launch]:
    """The launches of one pass in training, once the weights have been cast.

    `keeps_z` says whether forward saved z for backward, as the layered paths do.
    """
    tensors = example_tensors(spec, (rows,), "meta")
    tensors = tensors._replace(**cast_weights(tensors, spec, traced=True))
    if not backward:
        return dry_run(lambda: forward_work(tensors, spec, step))
    dy = tensors.x.new_empty((rows, spec.out_width), dtype=spec.output_dtype)
    saved = Saved(z=dy.new_empty((rows, spec.z_width), dtype=spec.dtype) if keeps_z else None)
    if spec.norm_shrinks_x and not keeps_z:
        saved = Saved(normalised=allocate_normalised(dy, rows, spec))
    return dry_run(lambda: backward_work(dy, saved, tensors, spec, step))


def attention_launches(spec: AttentionSpec, batch: int, step: Step) -> list[Launch]:
    """Forward, backward, and with a trained bias the sum that finishes its gradient."""
    qkv, bias = example_inputs(spec, batch, "meta")
    dout = qkv.new_empty((batch, spec.tokens, spec.width))
    return dry_run(lambda: attention_work(dout, qkv, bias, spec, step))
