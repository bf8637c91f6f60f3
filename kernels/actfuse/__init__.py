"""Triton kernels that fuse any activation, forward and backward, into a transformer's MLP."""

from actfuse import reference
from actfuse.activations import FormulaWarning, define_activation, list_activations
from actfuse.dispatch.devices import backend
from actfuse.dispatch.selection import chosen_plans, force_path
from actfuse.dispatch.weights import cast_weights_once
from actfuse.fusing import fuse
from actfuse.modules import ActivationLayer, FusedMlp
from actfuse.ops import attention, bias_act, linear_act, mlp, norm_mlp
from actfuse.saturation import Saturation, measure_saturation

__all__ = [
    "ActivationLayer",
    "FormulaWarning",
    "FusedMlp",
    "Saturation",
    "attention",
    "backend",
    "bias_act",
    "cast_weights_once",
    "chosen_plans",
    "define_activation",
    "force_path",
    "fuse",
    "linear_act",
    "list_activations",
    "measure_saturation",
    "mlp",
    "norm_mlp",
    "reference",
]
