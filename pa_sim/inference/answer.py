"""What is asked of the engines, and what they give back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pa_sim.terms import Array

ARRAYS = ("values", "deviations", "allowance", "forced_mass")
LEAST_FORCED_MASS = 1e-12  # below this it is only a probability that rounded to zero, far out in a tail


class Unreliable(Exception):
    """An engine can't vouch for its answer. The message completes the sentence "It failed because ..."."""


@dataclass(frozen=True)
class Answer:
    """Numbers in shape (cases, quantities), and their errors.

    The covariance of any two numbers is the dot product of their rows of `deviations`. Each `allowance` is error of
    its own, which adds in quadrature. `tol` is the standard error that was aimed at.
    """

    values: Array
    deviations: Array
    allowance: Array
    forced_mass: Array
    method: str = "exact"
    df: float = math.inf
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    tol: float | None = None

    @property
    def se(self) -> Array:
        return np.asarray(np.sqrt(np.square(self.deviations).sum(-1) + np.square(self.allowance)))

    def of_cases(self, cases: NDArray[Any]) -> "Answer":
        arrays: dict[str, Any] = {name: getattr(self, name)[cases] for name in ARRAYS}
        return replace(self, **arrays)


def stacked(answers: Sequence[Answer], columns: Sequence[int]) -> Answer:
    """The cases of independent answers, each with its deviations from that one of the `columns` on."""
    parts = list(zip(answers, columns, strict=True))
    width = max(start + answer.deviations.shape[2] for answer, start in parts)
    padded = [
        replace(a, deviations=np.pad(a.deviations, [(0, 0), (0, 0), (start, width - start - a.deviations.shape[2])]))
        for a, start in parts
    ]
    arrays: dict[str, Any] = {name: np.vstack([getattr(answer, name) for answer in padded]) for name in ARRAYS}
    notes = tuple(dict.fromkeys(note for answer in answers for note in answer.notes))
    return replace(answers[0], df=min(answer.df for answer in answers), notes=notes, **arrays)


def contrasted(contrast: Array, values: Array, deviations: Array, allowance: Array, forced_mass: Array) -> Answer:
    """The rows of `contrast`, from numbers for each level. Each gets the largest forced mass that goes into it."""
    masses = np.zeros((len(values), len(contrast)))
    for level in np.flatnonzero((forced_mass > LEAST_FORCED_MASS).any(0)):
        masses = np.maximum(masses, np.outer(forced_mass[:, level].clip(max=1), abs(contrast[:, level]) > 1e-14))
    return Answer(values @ contrast.T, contrast @ deviations, np.sqrt(allowance**2 @ contrast.T**2), masses)


@dataclass(frozen=True)
class Goal:
    """What is reported, as rows of `contrast`, and the outcome's prior sd and usual step.

    The standard error to reach is `absolute_tol`, or else `relative_tol` times that sd. With neither, all is spent.
    It binds the first `held` rows, in this `share` of the cases. A share under 1 lets the other cases be answered by a
    later run, on other noise. Cases that come in a `group` are posterior draws. Each group gets noise of its own, and
    only the root mean square of their errors is held.
    """

    contrast: Array
    sd: float
    step: float
    absolute_tol: float | None
    relative_tol: float | None
    share: float = 1.0
    held: int | None = None
    group: int | None = None

    @property
    def scale(self) -> float:
        """The step stands in for an outcome that never moved in trials from the prior."""
        return self.sd or self.step or 1.0

    @property
    def tol(self) -> float | None:
        return self.absolute_tol or (self.relative_tol and self.relative_tol * self.scale)

    def errors(self, answer: Answer) -> Array:
        """For each case, the standard error that is to be held against `tol`."""
        errors = np.nan_to_num(answer.se[:, : self.held], nan=np.inf, posinf=np.inf)
        if self.group:
            errors = np.broadcast_to(np.sqrt(np.square(errors).mean(0)), errors.shape)
        return np.asarray(errors.max(1))

    def error(self, answer: Answer) -> float:
        return float(np.quantile(self.errors(answer), self.share, method="higher"))
