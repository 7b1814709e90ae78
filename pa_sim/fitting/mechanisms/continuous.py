"""The mechanism for a column with many values: link(mean(parents) + spread(parents) * shape(noise))."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from scipy import special

from pa_sim.errors import Error
from pa_sim.fitting.mechanisms.bijections import Affine, Bijection
from pa_sim.fitting.mechanisms.discrete import Sticks
from pa_sim.fitting.mechanisms.distributions import Warped
from pa_sim.fitting.mechanisms.links import Support, choose_link, find_support
from pa_sim.fitting.mechanisms.noise import Shape, relative_sizes
from pa_sim.fitting.mechanisms.predictors import Inputs, Predictor, constant
from pa_sim.fitting.mechanisms.regressions import Regression, fit_mean, fit_positive_mean, probes
from pa_sim.fitting.mechanisms.training import Parameter, Parameters, Training
from pa_sim.terms import Array

FEWEST_ROWS = 30  # off the atoms. Fewer can't show a mean, a spread and two tails.
SPREAD_VARIES = 0.01  # a p-value. A spread that is fitted needlessly adds error to every counterfactual.
LEAST_NOISE = 1e-4  # of a column's spread. What has less is rounding in a formula.
LEAST_VARIANCE = 0.05  # of the mean variance, in a row's weight, so that no corner of the table decides the fit
# Weights move a mean that is not quite right away from the noisy rows, so they must cut its variance by this factor.
WORTH_WEIGHTING = 1.5
NODES_FOR_A_MEAN = 64


@dataclass(frozen=True)
class Continuous:
    """`sticks` give the chances of the support's atoms, and last that of a value off them."""

    support: Support
    link: Bijection | None
    location: Predictor
    log_spread: Predictor | None
    log_scale: str
    shape: Shape | None
    sticks: Sticks | None

    @classmethod
    def fit(cls, name: str, training: Training, y: Array, rng: np.random.Generator) -> tuple["Continuous", Parameters]:
        support, sticks, parameters = find_support(training, y), None, Parameters()
        if support.atoms:
            on_atom = np.isin(y, support.atoms)
            if (left := training.units.count(~on_atom)) < FEWEST_ROWS:
                raise Error(
                    f"Too few rows for the mechanism of {name!r}: {left:.0f} differ from its most common values, and "
                    f"at least {FEWEST_ROWS} are needed. Make it a column of a few categories."
                )
            classes = np.where(on_atom, np.searchsorted(support.atoms, y), len(support.atoms))
            sticks, parameters = Sticks.fit(f"{name}: atom", training, classes)
            training, y = training.where(~on_atom), y[~on_atom]
        y = support.dithered(y, rng)
        link = choose_link(training, y, support)
        latent = y if link is None else link.inverse(constant(y)).numpy()

        mean, spread = fit_mean(training, latent), None
        residuals = mean.residuals
        if residuals.std() < LEAST_NOISE * latent.std():
            raise Error(
                f"{name!r} is a function of its parents, with no noise of its own. Leave it out of the diagram: the "
                "mechanisms of its children are nonlinear, and can learn it."
            )
        sizes = relative_sizes(training, residuals)
        if training.parents and training.p_value(probes(training), sizes[None] - 1) < SPREAD_VARIES:
            spread = _fit_spread(training, sizes)
            variance = np.exp(2 * spread.values)
            precision = 1 / (variance + LEAST_VARIANCE * training.mean(variance))
            if training.mean(variance) * training.mean(precision) > WORTH_WEIGHTING:
                mean = fit_mean(training.reweighted(precision), latent)
                residuals = mean.residuals
                spread = _fit_spread(training, relative_sizes(training, residuals))
            residuals = residuals / np.exp(spread.values - training.mean(spread.values))

        location, parameters[f"{name}: mean"] = mean.exported(f"{name}: mean")
        log_spread = None
        if spread is not None:
            log_spread, parameters[f"{name}: log spread"] = spread.exported(f"{name}: log spread", centred=True)
        residuals = residuals - training.mean(residuals)
        scale = math.sqrt(training.mean(residuals**2))
        shape, more = Shape.fit(name, training, residuals / scale)
        # A shape's own draws hold the error of the scale.
        influence = training.influence(((residuals / scale) ** 2 - 1) / 2)[:, None] * (shape is None)
        parameters[f"{name}: log scale"] = Parameter.linear(np.log([scale]), influence)
        return cls(support, link, location, log_spread, f"{name}: log scale", shape, sticks), parameters | more

    @property
    def kind(self) -> str:
        noise = "Normal" if self.shape is None else "varying" if self.shape.varies else "free"
        return ", ".join([self.support.kind, f"{noise} noise", *["varying spread"] * (self.log_spread is not None)])

    def distribution(self, inputs: Inputs) -> Any:
        warped = self._warped(inputs)
        if len(warped.steps) > 1 or warped.atoms or warped.rounded:
            return warped
        return dist.Normal(*vars(warped.steps[0]).values())

    def _warped(self, inputs: Inputs) -> Warped:
        log_scale = inputs.parameters[self.log_scale][..., 0]
        log_scale = log_scale if self.log_spread is None else log_scale + self.log_spread(inputs)
        affine = Affine(self.location(inputs), log_scale.exp())
        steps = [step for step in (self.shape(inputs) if self.shape else None, affine, self.link) if step is not None]
        masses = self.sticks.probabilities(inputs).unbind(-1) if self.sticks else ()
        atoms = dict(zip(self.support.atoms, masses, strict=False))
        batch = torch.Size(np.broadcast_shapes(affine.location.shape, affine.scale.shape))
        return Warped(steps, self.support.whole, atoms, self.support.bounds, batch)

    def ranks(self, inputs: Inputs, y: Array) -> tuple[Array, Array]:
        warped = self._warped(inputs)
        return warped.cdf(constant(np.nextafter(y, -np.inf))).numpy(), warped.cdf(constant(y)).numpy()

    def mean(self, inputs: Inputs) -> Array:
        """By the midpoint rule in the noise."""
        warped, edges = self._warped(inputs), np.linspace(-5, 5, NODES_FOR_A_MEAN + 1)
        nodes = zip((edges[1:] + edges[:-1]) / 2, np.diff(special.ndtr(edges)), strict=True)
        return np.asarray(sum(weight * warped.at_noise(constant(node)).numpy() for node, weight in nodes))


def _fit_spread(training: Training, sizes: Array) -> Regression:
    """Without the learner's search, which takes any run of small residuals for a step."""
    return fit_positive_mean(training, sizes, np.ones_like, search=False)
