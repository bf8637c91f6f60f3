"""Guards around an expression, added only where sampling shows that fp32 needs them."""

import functools
import itertools
import math
from collections.abc import Iterator

import sympy
import torch

from actfuse.activations.formula.params import as_argument
from actfuse.activations.formula.precise import mp
from actfuse.activations.formula.reference_code import reference_function
from actfuse.activations.formula.samples import FAR, POINTS, Sample, params_at_points
from actfuse.activations.formula.symbols import Expr, X, call, choose, number, where
from actfuse.activations.formula.tree import Formula


def keeping_nan(value: Expr, formula: Formula) -> Expr:
    """Makes NaN in give NaN out, if `value` does not: a comparison with NaN is simply false."""
    z = torch.full_like(POINTS, math.nan)
    a = as_argument(params_at_points(formula))
    if value.has(X) and reference_function(value, len(formula.params))(z, a).isnan().all():
        return value
    return where(call("equal", X, X), value, X)


def with_tails(value: Expr, samples: list[Sample]) -> Expr:
    """Adds tail guards: where fp32 fails far from zero, uses the function's polynomial asymptote.

    The polynomial would change with a parameter, so this is only for formulas without any.
    """
    for sign in (1, -1):
        side = [s for s in samples[::sign] if s.x * sign >= FAR]
        if all(s.truth is not None for s in side):
            value = _with_tail(value, side, sign)
    return value


def _with_tail(value: Expr, side: list[Sample], sign: int) -> Expr:
    def beyond(start: Sample) -> Expr:
        edge = number(start.x)
        return call("less", edge, X) if sign > 0 else call("less", X, edge)

    failures = [i for i, s in enumerate(side) if s.is_inexact() or s.hides_overflow()]
    if not failures:
        return value
    for asymptote in _asymptotes(side[-1]):
        fitting = len(list(itertools.takewhile(functools.partial(_fits, asymptote), side[::-1])))
        # Start a sample early: the last good one may rely on subnormals, which a GPU flushes.
        start = max(len(side) - fitting, failures[0] - 2)
        if fitting > 2 and start < failures[-1]:
            tail = sum(number(c) * X**k for k, c in asymptote.items())
            return where(beyond(side[start]), sympy.S.Zero + tail, value)
    overflowed = list(itertools.takewhile(Sample.overflow, side[::-1]))
    if any(s.hides_overflow() for s in overflowed):
        direction = side[-1].overflow() * sign
        return choose("overflow", beyond(overflowed[-1]), direction * sympy.oo * X, value)
    return value


def _asymptotes(far: Sample) -> Iterator[dict[int, float]]:
    """Polynomials, as coefficients by power, that pass through the farthest sample."""
    value, slope, *_ = far.truth or ()
    x = mp.mpf(far.x)
    for asymptote in (
        {0: value},
        {0: value - slope * x, 1: slope},
        {2: value / x**2},
        {3: value / x**3},
    ):
        if all(abs(c) < 1e30 for c in asymptote.values()):
            yield {k: float(c) for k, c in asymptote.items() if abs(c) > 1e-30}


def _fits(asymptote: dict[int, float], sample: Sample) -> bool:
    x = mp.mpf(sample.x)
    value = sum(c * x**k for k, c in asymptote.items())
    slope = sum(k * c * x ** (k - 1) for k, c in asymptote.items())
    pairs = zip((value, slope), sample.truth or (), strict=False)
    return all(abs(ours - true) <= 1e-9 * abs(true) + 1e-12 for ours, true in pairs)
