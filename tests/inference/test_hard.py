"""Models built to defeat each engine. Under method="auto" each gets a right answer or a refusal."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import pa_sim as pa
from experiments.known import HARD, KNOWN, NEED_PARTICLES, Grid
from pa_sim.inference.engines.tempering import Tempering
from tests.checks import assert_mean, assert_near, assert_terms

TOL = 0.005


@pytest.mark.parametrize("name", KNOWN)
def test_known_terms(name):
    assert_terms(KNOWN[name].spurious(tol=TOL, seed=0), KNOWN[name].terms, TOL)


@pytest.mark.parametrize("name", HARD)
def test_particles_alone_find_the_hard_terms(name):
    result = KNOWN[name].spurious(method="mcmc", tol=0.02, seed=0)
    assert_terms(result, KNOWN[name].terms, 0.02)
    assert {"particles", "r_hat", "chain_ess", "chain_mcse"} <= result.diagnostics.keys()


@pytest.mark.parametrize("name", ["four_modes", "strata"])
def test_particles_need_not_mix(name):
    case = NEED_PARTICLES[name]
    assert_terms(case.spurious(method="mcmc", budget=2**22, seed=0), case.terms, 0.2)


def test_a_skewed_mean_within_rows_leaves_the_error_apart_from_its_standard_error():
    """Intervals undercover if a run that misses the long tail comes out both too low and too sure."""

    def model():
        a, z = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in "AZ")
        pyro.sample("X", dist.Bernoulli(logits=3 + z + a.tanh()))
        pyro.deterministic("Y", (0.7 * a).exp() + 0.01 * z)

    found = [
        pa.expect(model, "Y", given={"X": 1}, blocked=["A"], method="rejection", budget=2**10, seed=seed)
        for seed in range(40)
    ]
    values, errors = np.array([(each.value, each.se) for each in found]).T
    assert np.corrcoef(values, errors)[0, 1] < 0.45  # 0.8 with rows drawn from the prior
    assert abs(values.mean() - np.exp(0.7**2 / 2)) < 4 * values.std() / len(found) ** 0.5 + 0.002  # Z's share
    assert errors.max() < 0.05


def two_peaks(width):
    """A narrow peak beside a broad one, and the mean of Z. The blocked A gives each row a target of its own."""

    def model():
        a, z = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in "AZ")
        pyro.factor(
            "peaks", torch.logaddexp(*(dist.Normal(*law).log_prob(z) for law in ((1e-3 * a - 1, 1), (1, width))))
        )

    narrow, broad = stats.norm.pdf(1, scale=np.hypot(1, [width, 1]))
    return model, (narrow / (1 + width**2) - broad / 2) / (narrow + broad)


def test_the_standard_error_covers_the_bias_of_groups_that_miss_a_peak(monkeypatch):
    monkeypatch.setattr(Tempering, "refine", lambda *_: False)
    model, truth = two_peaks(0.001)
    estimate = pa.expect(model, "Z", blocked=["A"], method="mcmc", budget=2**22, seed=0)
    assert abs(estimate.value - truth) > 4 * estimate.diagnostics["mcse"]
    assert_near(estimate, truth, 0.6)


@pytest.mark.parametrize("blocked", [[], ["Z1"]])
def test_draws_need_not_mix(blocked):
    case = NEED_PARTICLES["four_modes"]
    draws = pa.sample(case.model, 300, given={"X": case.x}, blocked=blocked, method="mcmc", seed=0)
    assert_mean(draws["Y"], case.levels[len(blocked)], 0.15)


@pytest.mark.parametrize("name", HARD)
def test_draws_have_no_resampling_bias(name):
    draws = pa.sample(KNOWN[name].model, 2000, given={"X": KNOWN[name].x}, blocked=["Z1"], seed=0)
    assert_mean(draws["Y"], KNOWN[name].levels[1], 0.06)


def sharp():
    z1, z2 = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in ("Z1", "Z2"))
    pyro.sample("X", dist.Normal(z1 + 0.2 * z2, 0.02))


SHARP = {"given": {"X": 3.0}, "blocked": ["Z1"], "seed": 0}
SHARP_TRUTH = 3 * 0.2 / (0.2**2 + 0.02**2)


def test_sharp_linear_evidence_is_conditioned_on_in_closed_form():
    estimate = pa.expect(sharp, "Z2", **SHARP)
    assert_near(estimate, SHARP_TRUTH, 0.002)
    assert "closed form" in estimate.notes[0]
    assert_near(pa.expect(sharp, "Z2", method="mcmc", tol=0.02, **SHARP), SHARP_TRUTH, 0.02)


def test_a_forced_method_returns_its_wrong_number_with_a_warning():
    with pytest.warns(pa.PrecisionWarning, match="can't be trusted"):
        estimate = pa.expect(sharp, "Z2", method="importance", **SHARP | {"given": {"X": 30.0}})
    assert estimate.value < 10 * SHARP_TRUTH - 5
    assert estimate.diagnostics["worst_ess"] < 2
    with pytest.warns(pa.PrecisionWarning, match="can't be trusted"):
        pa.sample(sharp, 200, method="importance", **SHARP)


def twenty_measurements():
    """Each of twenty latent values is measured, with Laplace errors, so that nothing is conjugate."""
    shared = pyro.sample("S", dist.Normal(0.0, 1.0))
    with pyro.plate("items", 20):
        latent = pyro.sample("Z", dist.Normal(0.0, 1.0))
        pyro.sample("X", dist.Laplace(torch.sinh(latent) + 0.3 * shared, 0.3))


def test_twenty_observed_values():
    observed, means = np.linspace(-1, 3, 20), []
    for x in observed:
        grid = Grid(2)
        shared, latent = grid.draw(stats.norm(), 41), grid.draw(stats.norm(), 4001)
        means.append(grid.levels(-abs(x - np.sinh(latent) - 0.3 * shared) / 0.3, latent + 0 * shared)[1])
    effort = {"tol": TOL, "seed": 0}
    estimate = pa.expect(twenty_measurements, lambda v: v["Z"].mean(), given={"X": observed}, blocked=["S"], **effort)
    assert_near(estimate, np.mean(means), TOL)


def test_particles_alone_on_twenty_observed_sites():
    def chain():
        state = pyro.sample("start", dist.Normal(0.0, 1.0))
        for step in range(20):
            state = pyro.sample(f"Z{step}", dist.Normal(0.75 * state, 0.5))
            pyro.sample(f"X{step}", dist.Normal(state, 0.25))

    observed, steps = np.sin(np.arange(20)) + 1, np.arange(20)
    effects = np.tril(0.5 * 0.75 ** (steps[:, None] - steps))
    covariance = effects @ effects.T
    truth = covariance[10] @ np.linalg.solve(covariance + np.eye(20) / 16, observed)
    given = {f"X{step}": value for step, value in enumerate(observed)}
    assert_near(pa.expect(chain, "Z10", given=given, blocked=["start"], method="mcmc", tol=TOL, seed=0), truth, TOL)


def switch(chance):
    """A rare switch explains the evidence far better than anything that the prior's bulk holds."""

    def model():
        on = pyro.sample("B", dist.Bernoulli(chance))
        others = pyro.sample("Z", dist.Normal(torch.zeros(5), 1.0).to_event(1))  # too many to widen all at once
        pyro.sample("X", dist.StudentT(8.0, 40 * on + 1e-9 * others.tanh().sum(), 1.0))

    odds = chance / (1 - chance) * stats.t.pdf(0, 8) / stats.t.pdf(40, 8)
    return model, odds / (1 + odds)


@pytest.mark.parametrize("method", ["auto", "mcmc"])
@pytest.mark.parametrize("chance", [1e-6, 1e-10])
def test_a_mode_that_the_prior_never_draws(chance, method):
    model, truth = switch(chance)
    assert_near(pa.expect(model, "B", given={"X": 40.0}, method=method, tol=TOL, seed=0), truth, TOL)


def test_a_second_mode_in_the_tail_behind_even_weights():
    def model():
        pyro.sample("X", dist.StudentT(6.0, pyro.sample("Z", dist.Normal(0.0, 1.0)), 0.1))

    grid = Grid(1)
    z = grid.draw(stats.norm(), 8001, 12.0)
    truth = grid.levels(stats.t.logpdf(7, 6, z, 0.1), z)[0]
    assert_near(pa.expect(model, "Z", given={"X": 7.0}, tol=TOL, seed=0), truth, TOL)


def test_weights_with_no_variance():
    def model():
        z = pyro.sample("Z", dist.Normal(0.0, 1.0))
        pyro.factor("tilt", 0.45 * z**2)

    assert_near(pa.expect(model, lambda v: v["Z"].abs(), tol=0.01, seed=0), np.sqrt(10 * 2 / np.pi), 0.01)


def test_a_spike_beside_a_slab():
    def model():
        exact = pyro.sample("B", dist.Bernoulli(0.5))
        z = pyro.sample("Z", dist.Normal(0.0, 1.0))
        pyro.sample("X", dist.Normal(z, torch.where(exact > 0, 1e-8, 1.0)))

    odds = stats.norm.pdf(1) / stats.norm.pdf(1, scale=2**0.5)
    assert_near(pa.expect(model, "B", given={"X": 1.0}, tol=TOL, seed=0), odds / (1 + odds), TOL)


def test_evidence_that_is_rare_but_possible_for_some_blocked_values():
    def model():
        a = pyro.sample("A", dist.Bernoulli(0.5))
        u, v = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in "UV")
        radius = pyro.deterministic("R", u**2 + v**2)
        pyro.deterministic("X", (radius > 1 + 35 * a) * 1.0)

    estimate = pa.expect(model, "R", given={"X": 1}, blocked=["A"], tol=0.02, seed=0)
    assert_near(estimate, 2 + 18.5, 0.02)
    assert estimate.forced_mass == 0


def test_a_rare_confounder_with_a_large_effect():
    def model():
        z1 = pyro.sample("Z1", dist.Normal(0.0, 1.0))
        z2 = pyro.sample("Z2", dist.Bernoulli(0.002))
        pyro.sample("X", dist.Bernoulli(logits=z1 + 7 * z2 - 7))

    grid = Grid(2)
    z1, z2 = grid.draw(stats.norm()), grid.draw(stats.bernoulli(0.002), 2)
    truth = grid.levels(special.log_expit(z1 + 7 * z2 - 7), z2 + 0 * z1)[1]
    assert_near(pa.expect(model, "Z2", given={"X": 1}, blocked=["Z1"], tol=0.002, seed=0), truth, 0.002)


def test_a_needle_that_nothing_can_find_is_refused_and_not_called_impossible():
    def model():
        u, v = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in "UV")
        pyro.deterministic("X", ((u - 1) ** 2 + v**2 < 1e-14) * 1.0)

    with pytest.raises(pa.Error, match="No method gave an answer that can be trusted for the evidence X = 1"):
        pa.expect(model, "U", given={"X": 1}, budget=2**22, seed=0)


def test_a_rare_outcome_is_not_reported_as_certainly_zero():
    def model():
        u, v = (pyro.sample(name, dist.Laplace(0.0, 1.0)) for name in "UV")
        pyro.sample("W", dist.Normal(u + v, 1.0))
        pyro.deterministic("Y", (torch.minimum(u.abs(), v.abs()) > 7) * 1.0)

    assert_near(pa.expect(model, "Y", budget=20_000, seed=0), np.exp(-14), 1e-3)


def test_a_rare_loss_that_is_large():
    def model():
        pyro.deterministic("Y", (pyro.sample("Z", dist.Normal(0.0, 1.0)) > 5) * 1e7)

    assert_near(pa.expect(model, lambda v: v["Y"] + 0 * (v["Z"] > 0), tol=0.1, seed=0), 1e7 * stats.norm.sf(5), 0.1)
