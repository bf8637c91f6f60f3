"""Finds the MLPs in a trace, and turns the trace into a `Program` around them."""

import operator
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from torch import fx, nn
from torch.nn.parameter import is_lazy

from actfuse import _private
from actfuse.activations.tracing.attributes import Setting
from actfuse.activations.tracing.elementwise import Reading, read_activation
from actfuse.activations.tracing.expression import Expression
from actfuse.activations.tracing.introspection import (
    Unfusable,
    child,
    is_opaque,
    original_class,
    tensor_at,
)
from actfuse.activations.tracing.operations import operation
from actfuse.activations.tracing.tracer import trace
from actfuse.children import Linear, Mlp
from actfuse.fusing.layers import children_of, looks_linear
from actfuse.fusing.program import Bypassed, EagerActivation, Program, Ref, Step
from actfuse.fusing.verify import same_linear_map

_RESHAPING = {"size", "view", "reshape", "getitem", "add"}  # `add` joins tuples of sizes
_ATTENTION = {"view", "reshape", "unflatten", "permute", "transpose", "matmul", "softmax"}


class Match(NamedTuple):
    mlp: Mlp
    nodes: list[fx.Node]  # the nodes that the MLP replaces, in order
    activation: Expression
    second_layer: str | None  # the second layer, even if it cannot be fused
    setup: tuple[fx.Node, ...] = ()  # what the activation computes from its parameters alone


def as_linear(owner: nn.Module, path: str) -> Linear | None:
    """The layer at `path`, if its code is that of a Linear with the weight either way round."""
    layer = child(owner, path)
    kind = type(layer)
    if is_opaque(layer) or not {"weight", "bias"} <= set(_private.own_parameters(layer)):
        return None
    if is_lazy(layer.weight):
        return None
    if isinstance(layer, nn.Linear):
        return Linear(path, kind, False) if kind.forward is nn.Linear.forward else None
    if layer.weight is None or layer.weight.dim() != 2:
        return None
    try:
        traced = trace(layer, "forward")
    except Unfusable:
        return None
    calls = [node for node in traced.graphs[False].nodes if node.op.startswith("call")]
    arithmetic = [operation(node) for node in calls if operation(node) not in _RESHAPING]
    if not traced.has_modes and arithmetic == ["addmm"] and same_linear_map(layer):
        return Linear(path, kind, True)
    return None


def _is_simple_call(node: Any) -> bool:
    if not isinstance(node, fx.Node) or node.op != "call_module":
        return False
    return len(node.args) == 1 and isinstance(node.args[0], fx.Node) and not node.kwargs


def _linear_at(owner: nn.Module, node: Any) -> Linear | None:
    return as_linear(owner, str(node.target)) if _is_simple_call(node) else None


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _packed_halves(node: fx.Node) -> list[fx.Node] | None:
    """The two halves of `node` along its last axis, if it is only ever used as those."""
    chunk = _only_user(node)
    if chunk is None or operation(chunk) != "chunk":
        return None
    given = dict(zip(("chunks", "dim"), chunk.args[1:], strict=False)) | chunk.kwargs
    halves = {user.args[1]: user for user in chunk.users if user.target is operator.getitem}
    if given != {"chunks": 2, "dim": -1} or len(chunk.users) != 2 or set(halves) != {0, 1}:
        return None
    return [halves[0], halves[1]]


def _gate_partner(hidden: fx.Node) -> tuple[fx.Node, Any] | None:
    """For `hidden * up`: the multiplication and `up`, if neither factor has another use."""
    product = _only_user(hidden)
    if product is None or operation(product) != "mul" or len(product.all_input_nodes) != 2:
        return None
    other = next(arg for arg in product.all_input_nodes if arg is not hidden)
    return (product, other) if _only_user(other) is product else None


def _match_first_layer(owner: nn.Module, node: fx.Node, first: Linear) -> Match | None:
    """Matches the first layer, the activation and any gate."""
    halves = _packed_halves(node)
    for half, source in enumerate(halves or [node]):
        found = read_activation(owner, source)
        if found is None or not found.expression.is_activation(owner):
            continue
        expression, nodes = found.expression, [node, *found.nodes]
        act, param = expression.with_live_tensors(owner)
        mlp = Mlp(first, act, param, eager_act=_eager_activation(source, found))
        gate = _gate_partner(nodes[-1])
        if halves:
            if gate is None or gate[1] is not halves[1 - half]:
                continue
            mlp, nodes = replace(mlp, half=half), [*nodes, *node.users, *halves, gate[0]]
        elif gate and (up := _linear_at(owner, gate[1])) and gate[1].args == node.args:
            (w, b), (w_up, b_up) = first.tensors(owner), up.tensors(owner)
            if w.shape == w_up.shape and (b is None) == (b_up is None):
                mlp, nodes = replace(mlp, up=up), [*nodes, *gate]
        width = len(first.tensors(owner)[0]) // (2 if halves else 1)
        if all(tensor_at(owner, path).numel() in (1, width) for path in expression.tensors):
            return Match(mlp, sorted(nodes), expression, None, tuple(found.setup))
    return None


def _eager_activation(source: fx.Node, reading: Reading) -> EagerActivation:
    refs, steps = {source: Ref(0)}, []
    for node in (*reading.setup, *reading.nodes):
        args, kwargs = _plain(node.args, refs), _plain(node.kwargs, refs)
        steps.append(Step(node.op, node.target, args, kwargs, frees=()))
        refs[node] = Ref(len(refs))
    return EagerActivation(tuple(steps))


def _extend_to_second_layer(owner: nn.Module, match: Match, taken: Collection[fx.Node]) -> Match:
    """Extends `match` along a chain of modules to a second Linear, if there is one."""
    chain: list[fx.Node] = []
    node = _only_user(match.nodes[-1])
    while node is not None and _is_simple_call(node) and node not in taken:
        if last := _linear_at(owner, node):
            between = tuple(str(link.target) for link in chain)
            mlp = replace(match.mlp, between=between, last=last)
            whole = match._replace(mlp=mlp, nodes=[*match.nodes, *chain, node])
            return whole if _are_consecutive(whole) else match
        if looks_linear(child(owner, str(node.target))):
            break
        chain.append(node)
        node = _only_user(node)
    return match


def _are_consecutive(match: Match) -> bool:
    """Merging nodes must not move them past one that draws random numbers or writes in place."""
    nodes = match.nodes
    calls = [n for n in nodes[0].graph.nodes if n.op != "get_attr" and n not in match.setup]
    start = calls.index(nodes[0])
    return calls[start : start + len(nodes)] == nodes


def _nodes_to_next_linear(owner: nn.Module, start: fx.Node) -> list[fx.Node]:
    """The nodes from `start` to the next layer that looks linear, or [] if there is no such way."""
    route = [start]
    for node in start.graph.nodes:
        if any(arg in route for arg in node.all_input_nodes) and operation(node) not in _ATTENTION:
            route.append(node)
            if node.op == "call_module" and looks_linear(child(owner, str(node.target))):
                return route[1:]
    return []


def find_matches(owner: nn.Module, graph: fx.Graph) -> tuple[list[Match], dict[str, str]]:
    """The MLPs in `graph`, and the reason for each near miss, by the path of its first layer."""
    matches: list[Match] = []
    reasons = {}
    taken: set[fx.Node] = set()
    # From the end, so that of three layers the first becomes `linear_act` and the others `mlp`.
    for node in reversed(graph.nodes):
        if node.op != "call_module" or not looks_linear(child(owner, node.target)):
            continue
        first = _linear_at(owner, node)
        try:
            match = first and _match_first_layer(owner, node, first)
        except Unfusable as error:
            reasons[node.target] = f"its activation cannot be fused: {error}"
            continue
        route = _nodes_to_next_linear(owner, match.nodes[-1] if match else node)
        if match and _are_consecutive(match) and not taken.intersection(match.nodes):
            match = _extend_to_second_layer(owner, match, taken)
            if route or match.nodes[0].args[0].op == "placeholder":  # type: ignore[union-attr]
                matches.insert(
                    0, match._replace(second_layer=str(route[-1].target) if route else None)
                )
                taken.update(match.nodes)
        elif route and (reason := _why_not(owner, node, first, route)):
            reasons[node.target] = reason
    layers = {str(node.target) for node in taken}
    return matches, {path: reason for path, reason in reasons.items() if path not in layers}


def _why_not(owner: nn.Module, node: fx.Node, first: Linear | None, route: list[fx.Node]) -> str:
    def describe(step: fx.Node) -> str:
        if step.op != "call_module":
            return operation(step) or step.name
        return f"{step.target} ({original_class(child(owner, str(step.target))).__name__})"

    idle = (nn.Dropout, nn.Identity)
    between = [
        step
        for step in route[:-1]
        if step.op != "call_module" or not isinstance(child(owner, str(step.target)), idle)
    ]
    if first is None:
        found = read_activation(owner, (_packed_halves(node) or [node])[0])
        activated = found and found.expression.is_activation(owner)
        return f"{describe(node)} is not a plain Linear" if activated else ""
    if not between or operation(between[0]) in ("add", "iadd", "mul"):
        return ""  # a low-rank pair, a residual, or the other factor of a gate
    return f"{describe(between[0])} after {node.target} is not an activation that can be fused"


def build_program(
    owner: nn.Module,
    graph: fx.Graph,
    matches: list[Match],
    inlined: Collection[str],
    settings: tuple[Setting, ...],
) -> Program:
    ends = {match.nodes[-1]: match for match in matches}
    merged = {node for match in matches for node in match.nodes}
    # The formula repeats its setup, so that is dropped unless something else uses it.
    for node in sorted({node for match in matches for node in match.setup}, reverse=True):
        if merged.issuperset(node.users):
            merged.add(node)
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    refs = {node: Ref(index) for index, node in enumerate(inputs)}
    steps: list[tuple[str, Any, Any, Any]] = []
    last_use: dict[int, int] = {}
    for node in graph.nodes:
        if node in refs or (node in merged and node not in ends):
            continue
        call = ends[node].nodes[0] if node in ends else node
        kind, target = ("mlp", ends[node].mlp) if node in ends else (node.op, node.target)
        last_use |= {refs[arg].index: len(steps) for arg in call.all_input_nodes}
        steps.append((kind, target, _plain(call.args, refs), _plain(call.kwargs, refs)))
        refs[node] = Ref(len(refs))
    frees = [tuple(i for i, last in last_use.items() if last == n) for n in range(len(steps))]
    activations = [match.activation for match in matches]
    paths = dict.fromkeys(["", *inlined, *(path for act in activations for path in act.bypassed)])
    watched = [*settings, *(setting for act in activations for setting in act.settings)]
    return Program(
        tuple(str(node.target) for node in inputs),
        tuple(Step(*step, free) for step, free in zip(steps, frees, strict=True)),
        tuple(match.mlp for match in matches),
        tuple(_bypassed(owner, path) for path in paths),
        tuple({(setting.path, setting.names): setting for setting in watched}.values()),
        _tail(steps) if len(inputs) == 1 else None,
    )


def _tail(steps: list[tuple[Any, ...]]) -> tuple[str, ...] | None:
    kinds = ["mlp", *["call_module"] * (len(steps) - 2), "output"]
    chain: list[Any] = [(kind, (Ref(index),), {}) for index, kind in enumerate(kinds)]
    chained = chain == [(kind, args, kwargs) for kind, _, args, kwargs in steps]
    return tuple(step[1] for step in steps[1:-1]) if chained else None


def _plain(value: Any, refs: dict[fx.Node, Ref]) -> Any:
    """`value` with references for its nodes, in place of torch.fx's own containers."""
    if isinstance(value, fx.Node):
        return refs[value]
    if isinstance(value, slice):
        return slice(*_plain((value.start, value.stop, value.step), refs))
    if isinstance(value, dict):
        return {key: _plain(item, refs) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, refs) for item in value]
    return tuple(_plain(item, refs) for item in value) if isinstance(value, tuple) else value


def _bypassed(owner: nn.Module, path: str) -> Bypassed:
    module = child(owner, path)
    kind = original_class(module) if path else None
    return Bypassed(path, kind, children_of(module))
