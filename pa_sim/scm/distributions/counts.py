"""The discrete laws. Chances are held as logits, which keep a probability of 0, of 1, or very near either."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from pa_sim.scm.distributions.families import EXPONENTIAL, LOG_GAMMA, Family, sample_log_gamma
from pa_sim.scm.distributions.special import (
    Tails,
    beta_tails,
    gamma_tails,
    in_float64,
    inside_unit,
    log_beta,
    log_one_minus_exp,
    normal_cdf,
)
from pa_sim.scm.distributions.sums import Recurrence, summed_tails
from pa_sim.scm.expressions import ops
from pa_sim.scm.expressions.graph import Node, Op, Range

MOST_LOOPED_CATEGORIES = 16  # torch's own sums are slow over a shorter axis
SUM_SLACK = 1e-6  # chances that were normalised in float32 add up to 1 no more closely


def _times(count: Tensor, log_chance: Tensor) -> Tensor:
    """count * log_chance, where no trials of an impossible event are certain."""
    return torch.maximum(log_chance, torch.where(count > 0, -math.inf, 0.0)).mul_(count)


def _counted(log_mass: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`log_mass` of a count, extended to any value. Evidence is one value for all units, so work on it is free."""

    def extended(k: Tensor, *given: Tensor) -> Tensor:
        count = k.nan_to_num(0.0, 0.0, 0.0).clamp_(min=0).floor_()
        return log_mass(count, *given).add_(torch.where(count == k, 0.0, -math.inf))

    return extended


def _clipped(k: Tensor, most: Tensor | float, tails: Callable[[Tensor], Tails]) -> Tails:
    """`tails` at floor(k), extended beyond the support."""
    under, over = k < 0, k >= most
    below, above = tails(torch.where(under | over, 0.0, k.floor()))
    return below.masked_fill(over, 0.0).masked_fill(under, -math.inf), above.masked_fill(over, -math.inf).masked_fill(
        under, 0.0
    )


def _pick(table: Tensor, k: Tensor) -> Tensor:
    index = k.nan_to_num(0.0).clamp(0, table.shape[-1] - 1).long()[..., None]
    return torch.take_along_dim(table, index.reshape((1,) * (table.ndim - index.ndim) + index.shape), -1)[..., 0]


def _categorical_quantile(z: Tensor, log_chances: Tensor) -> Tensor:
    """Counted from the nearer end, so that a rare category keeps its digits at either."""
    small = normal_cdf(-z.abs()).clamp_(min=torch.finfo(z.dtype).tiny)
    from_top = log_chances.shape[-1] - 1 - _categorical_at_rank(small, log_chances.flip(-1))
    return torch.where(z < 0, _categorical_at_rank(small, log_chances), from_top)


def _categorical_at_rank(u: Tensor, log_chances: Tensor) -> Tensor:
    chances = log_chances.exp().movedim(-1, 0)
    if len(chances) > MOST_LOOPED_CATEGORIES:
        sums = chances.cumsum(0)
        if sums.numel() == len(sums):
            return torch.searchsorted(sums.flatten()[:-1], (u * sums[-1]).contiguous()).to(u.dtype)
        return (u * sums[-1] - sums[:-1]).gt_(0).sum(0)
    *edges, total = accumulate(chances)
    target = u * total
    count, passed = torch.zeros_like(target), torch.empty_like(target)
    for edge in edges:
        count += torch.lt(edge, target, out=passed)
    return count


def _categorical_bounds(noise: Range, log_chances: Range) -> Range:
    """The value passes a category where the odds of its rank pass the odds of all the categories up to that one."""
    below = [end.logcumsumexp(-1)[..., :-1] for end in log_chances]
    above = [end.flip(-1).logcumsumexp(-1).flip(-1)[..., 1:] for end in log_chances]
    found = []
    for z, way, up_to, beyond in zip(noise, (1, -1), below[::-1], above, strict=True):
        # The two sides add up to 1, so each also bounds the other.
        tighter, rest = (torch.minimum, torch.maximum)[::way], 1 + way * SUM_SLACK
        odds = tighter[0](up_to, (rest - beyond.exp()).relu().log())
        odds = odds - tighter[1](beyond, (2 - rest - up_to.exp()).relu().log())
        rank = torch.special.log_ndtr(z) - torch.special.log_ndtr(-z)
        found.append((rank[..., None] > odds.nan_to_num(way * math.inf, math.inf, -math.inf)).sum(-1).to(z.dtype))
    return found[0], found[1]


def ordered_bounds(node: Node, inputs: Sequence[Range]) -> Range:
    """Each chance is the difference of two values of the cdf, which rises with a cutpoint less the predictor."""
    (low, high), (first, last) = inputs
    least, most = (
        pad(gap, (1, 1), value=math.inf).index_fill_(-1, gap.new_zeros(1, dtype=torch.long), -math.inf)
        for gap in (first - high[..., None], last - low[..., None])
    )

    def between(start: Tensor, end: Tensor) -> Tensor:
        start, end = start[..., :-1], end[..., 1:]
        return torch.where(start > 0, (-start).sigmoid() - (-end).sigmoid(), end.sigmoid() - start.sigmoid())

    return between(most, least).relu().log(), between(least, most).log()


def ordered_log_chances(predictor: Tensor, cutpoints: Tensor) -> Tensor:
    """An ordered logit's table, with its categories outermost in memory, where torch is ten times as quick."""
    below = (cutpoints.movedim(-1, 0) - predictor).sigmoid_()
    return (
        torch.cat([below[:1], below.diff(dim=0), (predictor - cutpoints[..., -1]).sigmoid_()[None]])
        .log_()
        .movedim(0, -1)
    )


def _categorical_tails(k: Tensor, log_chances: Tensor) -> Tails:
    below, from_top = log_chances.logcumsumexp(-1), log_chances.flip(-1).logcumsumexp(-1).flip(-1)
    return _clipped(k, log_chances.shape[-1] - 1, lambda k: (_pick(below, k), _pick(from_top, k + 1)))


def _categorical_mean(log_chances: Node) -> Node:
    def mean(table: Tensor) -> Tensor:
        return table.exp() @ torch.arange(table.shape[-1], dtype=table.dtype, device=table.device)

    op = Op("categorical_mean", mean, "trailing")
    return log_chances.graph.apply(op, [log_chances], log_chances.shape[:-1], log_chances.dtype)


def _bernoulli_quantile(z: Tensor, logit: Tensor) -> Tensor:
    return (logit.sigmoid() - inside_unit(normal_cdf(-z))).gt_(0)


def _bernoulli_log_mass(k: Tensor, logit: Tensor) -> Tensor:
    return logsigmoid((2 * k - 1) * logit).add_(torch.where((k == 0) | (k == 1), 0.0, -math.inf))


def _bernoulli_prepared(node: Node) -> Callable[..., Tensor] | None:
    """Evidence is usually one known value, which saves two passes."""
    if node.op.name != "log_density" or (value := node.inputs[0].number) not in (0, 1):
        return None
    return lambda k, logit: logsigmoid(logit if value else -logit)


def _log_ways(k: Tensor, n: Tensor) -> Tensor:
    return torch.lgamma(n + 1) - torch.lgamma(k + 1) - torch.lgamma(n - k + 1)


def _log_trials(successes: Tensor, failures: Tensor, logit: Tensor) -> Tensor:
    return _times(successes, logsigmoid(logit)) + _times(failures, logsigmoid(-logit))


@_counted
def _beta_binomial_log_mass(k: Tensor, n: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return _log_ways(k, n) + log_beta(k + a, (n - k).clamp(min=0) + b) - log_beta(a, b)


@in_float64
def _beta_binomial_tails(k: Tensor, *given: Tensor) -> Tails:
    return _clipped(k, given[0], lambda k: summed_tails(_beta_binomial_log_mass, 0, k, *given))


@_counted
def _negative_binomial_log_mass(k: Tensor, r: Tensor, logit: Tensor) -> Tensor:
    ways = torch.where(k == 0, 0.0, torch.lgamma(r + k) - torch.lgamma(k + 1) - torch.lgamma(r))
    return _log_trials(k, r, logit).add_(ways)


def _geometric_tails(k: Tensor, logit: Tensor) -> Tails:
    def tails(k: Tensor) -> Tails:
        above = (k + 1) * logsigmoid(-logit)
        return log_one_minus_exp(above), above

    return _clipped(k, math.inf, tails)


def _sample_bernoulli(generator: torch.Generator, logit: Tensor) -> Tensor:
    return torch.rand(logit.shape, generator=generator, dtype=logit.dtype, device=logit.device).lt_(logit.sigmoid())


def _sample_poisson(generator: torch.Generator, rate: Tensor) -> Tensor:
    """An invalid rate is reported by name elsewhere, so it must not raise here."""
    return torch.poisson(rate.nan_to_num().clamp_(0, 1e15), generator)


def _geometric(exponential: Tensor, logit: Tensor) -> Tensor:
    return (exponential / logsigmoid(-logit)).neg_().ceil_().sub_(1).nan_to_num_(0.0).clamp_(min=0)


def _binomial_terms(n: Tensor, logit: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
    odds = logit.exp()
    return n * logsigmoid(-logit), lambda k: (n - (k - 1)).clamp_(min=0) * odds


def _negative_binomial_terms(r: Tensor, logit: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
    chance = logit.sigmoid()
    return r * logsigmoid(-logit), lambda k: (r + (k - 1)) * chance


def _negative_binomial_by_gamma(z: Tensor, r: Tensor, logit: Tensor) -> tuple[Tensor, Tensor]:
    """A large count, plus (r + 1) / 2, is nearly a scaled Gamma(r). This has the next term of that expansion.

    The error is the size of the term after. Against SciPy, on 400,000 random laws, it was never 0.6 of that.
    """
    gamma = LOG_GAMMA.quantile(z, r).exp()
    scaled = gamma / logsigmoid(logit).abs_()
    ratio = (gamma + (r + 1)) / (held := scaled.maximum((r + 1) / 2))
    error = (ratio + 2 / held).pow_(3).mul_((r - 1).abs() / 300)
    return torch.addcmul(scaled - r / 2, ratio, (r - 1) / 24), error


def _beta_binomial_terms(n: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
    if n.numel() == 1 and n <= 16:  # sixteen factors cost less than four log gammas, and keep their digits
        both = a + b
        log_first = math.prod(((b + k) / (both + k) for k in range(int(n))), start=torch.ones_like(both)).log_()
    else:
        log_first = in_float64(lambda n, a, b: log_beta(a, b + n) - log_beta(a, b))(n, a, b)
    return log_first, lambda k: (a + (k - 1)) * ((n - (k - 1)).clamp_(min=0) / ((n - k).clamp_(min=0) + b))


def _count_family(name: str, *functions: Any, **known: Any) -> Family:
    return replace(Family(name, *functions, **known), support=ops.POSITIVE, discrete=True)


def _summed(name: str, law: Recurrence, log_mass: Callable[..., Tensor], tails: Any = None, **known: Any) -> Family:
    functions = partial(law.quantile, False), in_float64(log_mass), tails or law.tails
    largest = (lambda trials, *_: trials) if law.finite else None
    ranked = {"at_rank": partial(law.quantile, True), "prepare_rank": law.for_draw}
    return _count_family(name, *functions, largest=largest, **ranked, **known)


BERNOULLI = _count_family(
    "Bernoulli",
    _bernoulli_quantile,
    _bernoulli_log_mass,
    lambda k, logit: _clipped(k, 1, lambda _: (logsigmoid(-logit), logsigmoid(logit))),
    lambda logit: ops.call("sigmoid", logit),
    at_rank=lambda u, logit: (u - (-logit).sigmoid_()).gt_(0),
    largest=lambda logit: 1,
    sampler=_sample_bernoulli,
    prepare=_bernoulli_prepared,
)
CATEGORICAL = _count_family(
    "Categorical",
    _categorical_quantile,
    _counted(lambda k, table: _pick(table, k).masked_fill_(k >= table.shape[-1], -math.inf)),
    _categorical_tails,
    _categorical_mean,
    at_rank=_categorical_at_rank,
    largest=lambda table: table.shape[-1] - 1,
    shape=lambda table: table.shape[:-1],
    bounds=_categorical_bounds,
)
GEOMETRIC = _count_family(
    "Geometric",
    lambda z, logit: _geometric(EXPONENTIAL.quantile(z), logit),
    _counted(lambda k, logit: _times(k, logsigmoid(-logit)).add_(logsigmoid(logit))),
    _geometric_tails,
    lambda logit: ops.call("exp", ops.call("neg", logit)),
    at_rank=lambda u, logit: _geometric((-u).log1p_().neg_(), logit),
)
POISSON = _summed(
    "Poisson",
    Recurrence(
        lambda rate: (-rate, lambda k: rate),
        lambda rate: (rate, rate.new_ones(())),
        lambda k, rate: _clipped(k, math.inf, lambda k: gamma_tails(rate.log(), k + 1)[::-1]),
    ),
    _counted(lambda k, rate: _times(k, rate.log()).sub_(rate).sub_(torch.lgamma(k + 1))),
    mean=lambda rate: rate,
    sampler=_sample_poisson,
)
BINOMIAL = _summed(
    "Binomial",
    Recurrence(
        _binomial_terms,
        lambda n, logit: (n * logit.sigmoid(), (-logit).sigmoid()),
        lambda k, n, logit: _clipped(k, n, lambda k: beta_tails(logit, k + 1, (n - k).clamp(min=1))[::-1]),
        finite=True,
        mirrored=True,
    ),
    _counted(lambda k, n, logit: _log_trials(k, n - k, logit).add_(_log_ways(k, n))),
    mean=lambda n, logit: ops.mul(n, ops.call("sigmoid", logit)),
    sampler=lambda generator, n, logit: torch.binomial(n.nan_to_num(), logit.sigmoid().nan_to_num(), generator),
)
NEGATIVE_BINOMIAL = _summed(
    "NegativeBinomial",
    Recurrence(
        _negative_binomial_terms,
        lambda r, logit: (r * logit.exp(), 1 + logit.exp()),
        lambda k, r, logit: _clipped(
            k, math.inf, lambda k: beta_tails(logit, k + 1, r.clamp(min=torch.finfo(r.dtype).tiny))[::-1]
        ),
        skewed=_negative_binomial_by_gamma,
    ),
    _negative_binomial_log_mass,
    mean=lambda r, logit: ops.mul(r, ops.call("exp", logit)),
    sampler=lambda generator, r, logit: _sample_poisson(generator, (sample_log_gamma(generator, r) + logit).exp()),
)
BETA_BINOMIAL = _summed(
    "BetaBinomial",
    Recurrence(
        _beta_binomial_terms, lambda n, a, b: (n * a / (a + b), b * (a + b + n) / ((a + b) * (a + b + 1))), finite=True
    ),
    _beta_binomial_log_mass,
    _beta_binomial_tails,
    mean=lambda n, a, b: ops.div(ops.mul(n, a), ops.add(a, b)),
)
