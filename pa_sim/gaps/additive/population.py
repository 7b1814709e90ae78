"""Rows of covariates as a weighted measure, dealt into parts for the delete-a-part jackknife.

Whatever is computed from a population has a leading axis of *replicates*: the first uses every row, and each
of the others leaves one part out.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, combinations, pairwise

import numpy as np
from numpy.typing import NDArray

from pa_sim.learners.curves import FEW_VALUES
from pa_sim.learners.units import Units
from pa_sim.terms import Array

Indices = NDArray[np.intp]
Subset = tuple[int, ...]

PARTS = 40
UNIFORM_POINTS = 2**15
CELLS_PER_CHUNK = 2**19


@dataclass(frozen=True)
class CovariateRows:
    """`values` has a column for each covariate, which holds codes where `categorical`. `weights` sum to one.

    A replicate leaves out a share `left_out` of one part. It is under 1 if each row stands for several units, since
    then the parts differ by more than parts of that many units would.
    """

    values: Array
    weights: Array
    categorical: tuple[bool, ...]
    part: Indices
    parts: int = 1
    left_out: float = 1.0

    @classmethod
    def of(cls, values: Array, weights: Array, categorical: Sequence[bool]) -> "CovariateRows":
        return cls(
            np.asfortranarray(values), weights / weights.sum(), tuple(categorical), np.zeros(len(values), np.intp)
        )

    def __len__(self) -> int:
        return len(self.values)

    def select(self, columns: Sequence[int]) -> "CovariateRows":
        kinds = tuple(self.categorical[column] for column in columns)
        return replace(self, values=self.values[:, list(columns)], categorical=kinds)

    def chunks(self, width: int) -> Iterator[tuple[Indices, dict[int, slice]]]:
        """The rows, few enough at a time that `width` columns of them stay small, and where each part's lie."""
        order = np.argsort(self.part.astype(np.uint8), kind="stable")
        for chunk in slices(len(order), width):
            edges = np.searchsorted(self.part[order[chunk]], np.arange(self.parts + 1))
            yield order[chunk], {part: slice(*ends) for part, ends in enumerate(pairwise(edges)) if ends[0] < ends[1]}

    def mean(self, values: Array) -> Array:
        """The replicates of the mean of each column of `values`."""
        sums = [np.bincount(self.part, self.weights * column, self.parts) for column in (1.0, *values.T)]
        totals = self.leave_out(np.column_stack(sums))
        return totals[:, 1:] / totals[:, :1]

    def leave_out(self, sums: Array) -> Array:
        """Replicates, from the sums within each part."""
        total = sums.sum(axis=0, keepdims=True)
        return total if len(sums) == 1 else np.concatenate([total, total - self.left_out * sums])


def deal(populations: Sequence[CovariateRows], units: Units, rng: np.random.Generator) -> list[CovariateRows]:
    """The same populations, dealt at random into parts. `units` are those of all their rows, one after another.

    A cluster lies in one part, which is the same part in every population.
    """
    runs = list(pairwise(accumulate(map(len, populations), initial=0)))
    parts = PARTS if units.clusters is None else min(PARTS, units.draws())
    folds = None if units.clusters is None else units.folds(parts, int(rng.integers(2**32)))
    dealt = []
    for population, (start, stop) in zip(populations, runs, strict=True):
        if folds is not None:
            dealt.append(replace(population, part=folds[start:stop], parts=parts))
            continue
        weights, part = population.weights, rng.permutation(np.arange(stop - start) * parts // (stop - start))
        each = units.take(np.arange(start, stop)).own_shares(weights)
        dealt.append(
            replace(population, part=part, parts=parts, left_out=math.sqrt(weights @ each / (weights @ weights)))
        )
    return dealt


def slices(rows: int, width: int) -> list[slice]:
    """Runs of rows that hold about `CELLS_PER_CHUNK` cells each."""
    step = max(CELLS_PER_CHUNK // max(width, 1), 1)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def deviations(replicates: Array) -> Array:
    """The replicates' departures from their mean, scaled so that their squares add up to the variance."""
    left_out = replicates[1:]
    scaled: Array = (left_out - left_out.mean(axis=0)) * np.sqrt(1 - 1 / len(left_out))
    return scaled


def welch_df(variance: float, share: float, df: float) -> float:
    """The degrees of freedom of a `variance`, of which a `share` was estimated with only `df` (Satterthwaite)."""
    return df * (variance / share) ** 2 if share > 1e-6 * variance else math.inf


def mixture(first: CovariateRows, second: CovariateRows) -> CovariateRows:
    """The even mixture of two populations."""
    return replace(
        first,
        values=np.asfortranarray(np.vstack([first.values, second.values])),
        weights=np.concatenate([first.weights, second.weights]) / 2,
        part=np.concatenate([first.part, second.part]),
    )


def uniform(population: CovariateRows) -> CovariateRows:
    """Sobol points on the box that holds `population`. A covariate with a few repeated values takes only those."""
    from scipy.stats import qmc  # half a second to import, and only this measure needs it

    points = qmc.Sobol(len(population.categorical), scramble=False).random(UNIFORM_POINTS) + 0.5 / UNIFORM_POINTS
    for point, column, categorical in zip(points.T, population.values.T, population.categorical, strict=True):
        seen = np.unique(column)
        if categorical or len(seen) <= min(FEW_VALUES, len(column) // 2):
            point[:] = seen[(point * len(seen)).astype(int)]
        else:
            point[:] = seen[0] + point * (seen[-1] - seen[0])
    return CovariateRows.of(points, np.ones(UNIFORM_POINTS), population.categorical)


def subsets_up_to(count: int, size: int) -> list[Subset]:
    """The empty subset of `count` covariates, then each one, then each pair, and so on."""
    return [subset for k in range(min(size, count) + 1) for subset in combinations(range(count), k)]
