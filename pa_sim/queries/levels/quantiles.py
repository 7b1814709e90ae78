"""Quantiles as levels: for each, the least t at which the level of the outcome 1{Y <= t} reaches the probability.

A bracket around every t shrinks until the distribution function F is straight within it, or jumps. A last run then
finds F on a grid, and the delta method turns its error into that of t.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from pa_sim.errors import CaseError, Error
from pa_sim.inference import Answer, Goal, Level
from pa_sim.inference.answer import contrasted
from pa_sim.queries.levels.pilot import pilot_draws
from pa_sim.queries.levels.subgroups import scalar, subgroup_means, with_numbers
from pa_sim.queries.setting import Setting
from pa_sim.scm.expressions import ops
from pa_sim.scm.submodels import computed_site
from pa_sim.scm.worlds import World
from pa_sim.terms import Array

GRID = 9  # thresholds in each run, so a bracket shrinks up to eightfold
MOST_RUNS = 60  # enough to widen a bracket 10^20-fold, and then to close it on a jump
SURE = 4.0  # standard errors by which F must miss the probability, for a threshold to bound the bracket
# These two are shares of the nearer tail's probability. Between two points of a grid that spans `STRAIGHT`, a normal or
# an exponential F strays from its chord by 1e-4 of the outcome's sd, and that is counted in the error.
SEARCH_TOL, STRAIGHT = 0.01, 0.25
LOOSEST_SEARCH = 0.1
JUMP = 2.0**-30  # a bracket this narrow beside its ends, or beside the outcome's sd, holds one value of a float32
TIE = 1e-7  # the probabilities in a model are float32, so an F this near the probability has reached it
SEARCH_SHARE = 1 / 8  # of the budget that is left, for each run but the last


def estimate_levels(setting: Setting, levels: Sequence[Level], contrast: Array) -> Answer:
    """The rows of `contrast`, from levels that are means or quantiles, within their subgroup if they have one."""
    if setting.probability is None:
        return subgroup_means(levels, setting.goal(contrast), setting.effort)
    search, tol = _QuantileSearch(setting, levels), setting.goal(contrast).tol
    grid, answer = search.bracketed()
    if answer.method != "exact":
        density = np.diff(search.shaped(answer.values)[..., [0, -1]])[..., 0] / np.diff(grid[..., [0, -1]])[..., 0]
        aim = tol and min(tol * density.min() / np.linalg.norm(contrast, axis=1).max(), search.tol)
        grid, answer = search.covering(grid, aim, 1.0)
    found = with_numbers(answer, contrasted(contrast, *search.inverted(grid, answer)))
    is_short = answer.tol is not None and setting.goal(contrast).error(answer) > answer.tol
    return replace(found, tol=tol if is_short else None)


class _QuantileSearch:
    """A grid has the shape (cases, levels, thresholds). Each level has thresholds of its own, as a case leaf."""

    def __init__(self, setting: Setting, levels: Sequence[Level]) -> None:
        assert setting.probability is not None
        self.setting, self.levels, graph = setting, levels, setting.scm.graph
        given = setting.cases.get(setting.probability, setting.probability.number)
        self.probability = np.broadcast_to(np.asarray(given, float), len(setting))[:, None, None]
        self.tail = np.minimum(self.probability, 1 - self.probability)[..., 0]
        self.scale = setting.goal(np.eye(1)).scale
        # F rises by about the tail's probability over an sd, so a loose tolerance needs only a loose search.
        self.tol = float(self.tail.min()) * min(max((setting.tol or 0.0) / self.scale, SEARCH_TOL), LOOSEST_SEARCH)
        self._thresholds = [graph.leaf("case", f"threshold {at}") for at in range(len(levels))]
        self._below = [
            computed_site("the outcome", ops.call("le", scalar(setting.outcome), t)) for t in self._thresholds
        ]

    def bracketed(self) -> tuple[Array, Answer]:
        """A grid across each bracket, once none can be narrowed to any purpose, and F there."""
        setting = self.setting
        prior = World(setting.scm, [setting.outcome], {}, {}).values[setting.outcome.name]
        draws = pilot_draws([prior], setting.cases)[0].nan_to_num(0.0, 0.0, 0.0).numpy()
        low, high = (np.repeat(end[:, None], len(self.levels), 1) for end in np.quantile(draws, [0.005, 0.995], axis=1))
        grid = np.linspace(low - self.scale / 8, high + self.scale / 8, GRID, axis=-1)
        for _ in range(MOST_RUNS):
            grid, answer = self.covering(grid, self.tol, SEARCH_SHARE)
            values, se = self.shaped(answer.values), self.shaped(answer.se)
            under, over = (values + SURE * se < self.probability - TIE), (values - SURE * se >= self.probability - TIE)
            first = np.where(under.any(-1), GRID - 1 - under[..., ::-1].argmax(-1), 0)
            last = np.maximum(np.where(over.any(-1), over.argmax(-1), GRID - 1), np.minimum(first + 1, GRID - 1))
            low, high = _at(grid, np.minimum(first, last - 1)), _at(grid, last)
            is_straight = (values[..., -1] - values[..., 0] <= STRAIGHT * self.tail) & (answer.method != "exact")
            is_done = is_straight | self._is_jump(grid) | (last - first >= GRID - 2)
            if is_done.all():
                return grid, answer
            grid = np.where(is_done[..., None], grid, np.linspace(low, high, GRID, axis=-1))
        raise self._lost()

    def covering(self, grid: Array, tol: float | None, share: float) -> tuple[Array, Answer]:
        """F on `grid`, which is widened wherever the probability lies outside it."""
        for _ in range(MOST_RUNS):
            answer = self._distribution(grid, tol, share)
            values, width = self.shaped(answer.values), GRID * (grid[..., -1] - grid[..., 0])
            too_high, too_low = (
                (values[..., :1] >= self.probability - TIE)[..., 0],
                (values[..., -1:] < self.probability - TIE)[..., 0],
            )
            if not (too_high | too_low).any():
                return grid, answer
            grid = np.linspace(grid[..., 0] - too_high * width, grid[..., -1] + too_low * width, GRID, axis=-1)
        raise self._lost()

    def inverted(self, grid: Array, answer: Answer) -> tuple[Array, Array, Array, Array]:
        """Each level's quantile, deviations, allowance and forced mass."""
        values = np.maximum.accumulate(self.shaped(answer.values), axis=-1)
        probability = self.probability[..., 0] - TIE
        cell = (values >= probability[..., None]).argmax(-1)
        se, middle = _at(self.shaped(answer.se), cell), _inverse(grid, values, probability)
        # The slope is taken over the reach of F's error (Woodruff 1952), so a jump that is nearly missed counts too.
        ends = [_inverse(grid, values, probability + side * 2 * se) for side in (-1, 1)]
        slope = np.maximum(middle - ends[0], ends[1] - middle) / np.where(se > 0, 2 * se, math.inf)
        deviations = np.take_along_axis(self.shaped(answer.deviations), cell[..., None, None], 2)[:, :, 0]
        allowance = np.hypot(slope * _at(self.shaped(answer.allowance), cell), _bend(grid, values, cell, middle))
        if (is_jump := self._is_jump(grid)).any():
            middle[is_jump] = [_shortest(low, high) for low, high in grid[is_jump][:, [0, -1]]]
        masses = _at(self.shaped(answer.forced_mass), cell)
        return middle, -(slope * ~is_jump)[..., None] * deviations, allowance * ~is_jump, masses

    def shaped(self, array: Array) -> Array:
        """From (cases * thresholds, levels, ...) to (cases, levels, thresholds, ...)."""
        return array.reshape(len(self.setting), GRID, *array.shape[1:]).swapaxes(1, 2)

    def _distribution(self, grid: Array, tol: float | None, share: float) -> Answer:
        setting, effort = self.setting, self.setting.effort
        cases = {leaf: values.repeat_interleave(GRID, 0) for leaf, values in setting.cases.items()}
        cases |= {leaf: torch.from_numpy(grid[:, at].flatten()) for at, leaf in enumerate(self._thresholds)}
        setting.scm.graph.cases.update(cases)
        setting.scm.graph.findings.clear()  # they were found for other cases
        levels = [
            replace(level, question=replace(level.question, targets=(below,), cases=cases))
            for level, below in zip(self.levels, self._below, strict=True)
        ]
        own = replace(effort, budget=max(int(effort.left * share), 1), spent=0)
        sd, group = float(self.tail.max()) ** 0.5, setting.group and setting.group * GRID
        try:
            return subgroup_means(levels, Goal(np.eye(len(levels)), sd, 1.0, tol, None, group=group), own)
        except CaseError as error:
            raise CaseError(str(error), error.case // GRID) from None
        finally:
            effort.spent += own.spent

    def _is_jump(self, grid: Array) -> NDArray[np.bool]:
        return np.asarray(grid[..., -1] - grid[..., 0] <= JUMP * np.maximum(abs(grid[..., 0]), self.scale))

    def _lost(self) -> Error:
        return Error(f"{self.setting.outcome.subject} has no finite quantile at that probability.")


def _at(array: Array, index: NDArray[np.intp]) -> Array:
    return np.take_along_axis(array, index[..., None], -1)[..., 0]


def _inverse(grid: Array, values: Array, probability: Array) -> Array:
    """Where the line through the points of a rising F reaches `probability`, within the grid."""
    cell = (values < probability[..., None]).sum(-1).clip(1, GRID - 1)
    rise = _at(values, cell) - _at(values, cell - 1)
    share = ((probability - _at(values, cell - 1)) / np.maximum(rise, 1e-300)).clip(0, 1)
    return np.asarray(_at(grid, cell - 1) + share * (_at(grid, cell) - _at(grid, cell - 1)))


def _bend(grid: Array, values: Array, cell: NDArray[np.intp], quantile: Array) -> Array:
    """How far F's curvature can put the quantile from the chord's, judged by the cells on either side."""
    rises = np.diff(values, axis=-1)
    own, before, after = (_at(rises, (cell - 1 + side).clip(0, GRID - 2)) for side in (0, -1, 1))
    change = np.maximum(abs(own - before), abs(own - after)) / np.maximum(own, 1e-300)
    left, right = quantile - _at(grid, cell - 1), _at(grid, cell) - quantile
    return np.asarray(np.minimum(change, 1.0) * left * right / (2 * (left + right)))


def _shortest(low: float, high: float) -> float:
    """The number with the fewest decimals from `low` to `high`."""
    rounded = (round((low + high) / 2, decimals) for decimals in range(-15, 330))
    return next((value + 0.0 for value in rounded if low <= value <= high), high)
