"""Treatments that are closely tied to their causes, so that some rows need free noise from far in its tails."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import pa_sim as pa
from pa_sim.inference.engines.leaning import Lean
from tests.checks import assert_mean, assert_near, assert_terms

ON_X, ON_Y = np.array([0.35, 0.3, -0.25, 0.2, 0.2]), np.array([0.5, -0.3, 0.6, 0.4, 0.7])


def true_terms(log_likelihood):
    """For five standard normals, if X depends on their sum with `ON_X`, and Y is their sum with `ON_Y`."""
    (nodes, weights), free, levels = np.polynomial.hermite_e.hermegauss(101), np.linspace(-40, 40, 16_001), []
    for count in range(5):
        held, rest = np.linalg.norm(ON_X[:count]), np.linalg.norm(ON_X[count:])
        posterior = special.softmax(log_likelihood(held * nodes[:, None] + rest * free) - free**2 / 2, axis=1)
        levels.append(weights @ posterior @ free / weights.sum() * (ON_X @ ON_Y - ON_X[:count] @ ON_Y[:count]) / rest)
    return -np.diff([*levels, 0.0])


def product_of_causes(treatment):
    def model():
        causes = [pyro.sample(f"Z{j}", dist.LogNormal(0.0, 1.0)) for j in range(5)]
        product = torch.tensor(1.0)
        for cause, power in zip(causes, ON_X.tolist(), strict=True):
            product = product * cause**power
        pyro.sample("X", treatment(product))
        pyro.deterministic("Y", sum(slope * cause.log() for cause, slope in zip(causes, ON_Y.tolist(), strict=True)))

    return model


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("treatment", "log_likelihood"),
    [
        (lambda mean: dist.Gamma(12.0, 12 / mean), lambda a: stats.gamma.logpdf(1.2, 12, scale=np.exp(a) / 12)),
        (lambda mean: dist.Normal(mean, 0.3 * mean), lambda a: stats.norm.logpdf(1.2, np.exp(a), 0.3 * np.exp(a))),
    ],
    ids=["gamma", "proportional"],
)
def test_a_dose_that_is_a_product_of_its_causes(treatment, log_likelihood, seed):
    result = pa.spurious(product_of_causes(treatment), "X", "Y", 1.2, budget=2**21, seed=seed)
    assert_terms(result, true_terms(log_likelihood), 1e-3)


@pytest.mark.parametrize("shape", [60.0, 200.0])
def test_a_nearly_determined_dose_needs_no_particles(shape):
    result = pa.spurious(
        product_of_causes(lambda mean: dist.Gamma(shape, shape / mean)), "X", "Y", 1.2, tol=0.005, seed=0
    )
    assert_terms(result, true_terms(lambda a: stats.gamma.logpdf(1.2, shape, scale=np.exp(a) / shape)), 0.005)
    assert result.total.method == "importance"


def test_leaning_to_one_mode_does_not_lose_the_other():
    model = product_of_causes(lambda product: dist.Normal((product.log() - 0.1) ** 2, 0.12))
    result = pa.spurious(model, "X", "Y", 0.5, tol=0.004, seed=0)
    assert_terms(result, true_terms(lambda a: stats.norm.logpdf(0.5, (a - 0.1) ** 2, 0.12)), 0.004)


def test_free_noise_reaches_past_the_last_rank_of_a_float32():
    def model():
        a = sum(pyro.sample(f"A{j}", dist.Uniform(-1.0, 1.0)) for j in range(7))
        pyro.sample("X", dist.Normal(0.1 * a + pyro.sample("Z", dist.Exponential(1.0)), 1.0))

    blocked = [f"A{j}" for j in range(7)]
    estimate = pa.expect(model, "Z", given={"X": 22.0}, blocked=blocked, method="importance", tol=0.01, seed=0)
    assert_near(estimate, 21.0, 0.01)  # so far from 0, the posterior is a normal that the prior moves by 1


@pytest.mark.parametrize("shift", [0.0, -0.7, 4.0])
def test_weights_undo_a_move_and_are_bounded(shift):
    noise = torch.randn((2, 100_000, 1, 1, 1), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    lean = Lean(noise.new_tensor([0.6, -0.8]).view(2, 1, 1, 1, 1), noise.new_tensor(shift))
    moved, log_weight = lean.moved(noise)
    assert_mean((log_weight.exp() * (moved[0] + 1) ** 2).flatten(), 2.0, 0.05)
    assert log_weight.exp().max() < 5 * np.hypot(1, shift)
    torch.testing.assert_close(lean.origin(moved), noise)
