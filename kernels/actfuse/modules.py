"""The ops as modules."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from actfuse import _private, ops, reference
from actfuse.activations import Act, activation_of
from actfuse.activations.layer import ActivationModule
from actfuse.activations.tracing.introspection import child, hooked
from actfuse.children import (
    Linear,
    Mlp,
    Obstacle,
    global_obstacle,
    is_plain,
    module_obstacle,
    passes_through,
)

# The classes whose `forward` is known to be one of the kernels' norms. A subclass may differ.
_NORMS = {
    "torch.nn.modules.normalization.LayerNorm": "layer",
    "timm.layers.norm.LayerNorm": "layer",
    "torch.nn.modules.normalization.RMSNorm": "rms",
}
_FC1, _FC2 = Linear("fc1", nn.Linear, False), Linear("fc2", nn.Linear, False)


class NotScriptable:
    """Gives one line instead of TorchScript's traceback."""

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(
            f"torch.jit cannot compile actfuse's {type(self).__name__}: "
            "use torch.compile or torch.export"
        )


class ActivationLayer(NotScriptable, ActivationModule):
    """Any activation in eager mode, with its learnable parameters as scalars."""

    def __init__(
        self,
        act: Act = "gelu",
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation_of(act), device=device, dtype=dtype)


class FusedMlp(NotScriptable, nn.Module):
    """timm's `Mlp`, with the same state_dict, run through `actfuse.mlp`.

    If a child is hooked, wrapped or replaced, it calls its children as timm's does.

    `act_layer`, `norm_layer` and `drop` are timm's arguments, which let it serve as a model's
    `mlp_layer`. If `act` is given, `act_layer` is ignored. With neither, the activation is GELU.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        act: Act | None = None,
        *,
        out_features: int | None = None,
        bias: bool | tuple[bool, bool] = True,
        gated: bool = False,
        act_layer: Callable[[], nn.Module] | None = None,
        norm_layer: Callable[..., nn.Module] | None = None,
        drop: float | tuple[float, float] = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden = in_features if hidden_features is None else hidden_features
        out = in_features if out_features is None else out_features
        if act is None:
            act = "gelu" if act_layer is None else act_layer
        bias1, bias2 = bias if isinstance(bias, tuple | list) else (bias, bias)
        drop1, drop2 = drop if isinstance(drop, tuple | list) else (drop, drop)
        placement: dict[str, Any] = {"device": device, "dtype": dtype}
        self.gated = gated
        self.fc1 = nn.Linear(in_features, 2 * hidden if gated else hidden, bias1, **placement)
        self.act = ActivationLayer(act, **placement)
        if drop1:
            self.drop1 = nn.Dropout(drop1)
        if norm_layer is not None:
            self.norm = norm_layer(hidden, **placement)
        self.fc2 = nn.Linear(hidden, out, bias2, **placement)
        if drop2:
            self.drop2 = nn.Dropout(drop2)

    def _obstacle(self) -> Obstacle | None:
        """Why fc1 and the activation cannot now be fused."""
        return (
            global_obstacle()
            or _FC1.obstacle(self)
            or module_obstacle(child(self, "act"), ActivationLayer, "act")
        )

    def _between(self) -> tuple[str, ...]:
        """The optional children between the activation and fc2."""
        children = _private.own_modules(self)
        return tuple([name for name in ("drop1", "norm") if name in children])

    def _mlp(self) -> Mlp:
        act = child(self, "act")
        paths = {name: "act." + key for name, key in act.param_keys().items()}
        param = paths if len(paths) > 1 else next(iter(paths.values()), None)
        half = 0 if self.gated else None
        return Mlp(_FC1, act.name, param, half=half, between=self._between(), last=_FC2)

    def forward(self, x: Tensor) -> Tensor:
        obstacle = self._obstacle()
        if obstacle is None and is_plain(x):
            y = self._mlp().run(self, x, ops)
        else:
            if obstacle is not None:
                obstacle.warn("FusedMlp")
            y = self.fc1(x)
            if self.gated:
                gate, up = y.chunk(2, -1)
                y = self.act(gate) * up
            else:
                y = self.act(y)
            for name in (*self._between(), "fc2"):
                y = child(self, name)(y)
        drop2 = child(self, "drop2")
        return y if drop2 is None else drop2(y)

    def _as_one_op(self) -> Mlp | None:
        """The MLP, if `forward` is now one call of `actfuse.mlp` and nothing else."""
        drop2 = child(self, "drop2")
        if type(self).forward is not FusedMlp.forward or self._obstacle():
            return None
        mlp = self._mlp()
        return mlp if mlp.fuses_last(self) and (drop2 is None or passes_through(drop2)) else None

    def residual(
        self, x: Tensor, norm: nn.Module, scale: Tensor | None = None, keep: Tensor | None = None
    ) -> Tensor:
        """x + keep * scale * self(norm(x)), through `actfuse.norm_mlp` if that is the same."""
        mlp, norm_arguments = self._as_one_op(), _norm_arguments(norm, x)
        if mlp is None or norm_arguments is None or hooked(self) or not is_plain(x):
            return reference.add_residual(x, self(norm(x)), scale, keep)
        return ops.norm_mlp(x, scale=scale, keep=keep, **norm_arguments, **mlp.arguments(self))


def _norm_arguments(norm: Any, x: Tensor) -> dict[str, Any] | None:
    """What `actfuse.norm_mlp` takes for this norm, or None if the kernels do not compute it."""
    kind = _NORMS.get(f"{type(norm).__module__}.{type(norm).__name__}")
    if kind is None or hooked(norm) or len(norm.normalized_shape) != 1:
        return None
    eps = norm.eps
    if eps is None:  # RMSNorm's default: the machine epsilon of the type that it computes in
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    bias = norm.bias if kind == "layer" else None
    return {"norm": kind, "norm_weight": norm.weight, "norm_bias": bias, "eps": eps}
