"""Metropolis proposals for particles in shape (rows, dimensions, particles), fitted to some of them, the *guides*.

Each takes a step size for each row, its *reach*. It returns the proposals, and the log of their chance back over their
chance forth.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from pa_sim.inference.effort import Effort
from pa_sim.inference.engines.tails import FAR_SPREAD, far_noise

Move = Callable[[Tensor, Tensor, Tensor, Effort], tuple[Tensor, Tensor]]

INFLATION = 1.1  # of fitted sds, since a proposal that is too narrow does more harm than one too wide
GUIDES_PER_DIMENSION = 8  # with fewer, a fitted correlation is more noise than help
MOST_CORRELATED = 128  # dimensions, beyond which a Cholesky factor costs more than the model
LENGTH_RANGE = 1.0  # in the log of a step's length, so that some steps suit a target that has just narrowed
BINS = 16  # with equal counts of guides: four each at the least, so that a bin's height is good to a half
FAR_SHARE = 0.2  # of moves in one coordinate, which is how a lost mode is found again


def moves_for(dimensions: int, guides: int) -> list[Move]:
    """The moves that take turns."""
    is_small = dimensions <= guides / GUIDES_PER_DIMENSION
    own = partial(_about_a_normal, correlated=is_small and dimensions > 1, pooled=False)
    if is_small:
        return [own, _in_one_coordinate]
    # Rows seldom differ much in shape, and together they have guides enough to show it.
    pooled = partial(_about_a_normal, correlated=dimensions <= MOST_CORRELATED, pooled=True)
    return [pooled, own, pooled, _in_one_coordinate]


def _about_a_normal(
    noise: Tensor, guides: Tensor, reach: Tensor, effort: Effort, *, correlated: bool, pooled: bool
) -> tuple[Tensor, Tensor]:
    """A Crank-Nicolson step about a normal law. A long one is a fresh draw, and a short one a random walk."""
    centre = guides.mean(2, keepdim=True)
    deviations = (guides - centre).transpose(0, 1).flatten(1)[None] if pooled else guides - centre
    deviations = deviations * (INFLATION / math.sqrt(deviations.shape[2]))
    variances = deviations.square().sum(2, keepdim=True) + 1e-24
    if correlated:
        factor = torch.linalg.cholesky_ex(deviations @ deviations.mT + torch.diag_embed(1e-9 * variances[..., 0]))[0]
        white = torch.linalg.inv_ex(factor)[0] @ (noise - centre)
    else:
        white = (noise - centre).div_(factor := variances.sqrt())
    fresh = effort.rough_uniform(len(noise), 1, noise.shape[2]).mul_(-LENGTH_RANGE).exp_().mul_(reach).clamp_(max=1.0)
    moved = effort.normal(*noise.shape).mul_(fresh).addcmul_((1 - fresh.square()).sqrt_(), white)
    proposal = (factor @ moved if correlated else factor * moved).add_(centre)
    return proposal, (moved.square_() - white.square_()).sum(1, keepdim=True) / 2


def _in_one_coordinate(noise: Tensor, guides: Tensor, _: Tensor, effort: Effort) -> tuple[Tensor, Tensor]:
    """A fresh draw from a histogram of the guides, which crosses between modes, or from far wider than the prior."""
    coordinate = (effort.rough_uniform(len(noise), 1, 1) * noise.shape[1]).long()
    own, ordered = torch.take_along_dim(noise, coordinate, 1), torch.take_along_dim(guides, coordinate, 1).sort()[0]
    edges = ordered[..., torch.linspace(0, guides.shape[2] - 1, BINS + 1, device=noise.device).long()]
    edges = edges + 1e-13 * torch.arange(BINS + 1, device=noise.device)  # copies of a guide would make an empty bin
    widths = edges.diff()
    heights = pad((1 - FAR_SHARE) / BINS / widths, (1, 1))

    def log_density(z: Tensor) -> Tensor:
        exponent = z.square().mul_(-0.5)
        far = exponent.exp().add_((exponent / FAR_SPREAD**2).exp_(), alpha=1 / FAR_SPREAD)
        near = heights.gather(2, torch.searchsorted(edges, z))
        return near.add_(far, alpha=FAR_SHARE / 2 / math.sqrt(2 * math.pi)).log_()

    kind, place = effort.rough_uniform(2, *own.shape)
    bins = place.mul_(BINS).long()
    near = torch.addcmul(edges.gather(2, bins), widths.gather(2, bins), place.frac_())
    new = torch.where(kind < FAR_SHARE, far_noise(effort, 0.5, *own.shape), near)
    return noise.scatter(1, coordinate.expand(own.shape), new), log_density(own) - log_density(new)
