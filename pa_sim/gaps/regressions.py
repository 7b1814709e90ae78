"""The means and regressions behind an Oaxaca-Blinder decomposition, and their sampling error.

All of them are functions of two weighted Gram matrices, one for each group, so a bootstrap replicate costs one
matrix product and no refit.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pa_sim.gaps.additive.population import Indices
from pa_sim.learners.units import Units
from pa_sim.terms import Array

CELLS_PER_RUN = 2**18
CELLS_PER_BATCH = 2**22
COUNTS_PER_BATCH = 2**25
# A resample that misses a rare category keeps this trace of the whole sample, which then settles its coefficient.
TRACE = 1e-8
FULL_LEVERAGE = 1 - 1e-8


class Fits(NamedTuple):
    """Each field has a row for each replicate. The means are of the design's columns and then of the outcome."""

    baseline_means: NDArray[Any]
    other_means: NDArray[Any]
    baseline: NDArray[Any]
    other: NDArray[Any]
    pooled: NDArray[Any]
    neumark: NDArray[Any]
    other_share: NDArray[Any]

    def flat(self) -> Array:
        return np.hstack(self)

    def like(self, flat: NDArray[Any]) -> "Fits":
        return Fits(*np.split(flat, np.cumsum([field.shape[1] for field in self])[:-1], axis=1))


def fit(baseline: Array, other: Array) -> Fits:
    """From each group's stack of Gram matrices, whose first column is the constant and whose last is the outcome."""
    both = baseline + other
    means = [gram[:, 0] / gram[:, 0, :1] for gram in (baseline, other)]
    pooled = _regress(_with_indicator(baseline, other))[:, 1:]
    share = other[:, 0, :1] / both[:, 0, :1]
    return Fits(means[0], means[1], _regress(baseline), _regress(other), pooled, _regress(both), share)


def _regress(grams: Array) -> Array:
    return np.asarray(np.linalg.solve(grams[:, :-1, :-1], grams[:, :-1, -1:])[..., 0], dtype=float)


def _with_indicator(baseline: Array, other: Array) -> Array:
    """The Gram matrices of both groups together, with the other group's indicator as a first column."""
    grams = np.pad(baseline + other, ((0, 0), (1, 0), (1, 0)))
    grams[:, 0, 1:] = grams[:, 1:, 0] = other[:, 0]
    grams[:, 0, 0] = other[:, 0, 0]
    return grams


@dataclass(frozen=True)
class PooledRows:
    """`table` holds the constant, the design and the outcome. The baseline's rows come first."""

    table: Array
    units: Units
    is_other: NDArray[np.bool_]

    @cached_property
    def grams(self) -> Array:
        """The baseline's Gram matrix and the other group's, each as a stack of one."""
        scaled = self.table * np.sqrt(self.units.weights)[:, None]
        return np.array([[rows.T @ rows] for rows in (scaled[~self.is_other], scaled[self.is_other])])

    @cached_property
    def fits(self) -> Fits:
        return fit(*self.grams)

    @cached_property
    def units_by_group(self) -> Indices:
        """How many clusters each group has or, without clusters, how many units."""
        return np.array([self.units.draws(self.is_other == side) for side in (False, True)])

    def covariance(self) -> Array:
        """The sandwich covariance of the flattened fits. It allows for random covariates and unequal variances."""
        grams = [*self.grams, _with_indicator(*self.grams), self.grams.sum(axis=0)]
        totals = self.grams[:, 0, 0, 0]
        regressions = [_Regression(*pair) for pair in zip(grams, [*totals, totals.sum(), totals.sum()], strict=True)]
        width = self.fits.flat().shape[1]
        covariance = np.zeros((width, width))
        for rows, starts in self._runs(width):
            influence = self._influence(rows, regressions).flat()
            if len(starts) < len(influence):
                influence = np.add.reduceat(influence, starts)
            elif self.units.clusters is None:
                influence = self.units.take(rows).independent(influence.T).T
            covariance += influence.T @ influence
        return covariance

    def resample(self, replicates: int, seed: int) -> Iterator[Fits]:
        """Batches of bootstrap replicates. Each draws as many rows, or clusters, as there are, with replacement."""
        rows, width = self.table.shape
        scaled = np.ascontiguousarray((self.table * np.sqrt(self.units.weights)[:, None]).T)
        sides = [slice(*ends) for ends in pairwise([0, rows - int(self.is_other.sum()), rows])]
        batch = max(min(COUNTS_PER_BATCH // rows, CELLS_PER_BATCH // width**2), 1)
        for counts in _gathered(self.units.resample(replicates, seed), batch):
            grams = np.array([_counted_grams(scaled[:, side], counts[:, side]) for side in sides])
            yield fit(*(grams + TRACE * self.grams))

    def _runs(self, width: int) -> Iterator[tuple[Indices, Indices]]:
        """A few rows at a time, never splitting a cluster, and where among them each cluster starts."""
        units = self.units.draw_codes
        order = np.argsort(units, kind="stable")
        units = units[order]
        starts = np.unique(np.searchsorted(units, units[:: max(CELLS_PER_RUN // width, 256)]))
        for start, stop in pairwise([*starts, len(units)]):
            yield order[start:stop], np.flatnonzero(np.diff(units[start:stop], prepend=-1))

    def _influence(self, rows: Indices, regressions: list["_Regression"]) -> Fits:
        table, weights, is_other = self.table[rows], self.units.weights[rows], self.is_other[rows]
        totals, units = self.grams[:, 0, 0, 0], self.units_by_group
        within = [weights * ~is_other, weights * is_other]
        for_means = np.sqrt(units / (units - 1))[is_other.astype(int), None]
        # Leverage already corrects residuals for one lost degree of freedom among rows.
        for_slopes = np.sqrt(units / (units - 1) * (1 - 1 / self._rows_by_group))[is_other.astype(int), None]
        means = [(table - self.fits[side]) * for_means * (within[side] / totals[side])[:, None] for side in (0, 1)]
        baseline, other, pooled, neumark = regressions
        each = 1.0 if self.units.counts is None else self.units.counts[rows]
        return Fits(
            means[0],
            means[1],
            baseline.influence(table, within[0], each) * for_slopes,
            other.influence(table, within[1], each) * for_slopes,
            pooled.influence(np.column_stack([is_other, table]), weights, each)[:, 1:] * for_slopes,
            neumark.influence(table, weights, each) * for_slopes,
            (is_other[:, None] - self.fits.other_share) * weights[:, None] / totals.sum(),
        )

    @cached_property
    def _rows_by_group(self) -> Indices:
        return np.array([self.units.count(self.is_other == side) for side in (False, True)])


class _Regression:
    """The regression of a Gram matrix's last column on the others."""

    def __init__(self, stack_of_one: Array, total_weight: float) -> None:
        gram = stack_of_one[0]
        self.coefficients = _regress(stack_of_one)[0]
        self.inverse = np.linalg.inv(gram[:-1, :-1])
        self.spread = np.sqrt(max(gram[-1, -1] - gram[-1, :-1] @ self.coefficients, 0) / total_weight)

    def influence(self, table: Array, weights: Array, counts: Array | float) -> Array:
        """Each row's pull on the coefficients, with residuals scaled up for leverage (HC2).

        A row that settles a coefficient alone has no residual, so the typical one stands in for it.
        """
        design = table[:, :-1]
        pull = design @ self.inverse * weights[:, None]
        leverage = np.einsum("ij,ij->i", pull, design) / counts
        scaled = (table[:, -1] - design @ self.coefficients) / np.sqrt(1 - leverage.clip(max=FULL_LEVERAGE))
        influence: Array = pull * np.where(leverage < FULL_LEVERAGE, scaled, self.spread)[:, None]
        return influence


def _counted_grams(columns: Array, counts: NDArray[Any]) -> Array:
    """For each replicate's `counts` of the rows, the Gram matrix of `columns`, which has shape (columns, rows)."""
    width, rows = columns.shape
    if len(counts) < width:  # too few replicates to repay forming the products of every pair of columns
        drawn = (columns[:, count > 0] * np.sqrt(count[count > 0], dtype=float) for count in counts)
        return np.array([part @ part.T for part in drawn])
    first, second = np.triu_indices(width)
    step = max(CELLS_PER_RUN // max(len(first), len(counts)), 32)
    sums, grams = np.zeros((len(counts), len(first))), np.empty((len(counts), width, width))
    for run in (slice(start, start + step) for start in range(0, rows, step)):
        sums += counts[:, run].astype(float) @ (columns[first, run] * columns[second, run]).T
    grams[:, first, second] = grams[:, second, first] = sums
    return grams


def _gathered(batches: Iterator[Array], size: int) -> Iterator[NDArray[Any]]:
    """The same counts, in bytes if whole, about `size` replicates at a time, so that many share a pass over rows."""
    held: list[NDArray[Any]] = []
    for batch in batches:
        for start in range(0, len(batch), size):
            part = batch[start : start + size]
            small = part.astype(np.uint8)
            held.append(small if np.array_equal(small, part) else part)
            if sum(map(len, held)) >= size:
                yield np.concatenate(held)
                held = []
    if held:
        yield np.concatenate(held)
