"""Records what one method of a module does to its arguments, without touching the module.

The method runs on a copy of the module, whose tensors are `torch.fx` proxies and whose children
only record their calls. Unlike `torch.fx.symbolic_trace`, this patches nothing globally, and it
refuses a method that does anything that the trace would miss.
"""

import gc
import inspect
import operator
import random
import sys
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx, nn

from actfuse import _private
from actfuse.activations.tracing.attributes import (
    STORES,
    AttributeProxy,
    Setting,
    Settings,
    Watcher,
    watch,
)
from actfuse.activations.tracing.introspection import (
    Unfusable,
    joined,
    methods_run_by,
    names_used_by,
    original_class,
    shallow_copy,
)

_AUTOCAST_DEVICES = ("cpu", "cuda")


class Trace(NamedTuple):
    graphs: dict[bool, fx.Graph]  # by `training`; the same object twice if the modes agree
    settings: tuple[Setting, ...]  # the attribute values that the graphs assume

    @property
    def has_modes(self) -> bool:
        return self.graphs[True] is not self.graphs[False]


def trace(
    module: nn.Module, method: str, inlined: Collection[str] = (), *, as_activation: bool = False
) -> Trace:
    """Children named in `inlined` are traced through; any other appears as a single call.

    With `as_activation`, the method gets one argument, and its optional ones keep their defaults.
    It may then use scalar tensors and autograd functions, so the caller must check the gradient.
    """
    graphs = {}
    settings: Settings = {}
    for training in (False, True):
        tracers = (_Tracer(inlined, training, on, settings, as_activation) for on in (True, False))
        graph, other = (_trace(module, method, tracer) for tracer in tracers)
        if _structure(graph) != _structure(other):
            raise Unfusable(f"{method} depends on autocast or on whether gradients are recorded")
        graphs[training] = graph
    if _structure(graphs[True]) == _structure(graphs[False]):
        graphs[True] = graphs[False]
    return Trace(graphs, tuple(settings.values()))


def arguments_of(module: nn.Module, method: str, as_activation: bool = False) -> tuple[str, ...]:
    """The names of the method's arguments. Refuses code with parts that a trace cannot see."""
    cls = original_class(module)
    parameters = list(inspect.signature(getattr(cls, method)).parameters.values())[1:]
    if as_activation:
        variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        required = [p for p in parameters[1:] if p.default is p.empty and p.kind not in variadic]
        if required or not parameters:
            raise Unfusable(f"{method} does not take exactly one tensor")
        parameters = parameters[:1]
    elif any(p.default is not p.empty or p.kind != p.POSITIONAL_OR_KEYWORD for p in parameters):
        raise Unfusable(f"{method} takes optional arguments")
    for name, function in methods_run_by(cls, method).items():
        plain = inspect.isfunction(function) and not hasattr(function, "__wrapped__")
        if not plain or function.__code__.co_exceptiontable:
            raise Unfusable(f"{name} has a decorator, or a `with` or `try` block")
    if any("checkpoint" in name for name in names_used_by(cls, method)):
        raise Unfusable(f"{method} does its own activation checkpointing")
    return tuple(p.name for p in parameters)


def _structure(graph: fx.Graph) -> list[tuple[Any, ...]]:
    return [(node.op, node.target, str(node.args), str(node.kwargs)) for node in graph.nodes]


def _trace(module: nn.Module, method: str, tracer: "_Tracer") -> fx.Graph:
    names = arguments_of(module, method, tracer.as_activation)
    inputs = [tracer.create_proxy("placeholder", name, (), {}) for name in names]
    clone = tracer.clone(module, "")
    state, random_state = tracer.state(), RandomState()
    autograd_nodes = _private.autograd_node_count()
    try:
        with _grad_and_autocast(tracer.modes_on):
            tracer.graph.output(tracer.create_arg(getattr(clone, method)(*inputs)))
    except Unfusable:
        raise
    except Exception as error:  # the model's own code, given arguments that it does not expect
        problem = str(error).partition("\n")[0][:100]
        raise Unfusable(f"{method} cannot be traced ({problem})") from error
    finally:
        drew_random = random_state.restore()
    del inputs
    if drew_random:
        raise Unfusable(f"{method} draws random numbers of its own")
    if state != tracer.state() or tracer.leaked():
        raise Unfusable(STORES)
    # An autograd function whose forward is the identity, as in gradient reversal, shows only here.
    if autograd_nodes != _private.autograd_node_count() and not tracer.as_activation:
        raise Unfusable(f"{method} has its own autograd function")
    for node in list(tracer.graph.nodes):
        if node.op == "get_attr" and not node.users:
            tracer.graph.erase_node(node)
    return tracer.graph


class _Proxy(fx.Proxy):
    """Plain proxies turn `x += y` into `x = x + y`, which the caller's tensor would notice."""

    def __getattr__(self, name: str) -> Any:
        if name == "data":  # the way to prune or constrain a weight during forward
            raise Unfusable("it uses a tensor's .data")
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("node", "tracer"):
            raise Unfusable(STORES)
        super().__setattr__(name, value)

    def _in_place(self, function: Any, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    def __iadd__(self, other: Any) -> fx.Proxy:
        return self._in_place(operator.iadd, other)

    def __isub__(self, other: Any) -> fx.Proxy:
        return self._in_place(operator.isub, other)

    def __imul__(self, other: Any) -> fx.Proxy:
        return self._in_place(operator.imul, other)

    def __itruediv__(self, other: Any) -> fx.Proxy:
        return self._in_place(operator.itruediv, other)


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(
        self,
        inlined: Collection[str],
        training: bool,
        modes_on: bool,
        settings: Settings,
        as_activation: bool,
    ) -> None:
        super().__init__(fx.Graph())
        self.settings, self.as_activation = settings, as_activation
        self.inlined, self.training, self.modes_on = inlined, training, modes_on
        self.clones: list[nn.Module] = []
        self.values: list[weakref.ref[fx.Proxy]] = []

    def proxy(self, node: fx.Node) -> fx.Proxy:
        proxy = _Proxy(node, self)
        if node.op != "get_attr":
            self.values.append(weakref.ref(proxy))
        return proxy

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, **more: Any) -> Any:  # type: ignore[override]
        flags = _grad_and_autocast_flags()  # inside an autograd function, gradients are off
        if kind.startswith("call") and set(flags[self.as_activation :]) != {self.modes_on}:
            raise Unfusable("it switches autocast or gradients, or has its own autograd function")
        if target is F.dropout and (kwargs["p"] == 0 or kwargs["training"] is False):
            return args[0]
        return super().create_proxy(kind, target, args, kwargs, **more)

    def create_arg(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and self.as_activation and _is_number(value):
            return self.create_node("call_function", scalar_tensor, (value.item(),), {})
        if isinstance(value, torch.Tensor):  # one tensor would then serve every call and device
            raise Unfusable("it uses a tensor that is neither an argument nor an attribute")
        return super().create_arg(value)

    def clone(self, module: nn.Module, path: str) -> nn.Module:
        clone = shallow_copy(module, self.training)
        for tensors in (_private.own_parameters(clone), _private.own_buffers(clone)):
            for name, tensor in tensors.items():
                if tensor is not None:
                    tensors[name] = self.create_proxy("get_attr", joined(path, name), (), {})
        for name, part in _private.own_modules(clone).items():
            inner = joined(path, name)
            if inner in self.inlined:
                if not isinstance(part, nn.ModuleList):
                    arguments_of(part, "forward")
                _private.own_modules(clone)[name] = self.clone(part, inner)
            elif part is not None:
                watcher = Watcher(inner, self.settings, self.create_proxy)
                _private.own_modules(clone)[name] = AttributeProxy(watcher, (), part)
        watch(clone, Watcher(path, self.settings, self.create_proxy))
        self.clones.append(clone)
        return clone

    def leaked(self) -> bool:
        """Whether the traced code has kept hold of a value."""
        for generation in (1, 2):  # unpacking a proxy leaves it in a reference cycle
            if any(proxy() is not None for proxy in self.values):
                gc.collect(generation)
        return any(proxy() is not None for proxy in self.values)

    def state(self) -> list[tuple[str, list[int]]]:
        """Changes if the traced code assigns to an attribute of a copy or fills a container."""
        return [
            (name, [id(item) for item in _contents(value)])
            for clone in self.clones
            for name, value in vars(clone).items()
        ]


def scalar_tensor(value: float) -> torch.Tensor:
    """Stands in a graph for a constant such as `torch.tensor(2.0)`."""
    return torch.tensor(value)


def _is_number(tensor: torch.Tensor) -> bool:
    is_constant = type(tensor) is torch.Tensor and not tensor.requires_grad
    return is_constant and tensor.dim() == 0 and tensor.device.type == "cpu"


def _contents(value: Any) -> Any:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | set) else (value,)


def _grad_and_autocast_flags() -> list[bool]:
    return [torch.is_grad_enabled(), *map(torch.is_autocast_enabled, _AUTOCAST_DEVICES)]


@contextmanager
def _grad_and_autocast(on: bool) -> Iterator[None]:
    """Turns gradients and autocast all on or all off, to detect code that switches either."""
    before = _grad_and_autocast_flags()[1:]
    try:
        for device in _AUTOCAST_DEVICES:
            torch.set_autocast_enabled(device, on)
        with torch.set_grad_enabled(on):
            yield
    finally:
        for device, enabled in zip(_AUTOCAST_DEVICES, before, strict=True):
            torch.set_autocast_enabled(device, enabled)


class RandomState:
    """The global generators, from which a branch such as LayerDrop would draw."""

    def __init__(self) -> None:
        self.numpy = sys.modules.get("numpy.random")
        self.states = self.read()

    def read(self) -> tuple[Any, ...]:
        return random.getstate(), torch.get_rng_state(), self.numpy and self.numpy.get_state()

    def restore(self) -> bool:
        """Rewinds the generators, and tells whether any had moved."""
        (python, cpu, numpy), now = self.states, self.read()
        moved = python != now[0] or not torch.equal(cpu, now[1])
        moved = moved or bool(numpy and numpy[2:] != now[2][2:])
        if moved:
            random.setstate(python)
            torch.set_rng_state(cpu)
            if self.numpy:
                self.numpy.set_state(numpy)
        return moved
