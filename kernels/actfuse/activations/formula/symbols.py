"""The functions of a formula as sympy sees them: opaque, apart from their derivatives.

Sympy's own `exp` and `Piecewise` would rearrange themselves, for instance exp(x - 100.5) into
2e-44 * exp(x), and can take unbounded time. Only sums, products and whole powers are sympy's.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import sympy

from actfuse.activations.formula.tree import MAX_PARAMS

Expr = Any  # sympy carries no annotations

X = sympy.Symbol("x")
PARAMS = sympy.symbols(f"a0:{MAX_PARAMS}")  # a formula's parameters, in order
ZERO, ONE, HALF = sympy.S.Zero, sympy.S.One, sympy.S.Half


def number(value: float) -> Expr:
    """A fraction, so that 0.5 * 2 is exactly the 1 that a rewrite looks for."""
    return sympy.Rational(repr(float(value)))


class Call(sympy.Function):
    def _eval_derivative(self, by: Expr) -> Expr:
        name, args = name_of(self), self.args
        if name in ("where", "overflow"):
            return choose(name, args[0], args[1].diff(by), args[2].diff(by))
        if name == "divisor":
            relative = args[0].diff(by) / args[0]
            return ZERO if relative == 0 else self * args[1] * call("group", relative)
        if name in ("min", "max"):
            return where(prefers_first(self), args[0].diff(by), args[1].diff(by))
        slopes = [(index, arg.diff(by)) for index, arg in enumerate(args)]
        return sympy.Add(*(_partial(self, index) * slope for index, slope in slopes if slope != 0))


@functools.cache
def _function(name: str) -> Any:
    return type(name, (Call,), {})


def call(name: str, *args: Expr) -> Expr:
    return _function(name)(*args)


def name_of(expr: Expr) -> str:
    """The function that `expr` calls, or "" if it is anything else."""
    return type(expr).__name__ if isinstance(expr, Call) else ""


def choose(name: str, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return then if then == otherwise else call(name, condition, then, otherwise)


def where(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return choose("where", condition, then, otherwise)


def prefers_first(extreme: Expr) -> Expr:
    """When `min` or `max` takes its first argument's derivative: a tie goes to the second."""
    first, second = extreme.args
    return call("less", first, second) if name_of(extreme) == "min" else call("less", second, first)


def power(base: Expr, exponent: Expr) -> Expr:
    if exponent.is_Integer:
        return base**exponent
    if exponent in (HALF, -HALF):
        return call("sqrt", base) ** (2 * exponent)
    return call("power", base, exponent)


def _sign(u: Expr) -> Expr:
    return where(call("equal", u, ZERO), ZERO, where(call("less", u, ZERO), -ONE, ONE))


_SLOPES: dict[str, Callable[[Expr], Expr]] = {
    "exp": lambda u: call("exp", u),
    "expm1": lambda u: call("exp", u),
    "log": lambda u: 1 / u,
    "log1p": lambda u: 1 / (1 + u),
    "sqrt": lambda u: HALF / call("sqrt", u),
    "abs": _sign,
    "relu": lambda u: where(call("less", ZERO, u), ONE, ZERO),
    "sin": lambda u: call("cos", u),
    "cos": lambda u: -call("sin", u),
    "atan": lambda u: 1 / (1 + u**2),
    "sinh": lambda u: call("cosh", u),
    "cosh": lambda u: call("sinh", u),
    "asinh": lambda u: 1 / call("sqrt", 1 + u**2),
    "erf": lambda u: call("exp", -(u**2)) * number(2 / math.sqrt(math.pi)),
    "normal_cdf": lambda u: call("exp", -(u**2) / 2) * number(1 / math.sqrt(2 * math.pi)),
}


def _partial(expr: Expr, index: int) -> Expr:
    name, u = name_of(expr), expr.args[0]
    if name in _SLOPES:
        return _SLOPES[name](u)
    if name == "power":
        if index == 0:
            return expr.args[1] * power(u, expr.args[1] - 1)
        return where(call("equal", u, ZERO), ZERO, expr * call("log", u))
    return call("slope", expr)  # a built-in's device function returns it


def rebuild(expr: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Applies `rule` from the leaves up, once to each distinct subexpression."""

    @functools.cache
    def visit(part: Expr) -> Expr:
        return rule(part.func(*map(visit, part.args))) if part.args else part

    return visit(expr)


def with_derivatives(value: Expr, param_count: int) -> list[Expr]:
    """The value, its derivative by x, and that by each parameter."""
    return [value, *(_differentiate(value, by) for by in (X, *PARAMS[:param_count]))]


def _differentiate(expr: Expr, by: Expr) -> Expr:
    """Writes the derivative of 1 / u as -(1 / u) (u' / u), since 1 / u^2 would underflow first."""
    hidden = rebuild(expr, lambda p: call("divisor", *p.args) if p.is_Pow and p.exp < 0 else p)
    slope = rebuild(hidden.diff(by), lambda p: sympy.Pow(*p.args) if name_of(p) == "divisor" else p)
    return rebuild(slope, _select_zero)


def _select_zero(expr: Expr) -> Expr:
    """k * where(c, u, 0) as where(c, k * u, 0), since k may be infinite: sqrt(relu(x))."""
    for factor in expr.args if expr.is_Mul else ():
        if name_of(factor) == "where" and ZERO in factor.args[1:]:
            rest = sympy.Mul(*(other for other in expr.args if other != factor))
            condition, *branches = factor.args
            return where(condition, *(_select_zero(rest * branch) for branch in branches))
    return expr
