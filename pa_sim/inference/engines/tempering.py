"""A sequential Monte Carlo sampler (Del Moral, Doucet and Jasra, 2006) in noise space, with an *island* for each row.

Particles start far wider than the prior, so that modes in its tails are found, and are led to the target by weights,
resampling and Metropolis moves. An island has several groups of particles. The first, its *guides*, only choose the
temperatures and the proposals. Given those, the other groups are independent, and each estimates the evidence without
bias. So groups can be weighed like plain importance draws, whether or not the moves mix.
"""

import math
from dataclasses import replace
from functools import cached_property
from itertools import cycle
from typing import Any

import torch
from pyro.ops.stats import split_gelman_rubin
from torch import Tensor

from pa_sim.diagnostics import deferred_chain_statistics
from pa_sim.inference.answer import Unreliable
from pa_sim.inference.effort import DEFAULT_BUDGET, Effort
from pa_sim.inference.engines.filter import resample
from pa_sim.inference.engines.moves import Move, moves_for
from pa_sim.inference.engines.sampler import GROUPS, Known, Population, Sampler, some_rows
from pa_sim.inference.engines.tails import far_log_ratio, far_noise, far_share
from pa_sim.inference.levels import Cut
from pa_sim.inference.rewrites.shortcuts import prior_noise
from pa_sim.inference.rewrites.switches import stratified
from pa_sim.scm.expressions.graph import union, walk

# The first four lines were chosen for the least variance of the log evidence at a given cost, on the known models
# that need particles. That variance is then under 1 on each of them, and mostly under 0.5.
KEPT_ESS = 0.7  # the share of guides that stay effective at each step of heat
ACCEPTANCE, GAIN = 0.35, 4.0  # the share of moves to accept, and how fast the log of their reach follows a miss
FEWEST_PARTICLES, PARTICLES_PER_DIMENSION = 64, 4  # in a group
FEWEST_MOVES, DIMENSIONS_PER_MOVE = 4, 4  # in a sweep
MOST_PLANNED_DIMENSIONS = 48  # the first plan stops growing here, and is refined if it must be
STRIDES = [2 ** (k / 2) for k in range(-3, 8)]  # the steps of heat tried, by how far they move the median log weight
MOST_REACH = 3.0  # at which even the shortest step is a fresh draw
MOST_STEPS = 64  # times the root of the dimensions. In one, a step halves the width, so this goes past float64
SPARE_STEPS = 2  # in a row's cost, since the slowest of many rows takes about so many more than the pilot's did
MOST_ISLAND_WORK = 2**29  # in numbers computed, which take about a second. It grows with a budget above the default
MOST_REFINEMENT = 40  # times the first plan's cost, so that the pilots of a hopeless query end within seconds
LEAST_EFFECTIVE_GROUPS = 2 / 3  # as a share. With fewer, the sd of the log evidence is over 1, and a jackknife fails
FIRST_LATTICE_ROWS = 126  # seven a replicate: fewer hide what a lattice gains, and the next run is planned too large
PILOT_ROWS = 4  # which give R-hat 32 half chains
LONG_SWEEPS, SHORT_SWEEPS = 24, 8  # R-hat over the first passes only if a group forgets its past within the second
MOST_R_HAT = 1.1  # chains are short, so R-hat is often up to 1.05 by chance
FEWEST_SHARED = 32  # draws, since weighing so many groups leaves a negligible bias
DRAWS_FROM_STRATA = 4  # for each group. They add about a tenth to the variance of a stratum's share
GROUPS_FOR_A_DRAW = 8  # a chain over so many is seldom stuck if the variance of their log evidence is under 0.2


class Tempering(Sampler):
    """If a switch hides a sharp stratum, each stratum gets islands of its own, which their evidence then weighs."""

    method = "mcmc"
    unresolved_text = "for some blocked values, the particles never reached the evidence"
    first_rows = 64

    def __init__(self, cut: Cut, effort: Effort, *, averaging: bool) -> None:
        own, table = stratified(cut)
        super().__init__(own, effort, averaging=averaging, held=union(table))
        self.cut = replace(own, blocked=cut.blocked)
        self.first_rows = FIRST_LATTICE_ROWS if cut.mask & cut.blocked else self.first_rows
        self._table = {leaf: values.to(effort.device) for leaf, values in table.items()}
        self._strata = max(map(len, table.values()), default=1)
        planned = min(self.noise.dimensions, MOST_PLANNED_DIMENSIONS)
        self.size = max(FEWEST_PARTICLES, PARTICLES_PER_DIMENSION * planned)
        self.moves = FEWEST_MOVES + planned // DIMENSIONS_PER_MOVE
        first = self.size * self.moves
        self._most_cost, self._steps, self._effective = MOST_REFINEMENT * first, 0, list[float]()
        # A move takes about ten passes over the noise.
        work = (1 + GROUPS) * first * (sum(node.size for node in walk(self.roots)) + 10 * self.noise.dimensions)
        affordable = MOST_ISLAND_WORK * max(effort.budget / DEFAULT_BUDGET, 1) / work
        self._most_steps = min(MOST_STEPS * math.sqrt(max(self.noise.dimensions, 1)), affordable)

    @property
    def groups(self) -> int:
        """If the moves mix, then any particle is a draw, and there is no need to choose among groups."""
        return GROUPS if self.averaging else 1 if self._mixes and not self._table else GROUPS_FOR_A_DRAW

    @property
    def particles(self) -> int:
        return self._strata * (1 + self.groups) * self.size

    @property
    def cost(self) -> int:
        _ = self._pilot  # which counts the steps
        return self.particles * (1 + self.moves * (self._steps + SPARE_STEPS + self._last_sweeps))

    def refine(self, factor: float) -> bool:
        if factor < 1.5 or self.size * self.moves * factor > self._most_cost:
            return False
        moves = round(self.moves * factor ** (1 / 3))
        self.size, self.moves, self._effective = int(self.size * factor * self.moves / moves), moves, []
        return True

    def flaw(self) -> str | None:
        if sum(self._effective) < LEAST_EFFECTIVE_GROUPS * len(self._effective):
            return "independent groups of particles disagreed on the probability of the evidence"
        return None

    def diagnostics(self) -> dict[str, Any]:
        return {**self._pilot, "particles": self.size}

    def population(self, held: Known, rows: int) -> Population:
        islands = self._tempered(held, rows, self.groups)
        for _ in range(self._last_sweeps):
            islands.sweep()
        values = (islands.means if self.averaging else islands.values).unflatten(2, (-1, self.size))[:, :, 1:]
        values = values.unflatten(0, (rows, -1)).permute(3, 1, 4, 0, 2).flatten(1, 2)
        log_evidence = islands.log_evidence[:, 1:].unflatten(0, (rows, -1)).permute(2, 1, 0)
        if self.averaging and not self.cut.pooled:
            shares = log_evidence.logsumexp(1).softmax(0)
            self._effective += (1 / shares.square().sum(0) / GROUPS).nan_to_num(1.0).tolist()
        unresolved = ~islands.arrived.reshape(rows, -1).all(1)
        return Population(log_evidence.repeat_interleave(self.size, 1), values, unresolved)

    def cost_of_draws(self, rows: int) -> int:
        return self._islands_for(rows) * self.cost

    def choose(self, blocked: Known, rows: int) -> list[Tensor]:
        """If all rows have one target, they are resampled from the particles of shared islands."""
        if not self.cut.pooled:
            return super().choose(blocked, rows)
        parts = [self.population(*each) for each in self.chunks(some_rows(blocked, slice(1)), self._islands_for(rows))]
        log_weight = torch.cat([part.log_weight.masked_fill(part.unresolved, -math.inf) for part in parts], 2)
        log_weight = log_weight if self.groups > 1 else log_weight.where(log_weight == -math.inf, 0.0)
        shares = log_weight.logsumexp(1).flatten().softmax(0)
        is_uneven = shares.square().sum() * len(shares) > 2  # under half of the groups are effective
        log_weight = log_weight.movedim(2, 0).flatten()
        chosen = resample(log_weight.softmax(0).nan_to_num(1.0)[None], self.effort, rows)[0]
        chosen = chosen[self.effort.uniform(rows).argsort()]
        values = torch.cat([part.values.movedim(2, 0).flatten(0, 2) for part in parts])
        return [values[chosen], log_weight[chosen], is_uneven.to(values.dtype).expand(rows)]

    @property
    def _mixes(self) -> bool:
        return bool(self._pilot.get("r_hat", math.inf) <= MOST_R_HAT)

    @property
    def _last_sweeps(self) -> int:
        """A draw that relies on mixing must forget its ancestors, and all the more if their other heirs are drawn."""
        if self.averaging:
            return 0
        return 1 if not self._mixes else LONG_SWEEPS if self.cut.pooled else SHORT_SWEEPS

    def _islands_for(self, draws: int) -> int:
        """Draws from one group are independent only if the moves mix, and they share its error in the strata's odds."""
        each = 1 if not self._mixes else DRAWS_FROM_STRATA if self._table else self.size
        return -(-max(draws, FEWEST_SHARED) // (each * self.groups)) if self.cut.pooled else draws

    def _tempered(self, held: Known, rows: int, groups: int) -> "Islands":
        """An island for each row and stratum, in that order, led to the target. A sweep follows each step of heat."""
        order, steps = torch.arange(rows * self._strata, device=self.effort.device), 0
        states = {leaf: values[order % self._strata, None] for leaf, values in self._table.items()}
        islands = Islands(self, some_rows(held, order // self._strata) | states, len(order), 1 + groups)
        while steps < self._most_steps and not islands.arrived.all():
            islands.heat_up()
            islands.sweep()
            steps += 1
        self._steps = max(self._steps, steps)
        return islands

    @cached_property
    def _pilot(self) -> dict[str, Any]:
        """Split R-hat on a few blocked draws, each with its island's groups as chains.

        Every blocked draw has its own target, so chains are compared only within one. A chain's draws are its group's
        means, sweep by sweep, of the last wanted value and of the log density.
        """
        rows, leaves = max(PILOT_ROWS // self._strata, 1), self.cut.fault.graph.leaves(union(self.held))
        islands, series = self._tempered(self.held_at(prior_noise(leaves, self.effort, rows)), rows, GROUPS), []
        if not islands.arrived.any():
            raise Unreliable("the particles did not reach the evidence in the time that the budget allows")
        for _ in range(SHORT_SWEEPS if self.averaging else LONG_SWEEPS):  # for a mean, R-hat decides nothing
            islands.sweep()
            watched = torch.cat([islands.values[:, -1:], islands.energy + islands.log_start], 1)
            series.append(watched.unflatten(2, (-1, self.size)).mean(3))
        is_alive = islands.arrived & (islands.log_evidence > -math.inf).all(1)
        if not (chains := torch.stack(series).movedim(3, 0)[:, :, is_alive].cpu()).numel():
            return {}
        r_hat = split_gelman_rubin(chains).nan_to_num(1.0, 1e3).square().mean(0).max().sqrt()
        return {"r_hat": float(r_hat), **deferred_chain_statistics(chains[..., 0].mean(2).numpy())}


class Islands:
    """Particles in shape (rows, numbers, particles), with each row's groups side by side.

    The target at `heat` is the wide start times exp(heat * `energy`), so at heat 1 it is the posterior.
    """

    def __init__(self, target: Tempering, held: Known, rows: int, groups: int) -> None:
        self.target, self.held, self.effort = target, held, target.effort
        self.size, self.dimensions = target.size, target.noise.dimensions
        self.share = far_share(self.dimensions)
        self._state = self._measured(far_noise(self.effort, self.share, rows, self.dimensions, groups * self.size))
        self.heat, self.log_evidence = self._state.new_zeros((rows, 1, 1)), self._state.new_zeros((rows, groups))
        moves = moves_for(self.dimensions, self.size) if self.dimensions else []
        self._moves, self._reach = cycle(moves), {move: torch.ones_like(self.heat) for move in moves}
        self._total, self._count = torch.zeros_like(self.values), torch.zeros_like(self.heat)

    @property
    def energy(self) -> Tensor:
        return self._state[:, :1]

    @property
    def log_start(self) -> Tensor:
        return self._state[:, 1:2]

    @property
    def noise(self) -> Tensor:
        return self._state[:, 2 : 2 + self.dimensions]

    @property
    def values(self) -> Tensor:
        return self._state[:, 2 + self.dimensions :]

    @property
    def means(self) -> Tensor:
        """Each particle's values over all moves since its row arrived, so that waiting for other rows is of use."""
        return self._total / self._count

    @property
    def arrived(self) -> Tensor:
        return self.heat.flatten() == 1

    def heat_up(self) -> None:
        """Reweigh by one step of heat, and resample within each group."""
        step = self._step()
        self.heat = torch.where(step >= 1 - self.heat, 1.0, self.heat + step)
        log_weight = (step * self.energy).nan_to_num_(-math.inf, neginf=-math.inf).reshape(-1, self.size)
        self.log_evidence += (log_weight.logsumexp(1) - math.log(self.size)).view_as(self.log_evidence)
        parents = resample(log_weight.softmax(1).nan_to_num_(1.0), self.effort).unflatten(0, self.log_evidence.shape)
        parents += self.size * torch.arange(parents.shape[1], device=parents.device)[:, None]
        self._state = self._state.gather(2, parents.flatten(1)[:, None].expand(self._state.shape))

    def sweep(self) -> None:
        """A few moves for each particle. The kinds of move take turns."""
        arrived = self.heat == 1
        is_counted = self.target.averaging and bool(arrived.any())
        for _ in range(self.target.moves):
            if move := next(self._moves, None):
                self._metropolis(move)
            if is_counted:
                self._total += self.values.where(arrived, 0.0)
                self._count += arrived

    def _metropolis(self, move: Move) -> None:
        proposal, log_return = move(self.noise, self.noise[..., : self.size], self._reach[move], self.effort)
        proposed = self._measured(proposal.nan_to_num_(0.0, 0.0, 0.0))
        gains = proposed[:, :2] - self._state[:, :2]
        gain = torch.addcmul(gains[:, 1:] + log_return, self.heat.clamp(min=1e-300), gains[:, :1])
        accept = self.effort.rough_uniform(*gain.shape).add_(2**-25).log_() < gain
        self._state = torch.where(accept, proposed, self._state)
        accepted = accept[..., : self.size].sum(2, keepdim=True) / self.size
        self._reach[move] = (self._reach[move] * (GAIN * (accepted - ACCEPTANCE)).exp()).clamp_(max=MOST_REACH)

    def _measured(self, noise: Tensor) -> Tensor:
        log_weight, values = self.target.measure(self.held, noise.mT)
        log_ratio = far_log_ratio(noise, self.share).sum(1, keepdim=True)
        log_start = log_ratio - noise.square().sum(1, keepdim=True) / 2
        return torch.cat([log_weight[:, None] - log_ratio, log_start, noise, values.mT], 1)

    def _step(self) -> Tensor:
        """The longest of a few steps that keeps enough of the guides effective. With no guide alive, all the way."""
        energy = self.energy[..., : self.size]
        below = (energy - energy.amax(2, keepdim=True)).masked_fill_(energy == -math.inf, math.nan)
        strides = below.new_tensor(STRIDES)[:, None] / below.nanmedian(2, keepdim=True)[0].neg().clamp(min=1e-9)
        steps = torch.minimum(strides.nan_to_num(1.0), 1 - self.heat)
        weights = (steps * below).exp().nan_to_num(0.0)
        enough = weights.sum(2).square() >= KEPT_ESS * weights.square().sum(2) * (energy > -math.inf).sum(2)
        return steps.gather(1, (enough.sum(1) - 1).clamp(min=0)[:, None, None])
