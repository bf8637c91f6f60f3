"""What a fused method runs: the steps of its trace, with each MLP as one step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from actfuse.activations.tracing.attributes import Setting
from actfuse.activations.tracing.introspection import (
    child,
    hooked,
    joined,
    original_class,
    tensor_at,
)
from actfuse.children import Cause, Linear, Mlp, Obstacle, global_obstacle, is_plain
from actfuse.fusing.layers import children_of

# Pickled modules look these classes up here.
__all__ = ["Bypassed", "Linear", "Mlp", "Program", "Ref", "Step"]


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

    def obstacle(self, owner: nn.Module) -> Obstacle | None:
        module = child(owner, self.path)
        if self.kind is not None:
            if original_class(module) is not self.kind:
                return Obstacle(self.path, Cause.REPLACED)
            if hooked(module):
                return Obstacle(self.path, Cause.HOOKED)
        if children_of(module) != self.children:
            return Obstacle(self.path or "it", Cause.NEW_CHILDREN)
        return None


@dataclass(frozen=True)
class Program:
    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    mlps: tuple[Mlp, ...]
    bypassed: tuple[Bypassed, ...]
    settings: tuple[Setting, ...]
    tail: tuple[str, ...] | None  # the modules after the MLP, if there are no other steps

    def obstacle(self, owner: nn.Module) -> Obstacle | None:
        """Why the steps would not do what the module's own code does."""
        if problem := global_obstacle():
            return problem
        for module in self.bypassed:
            if problem := module.obstacle(owner):
                return problem
        for setting in self.settings:
            if not setting.holds(owner):
                return Obstacle(joined(setting.path, *setting.names), Cause.CHANGED)
        for mlp in self.mlps:
            for layer in (mlp.first, mlp.up):
                if layer is not None and (problem := layer.obstacle(owner)):
                    return problem
        return None

    def accepts(self, inputs: list[Any]) -> bool:
        return len(inputs) == len(self.inputs) and all(map(is_plain, inputs))

    def run(self, owner: nn.Module, inputs: list[Tensor], ops: Any) -> Any:
        """`ops` is `actfuse.ops`, or `actfuse.reference` to check the steps themselves."""
        if self.tail is not None:  # the usual case, with less Python overhead
            y = self.mlps[0].run(owner, inputs[0], ops)
            for path in self.tail:
                y = child(owner, path)(y)
            return y
        return _run_steps(self.steps, owner, inputs, ops)


@dataclass(frozen=True)
class EagerActivation:
    """The steps of the trace that an MLP's activation replaces."""

    steps: tuple[Step, ...]

    def __call__(self, owner: nn.Module, z: Tensor) -> Tensor:
        return _run_steps(self.steps, owner, [z], None)


def _run_steps(steps: tuple[Step, ...], owner: nn.Module, inputs: list[Tensor], ops: Any) -> Any:
    results: list[Any] = list(inputs)
    for step in steps:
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
