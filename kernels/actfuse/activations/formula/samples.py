"""A formula on a fixed set of points: its high-precision results, and those of its fp32 code."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actfuse.activations.formula.kernel_code import KernelCode
from actfuse.activations.formula.params import as_argument
from actfuse.activations.formula.precise import Real, Undefined, evaluate, mp
from actfuse.activations.formula.reference_code import reference_function
from actfuse.activations.formula.simulation import simulate
from actfuse.activations.formula.symbols import Expr, with_derivatives
from actfuse.activations.formula.tree import FLOAT32_MAX, Formula

RELATIVE, ABSOLUTE = 1e-4, 1e-5

# Singularities and kinks sit at round numbers, so derivatives are not compared there.
_ROUND = (0.0, 1.0, -1.0)
_NEAR = [1.07e-6, 1.3e-4, 0.0031, 0.023, 0.077] + [0.137 + 0.313 * n for n in range(25)]
FAR = 8.125  # tails begin here
_FAR = [FAR * 1.19**n for n in range(18)] + [190 * 4.3**n for n in range(5)]
_FAR += [1.3 * 10.0**n for n in range(6, 38, 2)] + [1e38, 3.39e38]
_STEP = mp.ldexp(1, -120)
POINTS = torch.tensor(
    sorted([*_ROUND, *(sign * size for size in _NEAR + _FAR for sign in (1, -1))]),
    dtype=torch.float32,
    device="cpu",
)


class Sample(NamedTuple):
    x: float
    truth: (
        tuple[Real, ...] | None
    )  # the value and its slopes by x and each parameter; None if undefined
    found: tuple[float, ...] = ()  # the same in fp32

    def pairs(self) -> list[tuple[int, float, Real]]:
        """Each result that fp32 can hold, with its index and its true value."""
        if self.truth is None or not abs(self.truth[0]) < 1e30:
            return []
        results = enumerate(zip(self.found, self.truth, strict=False))
        return [(index, ours, true) for index, (ours, true) in results if abs(true) < 1e30]

    def is_broken(self, index: int | None = None) -> bool:
        return any(not math.isfinite(ours) for i, ours, _ in self.pairs() if index in (i, None))

    def is_inexact(self, only: int | None = None) -> bool:
        return any(
            not abs(ours - true) <= RELATIVE * abs(true) + ABSOLUTE
            for index, ours, true in self.pairs()
            if only in (index, None) and (index == 0 or self.x not in _ROUND)
        )

    def overflow(self) -> int:
        """The sign of the value if fp32 cannot hold it, else 0."""
        value = self.truth[0] if self.truth else 0
        return int(mp.sign(value)) if abs(value) > FLOAT32_MAX else 0

    def hides_overflow(self) -> bool:
        return self.overflow() != 0 and self.found[0] != self.overflow() * math.inf


def truths(formula: Formula) -> list[Sample]:
    tree, params = formula.tree, formula.params

    def slope(value: Real, moved: Callable[[Real], Real]) -> Real:
        for step in (_STEP, -_STEP):  # the second, at the upper end of the domain
            with contextlib.suppress(Undefined):
                return (moved(step) - value) / step
        return mp.nan

    def at(point: float) -> Sample:
        x = mp.mpf(point)
        try:
            value = evaluate(tree, x, params)
        except Undefined:
            return Sample(point, None)
        by_x = slope(value, lambda step: evaluate(tree, x + step, params))
        by_params = [slope(value, functools.partial(moved_by, x, name)) for name in params]
        return Sample(point, (value, by_x, *by_params))

    def moved_by(x: Real, name: str, step: Real) -> Real:
        return evaluate(tree, x, params | {name: params[name] + step})

    return [at(point) for point in POINTS.tolist()]


def params_at_points(formula: Formula) -> list[Tensor]:
    """Each parameter, once for each point."""
    return [torch.full_like(POINTS, value) for value in formula.params.values()]


def reference_samples(value: Expr, formula: Formula, truths: list[Sample]) -> list[Sample]:
    """The reference, with autograd's slopes."""
    z, *params = leaves = [t.requires_grad_() for t in (POINTS.clone(), *params_at_points(formula))]
    y = reference_function(value, len(params))(z, as_argument(params))
    return _filled(truths, (y, *torch.autograd.grad(y.sum(), leaves, materialize_grads=True)))


def kernel_samples(value: Expr, formula: Formula, truths: list[Sample]) -> list[Sample]:
    """The kernel's own code, with sympy's slopes."""
    kernel = KernelCode(with_derivatives(value, len(formula.params))).function()
    return _filled(truths, simulate(kernel, POINTS, as_argument(params_at_points(formula))))


def _filled(truths: list[Sample], results: Iterable[Any]) -> list[Sample]:
    columns = [(torch.zeros_like(POINTS) + result).tolist() for result in results]
    rows = zip(*columns, strict=True)
    return [truth._replace(found=row) for truth, row in zip(truths, rows, strict=True)]
