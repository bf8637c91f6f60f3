"""A plan says how a layer runs: a path and tile sizes for forward, and the same for backward.

The paths, from the most fused to the least:

- `whole`: the whole MLP in one kernel. In backward, a second kernel makes the weights' gradients.
- `epilogue`: the activation inside the kernel of one matmul, and cuBLAS for the other matmuls.
- `simple`: cuBLAS for every matmul, and the `bias_act` kernel between them.

`attention` has only `whole`, its own kernels, and `simple`, which is PyTorch's SDPA.

Plan tables and exported graphs store plans as text, such as `whole:128x64w8s3 simple`.
"""

import functools
import re
from typing import NamedTuple

from actfuse.kernels.config import TileConfig, next_power_of_two

PATHS = ("whole", "epilogue", "simple")

# block_m x block_n, then x block_k if it has one, warps, stages, and any limit on registers.
_CONFIG = r":(\d+)x(\d+)(?:x(\d+))?w(\d+)s(\d+)(?:r(\d+))?"
_FORWARD = rf"simple|(?:whole|epilogue){_CONFIG}"
_BACKWARD = rf"simple|epilogue{_CONFIG}|(?:whole|recompute)(?:{_CONFIG}){{1,2}}"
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
        return ":".join([self.path, *map(_config_text, self.configs)])


def _config_text(config: TileConfig) -> str:
    sides = [config.block_m, config.block_n, *([config.block_k] if config.block_k else [])]
    limit = "" if config.max_registers is None else f"r{config.max_registers}"
    return f"{'x'.join(map(str, sides))}w{config.num_warps}s{config.num_stages}{limit}"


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
                f"'whole:128x64w8s3 simple', found {text!r}"
            )
        forward, backward, *forced = text.split()
        return Plan(_parse_step(forward), _parse_step(backward), bool(forced))


SIMPLE_PLAN = Plan(SIMPLE, SIMPLE)


def _parse_step(text: str) -> Step:
    """Version 0.1.0 also stored `recompute`, a variant of `whole`, and a third side for `whole`."""
    path, configs = text.partition(":")[0].replace("recompute", "whole"), []
    for numbers in re.findall(_CONFIG, text):
        block_m, block_n, block_k, num_warps, num_stages, limit = (int(n or 0) for n in numbers)
        sides = (block_m, block_n, block_k) if path == "epilogue" else (block_m, block_n)
        if not (
            all(side >= 16 and side == next_power_of_two(side) for side in sides)
            and num_warps in (1, 2, 4, 8, 16)
            and num_stages
            and (limit == 0 or 24 <= limit <= 255)
        ):
            raise ValueError(
                "a plan's tiles must be powers of two from 16 on, with 1, 2, 4, 8 or 16 warps, at "
                f"least one stage, and 24 to 255 registers; found {text!r}"
            )
        block_k = block_k if path == "epilogue" else 0
        configs.append(TileConfig(block_m, block_n, block_k, num_warps, num_stages, limit or None))
    return Step(path, tuple(configs))
