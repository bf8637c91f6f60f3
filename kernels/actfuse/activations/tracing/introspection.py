"""What can be learned about one module without running it."""

import functools
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from actfuse import _private


class Unfusable(Exception):
    """Code cannot be traced or fused. The message is the reason, for the user."""


def joined(*paths: str) -> str:
    return ".".join(path for path in paths if path)


def original_class(module: nn.Module) -> Any:
    """The class that `module` had before it was fused."""
    return getattr(type(module), "_unfused", type(module))


def child(module: Any, path: str) -> Any:
    """The submodule at a dotted path, `module` itself for "", or None if there is none."""
    if "." not in path:
        return _private.own_modules(module).get(path) if path else module
    for name in path.split("."):
        module = None if module is None else _private.own_modules(module).get(name)
    return module


def tensor_at(module: nn.Module, path: str) -> Tensor:
    """The tensor at a dotted path, or with a final [2] an element of it."""
    parent, _, name = path.rpartition(".")
    if name.endswith("]"):
        name, _, index = name[:-1].partition("[")
        return getattr(child(module, parent), name)[int(index)]
    return getattr(child(module, parent), name)


def hooked(module: Any) -> bool:
    """Whether calling `module` does more than run its class's `forward`."""
    return _private.has_hooks(module) or "forward" in module.__dict__


def is_opaque(module: nn.Module) -> bool:
    """Whether its class's `forward` is not all that a call runs, or is not Python."""
    scripted = isinstance(module, torch.jit.ScriptModule)
    return scripted or type(module).__call__ is not nn.Module.__call__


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
