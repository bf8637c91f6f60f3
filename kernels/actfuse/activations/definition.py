"""Whatever a user may give as an activation: a text, or Python code."""

from collections.abc import Callable
from typing import Any

from actfuse.activations import lookup
from actfuse.activations.builtin import BUILT_IN
from actfuse.activations.formula.names import can_name_activation
from actfuse.activations.formula.tree import with_initial_values
from actfuse.activations.tracing.code import formula_of
from actfuse.spec import Activation

# A name, a formula, a function of one tensor, a module, or a module's class.
Act = str | Callable[..., Any]


def get_activation(act: Act) -> Activation:
    """The record for a name, a formula in x, or a function or module that acts elementwise."""
    return lookup.by_text(text_of(act), stored=False)


def activation_of(act: Act) -> Activation:
    """The same for ops and modules, whose text may come from a file: see `stored_activation`."""
    return lookup.by_text(act, stored=True) if isinstance(act, str) else get_activation(act)


def text_of(act: Act) -> str:
    if isinstance(act, str):
        return act
    if not callable(act):
        found = type(act).__name__
        raise TypeError(f"act must be a name, a formula, a function or a module, found {found}")
    return formula_of(act)


def define_activation(name: str, formula: Act, **params: float | None) -> str:
    """Makes `name` stand for an activation wherever one is named, and returns its identity.

    `formula` is a text, or a function or module that is read as one. `params` are the initial
    values of its learnable parameters: `s=0.5` is the same as ending the text with "; s = 0.5".
    Defining a name again does not alter the modules that were built from it.
    """
    check_name(name)
    values = {key: float(value) for key, value in params.items() if value is not None}
    if isinstance(formula, str):
        text = with_initial_values(formula + "(x)" * (formula in BUILT_IN), values)
    else:
        text = formula_of(formula, values) if callable(formula) else text_of(formula)
    lookup.defined[name] = get_activation(text).name
    return lookup.defined[name]


def check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, found {type(name).__name__}")
    if not lookup.WORD.fullmatch(name):
        raise ValueError(f"name must be a word of up to 64 letters, digits and _, found {name!r}")
    if not can_name_activation(name):
        raise ValueError(f"name must not be that of a built-in activation or function: {name!r}")


def defined_activations() -> dict[str, str]:
    """The names given by `define_activation` in this process, with their formulas."""
    return dict(lookup.defined)
