"""Queries under draws of the parameters."""

import arviz as az
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from scipy import stats

import pa_sim as pa
from tests.checks import assert_mean

ROWS = 40


def regression(rows, z=None, x=None, y=None):
    """The spurious effect at X = 1 is slope * E[Z | X = 1] = 0.3 slope."""
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    with pyro.plate("data", rows):
        z = pyro.sample("Z", dist.Bernoulli(0.5), obs=z)
        x = pyro.sample("X", dist.Bernoulli(0.2 + 0.6 * z), obs=x)
        pyro.sample("Y", dist.Normal(x + slope * z, 1.0), obs=y)


def one_unit():
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    z = pyro.sample("Z", dist.Normal(0.0, 1.0))
    pyro.sample("Y", dist.Normal(pyro.sample("X", dist.Normal(z, 1.0)) + slope * z, 1.0))


rng = np.random.default_rng(0)
Z = rng.random(ROWS) < 0.5
X = rng.random(ROWS) < 0.2 + 0.6 * Z
Y = X + 1.5 * Z + rng.normal(size=ROWS)
DATA = (ROWS, *(torch.tensor(column, dtype=torch.float32) for column in (Z, X, Y)))
PRECISION = 1 / 4 + Z.sum()
SLOPE = stats.norm((Y - X) @ Z / PRECISION, PRECISION**-0.5)
DRAWS = {"slope": SLOPE.ppf((np.arange(200) + 0.5) / 200)}


def assert_conjugate(term, factor, slack):
    """`slack` is in posterior sds."""
    truth = stats.norm(factor * SLOPE.mean(), factor * SLOPE.std())
    found = [term.value, term.se, *term.interval()]
    assert found == pytest.approx([truth.mean(), truth.std(), *truth.interval(0.95)], abs=slack * truth.std())


def test_credible_intervals_match_the_closed_form():
    result = pa.spurious(one_unit, "X", "Y", 1.0, posterior=DRAWS, seed=0)
    assert list(result) == ["Z"]
    assert_conjugate(result["Z"], 0.5, 0.06)
    assert 0 < result["Z"].diagnostics["mcse"] < 0.1 * result["Z"].se or result.method == "exact"
    assert "95% credible interval" in str(result)
    share = result["Z"] / result.levels[0]
    slope = np.array(SLOPE.interval(0.95))
    assert share.interval() == pytest.approx(slope / (2 + slope), abs=0.003)


@pytest.mark.parametrize("spread", [1.0, 0.05])
def test_monte_carlo_error_stays_small_beside_any_posterior(spread):
    def model():
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        z = pyro.sample("Z", dist.Normal(0.0, 1.0))
        pyro.sample("Y", dist.Normal(pyro.sample("X", dist.Normal(z, 1.0)) + (slope * z).exp(), 1.0))

    slopes = 0.5 + spread * 0.1 * stats.norm.ppf((np.arange(300) + 0.5) / 300)
    truth = np.exp(slopes / 2 + slopes**2 / 4) - np.exp(slopes**2 / 2)
    result = pa.spurious(model, "X", "Y", 1.0, posterior={"slope": slopes}, seed=0)
    term = result["Z"]
    assert term.diagnostics["mcse"] < max(0.3 * truth.std(), 1e-3)
    assert abs(term.value - truth.mean()) < 4 * term.diagnostics["mcse"]
    assert term.draws.std() == pytest.approx(truth.std(), rel=0.1)
    assert term.draws == pytest.approx((result.levels[0] - result.levels[1]).draws)


def test_a_tail_that_a_rough_run_misses_still_sets_the_posterior_sd():
    def model():
        slopes = pyro.sample("slopes", dist.Normal(0.0, 1.0).expand([4]).to_event(1))
        z1 = pyro.sample("Z1", dist.Normal(0.0, 1.0))
        z2 = pyro.sample("Z2", dist.Normal(0.5 * z1, 1.0))
        pyro.sample("X", dist.Bernoulli(logits=z1 + z2))
        pyro.sample("Y", dist.Normal(slopes.sum() * (z2 - 2).clamp(min=0), 1.0))

    z1, u = np.ix_(*[np.linspace(-7, 7, 701)] * 2)
    z2, mass = 0.5 * z1 + u, stats.norm.pdf(u[0]) / stats.norm.pdf(u[0]).sum()
    chance, gain = 1 / (1 + np.exp(z1 + z2)), (z2 - 2).clip(min=0)
    slopes = np.random.default_rng(0).normal(size=(66, 4))
    truth = slopes.sum(1) * (mass @ ((chance * gain) @ mass / (chance @ mass) - gain @ mass))
    terms = [pa.spurious(model, "X", "Y", 0, posterior={"slopes": slopes}, seed=seed)["Z2"] for seed in range(4)]
    assert [term.draws.std() for term in terms] == pytest.approx([truth.std()] * 4, rel=0.25)  # 2.5 times the aim


def test_arms_that_move_together_keep_the_small_sd_of_their_difference():
    def model():
        b = pyro.sample("b", dist.Normal(0.0, 1.0).expand([40]).to_event(1))
        z = pyro.sample("Z", dist.Normal(0.0, 1.0).expand([5]).to_event(1))
        x = pyro.sample("X", dist.Bernoulli(0.5))
        pyro.sample("Y", dist.Normal(0.01 * b[0] * x + 3 * (z.tanh().prod() * 9 > b[1:].mean()), 1.0))

    b = np.random.default_rng(0).normal(size=(200, 40))
    arms = pa.expect(model, "Y", do={"X": pa.each([0, 1])}, posterior={"b": b}, seed=0)
    assert arms[0].se > 20 * 0.01
    assert (arms[1] - arms[0]).draws[0] == pytest.approx(0.01 * b[:, 0], abs=0.003)


def test_more_draws_than_one_run_holds():
    def model():
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        pyro.sample("Y", dist.Normal((slope * pyro.sample("Z", dist.Normal(0.0, 1.0))).cos(), 1.0))

    slopes = np.random.default_rng(0).uniform(0.5, 1.5, 9001)
    found = pa.expect(model, "Y", posterior={"slope": slopes}, seed=0)
    assert np.std(found.draws[0] - np.exp(-(slopes**2) / 2)) < 0.1 * found.se < 0.02


def test_a_posterior_with_a_curve_a_subgroup_and_a_quantile():
    slopes, ask = np.array([1.0, 2.0]), {"given": {"Z": pa.between(None, 0)}, "tol": 0.02, "seed": 0}
    curve = pa.spurious(one_unit, "X", "Y", pa.each([0.0, -1.0]), posterior={"slope": slopes}, **ask)
    assert curve[1].levels[-1].draws[0] == pytest.approx(-1 - slopes * stats.halfnorm.mean(), abs=0.08)
    found = pa.expect(one_unit, pa.quantile("Y", 0.8), do={"X": 0}, posterior={"slope": slopes}, tol=0.02, seed=0)
    assert found.draws[0] == pytest.approx(stats.norm.ppf(0.8) * np.hypot(1, slopes), abs=0.08)


def test_a_fit_by_nuts_keeps_its_chains():
    pyro.set_rng_seed(0)
    run = MCMC(NUTS(regression), 300, 50, disable_progbar=True)
    run.run(*DATA)
    unit = pa.unit(regression, *DATA)
    assert_conjugate(pa.spurious(unit, "X", "Y", 1, posterior=run)["Z"], 0.3, 0.9)  # 4 se of a tail of 150 draws

    chains = pa.sample(lambda: pyro.sample("slope", dist.Normal(SLOPE.mean(), SLOPE.std())), 400, seed=0).to_arviz()
    data = pa.total_variation(unit, "X", "Y", 0, 1, posterior=chains).to_arviz()
    assert data.posterior["spurious: Z"].values == pytest.approx(0.6 * chains.posterior["slope"].values, abs=1e-5)
    assert {"total", "E[Y | do(X = 1)]"} < set(az.summary(data, kind="stats").index)


def test_a_fit_by_svi():
    pyro.set_rng_seed(0)
    with pyro.get_param_store().scope():
        guide = AutoNormal(regression)
        steps = pyro.optim.ClippedAdam({"lr": 0.2, "lrd": 0.985})
        svi = SVI(regression, guide, steps, Trace_ELBO(64, vectorize_particles=True, max_plate_nesting=1))
        for _ in range(200):
            svi.step(*DATA)
        state = torch.get_rng_state()
        result = pa.spurious(pa.unit(regression, *DATA), "X", "Y", 1, posterior=guide, seed=0)
    assert_conjugate(result["Z"], 0.3, 0.35)  # 4 se of a tail of 1,000 draws
    assert torch.equal(state, torch.get_rng_state())


def test_the_prior_and_a_handwritten_guide():
    def guide(rows, z, x, y):
        pyro.sample("slope", dist.Normal(SLOPE.mean(), SLOPE.std()))

    unit = pa.unit(regression, *DATA)
    assert pa.spurious(unit, "X", "Y", 1, posterior="prior", seed=0)["Z"].se == pytest.approx(0.6, rel=0.09)
    assert_conjugate(pa.spurious(unit, "X", "Y", 1, posterior=guide, seed=0)["Z"], 0.3, 0.35)


@pytest.mark.parametrize("rows", [3, 150])
def test_each_row_has_a_credible_interval(rows):
    table = pd.DataFrame({"Z": np.linspace(1, 2, rows), "X": 0.0, "Y": 0.0})
    found = pa.expect(one_unit, "Y", given=table, do={"Z": 3.0, "X": 0.0}, posterior=DRAWS)
    assert_conjugate(found[0], 2.0, 0.06)
    assert_conjugate(found[0] - found[-1], 1.0, 0.06)
    assert found.to_frame().iloc[-1].tolist() == pytest.approx(found[-1].to_frame().iloc[0].tolist())
    assert next(iter(found.to_arviz().posterior.values())).shape == (1, 200, rows)


def test_a_model_can_carry_its_posterior_and_evidence_leaves_it_alone():
    def model():
        one_unit()

    model.posterior = {"slope": [0.0, 4.0]}
    draws = pa.sample(model, 4000, given={"Z": 1.0, "X": 0.0, "Y": 3.0}, seed=0)
    assert_mean(draws["slope"], 2.0, 0.05)
    assert set(pa.abduct(model, {"X": 1.0}, seed=0)()) == {"slope", "Z", "X", "Y"}
    assert pa.expect(model, "Y", given={"Z": 1.0, "X": 0.0}).draws.tolist() == [[0.0, 4.0]]


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"posterior": {"slop": [1.0, 2.0]}}, "Did you mean 'slope'"),
        ({"posterior": {"slope": np.ones((4, 9))}}, r"has shape \(4, 9\), but the site has shape \(\)"),
        ({"posterior": {"slope": [1.0, np.nan]}}, "NaN"),
        ({"posterior": {"slope": [1.0, 2.0], "Z": [1.0, 2.0, 3.0]}}, "as many draws"),
        ({"posterior": "prior"}, "which sites are parameters"),
        ({"posterior": 3}, "must be a dict"),
        ({"posterior": MCMC(NUTS(one_unit), 10)}, "no draws yet"),
        ({"posterior": AutoNormal(one_unit)}, "never run"),
        ({"posterior": DRAWS, "given": {"slope": 1.0}}, "is a parameter"),
    ],
)
def test_a_bad_posterior_is_refused_by_its_cause(question, message):
    with pytest.raises(pa.Error, match=message):
        pa.expect(one_unit, "Y", **question)


def test_parameters_are_never_taken_for_noise():
    with pytest.raises(pa.Error, match="posterior="):
        pa.expect(pa.unit(regression, *DATA), "Y")
    with pytest.raises(pa.Error, match="no draws of 'slope'"):
        pa.expect(pa.unit(regression, *DATA), "Y", posterior={"other": [1.0, 2.0]})
    with pytest.raises(pa.Error, match="Only a result with a posterior"):
        pa.expect(one_unit, "Z", seed=0).to_arviz()
