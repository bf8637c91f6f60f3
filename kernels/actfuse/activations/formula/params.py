"""An activation's learnable parameters."""

from typing import Any

import torch
from torch import Tensor

from actfuse.spec import Activation


def initial_param(act: Activation, like: Tensor) -> Any:
    """`param` for the ops at the initial values, in the dtype and on the device of `like`."""
    rows = [like.new_full((1,), value) for value in act.params.values()]
    return torch.stack(rows) if len(rows) > 1 else as_argument(rows)


def as_argument(params: list[Tensor]) -> Any:
    """The `a` of a reference or a device function: None, the only parameter, or a tuple."""
    return tuple(params) if len(params) > 1 else params[0] if params else None
