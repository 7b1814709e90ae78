"""The two regressions that every estimator needs: of an outcome, and of the treatment, on some columns."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy.optimize import isotonic_regression

from pa_sim.estimation.arms import Arm
from pa_sim.estimation.influence import ResidualMoments, ScoredLevel, mean_level, mean_outcome
from pa_sim.estimation.nuisances.learners import Learners
from pa_sim.estimation.units import with_copies_clustered
from pa_sim.learners.covariates import Column, Covariate, Points
from pa_sim.learners.fit import Fit, extend_fit, fit_curves, is_binary
from pa_sim.learners.ridge import DesignMatrix, Ridge, Sample
from pa_sim.learners.units import Units
from pa_sim.tables.cells import Mask, is_categorical
from pa_sim.tables.rows import numbers_of
from pa_sim.terms import Array

Columns = tuple[str, ...]

# Half way from HC2, whose intervals are short under uneven weights, to leaving a row out, whose intervals are long.
LEVERAGE_POWER = 0.75
CLUSTER_FOLDS = 20  # leaving out 5% of the clusters at a time is close to leaving out one
# Past a few columns, a fit only extends the one before it, until they have doubled since the last full search.
GROWTH_BEFORE_REFIT, FEWEST_COLUMNS_TO_EXTEND = 2, 8


@dataclass(frozen=True)
class Observations:
    """A table that is ready to learn from.

    Attributes
    ----------
    frame
        The covariates and the column `treatment`.
    units, learning
        The units that errors are counted by, and those that learners and overlap take as independent.
    """

    frame: pd.DataFrame
    treatment: str
    y: Array
    units: Units
    learning: Units
    learners: Learners
    seed: int
    points: Points
    _covariates: dict[Hashable, Covariate] = field(default_factory=dict)

    @classmethod
    def of(cls, frame: pd.DataFrame, treatment: str, y: Array, units: Units, learners: Learners, seed: int) -> Self:
        points = Points({name: numbers_of(column) for name, column in frame.items()}, len(frame))
        learning = with_copies_clustered(units, frame.drop(columns=treatment), (y, points.columns[treatment]))
        return cls(frame, treatment, y, units, learning, learners, seed, points)

    def covariate(self, name: Hashable) -> Covariate:
        """One for each column, so that every fit shares its curves."""
        if name not in self._covariates:
            self._covariates[name] = Covariate.fit(Column(name), self.points, is_categorical(self.frame[name]))
        return self._covariates[name]

    def sample(self, y: Array) -> Sample:
        return Sample(self.points, y, self.learning.effective(), is_binary(y))

    def held_out(self, fit: Fit, power: float = LEVERAGE_POWER) -> Array:
        """How each row's link moves when its unit or cluster is left out of `fit`: wholly, at a `power` of 1."""
        if self.learning.clusters is None:
            return fit.sample.working(fit.link)[0] * (1 - (1 - fit.leverage) ** -power)
        folds = self.learning.folds(CLUSTER_FOLDS, self.seed)
        coefficients = fit.without(folds, int(folds.max()) + 1)
        links = [np.einsum("ij,ji->i", coefficients[folds[rows]], block) for rows, block in fit.design.chunks()]
        return np.asarray(np.concatenate(links) - fit.link)


@dataclass(frozen=True)
class OutcomeRegression:
    """An estimate of E[y | arm, columns].

    Attributes
    ----------
    predictions
        At every row, with the treatment set to the arm's value.
    residuals
        At each row's own treatment. Only those in the arm need be right.
    held_out, errors
        The same two, from a fit that never saw the row. They give the standard errors.
    fit, design, at_value
        The default learner's fit, its features where it predicts, and the rows whose treatment has that value already.
    is_dose
        Whether the value is one of a continuous treatment's.
    """

    units: Units
    predictions: Array
    residuals: Array
    held_out: Array
    errors: Array
    fit: Fit | None = None
    design: DesignMatrix | None = None
    at_value: Mask | None = None
    is_dose: bool = False

    def correction(self, target: Array, balancing: Array) -> tuple[ScoredLevel, Array]:
        """``balancing @ residuals``, with the error that it leaves in ``target @ predictions``.

        Also the derivative of their sum by each row's y. The default learner is linear in y, or nearly, so it can say
        how far the weights fail to balance its features, and what that costs in variance and in bias.

        No propensity undoes the smoothing of a dose's curve, so the fit's own weights are added, which smooths the
        residuals once more (Tukey's twicing). Otherwise an interval would rest on the prior for the curve's bends:
        too wide where it has none, and too narrow where it has more than usual.
        """
        if self.fit is None:
            return mean_outcome(self.errors, balancing, self.units), balancing
        if self.is_dose:
            balancing = balancing + self._error(target, balancing)[0]
        pulls, biases = self._error(target, balancing)
        slopes = balancing + pulls
        return ScoredLevel(float(balancing @ self.residuals), slopes * self.errors, biases, slopes), slopes

    def _error(self, target: Array, balancing: Array) -> tuple[Array, dict[Hashable, Array]]:
        """`Fit.error_of` what `balancing` leaves unbalanced."""
        fit = self.fit
        assert fit is not None
        assert self.design is not None
        assert self.at_value is not None
        wanted, weighted = target * fit.slope(self.predictions), balancing * fit.slope(fit.mean(fit.link))
        if balancing[~self.at_value].any():
            imbalance = self.design.total(wanted) - fit.design.total(weighted)
        else:  # the weighted rows have the same features in both, which saves a pass
            imbalance = self.design.total(wanted - weighted)
        return fit.error_of(imbalance)

    def mean(self, target: Array, balancing: Array) -> tuple[ScoredLevel, Array]:
        """The doubly robust mean over `target`, whose shares add up to 1, and its derivative by each row's y."""
        correction, slopes = self.correction(target, balancing)
        plug_in = replace(mean_level(self.held_out, target, self.units), value=float(target @ self.predictions))
        return plug_in + correction, slopes


class Nuisances:
    """The regressions on one set of `columns`, each fitted when it is first needed.

    Parameters
    ----------
    previous, whole
        Those on the set before it in an order, and on the last set. With many columns, the default learner extends
        the fits of the first with what it found for the second.
    """

    def __init__(
        self,
        seen: Observations,
        columns: Columns,
        previous: "Nuisances | None" = None,
        whole: "Nuisances | None" = None,
    ) -> None:
        self.seen, self.columns, self.units, self._whole = seen, columns, seen.units, whole
        self._fits, self._starts, self._afresh = dict[Hashable, Fit](), dict[Hashable, Ridge](), len(columns)
        self._regressions, self._propensities = dict[float, OutcomeRegression](), dict[bytes, Array]()
        if (
            previous is not None
            and whole is not None
            and set(previous.columns) < set(columns) < set(whole.columns)
            and FEWEST_COLUMNS_TO_EXTEND < len(columns) < GROWTH_BEFORE_REFIT * previous._afresh
        ):
            self._starts, self._afresh = {key: fit.ridge for key, fit in previous._fits.items()}, previous._afresh
            self._added = [seen.covariate(name) for name in columns if name not in previous.columns]

    @property
    def features(self) -> pd.DataFrame:
        return self.seen.frame[list(self.columns)]

    def _learn(self, key: Hashable, y: Array, focus: Covariate | None = None) -> Fit:
        if key not in self._fits and key in self._starts and self._whole is not None:
            self._fits[key] = extend_fit(self._starts[key], self._added, self._whole._learn(key, y, focus))
        elif key not in self._fits:
            covariates = [*filter(None, [focus]), *map(self.seen.covariate, self.columns)]
            self._fits[key] = fit_curves(covariates, self.seen.sample(y), focus=focus, bumps=True)
        return self._fits[key]

    @cached_property
    def _outcome(self) -> tuple[Fit, Array]:
        """One fit serves every value of the treatment. Arms share what their functions have in common."""
        fit = self._learn("outcome", self.seen.y, self.seen.covariate(self.seen.treatment))
        return fit, self.seen.held_out(fit)

    def regression(self, arm: Arm) -> OutcomeRegression:
        """E[outcome | arm, columns]."""
        if arm.code not in self._regressions:
            if len(self._regressions) > 1:  # the front door goes through many arms, and each holds a design
                self._regressions.popitem()
            self._regressions[arm.code] = self._regress(arm)
        return self._regressions[arm.code]

    def _regress(self, arm: Arm) -> OutcomeRegression:
        y, learner, points = self.seen.y, self.seen.learners.outcome, self.seen.points
        if not self.columns and not arm.is_dose:
            mean = np.full(len(y), self.shares(arm) @ y)
        elif learner is not None:
            mean = learner.cross_fit(self.features, y, self.seen.learning, arm.rows)
        else:
            (fit, shift), at_value = self._outcome, points.columns[self.seen.treatment] == arm.code
            design = fit.at(points.with_value(self.seen.treatment, arm.code))
            link, residuals = design.combine(fit.ridge.coefficients), y - fit.mean(fit.link)
            held_out, errors = fit.mean(link + shift), y - fit.mean(fit.link + shift)
            return OutcomeRegression(
                self.units, fit.mean(link), residuals, held_out, errors, fit, design, at_value, arm.is_dose
            )
        return OutcomeRegression(self.units, mean, y - mean, mean, y - mean)

    def of(self, y: Array, *, by_default: bool = False) -> "Nuisances":
        """The same, with `y` in place of the outcome. It comes from a fitted mean, so a classifier can't learn it."""
        seen, learner = self.seen, self.seen.learners.outcome
        learner = None if by_default or learner is None or learner.classifies else learner
        return Nuisances(replace(seen, y=y, learners=replace(seen.learners, outcome=learner)), self.columns)

    def noise(self, arms: Sequence[Arm]) -> ResidualMoments | None:
        """What the outcome's residuals should be like, in the rows of `arms` and in any others that were fitted."""
        y, numbers = self.seen.y, np.zeros(len(self.seen.y), dtype=np.intp)
        errors, pooled = self.regression(arms[0]).errors, self.regression(arms[0]).fit is not None
        for number, arm in enumerate(() if arms[0].is_dose else arms, 1):
            errors, numbers[arm.rows] = np.where(arm.rows, self.regression(arm).errors, errors), number
        return ResidualMoments.of(y, y - errors, numbers, self.units.weights * (pooled | (numbers > 0)))

    def treatment_fit(self, arm: Arm) -> tuple[Fit, int]:
        """The default learner's fit to a dose or to the arm's indicator, and -1 if it is to the opposite."""
        if arm.is_dose:
            return self._learn("dose", self.seen.points.columns[self.seen.treatment]), 1
        rows, key = _either_side(arm)
        return self._learn(key, rows.astype(np.float64)), -1 if arm.rows[0] else 1

    def likeness(self, arm: Arm) -> Array:
        """A held-out score that is higher for rows more like the arm's. Overlap is a fact about the data, and a
        forest gives propensities of exactly 0, so this always comes from the default learner."""
        fit, sign = self.treatment_fit(arm)
        link = fit.link + self.seen.held_out(fit, power=1)
        return np.asarray(-np.abs(fit.mean(link) - arm.code) if arm.is_dose else sign * link)

    def propensity(self, arm: Arm) -> Array:
        """P(arm | columns) at every row."""
        (rows, key), weights, learner = _either_side(arm), self.units.weights, self.seen.learners.propensity
        if key not in self._propensities:
            if not self.columns:
                found = np.full(len(rows), self.shares() @ rows)
            elif learner is None:
                fit = self.treatment_fit(arm)[0]
                found = fit.mean(fit.link)
            else:
                found = learner.cross_fit(
                    self.features, rows.astype(np.float64), self.seen.learning, np.ones_like(rows)
                )
                found = _calibrated(found, rows, weights)
            self._propensities[key] = found
        return 1 - self._propensities[key] if arm.rows[0] else self._propensities[key]

    def least_propensity(self, arm: Arm) -> float:
        """The least to divide by, so that no one row decides an estimate. It falls as the arm grows."""
        size = max(self.units.count(arm.rows), 3)
        return float(self.shares() @ arm.rows) * min(2 / (math.sqrt(size) * math.log(size)), 0.5)

    def inverse_propensity(self, arm: Arm) -> Array:
        return np.asarray(1 / self.propensity(arm).clip(min=self.least_propensity(arm)))

    def effective_rows(self, arm: Arm, target: Arm | None = None) -> float:
        """Kish's effective size of the arm, once it is weighted to look like the target."""
        weights = self.shares(arm) if arm.is_dose else self.balancing(arm, target)
        return 1 / float(weights @ self.units.per_unit(weights))

    def balancing(self, arm: Arm, target: Arm | None = None) -> Array:
        """Weights that turn a mean of residuals into what the regression misses in `target`, or in the whole table.

        They are inverse propensities. For a dose they are those of a partly linear model (Robinson 1988), which
        corrects the dose's slope for whatever moves both it and the outcome.
        """
        weights = self.units.weights
        if arm.is_dose:
            doses, own = self.seen.points.columns[self.seen.treatment], self.dose_residuals(arm)
            distance = arm.code - self.shares(target) @ doses
            return np.asarray(distance * weights * own / ((weights * own) @ doses or math.inf))
        found = weights * arm.rows * self.inverse_propensity(arm)
        found = found if target is None else found * self.propensity(target).clip(min=1e-12)
        return np.asarray(found / found.sum())

    def dose_residuals(self, arm: Arm) -> Array:
        fit = self.treatment_fit(arm)[0]
        return self.seen.points.columns[self.seen.treatment] - fit.mean(fit.link)

    def shares(self, target: Arm | None = None) -> Array:
        """Each row's share of `target`, or of the whole table."""
        weights = self.units.weights if target is None else self.units.weights * target.rows
        return np.asarray(weights / weights.sum())


def _either_side(arm: Arm) -> tuple[Mask, bytes]:
    """The arm or its opposite, whichever lacks the first row, and a key: both values of a treatment share one fit."""
    rows = arm.rows != arm.rows[0]
    return rows, np.packbits(rows).tobytes()


def _calibrated(propensity: Array, rows: Mask, weights: Array) -> Array:
    """Keep each propensity within a factor of two of how often rows with such propensities are among `rows`.

    A learner that extrapolates can be sure of rows that it gets wrong, and their weights would swamp an estimate.
    """
    rank = np.unique(propensity, return_inverse=True)[1]
    mass = np.bincount(rank, weights)
    seen = isotonic_regression(np.bincount(rank, weights * rows) / mass, weights=mass).x[rank]
    return np.asarray(propensity.clip(seen / 2, (1 + seen) / 2))
