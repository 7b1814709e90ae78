"""What all sampling engines share: rows on a lattice, under independent random shifts, and sums over them.

Each shift is a *replicate*. The spread of the replicates gives the standard error.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pa_sim.abduction import LEAST_LOG_SCALE, Posterior, Prediction
from pa_sim.inference.effort import Effort
from pa_sim.inference.engines.lattice import lattice
from pa_sim.inference.levels import Cut
from pa_sim.scm.expressions.graph import REAL, Node, uploaded
from pa_sim.terms import Array

# Each replicate gets a slightly different spread. Otherwise all of them may put the same count of points on either
# side of a step in the outcome, and agree on a wrong value.
SPREAD_JITTER = 0.04
FEWEST_REPLICATES = 8  # with fewer, Student's t makes an interval over 20% wider
MANY_CASES = 64  # beyond these, their own work outweighs what they share, and a pilot gives each far fewer rows
CONSTANT_PRECISION = 1e-7  # a model's constants are float32, so they define its answer no more finely


class CaseValues(NamedTuple):
    """Each case leaf's values, in shape (cases, *leaf). All get the same noise, or else each `group` of so many."""

    values: dict[Node, Tensor]
    group: int | None = None

    @property
    def total(self) -> int:
        return len(next(iter(self.values.values()))) if self.values else 1


class Block(NamedTuple):
    """Rows for some `cases` and `replicates`, with each replicate's rows side by side.

    `points` are in shape (dimensions, 1, rows), `known` in (cases, 1, *leaf), and `spread` in (rows,).
    """

    cases: slice
    replicates: slice
    points: Tensor
    known: dict[Node, Tensor]
    spread: Tensor | None

    @property
    def shape(self) -> tuple[int, int]:
        return self.cases.stop - self.cases.start, self.points.shape[2]


def blocks(
    size: int, replicates: int, dimensions: int, most_rows: int, cases: CaseValues, effort: Effort, spread: float = 1.0
) -> Iterator[Block]:
    """A lattice of `size` points under each random shift, for each case, about `most_rows` at a time."""
    # Cases that share their noise share the work on it too, so as many of them as possible go together.
    group = cases.group or cases.total
    case_step = min(group, max(most_rows // min(size, 256), min(most_rows // 4, 32), 1))
    step = max(most_rows // case_step, 1)
    point_step, replicate_step = -(-size // -(-size // step)), max(step // size, 1)
    first = lattice(size, dimensions, effort.device, 0, point_step)[:, None, None]
    for members in _slices(0, cases.total, group):
        shifts = effort.shifts(dimensions, 1, replicates, 1)
        spreads = spread * (1 + SPREAD_JITTER * (2 * effort.uniform(replicates) - 1)) if spread > 1 else None
        for some, part in product(_slices(members.start, members.stop, case_step), _slices(0, size, point_step)):
            known = {leaf: values[some, None] for leaf, values in cases.values.items()}
            # Any stretch of a lattice is its first stretch, moved.
            moved = shifts + lattice(size, dimensions, effort.device, part.start, part.start + 1)[:, None, None]
            count = part.stop - part.start
            for chosen in _slices(0, replicates, replicate_step):
                points = (first[..., :count] + moved[:, :, chosen]).flatten(2)
                own = None if spreads is None else spreads[chosen, None].expand(-1, count).flatten()
                yield Block(some, chosen, points, known, own)


def _slices(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(at, min(at + step, stop)) for at in range(start, stop, step))


@dataclass(frozen=True)
class Run:
    """Each replicate's estimates, in shape (cases, levels, replicates), and shares in shape (cases, levels).

    A row is `unresolved` if its value rests on too few draws to be trusted. `rows` counts those of one case.
    """

    values: Array
    bias: Array
    forced_mass: Array
    unresolved: Array
    effective_draws: Array
    rows: int

    def combined(self, matrices: Array | None) -> "Run":
        """With new levels, which each replicate makes from these by its own matrix."""
        if matrices is None:
            return self
        values, bias = (np.einsum("rls,csr->clr", matrices, part) for part in (self.values, self.bias))
        kept = np.s_[:, : matrices.shape[1]]
        return Run(values, bias, self.forced_mass[kept], self.unresolved[kept], self.effective_draws[kept], self.rows)

    def joined(self, other: "Run") -> "Run":
        """With the replicates of both."""
        return Run(
            np.dstack([self.values, other.values]),
            np.dstack([self.bias, other.bias]),
            np.dstack([self.forced_mass, other.forced_mass]),
            np.average([self.unresolved, other.unresolved], 0, [self.rows, other.rows]),
            self.effective_draws + other.effective_draws,
            self.rows + other.rows,
        )


class Tally:
    """Weighted sums for each level, case and replicate, in memory that doesn't grow with the rows."""

    def __init__(self, levels: int, cases: int, replicates: int, device: torch.device) -> None:
        self._log_scale = torch.full((levels, cases, replicates), LEAST_LOG_SCALE, dtype=REAL, device=device)
        self._sums = torch.zeros((7, levels, cases, replicates), dtype=REAL, device=device)
        self._covered = np.zeros(levels, dtype=bool)

    def add(
        self,
        levels: range,
        block: Block,
        value: Tensor,
        log_mass: Tensor | None = None,
        *,
        forced: Tensor | None = None,
        bias: Tensor | None = None,
        unresolved: Tensor | None = None,
        effective_draws: Tensor | None = None,
    ) -> None:
        """Rows that broadcast to (levels, cases, rows). Only where `unresolved` is given may a value be NaN."""
        place, rows = (slice(levels.start, levels.stop), block.cases, block.replicates), block.shape[1]
        count = block.replicates.stop - block.replicates.start
        is_first, self._covered[levels] = not self._covered[levels].any(), True

        def split(part: Tensor) -> Tensor:
            return torch.unflatten(part.expand(*part.shape[:-1], rows), -1, (count, -1))

        def total(part: Tensor | None) -> Tensor | float:
            if part is None:
                return rows / count if mass is None else mass.sum(-1)
            return (split(part) if mass is None else split(part) * mass).sum(-1)

        mass, sums = None, self._sums[:, *place]
        if log_mass is not None:
            log_scale = split(log_mass).amax(-1).clamp_(min=LEAST_LOG_SCALE)
            if not is_first:
                log_scale = torch.maximum(self._log_scale[place], log_scale).to(log_mass.dtype)
                shrink = (self._log_scale[place] - log_scale).clamp_(max=0).exp_()
                sums.mul_(shrink)[1].mul_(shrink)
            mass = (split(log_mass) - log_scale[..., None]).exp_()
        self._log_scale[place] = 0.0 if mass is None else log_scale
        squared = None if mass is None else mass.flatten(-2)
        if effective_draws is not None:
            squared = (1 if squared is None else squared) / effective_draws.nan_to_num(1.0)
        known = None if unresolved is None else ~value.isnan()
        for position, part in enumerate([None, squared, known, value if known is None else value.where(known, 0.0)]):
            sums[position].add_(total(part))
        for position, part in enumerate([bias, unresolved, forced], 4):
            if part is not None:
                sums[position].add_(total(part))

    def add_rows(
        self,
        levels: range,
        block: Block,
        posterior: Posterior,
        prediction: Prediction,
        is_pooled: NDArray[np.bool_],
        log_mass: Tensor | None,
        *,
        forced: Tensor | None,
        unresolved: Tensor,
    ) -> None:
        """A pooled level weighs each row by its evidence, so the row's plain ratio needs no correction."""
        value, bias = prediction
        if is_pooled.any():
            pooled, evidence = uploaded(is_pooled, value.device)[:, None, None], posterior.evidence.sum(0)
            own = (posterior.log_scale + evidence.log()).where(pooled, 0.0)
            # An unresolved row has no weight of its own to count by, so it gets the largest.
            own = own.where(~unresolved, own.masked_fill(unresolved, LEAST_LOG_SCALE).amax(-1, keepdim=True))
            value, log_mass = (
                (posterior.outcome.sum(0) / evidence).where(pooled, value),
                own + (0 if log_mass is None else log_mass),
            )
            bias = bias.where(~pooled | (len(posterior.evidence) == 1), 0.0)
        draws = posterior.effective_draws
        self.add(levels, block, value, log_mass, forced=forced, bias=bias, unresolved=unresolved, effective_draws=draws)

    def run(self, rows: int, places: NDArray[np.intp] | slice = slice(None)) -> Run:
        """For the levels at `places`. Those that got no rows come out as zero."""
        shrink = (self._log_scale - self._log_scale.amax(2, keepdim=True)).exp()
        sums = self._sums * shrink
        sums[1] *= shrink
        mass, squares, known, value, bias, unresolved, forced = sums.transpose(1, 2).cpu().numpy()[:, :, places]
        for denominator in (mass, known):
            denominator[:, ~self._covered[places]] = 1.0
        with np.errstate(all="ignore"):
            return Run(
                _jackknife(value, known),
                np.nan_to_num(_jackknife(bias, known)),
                np.nan_to_num(_jackknife(forced, mass)),
                np.nan_to_num(unresolved.sum(2) / mass.sum(2), nan=1.0),
                np.nan_to_num(mass.sum(2) ** 2 / squares.sum(2), posinf=np.inf),
                rows,
            )


def _jackknife(totals: Array, masses: Array) -> Array:
    """Tukey's pseudo-values for the ratio of two sums over replicates. Their mean is free of its leading bias."""
    total, mass = totals.sum(2, keepdims=True), masses.sum(2, keepdims=True)
    whole = total / mass
    # How far the ratio moves when a replicate is left out. If it holds all the mass, there is nothing to move to.
    moves = np.where(mass - masses > 1e-12 * mass, (whole * masses - totals) / (mass - masses), 0.0)
    return np.asarray(whole - (totals.shape[2] - 1) * moves)


class Part(NamedTuple):
    """One of the means that add up to the levels. `run` takes a lattice's size and the count of replicates.

    `cost` is in unit evaluations for one row of every case. Each level's value rests on `draws` in each row. Rows
    that make up a remainder are each chosen from some `candidates`.
    """

    run: Callable[[int, int], Run]
    cost: int
    draws: int
    first_rows: int
    fewest_replicates: int
    most_points: Callable[[int], float] = lambda rows: rows
    candidates: float = math.inf


class Engine:
    """A way of estimating the means of some cuts."""

    method: str
    unresolved_text: str  # why a row may be unresolved
    rate = 1.0  # the variance falls about as this power of the rows

    def __init__(self, cuts: Sequence[Cut], cases: CaseValues, effort: Effort) -> None:
        self.cuts, self.cases, self.effort = cuts, cases, effort

    @property
    def parts(self) -> list[Part]:
        raise NotImplementedError

    @property
    def precision(self) -> float:
        """The error from rounding, in sds of the outcome."""
        return CONSTANT_PRECISION

    def prepare(self, units: int, error: float) -> None:
        """Get ready for runs of about `units` in all, whose standard error will be about `error` sds."""

    def refine(self, factor: float) -> bool:
        """Work about `factor` times as hard in each row, if there is room to."""
        return False

    def unseen(self, draws: int) -> Array | float:
        """For each level, an allowance for what so many draws may have missed altogether."""
        return 0.0

    def flaw(self) -> str | None:
        """What the engine's own diagnostics find wrong."""
        return None

    def diagnostics(self, runs: Sequence[Run]) -> dict[str, Any]:
        return {}
