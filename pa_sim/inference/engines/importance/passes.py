"""A run through the rows, and its plain form, which draws all the noise once in each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pa_sim.abduction import Guess, one_pass
from pa_sim.inference.engines.importance.evaluation import Evaluator
from pa_sim.inference.engines.importance.features import Blocked
from pa_sim.inference.engines.importance.groups import Group
from pa_sim.inference.engines.lattice import log_prior_ratio
from pa_sim.inference.engines.replicates import MANY_CASES, Block, Tally, blocks
from pa_sim.scm.expressions.graph import uploaded

MOST_SHARING = 8  # times the usual chunk, beyond which the cache is lost
WEIGHTS_KEPT = 4096  # of each level, for Pareto's k


@dataclass
class Pass:
    """One run of a lattice of `size` points, whose noise has sd `spread`.

    `samples` keeps, for diagnostics, some rows' effective draws and some log weights.
    """

    evaluator: Evaluator
    groups: Sequence[Group]
    blocked: Blocked
    size: int
    replicates: int
    spread: float
    samples: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        evaluator, like = self.evaluator, self.evaluator.zero
        self.tally = Tally(self.blocked.shape[1], evaluator.cases.total, self.replicates, like.device)
        self._slopes = {g: g.guesses.slopes(self.blocked[:, g.nested], like) for g in self.groups if g.guesses}
        self._read = dict(zip(self.groups, evaluator.noise.within([g.cut.mask for g in self.groups]), strict=True))

    def plain(self, cost: int) -> None:
        """This settles pooled and unweighted levels, and with guesses most of the nested ones."""
        evaluator, noise, effort = self.evaluator, self.evaluator.noise, self.evaluator.effort
        features = {group: group.guesses.features if group.guesses else [] for group in self.groups}
        program = evaluator.program(*(n for g in self.groups for n in (*evaluator.roots(g.cut), *features[g])))
        for block in self._blocks(1, self._chunk(program.width + 8 * self.blocked.shape[1])):
            values = noise.at(block.points, block.spread, evaluator.real)
            ratio = widening(values, block.spread)
            stream = program.stream(noise.by_leaf(values) | block.known, effort.device)
            for group in self.groups:
                log_mass = log_mass_of(ratio, self._read[group][None])
                log_weight, outcome, forced = evaluator.checked(group.cut, stream, log_mass)
                if guess := self._guess(group, block, [next(stream) for _ in features[group]]):
                    self.tally.add(group.nested, block, one_pass(log_weight, outcome, guess), log_mass)
                if group.pooled:
                    log_weight = log_weight if log_mass is None else log_weight + log_mass
                    self.tally.add(group.pooled, block, outcome, log_weight, forced=forced)
                    self.samples.setdefault(
                        group.pooled.start, (outcome.new_empty(0), log_weight.flatten()[:WEIGHTS_KEPT])
                    )
                if group.unweighted:
                    self.tally.add(group.unweighted, block, outcome, log_mass, forced=forced)
            effort.spend(math.prod(block.shape) * cost)

    def _chunk(self, width: int) -> int:
        """With a few cases it is larger, as far as memory allows, since the work they share is in smaller tensors."""
        evaluator, cases = self.evaluator, self.evaluator.cases.total
        sharing = min(cases, MOST_SHARING) if cases <= MANY_CASES else 1
        return sharing * evaluator.effort.chunk(sharing * (width + evaluator.noise.dimensions))

    def _blocks(self, sets: int, most_rows: int) -> Iterator[Block]:
        evaluator, dimensions = self.evaluator, sets * self.evaluator.noise.dimensions
        return blocks(self.size, self.replicates, dimensions, most_rows, evaluator.cases, evaluator.effort, self.spread)

    def _guess(self, group: Group, block: Block, features: Sequence[Tensor]) -> Guess | None:
        if group.guesses is None:
            return None
        slopes = self._slopes[group]
        return group.guesses(features, slopes[block.replicates] if len(slopes) > 1 else slopes)


def widening(noise: Tensor, spread: Tensor | None) -> Tensor | None:
    return None if spread is None else log_prior_ratio(noise, spread)


def log_mass_of(ratio: Tensor | None, members: Blocked) -> Tensor | None:
    """In shape (levels, *batch): the log weight that makes up for widening each level's `members` of the noise."""
    return None if ratio is None else torch.einsum("ld,d...->l...", uploaded(members, ratio.device, ratio.dtype), ratio)
