"""The default learner against functions that are known, and against scikit-learn's own checks."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.utils.estimator_checks import parametrize_with_checks

from pa_sim.learners import SplineClassifier, SplineRegressor
from pa_sim.learners.covariates import Box, Column, Covariate, Points
from pa_sim.learners.fit import fit_curves
from pa_sim.learners.ridge import Sample
from pa_sim.learners.units import Units

NOT_REPEATS = {"check_sample_weight_equivalence_on_dense_data": "Knots and tests count rows, whatever their weights."}
SHAPES = {
    "line": lambda z: z[0] + 0.5 * z[1],
    "wave": lambda z: 2 * np.sin(3 * z[0]) + z[1] ** 2,
    "surface": lambda z: 4 * np.sin(z[0] * z[1]),
    "triple": lambda z: 2 * z[0] * z[1] * z[2],
    "corner": lambda z: 3.0 * ((z[0] > 0.3) & (z[1] < 0.5) & (z[2] > -0.5)),
    "index": lambda z: np.exp(z.sum(axis=0) / 3),
}


@parametrize_with_checks([SplineRegressor(), SplineClassifier()], expected_failed_checks=lambda _: NOT_REPEATS)
def test_it_is_a_scikit_learn_estimator(estimator, check):
    check(estimator)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_function_is_learnt_to_within_a_third_of_the_noise(shape):
    rng, f = np.random.default_rng(0), SHAPES[shape]
    seen, unseen = rng.uniform(-1.7, 1.7, (2, 6, 2000))
    fitted = SplineRegressor().fit(seen.T, f(seen) + rng.normal(size=2000))
    assert np.sqrt(np.mean((fitted.predict(unseen.T) - f(unseen)) ** 2)) < 1 / 3


def test_probabilities_are_learnt_from_labels_and_categories():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"job": rng.choice(list("abc"), 6000), "age": rng.uniform(-2, 2, 6000)})
    truth = special.expit(np.where(table.job == "b", table.age**2 - 1, table.age))
    fitted = SplineClassifier().fit(table, np.where(rng.random(6000) < truth, "yes", "no"))
    assert np.abs(pickle.loads(pickle.dumps(fitted)).predict_proba(table)[:, 1] - truth).mean() < 0.03
    assert fitted.predict(pd.DataFrame({"job": ["a", "b", "new"], "age": [-2, -2, 2]})).tolist() == ["no", "yes", "yes"]


def test_a_surface_too_faint_to_pass_a_test_is_still_fitted():
    """It stands two standard errors from zero. What a fit leaves of it is what would bias an adjustment."""
    rng, kept = np.random.default_rng(0), []
    for _ in range(10):
        z = rng.uniform(-1, 1, (8, 1000))
        surface = (z[5] ** 2 - 1 / 3) * z[6]
        fitted = SplineRegressor().fit(z.T, z[5] + z[6] + 0.4 * surface + rng.normal(size=1000))
        left = fitted.predict(z.T) - z[5] - z[6]
        kept.append(left @ surface / (0.4 * surface @ surface))
    assert np.mean(kept) > 0.6


def test_noise_seldom_passes_for_a_step():
    """The test's level is 5%. A false step beside a dose that is asked about biases its effect."""
    rng, stepped = np.random.default_rng(0), 0
    for _ in range(40):
        z = rng.normal(size=(4, 1000))
        points = Points(dict(enumerate(z)), 1000)
        sample = Sample(points, z.sum(0) / 2 + rng.normal(size=1000), Units(np.ones(1000)), binary=False)
        fit = fit_curves([Covariate.fit(Column(name), points) for name in range(4)], sample)
        stepped += any(isinstance(covariate.values, Box) for covariate in fit.ridge.basis.covariates)
    assert stepped <= stats.binom.ppf(0.999, 40, 0.05)


def test_an_outlying_row_is_not_squared():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(500, 2))
    fitted = SplineRegressor().fit(z, z[:, 0] ** 2 + rng.normal(size=500))
    assert abs(fitted.predict([[1e6, 0]])[0]) < 50
