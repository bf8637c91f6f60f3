"""From a parsed tree to a sympy expression in which the common unstable forms are gone.

Each rule is an identity. They run as the expression is built, so each sees rewritten operands.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import sympy

from actfuse.activations.builtin import BUILT_IN
from actfuse.activations.formula.definitions import DEFINITIONS, DERIVED
from actfuse.activations.formula.precise import constant
from actfuse.activations.formula.symbols import (
    HALF,
    ONE,
    PARAMS,
    ZERO,
    Expr,
    X,
    call,
    name_of,
    number,
    power,
    where,
)
from actfuse.activations.formula.syntax import definition, parse
from actfuse.activations.formula.tree import (
    FLOAT32_MAX,
    MAX_PARTS,
    Formula,
    Node,
    has_param,
    refuse,
)

_ROOT2 = number(math.sqrt(2))
_MAX_WHOLE_POWER = 1000

# Stable forms of f(u) + c, by the f and c for which that sum loses digits.
_SUMS: dict[tuple[str, Expr], Callable[[Expr], Expr]] = {
    ("exp", -ONE): lambda u: call("expm1", u),
    ("tanh", ONE): lambda u: 2 * call("sigmoid", 2 * u),
    ("tanh", -ONE): lambda u: -2 * call("sigmoid", -2 * u),
    ("sigmoid", -ONE): lambda u: -call("sigmoid", -u),
    ("sigmoid", -HALF): lambda u: _tanh(u / 2) / 2,
    ("erf", ONE): lambda u: 2 * call("normal_cdf", _ROOT2 * u),
    ("erf", -ONE): lambda u: -2 * call("normal_cdf", -_ROOT2 * u),
    ("normal_cdf", -ONE): lambda u: -call("normal_cdf", -u),
    ("cosh", -ONE): lambda u: 2 * call("sinh", u / 2) ** 2,
    ("cos", -ONE): lambda u: -2 * call("sin", u / 2) ** 2,
}


def stable_form(formula: Formula) -> Expr:
    return _recognise(_convert(formula), is_whole=True)


def same_built_in(value: Expr, param_count: int) -> str | None:
    """The built-in that a stable form is, if any."""
    if param_count == 0:
        return (
            "identity"
            if value == X
            else next(filter(lambda n: value == call(n, X), BUILT_IN), None)
        )
    if param_count > 1 or _is_larger(value, 40):
        return None
    return _patterns_with_param().get(_signature(value))


def _convert(formula: Formula) -> Expr:
    params = dict(zip(formula.params, PARAMS, strict=False))
    return _Scope(formula, X, params).convert(formula.tree)


@dataclass(frozen=True)
class _Scope:
    """What x and the parameters stand for: in a function's definition, the call's arguments."""

    formula: Formula
    x: Expr
    params: dict[str, Expr]
    call_at: int | None = None  # in a definition, errors point at the call

    def place(self, node: Node) -> int:
        return node.at if self.call_at is None else self.call_at

    def refuse(self, node: Node, problem: str) -> NoReturn:
        refuse(self.formula.typed, self.place(node), problem)

    def convert(self, node: Node) -> Expr:
        if node.op in ("x", "param"):
            return self.x if node.op == "x" else self.params[node.name]
        if node.op == "where":
            test, then, otherwise = node.args
            expr = self.choice(test, self.convert(then), self.convert(otherwise))
        else:
            expr = self.operation(node, [self.convert(arg) for arg in node.args])
        self.limit_size(node, expr)
        numbers = expr.atoms(sympy.Rational)
        if any(abs(value.p) > int(FLOAT32_MAX) * value.q for value in numbers):
            self.refuse(node, "the constants here multiply to more than float32 holds")
        # Exact fractions would double their digits with each squaring.
        return expr.xreplace({value: number(value) for value in numbers if value.q > 10**60})

    def limit_size(self, node: Node, expr: Expr) -> None:
        """A rule may repeat an operand, and so double an expression at each level."""
        if _is_larger(expr, MAX_PARTS):
            self.refuse(node, f"this has over {MAX_PARTS:,} parts in its stable form")

    def operation(self, node: Node, args: list[Expr]) -> Expr:
        if all(arg.is_Number for arg in args):
            leaves = tuple(Node("number", value=float(arg)) for arg in args)
            return number(constant(replace(node, args=leaves, at=self.place(node)), self.formula))
        if node.op in DERIVED and (node.op not in BUILT_IN or args[1:]):
            body = definition(node.op, len(args))
            params = {name: number(default) for name, default in body.params.items()}
            params.update(zip(body.params, args[1:], strict=False))
            return _Scope(self.formula, args[0], params, self.place(node)).convert(body.tree)
        if node.op == "^" and args[0].is_Number and args[0] <= 0:
            self.refuse(node, "a base must be positive if its exponent varies")
        if node.op == "^" and args[1].is_Integer and abs(args[1]) > _MAX_WHOLE_POWER:
            self.refuse(node.args[1], f"an exponent may be at most {_MAX_WHOLE_POWER:,}")
        return _apply(node.op, args)

    def choice(self, test: Node, then: Expr, otherwise: Expr) -> Expr:
        if test.op in ("and", "or"):
            result = then if test.op == "and" else otherwise
            for part in reversed(test.args):
                branches = (result, otherwise) if test.op == "and" else (then, result)
                result = self.choice(part, *branches)
                self.limit_size(test, result)
            return result
        left, right = map(self.convert, test.args)
        if test.op in (">", "<="):
            left, right = right, left
        if test.op in (">=", "<=", "!="):
            then, otherwise = otherwise, then
        equality = test.op in ("==", "!=")
        if left.is_Number and right.is_Number:
            return then if (left == right if equality else left < right) else otherwise
        return where(call("equal" if equality else "less", left, right), then, otherwise)


def _is_larger(expr: Expr, parts: int) -> bool:
    return any(True for _ in itertools.islice(sympy.preorder_traversal(expr), parts, None))


def _apply(op: str, args: list[Expr]) -> Expr:
    u = args[0]
    if op == "+":
        return _sum(sympy.Add(*args))
    if op == "*":
        return _product(sympy.Mul(*args))
    if op == "neg":
        return -u
    if op == "inv":
        return _product(1 / u)
    if op == "^":
        if u.is_Number:
            return _exp(args[1] * number(math.log(u)))
        return _exp(u.args[0] * args[1]) if name_of(u) == "exp" else _product(power(u, args[1]))
    if op in ("log", "log1p"):
        return _log(u if op == "log" else u + 1)
    if op in ("min", "max"):
        first, second = sorted(args, key=lambda arg: arg.is_Number)  # a tie picks `second`
        return call("relu", first) if (op, second) == ("max", ZERO) else call(op, first, second)
    if op in ("tanh", "erf", "atan", "sigmoid") and u.has(*PARAMS):
        return call(op, _capped(u))
    return u if op == "identity" else call(op, u)


def _capped(u: Expr) -> Expr:
    """Caps e^v inside a saturating function, where e^v = inf would make the derivative NaN."""
    varying = [factor for factor in sympy.Mul.make_args(u) if factor.has(X) and factor != X]
    if len(varying) != 1 or name_of(varying[0]) != "exp":  # another factor may undo the growth
        return u
    return u / varying[0] * _exp(call("min", varying[0].args[0], number(40)))


def _exp(u: Expr) -> Expr:
    return number(math.exp(min(u, 100))) if u.is_Number else call("exp", u)  # e^100 is refused


def _tanh(u: Expr) -> Expr:
    return -call("tanh", -u) if u.could_extract_minus_sign() else call("tanh", u)


def _sum(expr: Expr) -> Expr:
    """Applies `_SUMS` to any two terms k * f(u) and k * c."""
    terms = sympy.Add.make_args(expr)
    for term in terms:
        for factor in sympy.Mul.make_args(term):
            for (name, offset), merged in _SUMS.items():
                if name == name_of(factor) and (scale := term / factor) * offset in terms:
                    rest = [other for other in terms if other not in (term, scale * offset)]
                    return _sum(sympy.Add(*rest, _product(scale * merged(factor.args[0]))))
    return expr


def _two_exponentials(expr: Expr) -> tuple[Expr, Expr, Expr, Expr] | None:
    """(c, u, d, v) if `expr` is c e^u + d e^v. A plain number is the second term, with v = 0."""
    if not expr.is_Add or len(expr.args) != 2:
        return None
    terms = sorted((term.as_coeff_Mul() for term in expr.args), key=lambda term: term[1] == 1)
    if any(rest != 1 and name_of(rest) != "exp" for _, rest in terms):
        return None
    (c, first), (d, second) = terms
    return c, first.args[0], d, ZERO if second == 1 else second.args[0]


def _log(u: Expr) -> Expr:
    pair = _two_exponentials(u)
    if pair and pair[0] > 0 and pair[2] > 0:
        c, first, d, second = pair
        gap = first - second + number(math.log(c / d))
        return second + number(math.log(d)) + call("softplus", gap)
    if name_of(u) == "exp":
        return u.args[0]
    if name_of(u) == "sigmoid":
        return -call("softplus", -u.args[0])
    if name_of(u) == "cosh":  # log(1 + 2 sinh(v / 2)^2), until that is |v| - log(2) in float64
        v, size = u.args[0], call("abs", u.args[0])
        near = call("log1p", 2 * call("sinh", v / 2) ** 2)
        return where(call("less", size, number(20)), near, size - number(math.log(2)))
    return call("log1p", u - 1) if u.as_coeff_Add()[0] == 1 else call("log", u)


def _product(expr: Expr) -> Expr:
    """Turns divisions by sums of exponentials into sigmoids, and merges e^u factors in."""
    exponent, rest = ZERO, ONE
    for factor in sympy.Mul.make_args(expr):
        base, n = factor.as_base_exp()
        pair = _two_exponentials(base) if n < 0 else None
        if name_of(base) == "exp":
            exponent += n * base.args[0]
        elif pair and pair[0] * pair[2] > 0:
            c, u, d, v = pair
            rest *= (call("sigmoid", v - u - number(math.log(c / d))) / d) ** -n
            exponent += n * v
        else:
            rest *= factor
    for factor in sympy.Mul.make_args(rest):
        gate, n = factor.as_base_exp()
        if name_of(gate) == "sigmoid" and n > 0:
            exponent, rest = _absorb(gate, int(n), exponent, rest)
    return rest * _exp(exponent)


def _absorb(gate: Expr, n: int, exponent: Expr, rest: Expr) -> tuple[Expr, Expr]:
    """e^-w sigmoid(w) = sigmoid(-w) and (e^-w - 1) sigmoid(w) = -tanh(w / 2)."""
    w = gate.args[0]
    for k in range(1, min(n, 4) + 1):
        if (exponent + k * w).is_Number:
            return exponent + k * w, rest * (call("sigmoid", -w) / gate) ** k
    for factor in sympy.Mul.make_args(rest):
        pair = (ONE, factor.args[0], -ONE, ZERO) if name_of(factor) == "expm1" else None
        pair = pair or _two_exponentials(factor)
        if pair and pair[0] == -pair[2]:
            for c, u, v in (pair[0], pair[1], pair[3]), (pair[2], pair[3], pair[1]):
                if u - v + w == 0:
                    return exponent + v, rest / factor / gate * c * _tanh(-w / 2)
    return exponent, rest


def _signature(expr: Expr) -> Any:
    """Equal for expressions that differ in a polynomial's grouping or past float32's digits."""
    if expr.is_Number:
        return f"{float(expr):.6e}"
    if expr.is_Mul and sympy.count_ops(expr) < 8 and all(map(_is_low_degree, expr.args)):
        expr = sympy.expand_mul(expr)
    parts = [_signature(arg) for arg in expr.args]
    if expr.is_Mul:
        parts = [part for part in parts if part != _signature(ONE)]  # sqrt(2) / sqrt(2), rounded
    if expr.is_Add or expr.is_Mul:
        parts.sort(key=str)
        if len(parts) == 1:
            return parts[0]
    return (type(expr).__name__, *parts) if parts else str(expr)


def _is_low_degree(expr: Expr) -> bool:
    if expr.is_Pow:
        return expr.base == X and expr.exp > 0
    return not name_of(expr) and all(map(_is_low_degree, expr.args))


@functools.cache
def _patterns() -> dict[Any, tuple[str, Expr]]:
    """For each spelling of a built-in, without its constant factor: the name and that factor."""
    patterns = {}
    for name, spellings in DEFINITIONS.items():
        for formula in () if has_param(name) else map(parse, spellings):
            scale, rest = _convert(formula).as_coeff_Mul()
            patterns[_signature(rest)] = name, scale
    return patterns


@functools.cache
def _patterns_with_param() -> dict[Any, str]:
    """A built-in with a parameter serves only a whole formula."""
    spellings = [(name, text) for name in BUILT_IN if has_param(name) for text in DEFINITIONS[name]]
    return {_signature(stable_form(parse(text))): name for name, text in spellings}


def _recognise(expr: Expr, is_whole: bool = False) -> Expr:
    """Replaces each part that spells out a built-in of x, up to a constant factor, by a call."""
    if not expr.args:
        return expr
    scale, rest = expr.as_coeff_Mul()
    if not _is_larger(rest, 40) and (found := _patterns().get(_signature(rest))):
        ratio = scale / found[1]
        ratio = ONE if abs(ratio - 1) < 1e-7 else ratio
        if found[0] != "relu2" or (is_whole and ratio == 1):  # relu2(x) overflows before s relu2(x)
            return _apply(found[0], [X]) * ratio
    return expr.func(*map(_recognise, expr.args))
