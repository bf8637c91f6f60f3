"""An activation's learnable parameters."""

from typing import Any

from torch import Tensor

from actfuse.activations.builtin import BUILT_IN
from actfuse.activations.formula.syntax import parse
from actfuse.spec import Activation


def initial_params(act: Activation) -> dict[str, float]:
    """Each parameter's initial value, in the order in which generated code takes them."""
    if act.param_init is None:
        return {}
    return {"a": act.param_init} if act.name in BUILT_IN else parse(act.name).params


def as_argument(params: list[Tensor]) -> Any:
    """The `a` of a reference or a device function: None, the only parameter, or a tuple."""
    return tuple(params) if len(params) > 1 else params[0] if params else None
