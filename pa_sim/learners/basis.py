"""The learner's features, in blocks: slopes, curves, products of curves, and cells of the discrete columns."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate, combinations, pairwise
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from pa_sim.errors import Error
from pa_sim.learners.covariates import Box, Covariate, Points
from pa_sim.learners.curves import Indices, tensor_product
from pa_sim.terms import Array

# How many curves of each covariate a block reaches as it grows, by the number of covariates in it. These are the
# widths at which the bends complete one more halving of the knots.
WIDTHS = {1: (0, 1, 5, 9, 17, 33), 2: (0, 1, 3, 5, 9), 3: (0, 1, 2, 3, 5), 4: (0, 1, 2, 3)}
MOST_FEATURES = 4000  # a Cholesky factor of this size takes about a second
MOST_CELLS = 300  # beyond this, cells cost more than every other block together
LEAST_SHARE_IN_CELLS = 0.7  # with fewer rows in common cells, the cells are mostly noise
RANKS = np.linspace(0, 1, 129)  # between these, ranks are interpolated
BUMP_NEIGHBOURS = 3  # with fewer, bumps fit single rows; with more, they blur what they were placed to follow


class FeatureBlock(Protocol):
    """Features that enter a fit together. Blocks of one `group` share a prior variance, which the data choose."""

    @property
    def covariates(self) -> tuple[Covariate, ...]: ...
    @property
    def group(self) -> Hashable: ...
    @property
    def prior(self) -> float:
        """A first guess at that variance, as a share of the noise's."""

    @property
    def size(self) -> int: ...
    def __call__(self, points: Points) -> Array:
        """The features, as (features, rows)."""


@dataclass(frozen=True)
class Intercept:
    covariates = ()
    group, prior, size = "intercept", 1e8, 1

    def __call__(self, points: Points) -> Array:
        return np.ones((1, len(points)))


@dataclass(frozen=True)
class Outliers:
    """A line that goes on where a covariate's curves level off."""

    covariates: tuple[Covariate]
    group, prior, size = "outliers", 0.04, 1

    def __call__(self, points: Points) -> Array:
        (covariate,) = self.covariates
        assert covariate.outliers is not None
        mean, spread = covariate.outliers
        return (covariate.values(points)[None] - mean) / spread


@dataclass(frozen=True)
class Shell:
    """The products of the covariates' first `high` functions, less those of their first `low`.

    One covariate's first shell is its slope, or its categories. The first shell of two is their plain product. A shell
    that is `pooled` shares its prior variance with all others of its shape, or with those in the pool that it names.
    """

    covariates: tuple[Covariate, ...]
    low: int
    high: int
    pooled: bool | str = False

    @cached_property
    def _kept(self) -> NDArray[np.bool_]:
        ranks = reduce(np.maximum.outer, (covariate.ranks(self.high) for covariate in self.covariates))
        return np.ravel(ranks >= self.low)

    @cached_property
    def size(self) -> int:
        return int(self._kept.sum())

    @property
    def group(self) -> Hashable:
        return (self.pooled, len(self.covariates), self.low, self.high) if self.pooled else self

    @property
    def prior(self) -> float:
        """Slopes and boxes are barely shrunk, and each further covariate or bend starts five times smaller."""
        if len(self.covariates) == 1 and self.low == 0:
            return 1.0 if self.size == 1 else 0.3
        beyond_parabola = len(self.covariates) == 1 and self.low == 2
        return 0.2 ** (len(self.covariates) + 1 + beyond_parabola)

    def __call__(self, points: Points) -> Array:
        factors = [points.functions(covariate, self.high) for covariate in self.covariates]
        if len(factors) == 1:
            return factors[0][len(factors[0]) - self.size :]
        return tensor_product(factors)[self._kept] if self.low else tensor_product(factors)

    def next(self) -> "Shell | None":
        """The shell around this one, unless the covariates have no more functions."""
        wider = [width for width in WIDTHS[len(self.covariates)] if width > self.high]
        return shell if wider and (shell := Shell(self.covariates, self.high, wider[0])).size else None


@dataclass(frozen=True, eq=False)
class CellIndicators:
    """An indicator for each common combination of the discrete covariates, so that they can interact in any way."""

    covariates: tuple[Covariate, ...]
    common: Array
    group, prior = "cells", 0.02

    @classmethod
    def fit(cls, covariates: Sequence[Covariate], points: Points) -> "CellIndicators":
        discrete = tuple(covariate for covariate in covariates if len(covariate.levels))
        none = cls((), np.empty(0))
        if len(discrete) < 2 or not 4 < math.prod(len(covariate.levels) for covariate in discrete) < 2**53:
            return none
        keys, counts = np.unique(cls(discrete, none.common)._keys(points), return_counts=True)
        common = np.argsort(-counts, kind="stable")[: min(MOST_CELLS, len(points) // 3)]
        return cls(discrete, keys[common]) if counts[common].sum() >= LEAST_SHARE_IN_CELLS * len(points) else none

    @property
    def size(self) -> int:
        return len(self.common)

    def _keys(self, points: Points) -> Array:
        keys = np.zeros(len(points))
        for covariate in self.covariates:
            keys = keys * len(covariate.levels) + covariate.levels[:-1].searchsorted(covariate.values(points))
        return keys

    def __call__(self, points: Points) -> Array:
        return np.asarray(self._keys(points) == self.common[:, None], dtype=np.float64)


@dataclass(frozen=True, eq=False)
class Bumps:
    """Gaussian bumps on the covariates' ranks, for detail that is too local for any product of their curves."""

    covariates: tuple[Covariate, ...]
    quantiles: Array
    centres: Array
    widths: Array
    prior = 0.1

    @classmethod
    def at(cls, covariates: Sequence[Covariate], points: Points, rows: Indices) -> "Bumps":
        """One at each of `rows`. Each reaches to its neighbours, so they are narrow where they crowd."""
        quantiles = np.array([np.quantile(covariate.values(points), RANKS) for covariate in covariates])
        ranks = cls(tuple(covariates), quantiles, np.empty(0), np.empty(0))._ranks(points.take(rows))
        centres = np.unique(ranks, axis=0)
        distances = np.sort(cdist(centres, centres), axis=1)[:, min(BUMP_NEIGHBOURS, len(centres) - 1)]
        return cls(tuple(covariates), quantiles, centres, distances.clip(min=1 / len(points)))

    @property
    def group(self) -> Hashable:
        return self

    @property
    def size(self) -> int:
        return len(self.centres)

    def _ranks(self, points: Points) -> Array:
        pairs = zip(self.covariates, self.quantiles, strict=True)
        return np.column_stack([np.interp(covariate.values(points), knots, RANKS) for covariate, knots in pairs])

    def __call__(self, points: Points) -> Array:
        squares = cdist(self.centres, self._ranks(points), "sqeuclidean") / self.widths[:, None] ** 2
        return np.asarray(np.exp(-squares.clip(max=50)))  # the clip keeps clear of slow, subnormal numbers


class Basis:
    """Blocks side by side. The intercept is first.

    Attributes
    ----------
    places
        Where each block's features stand.
    priors
        Each group's prior variance before the data are seen.
    groups
        For each feature, its group's position in `priors`.
    """

    def __init__(self, blocks: Sequence[FeatureBlock]) -> None:
        edges = list(accumulate((block.size for block in blocks), initial=0))
        self.places = {block: slice(*ends) for block, ends in zip(blocks, pairwise(edges), strict=True)}
        self.size = edges[-1]
        self.priors = {block.group: block.prior for block in blocks}
        numbers = {group: number for number, group in enumerate(self.priors)}
        self.groups = np.repeat([numbers[block.group] for block in blocks], np.diff(edges))

    def __iter__(self) -> Iterator[FeatureBlock]:
        return iter(self.places)

    def __call__(self, points: Points) -> Array:
        """Every feature at every row, as (features, rows)."""
        return np.concatenate([block(points) for block in self])

    @property
    def covariates(self) -> list[Covariate]:
        return list(dict.fromkeys(covariate for block in self for covariate in block.covariates))


def main_effect(covariate: Covariate) -> list[FeatureBlock]:
    """A covariate's slope, or its categories."""
    slope = covariate.width(1) == 1 and not isinstance(covariate.values, Box)
    return [Shell((covariate,), 0, 1, pooled=slope), *[Outliers((covariate,))] * (covariate.outliers is not None)]


def focus_products(focus: Covariate, covariates: Sequence[Covariate]) -> list[FeatureBlock]:
    """The ways in which each covariate's slope, or its categories, can differ with `focus`."""
    shells = (Shell((focus, other), 0, 1, pooled="focus") for other in covariates if other is not focus)
    narrow: list[FeatureBlock] = [shell for shell in shells if shell.size <= MOST_CELLS]
    return narrow if sum(shell.size for shell in narrow) <= MOST_FEATURES / 4 else []  # then the search picks some


def untested_features(points: Points) -> float:
    """How many features of one kind are cheap enough beside the rows to enter without a test."""
    return float(np.clip(len(points) / 8, 24, 100))


def first_basis(covariates: Sequence[Covariate], points: Points, focus: Covariate | None = None) -> Basis:
    """The blocks that every fit has, which are as many as are cheap beside the rows. A search adds the rest.

    Many effects that are each too weak for the search can add up to a bias, so these come in untested. The `focus`
    is a covariate whose own effect is wanted: it gets a full curve, and a product with every other.
    """
    blocks: list[FeatureBlock] = [Intercept(), *(block for covariate in covariates for block in main_effect(covariate))]
    if (size := sum(block.size for block in blocks)) > MOST_FEATURES:
        raise Error(
            f"These {len(covariates):,} columns and their categories make {size:,} features, and the limit is "
            f"{MOST_FEATURES:,}. Merge categories, or adjust for fewer columns."
        )
    singles, pairs = [(covariate,) for covariate in covariates], list(combinations(covariates, 2))
    if focus is not None:
        # A strong parabola is no sign of finer bends, which would widen the intervals if they shared its variance.
        blocks += [Shell((focus,), 1, 2), Shell((focus,), 2, 9), *focus_products(focus, covariates)]
        singles.remove((focus,))
        pairs = [pair for pair in pairs if focus not in pair]
    room = untested_features(points)
    for subsets, low, widths in ((singles, 1, (9, 5, 2)), (pairs, 0, (1,))):
        for high in widths if len(subsets) <= room else ():
            shells = [Shell(subset, low, high, pooled=high < 5 and len(subsets) > 6) for subset in subsets]
            if sum(shell.size for shell in shells) <= room:
                blocks += shells
                break
    return Basis([block for block in (*blocks, CellIndicators.fit(covariates, points)) if block.size])
