"""A run in which each row has many draws of the free noise."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pa_sim.abduction import Guess, Posterior, partial_abduction, weigh
from pa_sim.inference.engines.importance.evaluation import unranked
from pa_sim.inference.engines.importance.features import Blocked
from pa_sim.inference.engines.importance.groups import Group
from pa_sim.inference.engines.importance.passes import WEIGHTS_KEPT, Pass, log_mass_of, widening
from pa_sim.inference.engines.lattice import lattice, log_prior_ratio, outer_size
from pa_sim.inference.engines.leaning import Lean, looks
from pa_sim.inference.engines.replicates import Block
from pa_sim.inference.levels import Cut
from pa_sim.scm.expressions.graph import Node, union, uploaded

GROUPS = 3  # two for the jackknife, and one for the second factor of the remainder
LEAST_ROW_DRAWS = 2.5  # effective ones: with fewer, the groups can't show how far off they are
CANDIDATES = 64  # for each nested row, which then cost a fraction of its free draws
# Each retry gives its rows up to so many times the draws. It takes at most half a batch's work, or isn't made.
RETRY_GROWTHS, LEAST_GROWTH = (8, 1024), 4
MOST_RETRIED_DRAWS = 2**14  # in each group, so that one row still fits in a batch


@dataclass
class _Batch:
    """Some levels in some rows, with the log weights that make up for widening the blocked and the free noise."""

    group: Group
    levels: range
    block: Block
    noise: dict[Node, Tensor]
    log_outer: Tensor | None
    log_inner: Tensor | None
    guess: Guess | None
    outer: Tensor
    blocked: Blocked
    forced: Tensor | None = None


@dataclass
class NestedPass(Pass):
    """If `retrying`, unresolved rows are drawn again, far more often."""

    retrying: bool = False

    def nested(self, levels: Mapping[Group, range], draws: int, spread: float, *, only_weighted: bool) -> None:
        """Each row gets lattices of `draws` free noises, whose shifts are further coordinates of its own point.

        The free noise has sd `spread`, or if asked, only that which the evidence bears on has.
        """
        evaluator = self.evaluator
        widened = evaluator.noise.within([union(group.cut.log_weight for group in levels) if only_weighted else -1])[0]
        each = np.where(widened, spread, 1.0)[:, None, None, None]
        spreads = None if spread == 1 else uploaded(each, evaluator.effort.device, evaluator.real)
        width = max(evaluator.program(*unranked(group.cut)).width for group in levels)
        most = max(self._chunk(width) // (GROUPS * draws), 1)
        batches = (
            b for block in self._blocks(GROUPS, most) for b in self._batches(block, levels, draws, spreads, most)
        )
        for batch, posterior, prediction in partial_abduction(batches, lambda batch: self._abduct(batch, draws)):
            is_pooled = np.isin(batch.levels, batch.group.pooled)
            unresolved = ~(posterior.effective_draws > LEAST_ROW_DRAWS)
            if is_pooled.any():  # a row with little weight then counts for little
                unresolved &= uploaded(~is_pooled, unresolved.device)[:, None, None]
            rows = posterior, prediction, is_pooled, batch.log_outer
            self.tally.add_rows(batch.levels, batch.block, *rows, forced=batch.forced, unresolved=unresolved)

    def _batches(
        self, block: Block, levels: Mapping[Group, range], draws: int, spreads: Tensor | None, most: int
    ) -> Iterator[_Batch]:
        """The block's levels, as many at once as fit."""
        evaluator, noise, device = self.evaluator, self.evaluator.noise, block.points.device
        shifts = block.points.unflatten(0, (GROUPS, -1)).transpose(0, 1)
        outer, log_chance = noise.at(shifts[:, 0], block.spread, evaluator.real), None
        if self._slopes:
            outer, log_chance = self._oversampled(block)
        points = shifts[:, :, None] + lattice(draws, noise.dimensions, device)[:, None, :, None, None]
        spreads = spreads if spreads is None or block.spread is None else spreads * (block.spread / self.spread)
        inner = noise.normal(noise.at(points.flatten(1, 2), spreads, evaluator.real))
        ranked, outer = noise.by_leaf(outer), noise.normal(outer.clone())
        blocked = self.blocked[block.replicates] if len(self.blocked) > 1 else self.blocked
        ratios = None if self._slopes else widening(outer, block.spread), widening(inner, spreads)
        step = 1 if evaluator.has_seeds else max(most // math.prod(block.shape), 1)
        for group, every in levels.items():
            features = evaluator.program(*(group.guesses.features if group.guesses else ()))
            guess = self._guess(group, block, features(ranked | block.known, device))
            for start in range(0, len(every), step):
                some, own = every[start : start + step], slice(start, start + step)
                free, log_inner = inner[:, :, None], log_mass_of(ratios[1], ~blocked[0, some] & self._read[group])
                if group.direction is not None:
                    direction = uploaded(group.direction.view(-1, 1, 1, 1, 1), device, outer.dtype)
                    direction = direction * _by_row(~blocked[:, some], outer)
                    look = partial(self._looked, group.cut, block, outer, blocked[:, some])
                    free, log_move = Lean.towards(look, direction, looks(draws)).moved(free)
                    log_inner = log_move.transpose(0, 1) + (0 if log_inner is None else log_inner)
                yield _Batch(
                    group,
                    some,
                    block,
                    self._mixed(block, outer, free, blocked[:, some]),
                    log_chance if self._slopes else log_mass_of(ratios[0], blocked[0, some] & self._read[group]),
                    log_inner,
                    guess and Guess(guess.mean[own], guess.log_evidence[own]),
                    outer,
                    blocked[:, some],
                )

    def _looked(self, cut: Cut, block: Block, outer: Tensor, blocked: Blocked, free: Tensor) -> Tensor:
        """The log weight. A look is no draw of the model's, so it is no fault if that fails."""
        self.evaluator.effort.spend(math.prod(shape := (*free.shape[1:3], *block.shape)))
        return next(self.evaluator.unchecked(cut, self._mixed(block, outer, free, blocked), shape, count=1))

    def _oversampled(self, block: Block) -> tuple[Tensor, Tensor]:
        """Blocked noise that favours rows where the guesses extrapolate, and the log weight that makes up for that.

        Much of the remainder lies in about one row in a thousand, which a few plain rows would never show.
        """
        evaluator, noise, effort, rows = self.evaluator, self.evaluator.noise, self.evaluator.effort, block.shape[1]
        values = noise.at(effort.shifts(noise.dimensions, 1, rows * CANDIDATES), None, evaluator.real)
        judges = 1 if evaluator.cases.group else block.shape[0]  # posterior draws are extreme in the same rows
        known = noise.by_leaf(values) | {leaf: each[:judges] for leaf, each in block.known.items()}
        scores = evaluator.zero + 1
        for group, slopes in self._slopes.items():
            assert group.guesses is not None
            features = evaluator.program(*group.guesses.features)(known, effort.device)
            scores = scores + group.guesses.extremity(features, slopes[block.replicates] if len(slopes) > 1 else slopes)
        sums = (scores := scores.expand(rows * CANDIDATES).reshape(rows, CANDIDATES)).cumsum(1)
        chosen = (sums < effort.uniform(rows, 1) * sums[:, -1:]).sum(1, keepdim=True).clamp_(max=CANDIDATES - 1)
        effort.spend(judges * rows * CANDIDATES)
        outer = torch.take_along_dim(values.unflatten(2, (rows, -1)), chosen[None, None], 3)[..., 0]
        return outer, (scores.mean(1) / scores.gather(1, chosen)[:, 0]).log()

    def _mixed(self, block: Block, outer: Tensor, inner: Tensor, blocked: Blocked) -> dict[Node, Tensor]:
        """Each leaf in shape (draws, levels, cases, rows), with 1 wherever it doesn't vary."""
        noise, outer = self.evaluator.noise, outer[:, None, None]
        known = {leaf: values[None, None] for leaf, values in block.known.items()}
        if blocked.shape[:2] == (1, 1):  # what blocked noise alone determines is then computed once in each row
            sides = noise.by_leaf(inner), noise.by_leaf(outer)
            return known | {leaf: sides[bool(blocked[0, 0, at])][leaf] for leaf, at in noise.starts.items()}
        table = _by_row(blocked, outer)
        return known | noise.by_leaf(torch.addcmul(outer * table, inner, 1 - table))

    def _abduct(self, batch: _Batch, draws: int) -> tuple[Posterior, Guess | None]:
        shape = (GROUPS * draws, len(batch.levels), *batch.block.shape)
        log_inner = None if batch.log_inner is None else batch.log_inner.transpose(0, 1)
        log_prior = log_inner if log_inner is None or batch.log_outer is None else log_inner + batch.log_outer
        log_weight, outcome, forced = self.evaluator.nested(batch.group.cut, batch.noise, shape, log_prior)
        batch.forced = None if forced is None else forced[0]
        log_weight = (log_weight if log_inner is None else log_weight + log_inner).expand(shape)
        posterior = weigh(*(part.expand(shape).unflatten(0, (GROUPS, -1)) for part in (log_weight, outcome)))
        if batch.levels.start not in self.samples:
            sample = log_weight[:, 0, 0, : WEIGHTS_KEPT // len(log_weight) + 1].log_softmax(0)
            kept = posterior.effective_draws[..., :WEIGHTS_KEPT]
            self.samples[batch.levels.start] = kept.flatten(), sample
        self.evaluator.effort.spend(math.prod(shape))
        for growth in RETRY_GROWTHS * self.retrying:
            self._retry(batch, posterior, math.prod(shape) // len(RETRY_GROWTHS), draws, growth)
        return posterior, batch.guess

    def _retry(self, batch: _Batch, posterior: Posterior, units: int, draws: int, growth: int) -> None:
        """Rare blocked values may need a hundred times the draws of the rest, and wider ones. Only they get them."""
        evaluator, noise, effort = self.evaluator, self.evaluator.noise, self.evaluator.effort
        is_nested = torch.as_tensor(np.isin(batch.levels, batch.group.nested), device=effort.device)[:, None, None]
        level, case, row = (is_nested & ~(posterior.effective_draws > LEAST_ROW_DRAWS)).nonzero(as_tuple=True)
        size = min(units // (GROUPS * max(len(row), 1)), growth * draws, MOST_RETRIED_DRAWS)
        if not len(row) or size < LEAST_GROWTH * draws:
            return
        size, tables = outer_size(size), (batch.blocked, noise.within([batch.group.cut.log_weight.mask])[0])
        blocked, weighted = (torch.as_tensor(table, device=effort.device) for table in tables)
        blocked = blocked[row * len(blocked) // batch.block.shape[1], level].T[:, None]
        widened = weighted[:, None, None] & ~blocked
        spread = 1 + 1.5 * widened / widened.sum(0).clamp(min=1) ** 0.75  # about half the draws stay effective
        points = (
            effort.shifts(noise.dimensions, GROUPS, 1, len(row))
            + lattice(size, noise.dimensions, effort.device)[:, None, :, None]
        )
        inner = noise.at(points.flatten(1, 2), spread, evaluator.real)
        log_prior = (log_prior_ratio(inner, spread) * widened).sum(0)
        outer = batch.outer.expand(-1, *batch.block.shape)[:, case, row][:, None]
        known = noise.by_leaf(outer.where(blocked, inner))
        known |= {leaf: values[case].transpose(0, 1) for leaf, values in batch.block.known.items()}
        stream = evaluator.program(*unranked(batch.group.cut)).stream(known, effort.device)
        log_weight, outcome, _ = evaluator.checked(batch.group.cut, stream, log_prior)
        found = weigh(
            *(v.expand(log_prior.shape).unflatten(0, (GROUPS, -1)) for v in (log_weight + log_prior, outcome))
        )
        for old, new in zip(posterior, found, strict=True):
            old[..., level, case, row] = new
        effort.spend(log_prior.numel())


def _by_row(members: Blocked, like: Tensor) -> Tensor:
    """As numbers, in shape (dimensions, 1, levels, 1, rows or 1), where `like` ends in the rows."""
    table, rows = uploaded(members.transpose(2, 1, 0), like.device, like.dtype), like.shape[-1]
    if len(members) > 1:
        table = table.repeat_interleave(rows // len(members), 2, output_size=rows)
    return table[:, None, :, None]
