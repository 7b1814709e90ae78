"""The rows that stand for one value of the treatment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pa_sim.errors import Error
from pa_sim.estimation.units import FEWEST_CLUSTERS
from pa_sim.learners.units import Units
from pa_sim.tables.cells import Mask, as_number, is_categorical, plain, rows_equal_to
from pa_sim.tables.rows import numbers_of
from pa_sim.terms import Array

FEWEST_ARM_ROWS = 10  # two for each fold of a user's learner
MOST_DISCRETE_VALUES = 20  # as many as a rating scale or years of schooling have
SHARE_OF_AN_ATOM = 0.05  # a dose that this many rows have exactly, such as 0, is an arm of its own
SHARE_NEAR_A_DOSE, FEWEST_NEAR_A_DOSE = 0.1, 15  # the rows that overlap is judged by
MOST_LABELS_TO_LEARN = 8  # each has a slope of its own for every covariate
BANDS = 8  # their means hold 95% of a normal dose's variance
MOST_ARMS = 100  # each costs the front door three fits


@dataclass(frozen=True)
class Arm:
    """The rows with the treatment at `value` or, for a dose of a continuous treatment, the nearest rows.

    `code` is the value as the learner sees it: a number, or its category's code.
    """

    treatment: str
    value: object
    rows: Mask
    code: float
    is_dose: bool = False

    @property
    def label(self) -> str:
        return f"{self.treatment} = {self.value}"

    @classmethod
    def of(cls, column: pd.Series, rows: Mask) -> "Arm":
        """The arm of `rows`, which share one value of `column`."""
        first = column.iloc[[rows.argmax()]]
        return cls(column.name, plain(first.iloc[0]), rows, float(numbers_of(first)[0]))


def is_continuous(column: pd.Series, values: list[object]) -> bool:
    """Whether a treatment has many values, not all whole, and one of those asked about is no common value."""
    if is_categorical(column) or (column == column.round()).all() or column.nunique() <= MOST_DISCRETE_VALUES:
        return False
    return any((column == as_number(value)).mean() < SHARE_OF_AN_ATOM for value in values)


def find_arm(column: pd.Series, value: object, continuous: bool, units: Units) -> Arm:
    if continuous:
        return _near_dose(column, value)
    hint = ""
    if not is_categorical(column) and column.nunique() > MOST_DISCRETE_VALUES:
        hint = " If the treatment is a dose, set `continuous` to regress on it."
    try:
        rows = rows_equal_to(column, value)
    except Error as error:
        raise Error(f"{error}{hint}") from None
    arm = Arm.of(column, rows)
    if rows.all():
        raise Error(f"Every usable row has {arm.label}. The treatment must take at least two values.")
    if (count := units.count(rows)) < FEWEST_ARM_ROWS:
        raise Error(f"Too few rows: {count} have {arm.label}, and at least {FEWEST_ARM_ROWS} are needed.{hint}")
    if units.draws(rows) < FEWEST_CLUSTERS:
        raise Error(f"The rows with {arm.label} lie in a single cluster, so errors are unknown. Cluster more finely.")
    return arm


def lump_others(column: pd.Series, arms: Sequence[Arm]) -> tuple[pd.Series, tuple[Arm, ...]]:
    """Of many labels, those that were not asked about become one, so that they cost the learner no features."""
    if not is_categorical(column) or len(column.cat.categories) <= MOST_LABELS_TO_LEARN:
        return column, tuple(arms)
    codes = sum(arm.rows * number for number, arm in enumerate(arms, 1))
    lumped = pd.Series(pd.Categorical(codes), column.index, name=column.name)
    return lumped, tuple(replace(arm, code=float(number)) for number, arm in enumerate(arms, 1))


def every_arm(column: pd.Series, weights: Array, continuous: bool) -> list[Arm]:
    """Arms that share out all the rows: one for each value or, of a continuous treatment, each band of doses."""
    values = numbers_of(column)
    if not continuous:
        if len(codes := np.unique(values)) > MOST_ARMS:
            raise Error(
                f"The front door sums over the treatment's values, and {column.name!r} has {len(codes):,}. The limit "
                f"is {MOST_ARMS}. Merge them or, if the treatment is a dose, set `continuous`."
            )
        return [Arm.of(column, values == code) for code in codes]
    bands = np.quantile(values, np.arange(1, BANDS) / BANDS).searchsorted(values)
    rows = [bands == band for band in np.unique(bands)]
    doses = [float(np.average(values, weights=weights * own)) for own in rows]
    return [Arm(column.name, float(f"{dose:.3g}"), own, dose, True) for own, dose in zip(rows, doses, strict=True)]


def _near_dose(column: pd.Series, value: object) -> Arm:
    dose = as_number(value)
    if is_categorical(column):
        raise Error(f"Column {column.name!r} holds categories, so it cannot be a continuous treatment.")
    if dose is None or not column.min() <= dose <= column.max() or column.min() == column.max():
        raise Error(
            f"{value!r} never occurs in column {column.name!r}, whose values run from {column.min():.6g} to "
            f"{column.max():.6g}. Ask about a value within that range."
        )
    distance = (column - dose).abs().to_numpy()
    count = max(int(SHARE_NEAR_A_DOSE * len(column)), FEWEST_NEAR_A_DOSE)
    if (distance <= column.std() / 2).sum() < FEWEST_ARM_ROWS:
        raise Error(
            f"Too few rows: under {FEWEST_ARM_ROWS} have {column.name!r} within half a standard deviation of "
            f"{dose:.6g}. Ask about a more usual value."
        )
    return Arm(column.name, plain(dose), distance <= np.partition(distance, count - 1)[count - 1], dose, True)
