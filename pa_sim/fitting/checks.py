"""How well fitted mechanisms describe rows, and whether the rows agree with the diagram."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from pa_sim.errors import Error
from pa_sim.fitting.mechanisms.discrete import legendre
from pa_sim.fitting.mechanisms.regressions import projection
from pa_sim.fitting.point import PointModel
from pa_sim.fitting.selection import fit_mechanism
from pa_sim.fitting.table import CompleteRows
from pa_sim.learners.threads import one_blas_thread
from pa_sim.results import Displayed, FrozenMap, TextTable
from pa_sim.tables.cells import Mask
from pa_sim.terms import Array

if TYPE_CHECKING:
    from numpy.typing import NDArray

FOLDS, MOST_ROWS_CHECKED, MOST_ROWS_AT_FIT = 5, 20_000, 3000  # a third of 3,000 rows shows a miss of 0.05
RANKS = np.linspace(0.05, 0.95, 19)
CHANCE = 3.0  # standard errors are taken off each miss, since the largest of hundreds is reported
DOUBTFUL, TOO_POOR = 0.03, 0.15  # misses in probability: one that the check points out, and one that is refused
FALSE_ALARMS = 0.05  # the chance that a right diagram has any of its independences rejected
MOST_CATEGORIES_CHECKED = 8


class MechanismCheck(NamedTuple):
    """One mechanism on held-out rows.

    Attributes
    ----------
    r_squared
        The share of the column's variance that its mean explains. NaN for categories without an order.
    coverage
        The share of rows within their own central 90% intervals.
    miss, where
        The most by which a cumulative probability is off, beyond chance, in any part of the rows; and that part.
    curve
        For each of `RANKS`, the share of rows at or below that rank in their own distributions.
    """

    kind: str
    r_squared: float
    coverage: float
    miss: float
    where: str
    curve: Array


class Independence(NamedTuple):
    """A test that `effect` is independent of `other`, given its parents."""

    effect: str
    other: str
    given: tuple[str, ...]
    p_value: float
    rejected: bool


@dataclass(frozen=True, repr=False)
class FitCheck(Displayed):
    """Each mechanism's fit on held-out rows, and the tests of the independences that the diagram implies."""

    mechanisms: FrozenMap[MechanismCheck]
    independences: tuple[Independence, ...]

    @property
    def rejected(self) -> list[Independence]:
        return [test for test in self.independences if test.rejected]

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.mechanisms.values(), index=list(self.mechanisms)).drop(columns="curve")

    def plot(self) -> "NDArray[Any]":
        """For each mechanism, how far the held-out rows' ranks are from uniform."""
        from pa_sim.plots.calibration import calibration_panels

        return calibration_panels(RANKS, {name: check.curve for name, check in self.mechanisms.items()})

    def tables(self) -> Sequence[TextTable]:
        def shown(value: float, form: str) -> str:
            return "" if np.isnan(value) else format(value, form)

        rows = [
            (name, check.kind, shown(check.r_squared, "z.2f"), shown(check.coverage, ".1%"), shown(check.miss, ".2f"))
            for name, check in self.mechanisms.items()
        ]
        notes = [
            f"The probabilities of {name} are off by {check.miss:.2f} or more {check.where}."
            if check.miss > DOUBTFUL
            else f"{name} has too few rows to be fitted again without some."
            for name, check in self.mechanisms.items()
            if not check.miss <= DOUBTFUL
        ]
        fits = TextTable("Mechanisms on held-out rows", ("", "mechanism", "R²", "in 90% interval", "miss"), rows, notes)
        title = f"The data reject {len(self.rejected)} of the diagram's {len(self.independences)} independences"
        title = title if self.independences else "The diagram implies no independence to test"
        tests = [(f"{t.effect} and {t.other}", ", ".join(t.given), f"{t.p_value:.1g}") for t in self.rejected]
        advice = ["Add an edge between each pair, or a common cause that the table holds."] * bool(tests)
        return [fits, TextTable(title, ("", "given", "p-value") if tests else (), tests, advice)]


def check_fit(point: PointModel, table: CompleteRows) -> FitCheck:
    """Each mechanism is chosen and fitted again without each fold, and predicts that fold."""
    table = table.thinned(MOST_ROWS_CHECKED)
    codes = table.units.draw_codes
    folds = np.random.default_rng(0).permutation(codes.max() + 1)[codes] % FOLDS
    training, checks = table.training(np.random.default_rng(0)), {}
    with one_blas_thread(), torch.no_grad():
        covariates = table.covariates(training, point.parents)
        for name, y in table.columns.items():
            rows, predicted = (
                replace(training, parents=tuple(covariates[p] for p in point.parents[name])),
                np.empty((3, len(y))),
            )
            checks[name] = MechanismCheck(point.mechanisms[name].kind, np.nan, np.nan, np.nan, "", RANKS * np.nan)
            with suppress(Error):  # too few rows are left, which the table of results says
                for held in (folds == fold for fold in np.unique(folds)):
                    mechanism, parameters = fit_mechanism(name, rows.where(~held), y[~held], table.kinds[name])
                    refitted = replace(point, parameters={key: torch.tensor(p.value) for key, p in parameters.items()})
                    inputs = refitted.inputs(table.take(np.flatnonzero(held)))
                    predicted[:, held] = np.broadcast_arrays(mechanism.mean(inputs), *mechanism.ranks(inputs, y[held]))
                below = _below(*predicted[1:])
                curve, unexplained = below @ table.weights / training.size, training.mean((y - predicted[0]) ** 2)
                r_squared = (
                    np.nan
                    if checks[name].kind == "categorical"
                    else 1 - unexplained / training.mean((y - training.mean(y)) ** 2)
                )
                miss = _worst_miss(table, point.parents[name], below)
                checks[name] = MechanismCheck(checks[name].kind, r_squared, curve[-1] - curve[0], *miss, curve)
        return FitCheck(FrozenMap(checks), _independences(point, table))


def require_calibration(point: PointModel, table: CompleteRows) -> None:
    """Refuse a mechanism that does not even describe the rows that it was fitted to."""
    table = table.thinned(MOST_ROWS_AT_FIT)
    inputs = point.inputs(table)
    for name, mechanism in point.mechanisms.items():
        miss, where = _worst_miss(table, point.parents[name], _below(*mechanism.ranks(inputs, table.columns[name])))
        if miss > TOO_POOR:
            raise Error(
                f"No mechanism fits {name!r}: the best one's probabilities are off by {miss:.2f} or more {where}, so "
                "its intervals would be wrong. Look for codes that stand for missing values, cut it into a few "
                "categories, or use pa.spurious_from_data, which needs no mechanisms."
            )


def _below(less: Array, at_most: Array) -> Array:
    """For each of `RANKS`, the chance that each row's rank is below it. A discrete value has a range of ranks."""
    return np.asarray(((RANKS[:, None] - less) / (at_most - less).clip(min=1e-12)).clip(0, 1))


def _worst_miss(table: CompleteRows, parents: Sequence[str], below: Array) -> tuple[float, str]:
    parts: dict[str, Mask] = {"over all rows": np.ones(len(table), dtype=bool)}
    for name in parents:
        column = table.columns[name]
        values, counts = np.unique(column, return_counts=True)
        if table.kinds[name] != "numeric" or len(values) <= 3:
            for value in values[np.argsort(-counts)[:MOST_CATEGORIES_CHECKED]]:
                parts[f"where {name} is {table.shown(name, value)!r}"] = column == value
        else:
            low, high = np.quantile(column, [1 / 3, 2 / 3])
            parts[f"where {name} is at most {low:.3g}"], parts[f"where {name} is over {high:.3g}"] = (
                column <= low,
                column > high,
            )
            parts[f"where {name} is from {low:.3g} to {high:.3g}"] = (column > low) & (column <= high)
    shares = np.array(list(parts.values())) * table.weights
    shares /= shares.sum(1, keepdims=True).clip(min=1e-300)
    draws = np.array([np.bincount(table.units.draw_codes, row) for row in shares])
    errors = np.sqrt(np.outer((draws**2).sum(1), RANKS * (1 - RANKS)))
    misses = (np.abs(shares @ (below.T - RANKS)) - CHANCE * errors).max(1)
    return max(float(misses.max()), 0.0), list(parts)[misses.argmax()]


def _independences(point: PointModel, table: CompleteRows) -> tuple[Independence, ...]:
    """Each variable against each earlier one that is not its parent. Together these imply all the others.

    The test correlates the variable's ranks, which its parents don't predict, with what they don't predict of the
    other's curves. It is a generalised covariance measure (Shah and Peters 2020), with Holm's correction.
    """
    names, training, inputs = list(point.parents), table.training(np.random.default_rng(0)), point.inputs(table)
    covariates, tests = table.covariates(training, {"": tuple(names)}), list[Independence]()
    for place, (name, parents) in enumerate(point.parents.items()):
        if others := [other for other in names[:place] if other not in parents]:
            less, at_most = point.mechanisms[name].ranks(inputs, table.columns[name])
            residuals = legendre(less, at_most, (1, 2)) * np.array([[1.0], [0.7]])
            predicted = projection(replace(training, parents=tuple(covariates[parent] for parent in parents)))
            for other in others:
                curves = training.points.functions(covariates[other], 3)
                tests.append(
                    Independence(name, other, parents, training.p_value(curves - predicted(curves), residuals), False)
                )
    tests.sort(key=lambda test: test.p_value)
    rejected = np.logical_and.accumulate([t.p_value * (len(tests) - k) < FALSE_ALARMS for k, t in enumerate(tests)])
    return tuple(test._replace(rejected=bool(flag)) for test, flag in zip(tests, rejected, strict=True))
