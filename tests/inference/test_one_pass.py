"""One pass with guesses, on models too large for nested lattices."""

from itertools import combinations
from math import comb

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special

import pa_sim as pa
from experiments.known import REALISTIC
from pa_sim.abduction import Guess, one_pass, predict, weigh
from pa_sim.inference.engines.importance.guesses import Guesses
from tests.checks import assert_mean, assert_near, assert_terms


@pytest.mark.parametrize("name", ["tutoring", "clinic", "flares"])
def test_realistic_terms(name):
    assert_terms(REALISTIC[name].spurious(tol=5e-4, seed=0), REALISTIC[name].terms, 5e-4)


def test_the_two_parts_add_up_to_the_level_for_any_guess():
    torch.manual_seed(0)
    blocked, free = torch.randn(20_000), torch.randn(3, 40, 20_000)
    log_weight = -((1 - blocked - 0.5 * free) ** 2) / 2  # so the free noise has the mean 0.4 (1 - blocked)
    guess = Guess(torch.sin(blocked), -0.3 * (1 - blocked).abs())
    remainder = predict(weigh(log_weight, free), guess).value
    assert_mean(one_pass(log_weight[0, 0], free[0, 0], guess) + remainder, 0.4, 0.01)
    assert abs(remainder.mean()) > 0.05


def test_a_bad_guess_costs_only_variance(monkeypatch):
    guessed = Guesses.__call__

    def spoiled(*given):
        mean, log_evidence = guessed(*given)
        return Guess(mean + 0.3 * log_evidence, log_evidence + 0.4)

    monkeypatch.setattr(Guesses, "__call__", spoiled)
    assert_terms(REALISTIC["clinic"].spurious(tol=2e-3, seed=0), REALISTIC["clinic"].terms, 2e-3)


ON_X, ON_Y = np.array([0.9, -0.5, 0.7, 0.4, 0.6]), np.array([0.5, 1.0, -0.8, 0.3, 0.9])


def five_sources(offset=0.0):
    z = [pyro.sample(f"Z{j}", dist.Uniform(-1.5, 1.5)) for j in range(5)]
    pyro.sample("X", dist.Bernoulli(logits=sum(a * v for a, v in zip(ON_X.tolist(), z, strict=True)) + z[0] * z[1]))
    pyro.deterministic("Y", sum(b * v for b, v in zip(ON_Y.tolist(), z, strict=True)).tanh().double() + offset)


def level(blocked):
    nodes, weights = np.polynomial.legendre.leggauss(12)
    z = np.stack(np.meshgrid(*[1.5 * nodes] * 5, indexing="ij"), -1)
    prior = np.prod(np.meshgrid(*[weights / 2] * 5, indexing="ij"), 0)
    joint, free = prior * special.expit(z @ ON_X + z[..., 0] * z[..., 1]), tuple(set(range(5)) - set(blocked))
    return (prior.sum(free) * (joint * np.tanh(z @ ON_Y)).sum(free) / joint.sum(free)).sum()


def test_shapley_terms_from_random_orders():
    levels = {block: level(block) for size in range(6) for block in combinations(range(5), size)}
    truth = [
        sum((v - levels[tuple(sorted((*b, j)))]) / (5 * comb(4, len(b))) for b, v in levels.items() if j not in b)
        for j in range(5)
    ]
    result = pa.spurious(five_sources, "X", "Y", 1, order="shapley", tol=5e-4, seed=0)
    assert_terms(result, truth, 5e-4)
    assert sum(term.value for term in result.values()) == pytest.approx(result.total.value)


def training():
    """A job-training programme and later earnings, with correlated skills and returns that depend on the sector."""
    female = pyro.sample("female", dist.Bernoulli(0.48))
    wealth = pyro.sample("wealth", dist.Pareto(1.0, 3.0)).log()
    correlation = torch.tensor([[1.0, 0.5, 0.2], [0.5, 1.0, 0.3], [0.2, 0.3, 1.0]])
    endowment = wealth[..., None] * torch.tensor([0.6, 0.5, 0.2]) + female[..., None] * torch.tensor([0.0, 0.2, 0.2])
    skills = pyro.sample("skills", dist.MultivariateNormal(endowment - 0.2, correlation))
    numeracy, literacy, grit = skills.unbind(-1)
    college = pyro.sample("college", dist.Bernoulli(logits=-1.0 + 0.7 * numeracy + 0.5 * literacy + 1.2 * wealth))
    experience = pyro.sample("experience", dist.Uniform(0.0, 35.0 - 4.0 * college)) / 10
    children = pyro.sample("children", dist.NegativeBinomial(5.0, logits=-1.8 + 0.3 * experience - 0.3 * college))
    appeal = (
        college[..., None] * torch.tensor([-1.0, -0.4, 0.8, 1.2])
        + female[..., None] * torch.tensor([-1.0, 0.3, 0.6, 0.0])
        + numeracy[..., None] * torch.tensor([0.0, -0.2, 0.0, 0.5])
    )
    sector = pyro.sample("sector", dist.Categorical(logits=appeal))
    decline = torch.tensor([0.6, 0.2, -0.5, -0.3])[sector]
    slack = pyro.sample("slack", dist.HalfNormal(0.8 + 0.4 * decline))
    idle = pyro.sample("idle", dist.Exponential(torch.exp(0.7 + 0.3 * grit + 0.4 * college - 0.5 * slack)))
    human_capital = 0.1 * numeracy + 0.06 * literacy + 0.08 * grit + 0.35 * experience - 0.07 * experience**2
    wage = human_capital + college * (0.3 + 0.08 * numeracy) - 0.2 * decline - 0.06 * female * children
    last_pay = pyro.sample("last_pay", dist.Laplace(wage - 0.15 * idle, 0.2))
    interest = 0.4 * grit + 0.9 * torch.log1p(idle) + slack * decline - 1.1 * last_pay - 0.25 * female * children
    x = pyro.sample("X", dist.Bernoulli(logits=interest - 0.9))
    gain = x * (0.12 - 0.08 * college + 0.04 * grit)
    pyro.sample("Y", dist.LogNormal(0.6 * wage + 0.4 * last_pay - 0.1 * slack + gain, 0.4))


def test_no_seed_gets_a_wild_guess():
    """The first level's index takes two values, and later ones have long tails."""
    errors = [pa.spurious(training, "X", "Y", 1, budget=2**23, seed=seed).to_frame()["se"].max() for seed in range(6)]
    assert max(errors) < 3 * min(errors)


def test_a_guess_stays_tame_where_a_feature_has_a_long_tail():
    """The square of A stands in for B in some levels, though the model caps B."""

    def model():
        a = pyro.sample("A", dist.Normal(0.0, 1.0))
        b = pyro.sample("B", dist.Gamma(a * a + 0.01, 1.0)).clamp(max=4)
        c = pyro.sample("C", dist.Normal(b, 1.0)).tanh()
        d = pyro.sample("D", dist.Gamma(2.0, 2.0))
        x = pyro.sample("X", dist.Bernoulli(logits=0.3 * (a + b + c + d)))
        pyro.sample("Y", dist.Normal(torch.tanh(a + b + c * d) + x, 1.0))

    for seed in range(3):
        result = pa.spurious(model, "X", "Y", 1, order="shapley", budget=2**22, seed=seed)
        assert result.to_frame()["se"].max() < 5e-4  # what as many plain draws give for the mean of Y


EFFECTS = torch.tensor([-1.0, 1.0, 0.0, 0.6])


def written(treatment=dist.Normal, effect=lambda kind: sum(EFFECTS[k] * (kind == k) for k in range(4)), top=None):
    def model():
        a = pyro.sample("A", dist.Normal(0.0, 1.0))
        b = pyro.sample("B", dist.Gamma(2.0, 2 * (-0.3 * a).exp()))
        c = effect(pyro.sample("C", dist.Categorical(logits=a * EFFECTS.flip(0))))
        d, e = (pyro.sample(name, dist.Laplace(0.3 * b, 0.5)) for name in "DE")
        pyro.sample("X", treatment(0.3 * a + 0.4 * b + 0.5 * c - 0.3 * d + 0.3 * e, 1.0))
        level = 0.5 * a - 0.5 * b + c + 0.6 * d + 0.4 * e
        pyro.sample("Y", dist.Normal(top(level) if top else level.tanh(), 1.0))

    return model


@pytest.mark.parametrize(
    ("form", "x"),
    [
        ({"treatment": dist.LogNormal}, 1.0),
        ({"effect": lambda kind: EFFECTS[kind]}, 0.0),
        ({"top": lambda level: 1 - 2 / (1 + (2 * level).exp())}, 0.0),
    ],
)
def test_one_model_written_another_way_is_about_as_precise(form, x):
    usual, other = (
        pa.spurious(model, "X", "Y", at, budget=2**20, seed=0).to_frame()
        for model, at in ((written(), 0.0), (written(**form), x))
    )
    assert np.linalg.norm(other["se"]) < 1.5 * np.linalg.norm(usual["se"])
    assert (abs(other["value"] - usual["value"]) < 4 * np.hypot(other["se"], usual["se"])).all()


def test_an_outcome_that_float32_would_lose():
    estimate = pa.expect(lambda: five_sources(1e8), "Y", given={"X": 1}, blocked=["Z0", "Z1"], seed=0)
    assert estimate.se < 1e-3
    assert estimate.value - 1e8 == pytest.approx(level((0, 1)), abs=4 * estimate.se)


def test_hard_cases_do_not_hold_up_the_rest():
    def model():
        z = pyro.sample("Z", dist.Exponential(1.0))
        pyro.sample("X", dist.Poisson(z))

    counts = [*[0, 1, 2, 3] * 6, 25]
    means = pa.expect(model, "Z", given={"X": pa.each(counts)}, tol=0.005, seed=0)
    for estimate, count in zip(means, counts, strict=True):
        assert_near(estimate, (count + 1) / 2, 0.005)
