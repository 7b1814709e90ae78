"""Probes far outside the prior's bulk, for mass that a run would never reach. They run on the CPU.

Weights that look even say nothing of a mode that no draw has hit, or of an outcome whose mean lies in its tails.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pa_sim.inference.effort import Effort
from pa_sim.inference.engines.lattice import Noise, log_prior_ratio
from pa_sim.inference.engines.leaning import Lean, steepest
from pa_sim.inference.levels import Cut
from pa_sim.scm.expressions.graph import CPU, Node, union
from pa_sim.scm.expressions.program import Program, evaluate
from pa_sim.scm.expressions.trials import trial_noise
from pa_sim.terms import Array

FAR_SPREAD, FAR_COORDINATES = 6.0, 1.5  # a probe goes out in a coordinate or two, as a rare cause does
ROWS = DRAWS = 64
PLAIN_PER_PROBE = 16  # in a row that looks heavy: enough to meet evidence that is too likely to make it so
MOST_NUMBERS = 2**21  # of noise in one set of probes
MOST_PROBED_LEVELS = 4  # neighbouring levels hide much the same mass
HEAVY_WEIGHT = 1000.0  # times the mean: lighter units can look heavy by the noise of the probes alone
FAR_DISTANCE = 7.0  # in sds, where the prior has 1e-12 of its mass


def far_share(dimensions: int) -> float:
    return min(0.5, FAR_COORDINATES / max(dimensions, 1))


def far_noise(effort: Effort, share: float, *shape: int) -> Tensor:
    """Noise of which each coordinate, with chance `share`, is drawn far wider than the prior."""
    return effort.normal(*shape) * effort.rough_uniform(*shape).lt_(share).mul_(FAR_SPREAD - 1).add_(1)


def far_log_ratio(noise: Tensor, share: float) -> Tensor:
    """For each coordinate, the log of the density of `far_noise` over that of the prior."""
    gap = noise.square().mul_((FAR_SPREAD**-2 - 1) / 2)
    return gap.exp().mul_(1 - share).add_(share / FAR_SPREAD).log_().sub_(gap)


class Leaning(NamedTuple):
    """A run's nested draws lean after so many `looks`. They alone answer a row whose log evidence is under `floor`."""

    looks: int
    floor: float


class Probes(NamedTuple):
    """For each probe: its share of the level's mass, its outcome, its log weight in a run, and whether it is far.

    If `is_nested`, weights are compared only within each of the `ROWS`.
    """

    share: Array
    outcome: Array
    log_run_weight: Array
    is_far: Array
    is_nested: bool

    @staticmethod
    def of(
        cut: Cut, spreads: tuple[float, float] = (1.0, 1.0), outcome: Node | None = None, leaning: Leaning | None = None
    ) -> "Probes":
        blocked = 0 if cut.pooled else cut.blocked
        return cut.fault.graph.once(Probes._run, cut.log_weight, outcome or cut.outputs[0], blocked, spreads, leaning)

    @staticmethod
    def _run(
        log_weight: Node, outcome: Node, blocked: int, spreads: Sequence[float], leaning: Leaning | None
    ) -> "Probes":
        """`spreads` are those of the run, for its blocked and its free noise."""
        graph, roots, effort = outcome.graph, [log_weight, outcome], Effort.for_trials()
        mask, program = union(roots) & ~union(graph.cases), Program(roots)
        draws = min(DRAWS, max(MOST_NUMBERS // (ROWS * program.width), 4))
        known, measures = trial_noise(graph.cases, ROWS), []
        for side, count, spread in ((blocked, 1, spreads[0]), (~blocked, draws, spreads[1])):
            noise = Noise(graph.leaves(mask & side))
            values = far_noise(effort, far_share(noise.dimensions), noise.dimensions, ROWS, count)
            known |= noise.by_leaf(values)
            ratios = (
                far_log_ratio(values, far_share(noise.dimensions)),
                log_prior_ratio(values, values.new_tensor(spread)),
            )
            measures.append(torch.stack([*ratios, values.abs() > FAR_DISTANCE]).sum(1))
        free, log_evidence = values, values.new_zeros(())
        weights, values = (value.expand(ROWS, draws) for value in program(known, CPU))
        log_share = torch.where(values.isfinite() & (weights < math.inf), weights, -math.inf) - measures[1][0]
        if log_weight.mask & (blocked | union(graph.cases)):
            log_evidence = log_share.logsumexp(1, keepdim=True) - math.log(draws)
            # If wide probes miss the usual way to the evidence, a far one takes the whole row. Plain draws find it.
            rows = ((weights - log_evidence).amax(1) > math.log(HEAVY_WEIGHT / 10)).nonzero()[:, 0]
            if len(rows) and noise.dimensions:
                plain = noise.by_leaf(effort.normal(noise.dimensions, 1, count := PLAIN_PER_PROBE * draws))
                held = {leaf: value[rows] if len(value) > 1 else value for leaf, value in known.items()}
                found = evaluate([log_weight], held | plain, CPU)[0].nan_to_num(-math.inf, -math.inf, -math.inf)
                log_evidence[rows] = log_evidence[rows].maximum(
                    found.expand(-1, count).logsumexp(1, True) - math.log(count)
                )
            log_share = (log_share - log_evidence).nan_to_num(-math.inf, neginf=-math.inf)
        if leaning and noise.dimensions:
            in_one_pass = measures[1][1] + (log_evidence - leaning.floor).clamp(max=0).nan_to_num(0.0)
            nested = _leaning_log_ratio(log_weight, noise, known, spreads[1], leaning.looks, free)
            measures[1][1] = torch.maximum(in_one_pass, nested)
        log_share = (log_share - measures[0][0]).flatten().log_softmax(0).nan_to_num(-math.inf, neginf=-math.inf)
        over_prior, under_run, far = (measures[0] + measures[1]).flatten(1)
        log_run_weight = log_share + over_prior + under_run + math.log(len(log_share))
        parts = log_share.exp(), values.nan_to_num(0.0, 0.0, 0.0).flatten(), log_run_weight, far > 0
        return Probes._make([*(part.numpy() for part in parts), bool(log_weight.mask & blocked)])

    @property
    def gaps(self) -> Array:
        """How far each outcome is from a centre that heavy tails can't move."""
        return np.asarray(np.abs(self.outcome - np.median(self.outcome[self.share >= self.share.mean() / 100])))

    def missed(self, draws: int) -> float:
        """How far the mean could be moved by units that would each outweigh a tenth of so many draws."""
        gaps, most = self.gaps, math.log(max(draws / 10, HEAVY_WEIGHT))
        by_outcome = np.log1p(gaps / (self.share @ gaps or math.inf))
        is_heavy = self.log_run_weight + by_outcome > most
        light = self.share * ~is_heavy
        moves = np.abs(self.outcome - light @ self.outcome / (light.sum() or 1.0))
        if self.is_nested:
            # A heavy weight takes its mass from the rest of its row. A row with no other way to the evidence is one
            # that the run itself counts as unresolved.
            is_met = (~is_heavy & (self.log_run_weight > -math.inf)).reshape(ROWS, -1).any(1, keepdims=True)
            light, outcome = light.reshape(ROWS, -1), self.outcome.reshape(ROWS, -1)
            with np.errstate(invalid="ignore"):
                own = np.abs(outcome - (light * outcome).sum(1, keepdims=True) / light.sum(1, keepdims=True))
            own = np.where(is_met, own, 0.0).ravel()
            moves = np.where(np.isnan(own) | (by_outcome > math.log(HEAVY_WEIGHT)), moves, own)
        return float((self.share * is_heavy) @ moves)


def _leaning_log_ratio(
    log_weight: Node, noise: Noise, known: Mapping[Node, Tensor], spread: float, looks: int, values: Tensor
) -> Tensor:
    """The log of the prior's density over a leaning run's, at free `values` in shape (dimensions, rows, draws)."""

    def look(line: Tensor) -> Tensor:
        return evaluate([log_weight], {**known, **noise.by_leaf(line[:, None, :, 0, 0, 0])}, CPU)[0].T[:, None, None]

    lean = Lean.towards(look, steepest(log_weight, noise).view(-1, 1, 1, 1, 1), looks)
    origin = lean.origin(values.mT[:, :, None, None])
    return (log_prior_ratio(origin, values.new_tensor(spread)).sum(0) + lean.moved(origin)[1])[:, 0, 0].T


def hides_mass(cut: Cut) -> bool:
    """Whether a row's few hundred draws from the prior would miss more than a thousandth of its posterior."""
    probes = Probes.of(cut, outcome=cut.forced.graph.constant(0.0))
    return bool(
        not probes.share.any() or probes.share[probes.log_run_weight > math.log(HEAVY_WEIGHT / 10)].sum() > 1e-3
    )


def missed_by_level(
    cuts: Sequence[Cut], spreads: tuple[float, float], leanings: Sequence[Leaning | None], draws: int
) -> Array:
    """Each level's allowance in a run of so many draws, from the probes of the nearest level."""
    peaked = [level for level, cut in enumerate(cuts) if cut.is_peaked]
    chosen = peaked[:: -(-len(peaked) // MOST_PROBED_LEVELS) or 1] or [0] * (not cuts[0].is_bounded)
    # A run leans on all of its weights, so then none is pruned.
    probes = (
        Probes.of(cuts[at] if leanings[at] else cuts[at].pruned(), spreads, leaning=leanings[at]) for at in chosen
    )
    return np.interp(np.arange(len(cuts)), chosen or [0], [each.missed(draws) for each in probes] or [0.0])
