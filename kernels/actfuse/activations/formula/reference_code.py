"""Writes an expression out as a PyTorch function: the reference, which autograd differentiates."""

from typing import Any

import sympy
import torch
from torch import Tensor

from actfuse.activations.builtin import BUILT_IN
from actfuse.activations.formula.symbols import PARAMS, Expr, X, prefers_first
from actfuse.activations.formula.writer import Writer, define, param_names, with_horner
from actfuse.spec import Reference

_SAME_IN_TORCH = "exp log log1p sqrt abs sin cos atan sinh cosh erf".split()  # noqa: SIM905
_TEMPLATES = {
    **{name: name + "({}, None)" for name in BUILT_IN},
    **{name: f"torch.{name}({{}})" for name in _SAME_IN_TORCH},
    "expm1": "expm1({})",
    "asinh": "asinh({})",
    "normal_cdf": "torch.erfc({} * -0.7071067811865476) * 0.5",
    "power": "torch.where({0} < 0, torch.nan, {0} ** {1})",
    "min": "torch.minimum({}, {})",
    "max": "torch.maximum({}, {})",
    "less": "{} < {}",
    "equal": "{} == {}",
    "where": "torch.where({}, {}, {})",
}


class _PlainWriter(Writer):
    """For conditions, through which no gradient flows."""

    constant = "z.new_full((), {})"

    def call(self, name: str, expr: Expr) -> str:
        return _TEMPLATES[name].format(*map(self.tensor, expr.args))


class _AutogradWriter(_PlainWriter):
    """Gives each branch of a `where` its own x and parameters, detached where it is not taken.

    Autograd sends a zero into the other branch, where an infinite slope would turn it into NaN.
    """

    def __init__(self, plain: _PlainWriter, names: dict[Expr, str]) -> None:
        super().__init__(names, plain.lines)
        self.plain = plain

    def call(self, name: str, expr: Expr) -> str:
        if name in ("where", "overflow"):
            condition, then, otherwise = expr.args
            test = self.plain.name(condition)
            if name == "overflow":  # where fp32 overflows, float64 has not yet
                test = self.assign(f"{test} & (z.dtype != torch.float64)")
        elif name in ("min", "max"):
            then, otherwise = expr.args
            prefers, first = self.plain.name(prefers_first(expr)), self.plain.name(then)
            test = self.assign(f"{prefers} | ({first} != {first})")
        else:
            return super().call(name, expr)
        return (
            f"torch.where({test}, {self.branch(then, test)}, {self.branch(otherwise, '~' + test)})"
        )

    def branch(self, expr: Expr, taken: str) -> str:
        if all(part.is_Symbol or part.is_Rational for part in sympy.Mul.make_args(expr)):
            return self.tensor(expr)
        outer = {symbol: self.names[symbol] for symbol in (X, *PARAMS) if expr.has(symbol)}
        inner = {
            symbol: self.assign(f"torch.where({taken}, {name}, {name}.detach())")
            for symbol, name in outer.items()
        }
        return _AutogradWriter(self.plain, inner).name(expr)


def _expm1(u: Tensor) -> Tensor:
    """`torch.expm1` computes its slope from its value, and so loses it for negative u."""
    return torch.where(u < -1, torch.exp(u.clamp(max=0)) - 1, torch.expm1(u))


def _asinh(u: Tensor) -> Tensor:
    """`torch.asinh` squares u for its slope, which overflows."""
    far = u.sign() * (u.abs().clamp(min=1).log() + 0.6931471805599453)
    return torch.where(u.abs() > 1e9, far, torch.asinh(u))


def reference_function(value: Expr, param_count: int) -> Reference:
    """It computes in at least fp32, and rounds once."""
    lines = ["dtype = z.dtype", "z = z.to(torch.promote_types(dtype, torch.float32))"]
    given = param_names(param_count)
    lines += [f"{symbol} = {name}.to(z.dtype)" for symbol, name in given.items()]
    names = {symbol: str(symbol) for symbol in given}
    result = _AutogradWriter(_PlainWriter(names, lines), names).tensor(with_horner(value))
    namespace: dict[str, Any] = {"torch": torch, "expm1": _expm1, "asinh": _asinh}
    namespace |= {name: act.reference for name, act in BUILT_IN.items()}
    return define("formula", "z, a", [*lines, f"return {result}.to(dtype)"], namespace)
