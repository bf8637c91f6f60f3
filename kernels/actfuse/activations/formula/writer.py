"""Writes an expression out as Python statements. The kernel and the reference both build on this.

The source is made of templates, numbered temporaries and the `repr` of floats. Nothing that a user
typed can reach it: parameters are numbered too, and an unknown function is a KeyError.
"""

import hashlib
import linecache
import math
from typing import Any

import sympy

from actfuse.activations.formula.symbols import PARAMS, Expr, X, name_of, rebuild

SMALLEST_NORMAL = 2.0**-126

# The least and the greatest value of some functions.
_RANGES = {
    **dict.fromkeys(("exp", "abs", "sqrt", "power", "softplus", "relu", "relu2"), (0.0, math.inf)),
    **dict.fromkeys(("sigmoid", "normal_cdf"), (0.0, 1.0)),
    **dict.fromkeys(("sin", "cos", "tanh", "erf"), (-1.0, 1.0)),
    "expm1": (-1.0, math.inf),
    "cosh": (1.0, math.inf),
}


def literal(value: float) -> str:
    if math.isinf(value):
        return 'float("inf")' if value > 0 else 'float("-inf")'
    return f"({value!r})" if value < 0 else repr(value)


def define(name: str, head: str, lines: list[str], namespace: dict[str, Any]) -> Any:
    """The function with this signature and body."""
    source = f"def {name}({head}):\n" + "".join(f"    {line}\n" for line in lines)
    # Triton reads a function's source through linecache, and keys its own cache by that source.
    filename = f"<actfuse formula {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    exec(compile(source, filename, "exec"), namespace)
    return namespace[name]


def param_names(count: int) -> dict[Expr, str]:
    """The argument `a` is the parameter itself if there is one, and indexed if there are more."""
    return {PARAMS[i]: "a" if count == 1 else f"a[{i}]" for i in range(count)}


def with_horner(expr: Expr) -> Expr:
    """Writes each polynomial in x as a + x (b + x (c + ...)): one multiply-add a term."""

    def nested(part: Expr) -> Expr:
        by_degree: dict[int, Expr] = {}
        others = []
        for term in part.args if part.is_Add else ():
            coefficient, rest = term.as_independent(X, as_Add=False)
            base, degree = (X, 0) if rest == 1 else rest.as_base_exp()
            if base == X and 0 <= degree <= 16:
                by_degree[int(degree)] = by_degree.get(int(degree), 0) + coefficient
            else:
                others.append(term)
        if len(by_degree.keys() - {0}) < 2:
            return part
        polynomial, reached = sympy.S.Zero, max(by_degree)
        for degree in sorted(by_degree, reverse=True):
            polynomial, reached = polynomial * X ** (reached - degree) + by_degree[degree], degree
        return sympy.Add(polynomial * X**reached, *others)

    return rebuild(expr, nested)


class Writer:
    """Makes one assignment for each distinct subexpression."""

    constant: str  # the template for a number as a tensor

    def __init__(self, names: dict[Expr, str], lines: list[str] | None = None) -> None:
        self.lines = [] if lines is None else lines
        self.names = {X: "z", **names}
        self.shared: dict[Expr, Expr] = {}  # what each symbol from `sympy.cse` stands for

    def call(self, name: str, expr: Expr) -> str:
        raise NotImplementedError

    def number(self, value: float) -> str:
        return literal(value)

    def reciprocal(self, base: Expr) -> str:
        return f"1.0 / {self.name(base)}"

    def assign(self, code: str) -> str:
        self.lines.append(f"t{len(self.lines)} = {code}")
        return f"t{len(self.lines) - 1}"

    def resolved(self, expr: Expr) -> Expr:
        return self.shared.get(expr, expr)

    def name(self, expr: Expr) -> str:
        """A variable or a literal that holds `expr`."""
        expr = self.resolved(expr)
        if expr.is_Number:
            return self.number(float(expr))
        if expr not in self.names:
            self.names[expr] = self.assign(self.code(expr))
        return self.names[expr]

    def tensor(self, expr: Expr) -> str:
        return self.constant.format(self.name(expr)) if expr.is_Number else self.name(expr)

    def code(self, expr: Expr) -> str:
        if expr.is_Add:
            return " + ".join(map(self.name, sorted(expr.args, key=lambda term: term.is_Number)))
        if expr.is_Mul:
            return self.product(expr)
        if expr.is_Pow:
            return self.whole_power(expr.base, int(expr.exp))
        return self.call(name_of(expr), expr)

    def product(self, expr: Expr) -> str:
        """Orders the factors so that no partial result overflows before the product does."""
        varying, fixed, divisors, xs, last = [], [], [], [], []
        for factor in expr.args:
            base, n = self.resolved(factor).as_base_exp()
            if not self.varies(factor):
                fixed.append(self.name(factor))
            elif base == X and 0 < n <= 4:
                xs += [self.name(X)] * int(n)
            elif n == 2 and not all(map(self.varies, expr.args)):  # s u^2 as u s u
                varying.append(self.name(base))
                last.append(self.name(base))
            elif -4 <= n < 0 and self.may_be_subnormal(base):  # then 1 / base may be infinite
                divisors += [self.name(base)] * int(-n)
            else:
                varying.append(self.name(factor))
        # In brackets, the constants and parameters are multiplied once, and not for each element.
        scale = [f"({' * '.join(fixed)})"] if fixed else []
        # x comes last, one factor at a time: a sigmoid that is 0 must not multiply x^2 = inf.
        numerator = " * ".join([*varying, *scale, *xs[:1]]) or "1.0"
        return " * ".join([" / ".join([numerator, *divisors]), *xs[1:], *last])

    def whole_power(self, base: Expr, n: int) -> str:
        def raised(k: int) -> str:
            return self.name(base if k == 1 else sympy.Pow(base, k, evaluate=False))

        if n == -1:
            return self.reciprocal(base)
        odd, half = (1 if n > 0 else -1), int(n / 2)
        return " * ".join([raised(half), raised(half), *([raised(odd)] if n % 2 else [])])

    def varies(self, expr: Expr) -> bool:
        """Whether `expr` depends on x."""
        return any(
            symbol == X or (symbol in self.shared and self.varies(self.shared[symbol]))
            for symbol in expr.free_symbols
        )

    def may_be_subnormal(self, expr: Expr) -> bool:
        is_root = name_of(self.resolved(expr)) == "sqrt"
        return not is_root and self.bounds(expr)[0] < SMALLEST_NORMAL

    def bounds(self, expr: Expr) -> tuple[float, float]:
        """An interval that holds every value of `expr`."""
        expr = self.resolved(expr)
        if expr.is_Number:
            return float(expr), float(expr)
        if expr.is_Pow and (expr.exp.is_even or self.bounds(expr.base)[0] >= 0):
            return 0.0, math.inf
        if expr.is_Add or expr.is_Mul:
            lows, highs = zip(*map(self.bounds, expr.args), strict=True)
            if expr.is_Add:
                return sum(lows), sum(highs)
            if min(lows) >= 0:
                return math.prod(lows), math.prod(highs)
        return _RANGES.get(name_of(expr), (-math.inf, math.inf))
