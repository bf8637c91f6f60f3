"""How a module becomes fused: its class is exchanged for a subclass that runs a `Program`.

The object stays, and with it its parameters, hooks, attributes and every reference to it. A
`forward` patched onto the instance would instead keep the old weights through `deepcopy`.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from actfuse import _private, ops
from actfuse.activations.tracing.introspection import child, original_class
from actfuse.children import Mlp, passes_through
from actfuse.fusing.program import Program
from actfuse.modules import FusedMlp, NotScriptable

Programs = dict[str, tuple[Program, Program]]  # for each method: in eval mode, in training mode


class Fused(NotScriptable, nn.Module):
    _unfused: type[nn.Module]
    _programs: Programs

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # `type(self)(...)`, as in slicing a Sequential, builds a module of the original class.
        self.__class__ = self._unfused  # type: ignore[assignment]
        type(self).__init__(self, *args, **kwargs)

    def __init_subclass__(cls) -> None:
        """Skips the model's own hook, which would take the fused class for a new layer."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        recipe = self._unfused, tuple(self._programs), isinstance(self, FusedMlp)
        return _blank, recipe, self.__getstate__()

    def _get_name(self) -> str:
        return "Fused" + self._unfused.__name__


class FusedSingleMlp(Fused, FusedMlp):
    """A module that is one MLP and nothing else, whatever its children are called."""

    def _as_one_op(self) -> Mlp | None:
        program = self._programs["forward"][int(self.training)]
        (mlp,) = program.mlps
        tail_is_identity = all(passes_through(child(self, path)) for path in program.tail or ())
        fits = not program.obstacle(self) and mlp.fuses_last(self) and tail_is_identity
        return mlp if fits else None


def _is_derived(module: nn.Module) -> bool:
    """True if FSDP or a parametrisation has since subclassed the fused class. That must stay."""
    return isinstance(module, Fused) and "_unfused" not in vars(type(module))


def install(module: nn.Module, programs: Programs) -> None:
    if _is_derived(module):
        return
    cls = original_class(module)
    own = {
        *dir(cls),
        *vars(module),
        *_private.own_modules(module),
        *_private.own_parameters(module),
        *_private.own_buffers(module),
    }
    single_mlp = (
        own.isdisjoint(("residual", "_as_one_op"))
        and list(programs) == ["forward"]
        and all(
            program.tail is not None
            and program.mlps[0].last is not None
            and all(type(child(module, path)) in (nn.Dropout, nn.Identity) for path in program.tail)
            for program in programs["forward"]
        )
    )
    module.__class__ = _subclass(cls, tuple(programs), single_mlp)
    vars(module)["_programs"] = programs


def uninstall(module: nn.Module) -> None:
    if isinstance(module, Fused) and not _is_derived(module):
        module.__class__ = original_class(module)
        vars(module).pop("_programs", None)


def _blank(cls: type, methods: tuple[str, ...], single_mlp: bool) -> nn.Module:
    return object.__new__(_subclass(cls, methods, single_mlp))


@functools.cache
def _subclass(cls: type, methods: tuple[str, ...], single_mlp: bool) -> type[nn.Module]:
    # It keeps the name: transformers and FSDP find layers, and save architectures, by class name.
    members = {name: _fused_method(cls, name) for name in methods}
    members |= {"_unfused": cls, "__module__": cls.__module__}  # type: ignore[dict-item]
    return type(cls.__name__, (FusedSingleMlp if single_mlp else Fused, cls), members)


def _fused_method(cls: type, name: str) -> Callable[..., Any]:
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        original = getattr(cls, name)
        if not isinstance(self, Fused):  # a wrapper kept this method, but the module is unfused
            return original(self, *args, **kwargs)
        program = self._programs[name][int(self.training)]
        inputs: list[Any] = [*args, *(kwargs.get(key) for key in program.inputs[len(args) :])]
        if len(args) + len(kwargs) == len(inputs) and program.accepts(inputs):
            problem = program.obstacle(self)
            if problem is None:
                return program.run(self, inputs, ops)
            problem.warn(f"Fused{cls.__name__}", "; call actfuse.fuse again")
        return original(self, *args, **kwargs)

    return functools.wraps(getattr(cls, name))(method)
