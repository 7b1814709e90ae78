"""Quicker ways to a site's value, where nothing else reads its noise: from a uniform rank, or from torch's sampler."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pa_sim.inference.effort import Effort
from pa_sim.scm.distributions.families import Family, family_of
from pa_sim.scm.expressions.graph import REAL, Node, Op, leaf_of, transform, walk
from pa_sim.scm.expressions.trials import trial_noise

UNIT = "unit"  # the role of a leaf that only tells a sampler how many values to draw


def _quantiles(roots: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each noise that only quantile functions read, those."""
    nodes, found = list(walk(roots)), dict[Node, list[Node]]()
    uses = Counter([*roots, *(child for node in nodes for child in node.inputs)])
    for node in nodes:
        if node.op.name == "quantile" and not node.inputs[0].inputs and node.inputs[0].flow:
            found.setdefault(node.inputs[0], []).append(node)
    return {noise: draws for noise, draws in found.items() if uses[noise] == len(draws)}


def with_ranks(roots: Sequence[Node]) -> tuple[list[Node], set[Node]]:
    """`roots`, and the leaves that now stand for uniform noise."""
    ranked = {noise for noise, draws in _quantiles(roots).items() if all(family_of(d).at_rank for d in draws)}

    def change(node: Node, inputs: list[Node]) -> Node | None:
        if node.op.name != "quantile" or inputs[0] not in ranked:
            return None
        function = family_of(node).prepare_rank(node) or family_of(node).at_rank
        op = replace(node.op, name="at_rank", function=function)  # type: ignore[arg-type]
        return node.graph.apply(op, inputs, node.shape, node.dtype)

    return transform(roots, change), ranked


def with_samplers(roots: Sequence[Node], effort: Effort) -> list[Node]:
    sampled = {draws[0] for draws in _quantiles(roots).values() if len(draws) == 1 and family_of(draws[0]).sampler}

    def change(node: Node, inputs: list[Node]) -> Node | None:
        if node not in sampled:
            return None
        unit = node.graph.leaf(UNIT, str(node.inputs[0].index))
        return node.graph.apply(
            _sampler(family_of(node), len(node.shape), effort), [unit, *inputs[1:]], node.shape, REAL
        )

    return transform(roots, change)


def _sampler(family: Family, rank: int, effort: Effort) -> Op:
    def function(units: Tensor, *parameters: Tensor) -> Tensor:
        assert family.sampler is not None
        shaped = units.reshape(*units.shape, *[1] * rank)
        return family.sampler(effort.generator, *torch.broadcast_tensors(shaped, *parameters)[1:])

    return Op("sampled", function, "trailing", key=(family, effort.generator), steps=family.discrete)


def prior_noise(leaves: Iterable[Node], effort: Effort, rows: int) -> dict[Node, Tensor]:
    """Values in shape (rows, 1, *leaf). Cases take turns."""
    blank, found = torch.zeros((), dtype=REAL, device=effort.device).expand(rows, 1), {}
    for leaf in leaves:
        if leaf in leaf.graph.cases:
            found[leaf] = trial_noise([leaf], rows)[leaf].to(effort.device)
        else:
            found[leaf] = blank if leaf_of(leaf).role == UNIT else effort.normal(rows, 1, *leaf.shape)
    return found
