"""A plan says how a layer runs: a path and tile sizes for forward, and the same for backward.

The paths, from the most fused to the least:

- `whole`: the whole MLP in one kernel. In backward a second kernel makes the weights' gradients,
  from h and dz in temporary buffers. Its variant `recompute` computes those two again instead.
- `epilogue`: the activation inside the kernel of one matmul, and cuBLAS for the other matmuls.
- `simple`: cuBLAS for every matmul, and the `bias_act` kernel between them.

Plan tables and exported graphs store plans as text, such as `whole:128x64x192w8s3 simple`.
"""

import functools
import re
from typing import NamedTuple

from actfuse.kernels.config import TileConfig, next_power_of_two

PATHS = ("whole", "epilogue", "simple")

# block_m x block_n x (block_k or block_out), warps, stages
_CONFIG = r":(\d+)x(\d+)x(\d+)w(\d+)s(\d+)"
_FORWARD = rf"simple|(?:whole|epilogue){_CONFIG}"
_BACKWARD = rf"simple|epilogue{_CONFIG}|(?:whole|recompute)(?:{_CONFIG}){{2}}"
_FORCED = " forced"


class Step(NamedTuple):
    """How one pass runs: its path, and a config for each of its matmul kernels."""

    path: str
    configs: tuple[TileConfig, ...] = ()

    @property
    def makes_z(self) -> bool:
        """For a forward step: True if it can write the pre-activation for backward to read."""
        return self.path != "whole"

    def __str__(self) -> str:
        return self.path + "".join(
            f":{c.block_m}x{c.block_n}x{c.block_k or c.block_out}w{c.num_warps}s{c.num_stages}"
            for c in self.configs
        )


SIMPLE = Step("simple")


class Plan(NamedTuple):
    forward: Step
    backward: Step
    forced: bool = False  # by `force_path`: if it does not fit the GPU, that is an error

    def __str__(self) -> str:
        return f"{self.forward} {self.backward}" + _FORCED * self.forced

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Plan":
        """The inverse of `str`."""
        if not re.fullmatch(f"(?:{_FORWARD}) (?:{_BACKWARD})(?:{_FORCED})?", text):
            raise ValueError(
                f"path must be one of {', '.join(PATHS)} or a plan such as "
                f"'whole:128x64x192w8s3 simple', found {text!r}"
            )
        forward, backward, *forced = text.split()
        return Plan(_parse_step(forward, True), _parse_step(backward, False), bool(forced))


SIMPLE_PLAN = Plan(SIMPLE, SIMPLE)


def _parse_step(text: str, is_forward: bool) -> Step:
    path, configs = text.partition(":")[0], []
    for numbers in re.findall(_CONFIG, text):
        block_m, block_n, third, num_warps, num_stages = map(int, numbers)
        config = TileConfig(block_m, block_n, num_warps=num_warps, num_stages=num_stages)
        sides = [block_m, block_n]
        if path == "epilogue":
            config = config._replace(block_k=third)
            sides.append(third)
        elif is_forward:
            config = config._replace(block_out=third)
        if not (
            all(side >= 16 and side == next_power_of_two(side) for side in sides)
            and (third or not is_forward)
            and num_warps in (1, 2, 4, 8, 16)
            and num_stages
        ):
            raise ValueError(
                "a plan's tiles must be powers of two from 16 on, with a width in forward, "
                f"1, 2, 4, 8 or 16 warps and at least one stage; found {text!r}"
            )
        configs.append(config)
    return Step(path, tuple(configs))
