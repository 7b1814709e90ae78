"""Taking vectors apart, so that one element of their noise can be solved for, blocked or dropped."""

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from itertools import chain

import numpy as np

from pa_sim.scm.conditioning.pieces import is_elementwise
from pa_sim.scm.expressions import arrays, ops
from pa_sim.scm.expressions.affine import is_affine, slopes
from pa_sim.scm.expressions.graph import REAL, Node, leaf_of, walk

MOST_SOLVED_ELEMENTS = 64  # solving elements in turn takes the square of their number


def split_noise(node: Node, free: int, most: int) -> dict[Node, Node]:
    """For each vector of `free` noise under `node`, up to `most` long, the same vector with a leaf for each element."""
    graph, found = node.graph, {}
    for leaf in graph.leaves(node.mask & free):
        if leaf.flow and leaf.shape and leaf.size <= most:
            parts = [graph.leaf(f"element {position}", leaf_of(leaf).name) for position in range(leaf.size)]
            found[leaf] = arrays.reshape(arrays.concatenate(parts), leaf.shape)
    return found


def elements_of(node: Node, most: int) -> list[Node]:
    """Each element of `node` in terms of scalars, as far as its operations allow, in parts up to `most` long."""
    done: dict[Node, list[Node]] = {}
    for part in walk([node], lambda part: part is not node and (part.size > most or part.op.name == "site")):
        done |= {child: picked_out(child) for child in part.inputs if child not in done and child.size <= most}
        found = None
        if part.inputs and part.op.name != "site" and all(child in done for child in part.inputs):
            inputs = [done[child] for child in part.inputs]
            found = from_elements(part, inputs) or _affine(part, inputs)
        done[part] = found or picked_out(part)
    return done[node]


def picked_out(node: Node) -> list[Node]:
    return [arrays.take(node, position) for position in range(node.size)]


def from_elements(node: Node, inputs: Iterable[Sequence[Node]]) -> list[Node] | None:
    """The elements of a rearrangement, an elementwise operation or a reduction. Only those read `inputs`."""
    if (positions := arrays.positions_of(node)) is not None:
        every = [*chain(*inputs)]
        return [ops.cast(every[position], node.dtype) for position in positions]
    if is_elementwise(node) or not any(part.shape for part in (node, *node.inputs)):
        spread = [
            np.broadcast_to(np.array(each, dtype=object).reshape(child.shape), node.shape).flat
            for each, child in zip(inputs, node.inputs, strict=True)
        ]
        return [node.graph.apply(node.op, operands, (), node.dtype) for operands in zip(*spread, strict=True)]
    if node.op.name in ("total", "every") and node.inputs[0].size:
        op = ops.OPERATIONS["add" if node.op.name == "total" else "and"]
        return [reduce(partial(ops.pointwise, op, dtype=node.dtype), chain(*inputs))]
    return None


def _affine(node: Node, inputs: Sequence[Sequence[Node]]) -> list[Node] | None:
    if not is_affine(node):
        return None
    varying = {child: each for child, each in zip(node.inputs, inputs, strict=True) if child.mask}
    (matrix, offsets), every = slopes([node], list(varying)), [*chain(*varying.values())]
    return [
        ops.add(node.graph.constant(offset, REAL), *(ops.mul(e, a) for e, a in zip(every, row, strict=True) if a))
        for row, offset in zip(matrix.tolist(), offsets.tolist(), strict=True)
    ]
