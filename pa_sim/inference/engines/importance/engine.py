"""The choices that shape a run of importance sampling: guesses or none, how wide to draw, and how many free draws."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from itertools import repeat
from typing import Any

import numpy as np
import torch

from pa_sim.diagnostics import deferred_pareto_k
from pa_sim.inference.effort import CPU_UNITS, Effort
from pa_sim.inference.engines.importance.evaluation import Evaluator
from pa_sim.inference.engines.importance.groups import Levels
from pa_sim.inference.engines.importance.guesses import Floor, Guesses
from pa_sim.inference.engines.importance.nested import CANDIDATES, GROUPS, NestedPass
from pa_sim.inference.engines.importance.passes import Pass
from pa_sim.inference.engines.lattice import inner_size, outer_size
from pa_sim.inference.engines.leaning import looks, steepest
from pa_sim.inference.engines.replicates import FEWEST_REPLICATES, MANY_CASES, CaseValues, Engine, Part, Run
from pa_sim.inference.engines.tails import Leaning, missed_by_level
from pa_sim.inference.levels import Cut
from pa_sim.inference.shapley import RandomOrders
from pa_sim.scm.expressions.graph import walk
from pa_sim.terms import Array

# A proposal wider than the prior makes the integrand fade at the edges of the unit cube, which is what lets a lattice
# converge faster than 1 / n. In more dimensions than these, or across a discrete site's steps, it gains less.
SPREAD_BY_DIMENSIONS, SPREAD_POWER_WITH_STEPS = (1.0, 1.3, 1.5, 1.4, 1.3, 1.2, 1.1), 0.65
RATE, SMOOTH_RATE = 1.3, 2.0  # as measured on realistic models, and on small smooth ones
# The error between random orders falls only with their count. So a lattice grows as a small power of the rows.
ORDER_POWER, ORDER_RATE = 0.3, 0.9
FEWEST_WIDENED_POINTS = 30  # in a smaller lattice, uneven weights cost more than that gains
WIDE_SPREAD, WIDE_DRAWS = 4.0, 181  # these reach 12 sds out, and still put several points within one
FIRST_DRAWS, MOST_DRAWS = 11, 2**10  # in each group: where more would be needed, particles are quicker
DRAWS_WITH_STEPS = 7  # in few dimensions, where steps between rows leave more error than the draws within them
FEW_TO_RETRY = 0.01  # so small a share of unresolved rows is drawn again before all rows get more draws
MOST_USEFUL_DRAWS = 37  # with guesses, as the work grows: beyond this, more rows do more for the remainder

FEWEST_GUESSED_DIMENSIONS = 4  # in fewer, nested lattices converge so fast that guesses only cost time
FEWEST_FOR_MANY_CASES = 6  # which share the work on nested draws, while a guess must suit them all
MOST_GUESSED_GRAPHS = 4  # each needs a fit of its own
LEAST_UNITS_FOR_GUESSES = 2**17  # a smaller budget can't pay for the fit
LEAST_EVENNESS = 0.05  # with less, one pass has a heavy-tailed score, and gains little over nested draws
ONE_PASS_COST = 2  # in unit evaluations, since the guesses take about as long as the model
# The fit's share of the work, and its rows. It is made in runs of a size that bounds its memory.
FIT_SHARE, FEWEST_FIT_ROWS, MOST_FIT_ROWS, FIT_RUN = 0.02, 2**11, 2**18, 2**15
FIT_ROWS_PER_NOISE = 110  # about fifteen for each of its features
# Posterior draws disagree most where the evidence is least likely, so no one guess suits them all there.
FLOOR, FLOOR_FOR_DRAWS = Floor(0.0005, 0.0), Floor(0.1, 1.0)
FITTED_ORDERS = 64  # the random orders on which the guesses' polynomials are fitted
ORDERS_AT_ONCE = 128  # each keeps its own slopes in memory

FIRST_PLAIN_ROWS, FIRST_NESTED_ROWS, FEWEST_ROWS = 2**13, 2**10, 32  # a pilot of a few milliseconds
REPLICATES = 16, 32  # the fewest: a larger lattice gains more than these lose, except in the skewed remainder
MOST_ROOM = 64  # which gives a launch half a million elements, and most queries their answer in one run


class Importance(Engine):
    """With `orders`, each replicate blocks the sources in an order of its own, and the levels give Shapley terms."""

    method = "importance"
    unresolved_text = "for some blocked values, nearly all the weight fell on one draw or on none"

    def __init__(
        self,
        cuts: Sequence[Cut],
        cases: CaseValues,
        effort: Effort,
        orders: RandomOrders | None = None,
        wide: bool = False,
    ) -> None:
        super().__init__(cuts, cases, effort)
        self.levels, dimensions = Levels(cuts, orders), max(cut.dimensions() for cut in cuts)
        groups, is_small = self.levels.groups, dimensions < len(SPREAD_BY_DIMENSIONS) and not orders
        self.spread = SPREAD_BY_DIMENSIONS[dimensions] if is_small else 1.0
        self.rate = SMOOTH_RATE if is_small and dimensions < FEWEST_GUESSED_DIMENSIONS else RATE
        draws = FIRST_DRAWS
        if any(node.op.steps and node.op.name == "quantile" for node in walk(group.cut.log_weight for group in groups)):
            draws = DRAWS_WITH_STEPS if self.rate == SMOOTH_RATE else draws
            self.spread, self.rate = self.spread**SPREAD_POWER_WITH_STEPS, RATE
        self.rate = ORDER_RATE if orders else self.rate
        self.inner_spread, self.draws = (WIDE_SPREAD, WIDE_DRAWS) if wide else (self.spread, draws)
        rows = FIRST_NESTED_ROWS * min(self._first_share, 1) * cases.total
        if effort.left < rows * GROUPS * FIRST_DRAWS * len(cuts) and not wide:
            self.draws = inner_size(0)  # a small budget is better spent on rows
        self.evaluator = Evaluator([group.cut for group in groups], cases, effort, ranks=self.inner_spread == 1)

        self._nested = {group: group.nested for group in groups if group.nested}
        fewest = FEWEST_GUESSED_DIMENSIONS if cases.total <= MANY_CASES else FEWEST_FOR_MANY_CASES
        self._guessing = (
            0 < len(self._nested) <= MOST_GUESSED_GRAPHS
            and (cases.group is not None or dimensions >= fewest)
            and effort.left >= LEAST_UNITS_FOR_GUESSES * cases.total**0.5
            and not (wide or self.evaluator.has_seeds)
        )
        self._fit_rows, self._samples, self._wide = 0, dict[bool, Any](), wide
        self._retrying, self._unresolved = False, 0.0
        self.prepare(0, 1.0)
        for group in self._nested if self._guessing else ():  # a small lattice would lose more than it gained
            group.direction = steepest(group.cut.log_weight, self.evaluator.noise)
        if self._guessing and min(group.guesses.evenness for group in groups if group.guesses) < LEAST_EVENNESS:
            self._guessing = False
        if wide or (self._nested and not self._guessing):  # then all levels share their draws, and errors cancel
            self._nested = {group: group.levels for group in groups}
            for group in groups:
                group.guesses = None

    @property
    def precision(self) -> float:
        return self.evaluator.precision

    @property
    def parts(self) -> list[Part]:
        draws, total, share = GROUPS * self.draws, self.cases.total, self._first_share
        most = (lambda rows: 24 * rows**ORDER_POWER) if self.levels.orders else (lambda rows: rows)
        plain = Part(
            partial(self._run, False), self._plain_cost * total, 1, int(FIRST_PLAIN_ROWS * share), REPLICATES[0], most
        )
        leans = any(group.direction is not None for group in self._nested)
        units = draws * (1 + self._retrying) + leans * looks(self.draws)
        cost = total * units * sum(map(len, self._nested.values()))
        cost += self._guessing * CANDIDATES * total // (self.cases.group or 1)
        first = int(FEWEST_ROWS * max(share, 1)) if self._guessing else int(FIRST_NESTED_ROWS * share)
        replicates = REPLICATES[self._guessing]
        if self._guessing and self.cases.group:  # the groups add replicates of their own
            first = replicates = FEWEST_REPLICATES
        nested = Part(partial(self._run, True), cost, draws, first, replicates, most)
        if not self._guessing:
            return [nested] if self._nested else [plain]
        # The remainder's rows are random, so they lose nothing by being shared among more orders.
        most = (lambda rows: rows**ORDER_POWER) if self.levels.orders else most
        return [plain, nested._replace(candidates=CANDIDATES, most_points=most)]

    def prepare(self, units: int, error: float) -> None:
        self.evaluator.require(error / (8 if self.rate == SMOOTH_RATE else 1))  # their error often falls faster still
        rows = min(
            max(
                int(units * FIT_SHARE),
                FEWEST_FIT_ROWS * self._room,
                FIT_ROWS_PER_NOISE * self.evaluator.noise.dimensions,
            ),
            MOST_FIT_ROWS,
        )
        if not self._guessing:
            return
        self.draws = max(self.draws, inner_size(min(int((units / self.cases.total) ** 0.5 / 100), MOST_USEFUL_DRAWS)))
        if rows < 8 * self._fit_rows:
            return
        size, noise = outer_size(min(rows, FIT_RUN * self._room)), self.evaluator.noise
        self._fit_rows, blocked = rows, self.levels.blocked(noise, FITTED_ORDERS)[0]
        floor = FLOOR_FOR_DRAWS if self.cases.group else FLOOR
        for group in self._nested:
            roots, pilot = self.evaluator.roots(group.cut)[:2], partial(self.evaluator.on_pilot, size)
            found = Guesses(roots, noise, blocked[:, group.nested], pilot, rows // size - 1, floor)
            if group.guesses is None or found.evenness >= min(group.guesses.evenness / 4, LEAST_EVENNESS):
                group.guesses = found  # or else that fit went astray, and would spoil the largest run

    def refine(self, factor: float) -> bool:
        was_retrying = self._retrying
        self._retrying = factor > 1 and self._unresolved > 0 and not self.evaluator.has_seeds
        if self._retrying and not was_retrying and self._unresolved < FEW_TO_RETRY:
            return True
        most = MOST_DRAWS * (4 if self.inner_spread == WIDE_SPREAD else 1)
        before, self.draws = self.draws, inner_size(min(int(self.draws * factor), most))
        return self.draws != before and bool(self._nested)

    def unseen(self, draws: int) -> Array:
        leanings = dict[int, Leaning]()
        for group, levels in self._nested.items():
            if group.direction is None:
                continue
            floors = np.floor(group.guesses.floors) if group.guesses else repeat(math.inf)  # so that probes are reused
            leanings |= {at: Leaning(looks(self.draws), floor) for at, floor in zip(levels, floors, strict=False)}
        by_level = [leanings.get(place) for place in self.levels.places]
        return missed_by_level(self.cuts, (self.spread, self.inner_spread), by_level, draws)

    def diagnostics(self, runs: Sequence[Run]) -> dict[str, Any]:
        weighted = [level for level, cut in enumerate(self.cuts) if cut.is_weighted]
        if not weighted:
            return {}
        found: dict[str, Any] = {"ess": float(min(run.effective_draws[:, weighted].min() for run in runs))}
        kept = [part.flatten() for each in self._samples.values() for pair in each.values() for part in pair]
        samples = np.split(torch.cat(kept).double().cpu().numpy(), np.cumsum([len(part) for part in kept])[:-1])
        effective = [np.nan_to_num(draws) for draws in samples[::2]]
        if lows := [float(np.quantile(draws, 0.01)) for draws in effective if draws.size]:
            found |= {"worst_ess": min(lows), "inner_draws": GROUPS * self.draws}
        worst = int(np.argmin([draws.mean() if draws.size else math.inf for draws in effective]))
        return found | deferred_pareto_k(samples[2 * worst + 1].copy())

    @property
    def _room(self) -> int:
        """By what factor a first run can grow for free, on a device that takes far larger batches than a CPU."""
        return min(max(self.effort.chunk(1) // (CPU_UNITS * self.cases.total), 1), MOST_ROOM)

    @property
    def _first_share(self) -> float:
        """The factor on a pilot's usual rows."""
        if self.cases.group:  # each has rows of its own, and only their sum must show the error
            return 1 / 32
        return 1 / 16 if self.cases.total > MANY_CASES else self._room

    @property
    def _plain_cost(self) -> int:
        return len(self.levels.groups) * (ONE_PASS_COST if self._guessing else 1)

    def _run(self, is_nested: bool, size: int, replicates: int) -> Run:
        runs = -(-replicates // ORDERS_AT_ONCE) if self.levels.orders else 1
        counts = (len(range(run, replicates, runs)) for run in range(runs))
        return reduce(Run.joined, (self._some(is_nested, size, count) for count in counts))

    def _some(self, is_nested: bool, size: int, replicates: int) -> Run:
        """A run in which some unit fails is made again with care, to find out whether that unit matters."""
        blocked, matrices = self.levels.blocked(self.evaluator.noise, replicates)
        spread = self.spread if size >= FEWEST_WIDENED_POINTS and not (is_nested and self._guessing) else 1.0
        setting = self.evaluator, self.levels.groups, blocked, size, replicates, spread
        while True:
            run = NestedPass(*setting, retrying=self._retrying) if is_nested else Pass(*setting)
            if isinstance(run, NestedPass):
                run.nested(self._nested, self.draws, self.inner_spread, only_weighted=self._wide)
            else:
                run.plain(self._plain_cost)
            if self.evaluator.was_sound():
                self._samples[is_nested] = run.samples
                found = run.tally.run(size * replicates, self.levels.places).combined(matrices)
                self._unresolved = max(self._unresolved, float(found.unresolved.max()))
                return found
