"""What a name in a formula means, and what to say about one that means nothing."""

import difflib
from collections.abc import Iterable

from actfuse.activations.builtin import BUILT_IN
from actfuse.activations.formula.definitions import DERIVED, PRIMITIVES
from actfuse.activations.formula.tree import CONSTANTS

KEYWORDS = ("if", "else", "and", "or", "otherwise")
# A formula's only parameter needs no declaration if it has one of these names.
CUSTOMARY_PARAMS = ("a", "alpha", "beta")
FUNCTIONS = sorted({*PRIMITIVES, *DERIVED, *BUILT_IN, "min", "max", "clamp", "pow", "where"})
_ELEMENTARY = ("exp", "log", "sqrt", "abs", "sin", "cos", "erf", "min", "max", "where")

# A formula may declare these as parameters instead.
LETTER_FUNCTIONS = {"sigma": "sigmoid", "Phi": "normal_cdf"}
_SYNONYMS = {
    "ln": "log",
    "minimum": "min",
    "maximum": "max",
    "clip": "clamp",
    "sgn": "sign",
    "swish": "silu",
    "expit": "sigmoid",
    "ndtr": "normal_cdf",
    "power": "pow",
    "arctan": "atan",
    "arcsinh": "asinh",
    "arccosh": "acosh",
    "arctanh": "atanh",
    "arsinh": "asinh",
    "arcosh": "acosh",
    "artanh": "atanh",
}


def _folded(name: str) -> str:
    return name.lower().replace("_", "")


_BY_FOLDED_NAME = {_folded(name): name for name in FUNCTIONS} | _SYNONYMS


def function_named(name: str) -> str | None:
    """Case and underscores do not matter: `LeakyReLU` is `leaky_relu`."""
    return LETTER_FUNCTIONS.get(name) or _BY_FOLDED_NAME.get(_folded(name))


def can_name_param(name: str) -> bool:
    taken = name in ("x", *CONSTANTS, *KEYWORDS) or function_named(name)
    return not taken or name in LETTER_FUNCTIONS


def can_name_activation(name: str) -> bool:
    """A defined name never appears inside a formula, so it may be `hardswish` or `sinh`."""
    return name not in ("x", "a", "ax", "swish", *CONSTANTS, *BUILT_IN, *_ELEMENTARY)


def hint_for(name: str, params: Iterable[str], is_called: bool) -> str:
    """What to say about an unknown name."""
    for known in ("x", *CONSTANTS, *params, *FUNCTIONS):
        if _is_slip(name.lower(), known):
            return f"did you mean {known!r}?"
    if is_called and len(name) > 2:
        return f"known functions: {', '.join(FUNCTIONS)}"
    return f"to make it a learnable parameter, declare it at the end: '; {name[:40]} = 1'"


def _is_slip(typed: str, known: str) -> bool:
    """True only for slips of the hand. A merely similar name is often another function.

    Those are two letters exchanged, or one wrong letter inside a long name: sinc is not sin.
    """
    swaps = [known[:i] + known[i + 1] + known[i] + known[i + 2 :] for i in range(len(known) - 1)]
    if typed in (known, *swaps):
        return True
    if len(known) < 7 or (typed[0], typed[-1]) != (known[0], known[-1]):
        return False
    common = sum(m.size for m in difflib.SequenceMatcher(None, typed, known).get_matching_blocks())
    return max(len(typed), len(known)) - common == 1
