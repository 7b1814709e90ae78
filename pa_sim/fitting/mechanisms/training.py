"""The rows that mechanisms learn from, and the posterior draws of what they learn."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from pa_sim.learners.covariates import Covariate, Points
from pa_sim.learners.curves import Indices
from pa_sim.learners.ridge import Sample
from pa_sim.learners.search import score_test
from pa_sim.learners.units import Units
from pa_sim.terms import Array

MOST_GROUPS = 2000  # a variance from this many independent sums is good to 3%


@dataclass(frozen=True)
class Training:
    """Rows of a table, and the parents of one of its columns.

    Attributes
    ----------
    units
        As in the learner's `Sample`.
    groups
        A matrix that adds up the rows' scores, with a random sign for each independent unit, into a few independent
        groups. The groups' outer products then estimate the scores' covariance.
    """

    points: Points
    parents: tuple[Covariate, ...]
    units: Units
    groups: sparse.csc_array

    @classmethod
    def of(cls, points: Points, units: Units, rng: np.random.Generator) -> "Training":
        rows, codes = len(points), units.draw_codes
        signs = rng.choice([-1.0, 1.0], codes.max() + 1)[codes]
        signs /= np.sqrt(units.counts) if units.clusters is None and units.counts is not None else 1
        shape = (min(int(codes.max()) + 1, MOST_GROUPS), rows)
        return cls(points, (), units, sparse.csc_array((signs, codes % MOST_GROUPS, np.arange(rows + 1)), shape))

    @property
    def weights(self) -> Array:
        return self.units.weights

    def __len__(self) -> int:
        return len(self.points)

    def where(self, mask: NDArray[np.bool_]) -> "Training":
        if mask.all():
            return self
        rows = np.flatnonzero(mask)
        return Training(self.points.take(rows), self.parents, self.units.take(rows), self.groups[:, rows])

    def reweighted(self, factors: Array) -> "Training":
        return replace(self, units=replace(self.units, weights=self.weights * (factors / self.mean(factors))))

    def sample(self, y: Array, binary: bool = False) -> Sample:
        return Sample(self.points, y, self.units, binary)

    def mean(self, values: Array) -> float:
        return float(self.weights @ values / self.size)

    @cached_property
    def size(self) -> float:
        """The effective number of units."""
        return float(self.weights.sum())

    def influence(self, scores: Array) -> Array:
        """Each group's share in the error of the mean of `scores`, which are centred and have a row for each row."""
        return np.asarray(self.groups @ (scores.T * (self.weights / self.size)).T)

    def by_class(self, classes: Indices) -> Array:
        """Each group's weight in each class."""
        shape = (len(self), int(classes.max()) + 1)
        return np.asarray(
            (self.groups @ sparse.csr_array((self.weights, classes, np.arange(len(self) + 1)), shape)).toarray()
        )

    def p_value(self, features: Array, residuals: Array) -> float:
        """A score test that each of `features` is uncorrelated with each of `residuals`. Both are (functions, rows)."""
        scores = (features[:, None] * (residuals * self.weights)).reshape(-1, len(self))
        return score_test(scores, (self.groups @ scores.T).T)


class Multipliers:
    """A Gaussian multiplier bootstrap. Every estimate gets the same multipliers, so their errors stay correlated."""

    def __init__(self, training: Training, draws: int, rng: np.random.Generator) -> None:
        self.draws, self._rng = draws, rng
        self.shared = self.fresh(groups := training.groups.shape[0])
        if training.units.clusters is not None:  # a variance from few clusters is uncertain, which gives Student's t
            self.shared *= np.sqrt(groups / rng.chisquare(max(groups - 1, 3), (draws, 1)))

    def fresh(self, size: int) -> Array:
        """Standard normals, as (draws, size), whose mean over the draws is exactly zero."""
        normals = self._rng.standard_normal((self.draws, size), dtype=np.float32).astype(np.float64)
        return np.asarray((normals - normals.mean(0)) * np.sqrt(self.draws / (self.draws - 1)))


@dataclass(frozen=True)
class Parameter:
    """A vector's best value, and a way to make posterior draws of it, which only a mechanism that is kept needs."""

    value: Array
    draw: Callable[[Multipliers], Array]

    @classmethod
    def linear(cls, value: Array, influence: Array) -> "Parameter":
        """A parameter whose error is the sum of the rows of `influence`."""
        return cls(value, lambda multipliers: value + multipliers.shared @ influence)

    def mapped(self, function: Callable[[Array], Array]) -> "Parameter":
        """`function` works along the last axis."""
        return Parameter(function(self.value), lambda multipliers: function(self.draw(multipliers)))


Parameters = dict[str, Parameter]
