"""Says where a formula is undefined, and where fp32 computes it badly."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

from actfuse.activations.formula.precise import Real, Undefined, evaluate, mp
from actfuse.activations.formula.samples import POINTS, Sample
from actfuse.activations.formula.tree import Formula, Node

ACCURATE_TO = 30.0  # accuracy is checked up to this |x|
FINITE_TO = 65504.0  # and NaN or infinity is reported up to this one


def problems(formula: Formula, samples: list[Sample]) -> list[str]:
    """Phrases that follow the formula in a sentence."""

    def is_defined(x: float) -> bool:
        try:
            evaluate(formula.tree, mp.mpf(x), formula.params)
        except Undefined:
            return False
        return True

    gaps = [_describe_gap(run, is_defined) for run in _runs(samples, _is_undefined)]
    gaps += [f"x = {x:g}" for x in _poles(formula)]
    found = [f"is undefined for {' and '.join(list(dict.fromkeys(gaps))[:4])}"] if gaps else []
    tests: dict[str, Callable[[Sample], bool]] = {
        "is not finite in float32": lambda s: s.is_broken(0),
        "has no finite derivative": lambda s: s.is_broken() and not s.is_broken(0),
        "loses accuracy in float32": lambda s: (
            abs(s.x) <= ACCURATE_TO and s.is_inexact() and not s.is_broken()
        ),
    }
    near = [s for s in samples if abs(s.x) <= FINITE_TO]
    for problem, test in tests.items():
        spans = [
            f"x = {run[0]:.3g}" if run[0] == run[1] else f"{run[0]:.3g} <= x <= {run[1]:.3g}"
            for _, *run, _ in _runs(near, test)
        ]
        found += [f"{problem} at {' and '.join(spans[:4])}"] * bool(spans)
    return found


def _is_undefined(sample: Sample) -> bool:
    return sample.truth is None


def _runs(samples: list[Sample], test: Callable[[Sample], bool]) -> list[list[float]]:
    """For each run of samples that meet `test`: the x before it, its first, its last, the next."""
    xs = [-math.inf, *(s.x for s in samples), math.inf]
    groups = itertools.groupby(range(len(samples)), key=lambda index: test(samples[index]))
    runs = [list(group) for met, group in groups if met][:4]
    return [[xs[run[0]], xs[run[0] + 1], xs[run[-1] + 1], xs[run[-1] + 2]] for run in runs]


def _boundary(inside: float, outside: float, test: Callable[[float], bool]) -> float:
    """Where `test` changes between two points, to five digits."""
    state = test(inside)
    for _ in range(24):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if test(middle) == state else (inside, middle)
    return float(f"{inside:.5g}") + 0.0 if abs(inside) > 1e-9 else 0.0


def _describe_gap(run: list[float], is_defined: Callable[[float], bool]) -> str:
    before, first, last, after = run
    low, high = (
        _boundary(inside, outside, is_defined) if math.isfinite(outside) else None
        for inside, outside in ((first, before), (last, after))
    )

    def sign(edge: float) -> str:
        return "<" if is_defined(edge) else "<="

    if low is None:
        return "every x" if high is None else f"x {sign(high)} {high:g}"
    if high is None:
        return f"x {sign(low).replace('<', '>')} {low:g}"
    return f"x = {low:g}" if low == high else f"{low:g} {sign(low)} x {sign(high)} {high:g}"


def _poles(formula: Formula) -> list[float]:
    """Points between the samples at which a divisor passes through zero."""

    def value(node: Node, x: float) -> Real:
        try:
            return evaluate(node, mp.mpf(x), formula.params)
        except Undefined:
            return mp.nan

    found = []
    for divisor in dict.fromkeys(_divisors(formula.tree)):
        at = functools.cache(functools.partial(value, divisor))
        pairs = [(x, y) for x, y in itertools.pairwise(POINTS.tolist()) if at(x) * at(y) < 0]
        for left, right in sorted(pairs, key=lambda pair: abs(pair[0]))[:4]:
            root = _boundary(left, right, lambda x, at=at: at(x) > 0)  # type: ignore[misc]
            if abs(at(root)) < 1e-2 * (abs(at(left)) + abs(at(right))):  # and is not a jump
                found.append(root)
    return sorted(found)


def _divisors(node: Node) -> Iterator[Node]:
    """A divisor under `where` may be zero only where the other branch is taken, and is left out."""
    inverse = node.op == "^" and node.args[1].is_constant and evaluate(node.args[1]) < 0
    if node.op == "inv" or inverse:
        divisor = node.args[0]
        while divisor.op in ("^", "abs", "sqrt"):
            divisor = divisor.args[0]
        yield divisor
    for arg in () if node.op == "where" else node.args:
        yield from _divisors(arg)
