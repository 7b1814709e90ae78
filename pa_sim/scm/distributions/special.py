"""Special functions that torch lacks, in log space and accurate in both tails."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

Tails = tuple[Tensor, Tensor]  # log P(X <= x) and log P(X > x)
Result = TypeVar("Result", Tensor, Tails)

SMALLEST = 1e-290  # below this, torch's incomplete gamma function loses digits
LOG_HALF = math.log(0.5)
LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
FEW_ELEMENTS = 2**10
MOST_FRACTION_TERMS = 20_000  # a ceiling only: the terms needed grow as the root of the shape


def inside_unit(x: Tensor) -> Tensor:
    """`x`, kept in place from 0 and from 1."""
    limits = torch.finfo(x.dtype)
    return x.clamp_(limits.tiny, 1 - limits.eps / 2)


def normal_cdf(z: Tensor) -> Tensor:
    return (z * -math.sqrt(0.5)).erfc_().mul_(0.5)


def normal_quantile(u: Tensor) -> Tensor:
    """In float32 it is right only to that precision in probability, and six times as quick."""
    if u.dtype is torch.float64:
        return torch.special.ndtri(u)  # type: ignore[no-any-return]
    return (2 * u).sub_(1).erfinv_().mul_(math.sqrt(2))


def normal_log_density(x: Tensor) -> Tensor:
    return torch.addcmul(x.new_full((), -LOG_ROOT_TWO_PI), x, x, value=-0.5)


def normal_tails(z: Tensor) -> Tails:
    return torch.special.log_ndtr(z), torch.special.log_ndtr(-z)


def log_one_minus_exp(x: Tensor) -> Tensor:
    return torch.where(x > LOG_HALF, torch.log(-torch.expm1(x)), torch.log1p(-torch.exp(x)))


def normal_score(below: Tensor, above: Tensor) -> Tensor:
    """The standard normal value with these log tails."""
    small = torch.minimum(below, above)
    depth = (-2 * small).clamp(min=1.0)
    far = torch.sqrt(depth - torch.log(2 * math.pi * depth))
    for _ in range(2):  # the tail's asymptotic series, solved by iteration, for where exp underflows
        far = torch.sqrt(depth - 2 * (LOG_ROOT_TWO_PI + far.log() - torch.log1p(3 / far**4 - 1 / far**2)))
    distance = torch.where(
        small > math.log(torch.finfo(small.dtype).tiny) + 8,
        -torch.special.ndtri(small.exp()),
        far.nan_to_num(math.inf, math.inf),
    )
    return torch.where(below < above, -distance, distance)


def log_mass_between(low: Tails, high: Tails) -> Tensor:
    """log P(low < X <= high), from whichever tail keeps its digits."""
    left = high[0] < low[1]
    larger, smaller = torch.where(left, high[0], low[1]), torch.where(left, low[0], high[1])
    return torch.where(larger > smaller, larger + log_one_minus_exp(smaller - larger), -math.inf)


def truncated_normal(z: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Standard normal noise `z`, moved monotonically to follow the normal law cut to (low, high)."""
    start, end, own = normal_tails(low), normal_tails(high), normal_tails(z)
    mass = log_mass_between(start, end)
    inside = normal_score(torch.logaddexp(start[0], mass + own[0]), torch.logaddexp(end[1], mass + own[1]))
    return inside.clamp(low, high).nan_to_num(0.0, 0.0, 0.0)


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    return torch.lgamma(a) + torch.lgamma(b) - torch.lgamma(a + b)


def in_float64(function: Callable[..., Result]) -> Callable[..., Result]:
    """For a function of tensors whose terms cancel. It answers in the dtype of its first argument."""

    @wraps(function)
    def widened(*given: Tensor) -> Any:
        result, dtype = function(*(part.double() for part in given)), given[0].dtype
        return result.to(dtype) if isinstance(result, Tensor) else (result[0].to(dtype), result[1].to(dtype))

    return widened


@in_float64
def gamma_tails(log_x: Tensor, a: Tensor, log_whole: Tensor | None = None) -> Tails:
    """The log of the regularised incomplete gamma function, and of its complement. `log_whole` is lgamma(a)."""
    x = log_x.exp()
    left = x < a
    kernel = a * log_x - x - (torch.lgamma(a) if log_whole is None else log_whole)
    below = torch.special.gammainc(a, x)
    # The complement is as slow again, unless it is asked for at zero, and only a small one needs its own digits.
    is_small = below > 0.999
    above = torch.where(is_small, torch.special.gammaincc(a, torch.where(is_small, x, 0.0)), 1 - below)
    tiny = log_x < -600
    far_below = torch.where(left, kernel - torch.log(a - a * x / (a + 1)), 0.0)
    far_above = torch.where(x < math.inf, kernel - torch.log(x - a + 1), -math.inf)
    return (
        torch.where((below > SMALLEST) & ~tiny, below.log(), far_below),
        torch.where(tiny, log_one_minus_exp(far_below), torch.where(above > SMALLEST, above.log(), far_above)),
    )


@in_float64
def beta_tails(logit: Tensor, a: Tensor, b: Tensor, log_whole: Tensor | None = None) -> Tails:
    """The log of the regularised incomplete beta function, and of its complement. `log_whole` is log B(a, b)."""
    kernel = a * logsigmoid(logit) + b * logsigmoid(-logit) - (log_beta(a, b) if log_whole is None else log_whole)
    flip = logit > torch.log((a + 1) / (b + 1))  # the continued fraction converges on the near side of the mode
    logit, a, b = torch.where(flip, -logit, logit), torch.where(flip, b, a), torch.where(flip, a, b)
    near = (kernel + (_beta_fraction(logit.sigmoid(), a, b) / a).log()).clamp(max=0.0)
    rest = log_one_minus_exp(near)
    return torch.where(flip, rest, near), torch.where(flip, near, rest)


def _beta_fraction(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """1 / (1 + d1 / (1 + d2 / ...)) of DLMF 8.17.22, by the forward recurrence of its numerator and denominator."""
    both = a + b
    before = torch.ones((2, *x.shape), dtype=x.dtype, device=x.device) / (1 - both * x / (a + 1))
    last = torch.stack([before[0], torch.ones_like(x)])
    # Few elements are bound by launches, so their coefficients are found for several steps at once.
    at_once = 4 if x.numel() > FEW_ELEMENTS else 8
    m = torch.arange(at_once, dtype=x.dtype, device=x.device).view(-1, *[1] * x.ndim) + 1
    for _ in range(MOST_FRACTION_TERMS // at_once):
        middle = torch.add(a, m, alpha=2)
        scaled = x / middle
        even, odd = (b - m).mul_(m).mul_(scaled).div_(middle - 1), (a + m).mul_(both + m).mul_(scaled).div_(-1 - middle)
        for first, second in zip(even, odd, strict=True):
            older, before = last, torch.addcmul(last, first, before)
            last = torch.addcmul(before, second, last)
        before, last, m = before / last[1], last / last[1], m + at_once
        # A large value comes of cancellation, and never settles further than its own rounding error.
        size = last[0].abs()
        if not ((last[0] - older[0] / older[1]).abs_() > size * (1e-13 + 1e-14 * size)).any():
            break
    return last[0]
