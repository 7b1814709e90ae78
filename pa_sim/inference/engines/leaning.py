"""Free noise that leans towards the evidence, in each row as far as that row needs.

Where blocked noise makes the evidence unlikely, the free noise that explains it lies in a tail which draws from the
prior would miss. Weights make up for any move, so a few looks along one line are enough to choose it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from pa_sim.inference.engines.lattice import Noise
from pa_sim.inference.engines.links import find_link
from pa_sim.scm.expressions.graph import CPU, REAL, Node
from pa_sim.scm.expressions.program import Program
from pa_sim.scm.expressions.trials import trial_noise

SPACING = 1.25  # of the looks, in sds of the noise
FEWEST_A_SIDE, MOST_A_SIDE, DRAWS_PER_LOOK_A_SIDE = 3, 12, 6
# The looks can miss a second mode. So the variance along the line grows by this much of the squared shift, which
# keeps the density above a fifth of the prior's, over the new sd, everywhere.
STRETCH = 1 / 3
TRIAL_ROWS, MOST_TRIAL_NUMBERS = 2048, 2**22


def looks(draws: int) -> int:
    """How many go with so many free draws in each group. More reach further."""
    return 2 * min(max(draws // DRAWS_PER_LOOK_A_SIDE, FEWEST_A_SIDE), MOST_A_SIDE) + 1


def steepest(log_weight: Node, noise: Noise) -> Tensor:
    """For each dimension of `noise`, its covariance with the index of `log_weight`."""
    slopes = log_weight.graph.once(_slopes, log_weight)
    return torch.cat([slopes.get(leaf, torch.zeros(leaf.size, dtype=REAL, device=CPU)) for leaf in noise.leaves])


def _slopes(log_weight: Node) -> dict[Node, Tensor]:
    program = Program([index := find_link(log_weight).predictor])
    noise = trial_noise([index], rows := min(TRIAL_ROWS, MOST_TRIAL_NUMBERS // program.width + 2))
    values = program(noise, CPU)[0].expand(rows, 1)
    values = (values - values.mean()) / values.std() / rows
    return {leaf: (z.reshape(len(z), -1) * values).sum(0).nan_to_num_(0.0, 0.0, 0.0) for leaf, z in noise.items()}


class Lean(NamedTuple):
    """A `shift` along a `unit` vector. Noise is in shape (dimensions, draws, levels, cases, rows), or broadcasts."""

    unit: Tensor
    shift: Tensor

    @classmethod
    def towards(cls, log_weight: Callable[[Tensor], Tensor], direction: Tensor, looks: int) -> Self:
        """To the posterior's mean on the line of `direction`."""
        unit = direction / direction.norm(dim=0).clamp_(min=1e-20)
        steps = SPACING * (torch.arange(looks, dtype=unit.dtype, device=unit.device).view(-1, 1, 1, 1) - looks // 2)
        log_posterior = log_weight(unit * steps).nan_to_num(-math.inf, -math.inf) - steps.square() / 2
        return cls(unit, (log_posterior.softmax(0) * steps).sum(0).nan_to_num_(0.0))

    def moved(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Normal noise after the move, and the log weight that makes up for it."""
        before, sd = self._along(noise), self._sd
        move = (after := torch.addcmul(self.shift, before, sd)) - before
        return torch.addcmul(noise, self.unit, move), torch.addcmul(sd.log(), move, after + before, value=-0.5)

    def origin(self, noise: Tensor) -> Tensor:
        """What would move to `noise`."""
        return noise + self.unit * (((after := self._along(noise)) - self.shift) / self._sd - after)

    @property
    def _sd(self) -> Tensor:
        return (1 + STRETCH * self.shift.square()).sqrt_()

    def _along(self, noise: Tensor) -> Tensor:
        return torch.einsum("d...,d...->...", noise, self.unit)
