"""Find the terms of the held-out models from plain Pyro draws, and write them to held_out.json.

Write w for the treatment's likelihood, y for the outcome's mean, and S for the blocked confounders. With
g = E[w | S] and m = E[w y | S] / g, and for any guesses m' and g' > 0,

    level = E[m' + w (y - m') / g'] + E[(m - m') (1 - g / g')].

The first part needs no nesting. The second is small, and nested draws settle it.
"""

import argparse
import json
import re

import numpy as np
import torch
from sklearn.linear_model import PoissonRegressor, Ridge
from torch import Tensor

from experiments.benchmarks.by_hand import Pass
from experiments.benchmarks.held_out import MODELS, TERMS
from experiments.known import Array, Known

PILOT, BATCH = 2**16, 2**15
OUTER, INNER = 64, 384
LEAST_LIKELIHOOD = 0.3  # of the mean likelihood. A smaller guess would give a few draws most of the variance.


class Guesses:
    """Regressions of the outcome and the likelihood on the first 1, 2, ... confounders, fitted to a pilot run."""

    def __init__(self, case: Known) -> None:
        pilot = Pass(case, {}, (PILOT, 1))
        values = self._values(pilot)
        self.centre, self.scale = values.mean(0), values.std(0)
        features, w, y = self._features(pilot).double(), pilot.score.exp()[:, 0].double(), pilot.mean[:, 0].double()
        self.floor = LEAST_LIKELIHOOD * float(w.mean())
        ends = 3 * np.cumsum([value[0].numel() for value in pilot.confounders.values()])[:-1]
        self.slopes, self.intercepts = torch.zeros(2, features.shape[1], len(ends)), torch.zeros(2, 1, len(ends))
        for level, end in enumerate(ends):
            outcome = Ridge(1.0).fit(features[:, :end], y, sample_weight=w / w.mean())
            likelihood = PoissonRegressor(alpha=1e-4, solver="newton-cholesky").fit(features[:, :end], w / w.mean())
            likelihood.intercept_ += float(w.mean().log())
            for which, fitted in enumerate((outcome, likelihood)):
                self.slopes[which, :end, level] = torch.tensor(fitted.coef_)
                self.intercepts[which, 0, level] = fitted.intercept_

    @staticmethod
    def _values(drawn: Pass) -> Tensor:
        return torch.cat([value.flatten(1).float() for value in drawn.confounders.values()], 1)

    def _features(self, drawn: Pass) -> Tensor:
        scores = ((self._values(drawn) - self.centre) / self.scale).clamp(-5, 5)
        return torch.stack([scores, scores.abs(), scores.tanh()], -1).flatten(1)

    def __call__(self, drawn: Pass) -> tuple[Tensor, Tensor]:
        """m' and g', with a row for each draw and a column for each level but the first and the last."""
        outcome, log_likelihood = self._features(drawn) @ self.slopes + self.intercepts
        return outcome, log_likelihood.exp().clamp(min=self.floor)


def unnested(case: Known, guesses: Guesses) -> Array:
    drawn = Pass(case, {}, (BATCH, 1))
    w, y, (m, g) = drawn.score.exp(), drawn.mean, guesses(drawn)
    between = (m + w * (y - m) / g).mean(0, dtype=torch.float64)
    return np.array([(w * y).double().sum() / w.double().sum(), *between, y.double().mean()])


def nested(case: Known, guesses: Guesses) -> Array:
    """Each product takes its two factors from different halves of the inner draws, so that their errors don't meet."""
    outer, found = Pass(case, {}, (OUTER, 1)), []
    for level, (m, g) in enumerate(zip(*(guess.T[..., None] for guess in guesses(outer)), strict=True), 1):
        inner = Pass(case, dict(list(outer.confounders.items())[:level]), (OUTER, INNER))
        score, y = inner.score.reshape(OUTER, 2, -1), inner.mean.reshape(OUTER, 2, -1)
        found.append((((score.softmax(-1) * y).sum(-1) - m) * (1 - score.exp().mean(-1) / g).flip(1)).mean())
    return np.array([0, *found, 0])


def terms(case: Known, rounds: int) -> dict[str, object]:
    guesses = Guesses(case)
    levels = np.array([unnested(case, guesses) + nested(case, guesses) for _ in range(rounds)])
    each = -np.diff(levels)
    found = np.transpose([each.mean(0), each.std(0, ddof=1) / rounds**0.5]).round(8).tolist()
    sources = Pass(case, {}, (1, 1)).confounders
    return {"given": round(levels[:, 0].mean(), 8), "terms": dict(zip(sources, found, strict=True))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=500)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    found = json.loads(TERMS.read_text())
    found |= {name: terms(MODELS[name], arguments.rounds) for name in arguments.models}
    text = json.dumps(found, indent=2, allow_nan=False)
    # A term and its standard error share a line.
    TERMS.write_text(re.sub(r"\[\s+(\S+)\s+(\S+)\s+\]", r"[\1 \2]", text) + "\n")


if __name__ == "__main__":
    main()
