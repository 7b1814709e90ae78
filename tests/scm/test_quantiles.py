"""The quick quantile functions over wide ranges of parameters, in both precisions, against SciPy."""

import numpy as np
import pytest
import torch
from scipy import special, stats

from pa_sim.scm.distributions import counts, families
from pa_sim.scm.expressions import ops
from pa_sim.scm.expressions.graph import CPU, Graph
from pa_sim.scm.expressions.program import Program

SIZE = 2**13  # enough for a table to be used in float64 too
PRECISIONS = pytest.mark.parametrize(("dtype", "slack"), [(torch.float32, 6e-6), (torch.float64, 1e-9)])


def spread(low, high, seed=0):
    """Values over the orders of magnitude from `low` to `high`, which a float32 holds exactly."""
    return np.exp(np.random.default_rng(seed).uniform(np.log(low), np.log(high), SIZE)).astype("f").astype("d")


def column(values, dtype):
    return torch.tensor(values, dtype=dtype).reshape(-1, 1)


NOISE = np.random.default_rng(1).normal(0, 1.5, SIZE).astype("f").astype("d")
RANKS = (np.random.default_rng(2).integers(2**23, size=SIZE) + 0.5) / 2**23
LOGITS = np.log(spread(0.02, 50, 3)).astype("f").astype("d")
LAWS = {
    counts.BERNOULLI: lambda logit: stats.bernoulli(special.expit(logit)),
    counts.GEOMETRIC: lambda logit: stats.geom(special.expit(logit), loc=-1),
    counts.POISSON: stats.poisson,
    counts.BINOMIAL: lambda n, logit: stats.binom(n, special.expit(logit)),
    counts.NEGATIVE_BINOMIAL: lambda r, logit: stats.nbinom(r, special.expit(-logit)),
    counts.BETA_BINOMIAL: stats.betabinom,
}
COUNTS = [
    (counts.BERNOULLI, [LOGITS]),
    (counts.GEOMETRIC, [LOGITS]),
    *((counts.POISSON, [rate]) for rate in (0.0, 3.5, 700.0, spread(0.01, 12), spread(0.01, 1e5))),
    *((counts.BINOMIAL, [n, LOGITS]) for n in (0.0, 4.0, 30.0, spread(1, 1e4).round())),
    *((counts.NEGATIVE_BINOMIAL, [r, LOGITS]) for r in (0.125, spread(0.05, 1e3))),
    (counts.NEGATIVE_BINOMIAL, [2.0, 5.0]),
    (counts.NEGATIVE_BINOMIAL, [spread(0.3, 30), np.log(spread(1, 3e3, 5)).astype("f").astype("d")]),
    (counts.POISSON, [spread(1e5, 4e6)]),
    (counts.BETA_BINOMIAL, [12.0, spread(0.1, 10), 4.0]),
    (counts.BETA_BINOMIAL, [60.0, 0.5, 0.25]),
]


@PRECISIONS
@pytest.mark.parametrize(("family", "parameters"), COUNTS)
def test_a_count_is_the_first_whose_cdf_reaches_the_rank(family, parameters, dtype, slack):
    given = [column(part, dtype) for part in parameters]
    for function, first, rank in ((family.quantile, NOISE, special.ndtr(NOISE)), (family.at_rank, RANKS, RANKS)):
        k = function(column(first, dtype), *given)
        assert k.dtype is dtype
        k = k[:, 0].double().numpy()
        checked = slice(150 if family is counts.BETA_BINOMIAL else None)  # SciPy sums that one slowly
        law = LAWS[family](*(part[checked] if np.ndim(part) else part for part in parameters))
        assert (law.cdf(k[checked] - 1) < rank[checked] + slack).all()
        assert (law.cdf(k[checked]) >= rank[checked] - slack).all()


@pytest.mark.parametrize(("family", "parameters"), [COUNTS[n] for n in (3, 4, 6, 9, 12)])
def test_a_count_keeps_its_digits_far_in_either_tail(family, parameters):
    parameters, noise = [part[:300] if np.ndim(part) else part for part in parameters], np.linspace(-20, 20, 300)
    k = family.quantile(*(column(part, torch.float64) for part in (noise, *parameters)))[:, 0].numpy()
    law, tail = LAWS[family](*parameters), special.ndtr(-abs(noise))
    assert np.where(noise < 0, law.cdf(k - 1) < tail, law.sf(k - 1) > tail).all()
    assert np.where(noise < 0, law.cdf(k) >= tail, law.sf(k) <= tail).all()


@pytest.mark.parametrize(("family", "parameters"), COUNTS)
def test_a_log_mass_keeps_its_digits_in_float32(family, parameters):
    given = [column(part, torch.float32) for part in parameters]
    k = family.quantile(column(NOISE, torch.float32), *given)
    k[:4, 0] = torch.tensor([-1.0, 0.5, 1e6, 0.0])
    truth = LAWS[family](*parameters).logpmf(k[:, 0].double().numpy())
    np.testing.assert_allclose(family.log_density(k, *given)[:, 0], truth, rtol=1e-5, atol=1e-5)


SHAPES = [
    (2.0,),
    (0.25,),
    (2**-10,),
    (spread(2, 7),),
    (spread(0.01, 3e4),),
    (0.5, 0.5),
    (spread(0.3, 40), spread(1, 9, 4)),
    (spread(0.1, 0.5), spread(0.2, 0.3, 4)),
    (spread(1e-4, 0.01), 3.0),
    (spread(600, 900), spread(2000, 2500, 4)),
]


@PRECISIONS
@pytest.mark.parametrize("shapes", SHAPES)
def test_a_gamma_or_a_beta_has_the_rank_of_its_noise(shapes, dtype, slack):
    family = families.LOGIT_BETA if shapes[1:] else families.LOG_GAMMA
    y = family.quantile(column(NOISE, dtype), *(column(shape, dtype) for shape in shapes))[:, 0].double().numpy()
    if shapes[1:]:
        rank = np.where(
            y < 0, special.betainc(*shapes, special.expit(y)), 1 - special.betainc(*shapes[::-1], special.expit(-y))
        )
        first_term = shapes[0] * y - np.log(shapes[0]) - special.betaln(*shapes)
        np.exp(first_term, where=y < -700, out=rank)  # where the share itself underflows
    else:
        rank = stats.loggamma(*shapes).cdf(y)
    rounding = torch.finfo(dtype).eps * abs(y) * np.sqrt(shapes[0])  # of y itself
    assert (abs(rank - special.ndtr(NOISE)) < slack + rounding).all()


@PRECISIONS
def test_constant_shapes_may_differ_from_element_to_element(dtype, slack):
    graph, shapes = Graph(), np.array([0.5, 7.0, 0.5, 2.0])
    noise = graph.leaf("noise", "Z", (4,))
    program = Program([families.LOG_GAMMA.draw(noise, graph.constant(torch.tensor(shapes)))], real=dtype)
    [y] = program({noise: torch.tensor(NOISE).reshape(-1, 1, 4)}, CPU)
    assert abs(stats.loggamma(shapes).cdf(y[:, 0].double()) - special.ndtr(NOISE).reshape(-1, 4)).max() < slack


@pytest.mark.parametrize("varying", [False, True])
def test_noise_beyond_a_table_is_solved_for(varying):
    noise = column([-np.inf, -30, -9, 0, 9, 30, np.inf, np.nan], torch.float32)
    shape = 2 + torch.zeros_like(noise if varying else noise[:1])
    truth = families.LOG_GAMMA.quantile(noise.double(), shape.double())
    np.testing.assert_allclose(families.LOG_GAMMA.quantile(noise, shape), truth, rtol=1e-4)


@pytest.mark.parametrize(("family", "middle"), [(counts.POISSON, [1.2]), (counts.BINOMIAL, [9.0, 0.5])])
def test_a_count_whose_parameters_are_bounded_is_summed_without_checks(family, middle):
    graph = Graph()
    noise, parent = (graph.leaf("noise", name) for name in "KZ")
    draw = family.draw(noise, *map(graph.constant, middle[:-1]), ops.add(ops.call("tanh", parent), middle[-1]))
    ranks, given = np.r_[RANKS[1:], 1 - 2**-23], [*middle[:-1], np.tanh(NOISE).astype("f").astype("d") + middle[-1]]
    k = family.prepare_rank(draw)(*(column(part, torch.float32) for part in (ranks, *given)))[:, 0].numpy()
    law = LAWS[family](*given)
    assert (law.cdf(k - 1) < ranks + 6e-6).all()
    assert (law.cdf(k) >= ranks - 6e-6).all()
    assert counts.POISSON.prepare_rank(counts.POISSON.draw(noise, ops.call("exp", parent))) is None


@PRECISIONS
@pytest.mark.parametrize("size", [1, 4, 40])
def test_a_category_is_the_first_whose_cdf_reaches_the_rank(size, dtype, slack):
    chances = np.random.default_rng(0).dirichlet(np.ones(size), SIZE)
    for table in (chances, chances[:1]):
        k = counts.CATEGORICAL.at_rank(column(RANKS, dtype), torch.tensor(table, dtype=dtype).log()[:, None])
        assert (k[:, 0].numpy() == (table.cumsum(1)[:, :-1] < RANKS[:, None]).sum(1)).all()


@pytest.mark.parametrize("name", ["UNIFORM", "EXPONENTIAL", "HALF_NORMAL", "LAPLACE", "LOGISTIC", "GUMBEL", "CAUCHY"])
def test_a_rank_gives_the_value_that_its_noise_gives(name):
    family, noise = getattr(families, name), column(NOISE, torch.float64)
    rank = column(special.ndtr(NOISE), torch.float64)
    np.testing.assert_allclose(family.at_rank(rank), family.quantile(noise), rtol=1e-6, atol=1e-12)
