"""Writes an expression and its derivatives out as a Triton device function."""

import hashlib
from collections.abc import Collection
from typing import Any

import sympy
import triton.language as tl

from actfuse.activations.builtin import BUILT_IN
from actfuse.activations.formula import primitives
from actfuse.activations.formula.sine import sin_cos
from actfuse.activations.formula.symbols import HALF, Expr, X, call, name_of
from actfuse.activations.formula.writer import (
    SMALLEST_NORMAL,
    Writer,
    define,
    literal,
    param_names,
    with_horner,
)
from actfuse.kernels import maths
from actfuse.kernels.launch import device_function

# A function with `{precise}` also has a cheaper form, with only the digits of a 16-bit result.
_TEMPLATES = {
    "group": "{}",  # a product that sympy must not merge into another
    "exp": "exp({})",
    "expm1": "expm1({}, {precise})",
    "log": "log({}, {precise})",
    "log1p": "log1p({}, {precise})",
    "abs": "tl.abs({})",
    "atan": "atan({}, {precise})",
    "sinh": "sinh({})",
    "cosh": "cosh({})",
    "asinh": "asinh({}, {precise})",
    "erf": "erf({}, {precise})",
    "normal_cdf": "normal_cdf({}, RELATIVE, {precise})",
    "power": "power({}, {}, {precise})",
    "min": "minimum({}, {})",
    "max": "maximum({}, {})",
    "less": "{} < {}",
    "equal": "{} == {}",
    "where": "tl.where({}, {}, {})",
    "overflow": "tl.where({}, {}, {})",
}


class KernelCode(Writer):
    """The source of `(z, a, PRECISE) -> (value, derivative by z, derivative by a)`.

    With several parameters, `a` and the derivative by it are tuples.
    """

    constant = "tl.full(z.shape, {}, tl.float32)"

    def __init__(self, outputs: list[Expr]) -> None:
        """`outputs` are the value, its derivative by x, and that by each parameter."""
        super().__init__(param_names(len(outputs) - 2))
        self.approximated: list[str] = []  # the functions in it that have a cheaper form
        self.calls: dict[Expr, str] = {}  # of the functions with several results
        self.lines.append(f"RELATIVE: tl.constexpr = {_magnifies(outputs[0])}")
        symbols = sympy.numbered_symbols("shared")
        shared, reduced = sympy.cse(list(map(with_horner, outputs)), symbols, order="none")
        self.shared = dict(shared)
        value, by_x, *by_params = map(self.name, reduced)
        self.lines.append(f"return {value}, {by_x}, ({', '.join(by_params) or '0.0'})")

    def function(self, cheap: Collection[str] = ()) -> Any:
        """The device function. For a 16-bit result it uses the cheaper forms named in `cheap`."""
        lines = [
            f"PRECISE_{name}: tl.constexpr = {'PRECISE' if name in cheap else True}"
            for name in self.approximated
        ]
        lines += self.lines
        namespace = {**vars(maths), **vars(primitives), "sin_cos": sin_cos}
        namespace |= {"tl": tl, "__name__": __name__}
        namespace |= {name: act.kernel for name, act in BUILT_IN.items()}
        # Triton names the inlined function after this, so two formulas must not share it.
        name = "formula_" + hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]
        return device_function(define(name, "z, a, PRECISE: tl.constexpr", lines, namespace))

    def number(self, value: float) -> str:
        # Triton would make a subnormal literal fp64, and with it all that it touches.
        return literal(value if abs(value) >= SMALLEST_NORMAL else 0.0)

    def reciprocal(self, base: Expr) -> str:
        base = self.resolved(base)
        if name_of(base) == "sqrt":
            return self.root("rsqrt", base.args[0])
        if self.may_be_subnormal(base):
            return super().reciprocal(base)
        return f"reciprocal({self.name(base)})"

    def root(self, name: str, u: Expr) -> str:
        """Triton's own function is one instruction, but reads a subnormal input as zero."""
        return f"{name if self.may_be_subnormal(u) else 'tl.' + name}({self.name(u)})"

    def precision_of(self, name: str) -> str:
        if name not in self.approximated:
            self.approximated.append(name)
        return f"PRECISE_{name}"

    def call(self, name: str, expr: Expr) -> str:
        u = expr.args[0]
        if name == "sqrt":
            return self.root(name, u)
        if name in ("sin", "cos"):
            code = f"sin_cos(tl.broadcast_to({self.name(u)}, z.shape))"
            return f"{self.results(call('sin', u), code)}[{int(name == 'cos')}]"
        if name == "slope":
            return self.built_in(self.resolved(u)) + "[1]"
        if name in BUILT_IN:
            return self.built_in(expr) + "[0]"
        if name == "log1p" and 0 <= self.bounds(u)[0] <= self.bounds(u)[1] <= 1:
            return f"log1p_unit({self.name(u)}, {self.precision_of(name)})"
        if name == "power" and (whole := expr.args[1] - HALF).is_Integer and 0 < whole < 8:
            return f"{self.name(call('sqrt', u))} * {self.name(u**whole)}"
        precise = self.precision_of(name) if "{precise}" in _TEMPLATES[name] else None
        return _TEMPLATES[name].format(*map(self.tensor, expr.args), precise=precise)

    def built_in(self, expr: Expr) -> str:
        name = name_of(expr)
        code = f"{name}({self.tensor(expr.args[0])}, 0.0, {self.precision_of(name)})"
        return self.results(expr, code)

    def results(self, key: Expr, code: str) -> str:
        """Calls a function with several results once."""
        if key not in self.calls:
            self.calls[key] = self.assign(code)
        return self.calls[key]


def _magnifies(value: Expr) -> bool:
    """Whether a part that is nearly zero may still decide the result, as under a logarithm."""
    steep = ("exp", "expm1", "log", "sqrt", "power", "sinh", "cosh")
    return any(
        (name_of(part) in steep or (part.is_Pow and part.exp < 0)) and part.has(X)
        for part in sympy.preorder_traversal(value)
    )
