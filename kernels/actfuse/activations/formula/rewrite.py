"""From a parsed tree to a sympy expression in which the common unstable forms are gone.

Each rule is an identity. They run as the expression is built, so each sees rewritten operands.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import sympy

from actfuse.activations.builtin import BUILT_IN
from actfuse.activations.formula.definitions import DEFINITIONS
from actfuse.activations.formula.precise import constant
from actfuse.activations.formula.symbols import (
    HALF,
    ONE,
    ZERO,
    A,
    Expr,
    X,
    call,
    name_of,
    number,
    power,
    where,
)
from actfuse.activations.formula.syntax import FLOAT32_MAX, Formula, Node, parse, refuse

_ROOT2 = number(math.sqrt(2))
_MAX_WHOLE_POWER = 1000
_MAX_PARTS = 2000  # a rule may repeat an operand, and so double an expression at each level

# Stable forms of f(u) + c, by the f and c for which that sum loses digits.
_SUMS: dict[tuple[str, Expr], Callable[[Expr], Expr]] = {
    ("exp", -ONE): lambda u: call("expm1", u),
    ("tanh", ONE): lambda u: 2 * call("sigmoid", 2 * u),
    ("tanh", -ONE): lambda u: -2 * call("sigmoid", -2 * u),
    ("sigmoid", -ONE): lambda u: -call("sigmoid", -u),
    ("sigmoid", -HALF): lambda u: _tanh(u / 2) / 2,
    ("erf", ONE): lambda u: 2 * call("normal_cdf", _ROOT2 * u),
    ("erf", -ONE): lambda u: -2 * call("normal_cdf", -_ROOT2 * u),
    ("cos", -ONE): lambda u: -2 * call("sin", u / 2) ** 2,
}


def stable_form(formula: Formula) -> Expr:
    return _recognise(_convert(formula.tree, formula))


def built_in(name: str, u: Expr) -> Expr:
    if name == "identity":
        return u
    return call(name, u) if BUILT_IN[name].param_init is None else call(name, u, A)


def _convert(node: Node, formula: Formula) -> Expr:
    if node.op in ("x", "a"):
        return X if node.op == "x" else A
    if node.op == "where":
        return _where(node, formula)
    args = [_convert(arg, formula) for arg in node.args]
    if all(arg.is_Number for arg in args) and _is_fixed(node.op):
        leaves = tuple(Node("number", value=float(arg)) for arg in args)
        return number(constant(Node(node.op, leaves, node.value, node.at), formula))
    if node.op == "^" and args[0].is_Number and args[0] <= 0:
        refuse(formula.typed, node.at, "a base must be positive if its exponent varies")
    if node.op == "^" and args[1].is_Integer and abs(args[1]) > _MAX_WHOLE_POWER:
        refuse(formula.typed, node.args[1].at, f"an exponent may be at most {_MAX_WHOLE_POWER:,}")
    expr = _apply(node.op, args)
    if _is_larger(expr, _MAX_PARTS):
        refuse(formula.typed, node.at, f"this has over {_MAX_PARTS:,} parts in its stable form")
    numbers = expr.atoms(sympy.Rational)
    if any(abs(value.p) > int(FLOAT32_MAX) * value.q for value in numbers):
        refuse(formula.typed, node.at, "the constants here multiply to more than float32 holds")
    # Exact fractions would double their digits with each squaring.
    return expr.xreplace({value: number(value) for value in numbers if value.q > 10**60})


def _is_larger(expr: Expr, parts: int) -> bool:
    return any(True for _ in itertools.islice(sympy.preorder_traversal(expr), parts, None))


def _is_fixed(op: str) -> bool:
    return op not in BUILT_IN or BUILT_IN[op].param_init is None


def _where(node: Node, formula: Formula) -> Expr:
    test = node.args[0]
    left, right, then, otherwise = (_convert(arg, formula) for arg in test.args + node.args[1:])
    if test.op in (">", "<="):
        left, right = right, left
    if test.op in (">=", "<=", "!="):
        then, otherwise = otherwise, then
    equality = test.op in ("==", "!=")
    if left.is_Number and right.is_Number:
        return then if (left == right if equality else left < right) else otherwise
    return where(call("equal" if equality else "less", left, right), then, otherwise)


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
    if op in ("tanh", "erf", "atan", "sigmoid") and u.has(A):
        return call(op, _capped(u))
    return built_in(op, u) if op in BUILT_IN else call(op, u)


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
        for formula in map(parse, spellings):
            scale, rest = _convert(formula.tree, formula).as_coeff_Mul()
            patterns[_signature(rest)] = name, scale
    return patterns


def _recognise(expr: Expr) -> Expr:
    """Replaces each part that spells out a built-in of x, up to a constant factor, by a call."""
    if not expr.args:
        return expr
    scale, rest = expr.as_coeff_Mul()
    if not _is_larger(rest, 40) and (found := _patterns().get(_signature(rest))):
        ratio = scale / found[1]
        return built_in(found[0], X) * (ONE if abs(ratio - 1) < 1e-7 else ratio)
    return expr.func(*map(_recognise, expr.args))
