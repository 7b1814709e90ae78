"""The learner's fit of a mean, a probability or a positive mean, with a posterior for its coefficients."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg

from pa_sim.fitting.mechanisms.predictors import Predictor
from pa_sim.fitting.mechanisms.training import Multipliers, Parameter, Training
from pa_sim.learners.basis import Basis, Shell, first_basis, main_effect
from pa_sim.learners.covariates import Box, Covariate, Index
from pa_sim.learners.curves import Indices
from pa_sim.learners.fit import Fit, fit_curves
from pa_sim.learners.ridge import DesignMatrix, Sample, expit, fit_ridge
from pa_sim.terms import Array

MOST_STEPS, CLOSE_ENOUGH = 12, 0.02  # of Fisher scoring, which stops when the log of the mean moves this little
LONGEST_STEP = 1.5  # in the log of the mean. A longer one chases an outlier.
THRESHOLDS_PER_SIDE = 20  # about how many distinct places a box's side could have, as its prior counts them
LEAST_EVIDENCE = 2.5  # a log Bayes factor, which noise reaches in under 1% of blocks
# A straight fit's draws keep this share of the pruned blocks' sd, and of how far pruning moved it. That is as if those
# blocks were real one time in three. With all of both, intervals on a linear SCM were 1.6 times as wide as needed.
PRUNED_SHARE = 0.6
UNDONE_SD = 0.5  # the draws of any other fit undo all of its pruning and smoothing, give or take this share
PRICE_OF_A_PART = 4.0  # in log likelihood: the evidence that it needs, and about what its prior takes
LEAST_FOR_A_PRODUCT = 1.0  # less, since a lost product of a treatment and a confounder goes straight into a term
MOST_LEVERAGE = 0.9  # a row alone in its category has nearly 1, and a residual that is mostly rounding
MARGIN = 1.0  # a positive mean stays within this factor of e of what the rows show, so that it can't overflow


@dataclass(frozen=True)
class Regression:
    """A `fit` whose link is "identity", "logit" or "log"."""

    fit: Fit
    training: Training
    link: str

    @cached_property
    def coefficients(self) -> Array:
        return self._pruning @ self.fit.ridge.coefficients

    @cached_property
    def _pruning(self) -> Array:
        """The matrix that conditions coefficients on zero for each bend, product and box with little evidence.

        Left in, their noise is most of a counterfactual's error, above all at the edge of the data. The evidence is
        the Savage-Dickey ratio, and the weakest go first. An index's bends go last, since one stands for many others.
        """
        ridge = self.fit.ridge
        mean, covariance = ridge.coefficients, ridge.dispersion * ridge.root.T @ ridge.root
        pruning, prior = np.eye(len(mean)), ridge.dispersion / ridge.penalties[ridge.basis.groups]

        def log_bayes_factor(part: Indices) -> float:
            own = covariance[np.ix_(part, part)]
            shrinkage = np.linalg.slogdet(own)[1] - np.log(prior[part]).sum()
            return float(mean[part] @ np.linalg.solve(own, mean[part]) + shrinkage) / 2

        parts = _optional_parts(ridge.basis, len(self.training.parents))
        for part, needed, _ in sorted(parts, key=lambda entry: (entry[2], log_bayes_factor(entry[0]) - entry[1])):
            if log_bayes_factor(part) < needed:
                gain = np.linalg.solve(covariance[np.ix_(part, part)], covariance[part]).T
                mean, covariance = mean - gain @ mean[part], covariance - gain @ covariance[part]
                pruning -= gain @ pruning[part]
        return pruning

    @cached_property
    def kept(self) -> list[tuple[Indices, float, bool]]:
        """The optional parts that pruning leaves."""
        parts = _optional_parts(self.fit.ridge.basis, len(self.training.parents))
        return [entry for entry in parts if self._pruning.diagonal()[entry[0]].max() > 0.5]

    @cached_property
    def values(self) -> Array:
        """The linear predictor at the training rows."""
        return self.fit.centre + self.fit.scale * self.fit.design.combine(self.coefficients)

    @cached_property
    def residuals(self) -> Array:
        """Of a mean. Each is enlarged by what the fit has taken from it, so that they have the noise's variance."""
        fit = self.fit
        return np.asarray(fit.scale * (fit.sample.y - fit.link) / np.sqrt(1 - fit.leverage.clip(max=MOST_LEVERAGE)))

    def exported(self, name: str, *, centred: bool = False, lean: bool = False) -> tuple[Predictor, Parameter]:
        """The function for a program, and its coefficients.

        One that is `centred` has mean zero in every draw. One that is `lean` leaves out what was pruned, draws and all.
        """
        fit, values = self.fit, self.values - centred * self.training.mean(self.values)
        limits = (float(values.min() - MARGIN), float(values.max() + MARGIN)) if self.link == "log" else None
        basis, kept = fit.ridge.basis, self._pruning.diagonal() > 0.5
        blocks = [block for block, place in basis.places.items() if kept[place].any() or not lean]
        predictor, matrix = Predictor.of(name, basis, blocks, limits)
        shift = 0.0 if centred else fit.centre * matrix[0]
        if centred:
            matrix[:, 0] -= fit.design.total(self.training.weights) / self.training.size

        def draw(multipliers: Multipliers) -> Array:
            """A fit that found a bend has likely missed others, so its draws undo the pruning and the smoothing."""
            ridge, errors = fit.ridge, self._errors(multipliers)
            draws, pruned = self.coefficients + errors @ self._pruning.T, errors - errors @ self._pruning.T
            if lean:
                return np.asarray(draws)
            moved, normals = ridge.coefficients - self.coefficients, multipliers.fresh(1)
            if not self.kept:
                return np.asarray(draws + PRUNED_SHARE * (pruned + normals * moved))
            moved += ridge.solve(ridge.penalties[basis.groups] * ridge.coefficients)  # Tukey's twicing
            return np.asarray(draws + pruned + (1 + UNDONE_SD * normals) * moved)

        return predictor, Parameter(self.coefficients, draw).mapped(lambda values: fit.scale * values @ matrix + shift)

    def _errors(self, multipliers: Multipliers) -> Array:
        """Normal errors, whose covariance is in each direction the larger of Laplace's and the sandwich's.

        Laplace's holds the prior, and so counts the bias of smoothing (Nychka 1988). The sandwich counts clusters,
        weights and a spread that the likelihood has wrong, but is too small wherever few rows or events decide.
        """
        fit, ridge = self.fit, self.fit.ridge
        residuals, weights = fit.sample.working(fit.link)
        root, spread = ridge.root * np.sqrt(ridge.dispersion), np.sqrt(ridge.dispersion)
        # A probability or a positive mean is a curved function of the link, which moves the posterior's mean.
        curvature: Any = {"identity": 0.0, "logit": 1 - 2 * expit(fit.link), "log": fit.scale}[self.link]
        bend, scores, skew = weights * curvature / 2, np.zeros((self.training.groups.shape[0], len(root))), 0.0
        for rows, block in fit.design.chunks():
            whitened = ridge.whiten(block)
            reach = np.einsum("ij,ij->j", whitened, whitened)
            leverage = fit.sample.units.per_unit(reach * weights[rows], rows).clip(max=MOST_LEVERAGE)
            pulls = weights[rows] * residuals[rows] / np.sqrt(1 - leverage) / spread
            scores += self.training.groups[:, rows] @ (whitened * pulls).T
            skew = skew + whitened @ (bend[rows] * reach.clip(max=4 / ridge.dispersion)) * spread
        prior = ridge.root * ridge.penalties[ridge.basis.groups] @ ridge.root.T
        lacking, directions = np.linalg.eigh(np.eye(len(root)) - scores.T @ scores - prior)
        rest, axes = np.linalg.eigh(prior + directions * lacking.clip(min=0) @ directions.T)
        normals = multipliers.shared @ scores + multipliers.fresh(len(root)) * np.sqrt(rest.clip(min=0)) @ axes.T
        return np.asarray((normals - skew) @ root)


def _optional_parts(basis: Basis, parents: int) -> Iterator[tuple[Indices, float, bool]]:
    """Products, boxes, and each covariate's parabola, broad bends and finer bends.

    With each comes the evidence that it needs, and whether it bends an index.
    """
    for block, place in basis.places.items():
        features = np.arange(place.start, place.stop)
        sides = sum(len(part.values.sides) for part in block.covariates if isinstance(part.values, Box))
        if sides:  # each side was the best of many, so it needs that much more
            yield features, LEAST_EVIDENCE + sides * math.log(THRESHOLDS_PER_SIDE * parents), False
        elif len(block.covariates) > 1:
            is_plain = isinstance(block, Shell) and block.high == 1
            yield features, LEAST_FOR_A_PRODUCT if is_plain else LEAST_EVIDENCE, False
        elif isinstance(block, Shell) and block.low:
            parts = np.split(features, [max(rank - block.low, 0) for rank in (2, 5)])
            is_index = isinstance(block.covariates[0].values, Index)
            yield from ((part, LEAST_EVIDENCE, is_index) for part in parts if len(part))


def fit_mean(training: Training, y: Array) -> Regression:
    """The learner bends along an index of three columns or more. Of two, that can still take fewer parts."""
    plain = Regression(fit := fit_curves(training.parents, training.sample(y)), training, "identity")
    lines = [parent for parent in training.parents if parent.width(1) == 1]
    if len(lines) != 2 or not plain.kept:
        return plain
    slopes = [float(fit.ridge.coefficients[fit.ridge.basis.places[main_effect(line)[0]]][0]) for line in lines]
    if math.hypot(*slopes) < np.linalg.norm(np.hstack([plain.coefficients[part] for part, *_ in plain.kept])):
        return plain  # a fit that bends more than it rises has no direction to speak of
    index = Covariate.fit(Index(tuple(zip(lines, slopes, strict=True))), training.points)
    if index.width(5) < 5 or len(index.levels):
        return plain
    # With the parents' own parabolas, the index's spans their product.
    blocks = [block for block in fit.ridge.basis if block != Shell(tuple(lines), 0, 1)]
    design = DesignMatrix(Basis([*blocks, Shell((index,), 1, 5)]), training.points)
    bent = Regression(replace(fit, ridge=fit_ridge(design, fit.sample, fit.ridge), design=design), training, "identity")

    def loss(regression: Regression) -> float:
        squares = training.weights @ ((y - regression.values) / fit.scale) ** 2 / fit.ridge.dispersion
        return float(squares / 2 + PRICE_OF_A_PART * len(regression.kept))

    return min(plain, bent, key=loss) if any(is_index for *_, is_index in bent.kept) else plain


def fit_probability(training: Training, happened: Array) -> Regression:
    return Regression(fit_curves(training.parents, training.sample(happened, binary=True)), training, "logit")


def fit_positive_mean(
    training: Training, y: Array, precision: Callable[[Array], Array], search: bool = True
) -> Regression:
    """Quasi-likelihood with a log link. `precision` gives the squared mean over the variance, up to a factor."""

    def working(link: Array) -> Sample:
        mean = np.exp(link)
        return training.reweighted(precision(mean)).sample(link + y / mean - 1)

    def converged(design: DesignMatrix, link: Array) -> tuple[Fit, Array]:
        ridge = None
        for _ in range(MOST_STEPS):
            sample = working(link)
            ridge = fit_ridge(design, sample, ridge)
            step = design.combine(ridge.coefficients) - link
            link = link + step.clip(-LONGEST_STEP, LONGEST_STEP)
            if training.mean(step**2) < CLOSE_ENOUGH**2:
                break
        assert ridge is not None
        return Fit(ridge, design, sample, 0.0, 1.0), link

    basis = first_basis([parent for parent in training.parents if parent.width(1)], training.points)
    fit, link = converged(DesignMatrix(basis, training.points), np.full(len(y), np.log(training.mean(y))))
    if search and training.parents:
        searched = fit_curves(training.parents, working(link))
        if searched.ridge.basis.size > basis.size:
            fit = converged(searched.design, link)[0]
    return Regression(fit, training, "log")


def projection(training: Training, features: Array | None = None) -> Callable[[Array], Array]:
    """Plain least squares on `features`, or on the learner's first basis. It takes and gives (..., rows)."""
    basis = first_basis(training.parents, training.points)(training.points) if features is None else features
    weighted = basis * training.weights
    gram = weighted @ basis.T
    solved = linalg.solve(gram + np.diag(1e-6 * gram.diagonal() + 1e-9), weighted, assume_a="pos")
    return lambda values: values @ solved.T @ basis


def probes(training: Training) -> Array:
    """A few plain functions of the parents, as (functions, rows), against which a test looks for what a fit missed."""
    found = [training.points.functions(parent, 3) for parent in training.parents]
    lines = [functions[0] for functions in found[:8]]
    products = [left * right for place, left in enumerate(lines) for right in lines[:place]]
    # Half weight for each step of complexity keeps the test's power where departures usually are.
    weighted = [
        functions * 0.7 ** parent.ranks(3)[:, None] for parent, functions in zip(training.parents, found, strict=True)
    ]
    stacked = np.vstack([np.empty((0, len(training))), *weighted, *(0.5 * product for product in products)])
    return np.asarray(stacked - (stacked @ training.weights / training.size)[:, None])
