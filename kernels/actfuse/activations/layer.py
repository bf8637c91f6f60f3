"""An activation with its learnable parameters, as a module."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from actfuse._private import constant_for_dynamo
from actfuse.activations.formula.params import as_argument
from actfuse.activations.formula.registry import parameters_without_gradient
from actfuse.activations.lookup import stored_activation
from actfuse.spec import Activation


class ActivationModule(nn.Module):
    """All of `actfuse.ActivationLayer` but the lookup, which may trace code that holds one."""

    weight: nn.Parameter | None

    def __init__(self, act: Activation, **placement: Any) -> None:
        super().__init__()
        self.name = act.name
        self.register_parameter("weight", None)
        for name, key in self.param_keys().items():
            learnable = name not in parameters_without_gradient(act)
            self.register_parameter(key, nn.Parameter(torch.empty(1, **placement), learnable))
        self.reset_parameters()

    def param_keys(self) -> dict[str, str]:
        """The attribute, and so the state_dict key, for each of the formula's parameters."""
        return dict(_constant_keys(self.name))

    def params(self) -> dict[str, Tensor]:
        """The learnable tensors by their names in the formula, as the ops take them."""
        return {name: getattr(self, key) for name, key in self.param_keys().items()}

    def reset_parameters(self) -> None:
        initial = stored_activation(self.name).params
        for name, param in self.params().items():
            nn.init.constant_(param, initial[name])

    def forward(self, z: Tensor) -> Tensor:
        return stored_activation(self.name).reference(z, as_argument(list(self.params().values())))

    def extra_repr(self) -> str:
        return self.name


_TAKEN = frozenset([*dir(ActivationModule), *vars(nn.Module()), "name"])


@constant_for_dynamo
def _constant_keys(act: str) -> tuple[tuple[str, str], ...]:
    return _keys(act)


@functools.cache
def _keys(act: str) -> tuple[tuple[str, str], ...]:
    """A lone `a` is `weight`, as in `nn.PReLU`. `type` is `type_`, since modules have a `type`."""
    names = list(stored_activation(act).params)
    if names == ["a"]:
        return (("a", "weight"),)
    return tuple((name, _free_key(name, names)) for name in names)


def _free_key(name: str, names: list[str]) -> str:
    key = name
    while key in _TAKEN or (key != name and key in names):
        key += "_"
    return key
