"""Triton kernels that fuse any activation, forward and backward, into a transformer's MLP."""

from actfuse import reference
from actfuse.activations import list_activations
from actfuse.choice import chosen_plans, force_path
from actfuse.formula import FormulaWarning, define_activation
from actfuse.fusing import fuse
from actfuse.kernels.launch import backend
from actfuse.modules import ActivationLayer, FusedMlp
from actfuse.ops import bias_act, linear_act, mlp, norm_mlp
from actfuse.saturation import Saturation, measure_saturation

__all__ = [
    "ActivationLayer",
    "FormulaWarning",
    "FusedMlp",
    "Saturation",
    "backend",
    "bias_act",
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
