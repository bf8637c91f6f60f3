"""What a fused method runs: the steps of its trace, with each MLP as one step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from actfuse.fusing.layers import (
    Setting,
    child,
    children_of,
    globally_hooked,
    has_plain_weights,
    hooked,
    is_plain,
    joined,
    original_class,
    passes_through,
    tensor_at,
)


@dataclass(frozen=True)
class Linear:
    """A layer that computes x W' + b. Paths here and below start at the fused module."""

    path: str
    kind: type[nn.Module]
    transposed: bool  # the weight is stored as (in, out)

    def obstacle(self, owner: nn.Module) -> str | None:
        """Why a kernel cannot stand in for this layer, as things stand."""
        layer = child(owner, self.path)
        if type(layer) is not self.kind:
            return self.path + " has been replaced"
        if hooked(layer):
            return self.path + " has hooks"
        return None if has_plain_weights(layer) else self.path + " has quantised or sharded weights"

    def tensors(self, owner: nn.Module) -> tuple[Tensor, Tensor | None]:
        layer = child(owner, self.path)
        return layer.weight.t() if self.transposed else layer.weight, layer.bias


@dataclass(frozen=True)
class Mlp:
    first: Linear  # its output, or half of it, is the pre-activation
    act: str
    param: str | None
    up: Linear | None = None  # the other factor of a gated MLP with two weights
    half: int | None = None  # with one packed weight, the half that is activated
    between: tuple[str, ...] = ()  # the modules from the hidden value to `last`
    last: Linear | None = None

    def gap(self, owner: nn.Module) -> str | None:
        """Why the last layer cannot be fused with the first, as things stand."""
        if self.last is None:
            return "no plain Linear follows"
        for path in self.between:
            if not passes_through(child(owner, path)):
                return path + " acts between the layers"
        return self.last.obstacle(owner)

    def learnable(self, owner: nn.Module) -> Tensor | None:
        if self.param is None:
            return None
        param = tensor_at(owner, self.param)
        return param if param.dim() == 1 else param.reshape(-1)

    def halves(self, owner: nn.Module) -> tuple[Any, Any]:
        """The weights and the biases of a gated MLP, each as (gate, up)."""
        w, b = self.first.tensors(owner)
        if self.up is not None:
            w_up, b_up = self.up.tensors(owner)
            return (w, w_up), (b, b_up)
        weights, biases = w.chunk(2), (None, None) if b is None else b.chunk(2)
        return (weights[::-1], biases[::-1]) if self.half else (weights, biases)

    def arguments(self, owner: nn.Module) -> dict[str, Any]:
        """What `actfuse.mlp` takes beside x."""
        assert self.last is not None
        paired = self.up is not None or self.half == 1
        w1, b1 = self.halves(owner) if paired else self.first.tensors(owner)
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
        if self.gap(owner) is None:
            return ops.mlp(x, **self.arguments(owner))
        param = self.learnable(owner)
        if self.up is None and self.half is None:
            y = ops.linear_act(x, *self.first.tensors(owner), self.act, param=param)
        else:
            (w, w_up), (b, b_up) = self.halves(owner)
            y = ops.linear_act(x, w, b, self.act, param=param) * F.linear(x, w_up, b_up)
        for path in self.between:
            y = child(owner, path)(y)
        return y if self.last is None else child(owner, self.last.path)(y)


@dataclass(frozen=True)
class Ref:
    """The result of an earlier step."""

    index: int


class Step(NamedTuple):
    kind: str  # the `op` of a torch.fx node, or "mlp"
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    frees: tuple[int, ...]  # the results that no later step needs


def _resolve(value: Any, results: list[Any]) -> Any:
    if isinstance(value, Ref):
        return results[value.index]
    if isinstance(value, tuple):
        return tuple([_resolve(item, results) for item in value])
    if isinstance(value, list):
        return [_resolve(item, results) for item in value]
    if isinstance(value, dict):
        return {key: _resolve(item, results) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*_resolve((value.start, value.stop, value.step), results))
    return value


class Bypassed(NamedTuple):
    """A module whose code the steps replace, as it was when they were recorded."""

    path: str
    kind: type | None  # None for the fused module itself
    children: list[str]

    def obstacle(self, owner: nn.Module) -> str | None:
        module = child(owner, self.path)
        if self.kind is not None:
            if original_class(module) is not self.kind:
                return self.path + " has been replaced"
            if hooked(module):
                return self.path + " has hooks"
        return None if children_of(module) == self.children else "its layers have changed"


@dataclass(frozen=True)
class Program:
    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    mlps: tuple[Mlp, ...]
    bypassed: tuple[Bypassed, ...]
    settings: tuple[Setting, ...]
    tail: tuple[str, ...] | None  # if the steps are just one MLP and a chain of modules: those

    def obstacle(self, owner: nn.Module) -> str | None:
        """Why the steps would not do what the module's own code does, as things stand."""
        if globally_hooked():
            return "every module has hooks"
        for module in self.bypassed:
            if problem := module.obstacle(owner):
                return problem
        for setting in self.settings:
            if not setting.holds(owner):
                return joined(setting.path, *setting.names) + " has changed"
        for mlp in self.mlps:
            for layer in (mlp.first, mlp.up):
                if layer is not None and (problem := layer.obstacle(owner)):
                    return problem
        return None

    def accepts(self, inputs: list[Any]) -> bool:
        return len(inputs) == len(self.inputs) and all(map(is_plain, inputs))

    def run(self, owner: nn.Module, inputs: list[Tensor], ops: Any) -> Any:
        """`ops` is `actfuse.ops`, or `actfuse.reference` to check the steps themselves."""
        if self.tail is not None:  # the usual case, at less cost to the host
            y = self.mlps[0].run(owner, inputs[0], ops)
            for path in self.tail:
                y = child(owner, path)(y)
            return y
        results: list[Any] = list(inputs)
        for step in self.steps:
            results.append(_perform(step, owner, results, ops))
            for index in step.frees:
                results[index] = None
        return results[-1]


def _perform(step: Step, owner: nn.Module, results: list[Any], ops: Any) -> Any:
    args = _resolve(step.args, results)
    if step.kind == "mlp":
        return step.target.run(owner, args[0], ops)
    if step.kind == "output":
        return args[0]
    if step.kind == "get_attr":
        return tensor_at(owner, step.target)
    kwargs = _resolve(step.kwargs, results)
    if step.kind == "call_module":
        return child(owner, step.target)(*args, **kwargs)
    if step.kind == "call_method":
        return getattr(args[0], step.target)(*args[1:], **kwargs)
    return step.target(*args, **kwargs)
