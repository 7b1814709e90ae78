"""Sequential importance resampling: particles meet the evidence one piece at a time, as in a bootstrap filter.

The variance then grows in proportion to the pieces, where that of plain weights grows exponentially.
"""

import math
from typing import Any

import torch
from torch import Tensor

from pa_sim.diagnostics import deferred_pareto_k
from pa_sim.inference.effort import Effort
from pa_sim.inference.engines.sampler import GROUPS, Known, Population, Sampler
from pa_sim.inference.levels import Cut
from pa_sim.inference.rewrites.plates import by_elements
from pa_sim.scm.expressions import ops
from pa_sim.scm.expressions.graph import Node
from pa_sim.scm.expressions.program import Program

FEWEST_PARTICLES, PARTICLES_PER_STAGE, MOST_PARTICLES = 64, 4, 2**15  # so that the evidence's variance stays near 1
GROUPS_FOR_A_DRAW = 4  # a chain over so many has nearly always left its first, if their evidence is close
LEAST_EFFECTIVE = 2.5  # particles at any stage


def stages(cut: Cut) -> list[Node]:
    """The log weights in turn. One that reads no new free noise joins the one before."""
    found, seen = list[list[Node]](), 0
    for weight in cut.weights:
        if weight.mask & ~cut.blocked & ~seen or not found:
            found.append([])
        found[-1].append(weight)
        seen |= weight.mask
    return [ops.add(cut.fault.graph.constant(0.0), *each) for each in found]


class Filter(Sampler):
    method = "importance"
    unresolved_text = "at some piece of the evidence, nearly all the weight fell on one particle or on none"

    def __init__(self, cut: Cut, effort: Effort, *, averaging: bool) -> None:
        super().__init__(by_elements(cut), effort, averaging=averaging)
        self._stages = stages(self.cut)
        self.held = list(dict.fromkeys([*self.held, *(node for node in self._stages if not node.mask & self.free)]))
        self.program = Program([*self._stages, self.roots[1]], self.held)
        self._size = max(FEWEST_PARTICLES, PARTICLES_PER_STAGE * len(self._stages))
        self._last: tuple[Tensor, Tensor] | None = None

    @property
    def groups(self) -> int:
        return GROUPS_FOR_A_DRAW if not self.averaging else 1 if self.cut.pooled else GROUPS

    @property
    def cost(self) -> int:
        return self.groups * self._size

    @property
    def particles(self) -> int:
        return self.cost

    def refine(self, factor: float) -> bool:
        before, self._size = self._size, min(max(int(self._size * factor), 2), MOST_PARTICLES)
        return self._size != before

    def diagnostics(self) -> dict[str, Any]:
        if self._last is None:
            return {}
        effective, sample = (part.cpu().numpy() for part in self._last)
        return {"worst_ess": float(effective.min()), "particles": self._size, **deferred_pareto_k(sample)}

    def population(self, held: Known, rows: int) -> Population:
        effort, shape = self.effort, (rows * self.groups, self._size)
        held = {n: value.repeat_interleave(self.groups, 0) if len(value) > 1 else value for n, value in held.items()}
        memory, seen = Known(), 0
        noise = self.noise.by_leaf(effort.normal(self.noise.dimensions, *shape))
        stream = self.program.stream(held | noise, effort.device, memory)
        log_evidence, effective = torch.zeros((), device=effort.device), []
        for stage in self._stages:
            own = next(stream).nan_to_num(-math.inf, -math.inf, -math.inf).expand(shape)
            shares = own.softmax(1).nan_to_num_(1 / self._size)
            effective.append(1 / shares.square().sum(1))
            log_weight, seen = own + log_evidence, seen | (stage.mask & self.free)
            if stage is not self._stages[-1]:
                log_evidence, parents = (
                    log_weight.logsumexp(1, keepdim=True) - math.log(self._size),
                    resample(shares, effort),
                )
                for node, value in memory.items():
                    if node.mask & seen and node not in self._stages:
                        memory[node] = torch.take_along_dim(value, parents.reshape(*shape, *[1] * len(node.shape)), 1)
        values = next(stream).expand(*shape, -1)
        effort.spend(math.prod(shape))
        least = torch.stack(effective).amin(0).unflatten(0, (rows, -1)).sum(1)
        self._last = least, shares[: 4096 // self._size + 1].log().flatten()
        unresolved = (least < LEAST_EFFECTIVE) & self.averaging
        log_weight, values = (part.unflatten(0, (rows, -1)).movedim(0, 2) for part in (log_weight, values))
        return Population(log_weight, values, unresolved)


def resample(shares: Tensor, effort: Effort, count: int | None = None) -> Tensor:
    """Systematic resampling within each row: the parent of each new particle."""
    count, cumulative = count or shares.shape[1], shares.cumsum(1)
    marks = (torch.arange(count, device=shares.device) + effort.uniform(len(shares), 1)) / count
    return torch.searchsorted(cumulative, marks * cumulative[:, -1:], right=True).clamp_(max=shares.shape[1] - 1)
