"""Activations: built-ins, formulas in x, and Python code that is read as a formula."""

from actfuse.activations.definition import (
    Act,
    define_activation,
    defined_activations,
    get_activation,
)
from actfuse.activations.formula.params import initial_params
from actfuse.activations.formula.registry import FormulaWarning
from actfuse.activations.lookup import list_activations, stored_activation
from actfuse.activations.options import NamedActivation, parse_act_option
from actfuse.spec import Activation

__all__ = [
    "Act",
    "Activation",
    "FormulaWarning",
    "NamedActivation",
    "define_activation",
    "defined_activations",
    "get_activation",
    "initial_params",
    "list_activations",
    "parse_act_option",
    "stored_activation",
]
