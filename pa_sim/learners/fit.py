"""The default learner at work: a first fit, a search for what it misses, and what the result says about its errors."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy import linalg

from pa_sim.learners.basis import Basis, FeatureBlock, Shell, first_basis, main_effect, untested_features
from pa_sim.learners.covariates import Covariate, Index, Points
from pa_sim.learners.curves import Indices
from pa_sim.learners.ridge import DesignMatrix, Ridge, Sample, expit, fit_ridge
from pa_sim.learners.search import SelectionRound
from pa_sim.terms import Array

MOST_ROWS_TO_SEARCH = 40_000  # what this many rows can't show biases a level by under 1e-3 of the noise
MOST_ROUNDS = 20
MOST_FEATURES_TO_ADD = 600
BOX_ADVANTAGE = 2.0  # a box is the best of many places, which flatters it
MOST_SURFACES = 6  # every pair of four covariates; each one more adds noise to the fit
FEWEST_IN_INDEX = 3  # a function of two lines is a surface, which the search has already


def is_binary(y: Array) -> bool:
    """Whether `y` takes two values, however they are coded."""
    return bool((low := y.min()) < (high := y.max()) and ((y == low) | (y == high)).all())


@dataclass(frozen=True)
class Curve:
    """A fitted E[y | covariates], without the rows that it was learnt from."""

    basis: Basis
    coefficients: Array
    binary: bool
    centre: float
    scale: float

    def __call__(self, points: Points) -> Array:
        return self.mean(DesignMatrix(self.basis, points).combine(self.coefficients))

    def mean(self, link: Array) -> Array:
        return self.centre + self.scale * (expit(link) if self.binary else link)


@dataclass(frozen=True)
class Fit:
    """A ridge fit to `sample`, whose target was standardised, or put at 0 and 1, with `centre` and `scale`."""

    ridge: Ridge
    design: DesignMatrix
    sample: Sample
    centre: float
    scale: float

    @cached_property
    def curve(self) -> Curve:
        return Curve(self.ridge.basis, self.ridge.coefficients, self.sample.binary, self.centre, self.scale)

    def mean(self, link: Array) -> Array:
        return self.curve.mean(link)

    def slope(self, mean: Array) -> Array:
        """The derivative of `mean` by the link."""
        above = mean - self.centre
        return above * (1 - above / self.scale) if self.sample.binary else np.full(len(mean), self.scale)

    def at(self, points: Points) -> DesignMatrix:
        return DesignMatrix(self.ridge.basis, points)

    @cached_property
    def link(self) -> Array:
        """At the training rows."""
        return self.design.combine(self.ridge.coefficients)

    @cached_property
    def leverage(self) -> Array:
        """The pull of one unit of each training row on its own fitted value."""
        reach = [np.einsum("ij,ij->j", *[self.ridge.whiten(block)] * 2) for _, block in self.design.chunks()]
        return np.asarray(
            self.sample.units.per_unit(np.concatenate(reach) * self.sample.working(self.link)[1]).clip(max=1 - 1e-6)
        )

    def without(self, folds: Indices, count: int) -> Array:
        """The coefficients with each of `count` folds of the training rows left out, by one Newton step."""
        size, (residuals, weights) = self.ridge.basis.size, self.sample.working(self.link)
        coefficients = np.tile(self.ridge.coefficients, (count, 1))
        for fold in range(count):
            rows, gram, pull = np.flatnonzero(folds == fold), np.zeros((size, size)), np.zeros(size)
            for run, block in self.at(self.sample.points.take(rows)).chunks() if len(rows) else ():
                whitened = self.ridge.whiten(block)
                gram += whitened * weights[rows[run]] @ whitened.T
                pull += whitened @ (weights * residuals)[rows[run]]
            coefficients[fold] -= self.ridge.root.T @ linalg.solve((1 + 1e-9) * np.eye(size) - gram, pull)
        return coefficients

    def error_of(self, gradient: Array) -> tuple[Array, dict[Hashable, Array]]:
        """The error of ``gradient @ coefficients``, in two parts.

        First, its derivative by each training row's target. Second, the bias that shrinkage leaves in it, for each
        feature whose true coefficient is one prior standard deviation.
        """
        ridge, direction = self.ridge, self.ridge.solve(gradient)
        bias = np.sqrt(ridge.dispersion * ridge.penalties[ridge.basis.groups]) * direction
        pulls = self.design.combine(direction) * self.sample.weights / (self.scale or 1.0)
        return pulls, {block: bias[place] for block, place in ridge.basis.places.items()}


def fit_curves(
    covariates: Sequence[Covariate], sample: Sample, *, focus: Covariate | None = None, bumps: bool = False
) -> Fit:
    """Learn E[y | covariates].

    Parameters
    ----------
    focus
        As in `first_basis`.
    bumps
        Whether the search may add `Bumps`, the one kind of block that is not made of the covariates' curves.
    """
    y = sample.y
    centre, scale = float(y.mean()), float(y.std() * (np.ptp(y) > 0))
    if sample.binary:
        centre, scale = (float(y.min()), float(np.ptp(y))) if scale else (0.0, 1.0)
    sample = replace(sample, y=(y - centre) / scale if scale else np.zeros(len(y)))
    pilot, varying = sample.thinned(MOST_ROWS_TO_SEARCH), [covariate for covariate in covariates if covariate.width(1)]
    design, ridge = _refit(first_basis(varying, sample.points, focus if focus in varying else None), pilot, None)
    more = _surfaces(ridge, pilot.points, [covariate for covariate in varying if covariate is not focus])
    if index := _index(ridge, pilot.points, varying):
        more += [*main_effect(index), Shell((index,), 1, 5)]
    if more:
        design, ridge = _refit([*ridge.basis, *more], pilot, ridge)
    design, ridge = _search(design, ridge, pilot, bumps)
    if pilot is not sample:
        design, ridge = _refit(ridge.basis, sample, ridge)
    return Fit(ridge, design, sample, centre, scale)


def extend_fit(start: Ridge, added: Collection[Covariate], whole: Fit) -> Fit:
    """A fit on a few more covariates than `start`, at a fraction of the cost of a search.

    It takes the blocks that the `whole` fit, on all the covariates, found for them, and tests only wider curves.
    """
    new = {name for covariate in added for name in covariate.columns}
    allowed = new.union(*(covariate.columns for covariate in start.basis.covariates))

    def is_due(block: FeatureBlock) -> bool:
        columns = {name for covariate in block.covariates for name in covariate.columns}
        return columns <= allowed and not columns.isdisjoint(new)

    design, ridge = _refit([*start.basis, *filter(is_due, whole.ridge.basis)], whole.sample, start)
    while len(whole.sample.y) <= MOST_ROWS_TO_SEARCH and (
        wider := SelectionRound(ridge, design, whole.sample).curves(added)
    ):
        design, ridge = _refit([*ridge.basis, *wider], whole.sample, ridge)
    return replace(whole, ridge=ridge, design=design)


def _refit(blocks: Basis | list[FeatureBlock], sample: Sample, start: Ridge | None) -> tuple[DesignMatrix, Ridge]:
    design = DesignMatrix(Basis(list(blocks)), sample.points)
    return design, fit_ridge(design, sample, start)


def _surfaces(ridge: Ridge, points: Points, covariates: Sequence[Covariate]) -> list[FeatureBlock]:
    """Coarse surfaces in the pairs of covariates whose own effects are largest, as many as are cheap.

    A surface that is too faint to pass a test, in the outcome and in the treatment alike, still biases a level by
    much of its standard error. It usually shows in the curves of its two covariates.
    """
    effects = {covariate: np.zeros(len(points)) for covariate in covariates}
    for block, place in ridge.basis.places.items():
        if len(block.covariates) == 1 and block.covariates[0] in effects:
            effects[block.covariates[0]] += ridge.coefficients[place] @ block(points)
    spreads = {covariate: float(effect.std()) for covariate, effect in effects.items()}
    products = {block.covariates for block in ridge.basis}
    surfaces, room = list[FeatureBlock](), untested_features(points)
    pairs = sorted(combinations(covariates, 2), key=lambda pair: -spreads[pair[0]] * spreads[pair[1]])
    for pair in pairs[:MOST_SURFACES]:
        if 0 < (surface := Shell(pair, int(pair in products), 3)).size <= room:
            surfaces.append(surface)
            room -= surface.size
    return surfaces


def _index(ridge: Ridge, points: Points, covariates: Sequence[Covariate]) -> Covariate | None:
    """The direction in which the fit rises, as one more covariate."""
    lines = [covariate for covariate in covariates if covariate.width(1) == 1]
    slopes = [float(ridge.coefficients[ridge.basis.places[main_effect(covariate)[0]]][0]) for covariate in lines]
    if len(lines) < FEWEST_IN_INDEX or not any(slopes):
        return None
    index = Covariate.fit(Index(tuple(zip(lines, slopes, strict=True))), points)
    return index if index.width(5) == 5 and not len(index.levels) else None


def _search(design: DesignMatrix, ridge: Ridge, sample: Sample, bumps: bool) -> tuple[DesignMatrix, Ridge]:
    """Curves and boxes mimic each other badly, so curves go first unless a box explains far more than any of them."""
    most, afresh = ridge.basis.size + min(MOST_FEATURES_TO_ADD, sample.weights.sum() / 2), True
    for turn in range(MOST_ROUNDS):
        search, known = SelectionRound(ridge, design, sample), list(ridge.basis)
        shells = search.shells() if ridge.basis.size < most else []
        shells = shells or (search.bumps() if bumps and ridge.basis.size < most else [])
        boxes = [] if shells and turn % 2 else search.boxes(afresh)  # they take as long to find as a refit does
        if shells and not (boxes and search.gain(boxes[0]) > BOX_ADVANTAGE * max(map(search.gain, shells))):
            design, ridge = _refit([*known, *shells], sample, ridge)
            continue
        if not boxes:
            break
        (design, ridge), afresh = _refit([*known, *boxes], sample, ridge), False
        if (settled := list(map(SelectionRound(ridge, design, sample).settled, boxes))) != boxes:
            design, ridge = _refit([*known, *settled], sample, ridge)
    return design, ridge
