"""Ridge and ridge-logistic regression on a basis, with each group's penalty chosen by empirical Bayes.

The fit is the posterior mode of a Gaussian process whose kernel is a sum over the basis's groups.
"""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, special

from pa_sim.learners.basis import Basis
from pa_sim.learners.covariates import Points
from pa_sim.learners.units import Units
from pa_sim.terms import Array

CHUNK_ROWS = 4096  # a chunk of a hundred features then stays in the cache
MOST_CELLS_KEPT = 2**23  # 64 MB of features
MOST_NEWTON_STEPS, MOST_PENALTY_STEPS = 25, 12  # backstops: three or four of each are usual
PRIOR_STRENGTH = 1.0  # a block's first guess at its variance counts as this many degrees of freedom
LEAST_PENALTY, LEAST_LOGISTIC_PENALTY = 1e-6, 0.01  # the second keeps logits finite when the classes separate
LOGISTIC_NOISE = 4.0  # the variance of a working residual at even odds
LARGEST_LOGIT = 15.0  # a probability of 3e-7, which no table here could tell from 0


@dataclass(frozen=True)
class Sample:
    """Rows to learn from. A row's weight is how many independent observations it is worth."""

    points: Points
    y: Array
    units: Units
    binary: bool

    @property
    def weights(self) -> Array:
        return self.units.weights

    def thinned(self, most: int) -> "Sample":
        """Evenly spaced rows, at most `most` of them."""
        if len(self.y) <= most:
            return self
        rows = np.linspace(0, len(self.y) - 1, most).astype(np.intp)
        return Sample(self.points.take(rows), self.y[rows], self.units.take(rows), self.binary)

    def working(self, link: Array, rows: slice = slice(None)) -> tuple[Array, Array]:
        """Residuals on the scale of the link, and their weights in a Newton step."""
        if not self.binary:
            return self.y[rows] - link, self.weights[rows]
        probability = expit(link)
        variance = probability * (1 - probability)
        return (self.y[rows] - probability) / variance, self.weights[rows] * variance


def expit(link: Array) -> Array:
    return np.asarray(special.expit(link.clip(-LARGEST_LOGIT, LARGEST_LOGIT)))


class DesignMatrix:
    """A basis at some rows, in chunks, so that memory does not grow with rows times features."""

    def __init__(self, basis: Basis, points: Points) -> None:
        self.basis, self.points = basis, points

    @cached_property
    def whole(self) -> Array:
        return self.basis(self.points)

    def chunks(self) -> Iterable[tuple[slice, Array]]:
        if len(self.points) * self.basis.size <= MOST_CELLS_KEPT or "whole" in vars(self):
            return [(slice(None), self.whole)]
        return self._computed()

    def _computed(self) -> Iterator[tuple[slice, Array]]:
        for start in range(0, len(self.points), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            yield rows, self.basis(self.points.take(rows))

    def combine(self, coefficients: Array) -> Array:
        """The features times `coefficients`, at each row."""
        return np.concatenate([coefficients @ block for _, block in self.chunks()], axis=-1)

    def total(self, weights: Array) -> Array:
        """Each feature's weighted sum over the rows."""
        return sum((block @ weights[rows] for rows, block in self.chunks()), np.zeros(self.basis.size))


@dataclass(frozen=True)
class Ridge:
    """A fit. The coefficients' posterior covariance is ``dispersion * root.T @ root``.

    Attributes
    ----------
    penalties
        Each group's ratio of the dispersion to its prior variance.
    root
        The inverse Cholesky factor of the penalised Gram matrix.
    dispersion
        The variance of the noise, which is 1 for a binary target, times the design effect of any clusters.
    """

    basis: Basis
    coefficients: Array
    penalties: Array
    root: Array
    dispersion: float

    def solve(self, vector: Array) -> Array:
        """The inverse of the penalised Gram matrix, times `vector`."""
        return np.asarray(self.root.T @ (self.root @ vector))

    def whiten(self, features: Array) -> Array:
        """``root @ features``, in half the time."""
        return np.asarray(linalg.blas.dtrmm(1.0, self.root.T, features.T, side=1, lower=0).T)

    def moved_to(self, basis: Basis, binary: bool) -> "Ridge":
        """The same coefficients and penalties on another basis, as a place for Newton's method to start."""
        coefficients = np.zeros(basis.size)
        for block, place in basis.places.items():
            if (old := self.basis.places.get(block)) is not None:
                coefficients[place] = self.coefficients[old]
        tuned: dict[Hashable, float] = dict(zip(self.basis.priors, self.penalties, strict=True))
        guesses = zip(basis.priors, _first_penalties(basis, binary), strict=True)
        penalties = np.array([tuned.get(group, guess) for group, guess in guesses])
        return replace(self, basis=basis, coefficients=coefficients, penalties=penalties)


def _first_penalties(basis: Basis, binary: bool) -> Array:
    return np.asarray(1 / np.array(list(basis.priors.values())) / (LOGISTIC_NOISE if binary else 1))


def fit_ridge(design: DesignMatrix, sample: Sample, start: Ridge | None = None) -> Ridge:
    """Newton's method, with the penalties revised at every step. A numeric target takes one step."""
    basis, size = design.basis, design.basis.size
    if start is None:
        fit = Ridge(basis, np.zeros(size), _first_penalties(basis, sample.binary), np.empty(0), 1.0)
        fit.coefficients[0] = special.logit(np.average(sample.y, weights=sample.weights)) if sample.binary else 0
    else:
        fit = start.moved_to(basis, sample.binary)
    for _ in range(MOST_NEWTON_STEPS):
        gram, moments, squares, links = np.zeros((size, size)), np.zeros(size), 0.0, np.empty(len(sample.y))
        for rows, block in design.chunks():
            links[rows] = link = fit.coefficients @ block
            residual, weights = sample.working(link, rows)
            scale = np.sqrt(weights)
            scaled, response = block * scale, (link + residual) * scale
            gram += scaled @ scaled.T
            moments += scaled @ response
            squares += float(response @ response)
        previous = fit.coefficients
        fit = _tune(fit, gram, moments, None if sample.binary else (squares, sample.weights.sum()), _inflation(sample))
        step = fit.coefficients - previous
        # Newton's error is about the square of its last step, measured here as a mean square of logits.
        if not sample.binary or step @ gram @ step < 2e-3 * gram[0, 0]:
            break
        fit = replace(fit, coefficients=previous + step * _safe_share(fit, sample, links, design.combine(step), step))
    return fit


def _safe_share(fit: Ridge, sample: Sample, links: Array, moved: Array, step: Array) -> float:
    """How much of the Newton `step` that led to `fit` to take. A whole one overshoots when events are rare."""

    def loss(share: float) -> float:
        link, coefficients = links + share * moved, fit.coefficients - (1 - share) * step
        deviance = sample.weights @ (np.logaddexp(0, link) - sample.y * link)
        return float(deviance + fit.penalties[fit.basis.groups] @ coefficients**2 / 2)

    share, before = 1.0, loss(0.0) if np.abs(moved).max() > 1 else np.inf
    while before < np.inf and share > 1e-3 and loss(share) > before:
        share /= 2
    return share


def _inflation(sample: Sample) -> float:
    """Kish's design effect of the clusters on the target's mean."""
    if sample.units.clusters is None:
        return 1.0
    scores = sample.weights * (sample.y - np.average(sample.y, weights=sample.weights))
    return max(float((sample.units.independent(scores[None]) ** 2).sum() / max(scores @ scores, 1e-300)), 1.0)


def _tune(fit: Ridge, gram: Array, moments: Array, spread: tuple[float, float] | None, inflation: float) -> Ridge:
    """MacKay's fixed-point updates. `spread` is the response's sum of squares and its rows, unless it is binary."""
    groups, revised = fit.basis.groups, fit.penalties
    guesses = PRIOR_STRENGTH / _first_penalties(fit.basis, binary=not spread)
    for _ in range(MOST_PENALTY_STEPS if spread else 2):
        penalties = revised
        ridge = penalties[groups] + 1e-11 * gram.diagonal()
        factor = linalg.cholesky(gram + np.diag(ridge), lower=True, check_finite=False)
        root = np.ascontiguousarray(linalg.lapack.dtrtri(factor, lower=True)[0])
        coefficients = root.T @ (root @ moments)
        freedom = np.bincount(groups, 1 - ridge * np.einsum("ij,ij->j", root, root)).clip(min=0)
        dispersion, least = inflation, LEAST_LOGISTIC_PENALTY
        if spread:
            squares, rows = spread
            left = squares - coefficients @ (2 * moments - gram @ coefficients)
            dispersion *= max(left, 1e-12 * squares, 1e-300) / max(rows - freedom.sum(), 1)
            least = LEAST_PENALTY
        signal = np.bincount(groups, coefficients**2) / dispersion + guesses / inflation
        revised = ((freedom + PRIOR_STRENGTH) / signal).clip(min=least)
        revised[0] = penalties[0]
        if np.abs(np.log(revised / penalties)).max() < 0.3:
            break
    return Ridge(fit.basis, coefficients, penalties, root, dispersion)
