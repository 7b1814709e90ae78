"""Samplers that condition the free noise one row at a time, and the one driver that takes means or draws from them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from operator import or_
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pa_sim.abduction import Posterior, Prediction, partial_abduction, weigh
from pa_sim.inference.effort import Effort
from pa_sim.inference.engines.lattice import Noise, log_prior_ratio, outer_size
from pa_sim.inference.engines.replicates import Block, CaseValues, Engine, Part, Run, Tally, blocks
from pa_sim.inference.levels import Cut
from pa_sim.inference.rewrites.conjugate import flattened
from pa_sim.scm.expressions.graph import REAL, Node, frontier, union, walk
from pa_sim.scm.expressions.program import Program, evaluate

Known = dict[Node, Tensor]  # values in shape (rows or 1, 1, *unit)

GROUPS = 3  # in each row of a mean: `predict` takes the jackknife over each pair of them
MOST_STUCK = 0.005  # the share of draws that no other group would have replaced, which bounds their bias
REPLICATES = 16  # the fewest, since a larger lattice gains more than these lose
# Rows from the prior leave a replicate's error to its one most extreme point. That error is skewed, and at any size of
# lattice a t interval then covers about 90%. Rows drawn wider, and weighted, bound it. The sd is one plus this over the
# root of the dimensions, which keeps two thirds of the rows effective.
WIDENING = 0.5
PRIOR_DRAWS = 4  # in each row of a level with no evidence left
# Such levels cost little, so they get a larger lattice, for this share of the work and up to so many points.
DIRECT_SHARE, MOST_DIRECT = 1 / 32, 2**16


class Population(NamedTuple):
    """Weighted particles in shape (groups, particles, rows), with the elements of the wanted nodes last.

    Independent groups whose weights estimate the evidence allow a jackknife for a mean, and a chain for a draw.
    """

    log_weight: Tensor
    values: Tensor
    unresolved: Tensor


class Sampler:
    """With `averaging` the wanted nodes are the fault and the outcome. Without, they are all that a draw must keep."""

    method: ClassVar[str]
    unresolved_text: ClassVar[str]
    first_rows = 32

    def __init__(self, cut: Cut, effort: Effort, *, averaging: bool, held: int = 0) -> None:
        """The leaves in `held` are set by the sampler itself."""
        self.cut, self.effort, self.averaging, graph = cut, effort, averaging, cut.fault.graph
        # An opaque draw can't be made again from its noise, so it is the value that must be kept.
        seeded = [node for node in walk(cut.weights) if node.op.name == "opaque"]
        kept = [*graph.leaves(union(cut.weights) & ~cut.blocked), *(n for n in seeded if n.mask & ~cut.blocked)]
        self.wanted = [cut.fault, cut.outputs[0]] if averaging else kept
        self.roots = [cut.log_weight, flattened(self.wanted or [cut.log_weight])]
        self.free = union(self.roots) & ~cut.blocked & ~held
        self.noise = Noise(graph.leaves(self.free))
        self.held = frontier([*self.roots, *cut.weights], self.free | held)
        self.program = Program(self.roots, self.held)

    @property
    def cost(self) -> int:
        """Unit evaluations for each row."""
        raise NotImplementedError

    @property
    def particles(self) -> int:
        """How many units each row keeps alive."""
        return 1

    @property
    def groups(self) -> int:
        """How many independent groups each row has."""
        return 1

    def population(self, held: Known, rows: int) -> Population:
        raise NotImplementedError

    def refine(self, factor: float) -> bool:
        raise NotImplementedError

    def flaw(self) -> str | None:
        return None

    def diagnostics(self) -> dict[str, Any]:
        return {}

    def measure(self, held: Known, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The log weight, with none for NaN, and the wanted values, at noise in shape (rows, draws, dimensions)."""
        batch = noise.shape[:2]
        log_weight, values = self.program(held | self.noise.by_leaf(noise.movedim(2, 0)), noise.device)
        self.effort.spend(batch.numel())
        return log_weight.nan_to_num(-math.inf, -math.inf, -math.inf).expand(batch), values.expand(*batch, -1)

    def held_at(self, blocked: Known) -> Known:
        """What the blocked noise determines."""
        return dict(zip(self.held, evaluate(self.held, blocked, self.effort.device), strict=True))

    def chunks(self, blocked: Known, rows: int) -> Iterator[tuple[Known, int]]:
        """The held values, for as many rows at a time as fit."""
        held = self.held_at(blocked)
        step = max(self.effort.chunk(4 * self.program.width) // self.particles, 1)
        for start in range(0, rows, step):
            yield some_rows(held, slice(start, start + step)), min(step, rows - start)

    def cost_of_draws(self, rows: int) -> int:
        return rows * self.cost

    def draws(self, blocked: Known, rows: int) -> tuple[Known, Tensor, bool]:
        """The wanted nodes' values in each row, whether the row has any, and whether too many may be biased."""
        values, log_evidence, stuck = self.choose(blocked, rows)
        found = zip(self.wanted, values.split([node.size for node in self.wanted] or 1, 1), strict=False)
        known = {node: value.reshape(rows, 1, *node.shape).to(node.held_in()) for node, value in found}
        return known, log_evidence > -math.inf, self.groups > 1 and bool(stuck.nanmean() > MOST_STUCK)

    def choose(self, blocked: Known, rows: int) -> list[Tensor]:
        """Each row's values, its log evidence, and the chance that no other group would have replaced it."""
        parts = [self._chosen(held, count) for held, count in self.chunks(blocked, rows)]
        return [torch.cat(part) for part in zip(*parts, strict=True)]

    def _chosen(self, held: Known, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        """Particle independent Metropolis-Hastings (Andrieu and others, 2010), whose bias dies geometrically."""
        effort, population = self.effort, self.population(held, rows)
        log_weight = population.log_weight.masked_fill(population.unresolved, -math.inf)
        picks = (log_weight - effort.uniform(*log_weight.shape).log_().neg_().log_()).argmax(1)
        proposals = torch.take_along_dim(population.values, picks[:, None, :, None], 1)[:, 0]
        evidence = log_weight.logsumexp(1)
        values, kept = proposals[0], evidence[0]
        for proposed, offered in zip(proposals[1:], evidence[1:], strict=True):
            accept = effort.uniform(rows).log_() < offered - kept
            values, kept = proposed.where(accept[:, None], values), offered.where(accept, kept)
        refusals = (1 - (evidence - kept).exp()).clamp(min=0)
        return values, kept, refusals.sort(0).values[1:].prod(0)


def some_rows(known: Mapping[Node, Tensor], rows: Tensor | slice) -> Known:
    return {node: value[rows] if len(value) > 1 else value for node, value in known.items()}


class RowByRow(Engine):
    """Means from a sampler for each level."""

    def __init__(self, cuts: Sequence[Cut], cases: CaseValues, effort: Effort, kind: type[Sampler]) -> None:
        super().__init__([cut.pruned() for cut in cuts], cases, effort)
        self.samplers = [(kind if cut.weights else Prior)(cut, effort, averaging=True) for cut in self.cuts]
        self.method, self.unresolved_text = kind.method, kind.unresolved_text
        self._first_rows = max(kind.first_rows, *(each.first_rows for each in self.samplers))
        self._weighted = [level for level, cut in enumerate(self.cuts) if cut.weights]
        self._direct = [level for level, cut in enumerate(self.cuts) if not cut.weights]

    @property
    def parts(self) -> list[Part]:
        cost = self._cost(self._weighted) + self._ratio * self._cost(self._direct)
        draws = min(each.particles * (1 if each.cut.weights else self._ratio) for each in self.samplers)
        return [Part(self._run, cost * self.cases.total, draws, self._first_rows, REPLICATES)]

    @property
    def _ratio(self) -> int:
        """The rows of a level with no evidence, for each row of the others."""
        return max(int(DIRECT_SHARE * self._cost(self._weighted) / (self._cost(self._direct) or 1)), 1)

    def _cost(self, levels: Sequence[int]) -> int:
        return sum(self.samplers[level].cost for level in levels)

    def refine(self, factor: float) -> bool:
        return any([sampler.refine(factor) for sampler in self.samplers])  # noqa: C419, since each must be refined

    def flaw(self) -> str | None:
        return next(filter(None, (sampler.flaw() for sampler in self.samplers)), None)

    def diagnostics(self, runs: Sequence[Run]) -> dict[str, Any]:
        found = [sampler.diagnostics() for sampler in self.samplers if sampler.cut.weights]
        return max(found, key=lambda each: (each.get("r_hat", 0.0), -each.get("acceptance", 0.0)), default={})

    def _run(self, size: int, replicates: int) -> Run:
        tally = Tally(len(self.cuts), self.cases.total, replicates, self.effort.device)
        larger = max(outer_size(min(size * self._ratio, MOST_DIRECT)), size)
        for levels, points in ((self._weighted, size), (self._direct, larger)):
            if levels:
                self._add_lattice(tally, levels, points, replicates)
        return tally.run(size * replicates)

    def _add_lattice(self, tally: Tally, levels: Sequence[int], size: int, replicates: int) -> None:
        """These levels share their rows, so that much of the error cancels in a term."""
        effort, masks = self.effort, [self.cuts[level].mask & self.cuts[level].blocked for level in levels]
        noise = Noise(self.cuts[0].fault.graph.leaves(reduce(or_, masks)))
        is_read = torch.as_tensor(noise.within(masks), dtype=REAL, device=effort.device)
        most_rows, spread = effort.chunk(16 * (noise.dimensions + 1)), 1 + WIDENING / max(noise.dimensions, 1) ** 0.5
        for block in blocks(size, replicates, noise.dimensions, most_rows, self.cases, effort, spread):
            assert block.spread is not None
            values = noise.at(block.points, block.spread)
            log_masses = torch.tensordot(is_read, log_prior_ratio(values, block.spread), 1)
            known = noise.by_leaf(values) | block.known
            known = {leaf: v.expand(*block.shape, *leaf.shape).flatten(0, 1)[:, None] for leaf, v in known.items()}
            for level, log_mass in zip(levels, log_masses, strict=True):
                self._add(tally, range(level, level + 1), block, self.samplers[level], known, log_mass[None])

    def _add(self, tally: Tally, level: range, block: Block, sampler: Sampler, known: Known, log_mass: Tensor) -> None:
        rows, found = math.prod(block.shape), []
        populations = (sampler.population(*chunk) for chunk in sampler.chunks(known, rows))
        for each, posterior, (value, bias) in partial_abduction(populations, partial(_abduct, sampler.cut)):
            # A row's particles are not independent, so only whole rows count as effective draws.
            posterior = posterior._replace(effective_draws=torch.ones_like(value))
            unresolved = each.unresolved | (value.isnan() & (not sampler.cut.pooled))
            found.append([*posterior, value, bias, unresolved])
        *sums, value, bias, unresolved = (
            torch.cat(part, -1).unflatten(-1, (1, *block.shape)) for part in zip(*found, strict=True)
        )
        forced = evaluate([sampler.cut.forced], known, value.device)[0].expand(rows, 1).reshape(block.shape)
        parts = Posterior(*sums), Prediction(value, bias), np.array([sampler.cut.pooled]), log_mass
        tally.add_rows(level, block, *parts, forced=forced, unresolved=unresolved)


class Prior(Sampler):
    """For a level with no evidence left."""

    method = "direct"

    @property
    def cost(self) -> int:
        return PRIOR_DRAWS if self.averaging else 1

    @property
    def particles(self) -> int:
        return self.cost

    def refine(self, factor: float) -> bool:
        return False

    def population(self, held: Known, rows: int) -> Population:
        log_weight, values = self.measure(held, self.effort.normal(rows, self.cost, self.noise.dimensions))
        return Population(log_weight.T[None], values.transpose(0, 1)[None], log_weight[:, 0] != 0)


def _abduct(cut: Cut, population: Population) -> tuple[Posterior, None]:
    log_weight = population.log_weight.masked_fill(population.unresolved, -math.inf)
    (fault, outcome), counts = population.values.unbind(3), log_weight > -math.inf
    if (counts & ((fault > 0) | ~outcome.isfinite())).any():
        raise cut.error(fault[counts])
    return weigh(log_weight, outcome.where(counts, 0.0)), None
