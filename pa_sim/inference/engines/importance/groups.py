"""The levels of a run, sorted so that those which one run of the model serves lie side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pa_sim.inference.engines.importance.features import Blocked
from pa_sim.inference.engines.importance.guesses import Guesses
from pa_sim.inference.engines.lattice import Noise
from pa_sim.inference.levels import Cut
from pa_sim.inference.shapley import RandomOrders
from pa_sim.terms import Array

NESTED, POOLED, UNWEIGHTED = range(3)


@dataclass(eq=False)
class Group:
    """Levels that differ only in what they block.

    Weights are normalised within each row of a `nested` level, and over all rows of a `pooled` one. An `unweighted`
    level blocks all the noise that the evidence bears on. Nested draws lean along `direction`, if there is one.
    """

    cut: Cut
    nested: range
    pooled: range
    unweighted: range
    guesses: Guesses | None = None
    direction: Tensor | None = None

    @property
    def levels(self) -> range:
        return range(self.nested.start, self.unweighted.stop)


class Levels:
    """`cuts` in sorted order, with those that reversed `orders` add. Level i of the caller's is at `places[i]`."""

    def __init__(self, cuts: Sequence[Cut], orders: RandomOrders | None) -> None:
        every, graphs = [*cuts, *(cuts[level] for level in (orders.reversed if orders else ()))], dict[object, int]()
        kinds = [POOLED if cut.pooled else NESTED for cut in every]
        kinds = [kind if cut.is_weighted else UNWEIGHTED for kind, cut in zip(kinds, every, strict=True)]
        kinds = [NESTED if orders and orders.varies(level) else kind for level, kind in enumerate(kinds)]
        keys = np.array([3 * graphs.setdefault(cut.graph, len(graphs)) for cut in every]) + kinds
        self._order: NDArray[np.intp] = keys.argsort(kind="stable")
        self.cuts, self.places, self.orders = [every[level] for level in self._order], self._order.argsort(), orders
        ends = np.searchsorted(keys[self._order], np.arange(3 * len(graphs) + 1)).tolist()
        parts = [range(*pair) for pair in pairwise(ends)]
        self.groups = [
            Group(self.cuts[ends[at]], parts[at], parts[at + 1], parts[at + 2]) for at in range(0, len(parts), 3)
        ]

    def blocked(self, noise: Noise, replicates: int) -> tuple[Blocked, Array | None]:
        """Each level's blocked noise and, with random orders, the matrix by which each replicate combines them."""
        if self.orders is None:
            return noise.within([cut.blocked for cut in self.cuts])[None], None
        blocked, matrices = self.orders.draw(replicates, noise.within)
        return blocked[:, self._order], matrices
