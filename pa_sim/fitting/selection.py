"""The choice of a mechanism for a column."""

from typing import Any, Protocol

import numpy as np

from pa_sim.errors import Error
from pa_sim.fitting.mechanisms.continuous import Continuous
from pa_sim.fitting.mechanisms.discrete import FEWEST_EVENTS, Choice, Count
from pa_sim.fitting.mechanisms.predictors import Inputs
from pa_sim.fitting.mechanisms.training import Parameters, Training
from pa_sim.terms import Array

MOST_ORDINAL = 10  # values. Each takes a fit of its own, and more are better served by a mean and a spread.
MOST_CATEGORIES = 100  # of a column with parents, for the same reason
FEWEST_ROWS_A_SLOPE = 5
LARGEST_FIRST_COUNT = 3  # whole numbers that never come this near zero are rounded measurements, such as ages
NOT_A_COUNT = 1e-3  # a p-value, below which counts are neither Poisson nor negative binomial


class Mechanism(Protocol):
    """A column's distribution given its parents. `kind` describes it."""

    @property
    def kind(self) -> str: ...
    def distribution(self, inputs: Inputs) -> Any: ...
    def mean(self, inputs: Inputs) -> Array: ...
    def ranks(self, inputs: Inputs, y: Array) -> tuple[Array, Array]:
        """At each row, the probability of less than `y`, and of at most `y`."""


def fit_mechanism(name: str, training: Training, y: Array, kind: str) -> tuple[Mechanism, Parameters]:
    """The mechanism for a column of this `kind`: "categorical", "ordinal" or "numeric"."""
    values = np.unique(y)
    if len(values) < 2:
        raise Error(f"{name!r} has one value in every usable row, so it has no mechanism to learn. Leave it out.")
    slopes, rows = sum(parent.width(1) for parent in training.parents), training.units.count()
    if rows < (needed := FEWEST_ROWS_A_SLOPE * (slopes + 1)):
        raise Error(
            f"Too few rows for the mechanism of {name!r}: its parents and their categories need {needed:,}, and "
            f"there are {rows:,.0f}. Give it fewer parents, or merge categories."
        )
    if len(values) == 2:
        if training.parents and (rare := min(training.units.count(y == value) for value in values)) < FEWEST_EVENTS:
            raise Error(
                f"Too few rows for the mechanism of {name!r}: its rarer value occurs {rare:.0f} times, and at least "
                f"{FEWEST_EVENTS} are needed."
            )
        return Choice.fit(name, training, y, "binary")
    if kind != "numeric":
        if training.parents and len(values) > MOST_CATEGORIES:
            raise Error(f"{name!r} has parents and {len(values):,} categories. Merge them into {MOST_CATEGORIES}.")
        return Choice.fit(name, training, y, kind)
    few = len(values) <= MOST_ORDINAL
    # A few values that thin out at the top may be a count. Those that don't are a scale, which must not be exceeded.
    open_ended = not few or (
        training.parents and values[0] == 0 and len(values) > 4 and (y == values[-1]).mean() < 0.01
    )
    if open_ended and 0 <= values[0] <= LARGEST_FIRST_COUNT and (values == values.round()).all():
        count, parameters, p_value = Count.fit(name, training, y)
        if p_value > NOT_A_COUNT:
            return count, parameters
    if few:
        return Choice.fit(name, training, y, "ordinal")
    return Continuous.fit(name, training, y, np.random.default_rng(0))
