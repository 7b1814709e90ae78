"""Mechanisms for columns with few values, and for counts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from scipy import special, stats
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from pa_sim.fitting.mechanisms.distributions import Finite
from pa_sim.fitting.mechanisms.predictors import Inputs, Predictor, constant
from pa_sim.fitting.mechanisms.regressions import fit_positive_mean, fit_probability, probes
from pa_sim.fitting.mechanisms.training import Multipliers, Parameter, Parameters, Training
from pa_sim.learners.curves import Indices
from pa_sim.learners.ridge import LARGEST_LOGIT
from pa_sim.terms import Array

FEWEST_EVENTS = 10  # with fewer on either side, a probability is not learned as a function of the parents
MOST_FEATURES = 120  # in all of a column's logits. With more, pruned features would take most of every query's time.
OVERDISPERSED = 1.5  # standard errors. A count that is less clearly so is Poisson.


@dataclass(frozen=True)
class Sticks:
    """The probabilities of ordered classes, by a logit for passing each class once it is reached.

    A logit without a predictor is constant, and stands in the parameter `name`.
    """

    name: str
    predictors: tuple[Predictor | None, ...]

    @classmethod
    def fit(cls, name: str, training: Training, classes: Indices, varying: bool = True) -> tuple["Sticks", Parameters]:
        predictors, parameters, fixed = list[Predictor | None](), Parameters(), list[int]()
        for stick in range(int(classes.max())):
            if varying and training.parents and (
                min(training.units.count(classes == stick), training.units.count(classes > stick)) >= FEWEST_EVENTS
            ):  # fmt: skip
                reached, label = classes >= stick, f"{name} {stick + 1}" if classes.max() > 1 else name
                regression = fit_probability(training.where(reached), (classes[reached] > stick).astype(np.float64))
                lean = classes.max() > 1 and classes.max() * regression.fit.ridge.basis.size > MOST_FEATURES
                predictor, parameters[label] = regression.exported(label, lean=lean)
                predictors.append(predictor)
            else:
                predictors.append(None)
                fixed.append(stick)
        if fixed:
            parameters[name] = _constant_logits(training, classes, fixed)
        return cls(name, tuple(predictors)), parameters

    def logits(self, inputs: Inputs) -> Tensor:
        if not any(self.predictors):
            return inputs.parameters[self.name]
        fixed = iter(inputs.parameters[self.name].unbind(-1) if None in self.predictors else ())
        logits = [predictor(inputs) if predictor else next(fixed) for predictor in self.predictors]
        return torch.stack(torch.broadcast_tensors(*logits), -1).clamp(-LARGEST_LOGIT, LARGEST_LOGIT)

    def probabilities(self, inputs: Inputs) -> Tensor:
        logits = self.logits(inputs)
        return (pad(logsigmoid(logits).cumsum(-1), (1, 0)) + pad(logsigmoid(-logits), (0, 1))).exp()


def _constant_logits(training: Training, classes: Indices, sticks: list[int]) -> Parameter:
    totals = np.bincount(classes, training.weights)
    stopped, passed = totals[sticks], totals[::-1].cumsum()[::-1][1:][sticks]

    def draw(multipliers: Multipliers) -> Array:
        """Each class's weight has a Gamma posterior, whose normal scores come from the shared multipliers."""
        shares = training.by_class(classes)
        shares -= np.outer(shares.sum(1), totals / totals.sum())
        missing = np.sqrt(totals / totals.sum()) * multipliers.fresh(1)  # the part that centring took away
        scores = multipliers.shared @ shares / np.sqrt(totals) + missing
        # Wilson and Hilferty's cube, which is floored where a class has only a row or two.
        rows = totals.clip(min=1)
        weights = totals * (1 - 1 / (9 * rows) + scores / np.sqrt(9 * rows)).clip(min=0.1) ** 3
        beyond = weights[:, ::-1].cumsum(1)[:, ::-1][:, 1:]
        return np.asarray(np.log(beyond / weights[:, :-1])[:, sticks])

    return Parameter(np.log(passed / stopped), draw)


@dataclass(frozen=True)
class Choice:
    """One of a few sorted `values`."""

    kind: str
    values: Array
    sticks: Sticks

    @classmethod
    def fit(cls, name: str, training: Training, y: Array, kind: str) -> tuple["Choice", Parameters]:
        values, classes = np.unique(y, return_inverse=True)
        sticks, parameters = Sticks.fit(f"{name}: logit", training, classes)
        return cls(kind, values, sticks), parameters

    def distribution(self, inputs: Inputs) -> Any:
        if not np.array_equal(self.values, np.arange(len(self.values))):
            return Finite(constant(self.values), self.sticks.probabilities(inputs))
        if len(self.values) > 2:
            return dist.Categorical(self.sticks.probabilities(inputs))
        (predictor,) = self.sticks.predictors
        return dist.Bernoulli(logits=predictor(inputs) if predictor else self.sticks.logits(inputs)[..., 0])

    def ranks(self, inputs: Inputs, y: Array) -> tuple[Array, Array]:
        probabilities = self.sticks.probabilities(inputs).numpy()
        return (probabilities * (self.values < y[:, None])).sum(-1), (probabilities * (self.values <= y[:, None])).sum(
            -1
        )

    def mean(self, inputs: Inputs) -> Array:
        return np.asarray(self.sticks.probabilities(inputs).numpy() @ self.values)


@dataclass(frozen=True)
class Count:
    """A Poisson count or, with a parameter for the log of its `dispersion`, a negative binomial one."""

    log_mean: Predictor
    dispersion: str | None
    kind = "count"

    @classmethod
    def fit(cls, name: str, training: Training, y: Array) -> tuple["Count", Parameters, float]:
        """Also gives the p-value of a test that the counts have this distribution."""
        regression, parameters = fit_positive_mean(training, y, lambda mean: mean), Parameters()
        dispersion, scores = _dispersion(training, y, np.exp(regression.values))
        if overdispersed := dispersion > OVERDISPERSED * np.linalg.norm(training.influence(scores)):
            regression = fit_positive_mean(training, y, lambda mean: mean / (1 + dispersion * mean))
            dispersion, scores = _dispersion(training, y, np.exp(regression.values), dispersion)
            dispersion = max(dispersion, 1e-6)
            influence = training.influence(scores)[:, None]
            influence /= max(dispersion, float(np.linalg.norm(influence)))
            parameters[f"{name}: dispersion"] = Parameter.linear(np.log([dispersion]), influence)
        predictor, parameters[f"{name}: log mean"] = regression.exported(f"{name}: log mean")
        less, at_most = _count_ranks(y, np.exp(regression.values), dispersion if overdispersed else None)
        features = np.vstack([np.ones((1, len(y))), 0.5 * probes(training)])
        p_value = training.p_value(features, legendre(less, at_most, (2, 3, 4)))
        return cls(predictor, f"{name}: dispersion" if overdispersed else None), parameters, p_value

    def distribution(self, inputs: Inputs) -> Any:
        if self.dispersion is None:
            return dist.Poisson(self.log_mean(inputs).exp())
        log_dispersion = inputs.parameters[self.dispersion][..., 0]
        return dist.NegativeBinomial((-log_dispersion).exp(), logits=self.log_mean(inputs) + log_dispersion)

    def ranks(self, inputs: Inputs, y: Array) -> tuple[Array, Array]:
        dispersion = None if self.dispersion is None else float(inputs.parameters[self.dispersion].exp())
        return _count_ranks(y, self.mean(inputs), dispersion)

    def mean(self, inputs: Inputs) -> Array:
        return self.log_mean(inputs).exp().numpy()


def _dispersion(training: Training, y: Array, mean: Array, guess: float = 0.0) -> tuple[float, Array]:
    """The moment estimate of a in Var(y) = mean + a mean², and each row's score for it."""
    precision = (mean / (1 + guess * mean)) ** 2
    excess, share = ((y - mean) ** 2 - y) / mean**2, precision / training.mean(precision)
    estimate = training.mean(share * excess)
    return estimate, share * (excess - estimate)


def _count_ranks(y: Array, mean: Array, dispersion: float | None) -> tuple[Array, Array]:
    law = stats.poisson(mean) if dispersion is None else stats.nbinom(1 / dispersion, 1 / (1 + dispersion * mean))
    return law.cdf(y - 1), law.cdf(y)


def legendre(less: Array, at_most: Array, degrees: tuple[int, ...]) -> Array:
    """Legendre polynomials of `degrees` up to 5, averaged over each row's ranks. A right model makes them 0."""
    nodes, weights = special.roots_legendre(3)
    ranks = less + at_most - 1 + np.outer(nodes, at_most - less)
    return np.array([np.sqrt(2 * k + 1) * weights @ special.eval_legendre(k, ranks) / 2 for k in degrees])
