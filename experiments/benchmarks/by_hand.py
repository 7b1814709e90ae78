"""The rivals in the race: partial abduction as a careful Pyro user would write it.

Both run in large batches without validation, use the outcome's mean, and share blocked draws among levels.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from experiments.known import Array, Known


def _units() -> int:
    """The size of a batch that suits the default device."""
    return 2**17 if torch.get_default_device().type == "cpu" else 2**23


class Pass(Messenger):
    """Draws every confounder that is not `held`, scores the treatment's value, and stops at the outcome's mean."""

    def __init__(self, case: Known, held: dict[str, Tensor], batch: tuple[int, int]) -> None:
        self.case, self.confounders, self.batch = case, dict(held), batch
        with self, pyro.validation_enabled(False):
            case.model()

    def _pyro_sample(self, site: dict[str, Any]) -> None:
        if site["name"] == self.case.treatment:
            site["value"] = torch.tensor(self.case.x)
            self.score = site["fn"].log_prob(site["value"]).expand(self.batch)
        elif site["name"] == self.case.outcome:
            site["value"] = self.mean = site["fn"].mean.expand(self.batch)
        else:
            held = self.confounders.get(site["name"])
            site["value"] = site["fn"].expand(self.batch).sample() if held is None else held
            if site["name"] not in self.case.instruments:
                self.confounders[site["name"]] = site["value"]


def _first(drawn: Pass, count: int, rows: Tensor | slice = slice(None)) -> dict[str, Tensor]:
    return {name: value[rows] for name, value in list(drawn.confounders.items())[:count]}


def weighting(inner: int) -> Callable[[Known], Sequence[float]]:
    """One batch of nested importance sampling, with `inner` free draws for each blocked draw."""

    def levels(case: Known) -> Sequence[float]:
        outer = Pass(case, {}, (rows := _units() // inner, 1))
        passes = [Pass(case, _first(outer, i), (rows, inner)) for i in range(1, len(outer.confounders))]
        plain = passes[0].score.flatten().softmax(0) @ passes[0].mean.flatten()
        return [plain, *((each.score.softmax(1) * each.mean).sum(1).mean() for each in passes), outer.mean.mean()]

    return levels


def rejecting(case: Known) -> Sequence[float]:
    """One batch of rejection sampling, for a discrete treatment."""
    outer, found = Pass(case, {}, (count := _units() // 16, 1)), []
    for blocked in range(len(outer.confounders)):
        values, tries = torch.full((count,), torch.nan), 4
        while len(rows := values.isnan().nonzero()[:, 0]):
            again = Pass(case, _first(outer, blocked, rows), (len(rows), min(tries, 128 * count // len(rows))))
            kept = torch.rand(again.batch).log() < again.score
            values[rows], tries = (again.mean * kept).sum(1) / kept.sum(1), 3 * tries
        found.append(values.mean())
    return [*found, outer.mean.mean()]


def terms(batch: Callable[[Known], Sequence[float]], case: Known, batches: int) -> Array:
    return -np.diff(np.mean([[float(level) for level in batch(case)] for _ in range(batches)], axis=0))
