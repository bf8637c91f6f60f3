"""An MLP as the child modules of some module, and when a fused op may replace their calls.

A fused op reads the children's weights and never calls them. That is right only while calling them
would do nothing else, so `FusedMlp` and the modules from `fuse` both ask here on every call.
"""

import enum
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from actfuse import _private
from actfuse.activations.tracing.expression import ParamPaths, params_at
from actfuse.activations.tracing.introspection import child, hooked
from actfuse.arguments import autocast_dtype

# Any other subclass (quantised, sharded, lazy) has arithmetic of its own.
_PLAIN_TENSORS = (Tensor, nn.Parameter, *_private.TRACING_TENSOR_TYPES)


class Cause(enum.Enum):
    REPLACED = "has been replaced"
    HOOKED = "has hooks"
    SPECIAL_WEIGHTS = "has quantised or sharded weights"
    CHANGED = "has changed"
    NEW_CHILDREN = "has had its layers changed"


class Obstacle(NamedTuple):
    """Why a fused op would not do what the modules themselves do."""

    subject: str
    cause: Cause

    def __str__(self) -> str:
        return f"{self.subject} {self.cause.value}"

    def warn(self, module_name: str, advice: str = "") -> None:
        """Not for a hook: whoever sets one expects the layers to run, often for one call only."""
        if self.cause is not Cause.HOOKED and not torch.compiler.is_compiling():
            warnings.warn(f"{module_name} runs unfused: {self}{advice}", stacklevel=3)


def is_plain(tensor: Any) -> bool:
    return (
        type(tensor) in _PLAIN_TENSORS and not tensor.is_nested and tensor.layout == torch.strided
    )


def passes_through(module: Any) -> bool:
    """Whether `module` now returns its input unchanged."""
    kind = type(module)
    idle = kind is nn.Identity or (kind is nn.Dropout and (module.p == 0 or not module.training))
    return idle and not hooked(module)


def global_obstacle() -> Obstacle | None:
    return Obstacle("every module", Cause.HOOKED) if _private.has_global_hooks() else None


def module_obstacle(module: Any, kind: type, name: str) -> Obstacle | None:
    """Why calling `module` would not be the same as running the `forward` of `kind`."""
    if type(module) is not kind:  # a parametrisation changes the class too
        return Obstacle(name, Cause.REPLACED)
    return Obstacle(name, Cause.HOOKED) if hooked(module) else None


def _weight_and_bias(layer: Any) -> tuple[Tensor, Tensor | None]:
    parameters = _private.own_parameters(layer)
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return layer.weight, layer.bias  # FSDP makes them plain attributes during a pass


@dataclass(frozen=True)
class Linear:
    """A layer that computes x @ W.T + b. Paths here and below start at the owning module."""

    path: str
    kind: type[nn.Module]
    transposed: bool  # the weight is stored as (in, out)

    def obstacle(self, owner: nn.Module) -> Obstacle | None:
        layer = child(owner, self.path)
        if obstacle := module_obstacle(layer, self.kind, self.path):
            return obstacle
        weight, bias = _weight_and_bias(layer)
        plain = is_plain(weight) and weight.is_floating_point() and (bias is None or is_plain(bias))
        return None if plain else Obstacle(self.path, Cause.SPECIAL_WEIGHTS)

    def tensors(self, owner: nn.Module) -> tuple[Tensor, Tensor | None]:
        weight, bias = _weight_and_bias(child(owner, self.path))
        return weight.t() if self.transposed else weight, bias


@dataclass(frozen=True)
class Mlp:
    """Where the parts of one MLP are. Pickled modules from `fuse` hold these fields."""

    first: Linear  # its output, or half of it, is the pre-activation
    act: str
    param: ParamPaths
    up: Linear | None = None  # the other factor of a gated MLP with two weights
    half: int | None = None  # with one packed weight, the half that is activated
    between: tuple[str, ...] = ()  # the modules from the hidden tensor to `last`
    last: Linear | None = None
    # Runs the model's own code for the activation: (owner, z) -> h. None if that keeps z's dtype.
    eager_act: Callable[[nn.Module, Tensor], Tensor] | None = None

    def fuses_last(self, owner: nn.Module) -> bool:
        """Whether the last layer can now join the first in one op."""
        for path in self.between:
            if not passes_through(child(owner, path)):
                return False
        return self.last is not None and self.last.obstacle(owner) is None

    def learnable(self, owner: nn.Module) -> Any:
        """`param` for the ops."""
        return params_at(owner, self.param)

    def gate_and_up(self, owner: nn.Module) -> tuple[Any, Any]:
        """The weights and the biases of a gated MLP, each as (gate, up)."""
        w, b = self.first.tensors(owner)
        if self.up is not None:
            w_up, b_up = self.up.tensors(owner)
            return (w, w_up), (b, b_up)
        weights, biases = w.chunk(2), (None, None) if b is None else b.chunk(2)
        return (weights[::-1], biases[::-1]) if self.half else (weights, biases)

    def arguments(self, owner: nn.Module) -> dict[str, Any]:
        """The arguments of `actfuse.mlp` other than x."""
        assert self.last is not None
        paired = self.up is not None or self.half == 1
        w1, b1 = self.gate_and_up(owner) if paired else self.first.tensors(owner)
        w2, b2 = self.last.tensors(owner)
        return {
            "w1": w1,
            "b1": b1,
            "w2": w2,
            "b2": b2,
            "act": self.act,
            "param": self.learnable(owner),
            "gated": paired or self.half is not None,
        }

    def run(self, owner: nn.Module, x: Tensor, ops: Any) -> Tensor:
        """Fuses as much as it now can. `ops` is `actfuse.ops` or `actfuse.reference`."""
        if self.fuses_last(owner):
            return ops.mlp(x, **self.arguments(owner))
        if self.up is None and self.half is None:
            y = self._linear_act(owner, x, *self.first.tensors(owner), ops)
        else:
            (w, w_up), (b, b_up) = self.gate_and_up(owner)
            y = self._linear_act(owner, x, w, b, ops) * F.linear(x, w_up, b_up)
        for path in self.between:
            y = child(owner, path)(y)
        return y if self.last is None else child(owner, self.last.path)(y)

    def _linear_act(
        self, owner: nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None, ops: Any
    ) -> Tensor:
        """The hidden tensor, in the dtype that the model's own code gives it.

        That may be wider than the matmul's: autocast runs softplus in fp32, and an fp32 parameter
        promotes a bf16 z. Running the code on no rows shows the dtype, and launches nothing.
        """
        act, param = self.act, self.learnable(owner)
        z_dtype = autocast_dtype(x) or x.dtype
        if self.eager_act is not None and z_dtype.itemsize == 2:
            with torch.no_grad():
                dtype = self.eager_act(owner, x.new_empty((0, len(weight)), dtype=z_dtype)).dtype
            if dtype != z_dtype:  # a cast afterwards would be too late for exp(12) in fp16
                return ops.bias_act(F.linear(x, weight, bias).to(dtype), None, act, param=param)
        return ops.linear_act(x, weight, bias, act, param=param)
