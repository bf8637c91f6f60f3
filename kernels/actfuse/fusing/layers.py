"""What can be learned about one module without running it."""

import functools
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from actfuse import _private
from actfuse.children import child


class Unfusable(Exception):
    """A module cannot be fused. The message is the reason that the report gives."""


def joined(*paths: str) -> str:
    return ".".join(path for path in paths if path)


def original_class(module: nn.Module) -> Any:
    """The class that `module` had before it was fused."""
    return getattr(type(module), "_unfused", type(module))


def children_of(module: nn.Module) -> list[str]:
    return [name for name, part in _private.own_modules(module).items() if part is not None]


def is_opaque(module: nn.Module) -> bool:
    """Whether its class's `forward` is not all that a call runs, or is not Python."""
    scripted = isinstance(module, torch.jit.ScriptModule)
    return scripted or type(module).__call__ is not nn.Module.__call__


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


@functools.cache
def methods_run_by(cls: type, method: str) -> dict[str, Callable[..., Any]]:
    """`method` and the methods of `cls` that it can reach, nearest first."""
    found = {method: getattr(cls, method)}
    queue = [method]
    for name in queue:
        for other in _names(inspect.unwrap(found[name])):
            function = inspect.getattr_static(cls, other, None)
            if (
                inspect.isfunction(function)
                and other not in found
                and not hasattr(nn.Module, other)
            ):
                found[other] = function
                queue.append(other)
    return found


def names_used_by(cls: type, method: str) -> list[str]:
    """The attribute and global names in the code that `method` can reach."""
    functions = methods_run_by(cls, method).values()
    return list(dict.fromkeys(name for f in functions for name in _names(inspect.unwrap(f))))


def _names(function: Any) -> list[str]:
    code = function if isinstance(function, CodeType) else getattr(function, "__code__", None)
    if code is None:
        return []
    inner = [const for const in code.co_consts if isinstance(const, CodeType)]
    return [*code.co_names, *(name for const in inner for name in _names(const))]


class Setting(NamedTuple):
    """An attribute whose value a trace assumes. Pickled modules look this class up here."""

    path: str  # of a module
    names: tuple[str, ...]  # the chain of attributes, as in ("config", "scale"); () for the class
    value: Any  # None if it was absent; `Tensor` for any tensor, which is read on each call

    def holds(self, owner: nn.Module) -> bool:
        now = child(owner, self.path)
        if not self.names:
            return original_class(now) is self.value
        for name in self.names:
            now = getattr(now, name, None)
        if self.value is Tensor:
            return isinstance(now, Tensor)
        return type(now) is type(self.value) and now == self.value


def shallow_copy(module: nn.Module, training: bool) -> Any:
    """An unfused copy without hooks. It shares tensors and children, but no list or dict."""
    clone = object.__new__(original_class(module))
    for name, value in vars(module).items():
        if isinstance(value, list | set | dict) and type(value).__module__ in _CONTAINERS:
            value = type(value)() if name.startswith("_") and "_hooks" in name else value.copy()
        elif inspect.ismethod(value) and value.__self__ is module:
            value = value.__func__.__get__(clone)
        if name not in ("forward", "_compiled_call_impl"):
            vars(clone)[name] = value
    vars(clone)["training"] = training
    return clone


_CONTAINERS = ("builtins", "collections")
