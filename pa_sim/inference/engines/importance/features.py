"""What to regress on. A program already computes good features: the values that its own sums are made of."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pa_sim.inference.engines.lattice import Noise
from pa_sim.inference.engines.links import Link
from pa_sim.scm.expressions import arrays, ops
from pa_sim.scm.expressions.affine import is_sum
from pa_sim.scm.expressions.graph import REAL, Node, frontier, rewrite, substitute, union, walk

Blocked = NDArray[np.bool_]  # in shape (replicates or 1, levels, dimensions)
Pilot = Callable[[Sequence[Node]], list[Tensor]]  # the values of some nodes on fresh rows, in shape (1, rows, *unit)

MOST_CANDIDATES, LONGEST_VECTOR = 768, 128  # their Gram matrix then costs about as much as the model itself
SHORTEST_LAYER = 16  # from this length on, copying some elements of a vector costs more than using them all
LAST_LEVELS = 2  # each runs the layers again. On neural models two halved the variance, and three gained no more
SQUARED_SDS = 4.0  # squares level off here, so that no heavy tail takes over a regression


def candidates(
    roots: Sequence[Node], links: Sequence[Link], noise: Noise, blocked: Blocked, pilot: Pilot
) -> list[Node]:
    """The parts of sums, and the squares of those and of whatever a curve takes. Layers stay whole, as vectors."""
    parts, arguments = dict[Node, None](), dict[Node, None]()
    never_blocked = union(leaf for leaf, at in noise.starts.items() if not blocked[..., at].any())
    cases = roots[0].graph.cases
    # A swept value is a good feature, but a posterior's many parameters act through the sums that they make.
    fixed = union(cases) if sum(leaf.size for leaf in cases) >= SHORTEST_LAYER else 0
    for node in walk(roots):
        for child in node.inputs:
            if child.mask & ~fixed and not child.mask & never_blocked and not child.dtype.is_complex:
                if not is_sum(child) and child.size <= LONGEST_VECTOR:
                    parts[child] = None
                if is_sum(child) != is_sum(node) and child.size == 1:
                    arguments[child] = None
    logs = {log: None for link in links for log in link.logs if log.mask & ~fixed and not log.mask & never_blocked}
    found = [
        part for node in (*logs, *_with_typical_parents(roots, noise, blocked), *parts) for part in _as_features(node)
    ]
    if not fixed and any(node.op.name == "matvec" and node.size >= SHORTEST_LAYER for node in walk(roots)):
        found += [part for node in _with_typical_rest(links, noise, blocked) for part in _as_features(node)]
    sizes = np.cumsum([node.size for node in reversed(found)])
    found = found[len(found) - int((sizes <= MOST_CANDIDATES).sum()) :]
    squared = [arrays.reshape(node, ()) for node in arguments]
    if squared := [ops.cast(node, REAL) for node in squared[: MOST_CANDIDATES - sum(node.size for node in found)]]:
        moments = torch.stack(torch.std_mean(as_matrix(pilot([arrays.concatenate(squared)])), 1)).tolist()
        for node, sd, mean in zip(squared, *moments, strict=True):
            found.append(ops.call("minimum", ops.call("square", ops.sub(node, mean)), (SQUARED_SDS * sd) ** 2))
    return found or [ops.cast(arrays.total(roots[0]), REAL)]


def _with_typical_parents(roots: Sequence[Node], noise: Noise, blocked: Blocked) -> list[Node]:
    """For each noise that some level blocks before its site's parents: the site, with those at their typical values."""
    levels, every, sites = blocked.reshape(-1, noise.dimensions), union(noise.leaves), dict[Node, Node]()
    for node in walk(roots):
        for child in node.inputs if is_sum(node) else ():
            if not is_sum(child) and child.size == 1 and (child.mask & every).bit_count() > 1:
                sites.setdefault(child.graph.leaves(child.mask & every)[-1], child)
    typical, found = _typical(noise, noise.leaves), []
    for own, site in sites.items():
        if not levels[levels[:, noise.starts[own]]][:, noise.within([site.mask])[0]].all():
            parents = frontier([site], own.mask)
            found += substitute([site], dict(zip(parents, rewrite(parents, typical, every), strict=True)))
    return found


def _with_typical_rest(links: Sequence[Link], noise: Noise, blocked: Blocked) -> list[Node]:
    """The links' indices in the last levels of one order, with the free noise at its typical values.

    A hidden layer mixes that noise into all of its units, so none of the program's own values says as much.
    """
    indices, found = [link.predictor for link in links], []
    for level in blocked[0, -LAST_LEVELS:] if len(blocked) == 1 else ():
        found += substitute(indices, _typical(noise, [leaf for leaf, at in noise.starts.items() if not level[at]]))
    return [node for node in found if node.mask]


def _typical(noise: Noise, leaves: Sequence[Node]) -> dict[Node, Node]:
    return {leaf: arrays.expand(leaf.graph.constant(noise.median(leaf)), leaf.shape) for leaf in leaves}


def _as_features(node: Node) -> list[Node]:
    if node.size >= SHORTEST_LAYER and arrays.positions_of(node) is None:
        return [ops.cast(arrays.reshape(node, (node.size,)), REAL)]
    return [ops.cast(arrays.take(node, position), REAL) for position in range(node.size)]


def as_matrix(features: Sequence[Tensor]) -> Tensor:
    """In shape (features, rows)."""
    return torch.cat([feature[0].T for feature in features]).nan_to_num_(0.0, 0.0, 0.0)
