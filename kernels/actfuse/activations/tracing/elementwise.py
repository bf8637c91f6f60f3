"""Reads an activation out of a trace, as a formula that keeps its constants and its kinks."""

import math
import operator
from typing import Any, NamedTuple

from torch import fx, nn
from torch.nn.parameter import is_lazy

from actfuse import _private
from actfuse.activations.tracing.expression import INPUT, Expression, is_layer, of_layer
from actfuse.activations.tracing.introspection import (
    Unfusable,
    child,
    is_opaque,
    original_class,
    tensor_at,
)
from actfuse.activations.tracing.operations import (
    CONDITIONS,
    DTYPE,
    TEXTS,
    is_in_place,
    operation,
    out_of_place,
)
from actfuse.activations.tracing.tracer import scalar_tensor, trace
from actfuse.activations.tracing.verify import check_activation

_MAX_TEXT = 4000  # shared values are written out at each use, so a text can double at each step

Known = dict[fx.Node, Expression]


class Reading(NamedTuple):
    expression: Expression
    nodes: list[fx.Node]  # those that depend on the input, in order
    setup: list[fx.Node]  # the tensors that it reads, and what it computes from them alone


def read_activation(owner: nn.Module, source: fx.Node) -> Reading | None:
    """The longest elementwise function of `source` whose intermediates have no other use."""
    known, setup = {source: Expression(INPUT)}, Known()
    best = None
    for node in source.graph.nodes:
        if any(arg in known for arg in node.all_input_nodes):
            try:
                expression = _read_node(owner, node, known, setup, check=True)
            except Unfusable:
                break
            known[node] = expression
            earlier = list(known)[:-1]
            closed = all(done.users and known.keys() >= done.users.keys() for done in earlier)
            if closed and operation(node) not in CONDITIONS and expression.text != DTYPE:
                best = Reading(expression, list(known)[1:], list(setup))
    return best


def read_module(module: nn.Module) -> tuple[Expression, bool]:
    """The formula of an elementwise module, and whether it may work in place. It is not checked.

    Raises `Unfusable` for any other module.
    """
    if type(module) is nn.Identity:
        return Expression(INPUT, ("",)), False
    if is_layer(module):
        return of_layer(module), False  # type: ignore[arg-type]
    kind = original_class(module).__name__
    if isinstance(module, nn.Dropout):
        raise Unfusable("it has dropout")
    if is_opaque(module):
        raise Unfusable(f"{kind} is scripted, or has its own __call__")
    if any(is_lazy(p) or p.dim() > 1 for p in module.parameters()):
        raise Unfusable(f"{kind} has a parameter that is neither a scalar nor a vector")
    traced = trace(module, "forward", as_activation=True)
    if traced.has_modes:
        raise Unfusable(f"{kind} computes something else in training mode")
    source, *_, output = nodes = traced.graphs[False].nodes
    known, setup = {source: Expression(INPUT)}, Known()
    for node in nodes:
        if node is not output and any(arg in known for arg in node.all_input_nodes):
            known[node] = _read_node(module, node, known, setup, check=False)
        elif node is not source and node is not output:
            _read_setup(module, node, setup, check=False)
    result = output.args[0]
    if result is not list(known)[-1] or operation(result) in CONDITIONS:
        raise Unfusable("its result is not one float tensor that it computes from its input")
    text, bypassed, settings = known[result]
    writes = any(is_in_place(node) or node.op == "call_module" for node in known)
    return Expression(text, ("", *bypassed), traced.settings + settings), writes


def read_checked_module(module: nn.Module) -> tuple[Expression, bool]:
    """`read_module`, with the formula checked against the module's own results."""
    expression, writes = read_module(module)
    if type(module) is not nn.Identity and not is_layer(module):
        if not expression.is_activation(module):
            raise Unfusable("it is only a scale or a shift")
        check_activation(module, *expression.with_live_tensors(module), own_values=False)
    return expression, writes


def _read_setup(owner: nn.Module, node: fx.Node, setup: Known, check: bool) -> Expression:
    """A node that does not depend on the input."""
    if node in setup:
        return setup[node]
    if node.op == "get_attr":
        expression = Expression(f"{{{_checked_path(owner, str(node.target))}}}")
    elif node.target is scalar_tensor:
        expression = Expression(f"({node.args[0]!r})")
    elif path := _element_path(node):
        _read_setup(owner, node.all_input_nodes[0], setup, check)
        expression = Expression(f"{{{path}}}")
    elif node.op == "placeholder" or is_in_place(node):
        raise Unfusable("it has a second input, or overwrites a tensor of its own")
    else:
        expression = _read_node(owner, node, {}, setup, check)
    setup[node] = expression
    return expression


def _checked_path(owner: nn.Module, path: str) -> str:
    """Only a parameter or a buffer follows the module to another device."""
    parent, _, name = path.rpartition(".")
    module = child(owner, parent)
    tensor = _private.own_parameters(module).get(name, _private.own_buffers(module).get(name))
    if tensor is None or tensor.dim() > 1 or not tensor.is_floating_point():
        raise Unfusable(f"{path} is not a float scalar or vector among its parameters and buffers")
    return path


def _element_path(node: fx.Node) -> str | None:
    """For `self.coefficients[2]`, the path coefficients[2]."""
    if node.target is not operator.getitem:
        return None
    vector: Any = node.args[0]
    is_element = vector.op == "get_attr" and type(node.args[1]) is int
    return f"{vector.target}[{node.args[1]}]" if is_element else None


def _read_node(
    owner: nn.Module, node: fx.Node, known: Known, setup: Known, check: bool
) -> Expression:
    operands = {
        arg: known[arg] if arg in known else _read_setup(owner, arg, setup, check)
        for arg in node.all_input_nodes
    }
    parts = list(operands.values())
    if node.op == "call_module":
        if len(node.args) != 1 or node.kwargs or not parts:
            raise Unfusable(f"it calls {node.target} with more than one tensor")
        read = read_checked_module if check else read_module
        inner, in_place = read(child(owner, str(node.target)))
        inner = inner.under(str(node.target))
        text, parts = inner.text.replace(INPUT, parts[0].text), [*parts, inner]
    else:
        text, in_place = _call_text(owner, node, operands), is_in_place(node)
    if in_place and _is_read_later(node):
        raise Unfusable("it overwrites a tensor that it uses again")
    if len(text) > _MAX_TEXT:
        raise Unfusable("it is too long for a formula")
    bypassed = tuple(dict.fromkeys(path for part in parts for path in part.bypassed))
    settings = {(s.path, s.names): s for part in parts for s in part.settings}
    return Expression(text, bypassed, tuple(settings.values()))


def _is_read_later(node: fx.Node) -> bool:
    """Whether the overwritten tensor is a parameter, or is used again under an older name."""
    target: Any = node.args[0]
    while True:
        if target.op == "get_attr" or any(user > node for user in target.users):
            return True
        earlier = target.args[0] if target.args else None
        may_alias = is_in_place(target) or operation(target) in _MAY_RETURN_ITS_INPUT
        if not (isinstance(earlier, fx.Node) and may_alias):
            return False
        target = earlier


_MAY_RETURN_ITS_INPUT = ("float", "contiguous", "type_as", "to", "getitem")


def _call_text(owner: nn.Module, node: fx.Node, operands: Known) -> str:
    if node.target is getattr and node.args[1] == "dtype":
        return DTYPE
    name = out_of_place(node)
    if name not in TEXTS or (name == "where" and node.op == "call_method"):
        used = node.args[1] if node.target is getattr else name or node.name
        raise Unfusable(f"it uses {used}, which is not an elementwise function that formulas have")
    if name == "prelu":  # a weight for each channel applies to axis 1, not to the last
        weight = node.all_input_nodes[-1]
        if weight.op != "get_attr" or tensor_at(owner, str(weight.target)).numel() != 1:
            raise Unfusable("it uses prelu with a weight for each channel")
    kwargs = {key: value for key, value in node.kwargs.items() if key != "inplace"}
    args, named = fx.map_arg((node.args, kwargs), lambda arg: operands[arg].text)
    try:
        if not all(map(_is_argument, (*node.args, *kwargs.values()))):
            raise TypeError("neither a tensor nor a finite number")
        return f"({TEXTS[name](*args, **named)})"
    except TypeError as error:  # such as alpha, rounding_mode or dim
        raise Unfusable(f"it gives {name} an argument that a formula cannot express") from error


def _is_argument(value: Any) -> bool:
    if type(value) in (int, float):
        return math.isfinite(value)
    return isinstance(value, fx.Node) or value in (None, "none", "tanh")
