"""Finds the built-in activation that a PyTorch module computes."""

from collections.abc import Callable

import torch
from torch import nn

from actfuse.activations.builtin import BUILT_IN


def builtin_name(act_layer: Callable[[], nn.Module]) -> str:
    """Compares values, so it also knows other libraries' classes, such as timm's own GELU."""
    with torch.device("cpu"), torch.no_grad(), torch.random.fork_rng(devices=[]):
        module = act_layer().double()
        sizes = torch.logspace(-3, 2, 64, dtype=torch.float64)
        z = torch.cat([-sizes, sizes])
        value = module(z.clone())
        parameters = [parameter.tolist() for parameter in module.parameters()]
        for name, act in BUILT_IN.items():
            expected = [] if act.param_init is None else [[act.param_init]]
            param = torch.tensor(expected[0], dtype=z.dtype) if expected else None
            if parameters == expected and torch.allclose(
                value, act.reference(z, param), 1e-9, 1e-12
            ):
                return name
    raise ValueError(
        f"act_layer must compute a built-in activation, found {module}: give act a formula instead"
    )
