"""How a module becomes fused: its class is exchanged for a subclass that runs a `Program`.

The object stays, and with it its parameters, hooks, attributes and every reference to it. A
`forward` patched onto the instance would instead keep the old weights through `deepcopy`.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from actfuse import ops
from actfuse.fusing.layers import child, hooked, is_plain, original_class, passes_through
from actfuse.fusing.program import Program
from actfuse.modules import FusedMlp

Programs = dict[str, tuple[Program, Program]]  # for each method: in eval mode, in training mode


class Fused(nn.Module):
    _unfused: type[nn.Module]
    _programs: Programs

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # `type(self)(...)`, as in slicing a Sequential, builds a module of the original class.
        self.__class__ = self._unfused  # type: ignore[assignment]
        type(self).__init__(self, *args, **kwargs)

    def __init_subclass__(cls) -> None:
        """The model's own would take the fused class for a new kind of layer."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        recipe = self._unfused, tuple(self._programs), isinstance(self, FusedMlp)
        return _blank, recipe, self.__getstate__()

    def _get_name(self) -> str:
        return "Fused" + self._unfused.__name__


class FusedWhole(Fused, FusedMlp):
    """A module that is one MLP and nothing else, whatever its children are called."""

    def arguments(self) -> dict[str, Any]:
        return self._programs["forward"][int(self.training)].mlps[0].arguments(self)

    def residual(
        self,
        x: Tensor,
        norm: nn.LayerNorm,
        scale: Tensor | None = None,
        keep: Tensor | None = None,
    ) -> Tensor:
        program = self._programs["forward"][int(self.training)]
        direct = is_plain(x) and not (hooked(self) or hooked(norm) or program.obstacle(self))
        if direct and program.mlps[0].gap(self) is None and _idle_tail(self, program):
            return FusedMlp.residual(self, x, norm, scale, keep)
        y = self(norm(x))
        y = y if scale is None else y * scale
        return x + (y if keep is None else y * keep.to(y.dtype).view(-1, *[1] * (y.dim() - 1)))


def _idle_tail(module: nn.Module, program: Program) -> bool:
    return all(passes_through(child(module, path)) for path in program.tail or ())


def _is_derived(module: nn.Module) -> bool:
    """Whether FSDP or a parametrisation has since put its own class on top, which must stay."""
    return isinstance(module, Fused) and "_unfused" not in vars(type(module))


def install(module: nn.Module, programs: Programs) -> None:
    if _is_derived(module):
        return
    cls = original_class(module)
    own = {*dir(cls), *vars(module), *module._modules, *module._parameters, *module._buffers}
    whole = (
        own.isdisjoint(("residual", "arguments"))
        and list(programs) == ["forward"]
        and all(
            program.tail is not None
            and program.mlps[0].last is not None
            and all(type(child(module, path)) in (nn.Dropout, nn.Identity) for path in program.tail)
            for program in programs["forward"]
        )
    )
    module.__class__ = _subclass(cls, tuple(programs), whole)
    vars(module)["_programs"] = programs


def uninstall(module: nn.Module) -> None:
    if isinstance(module, Fused) and not _is_derived(module):
        module.__class__ = original_class(module)
        vars(module).pop("_programs", None)


def _blank(cls: type, methods: tuple[str, ...], whole: bool) -> nn.Module:
    return object.__new__(_subclass(cls, methods, whole))


@functools.cache
def _subclass(cls: type, methods: tuple[str, ...], whole: bool) -> type[nn.Module]:
    # It keeps the name: transformers and FSDP find layers, and save architectures, by class name.
    members = {name: _fused_method(cls, name) for name in methods}
    members |= {"_unfused": cls, "__module__": cls.__module__}  # type: ignore[dict-item]
    return type(cls.__name__, (FusedWhole if whole else Fused, cls), members)


def _fused_method(cls: type, name: str) -> Callable[..., Any]:
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        original = getattr(cls, name)
        if not isinstance(self, Fused):  # a wrapper has kept the method, and `fuse` since left it
            return original(self, *args, **kwargs)
        program = self._programs[name][int(self.training)]
        inputs: list[Any] = [*args, *(kwargs.get(key) for key in program.inputs[len(args) :])]
        if len(args) + len(kwargs) == len(inputs) and program.accepts(inputs):
            problem = program.obstacle(self)
            if problem is None:
                return program.run(self, inputs, ops)
            # A hook asks to see the layers run, and often for one call only.
            if not problem.endswith("has hooks") and not torch.compiler.is_compiling():
                advice = "call actfuse.fuse again"
                warnings.warn(f"{self._get_name()} runs unfused: {problem}; {advice}", stacklevel=2)
        return original(self, *args, **kwargs)

    return functools.wraps(getattr(cls, name))(method)
