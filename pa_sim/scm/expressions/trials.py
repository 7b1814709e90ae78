"""Fixed trial noise, on which a model's structure is examined before any engine runs."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pa_sim.scm.expressions.graph import CPU, REAL, Node, leaf_of, union, walk
from pa_sim.scm.expressions.program import evaluate

MOST_KEPT_NUMBERS = 2**16  # for one set of noises, which is half a megabyte


def trial_noise(roots: Iterable[Node], rows: int, spread: float = 1.0) -> dict[Node, Tensor]:
    """Values on the CPU for the leaves of `roots`: no evidence is forced, and the rows' scale grows to `spread`."""
    roots = list(roots)
    generator = torch.Generator("cpu").manual_seed(0)
    scale = torch.linspace(1.0, spread, rows, dtype=REAL, device="cpu")
    values = {}
    for leaf in roots[0].graph.leaves(union(roots)) if roots else ():
        if leaf_of(leaf).role == "flag":
            values[leaf] = torch.zeros((1, 1), dtype=torch.bool, device="cpu")
        elif leaf in leaf.graph.cases:
            cases = leaf.graph.cases[leaf]
            values[leaf] = cases[torch.arange(rows, device="cpu") * max(len(cases) // rows, 1) % len(cases), None]
        else:
            noise = torch.randn((leaf.size, rows), generator=generator, device="cpu") * scale
            values[leaf] = noise.T.reshape(rows, 1, *leaf.shape)
    return values


def on_trial(node: Node, rows: int, spread: float = 1.0) -> Tensor:
    """The values of `node` at the trial noise.

    The levels and strata of a query ask for the same values, and share most of their draws, so both are kept.
    """
    kept: dict[Node, Tensor] = node.graph.findings.setdefault((on_trial, node.mask, rows, spread), {})
    if node in kept:
        return kept[node]
    draws = [part for part in walk([node], kept.__contains__) if part.op.name == "quantile"]
    nodes = [node, *draws] if rows * sum(part.size for part in (*kept, node, *draws)) <= MOST_KEPT_NUMBERS else []
    values, cases = evaluate([*nodes, node], trial_noise([node], rows, spread) | kept, CPU), union(node.graph.cases)
    kept |= {part: value for part, value in zip(nodes, values, strict=False) if not part.mask & cases}
    return values[-1]
