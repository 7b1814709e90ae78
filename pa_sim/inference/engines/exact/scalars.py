"""Expressions over vectors of finite noise, rewritten over their elements."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch

from pa_sim.inference.engines.exact.tables import Grid, NotFinite
from pa_sim.scm.conditioning.elements import from_elements, picked_out
from pa_sim.scm.distributions.families import Family, family_of
from pa_sim.scm.expressions import arrays, ops
from pa_sim.scm.expressions.graph import Node, rebuilt, runner, walk

MOST_ELEMENTS = 2**9  # each costs about half a millisecond, so a longer vector is left to the samplers
MOST_SPREAD = 16  # a vector that is longer than this for each draw is data, which is quicker whole
FEW_PIECES = 8  # a stack of no more sites than this usually fits one small table


def is_finite_draw(node: Node) -> bool:
    return node.op.name == "quantile" and bool(node.inputs[0].flow) and family_of(node).largest is not None


def elementwise(roots: Sequence[Node], noise: Sequence[Node]) -> list[Node]:
    """`roots` with a scalar draw for each element of a site, and with what reads those taken apart where it can be."""
    if sum(leaf.size for leaf in noise if leaf.shape) > MOST_ELEMENTS:
        raise NotFinite(f"its vector sites have over {MOST_ELEMENTS:,} elements")
    longest = min(MOST_SPREAD * sum(leaf.size for leaf in noise), 2 * MOST_ELEMENTS)
    whole: dict[Node, Node] = {}
    parts: dict[Node, Grid] = {}

    def elements(node: Node) -> Grid:
        return parts[node] if node in parts else np.array(picked_out(whole.get(node, node))).reshape(node.shape)

    for node in walk(roots, lambda node: not node.inputs or not node.mask):
        is_due = len(node.inputs) > FEW_PIECES or any(child.shape and child in parts for child in node.inputs)
        is_short = is_due and all(0 < each.size <= longest for each in (node, *node.inputs))
        found = _parted(node, map(elements, node.inputs)) if is_short or (node.shape and is_finite_draw(node)) else None
        if found:
            parts[node] = np.array(found, dtype=object).reshape(node.shape)
            whole[node] = _joined(parts[node])
        else:
            whole[node] = rebuilt(node, [whole.get(child, child) for child in node.inputs])
    return [whole.get(root, root) for root in roots]


def _joined(elements: Grid) -> Node:
    return arrays.reshape(arrays.concatenate(list(elements.flat)), elements.shape) if elements.ndim else elements.item()


def _parted(node: Node, inputs: Iterator[Grid]) -> list[Node] | None:
    """The elements of `node` from those of its inputs, if its operation is of a kind that allows it."""
    if found := from_elements(node, (list(elements.flat) for elements in inputs)):
        return found
    if isinstance(node.op.key, Family):  # a parameter may have an axis of its own, such as the categories
        given = list(inputs)
        cuts = ([_joined(elements[(*at, ...)]) for elements in given] for at in np.ndindex(node.shape))
        return [node.graph.apply(node.op, operands, (), node.dtype) for operands in cuts]
    if node.op.name == "lookup" and node.inputs[1].shape and node.inputs[0].value is not None:
        places = zip(*(elements.flat for elements in islice(inputs, 1, None)), strict=True)
        rows = (arrays.lookup(node.inputs[0], place) for place in places)
        return [arrays.take(row, at) for row in rows for at in range(row.size)]
    varying = [position for position, child in enumerate(node.inputs) if child.value is None]
    if len(varying) == 1 and (node.op.linear == "each" or (node.op.linear == "all" and len(node.inputs) == 1)):
        return _linear(node, node.inputs[varying[0]], list(inputs)[varying[0]].ravel())
    return None


def _linear(node: Node, source: Node, elements: Grid) -> list[Node] | None:
    """A sparse linear map as sums of products, with the coefficients that it gives the unit vectors."""
    units = torch.eye(source.size, dtype=source.held_in(), device="cpu").reshape(-1, 1, *source.shape)
    matrix = runner(node)(*(units if child is source else child.value for child in node.inputs)).flatten(1)
    if matrix.count_nonzero() > 2 * max(matrix.shape):  # each result then reads too many elements to gain from it
        return None
    sums = [node.graph.constant(0.0, node.dtype)] * node.size
    for row, column in matrix.nonzero().tolist():
        factors = ops.cast(elements[row], node.dtype), node.graph.constant(matrix[row, column])
        product = ops.pointwise(ops.OPERATIONS["mul"], *factors, dtype=node.dtype)
        sums[column] = ops.pointwise(ops.OPERATIONS["add"], sums[column], product, dtype=node.dtype)
    return sums
