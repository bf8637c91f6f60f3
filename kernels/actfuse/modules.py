"""The ops as modules."""

from typing import Any

import torch
from torch import Tensor, nn

from actfuse import ops
from actfuse.activations import get_activation


class ActivationLayer(nn.Module):
    """Any activation in eager mode. A learnable one keeps its parameter as `nn.PReLU` does."""

    weight: nn.Parameter | None

    def __init__(self, act: str = "gelu") -> None:
        super().__init__()
        found = get_activation(act)
        self.name = found.name
        init = found.param_init
        weight = None if init is None else nn.Parameter(torch.full((1,), float(init)))
        self.register_parameter("weight", weight)

    def forward(self, z: Tensor) -> Tensor:
        return get_activation(self.name).reference(z, self.weight)

    def extra_repr(self) -> str:
        return self.name


class FusedMlp(nn.Module):
    """fc1, activation, fc2 through `actfuse.mlp`, with the state_dict of timm's `Mlp`.

    The children only hold the parameters: their own `forward` and its hooks do not run.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        act: str = "gelu",
        *,
        out_features: int | None = None,
        bias: bool = True,
        gated: bool = False,
    ) -> None:
        super().__init__()
        hidden = in_features if hidden_features is None else hidden_features
        self.gated = gated
        self.fc1 = nn.Linear(in_features, 2 * hidden if gated else hidden, bias)
        self.act = ActivationLayer(act)
        self.fc2 = nn.Linear(hidden, in_features if out_features is None else out_features, bias)

    def arguments(self) -> dict[str, Any]:
        """What `actfuse.mlp` takes beside x. A subclass with other children overrides this."""
        fc1, act, fc2 = self.fc1, self.act, self.fc2
        weights = {"w1": fc1.weight, "b1": fc1.bias, "w2": fc2.weight, "b2": fc2.bias}
        return {**weights, "act": act.name, "param": act.weight, "gated": self.gated}

    def forward(self, x: Tensor) -> Tensor:
        return ops.mlp(x, **self.arguments())

    def residual(
        self,
        x: Tensor,
        norm: nn.LayerNorm,
        scale: Tensor | None = None,
        keep: Tensor | None = None,
    ) -> Tensor:
        """x + keep * scale * self(norm(x)) through `actfuse.norm_mlp`."""
        if not isinstance(norm, nn.LayerNorm) or len(norm.normalized_shape) != 1:
            raise TypeError(f"norm must be a LayerNorm over the last axis, found {norm}")
        return ops.norm_mlp(
            x, norm.weight, norm.bias, eps=norm.eps, scale=scale, keep=keep, **self.arguments()
        )
