"""Finds a formula by its text or its name, and builds it on first use.

A formula's identity is its canonical text, which modules, compiled graphs and checkpoints hold and
any process can build again. A name given to it is only a shorthand in this process.
"""

import hashlib
import re
import sys
import threading
import warnings

from actfuse._private import constant_for_dynamo
from actfuse.activations.builtin import BUILT_IN
from actfuse.activations.formula.names import can_name_activation, function_named
from actfuse.activations.formula.syntax import parse
from actfuse.activations.formula.tree import FormulaError
from actfuse.spec import Activation


class FormulaWarning(UserWarning):
    """A formula is undefined somewhere, or float32 computes it badly somewhere."""


_WORD = re.compile(r"[A-Za-z_][A-Za-z_0-9]{0,63}")
_texts: dict[str, str] = {}  # by defined name
_keys: dict[str, str] = {}  # by any text seen so far
_without_gradient: dict[str, tuple[str, ...]] = {}  # by canonical text
_lock = threading.Lock()
# Activations are attributes of a module because Dynamo reads those afresh. Of a dict it keeps the
# copy that it first saw, which lacks the second new formula in a graph.
_built = sys.modules[__name__]


def define_activation(name: str, formula: str, *, a: float | None = None) -> str:
    """Makes `name` stand for `formula` wherever an activation is named, and returns its identity.

    `a` is the initial value of the learnable parameter, and the same as ending the formula with
    "; a = 0.5". Defining a name again does not alter the modules that were built from it.
    """
    if not isinstance(name, str) or not isinstance(formula, str):
        found = f"{type(name).__name__} and {type(formula).__name__}"
        raise TypeError(f"name and formula must be strings, found {found}")
    if not _WORD.fullmatch(name):
        raise ValueError(f"name must be a word of up to 64 letters, digits and _, found {name!r}")
    if not can_name_activation(name):
        raise ValueError(f"name must not be that of a built-in activation or function: {name!r}")
    if formula in BUILT_IN:
        formula += "(x)"
    text = formula if a is None else f"{formula}; a = {float(a)!r}"
    _texts[name] = from_formula(text).name
    return _texts[name]


def defined_activations() -> dict[str, str]:
    """The names given by `define_activation` in this process, with their formulas."""
    return dict(_texts)


def from_formula(act: str, *, stored: bool = False) -> Activation:
    """The activation for a formula or a defined name. For `stored`, see `stored_activation`."""
    return getattr(_built, _key(_texts.get(act, act), stored))


def parameters_without_gradient(activation: Activation) -> tuple[str, ...]:
    return _without_gradient.get(activation.name, ())


@constant_for_dynamo
def _key(text: str, stored: bool) -> str:
    """The attribute of `_built` that holds the activation."""
    if text not in _keys:
        with _lock:
            _keys[text] = _build(text)
    activation = getattr(_built, _keys[text])
    if (names := parameters_without_gradient(activation)) and not (
        stored and text == activation.name
    ):
        raise FormulaError(
            f"the parameter {names[0]} of {activation.name!r} cannot be learned, since its "
            "gradient is zero everywhere: write a number in its place, or use a smooth step "
            f"such as sigmoid(x - {names[0]})"
        )
    return _keys[text]


def _build(text: str) -> str:
    if _WORD.fullmatch(text) and text not in ("x", "ax"):
        function = function_named(text)
        example = f"{function}(x)" if function else "x * tanh(x)"
        raise ValueError(
            f"unknown activation {text!r}: act must be a formula in x, such as {example!r}, "
            f"or one of {', '.join([*BUILT_IN, *_texts])}"
        )
    formula = parse(text)
    key = "formula_" + hashlib.sha256(formula.text.encode()).hexdigest()
    if not hasattr(_built, key):
        from actfuse.activations.formula.build import build  # imports sympy, which is slow

        activation, problems, without_gradient = build(formula)
        if problems:
            warnings.warn(f"{formula.text} {'; it '.join(problems)}", FormulaWarning, stacklevel=5)
        _without_gradient[formula.text] = without_gradient
        setattr(_built, key, activation)
    return key
