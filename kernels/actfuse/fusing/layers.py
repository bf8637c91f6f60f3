"""Which children of a module may be the layers of an MLP."""

import torch
from torch import nn

from actfuse import _private
from actfuse.activations.tracing.attributes import Setting

__all__ = ["Setting", "children_of", "looks_linear"]  # pickled modules look `Setting` up here


def children_of(module: nn.Module) -> list[str]:
    return [name for name, part in _private.own_modules(module).items() if part is not None]


def looks_linear(module: nn.Module) -> bool:
    """A Linear, or a layer in the role of one: a transposed, quantised or wrapped layer."""
    if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict | torch.jit.ScriptModule):
        return False
    if hasattr(module, "in_features") and hasattr(module, "out_features"):
        return True
    weight = _private.own_parameters(module).get("weight")
    if weight is not None and not nn.parameter.is_lazy(weight):
        pointwise = weight.dim() >= 2 and all(size == 1 for size in weight.shape[2:])
        return pointwise and not isinstance(module, nn.Embedding)
    return any(isinstance(part, nn.Linear) for part in module.children())
