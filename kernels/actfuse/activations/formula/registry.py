"""Builds each formula on first use, and keeps it.

A formula's identity is its canonical text, which modules, compiled graphs and checkpoints hold and
any process can build again.
"""

import hashlib
import inspect
import sys
import threading
import warnings

from actfuse._private import constant_for_dynamo
from actfuse.activations.formula.syntax import parse
from actfuse.activations.formula.tree import FormulaError
from actfuse.spec import Activation


class FormulaWarning(UserWarning):
    """A formula is undefined somewhere, or float32 computes it badly somewhere."""


_keys: dict[str, str] = {}  # by any text seen so far
_without_gradient: dict[str, tuple[str, ...]] = {}  # by canonical text
_lock = threading.Lock()
# Activations are attributes of a module because Dynamo reads those afresh. Of a dict it keeps the
# copy that it first saw, which lacks the second new formula in a graph.
_built = sys.modules[__name__]


def from_formula(text: str, stored: bool) -> Activation:
    """For `stored`, see `stored_activation`."""
    return getattr(_built, _key(text, stored))


def parameters_without_gradient(activation: Activation) -> tuple[str, ...]:
    return _without_gradient.get(activation.name, ())


@constant_for_dynamo
def _key(text: str, stored: bool) -> str:
    """The attribute of `_built` that holds the activation."""
    if text not in _keys:
        with _lock:
            _keys[text] = _build(text)
    activation = getattr(_built, _keys[text])
    stuck = parameters_without_gradient(activation)
    if stuck and not (stored and text == activation.name):
        raise FormulaError(
            f"the parameter {stuck[0]} of {activation.name!r} cannot be learned, since its "
            "gradient is zero everywhere: write a number in its place, or use a smooth step "
            f"such as sigmoid(x - {stuck[0]})"
        )
    return _keys[text]


def _build(text: str) -> str:
    formula = parse(text)
    key = "formula_" + hashlib.sha256(formula.text.encode()).hexdigest()
    if not hasattr(_built, key):
        from actfuse.activations.formula.build import build  # imports sympy, which is slow

        activation, problems, without_gradient = build(formula)
        if problems:
            message = f"{formula.text} {'; it '.join(problems)}"
            warnings.warn(message, FormulaWarning, stacklevel=_levels_inside_actfuse() + 1)
        _without_gradient[formula.text] = without_gradient
        setattr(_built, key, activation)
    return key


def _levels_inside_actfuse() -> int:
    """So that a warning points at the user's line."""
    frame, levels = inspect.currentframe(), -1
    while frame and frame.f_globals.get("__name__", "").startswith("actfuse."):
        frame, levels = frame.f_back, levels + 1
    return levels
