"""A formula's value in 512 bits, computed as typed. The fp32 code is checked against it."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import mpmath

from actfuse.activations.formula.syntax import definition
from actfuse.activations.formula.tree import CONSTANTS, FLOAT32_MAX, Formula, Node, refuse

Real = Any  # an mpf of the context below

mp = mpmath.MPContext()
mp.prec = 512
_HUGE = mp.ldexp(1, 1000)  # past this an exponent, or a sine's argument, takes unbounded time


class Undefined(ArithmeticError):
    """A division by zero, or a logarithm, root or power outside its domain."""


def _exp(u: Real) -> Real:
    return mp.exp(u if abs(u) < _HUGE else u * mp.inf)


def _log(u: Real) -> Real:
    if u <= 0:
        raise Undefined
    return mp.log(u)


def _inverse(u: Real) -> Real:
    if u == 0:
        raise Undefined
    return 1 / u


def _power(base: Real, exponent: Real, constant_exponent: bool = False) -> Real:
    if base == 0:
        return _inverse(base) if exponent < 0 else mp.mpf(exponent == 0)
    whole = constant_exponent and mp.isint(exponent)
    if whole and abs(exponent) < 1000:
        return base ** int(exponent)
    if whole and base < 0:
        return _power(-base, exponent) * (-1 if int(exponent) % 2 else 1)
    return _exp(exponent * _log(base))


_OPERATIONS: dict[str, Callable[..., Real]] = {
    "+": lambda *terms: sum(terms),
    "*": lambda *factors: mp.fprod(factors),
    "neg": operator.neg,
    "inv": _inverse,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "and": lambda *tests: all(tests),
    "or": lambda *tests: any(tests),
    "exp": _exp,
    "expm1": lambda u: _exp(u) - 1,
    "log": _log,
    "log1p": lambda u: _log(1 + u),
    "sqrt": lambda u: _power(u, mp.mpf(0.5)),
    "abs": abs,
    "sin": lambda u: mp.sin(u) if abs(u) < _HUGE else mp.nan,
    "cos": lambda u: mp.cos(u) if abs(u) < _HUGE else mp.nan,
    "atan": mp.atan,
    "sinh": lambda u: (_exp(u) - _exp(-u)) / 2,
    "cosh": lambda u: (_exp(u) + _exp(-u)) / 2,
    "asinh": mp.asinh,
    "normal_cdf": lambda u: mp.ncdf(u) if abs(u) < 28 else mp.mpf(u > 0),
    "erf": lambda u: mp.erf(u) if abs(u) < 20 else mp.sign(u),
    "tanh": lambda u: mp.tanh(u) if abs(u) < 200 else mp.sign(u),
    "min": min,
    "max": max,
}


def evaluate(node: Node, x: Real = None, params: Mapping[str, Real] | None = None) -> Real:
    """Raises `Undefined` outside the domain, and gives NaN where even 512 bits cannot tell."""
    if node.op == "param":
        return mp.mpf((params or {})[node.name])
    if not node.args:
        return x if node.op == "x" else mp.mpf(CONSTANTS.get(node.op, node.value))
    if node.op == "where":
        condition, then, otherwise = node.args
        return evaluate(then if evaluate(condition, x, params) else otherwise, x, params)
    args = [evaluate(arg, x, params) for arg in node.args]
    if node.op == "^":
        return _power(args[0], args[1], node.args[1].is_constant)
    if node.op in _OPERATIONS:
        return _OPERATIONS[node.op](*args)
    body = definition(node.op, len(args))
    options = body.params | dict(zip(body.params, args[1:], strict=False))
    return evaluate(body.tree, args[0], options)


def constant(node: Node, formula: Formula) -> float:
    """The value of a part of `formula` that has no variable; refused unless float32 holds it."""
    try:
        value = evaluate(node)
    except Undefined:
        refuse(formula.typed, node.at, "this constant is undefined, or a divisor of zero")
    if not abs(value) <= FLOAT32_MAX:
        refuse(formula.typed, node.at, "this constant is too large for float32")
    return float(value)
