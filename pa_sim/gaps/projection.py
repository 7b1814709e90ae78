"""Both groups' outcome functions as coefficients on one basis, with a covariance that doesn't trust the learner.

A learner's held-out predictions are projected on the basis under the even mixture. Then the group's own
residuals, weighted to look like the mixture, are regressed on the basis and added. That undoes the learner's
shrinkage and noise in every direction that a term depends on, and it is right if the learner or the weights are.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pa_sim.estimation.influence import ScoredLevel
from pa_sim.estimation.nuisances.regressions import LEVERAGE_POWER
from pa_sim.gaps.additive.basis import SubsetBasis, refine
from pa_sim.gaps.additive.fanova import MOST_FUNCTIONS_TO_GROW_TO, ROWS_PER_FUNCTION, require_room
from pa_sim.gaps.additive.population import CovariateRows, Indices, mixture, slices
from pa_sim.learners.units import Units
from pa_sim.terms import Array

LEAST_MAIN_WIDTH = 3
MOST_LEVERAGE = 0.9
MOST_FUNCTIONS_FOR_DEFAULT_PAIRS = 250
ROWS_PER_FUNCTION_FOR_DEFAULT_PAIRS = 5


@dataclass(frozen=True)
class GroupRows:
    """One group, as the learners see it.

    Attributes
    ----------
    predictions
        The baseline's outcome function and the other group's, at this group's rows.
    balancing
        Weights that add up to one, and make this group's rows look like the opposite group's.
    """

    population: CovariateRows
    units: Units
    y: Array
    predictions: tuple[Array, Array]
    balancing: Array


def plainest_basis(baseline: CovariateRows, other: CovariateRows, interactions: int | None) -> SubsetBasis:
    """Lines, categories and their products. By default there are pairs if the smaller group can support them."""
    basis, rows = SubsetBasis.fit(mixture(baseline, other), interactions or 2), min(len(baseline), len(other))
    room = min(rows / ROWS_PER_FUNCTION_FOR_DEFAULT_PAIRS, MOST_FUNCTIONS_FOR_DEFAULT_PAIRS)
    if interactions is None and basis.size > room:
        basis = replace(basis, interactions=1)
    require_room(basis, rows - 1)
    return basis


class Projection:
    """Both groups' coefficients.

    Attributes
    ----------
    kept
        The basis functions that can be told apart. The others have zero coefficients.
    grams
        The replicates of the basis's Gram matrix in the baseline, and in the other group.
    """

    def __init__(self, plainest: SubsetBasis, baseline: GroupRows, other: GroupRows) -> None:
        self.baseline, self.other = baseline.population, other.population
        self.basis = _widen(plainest, (baseline, other))
        size = self.basis.size
        moments = [self.basis.moments(group.population, *group.predictions) for group in (baseline, other)]
        shared = (moments[0][0] + moments[1][0]) / 2
        self.grams = [replicates[:, :size, :size] for replicates in moments]
        self.kept = self.basis.identified(shared[:size, :size])
        self._sides = [
            _Side(0, baseline, self.basis, self.kept, shared),
            _Side(1, other, self.basis, self.kept, shared),
        ]

    def estimates(self, unexplained: ScoredLevel, variance: float, units: Units) -> tuple[Array, Array]:
        """The baseline's coefficients, the other group's, the remainder and the offset; and their covariance.

        The remainder is what the basis leaves of the unexplained part. `unexplained`, which has that `variance`, is a
        more precise estimate of that part than the sum of these, and the offset is the difference.
        """
        (first, second), size, width = self._sides, self.basis.size, len(self.kept)
        covariance = units.covariance(self._influences(np.broadcast_to(unexplained.scores, units.weights.shape)))
        for side, fitted in enumerate(self._sides):
            own = slice(side * width, (side + 1) * width)
            covariance[own, own] += fitted.unseen_covariance
        sampled = float((units.independent(np.broadcast_to(unexplained.scores, (1, len(units.weights)))) ** 2).sum())
        covariance[-1, -1] += max(variance - sampled, 0)

        here, there, means = first.group, second.group, self.grams[0][0, 0, self.kept]
        summed = here.population.weights @ (here.predictions[1] - here.y) + there.balancing @ second.errors
        summed += (means - self._balanced) @ second.correction
        in_basis = means @ (second.coefficients - first.coefficients)
        places = np.concatenate([self.kept, size + self.kept, [2 * size, 2 * size + 1]])
        values, full = np.zeros(2 * size + 2), np.zeros((2 * size + 2,) * 2)
        values[places] = [*first.coefficients, *second.coefficients, summed - in_basis, unexplained.value - summed]
        full[np.ix_(places, places)] = covariance
        return values, full

    @property
    def _balanced(self) -> Array:
        """The basis's means in the other group, once it is weighted to look like the baseline."""
        return np.asarray(2 * self._sides[1].means - self.grams[1][0, 0, self.kept])

    def _influences(self, of_unexplained: Array) -> Iterator[tuple[Indices, Array]]:
        """Some rows at a time, and their shares of the errors of `estimates`. The baseline's rows are first."""
        means, change = self.grams[0][0, 0, self.kept], self._sides[1].coefficients - self._sides[0].coefficients
        for side, fitted in enumerate(self._sides):
            group = fitted.group
            for rows in slices(len(group.y), 2 * self.basis.size):
                design, weights = (
                    self.basis(group.population.values[rows])[:, self.kept],
                    group.population.weights[rows],
                )
                outside = [group.predictions[s][rows] - design @ self._sides[s].projected for s in (0, 1)]
                lever = design @ fitted.shared_inverse * weights[:, None] / 2
                pulls = [lever * part[:, None] for part in outside]
                remainder = ((side == 0) * weights - lever @ means) * (outside[1] - outside[0])

                lever, residuals = fitted.residuals(design, rows)
                pulls[side] += lever * residuals[:, None]
                if side == 0:
                    remainder -= (weights - lever @ means) * residuals
                else:
                    remainder += (group.balancing[rows] - lever @ self._balanced) * residuals
                in_basis = (pulls[1] - pulls[0]) @ means + (side == 0) * weights * ((design - means) @ change)
                places = np.arange(rows.start, rows.stop) + side * len(self.baseline)
                yield places, np.column_stack([*pulls, remainder, of_unexplained[places] - in_basis - remainder])


def _widen(plainest: SubsetBasis, groups: tuple[GroupRows, GroupRows]) -> SubsetBasis:
    most = min(MOST_FUNCTIONS_TO_GROW_TO, *(len(group.y) // ROWS_PER_FUNCTION for group in groups))
    curved = (replace(plainest, main_width=width) for width in range(LEAST_MAIN_WIDTH, 1, -1))
    start = next((basis for basis in curved if basis.size <= most), plainest)
    return refine(start, [(group.population, group.y) for group in groups], most)


class _Side:
    """One group's coefficients. `shared` holds the mixture's moments of the basis and of both predictions."""

    def __init__(self, side: int, group: GroupRows, basis: SubsetBasis, kept: Indices, shared: Array) -> None:
        self.group, self.errors = group, group.y - group.predictions[side]
        self.weights = (group.population.weights + group.balancing) / 2
        as_mixture = CovariateRows.of(group.population.values, self.weights, group.population.categorical)
        own, square = basis.moments(as_mixture, self.errors)[0], np.ix_(kept, kept)
        self.means = own[0, kept]
        # One row's worth of the mixture settles directions in which this group has no rows. There the learner
        # stands, and it is taken to be off by as much as a typical residual.
        size = group.units.count()
        ridge = shared[square] / size
        self.shared_inverse, self.inverse = np.linalg.inv(shared[square]), np.linalg.inv(own[square] + ridge)
        self.typical_square = own[-1, -1]
        self.unseen_covariance = self.typical_square / size * self.inverse @ ridge @ self.inverse
        self.projected = self.shared_inverse @ shared[kept, basis.size + side]
        self.correction = self.inverse @ own[kept, -1]
        self.coefficients = self.projected + self.correction

    def residuals(self, design: Array, rows: slice) -> tuple[Array, Array]:
        """How each of the group's `rows` moves the coefficients, and its residual scaled up for leverage.

        A residual says little about a row that the fit leans on, so some of the typical one is added there.
        """
        lever = design @ self.inverse * self.weights[rows, None]
        counts = 1.0 if self.group.units.counts is None else self.group.units.counts[rows]
        leverage = (np.einsum("ij,ij->i", lever, design) / counts).clip(max=MOST_LEVERAGE)
        scaled = (self.errors[rows] - design @ self.correction) / (1 - leverage) ** LEVERAGE_POWER
        return lever, np.copysign(np.sqrt(scaled**2 + leverage**2 * self.typical_square), scaled)
