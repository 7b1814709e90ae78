"""Outcomes that are mostly zero, however they are coded."""

import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression

import pa_sim as pa

OUTCOMES = {
    "events": lambda rng, link: 1.0 * (rng.logistic(size=len(link)) < link),
    "counts": lambda rng, link: rng.binomial(3, special.expit(link - 1)),
    "claims": lambda rng, link: (rng.logistic(size=len(link)) < link) * rng.gamma(2, 0.5, len(link)),
}


def effect(kind, seed, coded=lambda y: y, **options):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=1000)
    x = rng.logistic(size=1000) < 0.7 * z
    table = {"Z": z, "X": x, "Y": coded(OUTCOMES[kind](rng, x + 1.4 * z - 3))}
    return pa.total_variation_from_data(table, "X", "Y", 0, 1, confounders=["Z"], **options).causal


@pytest.mark.parametrize("learner", [None, LogisticRegression()])
@pytest.mark.parametrize(("zero", "step"), [(1, 1), (0, 100), (-1, 2), (2, -1)])
def test_two_values_give_the_same_interval_in_any_coding(zero, step, learner):
    usual, coded = effect("events", 0, learner=learner), effect("events", 0, lambda y: zero + step * y, learner=learner)
    # Reversed codes are sorted into other folds.
    slack = 0.3 if learner is not None and step < 0 else 0.01
    assert sorted(end / step for end in coded.interval()) == pytest.approx(usual.interval(), abs=slack * usual.se)


@pytest.mark.parametrize("kind", ["counts", "claims"])
def test_standard_errors_match_the_spread_of_repeated_samples(kind):
    values, errors = np.transpose([(found.value, found.se) for found in (effect(kind, seed) for seed in range(60))])
    assert 0.7 < np.median(errors) / values.std() < 1.5
