"""The ways to run a layer: which paths apply to it, and with which tiles.

`choice` picks among them. tests/kernels/test_compiled.py holds each candidate for the study's
shapes to the tensor cores, the shared memory and the registers of its GPU.
"""

import functools
import re
from typing import NamedTuple

import torch

from actfuse.activations import get_activation
from actfuse.kernels.launch import Tiles, interpreter_rows, power_of_two

PATHS = ("whole", "epilogue", "simple")
WHOLE_FORWARD_WIDTH = 384
WHOLE_BACKWARD_WIDTH = 192  # beyond it, dx no longer fits in registers beside z and its gradient


class Layer(NamedTuple):
    """All that the choice of a plan depends on, apart from the device."""

    act: str
    dtype: torch.dtype
    x_dtype: torch.dtype
    width: int
    hidden: int
    out_width: int  # 0 for linear_act
    gated: bool = False
    normed: bool = False
    scaled: bool = False
    transposed: bool = False

    def __str__(self) -> str:
        flags = [name for name in self._fields[6:] if getattr(self, name)]
        types = f"{self.x_dtype}>{self.dtype}".replace("torch.", "")
        return " ".join([f"{self.width}x{self.hidden}x{self.out_width}", types, *flags, self.act])


_TILES = r":(\d+)x(\d+)x(\d+)w(\d+)s(\d+)"


class Step(NamedTuple):
    """How one pass runs. Backward on the whole-MLP path has two kernels, and so two tiles.

    It is `whole` when h and dz go from the first to the second through transient buffers, and
    `recompute` when the second makes them again.
    """

    path: str
    tiles: tuple[Tiles, ...] = ()

    @property
    def keeps_z(self) -> bool:
        """Of a forward step: whether it has a pre-activation to keep for backward."""
        return self.path != "whole"

    def __str__(self) -> str:
        return self.path + "".join(":{}x{}x{}w{}s{}".format(*tiles) for tiles in self.tiles)


SIMPLE = Step("simple")


class Plan(NamedTuple):
    forward: Step
    backward: Step

    def __str__(self) -> str:
        return f"{self.forward} {self.backward}"

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Plan":
        """The inverse of `str`."""
        forward = rf"simple|(whole|epilogue){_TILES}"
        backward = rf"simple|epilogue{_TILES}|(whole|recompute)({_TILES}){{2}}"
        if not re.fullmatch(f"({forward}) ({backward})", text):
            raise ValueError(
                f"path must be one of {', '.join(PATHS)} or a plan such as "
                f"'whole:128x64x192w8s3 simple', found {text!r}"
            )
        steps = []
        for word in text.split():
            tiles = tuple(Tiles(*map(int, sizes)) for sizes in re.findall(_TILES, word))
            steps.append(Step(word.partition(":")[0], tiles))
        plan = Plan(*steps)
        for step in plan:
            for t in step.tiles:
                sides = (t.rows, t.hidden, t.width) if step.path == "epilogue" else t[:2]
                if not (
                    all(side >= 16 and side == power_of_two(side) for side in sides)
                    and (t.width or step is not plan.forward)
                    and t.warps in (1, 2, 4, 8, 16)
                    and t.stages
                ):
                    raise ValueError(
                        "a plan's tiles must be powers of two from 16 on, with a width in forward, "
                        f"1, 2, 4, 8 or 16 warps and at least one stage; found {text!r}"
                    )
        return plan


SIMPLE_PLAN = str(Plan(SIMPLE, SIMPLE))


def forward_paths(layer: Layer) -> list[str]:
    """Those that apply, the most fused first."""
    whole = layer.out_width > 0 and max(layer.width, layer.out_width) <= WHOLE_FORWARD_WIDTH
    return list(PATHS if whole else PATHS[1:])


def backward_paths(layer: Layer) -> list[str]:
    """Those that apply. Any of them can follow any forward path."""
    if layer.out_width == 0:
        return ["simple"]
    if max(layer.width, layer.out_width) > WHOLE_BACKWARD_WIDTH:
        return ["epilogue", "simple"]
    return ["whole", *([] if layer.gated or layer.scaled else ["recompute"]), "epilogue", "simple"]


# Tiles by path, each as (rows, hidden, width, warps, stages): forward's, then backward's.
_Table = dict[str, list[tuple[tuple[int, ...], ...]]]


def _fp32_tiles() -> tuple[_Table, _Table]:
    """Small, because these products do without tensor cores."""
    product, rows = (32, 32, 16, 4, 2), (16, 16, 192, 4, 1)
    forward: _Table = {"whole": [(rows,)], "epilogue": [(product,)]}
    return forward, {"whole": [(rows, rows)], "recompute": [(rows, rows)], "epilogue": [(product,)]}


def _portable_tiles(widest: int, parts: int) -> tuple[_Table, _Table]:
    """Within the 99 KB of shared memory that every GPU from sm_80 on has."""
    product, by_rows, by_hidden = (128, 64 // parts, 32, 4, 3), (64, 16, 0, 4, 2), (32, 64, 0, 4, 3)
    whole = (64, 32 // parts, 192, 4, 2) if widest <= 192 else (32, 16, 192, 4, 2)
    forward: _Table = {"whole": [(whole,)], "epilogue": [(product,)]}
    return forward, {"whole": [(by_rows, by_hidden)], "epilogue": [(product,)]}


def _hopper_tiles(layer: Layer, widest: int, parts: int) -> tuple[_Table, _Table]:
    """Of each two, the first fills a multiprocessor alone and the second suits few rows."""
    # In backward a gate, a parameter's gradient and LayerNorm each take registers. One of them
    # makes the larger tiles spill with some activation, and two of them the next size too.
    learnable = get_activation(layer.act).param_init is not None
    burdens = 2 * layer.gated + learnable + layer.normed
    large, next_size = (64 if burdens < 1 else 32), (32 if burdens < 2 else 16)
    if widest <= 96:
        whole = [(128, 64 // parts, 96, 8, 3), (64, 64 // parts, 96, 4, 3)]
        by_rows = [(128, large, 0, 8, 3), (64, 32 // parts, 0, 4, 3)]
    elif widest <= 192:
        whole = [(128, 64 // parts, 192, 8, 3), (64, 32, 192, 4, 3)]
        by_rows = [(128, next_size, 0, 8, 3), (64, 16, 0, 4, 3) if burdens else (64, 32, 0, 4, 2)]
    else:
        whole, by_rows = [(128, 32 // parts, 192, 8, 3), (64, 32, 128, 4, 3)], []
    by_hidden = [(64, 128, 0, 8, 4), (64, 64, 0, 4, 3)]
    # Beyond width 96, both weights' gradients only fit with two warp groups doing the same work.
    recompute = [(by_rows[0], (32, 64, 0, 4, 4))] if widest <= 96 else []
    products = [(128, 128 // parts, 64, 8, 3)] if widest > 192 else []
    products.append((64, 64, 64, 4, 4))
    wide = [(128, 256 // parts, 64, 8, 3)] if widest > 384 else []
    return {"whole": [(t,) for t in whole], "epilogue": [(t,) for t in wide + products]}, {
        "whole": list(zip(by_rows, by_hidden, strict=False)),
        "recompute": list(recompute),
        "epilogue": [(t,) for t in products],
    }


def candidates(layer: Layer, arch: int) -> tuple[list[Step], list[Step]]:
    """The forward and backward steps worth timing on a GPU of compute capability arch / 10."""

    def steps(paths: list[str], table: _Table) -> list[Step]:
        fused = [(path, tiles) for path in paths for tiles in table.get(path, [])]
        return [*(Step(path, tuple(Tiles(*t) for t in tiles)) for path, tiles in fused), SIMPLE]

    widest, parts = max(layer.width, layer.out_width), 2 if layer.gated else 1
    if layer.dtype == torch.float32:
        forward, backward = _fp32_tiles()
    elif arch == 90:
        forward, backward = _hopper_tiles(layer, widest, parts)
    else:
        forward, backward = _portable_tiles(widest, parts)
    return steps(forward_paths(layer), forward), steps(backward_paths(layer), backward)


def interpreter_candidates(layer: Layer, rows: int) -> tuple[list[Step], list[Step]]:
    """One step for each path, with tiles as large as pays: the interpreter's cost is by program."""
    hidden = min(max(16, power_of_two(layer.hidden)), 512)
    width = min(max(16, power_of_two(max(layer.width, layer.out_width))), 512)
    tiles = Tiles(max(16, interpreter_rows(rows, max(hidden, width))), hidden, width, 4, 1)
    forward = [Step(path, (tiles,)) for path in forward_paths(layer)[:-1]]
    backward = [
        Step(path, (tiles,) if path == "epilogue" else (tiles, tiles))
        for path in backward_paths(layer)[:-1]
    ]
    return [*forward, SIMPLE], [*backward, SIMPLE]


def first_plan(steps: tuple[list[Step], list[Step]], path: str) -> Plan:
    """Each pass's first candidate on `path`, or on the next path that applies."""
    allowed = PATHS[PATHS.index(path) :]
    return Plan(*(next(step for step in side if step.path in allowed) for side in steps))
