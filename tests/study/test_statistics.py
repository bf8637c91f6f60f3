import numpy as np
import pytest
from scipy import stats

from actfuse_training.study.statistics import Estimate, difference, estimate, holm


def seeds(*values):
    return dict(enumerate(values))


def test_a_difference_is_scipys_paired_test():
    a, b = [90.1, 92.3, 88.0, 91.0], [89.0, 91.5, 87.7, 89.6]
    found, expected = difference([seeds(*a)], [seeds(*b)]), stats.ttest_rel(a, b)
    assert found.p == pytest.approx(expected.pvalue)
    interval = found.mean - found.margin, found.mean + found.margin
    assert interval == pytest.approx(tuple(expected.confidence_interval()))
    assert found.verdict() == "better"  # though the two sides overlap
    assert difference([seeds(*b)], [seeds(*a)]).verdict() == "worse"


def test_pairs_go_by_seed_and_groups_by_their_mean():
    assert difference([{2: 5.0, 0: 1.0, 7: 9.0}], [seeds(0.0, 8.0, 3.0)]).values == (1.0, 2.0)
    assert difference([seeds(1.0, 2.0), seeds(3.0, 6.0)], [seeds(1.0, 1.0)]).values == (1.0, 3.0)


@pytest.mark.parametrize(
    ("values", "verdict"),
    [
        ((), "no verdict: no pair"),
        ((30.0,), "no verdict: one seed"),
        ((1.0, -0.5, 0.7), "tie"),
        ((0.0, 0.0, 0.0), "tie"),
        ((0.25, 0.25, 0.25), "tie"),  # one test image on every seed
        ((5.0, 5.0, 5.0), "better"),
        ((5.0, 5.1, 5.0, None), "no verdict: diverged"),
    ],
)
def test_verdicts(values, verdict):
    assert difference([seeds(*values)], [seeds(*[0.0] * len(values))], 0.25).verdict() == verdict


def test_holm_steps_down_and_counts_only_tests():
    family = {key: Estimate((1.0,), p=p) for key, p in enumerate([0.04, 0.01, None, 0.03, 0.9])}
    adjusted = [e.p for e in holm(family).values()]
    assert adjusted == [pytest.approx(0.09), 0.04, None, pytest.approx(0.09), 0.9]


def test_equal_activations_get_a_false_verdict_in_at_most_one_study_in_twenty():
    studies = np.random.default_rng(0).normal(size=(1000, 7, 3))
    false = 0
    for base, *others in studies:
        family = holm({i: estimate(seeds(*(other - base))) for i, other in enumerate(others)})
        false += any(e.verdict() != "tie" for e in family.values())
    assert 20 <= false <= stats.binom.ppf(0.99, len(studies), 0.05)
