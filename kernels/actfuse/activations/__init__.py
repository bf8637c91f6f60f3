"""Activations: built-ins, formulas in x, and Python code that is read as a formula."""

from actfuse.activations.definition import (
    Act,
    activation_of,
    define_activation,
    defined_activations,
    get_activation,
)
from actfuse.activations.formula.params import initial_param
from actfuse.activations.formula.registry import FormulaWarning
from actfuse.activations.lookup import list_activations, stored_activation
from actfuse.activations.options import NamedActivation, parse_act_option
from actfuse.activations.tracing.live import live_module
from actfuse.spec import Activation

__all__ = [
    "Act",
    "Activation",
    "FormulaWarning",
    "NamedActivation",
    "activation_of",
    "define_activation",
    "defined_activations",
    "get_activation",
    "initial_param",
    "list_activations",
    "live_module",
    "parse_act_option",
    "stored_activation",
]
