"""Walks a model and says which of its modules hold MLPs. It changes nothing."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import fx, nn

from actfuse import _private
from actfuse.activations.tracing.elementwise import read_checked_module
from actfuse.activations.tracing.expression import Expression
from actfuse.activations.tracing.introspection import (
    Unfusable,
    child,
    hooked,
    is_opaque,
    joined,
    methods_run_by,
    names_used_by,
    original_class,
)
from actfuse.activations.tracing.operations import TEXTS
from actfuse.activations.tracing.tracer import trace
from actfuse.children import global_obstacle
from actfuse.fusing.fused import Fused, Programs
from actfuse.fusing.layers import children_of, looks_linear
from actfuse.fusing.matching import Match, as_linear, build_program, find_matches
from actfuse.fusing.verify import check_program
from actfuse.modules import ActivationLayer, FusedMlp


@dataclass
class Recognised:
    """What one module holds."""

    module: nn.Module
    programs: Programs = field(default_factory=dict)
    matches: list[Match] = field(default_factory=list)  # as in eval mode
    reasons: dict[str, str] = field(default_factory=dict)  # by first layer, or "" for the module
    inlined: list[str] = field(default_factory=list)  # children whose code the programs contain

    def name_of(self, name: str, first: str) -> str:
        """An MLP goes by its module's name, unless that holds several."""
        return name if len(self.matches) + len(self.reasons) == 1 else joined(name, first)


def is_built_fused(module: nn.Module) -> bool:
    """True for a `FusedMlp` that was constructed directly, and still has an `ActivationLayer`."""
    built = isinstance(module, FusedMlp) and not isinstance(module, Fused)
    return built and type(child(module, "act")) is ActivationLayer


def recognise(model: nn.Module) -> Iterator[tuple[str, Recognised]]:
    """Yields the name and the findings of each module that holds an MLP, or seems to."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, found {type(model).__name__}")
    modules = list(model.named_modules())
    results: dict[nn.Module, Recognised] = {}
    for _, module in reversed(modules):  # children first: a parent may join two of them
        results[module] = _recognise(module, results)
    absorbed = {child(r.module, path) for r in results.values() for path in r.inlined}
    for name, module in modules:
        found = results[module]
        if module not in absorbed and (found.matches or found.reasons):
            yield name, found


def _recognise(module: nn.Module, known: dict[nn.Module, Recognised]) -> Recognised:
    found = Recognised(module)
    if is_built_fused(module):
        found.matches.append(Match(FusedMlp._mlp(module), [], Expression(""), "fc2"))  # type: ignore[arg-type]
        return found
    if isinstance(module, FusedMlp) and not isinstance(module, Fused):
        found.reasons[""] = "it is a FusedMlp whose act is not an ActivationLayer"
        return found
    if isinstance(module, nn.ModuleList | nn.ModuleDict | fx.GraphModule | torch.jit.ScriptModule):
        return found
    lists = [name for name, part in module.named_children() if type(part) is nn.ModuleList]
    paths = children_of(module)
    paths += [
        joined(name, key) for name in lists for key in _private.own_modules(child(module, name))
    ]
    layers = [path for path in paths if _is_layer(child(module, path), known)]
    lists = [name for name in lists if any(path.startswith(name + ".") for path in layers)]
    if split := _split_mlp(module, known):
        _try_methods(found, split, [*lists, *split])
        if any(match.mlp.last and match.mlp.first.path.count(".") for match in found.matches):
            return found
        found = Recognised(module)
    if layers:
        problem = _try_methods(found, layers, lists)
        if problem and not found.matches and not found.reasons and _seems_mlp(module, layers):
            found.reasons[""] = problem
    return found


def _is_layer(part: nn.Module | None, known: dict[nn.Module, Recognised]) -> bool:
    return part is not None and looks_linear(part) and not (part in known and known[part].matches)


def _split_mlp(module: nn.Module, known: dict[nn.Module, Recognised]) -> list[str]:
    """Two children that may be the ends of one MLP, as BERT's `intermediate` and `output` are."""
    parts = [
        (name, part)
        for name, part in module.named_children()
        if not (is_opaque(part) or hooked(part))
    ]
    for (name, part), (next_name, next_part) in pairwise(parts):
        first_half, second_half = known.get(part), known.get(next_part)
        if first_half and second_half and len(first_half.matches) == 1 and not second_half.matches:
            match = first_half.matches[0]
            has_linear = any(as_linear(next_part, key) for key, _ in next_part.named_children())
            if match.second_layer is None and not first_half.inlined and has_linear:
                return [name, next_name]
    return []


def _try_methods(found: Recognised, layers: Collection[str], inlined: list[str]) -> str | None:
    """Adds `forward`, or else the methods under it that use `layers`. Returns the last problem."""
    cls, problem = original_class(found.module), None
    roots = {path.partition(".")[0] for path in layers}
    done: set[str] = set()
    for method in methods_run_by(cls, "forward"):
        if method in done or (method != "forward" and roots.isdisjoint(names_used_by(cls, method))):
            continue
        try:
            _add_method(found, method, inlined)
            done.update(methods_run_by(cls, method))
        except Unfusable as error:
            problem = str(error)
    return problem


def _add_method(found: Recognised, method: str, inlined: list[str]) -> None:
    module = found.module
    if method in vars(module):
        raise Unfusable(f"its {method} has been replaced on the instance")
    if obstacle := global_obstacle():
        raise Unfusable(str(obstacle))
    graphs, settings = traced = trace(module, method, inlined)
    matches, reasons = find_matches(module, graphs[False])
    if matches:
        by_mode = {False: matches}
        if traced.has_modes:
            if any(type(child(module, path)) is not nn.ModuleList for path in inlined):
                raise Unfusable("its parts may be in different modes")
            by_mode[True] = find_matches(module, graphs[True])[0]
        if any(len(others) != len(matches) for others in by_mode.values()):
            raise Unfusable(f"{method} computes something else in training mode")
        programs = {
            mode: build_program(module, graphs[mode], by_mode[mode], inlined, settings)
            for mode in by_mode
        }
        # A Sequential needs no numerical check, and may be a whole network that takes other inputs.
        code = [getattr(original_class(module), method)]
        code += [original_class(child(module, path)).forward for path in inlined]
        if any(function is not nn.Sequential.forward for function in code):
            for mode, program in programs.items():
                try:
                    check_program(module, method, program, mode)
                except Unfusable as error:
                    found.reasons |= {match.mlp.first.path: str(error) for match in matches}
                    raise
        found.programs[method] = programs[False], programs.get(True, programs[False])
        found.matches += matches
        found.inlined = inlined
    found.reasons |= reasons
    for match in found.matches:
        found.reasons.pop(match.mlp.first.path, None)


def _seems_mlp(module: nn.Module, layers: list[str]) -> bool:
    used = names_used_by(original_class(module), "forward")
    attributes = [*module.children(), *vars(module).values()]
    named = {"relu", "gelu", "silu", "mish"}.intersection(used)
    return len(layers) >= 2 and bool(named or any(map(_is_activation, attributes)))


def _is_activation(attribute: Any) -> bool:
    if not isinstance(attribute, nn.Module):
        return callable(attribute) and getattr(attribute, "__name__", "") in TEXTS
    try:
        return read_checked_module(attribute)[0].is_activation(attribute)
    except Unfusable:
        return False
