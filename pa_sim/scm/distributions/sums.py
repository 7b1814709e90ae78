"""The quantiles and tails of a law on the integers, by summing its mass function."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from pa_sim.errors import Error
from pa_sim.scm.distributions.batches import (
    FEWEST_TO_DROP,
    any_in_row,
    count_below,
    grid,
    in_rows,
    iterated,
    most_cells,
    patched,
)
from pa_sim.scm.distributions.special import Tails, log_one_minus_exp, normal_cdf, normal_quantile
from pa_sim.scm.expressions.graph import Node, union
from pa_sim.scm.expressions.intervals import ranges

Function = Callable[..., Tensor]

SURE_NOISE, FAR_NOISE = 6.5, 5.0  # beyond these, a running sum of probabilities has too few digits left in each dtype
MOST_LOOPED_TERMS = 512  # at a nanosecond a term, a longer loop is no quicker than a search
MOST_FLOAT32_TERMS = 40  # the first term of a longer sum is so small that its log has lost a digit
FEW_TERMS = 16  # these cost about as much as checking a sum and mending the elements that it leaves
SPARE_TERMS = 100  # in a table for the few elements that a loop leaves, which then reaches about 20 sds
MOST_TERMS = 2**22  # so that a law with an endless tail is refused, and does not hang
MOST_BARE_TERMS = 2**16  # of a mass function of which nothing is known, and which may never add up to 1
NEGLIGIBLE = 1e-17  # below float64's rounding of the sum


class Recurrence(NamedTuple):
    """A law on 0, 1, 2, ..., by functions of its parameters.

    `terms` gives log p(0), and a function from k to k p(k) / p(k - 1). `moments` gives the mean, and the variance over
    the mean. `tails` are for a law of Panjer's class, in which those two fix every cumulant. A `finite` law has its
    largest value as its first parameter, and a `mirrored` one counts down from there if its last changes sign.
    `skewed` takes noise, and gives a number that rounds to the quantile but for an error, and a bound on that.
    """

    terms: Callable[..., tuple[Tensor, Function]]
    moments: Callable[..., tuple[Tensor, Tensor]]
    tails: Callable[..., Tails] | None = None
    finite: bool = False
    mirrored: bool = False
    skewed: Callable[..., tuple[Tensor, Tensor]] | None = None

    def quantile(self, ranked: bool, x: Tensor, *given: Tensor, enough: int = 0) -> Tensor:
        """At noise `x`, or at a uniform if `ranked`. `enough` terms, if known, settle every element in float32."""
        if self.mirrored:  # counting whichever outcome is rarer keeps a sum short, and its first term large
            flip = given[-1].clone().gt_(0)
            sign, law = 1 - 2 * flip, self._replace(mirrored=False)
            x = torch.addcmul(flip, sign, x) if ranked else sign * x
            count = law.quantile(ranked, x, *given[:-1], sign * given[-1], enough=enough)
            return torch.addcmul(flip * given[0], sign, count)
        if enough and x.dtype is torch.float32:
            log_first, ratio = self.terms(*given)
            count = _summed(x, log_first, ratio, enough)[0].add_(log_first, alpha=0)  # which passes a NaN on
        else:
            count = self._checked(ranked, x, *given)
        return count.clamp_(max=given[0]) if self.finite else count

    def for_draw(self, draw: Node) -> Function | None:
        """The value at a rank with no checks, and so no wait, if the parameters' ranges show how long a sum can be."""
        if draw.mask & union(draw.graph.cases) or self.tails is None:
            return None
        ends = tuple((float(low.min()), float(high.max())) for low, high in ranges(draw.inputs[1:], {}))
        return partial(self.quantile, True, enough=enough) if (enough := _enough_terms(self, ends)) else None

    def _checked(self, ranked: bool, x: Tensor, *given: Tensor) -> Tensor:
        """Each way is slower than the last, and gets what that leaves."""
        if (terms := self._length(*given)) <= MOST_FLOAT32_TERMS or self.tails is None:
            return self._looped(ranked, x, *given, terms=terms)
        dtype = x.dtype
        if terms > MOST_LOOPED_TERMS:  # float32 would round too many large counts onto a step
            x, given = x.double(), tuple(part.double() for part in given)
        count, unsure = self._expanded(normal_quantile(x) if ranked else x, *given)
        if self.skewed:  # its many small counts need few terms, however large the mean is
            is_small = count < FEW_TERMS / 2
            count = patched(count, unsure & is_small, partial(self._looped, ranked, terms=FEW_TERMS), x, *given)
            unsure &= ~is_small
        return patched(count, unsure, partial(self._looped, ranked), x, *given).to(dtype)

    def _length(self, *given: Tensor) -> int:
        """How many terms settle nearly every element, judged by a few."""
        few = torch.stack(torch.broadcast_tensors(*(part[(slice(64),) * min(part.ndim, 2)] for part in given))).cpu()
        mean, dispersion = self.moments(*few)
        reach = torch.add(mean + 2, (mean * dispersion).sqrt(), alpha=4.5).nan_to_num_(0.0)
        reach = (reach.minimum(few[0]) if self.finite else reach).clamp_(max=2 * MOST_LOOPED_TERMS)
        return int(reach.pow_(4).mean().nan_to_num() ** 0.25 + 0.5) + 1

    def _expanded(self, z: Tensor, *given: Tensor) -> tuple[Tensor, Tensor]:
        """Cornish and Fisher's expansion with Sheppard's correction, and where it is too near a step to be sure."""
        mean, dispersion = self.moments(*given)
        variance, third, square = mean * dispersion, 2 * dispersion - 1, z * z
        sd = variance.sqrt()
        cubic = square * ((third**2 - 3) / 144) + (3 - 7 * third**2) / 144
        x = mean + (square - 1) * (third / 6) + z * (sd + cubic / sd)
        # Giles (2016) bounds the Poisson's error by half of this. The others' is at most the cube of `third` more.
        error = (square + 1).square_().add_(3) * (third.clamp(min=1) ** 3 / (80 * variance))
        if self.skewed:
            other, own = self.skewed(z, *given)
            x, error = torch.where((own < error) | (error > 0.1), other, x), torch.fmin(own, error)
        error = error.add_(x.abs() + mean + sd, alpha=8 * torch.finfo(z.dtype).eps)
        count = x.clamp_(min=0).round()
        return count, ~((x - count).abs_().add_(error) < 0.5) | (error > 0.1)

    def _looped(self, ranked: bool, x: Tensor, *given: Tensor, terms: int | None = None) -> Tensor:
        terms, dtype = terms or self._length(*given), x.dtype
        if terms > MOST_FLOAT32_TERMS:
            x, given = x.double(), tuple(part.double() for part in given)
        log_first, ratio = self.terms(*given)
        least, furthest = (-600, SURE_NOISE) if x.dtype is torch.float64 else (-MOST_FLOAT32_TERMS / 2, FAR_NOISE)
        is_worth_it = terms <= (MOST_LOOPED_TERMS if x.numel() > FEWEST_TO_DROP else MOST_FLOAT32_TERMS)
        count, lack = _summed(x if ranked else normal_cdf(x), log_first, ratio, terms if is_worth_it else 0)
        # An element is settled if its sum arrived and kept its digits. The comparisons are false of a NaN.
        settled = lack.le_(0).mul_(torch.gt(log_first.expand_as(lack), least, out=torch.empty_like(lack)))
        if not ranked:
            settled.mul_(x.abs().lt_(furthest))

        def rest(x: Tensor, *given: Tensor) -> Tensor:
            x, *rows = in_rows(1, *(part.double() for part in (x, *given)))[1]
            return self._far(2 * terms, normal_quantile(x) if ranked else x, *rows)[:, 0]

        return (count if settled.numel() and settled.amin() else patched(count, settled == 0, rest, x, *given)).to(
            dtype
        )

    def _far(self, terms: int, z: Tensor, *given: Tensor) -> Tensor:
        def log_masses(k: Tensor, before: Tensor | float, *given: Tensor) -> Tensor:
            log_first, ratio = self.terms(*given)
            return torch.where(k == 0, log_first, (ratio(k) / k).log_()).cumsum_(1) + before

        def guessed(z: Tensor, *given: Tensor) -> Tensor:
            mean, guess = self.moments(*given)[0], self._expanded(z, *given)[0].nan_to_num(0.0, 0.0, 0.0).clamp(min=0)
            is_endless = (mean == math.inf) | ((z == math.inf) & (mean != 0))  # as at the corners of a range
            return searched(self.tails, z, guess.masked_fill(is_endless, math.inf), *given)  # type: ignore[arg-type]

        if self.tails is None:
            return walked(log_masses, z, 0, terms, MOST_TERMS, *given).masked_fill(z == math.inf, math.inf)
        is_shared = len(z) > 64 and all(len(part) == 1 for part in given)  # then one long table serves every element
        size = 8 * MOST_LOOPED_TERMS if is_shared else terms + SPARE_TERMS
        if not is_shared and (terms > 2 * MOST_LOOPED_TERMS or size * z.numel() > most_cells(z)):
            return guessed(z, *given)
        count = _from_table(log_masses(grid(0, size, z), 0.0, *given).exp_(), z)
        return patched(count, any_in_row(count.isnan()), guessed, z, *given)


def _summed(rank: Tensor, log_first: Tensor, ratio: Function, terms: int) -> tuple[Tensor, Tensor]:
    """How many of the first sums fall short of `rank`, and what the next one lacks, as a multiple of its last term."""
    lack = (rank / log_first.exp()).sub_(1)  # in that form it takes one pass to update
    count, short = torch.zeros_like(lack), torch.empty_like(lack)
    less_one = torch.full_like(lack, -1.0)  # torch is slow if two operands are broadcast
    for k in range(1, terms + 1):
        count += torch.gt(lack, 0, out=short)
        torch.addcdiv(less_one, lack, ratio(k), value=k, out=lack)
    return count, lack


@lru_cache(maxsize=1024)
def _enough_terms(law: Recurrence, ends: tuple[tuple[float, float], ...]) -> int:
    """The most that a float32 rank gives between these ends of the parameters, or 0 if checking would be quicker."""
    if law.mirrored:
        low, high = ends[-1]
        ends = (*ends[:-1], (min(low, -high), min(-low, high, 0.0)))
    given = torch.tensor([*product(*ends)], dtype=torch.float64, device="cpu").T[..., None]
    if not (law.terms(*given)[0] > -MOST_FLOAT32_TERMS / 2).all():
        return 0
    tops = law._checked(True, torch.full_like(given[0], 1 - 2**-24), *given)
    least, most = map(float, tops.aminmax())
    return max(int(most), 1) if most <= min(least + FEW_TERMS, MOST_FLOAT32_TERMS) else 0


def _from_table(masses: Tensor, z: Tensor) -> Tensor:
    """The quantile from the masses along the free axis, summed from the top far up. It is NaN if they are too few."""
    is_low, below = z < FAR_NOISE, masses.cumsum(1)
    tail = normal_cdf(torch.where(is_low, z, -z))
    count = torch.where(is_low, count_below(below, tail), count_below(-masses.flip(1).cumsum(1).flip(1)[:, 1:], -tail))
    is_whole = (below[:, -1:] > 0.5) & (masses[:, -1:] < 1e-11 * tail)
    return count.masked_fill_(~((tail > 1e-290) & torch.where(is_low, below[:, -1:] >= tail, is_whole)), math.nan)


def walked(log_masses: Function, z: Tensor, start: int, block: int, most: int, *given: Tensor) -> Tensor:
    """The quantile of a batch in rows, by adding up blocks of masses. It is NaN where `most` terms are too few.

    `log_masses` takes a block of counts, the log mass just before it, and the parameters.
    """
    reached, rank = start, normal_cdf(z).clamp_(min=torch.finfo(z.dtype).tiny)

    def step(turn: int, count: Tensor, total: Tensor, before: Tensor, rank: Tensor, *given: Tensor) -> list[Tensor]:
        nonlocal reached
        size = min(max(min(block << min(turn, 20), most_cells(z) // total.numel()), 8), start + most - reached)
        logs = log_masses(grid(reached, size, z), before, *given)
        reached += size
        sums = logs.exp().cumsum(1) + total
        # Rounding can leave the whole sum a little short of a rank, which then belongs to the last count with mass.
        spent = (sums[:, -1:] > 1 - 1e-5) & (logs[:, -1:] < math.log(NEGLIGIBLE)) | sums[:, -1:].isnan()
        target = torch.where(spent, rank.minimum(sums[:, -1:]), rank)
        short = sums[:, -1:] < target
        count = count + count_below(sums, target) + 0 * sums[:, -1:]  # which is NaN for an invalid parameter
        if reached - start >= most:
            count, short = count.masked_fill(short, math.nan), torch.zeros_like(short)
        return [short, count, sums[:, -1:], logs[:, -1:], torch.where(short, rank, -1.0)]

    if not most:
        return torch.full_like(z, math.nan)
    nothing = z.new_zeros((1,) * z.ndim) if all(len(part) == 1 for part in given) else torch.zeros_like(z)
    return iterated(step, [rank * 0 + start, nothing, nothing, rank], given, MOST_TERMS)


def searched(tails: Callable[..., Tails], z: Tensor, guess: Tensor, *given: Tensor) -> Tensor:
    """The least k >= 0 with P(X <= k) >= Phi(z). Strides double away from a finite `guess` to a bracket, then halve."""

    def step(
        turn: int, high: Tensor, low: Tensor, k: Tensor, z: Tensor, target: Tensor, *given: Tensor
    ) -> list[Tensor]:
        below, above = tails(k, *given)
        enough, open_ = ~torch.where(z < 0, below < target, above > target), high - low > 1
        low, high = torch.where(enough | ~open_, low, k), torch.where(enough & open_, k, high)
        middle = ((low + high) / 2).floor()
        k = torch.where(enough, torch.maximum(k - 2.0**turn, middle), torch.minimum(k + 2.0**turn, middle))
        return [high - low > 1, high, low, k]

    z = z.nan_to_num(0.0, 0.0, -1e3)
    target = torch.special.log_ndtr(-z.abs().clamp(max=1e3))
    ends = [torch.full_like(z, math.inf), torch.full_like(z, -1.0).masked_fill_(guess == math.inf, math.inf)]
    return iterated(step, [*ends, guess.expand_as(z)], [z, target, *given], 128)  # enough for any count below 2**53


def summed_quantile(log_mass: Function, start: int, z: Tensor, *given: Tensor) -> Tensor:
    """The quantile of a law with no mass below `start`."""
    lead, (x, *rows) = in_rows(2, *(part.double() if part.is_floating_point() else part for part in (z, *given)))
    count = walked(lambda k, _, *rows: log_mass(k, *rows), x, start, 8, MOST_BARE_TERMS, *rows)
    return count.reshape(*lead, *x.shape[2:]).to(z.dtype)


def summed_tails(log_mass: Function, start: int, k: Tensor, *given: Tensor) -> Tails:
    """The tails of a law with no mass below `start`."""
    lead, (k, *given) = in_rows(2, k.floor(), *given)  # type: ignore[assignment]
    below = _log_sum(log_mass, k.new_full((1,) * k.ndim, start), k, -1e-5, *given).clamp(max=0.0)
    above = log_one_minus_exp(below)

    def upward(k: Tensor, rough: Tensor, *given: Tensor) -> Tensor:
        rough, first = rough.expand_as(k), k.nan_to_num(0.0, 0.0, 0.0) + 1
        # A tail that is too heavy for so few terms is large enough for the difference from 1 to serve.
        own = _log_sum(log_mass, first, first + 2**14, -math.inf, *given).masked_fill(k == math.inf, -math.inf)
        unfinished = log_mass(first + 2**14, *given) > own + math.log(1e-12)
        return torch.where(unfinished | ((own.exp() - rough.exp()).abs() > 1e-5), own.maximum(rough), own)

    above = patched(above, any_in_row(above < math.log(1e-3)), upward, k, above, *given)
    below = torch.where(above < below, log_one_minus_exp(above), below)
    return below.reshape(*lead, *k.shape[2:]), above.reshape(*lead, *k.shape[2:])


def _log_sum(log_mass: Function, first: Tensor, last: Tensor, least: float, *given: Tensor) -> Tensor:
    """The log of the mass from `first` to `last`. Once that is over `least`, terms that add nothing end it."""
    done = 0

    def step(turn: int, total: Tensor, first: Tensor, last: Tensor, *given: Tensor) -> list[Tensor]:
        nonlocal done
        size = max(min(16 << min(turn, 20), most_cells(last) // total.numel()), 8)
        k, done = first + grid(done, size, last), done + size
        if done > 2 * MOST_TERMS:
            raise Error(
                f"A count is over {MOST_TERMS:,}, which is the limit for a law that has to be summed term by term."
            )
        added = torch.where(k <= last, log_mass(k, *given), -math.inf).logsumexp(1, keepdim=True)
        total = total.logaddexp(added)
        faded = ~(added > total + math.log(NEGLIGIBLE)) & ~(total < least)
        return [(k[:, -1:] < last) & ~faded, total]

    return iterated(step, [torch.full_like(last, -math.inf)], [first, last, *given], MOST_TERMS)
