"""Guesses at each level's inner mean m and evidence g, by regression on a pilot run.

A level regresses a few *indices* on the features that its blocked noise determines. A small basis of curves in those
indices then stands in for the program's link functions.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pa_sim.abduction import Guess
from pa_sim.inference.engines.importance.features import Blocked, Pilot, as_matrix, candidates
from pa_sim.inference.engines.lattice import Noise
from pa_sim.inference.engines.links import find_link
from pa_sim.scm.expressions import arrays
from pa_sim.scm.expressions.graph import CPU, REAL, Node, union, uploaded

LEAST_GAIN = 2e-5  # the share of an index's variance that pays for a feature's time
CHANCE_GAIN = 3.0  # over the pilot's rows: about one useless feature in ten gains more by chance
RIDGE, SUMMED_ROWS = 1e-5, 1024  # the ridge is above the rounding error of a float32 sum of so many rows
DEEPEST_LOG_WEIGHT = 12.0  # below the largest, at which a weight may as well be zero
DEEPEST_EVIDENCE = 7.0  # in log g under the mean of g. No few curves follow it further, so g' stops there
PRIOR_ROWS = 0.1  # a ridge in sds of the indices, so that an index with few values gets a line and no wild curve
BEND = 2.0  # in sds of an index. Curves that straighten beyond it left a third of the remainder that cubics did
MOST_ZEROS = 0.01  # of the weights: with more, g may jump in ways that no smooth guess follows
FAR_OUT, MOST_EXTREMITY = 2.5, 200.0  # in sds, where curves begin to miss; and a cap for heavy tails
EXTREMITY_PER_DEPTH, DEEP = 20.0, 3.0  # in log g under its floor. Deeper still, one pass leaves the whole of m - m'
REACH = 1.25  # how far beyond a level's pilot its curves are trusted, in times its range
SCORING_STEPS = 4  # of Fisher's, after which the fit no longer moves
# Where log g falls by more than this for each sd of the free part of its index, a rare draw makes up all of g, and
# w / g' would have heavy tails. So g' stops falling there, and leaves those rows to the nested draws.
STEEPEST = 1.75


class Floor(NamedTuple):
    """g' stops falling in this `share` of the rows, as far as they lie more than `fall` under its mean log.

    There the curves extrapolate, and a g' that is too low costs far more than one that is too high. So those rows are
    left to the nested draws.
    """

    share: float
    fall: float


class Guesses:
    """The indices are the argument of the log weight's link, that of the outcome's, and what each leaves over.

    `features` are the nodes to evaluate in each row: each layer, then the other values that all cases share, and
    then those that they don't.
    `evenness` is the effective share of the pilot's rows under w / g', in the worst level. `floors` are the least
    that each level's log g' can be.
    """

    def __init__(
        self, roots: Sequence[Node], noise: Noise, blocked: Blocked, pilot: Pilot, runs: int, floor: Floor
    ) -> None:
        """`roots` are the log weight and the outcome. The fit takes three runs of `pilot`, or `runs` and two."""
        links = [find_link(root, noise.ranked) for root in roots]
        indices = [link.predictor for link in links]
        self._noise, self._rests = noise, [at for at in (0, 1) if links[at].has_rest]
        self._use(candidates(roots, links, noise, blocked, pilot))
        values = pilot([*indices, *roots, *self.features])
        self._is_finite = all(bool(feature.sum().isfinite()) for feature in values[4:])
        moments = self._standardiser(values)
        self._gram = moments(values)
        self._select(blocked)
        for run in range(max(runs, 1)):
            values = pilot([*indices, *roots, *self.features])
            self._gram += moments(values) if run < runs else 0
        self._fit_links(values, self.slopes(blocked, values[0]), floor)

    def __call__(self, features: Sequence[Tensor], slopes: Tensor) -> Guess:
        """In shape (levels, cases or 1, rows), from the values of `features` and the `slopes` of those rows."""
        indices = self._indices(features, slopes).clamp_(*self._reach)
        of_weight = self._of_weight(indices)
        of_mean = self._of_mean(indices, of_weight)
        mean, log_evidence = _combined(of_mean, self._mean), _combined(of_weight, self._log_evidence)
        return Guess(mean.clamp_(*self._outcomes), log_evidence.clamp_(min=self._least))

    def extremity(self, features: Sequence[Tensor], slopes: Tensor) -> Tensor:
        """For each row, roughly how far its remainder may exceed others': if an index is far out, or g' is floored."""
        indices = self._indices(features, slopes)
        depth = (self._least - _combined(self._of_weight(indices), self._log_evidence)).amax((0, 1)).clamp_(0, DEEP)
        far = indices.square_().amax((0, 1, 2)).div_(FAR_OUT**2).pow_(3).clamp_(max=MOST_EXTREMITY)
        return far.add_(depth, alpha=EXTREMITY_PER_DEPTH).nan_to_num_(0.0)

    def slopes(self, blocked: Blocked, like: Tensor) -> Tensor:
        """In shape (replicates or 1, indices, levels, features + 1): each level's least squares fit, and its constant.

        With the features in the order in which levels gain them, one Cholesky factor serves a whole chain of levels.
        """
        known, count, indices = self._known(blocked), len(self._reads), 2 + len(self._rests)
        found = torch.zeros((len(blocked), indices, blocked.shape[1], count), dtype=REAL, device=CPU)
        breaks = np.flatnonzero((blocked[:, :-1] & ~blocked[:, 1:]).any((0, 2))) + 1
        for start, stop in pairwise([0, *breaks, blocked.shape[1]]):
            order, factor, gains = self._innovations(known[:, start:stop])
            prefix = torch.arange(count, device=CPU)[:, None] < known[:, None, start:stop].sum(3)
            solved = torch.linalg.solve_triangular(
                factor.mT, (gains[..., None] * prefix[:, :, None]).flatten(2), upper=True
            )
            solved = torch.take_along_dim(solved, order.argsort(1)[..., None], 1) / self._sds[:, None]
            found[:, :, start:stop] = solved.mT.unflatten(1, (indices, -1))
        return uploaded(torch.cat([found, -found @ self._means[:, None]], 3), like.device, like.dtype)

    def _use(self, nodes: Sequence[Node]) -> None:
        cases = union(nodes[0].graph.cases)
        layers, scalars = [node for node in nodes if node.shape], [node for node in nodes if not node.shape]
        sides = [[node for node in scalars if bool(node.mask & cases) == side] for side in (False, True)]
        self._nodes = [*layers, *sides[0], *sides[1]]
        self.features = [*layers, *(arrays.concatenate(side) for side in sides if side)]
        masks = [node.mask for node in self._nodes for _ in range(node.size)]
        self._reads = torch.from_numpy(self._noise.within(masks)).float()

    def _known(self, blocked: Blocked) -> Tensor:
        """In shape (replicates, levels, features): whether the blocked noise determines the feature."""
        return torch.from_numpy(~blocked).float() @ self._reads.T == 0

    def _innovations(self, known: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For a chain of levels: the features' order, their Cholesky factor, and each one's new part of each index."""
        order, count = (~known).sum(1).argsort(dim=1, stable=True), len(self._reads)
        means, squares = self._gram[-1, :-1] / self._gram[-1, -1], self._gram[:-1, :-1] / self._gram[-1, -1]
        covariance = squares - torch.outer(means, means)
        covariance.diagonal().mul_(1 + RIDGE).add_(RIDGE)
        factor = torch.linalg.cholesky_ex(covariance[order[:, :, None], order[:, None]])[0]
        return order, factor, torch.linalg.solve_triangular(factor, covariance[order, count:], upper=False)

    def _standardiser(self, first: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], Tensor]:
        """A function for the Gram matrix of the features, the indices and a constant, in the units of `first`."""
        self._floor, rows = first[2].max() - DEEPEST_LOG_WEIGHT, max(value.shape[1] for value in first)

        def targets(values: Sequence[Tensor]) -> Tensor:
            found = torch.stack([value[0].expand(rows) for value in values[:4]])
            found[2].clamp_(min=self._floor)
            return found.where(found.isfinite(), self._floor * (found < 0))

        def curves(links: Tensor) -> Tensor:
            return torch.stack([torch.ones_like(links), links, (bent := _bent(links)), links / bent, links * links], 1)

        sd, mean = torch.std_mean(targets(first), 1, keepdim=True)
        scaled = (targets(first) - mean) / (sd := sd + 1e-30)
        links = _least_squares(curves(scaled[:2]), scaled[2:])
        self._sds, self._means = torch.stack(torch.std_mean(as_matrix(first[4:]), 1)).to(CPU, REAL) + 1e-30

        def moments(values: Sequence[Tensor]) -> Tensor:
            own, features = (targets(values) - mean) / sd, as_matrix(values[4:])
            rests = own[2:] - (links[..., None] * curves(own[:2])).sum(1)
            features.sub_(uploaded(self._means[:, None], own.device, own.dtype))
            features.div_(uploaded(self._sds[:, None], own.device, own.dtype))
            matrix = torch.cat([features, own[:2], *(rests[at, None] for at in self._rests), torch.ones_like(own[:1])])
            return _products(matrix, matrix).cpu()

        return moments

    def _select(self, blocked: Blocked) -> None:
        """Keep the features that tell some level something new, by more than chance."""
        order, _, gains = self._innovations(self._known(blocked))
        useful = torch.take_along_dim(gains.square().amax(2), order.argsort(1), 1).amax(0).nan_to_num(0.0)
        least = max(LEAST_GAIN, CHANCE_GAIN / float(self._gram[-1, -1]))
        owners = np.repeat(np.arange(len(self._nodes)), [node.size for node in self._nodes])
        chosen = np.unique(owners[(useful >= min(least, float(useful.max()))).numpy()])
        kept = torch.from_numpy(np.flatnonzero(np.isin(owners, chosen)))
        rows = torch.cat([kept, torch.arange(len(owners), len(self._gram), device=CPU)])
        self._gram, self._means, self._sds = self._gram[rows][:, rows], self._means[kept], self._sds[kept]
        self._use([self._nodes[position] for position in chosen])

    def _indices(self, features: Sequence[Tensor], slopes: Tensor) -> Tensor:
        """In shape (indices, levels, cases or 1, rows)."""
        if not self._is_finite:  # the fit took a feature such as the log of no probability for zero
            features = [feature.nan_to_num(0.0, 0.0, 0.0) for feature in features]
        parts = slopes.flatten(1, 2).split([*(feature.shape[2] for feature in features), 1], 2)
        rows, total = max(feature.shape[1] for feature in features), parts[-1].permute(1, 2, 0)[..., None]
        for part, feature in zip(parts, features, strict=False):
            by_replicate = feature.movedim(2, 0).expand(-1, -1, rows).unflatten(2, (len(slopes), -1))
            product = torch.einsum("rsf,fcrp->scrp", part, by_replicate)
            total = product.add_(total) if product.shape[1] >= total.shape[1] else total.add_(product)
        return torch.reshape(total, (*slopes.shape[1:3], -1, rows))

    def _of_weight(self, indices: Tensor) -> list[Tensor]:
        """The curves that log g' is made of."""
        return [a := indices[0], a * a, _bent(a), *(indices[2:3] if 0 in self._rests else ())]

    def _of_mean(self, indices: Tensor, of_weight: Sequence[Tensor]) -> list[Tensor]:
        (a, _, bent_a, *_), b, bent_b = of_weight, indices[1], _bent(indices[1])
        return [a, bent_a, b, bent_b, b / bent_b, a * b, *(indices[-1:] if 1 in self._rests else ())]

    def _fit_links(self, values: Sequence[Tensor], slopes: Tensor, floor: Floor) -> None:
        """A gamma regression for g, which makes w / g' average to 1, and then a weighted one for m."""
        rows = values[4].shape[1] // len(slopes) * len(slopes)
        _, _, log_weight, outcome, *features = (value[:, :rows] for value in values)
        indices = self._indices(features, slopes)[:, :, 0].nan_to_num_(0.0, 0.0, 0.0)
        self._reach = [end[..., None, None] * REACH for end in indices.aminmax(dim=2)]
        curves = (of_weight := self._of_weight(indices)), self._of_mean(indices, of_weight)
        basis, of_mean = (torch.stack([torch.ones_like(each[0]), *each], 1) for each in curves)
        fit, free_sd = _least_squares(basis, log_weight.clamp(min=self._floor)), (1 - indices[0].var(1)).clamp(0).sqrt()
        derivatives = torch.stack([basis[:, 0], 2 * basis[:, 1], basis[:, 1] / basis[:, 3]], 1)
        deepest = log_weight.logsumexp(1) - math.log(rows) - DEEPEST_EVIDENCE
        for step in range(SCORING_STEPS + 1):
            fitted, slope = (fit[:, None] @ basis)[:, 0], (fit[:, None, 1:4] @ derivatives)[:, 0]
            is_steep = slope.abs_().mul_(free_sd[:, None]) > STEEPEST
            sd, centre = torch.std_mean(fitted, 1, keepdim=True)
            least = fitted.where(is_steep & (fitted < centre - sd), -math.inf).amax(1, keepdim=True)
            lowest = fitted.topk(int(floor.share * rows) + 1, largest=False, sorted=False).values.amax(1, keepdim=True)
            least = torch.maximum(least, torch.minimum(lowest, centre - floor.fall)).clamp_(min=deepest)
            counts = (fitted >= least).to(basis.dtype)
            log_ratio = (log_weight - fitted).add_(counts.log())
            shift = (log_ratio.logsumexp(1) - counts.sum(1).log()).nan_to_num_(0.0, 0.0, 0.0)
            ratio, fit[:, 0] = log_ratio.sub_(shift[:, None]).exp(), fit[:, 0] + shift
            # A row far above g' asks for a step of its log ratio and not of the ratio, which would overshoot.
            damping = (above := log_ratio.clamp_(min=1e-6)).expm1() / above
            fit += _least_squares(basis, (ratio - 1) / damping, counts * damping) if step < SCORING_STEPS else 0
        # Nor does g' fall below where the pilot last saw a weight near it.
        least = torch.maximum(least, fitted.where(ratio > 0.1, math.inf).amin(1, keepdim=True)) + shift[:, None]
        evenness = (ratio.mean(1).square() / ratio.square().mean(1)).nan_to_num(0.0).min()
        evenness = evenness * ((log_weight == -math.inf).float().mean() < MOST_ZEROS)
        self.evenness, *self.floors = torch.cat([evenness[None], least[:, 0]]).tolist()
        mean, self._least = _least_squares(of_mean, outcome.where(ratio > 0, 0.0), ratio), least[..., None]
        self._outcomes = outcome.where(outcome.isfinite(), 0.0).aminmax()
        self._log_evidence, self._mean = (part.T[..., None, None] for part in (fit, mean))


def _bent(index: Tensor) -> Tensor:
    return torch.addcmul(index.new_full((), BEND**2), index, index).sqrt_()


def _combined(basis: Sequence[Tensor], slopes: Tensor) -> Tensor:
    total = (basis[0] * slopes[1]).add_(slopes[0])
    for curve, slope in zip(basis[1:], slopes[2:], strict=True):
        total.addcmul_(curve, slope)
    return total


def _products(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT` in float64, from short sums. A GPU's float32 sum over all rows errs by more than the ridge."""
    whole = left.shape[-1] // SUMMED_ROWS * SUMMED_ROWS
    first, second = (part[..., :whole].unflatten(-1, (-1, SUMMED_ROWS)).transpose(-2, -3) for part in (left, right))
    return torch.sum(first @ second.mT, -3, dtype=REAL) + left[..., whole:] @ right[..., whole:].mT


def _least_squares(basis: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    """A fit for each level, from a basis in shape (levels, curves, rows) whose first curve is constant."""
    weighted = basis if weight is None else basis * weight[:, None]
    # The target's mean is taken out and the curves are centred, since the ridge must not pull on the constant.
    total = weighted[:, 0].sum(1, keepdim=True)
    means, centre = weighted.sum(2)[:, 1:] / total, (weighted[:, :1] @ target[..., None])[:, 0] / total
    curves = basis[:, 1:] - means[..., None]
    weighted = curves if weight is None else curves * weight[:, None]
    gram = _products(weighted, curves)
    gram.diagonal(dim1=1, dim2=2).mul_(1 + RIDGE).add_(PRIOR_ROWS)
    slopes = torch.linalg.solve_ex(gram, _products(weighted, (target - centre)[:, None]))[0][..., 0].to(basis.dtype)
    return torch.cat([centre - (slopes * means).sum(1, keepdim=True), slopes], 1).nan_to_num_(0.0, 0.0, 0.0)
