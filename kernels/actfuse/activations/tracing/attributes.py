"""Records the attributes that traced code reads, so that fused calls can check for changes."""

import copy
import enum
import functools
import inspect
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from actfuse.activations.tracing.introspection import Unfusable, child, joined, original_class

STORES = "it stores values as it runs"
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)
_MODULE_ATTRIBUTES = frozenset([*dir(nn.Module), *vars(nn.Module())])


class Setting(NamedTuple):
    """An attribute whose value a trace assumes."""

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


Names = tuple[str, ...]
Settings = dict[tuple[str, Names], Setting]


def _is_constant(value: Any) -> bool:
    """Whether `value` means the same for as long as it compares equal."""
    if type(value) in (tuple, torch.Size):
        return all(map(_is_constant, value))
    if type(value) is FunctionType:  # through a closure it would reach the module, not the copy
        cells = inspect.getclosurevars(value).nonlocals if value.__closure__ else {}
        return not any(isinstance(cell, nn.Module) for cell in cells.values())
    if type(value) is BuiltinFunctionType:
        return isinstance(value.__self__, ModuleType | type | None)
    return type(value) in _CONSTANTS or isinstance(value, enum.Enum)


class Watcher:
    """Records what the traced code reads from the module at `path`."""

    def __init__(self, path: str, settings: Settings, create_proxy: Callable[..., fx.Proxy]):
        self.path, self.settings, self.create_proxy = path, settings, create_proxy

    def note(self, names: Names, value: Any) -> None:
        self.settings[self.path, names] = Setting(self.path, names, value)

    def attribute(self, names: Names, get: Callable[[str], Any]) -> Any:
        try:
            value = get(names[-1])
        except AttributeError:  # `getattr` with a default depends on its staying absent
            self.note(names, None)
            raise
        return self.read(names, value)

    def read(self, names: Names, value: Any) -> Any:
        """What the traced code gets for `value`."""
        if issubclass(type(value), AttributeProxy | _Watched):
            return value
        if isinstance(value, Tensor | fx.Proxy) and len(names) == 1:
            self.note(names, Tensor)
            return self.create_proxy("get_attr", joined(self.path, *names), (), {})
        if _is_constant(value):
            self.note(names, value)
            return value
        if type(value) is functools.partial:
            function = self.read((*names, "func"), value.func)
            # Under Dynamo 2.11 `args` is a list, and an empty one would seem to have changed.
            args = value.args and self.items((*names, "args"), value.args)
            keywords = self.items((*names, "keywords"), value.keywords)
            return functools.partial(function, *args, **keywords)
        if isinstance(value, Tensor) or not hasattr(value, "__dict__"):
            raise self.unwatchable(names)
        return AttributeProxy(self, names, value)

    def items(self, names: Names, container: Any) -> Any:
        if not all(map(_is_constant, container.values() if type(container) is dict else container)):
            raise self.unwatchable(names)
        self.note(names, copy.copy(container))
        return container

    def unwatchable(self, names: Names) -> Unfusable:
        return Unfusable(f"it uses {joined(self.path, *names)}, which could change unnoticed")


class AttributeProxy:
    """Replaces a child that is not traced through or, with `names`, an object such as a config."""

    def __init__(self, watcher: Watcher, names: Names, real: Any) -> None:
        vars(self).update(_watcher=watcher, _names=names, _real=real)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        if not self._names:
            self._watcher.note((), original_class(self._real))
        return type(self._real)

    def __call__(self, *args: Any, **kwargs: Any) -> fx.Proxy:
        if self._names:
            raise self._watcher.unwatchable(self._names)
        return self._watcher.create_proxy("call_module", self._watcher.path, args, kwargs)

    def __bool__(self) -> bool:
        if hasattr(self._real, "__len__") or hasattr(self._real, "__bool__"):
            raise self._watcher.unwatchable(self._names)
        return True

    def __getattr__(self, name: str) -> Any:
        names = (*self._names, name)
        if name == "training":  # a program is chosen by the mode of the fused module alone
            raise self._watcher.unwatchable(names)
        return self._watcher.attribute(names, functools.partial(getattr, self._real))

    def __setattr__(self, name: str, value: Any) -> None:
        raise Unfusable(STORES)


class _Watched(nn.Module):
    def __init_subclass__(cls) -> None:
        """Skips the model's own hook, which would take a copy's class for a new layer."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name in _MODULE_ATTRIBUTES:
            return value
        own, watcher = name in vars(self), vars(self)["_watcher"]
        if not own and hasattr(inspect.getattr_static(type(self), name, None), "__get__"):
            return value  # a method or a property, whose own reads come through here
        if type(value) in (list, dict) and own:  # the copy has its own
            return watcher.items((name,), value)
        if inspect.ismethod(value) and value.__self__ is self:
            watcher.note((name, "__func__"), value.__func__)
            return value
        return watcher.read((name,), value)

    def __getattr__(self, name: str) -> Any:
        return vars(self)["_watcher"].attribute((name,), super().__getattr__)


@functools.cache
def _watched_class(cls: type) -> type:
    return type(cls.__name__, (_Watched, cls), {})


def watch(clone: nn.Module, watcher: Watcher) -> None:
    vars(clone)["_watcher"] = watcher
    clone.__class__ = _watched_class(original_class(clone))
