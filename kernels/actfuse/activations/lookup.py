"""Finds an activation by text: a built-in's name, a defined name, or a formula.

Nothing here imports or runs a user's code, so the text may come from a checkpoint.
"""

import re

from actfuse._private import constant_for_dynamo
from actfuse.activations.builtin import BUILT_IN
from actfuse.activations.formula.names import function_named
from actfuse.activations.formula.registry import from_formula
from actfuse.spec import Activation

WORD = re.compile(r"[A-Za-z_][A-Za-z_0-9]{0,63}")
_ALIASES = {"swish": "silu"}

defined: dict[str, str] = {}  # the canonical text for each name from `define_activation`


def list_activations() -> list[str]:
    """The names of the built-in activations."""
    return list(BUILT_IN)


def stored_activation(act: str) -> Activation:
    """`get_activation` for a text that a module or a file holds.

    It also accepts the canonical text of a formula with a parameter that has no gradient, such as
    a threshold. `fuse` finds these in existing models, and model files may hold them.
    """
    return by_text(act, stored=True)


def by_text(act: str, stored: bool) -> Activation:
    found = BUILT_IN.get(act)
    if found is not None:
        return found
    text = defined.get(act, _ALIASES.get(act, act))
    if text in BUILT_IN:
        return BUILT_IN[text]
    _refuse_unknown_name(text)
    return from_formula(text, stored)


@constant_for_dynamo
def _refuse_unknown_name(text: str) -> None:
    if text.isidentifier() and WORD.fullmatch(text) and text not in ("x", "ax"):
        function = function_named(text)
        example = f"{function}(x)" if function else "x * tanh(x)"
        raise ValueError(
            f"unknown activation {text!r}: act must be a formula in x, such as {example!r}, "
            f"or one of {', '.join([*BUILT_IN, *defined])}"
        )
    if ".py:" in text:
        raise ValueError(
            f"act must be a name or a formula, found {text[:80]!r}: only the command line's --act "
            "imports a file. In Python, pass the function or the module itself"
        )
