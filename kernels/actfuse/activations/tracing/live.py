"""A module as an op's activation: its formula, with the module's own tensors as the parameters."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from actfuse._private import constant_for_dynamo
from actfuse.activations.tracing.code import read_unhooked, refusing
from actfuse.activations.tracing.expression import Expression, ParamPaths, params_at
from actfuse.activations.tracing.introspection import child, hooked
from actfuse.activations.tracing.verify import check_activation


class _Reading(NamedTuple):
    expression: Expression
    parts: list[Any]  # what `_parts` gave when it was read
    act: str
    paths: ParamPaths


_readings: "weakref.WeakKeyDictionary[nn.Module, _Reading]" = weakref.WeakKeyDictionary()


def live_module(module: nn.Module, param: Any) -> tuple[str, Any]:
    """`act` and `param` for an op. The text does not change as the module's tensors are trained."""
    act, names, paths = _formula_and_paths(module)
    own = params_at(module, dict(zip(names, paths, strict=True)) if names else (*paths, None)[0])
    if not isinstance(param, Mapping):
        return act, own if param is None else param
    if isinstance(own, dict):
        return act, {**own, **param}
    return act, next(iter(param.values())) if len(param) == 1 else param


@constant_for_dynamo
def _formula_and_paths(module: nn.Module) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    """The text, the parameters' names if there are several, and their paths."""
    reading = _readings.get(module)
    if reading is None or not _is_current(reading, module):
        with refusing(module):
            expression = read_unhooked(module)
            act, paths = expression.with_live_tensors(module)
            check_activation(module, act, paths, own_values=False)
        reading = _readings[module] = _Reading(expression, _parts(expression, module), act, paths)
    if isinstance(reading.paths, dict):
        return reading.act, tuple(reading.paths), tuple(reading.paths.values())
    return reading.act, (), (reading.paths,) if reading.paths else ()


def _is_current(reading: _Reading, module: nn.Module) -> bool:
    return _parts(reading.expression, module) == reading.parts and all(
        setting.holds(module) for setting in reading.expression.settings
    )


def _parts(expression: Expression, module: nn.Module) -> list[Any]:
    """Changes if a module that the formula replaces is exchanged, hooked or given a child."""
    parts = [child(module, path) for path in expression.bypassed]
    return [
        None if part is None else (type(part), hooked(part), len(list(part.children())))
        for part in parts
    ]
