"""How a table was sampled: survey weights, counts and clusters, and the folds and resamples that respect them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from pa_sim.learners.curves import Indices
from pa_sim.terms import Array

Mask = NDArray[np.bool_]

MOST_CELLS_IN_BATCH = 2**22


@dataclass(frozen=True)
class Units:
    """The units behind a table's rows.

    Attributes
    ----------
    weights
        Each row's survey weight times its count. They are positive.
    counts
        How many identical units each row stands for, if any stands for more than one.
    clusters
        A code from 0 for each row, equal for rows that were sampled together.
    """

    weights: Array
    counts: Array | None = None
    clusters: Indices | None = None

    def take(self, rows: Indices | Mask) -> "Units":
        counts = None if self.counts is None else self.counts[rows]
        return Units(self.weights[rows], counts, None if self.clusters is None else self.clusters[rows])

    def effective(self) -> "Units":
        """With weights that add up to Kish's effective number of units, as a likelihood needs them."""
        return replace(self, weights=self.weights * (self.weights.sum() / (self.weights @ self.per_unit(self.weights))))

    def per_unit(self, values: Array, rows: slice | Indices = slice(None)) -> Array:
        """`values`, whose last axis is over `rows`, shared out among the identical units of each row."""
        return values if self.counts is None else values / self.counts[rows]

    @property
    def draw_codes(self) -> Indices:
        """A code from 0 for each row, equal for rows of one cluster."""
        return np.arange(len(self.weights)) if self.clusters is None else self.clusters

    def count(self, rows: Mask | None = None) -> int:
        """How many units there are in `rows`, or in all."""
        rows = np.ones(len(self.weights), dtype=bool) if rows is None else rows
        return int(rows.sum()) if self.counts is None else round(self.counts[rows].sum())

    def draws(self, rows: Mask | None = None) -> int:
        """How many independent draws those are: clusters, or else units."""
        if self.clusters is None:
            return self.count(rows)
        return int(np.count_nonzero(np.bincount(self.clusters, rows)))

    @cached_property
    def df(self) -> int:
        return self.draws() - 1

    def own_shares(self, shares: Array) -> Array:
        """For each row, how much of `shares` belongs to one draw: its cluster, or one of its units."""
        if self.clusters is not None:
            return np.asarray(np.bincount(self.clusters, shares)[self.clusters], dtype=np.float64)
        return self.per_unit(shares)

    def independent(self, scores: Array) -> Array:
        """Rows' shares of some errors, as (errors, rows), turned into shares whose squares add up to the variances."""
        if self.clusters is not None:
            return np.array([np.bincount(self.clusters, row, self.clusters.max() + 1) for row in scores])
        return scores if self.counts is None else scores / np.sqrt(self.counts)

    def power_sums(self, scores: Array) -> tuple[float, float, float]:
        """The sums, over independent draws, of the squares, cubes and fourth powers of their shares of an error."""
        (shares,) = self.independent(scores[None])
        squares = shares * shares
        split = shares if self.counts is None or self.clusters is not None else shares / np.sqrt(self.counts)
        return float(squares.sum()), float(squares @ split), float(squares @ (split * split))

    def covariance(self, chunks: Iterable[tuple[Indices, Array]]) -> Array:
        """The covariance of many errors, from some rows at a time and their shares, as (rows, errors)."""
        total: Any = 0.0
        for rows, scores in chunks:
            if self.clusters is None:
                shares = self.take(rows).independent(scores.T)
                total = total + shares @ shares.T
            else:
                places = self.clusters[rows], np.arange(len(rows))
                total += sparse.csr_array((np.ones(len(rows)), places), (self.clusters.max() + 1, len(rows))) @ scores
        return np.asarray(total if self.clusters is None else total.T @ total)

    def folds(self, count: int, seed: int, strata: NDArray[Any] | None = None) -> Indices:
        """Each row's fold. A cluster stays in one, and each of the `strata` is spread evenly over them."""
        strata = np.zeros(len(self.weights)) if strata is None else strata
        if self.clusters is not None:
            strata = np.bincount(self.clusters, strata > 0) > 0
        shuffled = np.random.default_rng(seed).permutation(len(strata))
        folds = np.empty(len(strata), dtype=np.intp)
        folds[shuffled[np.argsort(strata[shuffled], kind="stable")]] = np.arange(len(strata)) % count
        return folds if self.clusters is None else folds[self.clusters]

    def resample(self, replicates: int, seed: int) -> Iterator[Array]:
        """What each row's weight is multiplied by in bootstrap replicates, in batches of shape (replicates, rows).

        >>> next(Units(np.ones(4), clusters=np.array([0, 0, 1, 1])).resample(1, seed=0)).tolist()
        [[0.0, 0.0, 2.0, 2.0]]
        """
        rng, rows = np.random.default_rng(seed), len(self.weights)
        draws, batch = self.draws(), max(MOST_CELLS_IN_BATCH // rows, 1)
        for done in range(0, replicates, batch):
            size = min(batch, replicates - done)
            if self.counts is not None and self.clusters is None:
                yield rng.multinomial(draws, self.counts / self.counts.sum(), size) / self.counts
                continue
            drawn = rng.integers(draws, size=(size, draws), dtype=np.int32)
            times = np.array([np.bincount(replicate, minlength=draws) for replicate in drawn], dtype=np.float64)
            yield times if self.clusters is None else times.take(self.clusters, axis=1)
