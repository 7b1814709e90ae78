"""What `pa.fit` returns."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyro.distributions as dist
from torch import Tensor

from pa_sim.errors import Error, listed, warn
from pa_sim.fitting.checks import FitCheck, check_fit
from pa_sim.fitting.mechanisms.discrete import FEWEST_EVENTS, Choice
from pa_sim.fitting.point import PointModel
from pa_sim.fitting.table import CompleteRows
from pa_sim.results import Decomposition, Displayed, TextTable
from pa_sim.scm import exogenous
from pa_sim.tables.cells import as_number

ROWS_FOR_OVERLAP = 2000  # a share of them is good to 1%
# A row has almost no chance of a discrete value if its odds are a hundredth of the table's, as in estimation. For a
# continuous value, that is if it lies beyond this quantile of the row's own distribution.
SLIM_ODDS, SLIM_TAIL = 0.01, 1e-3
# Shares of such rows that bring a warning, and a refusal. Mechanisms are smooth, and so reach further than weights do.
DOUBTFUL, UNCOVERED = 0.15, 0.3
CONFINED = 0.05  # a dose whose median is out of reach of this share of rows is nearly a function of its parents
# In the larger of two standard errors. Both estimates are from the same rows, so they differ by less than that.
MOST_DISAGREEMENT = 3.5


class FittedModel(Displayed):
    """A Pyro program for one unit, fitted to a table. Queries use its `posterior` without being asked.

    Attributes
    ----------
    point
        The one best model, without a posterior. A study can take it as its truth.
    posterior
        The draws of each parameter, draws first.
    labels
        For each column of labels, those labels in the order of the site's values 0, 1, ...
    kinds
        The mechanism that was chosen for each column.
    """

    def __init__(self, point: PointModel, posterior: dict[str, Tensor], table: CompleteRows) -> None:
        self.point, self.posterior, self.labels, self._table = point, posterior, point.labels, table
        self.kinds = {name: mechanism.kind for name, mechanism in point.mechanisms.items()}
        self.parameters_outside_plate = tuple(posterior)

    def __call__(self) -> dict[str, Tensor]:
        """Draw a unit. The parameters are sites that stay at their best values, unless a query sets them."""
        best = self.point.parameters
        return self.point.run({name: exogenous(name, dist.Normal(v, 1e-12).to_event(1)) for name, v in best.items()})

    def check(self) -> FitCheck:
        """How well each mechanism predicts held-out rows, and which of the diagram's independences the data reject."""
        return check_fit(self.point, self._table)

    def check_value(self, site: str, value: Any) -> None:
        """Refuse a treatment's value that the table does not have, or that too many of its rows could not have had."""
        if site not in self.kinds:
            return
        number, column, mechanism = float(value), self._table.columns[site], self.point.mechanisms[site]
        case = f"{site} = {self._table.shown(site, number)}"
        if isinstance(mechanism, Choice):
            if number not in mechanism.values:
                known = listed(self._table.shown(site, each) for each in mechanism.values)
                raise Error(f"No overlap: no row has {case}. Its values are {known}.")
            if (times := self._table.take(np.flatnonzero(column == number)).units.count()) < FEWEST_EVENTS:
                raise Error(f"Too few rows: {times} have {case}, and at least {FEWEST_EVENTS} are needed.")
        elif not column.min() <= number <= column.max():
            raise Error(
                f"No overlap: {case} is outside the data, where it runs from {column.min():.6g} to "
                f"{column.max():.6g}. Ask about a value within that range."
            )
        if (share := self._uncovered(site, number)) <= DOUBTFUL:
            return
        finding = f"given {listed(self.point.parents[site])}, {share:.0%} of the rows have almost no chance of {case}"
        # A dose near the end of its range is unlikely for most rows, even where its parents leave it free.
        if share > UNCOVERED and (isinstance(mechanism, Choice) or self._uncovered(site, np.median(column)) > CONFINED):
            raise Error(f"No overlap: {finding}. The limit is {UNCOVERED:.0%}. Keep only the rows where it can occur.")
        warn(f"Overlap is weak: {finding}. For them the answer rests on extrapolation.")

    def _uncovered(self, site: str, value: Any) -> float:
        """The share of rows that have almost no chance of `value`."""
        mechanism, rows = self.point.mechanisms[site], self._table.thinned(ROWS_FOR_OVERLAP)
        less, at_most = mechanism.ranks(self.point.inputs(rows), np.full(len(rows), value))
        if not isinstance(mechanism, Choice):
            return float(np.average(np.minimum(at_most, 1 - less) < SLIM_TAIL, weights=rows.weights))
        chance = at_most - less
        usual = min(float(np.average(chance, weights=rows.weights)), 0.5)
        return float(np.average(chance * (1 - usual) < SLIM_ODDS * (1 - chance) * usual, weights=rows.weights))

    def check_levels(self, treatment: str, outcome: str, x: Any, result: Decomposition) -> None:
        """Refuse a spurious effect that the table contradicts, by an estimate that needs none of the mechanisms."""
        parents, labels = self.point.parents.get(treatment), self.labels.get(treatment, ())
        if not parents or outcome in parents or outcome not in self.kinds:
            return
        x = labels.index(x) if isinstance(x, str) and x in labels else as_number(x)
        if x is None or not isinstance(self.point.mechanisms[treatment], Choice):
            return
        try:
            with warnings.catch_warnings(action="ignore"):
                robust = self._table.doubly_robust(treatment, outcome, x, parents)
        except Error:  # it needs more overlap than a smooth model does, and `check_value` has judged that
            return
        for own, other in zip((result.total, result.levels[-1]), (robust.total, robust.levels[-1]), strict=True):
            if abs(own.value - other.value) > MOST_DISAGREEMENT * max(own.se, other.se):
                what = "the spurious effect" if own is result.total else other.label
                raise Error(
                    f"The fit is too poor for this question: it puts {what} at {own.value:.4g} ± {own.se:.2g}, and "
                    f"the doubly robust estimate is {other.value:.4g} ± {other.se:.2g}. fitted.check() shows which "
                    "mechanism or independence fails, and pa.spurious_from_data needs no mechanisms."
                )

    @property
    def notes(self) -> tuple[str, ...]:
        """What was dropped from the table."""
        return self._table.notes

    def tables(self) -> Sequence[TextTable]:
        rows = [(name, kind, ", ".join(self.point.parents[name])) for name, kind in self.kinds.items()]
        codes = [f"In {name}, the values 0, 1, ... stand for {listed(labels)}." for name, labels in self.labels.items()]
        draws = len(next(iter(self.posterior.values())))
        title = f"Model fitted to {self._table.units.count():,} rows, with {draws} posterior draws"
        return [TextTable(title, ("", "mechanism", "parents"), rows, [*codes, *self.notes])]
