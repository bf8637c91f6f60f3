"""Makes the plan a constant of a traced graph. On its own because it imports Dynamo and sympy."""

import operator

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from actfuse.choice import choose
from actfuse.search import MANY_ROWS


def traced_plan(device: torch.device, layer: tuple, rows: int, details: tuple) -> str:
    """A graph for any number of rows takes the plan for many, and needs no guard on them."""
    rows = operator.index(rows) if has_static_value(rows) else MANY_ROWS
    dtypes, per_unit, eps = details
    eps = None if eps is None else guard_scalar(eps)
    return _constant_plan(device, layer, rows, (dtypes, per_unit, eps))


@torch.compiler.assume_constant_result
def _constant_plan(device: torch.device, layer: tuple, rows: int, details: tuple) -> str:
    return choose(device, layer, rows, details)
