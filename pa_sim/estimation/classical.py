"""Regression alone and weighting alone, to compare with the robust estimator; and errors by the bootstrap."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pandas as pd

from pa_sim.estimation.arms import Arm
from pa_sim.estimation.influence import ScoredLevel, mean_outcome
from pa_sim.estimation.nuisances.learners import Learner
from pa_sim.estimation.nuisances.regressions import Nuisances, OutcomeRegression
from pa_sim.learners.units import Units
from pa_sim.terms import Array

FEWEST_ARM_ROWS_IN_CELL = 30  # enough for a cell's mean to be close to normal


@dataclass(frozen=True)
class Refitted:
    """An estimate with no influence function. `replicate` repeats it with each row's weight multiplied."""

    value: float
    replicate: Callable[[Array], float]


def plug_in(given: Nuisances, arm: Arm, is_largest: bool) -> ScoredLevel | Refitted:
    """The mean prediction, with every row's treatment set to the arm's value."""
    seen, learner = given.seen, given.seen.learners.outcome
    if not (arm.is_dose or given.columns):
        return mean_outcome(seen.y, given.shares(arm), given.units)
    if not (arm.is_dose or is_largest) and (exact := _cell_means(given, arm)):
        return exact
    if learner is None:
        return given.regression(arm).mean(given.shares(), np.zeros(len(seen.y)))[0]
    # Classical standardisation: the user's one model, on all the rows.
    own, value = (seen.frame[seen.treatment], arm.code) if arm.is_dose else (arm.rows.astype(np.float64), 1.0)
    features, wanted = given.features.copy(), given.features.copy()
    features[seen.treatment], wanted[seen.treatment] = own, value

    def replicate(times: Array) -> float:
        predict = _refit(learner, features, seen.y, given.units, times)
        return float(np.average(predict(wanted), weights=given.units.weights * times))

    return Refitted(replicate(np.ones(len(seen.y))), replicate)


def _cell_means(given: Nuisances, arm: Arm) -> ScoredLevel | None:
    """A level over a few well-filled cells needs no model, which could only add bias."""
    y, cells = given.seen.y, given.features.groupby(list(given.columns), observed=True).ngroup().to_numpy()
    if np.bincount(cells, arm.rows).min() < FEWEST_ARM_ROWS_IN_CELL:
        return None
    everyone, own = given.shares(), given.shares(arm)
    means = (np.bincount(cells, own * y) / np.bincount(cells, own))[cells]
    balancing = own * (np.bincount(cells, everyone) / np.bincount(cells, own))[cells]
    return OutcomeRegression(given.units, means, y - means, means, y - means).mean(everyone, balancing)[0]


def inverse_weighting(given: Nuisances, arm: Arm) -> ScoredLevel | Refitted:
    """The arm's mean outcome, with each row weighted by the inverse of its propensity."""
    y, units, learner = given.seen.y, given.units, given.seen.learners.propensity
    floor, indicator = given.least_propensity(arm), arm.rows.astype(np.float64)
    if not given.columns:
        return mean_outcome(y, given.shares(arm), units)
    if learner is not None:

        def replicate(times: Array) -> float:
            propensity = _refit(learner, given.features, indicator, units, times)(given.features)
            return float(np.average(y, weights=given.shares(arm) * times / propensity.clip(min=floor)))

        return Refitted(replicate(np.ones(len(y))), replicate)
    fit, sign = given.treatment_fit(arm)
    propensity = fit.mean(sign * fit.link)
    level = mean_outcome(y, given.shares(arm) / propensity.clip(min=floor), units)
    pulls, biases = fit.error_of(fit.design.total(-level.scores * (1 - propensity) * (propensity > floor)))
    return level + ScoredLevel(0.0, pulls * (indicator - propensity), biases)


def _refit(
    learner: Learner, features: pd.DataFrame, y: Array, units: Units, times: Array
) -> Callable[[pd.DataFrame], Array]:
    """Whole rows are repeated, so that a learner needs no weights unless the table has them."""
    if units.counts is not None:
        return learner.fit(features[times > 0], y[times > 0], (units.weights * times)[times > 0])
    drawn = np.repeat(np.arange(len(y)), times.astype(int))
    return learner.fit(features.iloc[drawn], y[drawn], units.weights[drawn])


def by_bootstrap(
    level: ScoredLevel | Refitted, units: Units, arms: Sequence[Arm], replicates: int, seed: int
) -> ScoredLevel:
    """The level with a score for each resample, in place of each row. An influence function is only reweighted.

    One seed gives every level the same resamples, so that the errors of their differences are right.
    """
    # A resample that misses an arm estimates nothing.
    resamples = (t for t in chain.from_iterable(units.resample(replicates, seed)) if all(t[a.rows].any() for a in arms))
    if isinstance(level, Refitted):
        values, level = np.array([level.replicate(times) for times in resamples]), ScoredLevel(level.value)
    else:
        values = np.array([np.sum(times * level.scores) for times in resamples])
    return replace(level, scores=(values - values.mean()) / np.sqrt(len(values) - 1), slopes=0.0)
