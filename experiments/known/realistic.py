"""Models with 6 to 12 mixed, nonlinear confounders.

In those of REALISTIC, each reads the one before it and a running score of the others, so quadrature can solve them.
"""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import stats
from scipy.special import expit
from torch.nn.functional import softplus

from experiments.known.quadrature import Array, Known, Link, chain_levels, integers, positives, reals, shares


def _softplus(values: Array) -> Array:
    return np.logaddexp(0, values)


def clinic() -> None:
    age = pyro.sample("age", dist.Normal(0.0, 1.0))
    need = 0.4 * age
    smoker = pyro.sample("smoker", dist.Bernoulli(logits=-0.7 - 0.4 * age))
    need = need + smoker * (0.5 + 0.3 * torch.tanh(need))
    fitness = pyro.sample("fitness", dist.Beta(3.0 - smoker, 3.0 + torch.tanh(need)))
    need = need - 1.5 * fitness
    weight = pyro.sample("weight", dist.LogNormal(0.2 - 0.4 * fitness, 0.3))
    need = need + 0.8 * weight
    marker = pyro.sample("marker", dist.Gamma(2.0 + torch.log1p(weight), 2.0))
    need = need + torch.log1p(marker)
    visits = pyro.sample("visits", dist.Poisson(1.0 + torch.tanh(marker) + torch.sigmoid(need)))
    need = need + 0.2 * visits
    stage = pyro.sample("stage", dist.Binomial(3, logits=0.2 * visits + 0.4 * need - 1.5))
    need = need + 0.3 * stage
    pressure = pyro.sample("pressure", dist.StudentT(8.0, 0.3 * stage, 0.8))
    need = need + 0.7 * torch.tanh(pressure)
    x = pyro.sample("X", dist.Bernoulli(logits=need - 2.5))
    harm = 0.5 * age + 0.1 * age**2 + 0.6 * smoker - fitness + 0.3 * marker.sqrt() + 0.2 * stage + 0.3 * pressure
    pyro.sample("Y", dist.Normal(harm + softplus(need - 1.0) * (1.0 - 0.4 * x), 1.0))


def _clinic() -> list[float]:
    links = [
        Link(*reals(0, 8), lambda z, s: stats.norm(), lambda z, s: 0.4 * z, lambda z: 0.5 * z + 0.1 * z**2),
        Link(
            *integers(2),
            lambda z, s: stats.bernoulli(expit(-0.7 - 0.4 * z)),
            lambda z, s: s + z * (0.5 + 0.3 * np.tanh(s)),
            lambda z: 0.6 * z,
        ),
        Link(*shares(), lambda z, s: stats.beta(3 - z, 3 + np.tanh(s)), lambda z, s: s - 1.5 * z, lambda z: -z),
        Link(*positives(0.1, 9), lambda z, s: stats.lognorm(0.3, 0, np.exp(0.2 - 0.4 * z)), lambda z, s: s + 0.8 * z),
        Link(
            *positives(1e-4, 16),
            lambda z, s: stats.gamma(2 + np.log1p(z), scale=0.5),
            lambda z, s: s + np.log1p(z),
            lambda z: 0.3 * np.sqrt(z),
        ),
        Link(*integers(22), lambda z, s: stats.poisson(1 + np.tanh(z) + expit(s)), lambda z, s: s + 0.2 * z),
        Link(
            *integers(4),
            lambda z, s: stats.binom(3, expit(0.2 * z + 0.4 * s - 1.5)),
            lambda z, s: s + 0.3 * z,
            lambda z: 0.2 * z,
        ),
        Link(
            *reals(0, 60), lambda z, s: stats.t(8, 0.3 * z, 0.8), lambda z, s: s + 0.7 * np.tanh(z), lambda z: 0.3 * z
        ),
    ]
    return chain_levels(links, lambda s: expit(s - 2.5), lambda s: 0.6 * _softplus(s - 1))


def exposure() -> None:
    """Five places, each with a share of time spent there and a level of pollution."""
    load, log_rate, level = torch.tensor(0.0), torch.tensor(-0.5), torch.tensor(1.0)
    for place in range(5):
        share = pyro.sample(f"share{place}", dist.Beta(2.0 + torch.tanh(level), 4.0))
        load = load + share * (1.0 + 0.5 * torch.tanh(load)) - 0.5
        level = pyro.sample(f"level{place}", dist.Weibull(0.6 + share, 2.5))
        load = load + 0.6 * torch.log(0.2 + level)
        log_rate = log_rate + 0.1 * place * share + 0.15 * level
    x = pyro.sample("X", dist.Normal(load, 0.9))
    pyro.sample("Y", dist.Poisson(torch.exp(log_rate + 0.2 * x) * torch.sigmoid(load)))


def _exposure() -> list[float]:
    def links(place: int) -> list[Link]:
        share = Link(
            *shares(),
            lambda z, s: stats.beta(2 + np.tanh(z if place else 1), 4),
            lambda z, s: s + z * (1 + 0.5 * np.tanh(s)) - 0.5,
            scales=lambda z: np.exp(0.1 * place * z),
        )
        level = Link(
            *positives(3e-4, 7),
            lambda z, s: stats.weibull_min(2.5, scale=0.6 + z),
            lambda z, s: s + 0.6 * np.log(0.2 + z),
            scales=lambda z: np.exp(0.15 * z),
        )
        return [share, level]

    chain = [link for place in range(5) for link in links(place)]
    return chain_levels(chain, lambda s: stats.norm.pdf(1.5, s, 0.9), lambda s: np.exp(-0.2) * expit(s))


def flares() -> None:
    """Six months of a marker and a count of flares, which feed each other and leave damage that partly heals."""
    damage = count = cost = torch.tensor(0.0)
    for month in range(6):
        marker = pyro.sample(f"marker{month}", dist.Logistic(0.4 * torch.log1p(count) + torch.tanh(0.3 * damage), 0.45))
        damage = 0.85 * damage + 0.5 * torch.tanh(marker)
        count = pyro.sample(f"count{month}", dist.Poisson(0.2 + 2.0 * torch.sigmoid(marker - 1.0)))
        damage = damage + 0.3 * count - 0.3
        cost = cost + 0.2 * softplus(marker) + 0.1 * count
    x = pyro.sample("X", dist.Bernoulli(logits=1.2 * damage - 2.0))
    pyro.sample("Y", dist.Normal(cost + softplus(damage - x), 1.0))


def _flares() -> list[float]:
    marker = Link(
        *reals(0.5, 12),
        lambda z, s: stats.logistic(0.4 * np.log1p(z) + np.tanh(0.3 * s), 0.45),
        lambda z, s: 0.85 * s + 0.5 * np.tanh(z),
        lambda z: 0.2 * _softplus(z),
    )
    count = Link(
        *integers(18),
        lambda z, s: stats.poisson(0.2 + 2 * expit(z - 1)),
        lambda z, s: s + 0.3 * z - 0.3,
        lambda z: 0.1 * z,
    )
    return chain_levels([marker, count] * 6, lambda s: expit(1.2 * s - 2), lambda s: _softplus(s - 1))


def tutoring() -> None:
    income = pyro.sample("income", dist.LogNormal(0.0, 0.5))
    drive = 0.8 * income.log()
    books = pyro.sample("books", dist.NegativeBinomial(4.0, logits=0.5 * torch.tanh(income) - 1.0))
    drive = drive + 0.4 * torch.log1p(books)
    urban = pyro.sample("urban", dist.Bernoulli(logits=0.2 * books - 0.3))
    drive = drive + urban * torch.sigmoid(drive)
    grades = pyro.sample("grades", dist.Gumbel(0.3 * urban + 0.5 * torch.tanh(drive), 0.6))
    drive = drive - torch.tanh(0.7 * grades)
    absences = pyro.sample("absences", dist.BetaBinomial(1.0 + torch.sigmoid(-grades), 5.0, 10))
    drive = drive + 0.15 * absences
    worry = pyro.sample("worry", dist.Gamma(3.0 + 0.3 * absences, 4.0))
    drive = drive + 0.6 * worry
    x = pyro.sample("X", dist.Poisson(0.3 + softplus(drive)))
    pyro.sample(
        "Y", dist.Bernoulli(torch.sigmoid(drive + 0.2 * x - 1.0) * torch.sigmoid(1.0 + grades) * 0.95**absences)
    )


def _tutoring() -> list[float]:
    links = [
        Link(*positives(0.02, 50), lambda z, s: stats.lognorm(0.5), lambda z, s: 0.8 * np.log(z)),
        Link(
            *integers(40), lambda z, s: stats.nbinom(4, expit(1 - 0.5 * np.tanh(z))), lambda z, s: s + 0.4 * np.log1p(z)
        ),
        Link(*integers(2), lambda z, s: stats.bernoulli(expit(0.2 * z - 0.3)), lambda z, s: s + z * expit(s)),
        Link(
            *reals(0, 15),
            lambda z, s: stats.gumbel_r(0.3 * z + 0.5 * np.tanh(s), 0.6),
            lambda z, s: s - np.tanh(0.7 * z),
            scales=lambda z: expit(1 + z),
        ),
        Link(
            *integers(11),
            lambda z, s: stats.betabinom(10, 1 + expit(-z), 5),
            lambda z, s: s + 0.15 * z,
            scales=lambda z: 0.95**z,
        ),
        Link(*positives(5e-4, 10), lambda z, s: stats.gamma(3 + 0.3 * z, scale=0.25), lambda z, s: s + 0.6 * z),
    ]
    return chain_levels(links, lambda s: stats.poisson.pmf(4, 0.3 + _softplus(s)), lambda s: expit(s - 0.2))


def fertiliser() -> None:
    """A dose of nitrogen and a crop's yield, which the scarcer of water and nitrogen limits."""
    texture = pyro.sample("texture", dist.Dirichlet(torch.tensor([4.0, 4.0, 2.5])))
    sand, _, clay = texture.unbind(-1)
    slope = pyro.sample("slope", dist.Exponential(0.3))
    rain = pyro.sample("rain", dist.Weibull(480.0 + 8.0 * slope, 4.0))
    heat = pyro.sample("heat", dist.Gumbel(33.0 - 0.006 * rain, 1.5))
    humus = pyro.sample("humus", dist.InverseGamma(12.0, 18.0 + 30.0 * clay + 0.01 * rain))
    acidity = pyro.sample("acidity", dist.Normal(7.2 - 0.0012 * rain - 0.6 * sand, 0.45))
    irrigated = pyro.sample("irrigated", dist.Bernoulli(logits=2.0 - 0.005 * rain - 0.2 * slope + sand))
    legumes = pyro.sample("legumes", dist.Binomial(3, torch.sigmoid(-1.0 + 0.6 * (acidity - 6.4) - 0.4 * irrigated)))
    weeds = pyro.sample("weeds", dist.Kumaraswamy(1.5 + 0.1 * humus, 6.0 + 2.0 * legumes))
    water = (rain + 180.0 * irrigated) * (1.0 - 0.5 * sand) * torch.exp(-0.02 * slope)
    soil_nitrogen = 16.0 * humus + 18.0 * legumes
    advice = 130.0 * (water / 400.0) ** 0.6 * torch.exp(-0.005 * (soil_nitrogen - 60.0) - 0.3 * weeds)
    advice = advice * torch.exp(-0.02 * (heat - 31.0) - 0.1 * (acidity - 6.5) ** 2)
    x = pyro.sample("X", dist.Gamma(10.0, 10.0 / advice))
    uptake = (x * (1.0 - 0.4 * sand) + soil_nitrogen) * torch.exp(-0.15 * (acidity - 6.5) ** 2)
    limit = torch.minimum(1.0 - torch.exp(-0.011 * uptake), water / (water + 120.0))
    stress = 0.04 * (heat - 32.0).clamp(min=0.0) * (1.0 - 0.6 * irrigated)
    pyro.sample("Y", dist.Normal(11.0 * limit * (1.0 - 0.5 * weeds) * torch.exp(-stress), 0.6))


REALISTIC = {
    "tutoring": Known("6 mixed confounders; a count; a 0/1 outcome", tutoring, 4.0, _tutoring),
    "clinic": Known("8 confounders of 8 families", clinic, 1.0, _clinic),
    "exposure": Known("10 Betas and Weibulls; a dose; a log link", exposure, 1.5, _exposure),
    "flares": Known("12 markers and counts that feed each other", flares, 1.0, _flares),
}

# Too tangled for quadrature, so its terms were sampled as in experiments/benchmarks/held_out_terms.py.
FERTILISER = Known("9 confounders, one a composition; a dose", fertiliser, 150.0, truth=list).with_sampled(
    given=7.36274307,
    terms={
        "texture": (0.00690133, 2.403e-05),
        "slope": (0.00584448, 2.41e-05),
        "rain": (0.07519241, 0.00014916),
        "heat": (0.01295529, 0.00010752),
        "humus": (0.00217108, 9.265e-05),
        "acidity": (-0.00079489, 9.677e-05),
        "irrigated": (0.1050244, 0.0008325),
        "legumes": (-0.01794585, 0.00018003),
        "weeds": (0.07466786, 0.00090173),
    },
)
