"""Looks up an activation: a built-in, a name from `define_activation`, or a formula in x."""

from actfuse.activations.builtin import BUILT_IN
from actfuse.activations.formula.registry import (
    FormulaWarning,
    define_activation,
    defined_activations,
    from_formula,
)
from actfuse.spec import Activation

__all__ = [
    "Activation",
    "FormulaWarning",
    "define_activation",
    "defined_activations",
    "get_activation",
    "list_activations",
    "stored_activation",
]

_ALIASES = {"swish": "silu"}


def list_activations() -> list[str]:
    """The names of the built-in activations."""
    return list(BUILT_IN)


def get_activation(act: str | Activation) -> Activation:
    """The record for a built-in's name, a name from `define_activation`, or a formula in x."""
    return act if isinstance(act, Activation) else _lookup(act, stored=False)


def stored_activation(act: str) -> Activation:
    """`get_activation` for a text that a module or a file holds.

    It also accepts the canonical text of a formula whose parameter has no gradient, such as a
    threshold. `fuse` finds these in existing models, and model files may hold them.
    """
    return _lookup(act, stored=True)


def _lookup(act: str, stored: bool) -> Activation:
    if not isinstance(act, str):
        raise TypeError(f"act must be a name or a formula, found {type(act).__name__}")
    found = BUILT_IN.get(_ALIASES.get(act, act))
    return from_formula(act, stored=stored) if found is None else found
