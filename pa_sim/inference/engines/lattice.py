"""Rank-1 lattices: point i of n is i * vector / n, modulo 1.

Under a uniform random shift each point is uniform, while together they stay far more even than random points.
Coordinates are 32-bit integers, which wrap around by themselves, so a shift is one addition on any device.
"""

import math
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pa_sim.scm.expressions.graph import CPU, REAL, Node, uploaded

SMALL_PRIMES = (2, 3, 5, 7, 11, 13)
FEW_COORDINATES = 2**12  # the host makes so few sooner than a device can be asked to
MOST_SEARCHED_DIMENSIONS = 64  # beyond these a random component is nearly as good as the best


@lru_cache(maxsize=1024)
def lattice_size(most: int) -> int:
    """The largest prime up to `most` that is one more than a product of small primes, so that its FFTs are quick."""
    for size in range(most, 2, -1):
        rest = size - 1
        for prime in SMALL_PRIMES:
            while rest % prime == 0:
                rest //= prime
        if rest == 1 and all(size % factor for factor in range(2, math.isqrt(size) + 1)):
            return size
    return min(max(most, 1), 2)


def outer_size(most: float) -> int:
    """Sizes for the rows come from a short ladder, so that their vectors are searched for only once."""
    return lattice_size(2 ** int(math.log2(max(most, 1))))


def inner_size(most: int) -> int:
    """Never a size of that ladder, or the rows' shifts would map the inner lattice onto itself."""
    size = lattice_size(max(most, 5))
    return lattice_size(size - 1) if size in (outer_size(size), outer_size(2 * size)) else size


def lattice(size: int, dimensions: int, device: torch.device, start: int = 0, stop: int | None = None) -> Tensor:
    """Points `start` to `stop` of the lattice with `size` points, in shape (dimensions, points)."""
    stop = size if stop is None else stop
    maker = CPU if (stop - start) * dimensions <= FEW_COORDINATES else device
    index = torch.arange(start, stop, dtype=REAL, device=maker)
    points = torch.outer(uploaded(_vector(size, dimensions) / size, maker), index).frac_().sub_(0.5).mul_(2.0**32)
    return points.clamp_(max=2**31 - 1).to(torch.int32).to(device, non_blocking=True)


class Noise:
    """The leaves that lattice points stand for. The `ranked` ones are uniform, and the rest are standard normal."""

    def __init__(self, leaves: Sequence[Node], ranked: Collection[Node] = ()) -> None:
        self.leaves = sorted(leaves, key=ranked.__contains__)
        self.ranked = frozenset(ranked)
        self.sizes = [leaf.size for leaf in self.leaves]
        self.starts = dict(zip(self.leaves, accumulate(self.sizes, initial=0), strict=False))
        self.dimensions, self._normal = sum(self.sizes), sum(leaf.size for leaf in leaves if leaf not in ranked)

    def at(self, points: Tensor, spread: Tensor | None = None, real: torch.dtype = REAL) -> Tensor:
        """The noise at points in shape (dimensions, ...). It is all normal, with sd `spread`, if that is given.

        A lattice does best on a periodic integrand. Widened noise gives one, and other noise is folded to make one.
        """
        noise, inside = points.to(real), 1 - max(2 * torch.finfo(real).eps, 2.0**-32)
        if spread is not None:
            return noise.mul_(inside / 2**31).erfinv_().mul_(spread.to(real) * math.sqrt(2))
        noise.abs_()[: self._normal].sub_(2**30).mul_(inside / 2**30).erfinv_().mul_(math.sqrt(2))
        noise[self._normal :].mul_(inside / 2**31).add_((1 - inside) / 2)
        return noise

    def median(self, leaf: Node) -> float:
        return 0.0 if self.starts[leaf] < self._normal else 0.5

    def normal(self, noise: Tensor) -> Tensor:
        """The same noise, with its ranked part made normal in place."""
        noise[self._normal :].mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))
        return noise

    def by_leaf(self, noise: Tensor) -> dict[Node, Tensor]:
        """Noise in shape (dimensions, *batch), as each leaf's value."""
        parts = zip(self.leaves, noise.split(self.sizes), strict=True) if self.leaves else ()
        return {leaf: part.movedim(0, -1).reshape(*noise.shape[1:], *leaf.shape) for leaf, part in parts}

    def within(self, masks: Sequence[int]) -> NDArray[np.bool_]:
        """In shape (masks, dimensions): whether the dimension's leaf is in the mask."""
        table = np.array([[bool(leaf.mask & mask) for leaf in self.leaves] for mask in masks], dtype=bool)
        return np.repeat(table, self.sizes, axis=1)


def log_prior_ratio(noise: Tensor, spread: Tensor) -> Tensor:
    """For each coordinate that was drawn with sd `spread`, the log of the prior's density over that one."""
    spread = spread.to(noise.dtype)
    return torch.addcmul(spread.log(), noise.square(), (spread**-2 - 1) / 2)


@lru_cache(maxsize=256)
def _vector(size: int, dimensions: int) -> NDArray[np.int64]:
    """Each component in turn minimises the worst-case error, by the FFT search of Nuyens and Cools (2006)."""
    vector = np.random.default_rng(0).integers(1, max(size, 2), dimensions)
    if size > 3:
        powers = _powers(size)[: size // 2]  # the other half mirrors these
        kernel = 2 * math.pi**2 * ((powers / size - 0.5) ** 2 - 1 / 12)
        spectrum, product = np.fft.rfft(kernel), np.ones(len(powers))
        searched = min(dimensions, MOST_SEARCHED_DIMENSIONS)
        for dimension in range(searched):
            errors = np.fft.irfft(spectrum * np.fft.rfft(product).conj(), len(powers))
            best = int(np.argmax(errors <= errors.min() + 1e-9 * np.abs(errors).max()))  # ties go the same way anywhere
            vector[dimension] = powers[best]
            product *= 1 + min(0.25, 1 / searched) * np.roll(kernel, -best)
    return vector


def _powers(size: int) -> NDArray[np.int64]:
    """The powers of a primitive root of the prime `size`."""
    factors = [prime for prime in SMALL_PRIMES if (size - 1) % prime == 0]
    root = next(g for g in range(2, size) if all(pow(g, (size - 1) // factor, size) != 1 for factor in factors))
    powers = np.ones(1, dtype=np.int64)
    while len(powers) < size // 2:
        powers = np.concatenate([powers, powers * pow(root, len(powers), size) % size])
    return powers
