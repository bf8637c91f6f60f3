"""Reads an activation out of a trace, as a formula that keeps its constants and its kinks."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn.parameter import is_lazy

from actfuse import _private
from actfuse.activations import list_activations, stored_activation
from actfuse.activations.formula.syntax import parse
from actfuse.activations.formula.tree import FormulaError
from actfuse.children import child, tensor_at
from actfuse.fusing.layers import Setting, Unfusable, is_opaque, joined
from actfuse.fusing.tracing import trace
from actfuse.fusing.verify import same_activation
from actfuse.modules import ActivationLayer

_MAX_TEXT = 4000  # shared values are written out at each use, so a text can double at each step


class Expression(NamedTuple):
    text: str
    param: str | None = None  # the path of the tensor that is the formula's `a`
    bypassed: tuple[str, ...] = ()  # the modules that the text replaces
    settings: tuple[Setting, ...] = ()  # their attributes that the text assumes

    def under(self, path: str) -> "Expression":
        """The same, seen from the parent that holds its module at `path`."""
        return Expression(
            self.text,
            self.param and joined(path, self.param),
            tuple(joined(path, inner) for inner in self.bypassed),
            tuple(setting._replace(path=joined(path, setting.path)) for setting in self.settings),
        )

    def is_activation(self, owner: nn.Module) -> bool:
        """A bare scale or shift, such as LayerScale, is elementwise too, but is no activation."""
        return bool(self.layers(owner) or re.search(r"\w\(|\^|\bx\b.*\bx\b", self.text))

    def layers(self, owner: nn.Module) -> list[ActivationLayer]:
        modules = [child(owner, path) for path in self.bypassed]
        return [module for module in modules if type(module) is ActivationLayer]


def _layer_text(layer: ActivationLayer) -> str:
    name = layer.name
    return f"({name}(x))" if name in list_activations() else f"({name.partition(';')[0]})"


def _clamp(u: str, min: Any = None, max: Any = None) -> str:
    if isinstance(min, str) or isinstance(max, str):
        raise TypeError("a tensor as a bound")
    for name, sign, bound in (("max", "<", min), ("min", ">", max)):
        if bound is not None:
            u = (
                f"where({u} {sign} {bound}, {bound}, {u})"
                if _clamp_slope()
                else f"{name}({u}, {bound})"
            )
    return u


@functools.cache
@torch.inference_mode(False)
@torch.enable_grad()
def _clamp_slope() -> float:
    """At the bound itself, which is 1 or 0 by the release of PyTorch."""
    z = torch.zeros((), device="cpu", requires_grad=True)
    return torch.autograd.grad(z.clamp(min=0), z)[0].item()


def _extreme(name: str) -> Callable[..., str]:
    def text(u: str, other: Any) -> str:  # PyTorch splits the gradient at a tie
        return f"where({u} == {_operand(other)}, ({u} + {other}) / 2, {name}({u}, {other}))"

    return text


def _operand(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("a dimension, where a tensor would make it elementwise")
    return value


def _softplus(u: str, beta: float = 1.0, threshold: float = 20.0) -> str:
    smooth = f"softplus({u})" if beta == 1 else f"softplus({beta} * {u}) / {beta}"
    # From 20 on, the two branches agree to 2e-9.
    return smooth if threshold >= 20 else f"where({beta} * {u} > {threshold}, {u}, {smooth})"


def _elu(u: str, alpha: float = 1.0, scale: float = 1.0) -> str:
    return f"where({u} > 0, {u}, {alpha} * expm1({u} / {scale}))"


_SAME_NAME = (
    *("relu", "selu", "silu", "mish", "tanh", "sigmoid"),
    *("exp", "expm1", "log", "log1p", "sqrt", "abs", "sin", "cos", "atan", "erf"),
)
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "div": "/", "pow": "^"}
_OPERATORS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}

# Keyed by the name of a function of torch, torch.nn.functional or operator, or of a tensor method.
_TEXTS: dict[str, Callable[..., str]] = {
    **{name: lambda u, name=name: f"{name}({u})" for name in _SAME_NAME},
    **{name: lambda u, v, sign=sign: f"{u} {sign} {v}" for name, sign in _OPERATORS.items()},
    **dict.fromkeys(("clamp", "clip"), _clamp),
    **dict.fromkeys(("max", "maximum"), _extreme("max")),
    **dict.fromkeys(("min", "minimum"), _extreme("min")),
    "neg": lambda u: f"-{u}",
    "square": lambda u: f"{u}^2",
    "rsqrt": lambda u: f"1 / sqrt({u})",
    "where": lambda test, u, v: f"where({test[1:-1]}, {u}, {v})",
    "gelu": lambda u, approximate="none": f"gelu{'' if approximate == 'none' else '_tanh'}({u})",
    "leaky_relu": lambda u, negative_slope=0.01: f"where({u} > 0, {u}, {negative_slope} * {u})",
    "prelu": lambda u, weight: f"prelu({u})",
    "elu": lambda u, alpha=1.0: _elu(u, alpha),
    "celu": lambda u, alpha=1.0: _elu(u, alpha, alpha),
    "softplus": _softplus,
    "log_sigmoid": lambda u: f"-softplus(-{u})",
    "softsign": lambda u: f"{u} / (1 + abs({u}))",
    "tanhshrink": lambda u: f"{u} - tanh({u})",
    "hardtanh": lambda u, min_val=-1.0, max_val=1.0: f"min(max({u}, {min_val}), {max_val})",
    "relu6": lambda u: f"min(relu({u}), 6)",
    "hardsigmoid": lambda u: f"min(relu({u} + 3), 6) / 6",
    "hardswish": lambda u: f"{u} * min(relu({u} + 3), 6) / 6",
}
_IN_PLACE = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "truediv"}


def operation(node: fx.Node) -> str:
    """The name of the PyTorch function or tensor method that `node` calls, or ""."""
    if node.op == "call_method":
        return str(node.target)
    home = (getattr(node.target, "__module__", "") or "").partition(".")[0]
    ours = node.op == "call_function" and home in ("torch", "_operator")
    return getattr(node.target, "__name__", "") if ours else ""


def read_activation(owner: nn.Module, source: fx.Node) -> tuple[Expression, list[fx.Node]] | None:
    """The longest elementwise function of `source` whose intermediates have no other use."""
    known = {source: Expression("x")}
    best = None
    for node in source.graph.nodes:
        if any(arg in known for arg in node.all_input_nodes):
            expression = _read_node(owner, node, known)
            if expression is None or len(expression.text) > _MAX_TEXT:
                break
            closed = all(user in known or user is node for done in known for user in done.users)
            closed = closed and all(done.users for done in known)
            known[node] = expression
            if closed and operation(node) not in ("lt", "le", "gt", "ge"):
                best = expression, list(known)[1:]
    return best


def name_for(owner: nn.Module, expression: Expression) -> str:
    """What the ops take for `expression`: the name of a built-in wherever it is one."""
    text = expression.text
    for layer in expression.layers(owner):
        if text == _layer_text(layer):
            return layer.name
    direct = re.fullmatch(r"\(*(\w+)\(x\)+", text)
    if direct and direct[1] in list_activations():
        return direct[1]
    try:
        found = stored_activation(parse(text).text)
    except FormulaError as error:
        raise Unfusable(f"its activation does not fit in a formula ({error.problem})") from error
    same = [name for name in list_activations() if stored_activation(name).kernel is found.kernel]
    return same[0] if same else found.name


def _read_node(
    owner: nn.Module, node: fx.Node, known: dict[fx.Node, Expression]
) -> Expression | None:
    operands = dict(known)
    for arg in node.all_input_nodes:
        if arg.op == "get_attr" and _can_be_a(owner, str(arg.target)):
            operands[arg] = Expression("a", str(arg.target))
        elif arg not in known:
            return None
    parts = [operands[arg] for arg in node.all_input_nodes]
    if node.op == "call_module":
        inner = read_module(child(owner, str(node.target)))
        if inner is None or len(node.args) != 1 or node.kwargs:
            return None
        text, in_place = re.sub(r"\bx\b", parts[0].text, inner[0].text), inner[1]
        parts.append(inner[0].under(str(node.target)))
    else:
        text, in_place = _call_text(owner, node, operands), _is_in_place(node)
    params = {part.param for part in parts} - {None}
    if not text or len(params) > 1 or (in_place and _is_read_later(node)):
        return None
    bypassed = tuple(dict.fromkeys(path for part in parts for path in part.bypassed))
    settings = {(s.path, s.names): s for part in parts for s in part.settings}
    return Expression(text, next(iter(params), None), bypassed, tuple(settings.values()))


def _can_be_a(owner: nn.Module, path: str) -> bool:
    """Only a parameter or a buffer follows the module to another device."""
    parent, _, name = path.rpartition(".")
    module = child(owner, parent)
    tensor = _private.own_parameters(module).get(name, _private.own_buffers(module).get(name))
    return tensor is not None and tensor.dim() <= 1 and tensor.is_floating_point()


def _is_in_place(node: fx.Node) -> bool:
    name = operation(node)
    return name in _IN_PLACE or name.endswith("_") or bool(node.kwargs.get("inplace"))


def _is_read_later(node: fx.Node) -> bool:
    """Whether the overwritten tensor is a parameter, or is used again under an older name."""
    target: Any = node.args[0]
    while True:
        if target.op == "get_attr" or any(user > node for user in target.users):
            return True
        earlier = target.args[0] if target.args else None
        if not (isinstance(earlier, fx.Node) and _is_in_place(target)):
            return False
        target = earlier


def _call_text(owner: nn.Module, node: fx.Node, operands: dict[fx.Node, Expression]) -> str:
    name = _IN_PLACE.get(operation(node), operation(node).removesuffix("_"))
    if name not in _TEXTS or (name == "where" and node.op == "call_method"):
        return ""
    if name == "prelu":  # a weight for each channel applies to axis 1, not to the last
        weight = node.all_input_nodes[-1]
        if weight.op != "get_attr" or tensor_at(owner, str(weight.target)).numel() != 1:
            return ""
    kwargs = {key: value for key, value in node.kwargs.items() if key != "inplace"}
    for value in (*node.args, *kwargs.values()):
        finite = type(value) in (int, float) and math.isfinite(value)  # type: ignore[arg-type]
        if not (finite or isinstance(value, fx.Node | str | None)):
            return ""
    args, named = fx.map_arg((node.args, kwargs), lambda arg: operands[arg].text)
    if name == "pow" and not isinstance(args[0], str):
        args = (f"({args[0]})", *args[1:])
    try:
        return f"({_TEXTS[name](*args, **named)})"
    except TypeError:  # an argument that changes the function: alpha, rounding_mode, out
        return ""


def read_module(module: nn.Module) -> tuple[Expression, bool] | None:
    """If `module` is an elementwise function: its formula, and whether it works in place."""
    if type(module) is nn.Identity:
        return Expression("x", None, ("",)), False
    if type(module) is ActivationLayer:
        param = None if module.weight is None else "weight"
        name = Setting("", ("name",), module.name)
        return Expression(_layer_text(module), param, ("",), (name,)), False
    if isinstance(module, nn.Dropout) or is_opaque(module):
        return None
    if any(is_lazy(p) or p.dim() > 1 for p in module.parameters()):
        return None
    try:
        traced = trace(module, "forward")
        source, *_, output = nodes = traced.graphs[False].nodes
        found = not traced.has_modes and read_activation(module, source)
        calls = [node for node in nodes if node.op.startswith("call")]
        if not found or found[1] != calls or output.args != (calls[-1],):
            return None
        expression = found[0]._replace(
            bypassed=("", *found[0].bypassed), settings=traced.settings + found[0].settings
        )
        if not expression.is_activation(module):
            return None
        if not same_activation(module, name_for(module, expression), expression.param):
            return None
    except Unfusable:
        return None
    writes = any(_is_in_place(node) or node.op == "call_module" for node in source.users)
    return expression, writes


def suggests_mlp(value: Any) -> bool:
    """Whether an attribute of a module suggests that the module is an MLP."""
    if isinstance(value, nn.Module):
        found = read_module(value)
        return found is not None and found[0].is_activation(value)
    builtin = callable(value) and getattr(value, "__name__", "") in _TEXTS
    return builtin and not isinstance(value, torch.Tensor)
