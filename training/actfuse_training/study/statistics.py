"""Student's t intervals, paired tests, and Holm's correction for several comparisons."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from scipy.special import stdtr, stdtrit

ALPHA = 0.05

K = TypeVar("K")
BySeed = Mapping[int, float | None]  # None: that seed's run diverged


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds. `margin` is half of its 95% interval, and `p` tests it against zero."""

    values: tuple[float, ...]
    diverged: int = 0  # the number of seeds that diverged, and so are not in `values`
    margin: float | None = None
    p: float | None = None

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    def verdict(self, higher: str = "better", lower: str = "worse") -> str:
        """For an estimate of a difference: its sign if it is significant, else why not."""
        if self.diverged:
            return "no verdict: diverged"
        if self.p is None:
            return "no verdict: one seed" if self.values else "no verdict: no pair"
        if self.p >= ALPHA:
            return "tie"
        return higher if sum(self.values) > 0 else lower


def estimate(by_seed: BySeed, resolution: float = 0.0) -> Estimate:
    """`resolution` is a floor for the standard deviation. An accuracy moves in steps of one test
    image, so a few seeds can agree exactly by chance."""
    values = tuple(value for value in by_seed.values() if value is not None)
    n, diverged = len(values), len(by_seed) - len(values)
    if n < 2:
        return Estimate(values, diverged)
    mean = statistics.fmean(values)
    error = max(statistics.stdev(values), resolution) / math.sqrt(n)
    t = abs(mean) / error if error else math.inf if mean else 0.0
    # The seeds that did not diverge are a biased sample, so they get an interval but no test.
    p = None if diverged else 2 * float(stdtr(n - 1, -t))
    return Estimate(values, diverged, error * float(stdtrit(n - 1, 1 - ALPHA / 2)), p)


def difference(
    these: Sequence[BySeed], those: Sequence[BySeed], resolution: float = 0.0
) -> Estimate:
    """The mean of `these` minus the mean of `those`, seed by seed, on the seeds that all have."""
    differences: dict[int, float | None] = {}
    for seed in sorted(set.intersection(*(set(runs) for runs in (*these, *those)))):
        a, b = ([v for runs in side if (v := runs[seed]) is not None] for side in (these, those))
        complete = len(a) == len(these) and len(b) == len(those)
        differences[seed] = statistics.fmean(a) - statistics.fmean(b) if complete else None
    return estimate(differences, resolution)


def holm(family: Mapping[K, Estimate]) -> dict[K, Estimate]:
    """Raises each p so that the chance of any false verdict in the family is at most `ALPHA`."""
    tested = sorted(
        ((e.p, key) for key, e in family.items() if e.p is not None), key=lambda pair: pair[0]
    )
    adjusted, floor = dict(family), 0.0
    for rank, (p, key) in enumerate(tested):
        floor = max(floor, min(1.0, p * (len(tested) - rank)))
        adjusted[key] = dataclasses.replace(family[key], p=floor)
    return adjusted
