"""Writes an expression out as a Triton function and as a PyTorch function.

The source is made of the templates here, numbered temporaries and the `repr` of floats. Nothing
that a user typed can reach it: an unknown function is a KeyError.
"""

import hashlib
import linecache
import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
import triton.language as tl
from torch import Tensor

from actfuse.activations.builtin import BUILT_IN
from actfuse.activations.formula import primitives
from actfuse.activations.formula.symbols import A, Expr, X, differentiate, name_of, prefers_first
from actfuse.kernels import maths
from actfuse.kernels.launch import device_function
from actfuse.spec import Reference

_SMALLEST_NORMAL = primitives.SMALLEST_NORMAL.value
_LOWEST_VALUES = {
    **dict.fromkeys(("exp", "abs", "sqrt", "power", "sigmoid", "softplus", "relu", "relu2"), 0.0),
    **dict.fromkeys(("expm1", "sin", "cos", "tanh", "erf"), -1.0),
}

# For each function: its text in Triton, and in PyTorch.
_TEMPLATES = {
    "group": ("{}", "{}"),  # a product that sympy must not merge into another
    "exp": ("exp({})", "torch.exp({})"),
    "expm1": ("expm1({}, True)", "expm1({})"),
    "log": ("tl.log({})", "torch.log({})"),
    "log1p": ("log1p({})", "torch.log1p({})"),
    "sqrt": ("sqrt({})", "torch.sqrt({})"),
    "abs": ("tl.abs({})", "torch.abs({})"),
    "sin": ("tl.sin({})", "torch.sin({})"),
    "cos": ("tl.cos({})", "torch.cos({})"),
    "atan": ("atan({})", "torch.atan({})"),
    "erf": ("erf({})", "torch.erf({})"),
    "normal_cdf": ("normal_cdf({}, RELATIVE)", "torch.erfc({} * -0.7071067811865476) * 0.5"),
    "power": ("power({}, {})", "torch.where({0} < 0, torch.nan, {0} ** {1})"),
    "min": ("minimum({}, {})", "torch.minimum({}, {})"),
    "max": ("maximum({}, {})", "torch.maximum({}, {})"),
    "less": ("{} < {}", "{} < {}"),
    "equal": ("{} == {}", "{} == {}"),
    "where": ("tl.where({}, {}, {})", "torch.where({}, {}, {})"),
    # Chooses infinity past the point at which fp32 overflows. Float64 has not, and carries on.
    "overflow": ("tl.where({}, {}, {})", "torch.where({} & (z.dtype != torch.float64), {}, {})"),
}


def outputs_of(value: Expr) -> list[Expr]:
    """What a kernel function returns: the value and its derivatives by x and by a."""
    return [value, differentiate(value, X), differentiate(value, A)]


def _literal(value: float) -> str:
    if math.isinf(value):
        return 'float("inf")' if value > 0 else 'float("-inf")'
    return f"({value!r})" if value < 0 else repr(value)


class _Writer:
    """One assignment for each distinct subexpression."""

    column: int
    constant: str  # a number as a tensor

    def __init__(self, lines: list[str] | None = None) -> None:
        self.lines = [] if lines is None else lines
        self.names: dict[Expr, str] = {X: "z", A: "a"}
        self.shared: dict[Expr, Expr] = {}

    def write(self, outputs: Sequence[Expr]) -> str:
        shared, reduced = sympy.cse(list(outputs), sympy.numbered_symbols("shared"), order="none")
        self.shared = dict(shared)
        return ", ".join(map(self.name, reduced))

    def assign(self, code: str) -> str:
        self.lines.append(f"t{len(self.lines)} = {code}")
        return f"t{len(self.lines) - 1}"

    def name(self, expr: Expr) -> str:
        expr = self.shared.get(expr, expr)
        if expr.is_Number:
            return self.number(float(expr))
        if expr not in self.names:
            self.names[expr] = self.assign(self.code(expr))
        return self.names[expr]

    def number(self, value: float) -> str:
        return _literal(value)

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
        others, divisors, xs = [], [], []
        for factor in expr.args:
            base, n = self.shared.get(factor, factor).as_base_exp()
            if base == X and 0 < n <= 4:
                xs += [X] * int(n)
            elif -4 <= n < 0 and self.may_be_subnormal(base):  # then 1 / base may be infinite
                divisors += [base] * int(-n)
            else:
                others.append(factor)
        others.sort(key=lambda factor: factor.is_Number)
        # x comes last, one factor at a time: a sigmoid that is 0 must not multiply x^2 = inf.
        text = " * ".join(map(self.name, [*others, *xs[:1]])) or "1.0"
        text += "".join(f" / {self.name(divisor)}" for divisor in divisors)
        return text + "".join(f" * {self.name(x)}" for x in xs[1:])

    def may_be_subnormal(self, expr: Expr) -> bool:
        is_root = name_of(self.shared.get(expr, expr)) == "sqrt"
        return not is_root and self.lower_bound(expr) < _SMALLEST_NORMAL

    def lower_bound(self, expr: Expr) -> float:
        """A number that `expr` never falls below."""
        expr = self.shared.get(expr, expr)
        if expr.is_Number:
            return float(expr)
        if name_of(expr) in _LOWEST_VALUES:
            return _LOWEST_VALUES[name_of(expr)]
        if expr.is_Pow:
            return 0.0 if expr.exp.is_even or self.lower_bound(expr.base) >= 0 else -math.inf
        if not (expr.is_Add or expr.is_Mul):
            return -math.inf
        bounds = [self.lower_bound(arg) for arg in expr.args]
        return sum(bounds) if expr.is_Add else math.prod(bounds) if min(bounds) >= 0 else -math.inf

    def whole_power(self, base: Expr, n: int) -> str:
        def raised(k: int) -> str:
            return self.name(base if k == 1 else sympy.Pow(base, k, evaluate=False))

        if n == -1:
            return self.reciprocal(base)
        odd, half = (1 if n > 0 else -1), int(n / 2)
        return " * ".join([raised(half), raised(half), *([raised(odd)] if n % 2 else [])])

    def reciprocal(self, base: Expr) -> str:
        return f"1.0 / {self.name(base)}"

    def call(self, name: str, expr: Expr) -> str:
        return _TEMPLATES[name][self.column].format(*map(self.tensor, expr.args))

    def tensor(self, expr: Expr) -> str:
        return self.constant.format(self.name(expr)) if expr.is_Number else self.name(expr)


class _TritonWriter(_Writer):
    column = 0
    constant = "tl.full(z.shape, {}, tl.float32)"

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[Expr, str] = {}

    def number(self, value: float) -> str:
        # Triton would make a subnormal literal fp64, and with it all that it touches.
        return _literal(value if abs(value) >= _SMALLEST_NORMAL else 0.0)

    def reciprocal(self, base: Expr) -> str:
        base = self.shared.get(base, base)
        if name_of(base) == "sqrt":
            return self.root("rsqrt", base.args[0])
        if self.may_be_subnormal(base):
            return super().reciprocal(base)
        return f"reciprocal({self.name(base)})"

    def root(self, name: str, u: Expr) -> str:
        """Triton's own function is one instruction, but reads a subnormal input as zero."""
        return f"{name if self.may_be_subnormal(u) else 'tl.' + name}({self.name(u)})"

    def call(self, name: str, expr: Expr) -> str:
        if name == "sqrt":
            return self.root(name, expr.args[0])
        if name in _TEMPLATES:
            return super().call(name, expr)
        if name in ("slope", "slope_by_a"):
            return self.results(expr.args[0]) + ("_z" if name == "slope" else "_a")
        return self.results(expr)

    def results(self, built_in: Expr) -> str:
        """Calls a built-in's kernel function once, for its value and both slopes."""
        built_in = self.shared.get(built_in, built_in)
        if built_in not in self.calls:
            u = self.tensor(built_in.args[0])
            self.calls[built_in] = t = f"t{len(self.lines)}"
            # Always PRECISE: the rest of the formula may magnify the error of a lean form.
            self.lines.append(f"{t}, {t}_z, {t}_a = {name_of(built_in)}({u}, a, True)")
        return self.calls[built_in]


class _TorchWriter(_Writer):
    column = 1
    constant = "z.new_full((), {})"

    def call(self, name: str, expr: Expr) -> str:
        if name in ("slope", "slope_by_a"):
            inner = self.shared.get(expr.args[0], expr.args[0])
            by = int(name == "slope_by_a")
            return f"slope({name_of(inner)}, {self.tensor(inner.args[0])}, {self.name(A)}, {by})"
        if name not in _TEMPLATES:
            return f"{name}({self.tensor(expr.args[0])}, {self.name(A)})"
        return super().call(name, expr)


class _AutogradWriter(_TorchWriter):
    """Gives each branch of a `where` its own x and a, detached where the branch is not taken.

    Autograd sends a zero into the other branch, where an infinite slope would turn it into NaN.
    """

    def __init__(self, plain: _TorchWriter, learnable: bool) -> None:
        super().__init__(plain.lines)
        self.plain, self.learnable = plain, learnable

    def call(self, name: str, expr: Expr) -> str:
        if name in ("where", "overflow"):
            condition, then, otherwise = expr.args
            test = self.plain.name(condition)
            if name == "overflow":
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
        inner = _AutogradWriter(self.plain, self.learnable)
        for symbol in (X, A)[: 1 + self.learnable]:
            outer = self.names[symbol]
            inner.names[symbol] = self.assign(f"torch.where({taken}, {outer}, {outer}.detach())")
        return inner.name(expr)


def _define(name: str, head: str, lines: list[str], namespace: dict[str, Any]) -> Any:
    source = f"def {name}({head}):\n" + "".join(f"    {line}\n" for line in lines)
    # Triton reads a function's source through linecache, and keys its own cache by that source.
    filename = f"<actfuse formula {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    exec(compile(source, filename, "exec"), namespace)
    return namespace[name]


def _magnifies(value: Expr) -> bool:
    """Whether a part that is nearly zero may still decide the result, as under a logarithm."""
    steep = ("exp", "expm1", "log", "sqrt", "power")
    return any(
        (name_of(part) in steep or (part.is_Pow and part.exp < 0)) and part.has(X)
        for part in sympy.preorder_traversal(value)
    )


def triton_function(outputs: Sequence[Expr]) -> Any:
    writer = _TritonWriter()
    lines = writer.lines
    lines.append(f"RELATIVE: tl.constexpr = {_magnifies(outputs[0])}")
    lines.append(f"return {writer.write(outputs)}")
    namespace = {**vars(maths), **vars(primitives), "tl": tl, "__name__": __name__}
    namespace |= {name: act.kernel for name, act in BUILT_IN.items()}
    # Triton names the inlined function after this, so two formulas must not share it.
    name = "formula_" + hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]
    return device_function(_define(name, "z, a, PRECISE: tl.constexpr", lines, namespace))


def _expm1(u: Tensor) -> Tensor:
    """`torch.expm1` takes its slope from its value, and so loses it on the left."""
    return torch.where(u < -1, torch.exp(u.clamp(max=0)) - 1, torch.expm1(u))


def _slope(function: Reference, u: Tensor, a: Tensor | None, by: int) -> Tensor:
    """A built-in's slope. Its kernel keeps digits that autograd in fp32 would lose."""
    given = [u] if a is None else torch.broadcast_tensors(u, a)
    leaves = [tensor.detach().double().requires_grad_() for tensor in given]
    return torch.autograd.grad(function(leaves[0], leaves[-1]).sum(), leaves[by])[0].float()


def _torch_function(lines: list[str]) -> Any:
    namespace: dict[str, Any] = {"torch": torch, "slope": _slope, "expm1": _expm1}
    namespace |= {name: act.reference for name, act in BUILT_IN.items()}
    return _define("formula", "z, a", lines, namespace)


def reference_function(value: Expr, learnable: bool) -> Reference:
    """The PyTorch reference. It computes in at least fp32 and rounds once."""
    plain = _TorchWriter()
    plain.lines += ["dtype = z.dtype", "z = z.to(torch.promote_types(dtype, torch.float32))"]
    plain.lines += ["a = a.to(z.dtype)"] * learnable
    result = _AutogradWriter(plain, learnable).tensor(value)
    return _torch_function([*plain.lines, f"return {result}.to(dtype)"])


def kernel_in_torch(outputs: Sequence[Expr]) -> Callable[[Tensor, Tensor | None], Any]:
    """The kernel function's own sequence of operations in PyTorch, which any machine can check."""
    writer = _TorchWriter()
    results = writer.write(outputs)
    return _torch_function([*writer.lines, f"return {results}"])
