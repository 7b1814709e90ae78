"""Forward selection: the blocks that a fit's residuals show it to be missing."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy import special

from pa_sim.learners.basis import WIDTHS, Bumps, FeatureBlock, Shell
from pa_sim.learners.boxes import Splitter
from pa_sim.learners.covariates import Box, Covariate, Points
from pa_sim.learners.curves import tensor_product
from pa_sim.learners.ridge import DesignMatrix, Ridge, Sample
from pa_sim.terms import Array

# The chance that one kind of block enters by luck in one round. One that does is shrunk, and costs little.
FALSE_ALARMS = 0.05
# About how many independent tests a scan over every threshold amounts to. The curves take the broad part of a step,
# and what they leave of it changes fast from one threshold to the next.
THRESHOLDS_FOR_STEP, THRESHOLDS_PER_FURTHER_SIDE = 100, 20
MOST_TESTED = 6  # of the many new products, only those that screen best get the exact test
LEAST_SCREENING_Z = 1.0  # a z-score from the screening, which understates the exact test's
MOST_PARENTS, MOST_IN_PARENT = 6, 50
MOST_FEATURES_IN_BLOCK = 250
LEAST_WIDTH_FOR_BUMPS = 5  # a surface that never grew this far is smooth
MOST_BUMPS, ROWS_PER_BUMP = 200, 8
MOST_COVARIATES_IN_ALL_TRIPLES = 8  # which makes 56


def score_test(scores: Array, shares: Array) -> float:
    """The p-value of a variance-component test that `scores`, as (functions, rows), have mean zero.

    Their covariance comes from the `shares` of independent draws in them, so that neither an outlier nor uneven noise
    can pass. The sum of squares is matched to a scaled chi-square (Satterthwaite).
    """
    covariance = shares @ shares.T
    mean, half_variance = np.trace(covariance), (covariance**2).sum()
    if not half_variance > 0:
        return 1.0
    return float(special.chdtrc(mean**2 / half_variance, (scores.sum(axis=1) ** 2).sum() * mean / half_variance))


class SelectionRound:
    """One round of selection."""

    def __init__(self, fit: Ridge, design: DesignMatrix, sample: Sample) -> None:
        self.fit, self.sample, self.points, self.features = fit, sample, sample.points, design.whole
        self.residuals, self.weights = sample.working(fit.coefficients @ self.features)
        self.pulls = self.weights * self.residuals
        self.covariates = fit.basis.covariates
        self.outermost: dict[frozenset[Covariate], Shell] = {}
        for block in fit.basis:
            if isinstance(block, Shell):
                self.outermost[frozenset(block.covariates)] = block

    def shells(self) -> list[FeatureBlock]:
        """The wider curves and the new products that pass a score test."""
        candidates = [*self._wider_shells(), *self._new_products()] if self.pulls.any() else []
        return [block for block, tried in candidates if self._p_value(block) < FALSE_ALARMS / tried]

    def curves(self, covariates: Collection[Covariate]) -> list[FeatureBlock]:
        """The wider curves of `covariates` alone that pass the test."""
        shells = [self.outermost.get(frozenset([covariate])) for covariate in covariates]
        wider = filter(None, (shell.next() for shell in shells if shell))
        return [shell for shell in wider if self._p_value(shell) < FALSE_ALARMS / len(self.covariates)]

    def bumps(self) -> list[FeatureBlock]:
        """Bumps at the largest residuals, for the surface whose neighbouring residuals agree the most, if any do.

        They are placed by the residuals' sizes and tested by their signs, so the placing can't make them pass.
        """
        done = {frozenset(block.covariates) for block in self.fit.basis if isinstance(block, Bumps)}
        grown = [
            shell.covariates
            for subset, shell in self.outermost.items()
            if shell.high >= LEAST_WIDTH_FOR_BUMPS and len(subset) > 1 and subset not in done
            if not any(len(covariate.levels) for covariate in subset)
        ]
        if self.sample.binary or not grown or not self.pulls.any():
            return []
        rows = np.argsort(-np.abs(self.pulls * self.residuals))[
            : min(MOST_BUMPS, len(self.points) // ROWS_PER_BUMP + 1)
        ]
        p_values = {
            block: self._p_value(block) for block in (Bumps.at(s, self.points, rows) for s in grown[:MOST_TESTED])
        }
        best = min(p_values, key=p_values.__getitem__)
        return [best] if p_values[best] < FALSE_ALARMS / len(p_values) else []

    def gain(self, block: FeatureBlock) -> float:
        """About how much `block` would take off the sum of squares."""
        new = self._new(block(self.points))
        return float((new @ self.pulls) ** 2 @ (1 / (new**2 @ self.weights + 1e-6 * self.weights.mean())))

    def _new(self, features: Array) -> Array:
        """What the fit's own features leave of `features`."""
        return np.asarray(features - self.fit.solve(self.features @ (features * self.weights).T).T @ self.features)

    def _p_value(self, block: FeatureBlock) -> float:
        scores = self._new(block(self.points)) * self.pulls
        return score_test(scores, self.sample.units.independent(scores))

    def _z_squares(self, left: Array, right: Array) -> Array:
        """Screen the product of each of `left` with each of `right`. Single precision is plenty for it."""
        weighted, right = (left * (self.pulls / np.abs(self.pulls).max())).astype(np.float32), right.astype(np.float32)
        squares = self.sample.units.per_unit(weighted**2)
        return np.asarray((weighted @ right.T) ** 2 / (squares @ (right**2).T + 1e-30))

    def _wider_shells(self) -> Iterator[tuple[FeatureBlock, float]]:
        shells = [shell.next() for shell in self.outermost.values()]
        wider = [shell for shell in shells if shell and shell.size <= MOST_FEATURES_IN_BLOCK]
        one = np.ones((1, len(self.points)))
        z_scores = {
            shell: (self._z_squares(one, shell(self.points)) - 1).sum() / math.sqrt(2 * shell.size) for shell in wider
        }
        for shell in sorted(wider, key=lambda shell: -z_scores[shell])[:MOST_TESTED]:
            yield shell, len(wider)

    def _new_products(self) -> Iterator[tuple[FeatureBlock, float]]:
        """Any two covariates, and a product that the fit already has with one covariate more."""
        narrow = [covariate for covariate in self.covariates if covariate.width(1) <= MOST_FEATURES_IN_BLOCK]
        products = [subset for subset in self.outermost if 1 < len(subset) < max(WIDTHS)]
        products.sort(key=lambda subset: -self._strength(self.outermost[subset]))
        larger = [self.outermost[subset].covariates for subset in products[:MOST_PARENTS]]
        if len(narrow) <= MOST_COVARIATES_IN_ALL_TRIPLES:
            larger += combinations(narrow, 2)
        z_scores: dict[frozenset[Covariate], tuple[float, Shell]] = {}
        for width, parents in ((3, [(covariate,) for covariate in narrow]), (1, larger)):
            parents = [p for p in parents if _size(p, width) <= MOST_IN_PARENT]
            for z, shell in self._screen(parents, narrow, width):
                subset = frozenset(shell.covariates)
                if len(subset) == len(shell.covariates) and subset not in self.outermost and subset not in z_scores:
                    z_scores[subset] = z, shell
        best = sorted(z_scores.values(), key=lambda entry: -entry[0])
        for _, shell in [entry for entry in best if entry[1].size <= MOST_FEATURES_IN_BLOCK][:MOST_TESTED]:
            yield shell, len(narrow) * (len(narrow) + len(larger)) / 2

    def _screen(
        self, parents: Sequence[tuple[Covariate, ...]], others: Sequence[Covariate], width: int
    ) -> Iterator[tuple[float, Shell]]:
        """The products of a parent with another covariate that screen best: plain, or of `width` curves each."""
        if not parents:
            return
        left = [tensor_product([self.points.functions(covariate, width) for covariate in parent]) for parent in parents]
        right = [self.points.functions(covariate, width) for covariate in others]
        excess = self._z_squares(np.concatenate(left), np.concatenate(right)) - 1
        rows, columns = (np.cumsum([0, *map(len, side)]) for side in (left, right))
        sums = np.add.reduceat(np.add.reduceat(excess, rows[:-1]), columns[:-1], axis=1)
        sizes = np.outer(np.diff(rows), np.diff(columns))
        z = np.array([excess[np.ix_(rows[:-1], columns[:-1])] / math.sqrt(2), sums / np.sqrt(2 * sizes)])
        for place in np.argsort(-z, axis=None)[: 8 * MOST_TESTED]:
            curved, parent, other = np.unravel_index(place, z.shape)
            if (z_score := float(z[curved, parent, other])) > LEAST_SCREENING_Z:
                yield z_score, Shell((*parents[parent], others[other]), 0, width if curved else 1)

    def _strength(self, shell: Shell) -> float:
        """The sum of squares of a product's coefficients, in `shell` and those within it."""
        places = (place for block, place in self.fit.basis.places.items() if block.covariates == shell.covariates)
        return sum(float((self.fit.coefficients[place] ** 2).sum()) for place in places)

    @cached_property
    def _splitter(self) -> Splitter | None:
        ordered = [covariate for covariate in self.covariates if covariate.curves and covariate.width(2) > 1]
        return Splitter(ordered, self.points) if ordered else None

    def boxes(self, afresh: bool) -> list[FeatureBlock]:
        """The boxes that pass a test, best first, each given those before it.

        They are grown on the residuals and, if `afresh`, on the target itself, where no curve has blurred a step.
        """
        if (splitter := self._splitter) is None or not self.pulls.any():
            return []
        boxes = splitter.grow(self.residuals, self.weights, 0, 3 * self._noise)
        boxes += splitter.pursue(self.sample.y, self.sample.weights) if afresh else []
        boxes = list(dict.fromkeys([*boxes, *(Box((side,)) for box in boxes for side in box.sides)]))
        if not boxes:
            return []
        new, residuals = self._new(np.array([box(self.points) for box in boxes])), self.residuals
        critical = [self._critical_t(box, own, len(splitter.covariates)) for box, own in zip(boxes, new, strict=True)]
        needed, chosen = np.square(critical), list[FeatureBlock]()
        for _ in boxes:
            sizes = new**2 @ self.weights + 1e-6 * self.weights.mean()
            slopes = new @ (self.weights * residuals) / sizes
            # A sharp step leaves few large residuals, which must not count as noise. A binary target has no such thing.
            noise = residuals if self.sample.binary else residuals - slopes[:, None] * new
            variances = (self.sample.units.independent(new * self.weights * noise) ** 2).sum(axis=1)
            surplus = (slopes * sizes) ** 2 / (variances + 1e-3 * sizes * self._noise) - needed
            if surplus[best := int(surplus.argmax())] < 0:
                break
            chosen.append(_as_block(boxes[best], self.points))
            residuals = residuals - slopes[best] * new[best]
            new = new - np.outer(new @ (self.weights * new[best]) / sizes[best], new[best])
        return chosen

    def _critical_t(self, box: Box, new: Array, covariates: int) -> float:
        """Student's, since a small box's variance rests on few draws, and a search finds those where it is low.

        A binary target's variance is taken without the box, so luck can't lower it.
        """
        sides, shares = len(box.sides), new**2 * self.weights + 1e-100
        tried = covariates**sides * THRESHOLDS_FOR_STEP * THRESHOLDS_PER_FURTHER_SIDE ** (sides - 1)
        draws = shares.sum() ** 2 / (shares @ self.sample.units.own_shares(shares))
        return float(special.stdtrit(math.inf if self.sample.binary else draws, FALSE_ALARMS / tried / 2))

    @property
    def _noise(self) -> float:
        return float(self.pulls @ self.residuals / len(self.pulls))

    def settled(self, block: FeatureBlock) -> FeatureBlock:
        """A box of the fit with its sides placed again, now that the rest of the target is fitted too."""
        box = block.covariates[0].values
        assert isinstance(box, Box)
        assert self._splitter is not None
        partial = self.residuals + self.fit.coefficients[self.fit.basis.places[block]] @ block(self.points)
        moved = self._splitter.settle(partial, self.weights, box, 5 * self._noise)
        return block if moved == box else _as_block(moved, self.points)


def _as_block(box: Box, points: Points) -> FeatureBlock:
    share = box(points).mean()
    return Shell((Covariate(box, np.array([0.0, 1.0]), np.array([1 - share, share])),), 0, 1)


def _size(covariates: Sequence[Covariate], width: int) -> int:
    return math.prod(covariate.width(width) for covariate in covariates)
