"""Which paths apply to a layer, and the tile sizes that are worth timing on each GPU.

tests/emulator/test_sass.py checks that each candidate for the study's shapes uses the tensor
cores, and fits the shared memory and the registers of its GPU.
"""

import functools
from typing import NamedTuple

import torch
import triton

from actfuse.dispatch.plans import PATHS, SIMPLE, Plan, Step
from actfuse.kernels.config import TileConfig, interpreter_block_m, next_power_of_two
from actfuse.spec import Spec

WHOLE_WIDTH = 192  # beyond it, whole rows of y or dx no longer fit in registers beside z
TWO_BLOCKS = 128  # the most registers with which two programs of 8 warps fit on an SM
# Under that limit, the whole-MLP backward with 32 hidden units spills too much from Triton 3.9 on.
_NEEDS_MORE_REGISTERS = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)


class Candidates(NamedTuple):
    """Steps, the most fused first. Any backward step can follow any forward step."""

    forward: list[Step]
    backward: list[Step]

    def first_plan(self, path: str) -> Plan:
        """Each pass's first step on `path`, or else on the next simpler path that has one."""
        allowed = PATHS[PATHS.index(path) :]
        forward, backward = (next(s for s in steps if s.path in allowed) for steps in self)
        return Plan(forward, backward)


def _widest(spec: Spec) -> int:
    return max(spec.width, spec.out_width)


def forward_paths(spec: Spec) -> list[str]:
    if not spec.has_fc1:
        return ["simple"]
    return list(PATHS if spec.has_fc2 and _widest(spec) <= WHOLE_WIDTH else PATHS[1:])


def _backward_paths(spec: Spec) -> list[str]:
    return forward_paths(spec) if spec.has_fc2 else ["simple"]


def _step(path: str, *configs: TileConfig) -> Step:
    return Step(path, configs)


def _fp32_steps() -> Candidates:
    """Small tiles, because fp32 matmuls do without tensor cores."""
    epilogue = _step("epilogue", TileConfig(block_m=32, block_n=32, block_k=16, num_stages=2))
    small = TileConfig(block_m=16, block_n=16, num_stages=1)
    return Candidates(
        [_step("whole", small), epilogue],
        [_step("whole", small, small), epilogue],
    )


def _portable_steps(spec: Spec) -> Candidates:
    """Within the 99 KB of shared memory that every GPU from sm_80 on has."""
    gates = 2 if spec.gated else 1  # a gate doubles the tiles of z
    whole = TileConfig(block_m=64, block_n=32 // gates, num_stages=2)
    epilogue = _step("epilogue", TileConfig(block_m=128, block_n=64 // gates, block_k=32))
    dx = TileConfig(block_m=64, block_n=16, num_stages=2)
    dw = TileConfig(block_m=32, block_n=64)
    return Candidates([_step("whole", whole), epilogue], [_step("whole", dx, dw), epilogue])


def _hopper_whole_steps(spec: Spec) -> Candidates:
    """In each list the large tiles come first, and the last entry suits few rows."""
    gates, narrow = 2 if spec.gated else 1, _widest(spec) <= 96
    large = TileConfig(block_m=128, block_n=64 // gates, num_warps=8)
    small = TileConfig(block_m=64, block_n=64 // gates if narrow else 32)
    # Two programs fit on an SM only with narrow rows and half the tile.
    capped = large._replace(block_n=32 // gates, max_registers=TWO_BLOCKS)
    forward = [capped, large, small] if narrow else [large, small]

    large_dw = TileConfig(block_m=64, block_n=128, num_warps=8, num_stages=4)
    small_dw = TileConfig(block_m=64, block_n=64)
    large_dx = capped._replace(max_registers=None)
    small_dx = TileConfig(
        block_m=64, block_n=32 // gates, num_stages=3 if narrow or spec.gated else 2
    )
    backward = [(large_dx, large_dw), (small_dx, small_dw)]
    if narrow:
        capped_dx = capped._replace(block_n=16) if _NEEDS_MORE_REGISTERS else capped
        backward[:1] = [(capped_dx, large_dw), (large, large_dw)]
    # Rows of an odd width cannot be copied asynchronously. That is slow, and for such a loop the
    # ptxas of Triton 3.6 can build a wgmma descriptor from registers that it never wrote.
    if spec.width % 2 or spec.out_width % 2 or spec.hidden % 2:
        backward = []
    return Candidates(
        [_step("whole", config) for config in forward], [_step("whole", *pair) for pair in backward]
    )


def _hopper_steps(spec: Spec) -> Candidates:
    gates = 2 if spec.gated else 1
    forward = backward = [TileConfig(block_m=64, block_n=64, block_k=64, num_stages=4)]
    if _widest(spec) > WHOLE_WIDTH:
        large = TileConfig(block_m=128, block_n=128 // gates, block_k=64, num_warps=8)
        capped = large._replace(max_registers=TWO_BLOCKS)
        forward = [capped, *forward]
        # A parameter's gradient needs more registers than the cap leaves.
        backward = [large if spec.act.params else capped, *backward]
        if _widest(spec) > 384:
            forward = [large._replace(block_n=256 // gates), *forward]
    whole = _hopper_whole_steps(spec)
    return Candidates(
        whole.forward + [_step("epilogue", config) for config in forward],
        whole.backward + [_step("epilogue", config) for config in backward],
    )


def _that_apply(steps: Candidates, spec: Spec) -> Candidates:
    return Candidates(
        [*(step for step in steps.forward if step.path in forward_paths(spec)), SIMPLE],
        [*(step for step in steps.backward if step.path in _backward_paths(spec)), SIMPLE],
    )


@functools.cache
def candidates(spec: Spec, arch: int) -> Candidates:
    """The steps to time on a GPU. `arch` is its compute capability, such as 90 for sm_90."""
    if spec.dtype == torch.float32:
        return _that_apply(_fp32_steps(), spec)
    return _that_apply(_hopper_steps(spec) if arch == 90 else _portable_steps(spec), spec)


def interpreter_candidates(spec: Spec, rows: int) -> Candidates:
    """One step for each path. The tiles are large, since the interpreter's cost is per program."""
    block_n = min(max(16, next_power_of_two(spec.hidden)), 512)
    width = min(max(16, next_power_of_two(_widest(spec) if spec.has_fc2 else spec.width)), 512)
    config = TileConfig(max(16, interpreter_block_m(rows, max(block_n, width))), block_n)
    config = config._replace(num_stages=1)
    epilogue = _step("epilogue", config._replace(block_k=width))
    steps = Candidates(
        [_step("whole", config), epilogue],
        [_step("whole", config, config), epilogue],
    )
    return _that_apply(steps, spec)
