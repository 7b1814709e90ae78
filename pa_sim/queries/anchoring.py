"""Every posterior draw for the price of a few queries, by multilevel Monte Carlo.

1. An *anchor*, the parameters' mean, gets a precise run, unless the rough runs happen to settle it.
2. All draws get a rough run, on the same noise as the anchor. A difference from the anchor then has an error in
   proportion to its distance, and so to the posterior sd, however narrow that is.
3. The draws come in groups, each with noise of its own, so that their errors average out of the mean and the sd.
4. What is left of the error is taken out of the spread. If the parameters are few, a regression on them first sets
   apart the smooth part of the differences, which has almost none.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pa_sim.errors import CaseError
from pa_sim.inference import Answer
from pa_sim.inference.answer import ARRAYS
from pa_sim.inference.control import MARGIN
from pa_sim.queries.setting import Setting
from pa_sim.scm.expressions.graph import Node
from pa_sim.terms import Array

Extra = TypeVar("Extra")

# The most Monte Carlo error, as shares of the posterior sd. That of one draw blurs the posterior's shape. That of the
# sd itself costs an interval about half a point of coverage. That of the mean is counted, and widens it by 2%.
OF_A_DRAW, OF_THE_SD, OF_THE_MEAN = 0.5, 0.1, 0.2
OF_THE_ANCHOR = 0.15  # unless a tolerance is given. It is a part of the mean's error too
FINEST = 1 / 2  # of the tolerance: no run is made again for an error below this, whatever the sd
MOST_RUNS, LONGEST_STEP = 4, 4.0  # rough ones; and the most that one aims to divide the error by
GROUP = 32  # draws: fewer make smaller batches, and each group repeats the anchor
DRAWS_PER_PARAMETER = 10  # with fewer, a regression keeps over a tenth of the noise
BUDGET_SHARE = 1 / 2  # of what is left, for each rough run
ROUNDING = 1e-9  # a total less its terms has a spread of this share, and not quite zero


def under_draws(
    setting: Setting, draws: Mapping[Node, Tensor], rows: int, ask: Callable[[Setting], tuple[Answer, Extra]]
) -> tuple[Answer, Extra]:
    """Arrays in shape (rows, draws, quantities), for the setting's `rows`. `tol` is set only if it was missed."""
    runs, tol = _Runs(setting, draws, rows, ask), setting.tol
    rough, extra = runs.on(runs.groups, tol and setting.pilot_tol)
    if rough.method == "exact" and not (rough.deviations.size or rough.allowance.any()):
        return replace(runs.ungrouped(rough), tol=None), extra

    found, excess = runs.refined(rough)
    anchor = _mapped(rough, lambda array: array[:, :, :1].mean(0))
    if is_default := tol is not None and setting.effort.tol is None:
        spread = found.values.std(1)
        tol = float(np.where(spread > tol, np.maximum(OF_THE_ANCHOR * spread, FINEST * tol), tol).min())
    if is_default and MARGIN * anchor.se.max() <= tol:  # the groups' anchors will do, and share the first run's errors
        whole = _summed(found, replace(anchor, deviations=anchor.deviations[..., :0]))
        whole.deviations[..., : anchor.deviations.shape[-1]] += anchor.deviations
    else:
        whole = _summed(found, anchor := runs.anchor(tol))
    is_short = tol is not None and (anchor.se.max() > max(tol, setting.tol or 0.0) or excess > 2 * MARGIN)
    notes = tuple(dict.fromkeys((*anchor.notes, *rough.notes)))
    return replace(whole, notes=notes, tol=tol if is_short else None), extra


@dataclass(frozen=True)
class _Runs(Generic[Extra]):
    setting: Setting
    draws: Mapping[Node, Tensor]
    rows: int
    ask: Callable[[Setting], tuple[Answer, Extra]]

    @property
    def count(self) -> int:
        return len(next(iter(self.draws.values())))

    @property
    def groups(self) -> NDArray[np.intp]:
        """The draws, in shape (groups, members). They are dealt out in turn, and the last places are filled up."""
        groups = _groups(self.count)
        return np.arange(groups * -(-self.count // groups)).reshape(-1, groups).T % self.count

    def on(self, chosen: NDArray[np.intp], tol: float | None, share: float = BUDGET_SHARE) -> tuple[Answer, Extra]:
        """Arrays in shape (groups, rows, 1 + members, quantities), where the anchor comes before the `chosen` draws."""
        shape = (len(chosen), self.rows, chosen.shape[1] + 1)
        places = torch.from_numpy(np.pad(chosen + 1, ((0, 0), (1, 0))))[:, None].expand(shape).flatten()
        rows = torch.arange(self.rows, device=places.device)[:, None].expand(shape).flatten()
        cases = {leaf: values[rows] for leaf, values in self.setting.cases.items()}
        cases |= {leaf: torch.cat([_centre(each), each])[places] for leaf, each in self.draws.items()}
        setting = replace(self.setting, group=shape[1] * shape[2] if chosen.size else None)
        try:
            answer, extra = setting.run(self.ask, cases, tol, share)
        except CaseError as error:
            under = f"posterior draw {place - 1}" if (place := int(places[error.case])) else "the posterior mean"
            raise CaseError(f"Under {under}: {error}", int(rows[error.case])) from None
        return _mapped(answer, lambda array: array.reshape(*shape, *array.shape[1:])), extra

    def anchor(self, tol: float | None) -> Answer:
        return _mapped(self.on(np.zeros((1, 0), dtype=np.intp), tol, 1.0)[0], lambda array: array[0])

    def ungrouped(self, run: Answer) -> Answer:
        """In shape (rows, draws, quantities), without the anchors."""
        dealt = _mapped(run, lambda array: np.moveaxis(array[:, :, 1:], 0, 2))
        size = self.groups.size
        return _mapped(dealt, lambda array: array.reshape(self.rows, size, *array.shape[3:])[:, : self.count])

    def differences(self, run: Answer) -> Answer:
        """Each draw less its anchor. An allowance is for a bias, most of which the two share."""
        found = _mapped(run, lambda array: array - array[:, :, :1])
        return self.ungrouped(replace(found, allowance=abs(found.allowance), forced_mass=run.forced_mass))

    def refined(self, run: Answer) -> tuple[Answer, float]:
        """The differences from `run` and as many more as they need, and the factor by which they still fall short."""
        differences, error = self.differences(run), _typical_error(run)
        found, excess = self.denoised(differences)
        for turn in range(MOST_RUNS - 1 if self.setting.tol else 0):
            if excess <= MARGIN or _typical_error(run) > (run.tol or np.inf):
                break
            # The next run is pooled with those before it. The engines aim lower by a margin.
            aim = MARGIN * error / (min(excess, LONGEST_STEP) ** 2 - 1) ** 0.5
            is_near = not turn and excess < MARGIN**2  # then a second pilot will do
            run = self.on(self.groups, self.setting.pilot_tol if is_near else aim)[0]
            differences = _pooled(differences, self.differences(run))
            error *= (own := _typical_error(run)) / np.hypot(error, own)
            found, excess = self.denoised(differences)
        return found, excess

    def denoised(self, differences: Answer) -> tuple[Answer, float]:
        """With the spread that the posterior gives them, and by what factor their errors are too large."""
        parts = [(differences.values, differences.deviations)]
        if (basis := self._basis) is not None:
            smooth = [np.moveaxis(np.moveaxis(array, 1, -1) @ basis @ basis.T, -1, 1) for array in parts[0]]
            parts = [(smooth[0], smooth[1]), (differences.values - smooth[0], differences.deviations - smooth[1])]
        shrunk = [_deconvolved(*part) for part in parts]
        values, deviations = np.sum(shrunk, 0), differences.deviations
        spread, allowance = values.std(1), differences.allowance
        # A part that is mostly noise is shrunk to its true spread, so it errs by no more than about that.
        noise = (np.square(errors).sum(-1).mean(1) for _, errors in parts)
        of_a_draw = sum(np.minimum(each, 2 * part.var(1)) for each, part in zip(noise, shrunk, strict=True))
        centred = differences.values - differences.values.mean(1, keepdims=True)
        of_the_variance = _error_of_variance(centred.swapaxes(1, 2), deviations.swapaxes(1, 2))
        of_the_mean = np.hypot(np.linalg.norm(deviations.mean(1), axis=-1), allowance.mean(1))

        least, asked = FINEST * (self.setting.tol or np.inf), self.setting.effort.tol or np.inf
        excesses = (
            np.sqrt(of_a_draw + np.square(allowance).mean(1)) / np.maximum(OF_A_DRAW * spread, least),
            of_the_variance / np.maximum(2 * spread, least) / np.maximum(OF_THE_SD * spread, least),
            of_the_mean / np.minimum(np.maximum(OF_THE_MEAN * spread, least), asked / 2),
        )
        return replace(differences, values=values), float(np.max(excesses))

    @cached_property
    def _basis(self) -> Array | None:
        """Orthonormal columns that span the linear functions of the parameters, if those are few."""
        numbers = np.hstack([each.double().reshape(len(each), -1) for each in self.draws.values()])
        numbers = numbers[:, (numbers != numbers[0]).any(0)]
        if DRAWS_PER_PARAMETER * numbers.shape[1] > len(numbers):
            return None
        design = np.hstack([np.ones((len(numbers), 1)), (numbers - numbers.mean(0)) / numbers.std(0)])
        columns, sizes, _ = np.linalg.svd(design, full_matrices=False)
        return np.asarray(columns[:, sizes > ROUNDING * sizes[0]])


def _centre(draws: Tensor) -> Tensor:
    """The mean, which lies in any convex support. Whole numbers get their median."""
    is_whole = not draws.is_floating_point() or bool((draws == draws.round()).all())
    return (draws.double().median(0).values if is_whole else draws.mean(0)).to(draws.dtype)[None]


def _groups(draws: int) -> int:
    return -(-draws // GROUP)


def _error_of_variance(centred: Array, deviations: Array) -> Array:
    """Of the variance over the last axis of draws, by a jackknife that leaves out one replicate of one group."""
    moves, groups = (centred[..., None] - deviations) * deviations, _groups(draws := centred.shape[-1])
    by_group = [moves[..., start::groups, :].sum(-2) for start in range(groups)]
    return np.asarray(2 * np.sqrt(np.square(by_group).sum((0, -1))) / draws)


def _typical_error(run: Answer) -> float:
    """The root mean square over the cases, in the quantity where that is largest."""
    return float(np.sqrt(np.square(run.se).mean((0, 1, 2))).max())


def _deconvolved(values: Array, deviations: Array) -> Array:
    """With the spread over draws shrunk by what is Monte Carlo error.

    One linear map does it for all rows and quantities, so terms still add up, and rows can still be compared.
    """
    rows, draws, quantities = values.shape
    matrix, mean = values.swapaxes(0, 1).reshape(draws, -1), values.mean(1).ravel()
    errors = (deviations - deviations.mean(1, keepdims=True)).swapaxes(1, 2).reshape(rows * quantities, -1)
    scores, sizes, axes = np.linalg.svd(matrix - mean, full_matrices=False)
    kept = sizes > ROUNDING * abs(matrix).max(initial=0)
    scores, sizes, axes = scores[:, kept], sizes[kept, None], axes[kept]
    whitened = axes @ errors / sizes
    shares, directions = np.linalg.eigh(whitened @ whitened.T)
    doubt = draws * _error_of_variance(
        (scores @ directions).T, (directions.T @ whitened).reshape(len(shares), draws, deviations.shape[-1])
    )
    # Where the true spread is in doubt, more of the noise stays in, so that an interval is too wide and not too short.
    left = np.hypot(1 - shares.clip(0, 1), doubt).clip(max=1)
    shrunk = mean + scores @ (directions * np.sqrt(left)) @ directions.T @ (sizes * axes)
    return np.asarray(shrunk.reshape(draws, rows, quantities).swapaxes(0, 1))


def _mapped(answer: Answer, change: Callable[[Array], Array]) -> Answer:
    return replace(answer, **{name: change(getattr(answer, name)) for name in ARRAYS})  # type: ignore[arg-type]


def _pooled(first: Answer, second: Answer) -> Answer:
    """The mean of two independent runs, weighted by their precision. Their biases don't cancel."""
    variances = [np.square(run.se).sum() + 1e-300 for run in (first, second)]
    share = variances[1] / sum(variances)
    first, second = _mapped(first, lambda array: share * array), _mapped(second, lambda array: (1 - share) * array)
    return replace(
        _summed(first, second),
        allowance=first.allowance + second.allowance,
        forced_mass=first.forced_mass + second.forced_mass,
    )


def _summed(first: Answer, second: Answer) -> Answer:
    """Of two independent runs, with the first's forced mass and the second's account of its engine."""
    theirs = np.broadcast_to(second.deviations, (*first.values.shape, second.deviations.shape[-1]))
    return replace(
        second,
        values=first.values + second.values,
        deviations=np.concatenate([first.deviations, theirs], -1),
        allowance=np.hypot(first.allowance, second.allowance),
        forced_mass=first.forced_mass,
    )
