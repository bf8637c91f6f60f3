"""Makes the plan a constant of a traced graph. On its own because it imports Dynamo and sympy."""

import operator

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from actfuse.choice import choose
from actfuse.search import MANY_ROWS


def static_rows(rows: int) -> int:
    """A graph for any number of rows takes the plan for many, and needs no guard."""
    return operator.index(rows) if has_static_value(rows) else MANY_ROWS


@torch.compiler.assume_constant_result
def constant_plan(device: torch.device, layer: tuple, rows: int, details: tuple) -> str:
    return choose(device, layer, rows, details)
