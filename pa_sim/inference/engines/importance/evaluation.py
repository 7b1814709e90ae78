"""Running cuts as quickly as is safe: in float32 if that changes nothing, and with one wait for the device a run."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from pa_sim.inference.effort import Effort
from pa_sim.inference.engines.lattice import Noise, lattice
from pa_sim.inference.engines.replicates import CONSTANT_PRECISION, CaseValues
from pa_sim.inference.levels import Cut
from pa_sim.inference.rewrites.shortcuts import with_ranks
from pa_sim.scm.expressions.graph import CPU, REAL, Node, union, walk
from pa_sim.scm.expressions.program import Program
from pa_sim.scm.expressions.trials import trial_noise

COMPARED_UNITS = 128
MOST_ROUNDING = 2e-5  # on average, in log weights and in sds of the outcome: ten times what well-scaled models lose
# The bias that float32 may leave, in sds. It comes from the tails beyond 5.3 sds, and from interpolated quantiles.
SINGLE_PRECISION = 2e-6
NEGLIGIBLE_LOG_WEIGHT = -9.0  # of noise over six standard deviations out, which only a widened proposal reaches

Units = tuple[Tensor, Tensor, Tensor | None]  # log weights, outcomes, and where evidence was forced


class Evaluator:
    """With `ranks`, noise that would only be turned into a uniform is drawn as one.

    Nested draws are normal. Where weights are peaked they stay so, since a rank can't reach as far as some rows need.
    """

    def __init__(self, cuts: Sequence[Cut], cases: CaseValues, effort: Effort, *, ranks: bool) -> None:
        self.cases, self.effort, self._is_careful = cases, effort, False
        roots = [root for cut in cuts for root in unranked(cut)]
        # An opaque draw is seeded by its whole batch of noise, so copies of one blocked value would differ.
        self.has_seeds = any(node.op.name == "opaque" for node in walk(roots))
        self.real = REAL if self.has_seeds or not _suits_float32(roots) else torch.float32
        roots, ranked = with_ranks(roots) if ranks else (roots, set())
        self._roots = {cut: roots[4 * position : 4 * position + 4] for position, cut in enumerate(cuts)}
        self.noise = Noise(roots[0].graph.leaves(union(roots) & ~union(cases.values)), ranked)
        self._programs = cache(lambda nodes, real: Program(nodes, real=real))
        self._failures = self.zero

    @property
    def zero(self) -> Tensor:
        return torch.zeros((), dtype=self.real, device=self.effort.device)

    @property
    def precision(self) -> float:
        return CONSTANT_PRECISION if self.real is REAL else SINGLE_PRECISION

    def require(self, error: float) -> None:
        """Make rounding negligible beside a standard error of so many sds."""
        self.real = REAL if error < 3 * SINGLE_PRECISION else self.real

    def roots(self, cut: Cut) -> list[Node]:
        """Those of `unranked`, over the noise as `Noise.at` gives it."""
        return self._roots[cut]

    def program(self, *nodes: Node) -> Program:
        return self._programs(nodes, self.real)

    def on_pilot(self, size: int, nodes: Sequence[Node]) -> list[Tensor]:
        """The values of `nodes` on one shifted lattice, with a random case in each row."""
        effort, dimensions = self.effort, self.noise.dimensions
        points = lattice(size, dimensions, effort.device)[:, None] + effort.shifts(dimensions, 1, 1)
        chosen = (effort.uniform(size) * self.cases.total).long()
        known = {leaf: values[chosen][None] for leaf, values in self.cases.values.items()}
        effort.spend(size)
        return self.program(*nodes)(known | self.noise.by_leaf(self.noise.at(points, None, self.real)), effort.device)

    def nested(self, cut: Cut, known: Mapping[Node, Tensor], shape: Sequence[int], log_prior: Tensor | None) -> Units:
        """Units in `shape`, which is (draws, levels, cases, rows)."""
        return self.checked(cut, self.unchecked(cut, known, shape), log_prior)

    def unchecked(
        self, cut: Cut, known: Mapping[Node, Tensor], shape: Sequence[int], count: int = 4
    ) -> Iterator[Tensor]:
        """The first `count` roots. The four dimensions of `shape` are folded into a program's two.

        The dimension along which the most values stay the same is kept apart, so that those are computed once.
        """
        apart = 2 if shape[2] > 1 and not self.has_seeds else 0
        rest = [size for axis, size in enumerate(shape) if axis != apart]

        def folded(value: Tensor) -> Tensor:
            value = value.movedim(apart, 0)
            varies = value.shape[1:4].numel() > 1
            return (value.expand(-1, *rest, *value.shape[4:]) if varies else value).flatten(1, 3)

        program = self.program(*(unranked(cut) if cut.is_peaked else self.roots(cut))[:count])
        ranked = frozenset() if cut.is_peaked else self.noise.ranked
        inputs = {leaf: folded(_rank(known[leaf]) if leaf in ranked else known[leaf]) for leaf in program.inputs}
        values = program(inputs, self.effort.device)
        unfolded = (value.unflatten(1, rest if value.shape[1] > 1 else (1, 1, 1)) for value in values)
        return (value.movedim(0, apart) for value in unfolded)

    def checked(self, cut: Cut, stream: Iterator[Tensor], log_prior: Tensor | None) -> Units:
        """Takes the next values of `roots`. With care, a unit that fails is refused unless it has no weight."""
        log_weight, outcome, fault, forced = (next(stream) for _ in range(4))
        if self._is_careful:
            failed = (fault > 0) | ~outcome.isfinite() | ~(log_weight < math.inf)
            counts = failed & (log_weight != -math.inf)
            counts = counts if log_prior is None else counts & (log_prior > NEGLIGIBLE_LOG_WEIGHT)
            if counts.any():
                raise cut.error(fault.expand(counts.shape)[counts])
            log_weight, outcome = torch.where(failed, -math.inf, log_weight), torch.where(failed, 0.0, outcome)
        else:
            self._failures.add_(outcome.sum(), alpha=0).add_(log_weight.amax().clamp_(min=0), alpha=0)  # NaN or zero
            if cut.fault.number != 0:
                self._failures.add_(fault.sum())
        return log_weight, outcome, None if cut.forced.number == 0 else forced

    def was_sound(self) -> bool:
        """Whether no unit has failed since the last call. If one has, all later runs are careful."""
        failures, self._failures = self._failures, self.zero
        if self._is_careful or failures == 0:
            return True
        self._is_careful, self.real = True, REAL
        return False


def unranked(cut: Cut) -> list[Node]:
    """The log weight, the outcome, the fault, and where evidence is forced."""
    return [cut.log_weight, cut.outputs[0], cut.fault, cut.forced]


def _rank(noise: Tensor) -> Tensor:
    return torch.clamp_(torch.special.ndtr(noise), 2**-24, 1 - 2**-24)


def _suits_float32(roots: Sequence[Node]) -> bool:
    """Whether log weights and outcomes come out the same in both precisions, in all but one trial unit."""
    nodes = [node for position, node in enumerate(roots) if position % 4 < 2]
    noise = trial_noise(nodes, COMPARED_UNITS)
    pairs = zip(*(Program(nodes, real=real)(noise, CPU) for real in (REAL, torch.float32)), strict=True)
    for position, (exact, rounded) in enumerate(pairs):
        finite = exact[exact.isfinite()]
        scale = (float(finite.std()) if len(finite) > 1 else 0.0) if position % 2 else 1.0
        losses = (exact - rounded).abs().where(exact != rounded, 0.0).flatten().sort().values
        if not losses[: max(len(losses) - 1, 1)].mean() <= MOST_ROUNDING * scale:
            return False
    return True
