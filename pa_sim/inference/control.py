"""How long to run an engine: pilots, then fresh runs that grow until the goal is met or the budget is spent."""

import math
from dataclasses import replace

import numpy as np

from pa_sim.inference.allowances import Stage, judged
from pa_sim.inference.answer import LEAST_FORCED_MASS, Answer, Goal, Unreliable
from pa_sim.inference.effort import DEFAULT_BUDGET
from pa_sim.inference.engines.lattice import outer_size
from pa_sim.inference.engines.replicates import FEWEST_REPLICATES, Engine, Part
from pa_sim.scm.expressions.graph import walk
from pa_sim.terms import Array

MOST_POINTS = 2**18  # in a lattice: the search for a larger one takes longer than it saves
PILOT_SHARE, MOST_GROWTH = 1 / 8, 32  # so that runs which are thrown away take a small part of the budget
MOST_PILOT_WORK = 2**31  # in numbers computed, which take a few seconds: a pilot that is still flawed then gives up
UNIT_WORK = 30  # in numbers computed: what an engine itself spends on each unit
# A pilot this large gives up too, if four times the work left this share of its error.
HOPELESS_UNITS, STUCK_SHARE = 2**18, 0.85
# Aiming well under the tolerance means that a run is rarely kept just because its standard error came out low.
MARGIN = 1.4
BIAS_SHARE = 0.35  # of the standard error, at which the bias moves a 95% interval's coverage by about a point
FAR_OFF = 8.0  # times the tolerance: a bias that takes more than one refinement
FEW_UNRESOLVED = 0.01  # a share of rows that is no reason to refuse an answer, once the budget is spent
LEAST_AIM = 3e-6  # in sds of the outcome: no refinement is made for a bias below this


class Trial:
    """One engine's stages. Making it runs pilots, which refine the engine until it has no flaw or can't be refined."""

    def __init__(self, engine: Engine, goal: Goal, limit: int) -> None:
        """`limit` is the count of evaluations that the effort must not pass."""
        self.engine, self.goal, self.limit, effort = engine, goal, limit, engine.effort
        work = max(sum(node.size for node in walk(cut.roots)) for cut in engine.cuts[:: max(len(engine.cuts) - 1, 1)])
        # Where blocked noise may rule the evidence out, no amount of work would find it.
        most = MOST_PILOT_WORK / (8 if any(cut.may_vanish and not cut.pooled for cut in engine.cuts) else 1)
        most *= engine.cases.total**0.5
        patience = effort.spent + most / (work + UNIT_WORK) * max(effort.budget / DEFAULT_BUDGET, 1)
        self._is_pilot = self.left * PILOT_SHARE >= FEWEST_REPLICATES * sum(part.cost for part in engine.parts)
        self.stage = self._pilot() if self._is_pilot else self._run(self.left)
        while self._is_pilot and self.stage.flaw and effort.spent + 4 * self.stage.units < patience:
            if not engine.refine(min(4.0, max(self._room * PILOT_SHARE, 1.0))):
                break
            before, self.stage = self.stage.systematic, self._pilot()
            if self.stage.units > HOPELESS_UNITS and self.stage.systematic > STUCK_SHARE * before > 0.04 * goal.scale:
                break

    @property
    def left(self) -> int:
        return self.limit - self.engine.effort.spent

    @property
    def price(self) -> float:
        """Roughly the evaluations that a standard error of `tol`, or of a thousandth of the scale, would take."""
        tol = self.goal.tol or 1e-3 * self.goal.scale
        return float(self.stage.units * max(MARGIN * self.stage.se / tol, 1.0) ** (2 / self.engine.rate))

    def finish(self) -> Answer:
        """The answer of a last stage, which is `stage` from then on."""
        tol = self.goal.tol
        is_last = not self._is_pilot or (tol is not None and self.stage.se * MARGIN <= tol)
        while self.left >= self.stage.units and not (is_last and self._is_enough()):
            stage, growth = self.stage, self.left / self.stage.units
            if tol is not None:
                growth = min(growth, max(self._growth(tol / MARGIN), 2.0 if is_last else 1.0))
            if not self._prepare(growth):
                break
            if tol is not None and stage.systematic > FAR_OFF * tol:
                growth = min(growth, 1.0)  # more rows would be wasted while the bias is so large
            # A run is planned from one that is not much smaller, or else its error would be a poor guess.
            is_last = growth <= MOST_GROWTH
            units = stage.units * (growth if is_last else min(max(growth / MOST_GROWTH, 4.0), MOST_GROWTH))
            units = max(
                units, sum(run.rows * part.cost for run, part in zip(stage.runs, self.engine.parts, strict=True))
            )
            if 2 * units > self.left:
                units, is_last = self.left, True
            try:
                self.stage = self._run(units, np.array([run.rows for run in stage.runs]) * self._split())
            except Unreliable as reason:
                self.stage = replace(stage, flaw=str(reason))
                break
        if self.left < self.stage.units and self._is_mild():
            self.stage = replace(self.stage, flaw=None)
        stage = self.stage
        found = {**self.engine.diagnostics(stage.runs), "mcse": stage.sampling, "bias_allowance": stage.systematic}
        if stage.answer.forced_mass.max() > LEAST_FORCED_MASS:
            found["forced_mass_se"] = stage.forced_mass_se
        return replace(stage.answer, method=self.engine.method, diagnostics=found, tol=tol)

    def _is_mild(self) -> bool:
        """Whether the only flaw is a few unresolved rows, which the standard error allows for."""
        stage, engine = self.stage, self.engine
        is_few = max(run.unresolved.max() for run in stage.runs) <= FEW_UNRESOLVED and math.isfinite(stage.se)
        return stage.flaw == engine.unresolved_text and is_few and not any(cut.may_vanish for cut in engine.cuts)

    def _prepare(self, growth: float) -> bool:
        """Refine the engine if a larger run would show its bias. False if that is needed and can't be done."""
        engine, goal, stage = self.engine, self.goal, self.stage
        expected = stage.sampling * min(growth, MOST_GROWTH) ** (-engine.rate / 2)
        aim = max(BIAS_SHARE * expected, BIAS_SHARE * (goal.tol or 0.0) / MARGIN, LEAST_AIM * goal.scale)
        factor = 4.0 if stage.flaw else min(max((stage.systematic / aim) ** 0.4, 1.6), 4.0)
        refined = bool(stage.flaw or stage.systematic > aim) and engine.refine(min(factor, self._room))
        if not refined and (stage.flaw or stage.systematic > max(goal.tol or math.inf, stage.sampling)):
            return False
        engine.prepare(int(growth * stage.units), expected / goal.scale)
        return True

    def _split(self) -> Array:
        """The parts' relative growth at which their variances add up to the least, for the same work."""
        units = np.array([run.rows * part.cost for run, part in zip(self.stage.runs, self.engine.parts, strict=True)])
        split = (self.stage.shares.clip(min=0.01) / units) ** (1 / (1 + self.engine.rate))
        return np.asarray(split * units.sum() / (split @ units))

    def _growth(self, se: float) -> float:
        """By what factor the work must grow for the sampling error to be `se`."""
        rate = self.engine.rate
        return float((self.stage.shares @ self._split() ** -rate * (self.stage.sampling / se) ** 2) ** (1 / rate))

    def _is_enough(self) -> bool:
        return self.goal.tol is not None and self.stage.se <= self.goal.tol and not self.stage.flaw

    @property
    def _room(self) -> float:
        """By what factor a row's cost could rise, and a run still be paid for."""
        return max(self.left / (2 * FEWEST_REPLICATES * sum(part.cost for part in self.engine.parts)), 1.0)

    def _pilot(self) -> Stage:
        return self._run(min(sum(part.first_rows * part.cost for part in self.engine.parts), self.left * PILOT_SHARE))

    def _run(self, units: float, mix: Array | None = None) -> Stage:
        """About so many units, with the parts' rows in proportion to `mix`."""
        engine = self.engine
        while self.left < FEWEST_REPLICATES * sum(part.cost for part in engine.parts):
            if not engine.refine(0.5):
                if engine.effort.spent > self.limit / 2:
                    raise Unreliable("the budget was spent")
                # Twice the least, since earlier pilots take their share of a larger budget.
                least = engine.effort.spent + FEWEST_REPLICATES * sum(part.cost for part in engine.parts)
                raise Unreliable(f"it needs a budget of about {2 * least:,}")
        parts = engine.parts
        costs, first = np.array([[part.cost, part.first_rows] for part in parts], dtype=float).T
        mix, spare = first if mix is None else mix, max(min(units, self.left) - FEWEST_REPLICATES * costs.sum(), 0)
        rows = FEWEST_REPLICATES + (mix * spare / (mix @ costs) + 1e-9).astype(int)
        with engine.effort.showing(engine.method, rows @ costs):
            runs = [part.run(*_layout(int(count), part)) for count, part in zip(rows, parts, strict=True)]
        return judged(engine, runs, self.goal)


def _layout(rows: int, part: Part) -> tuple[int, int]:
    """A lattice's size and the count of replicates, which may fall a tenth short rather than halve the lattice."""
    size = outer_size(min(1.1 * rows / part.fewest_replicates, MOST_POINTS, part.most_points(rows)))
    return size, rows // size
