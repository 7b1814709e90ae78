"""The parts of expressions that are linear in the noise, with constant coefficients."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from pa_sim.scm.expressions import arrays
from pa_sim.scm.expressions.graph import CPU, REAL, Node, union, walk
from pa_sim.scm.expressions.program import Program

Matrix = NDArray[np.float64]

MOST_COLUMNS = 2_000  # a dense matrix over more noise costs more than its rewrites save


def is_sum(node: Node) -> bool:
    """Whether the node is a sum of its inputs that vary, with constant coefficients."""
    linear, varying = node.op.linear, [bool(child.mask) for child in node.inputs]
    return linear == "all" or (sum(varying) == 1 and (linear == "each" or (linear == "first" and varying[0])))


def is_affine(node: Node) -> bool:
    return bool(node.flow) and node.dtype.is_floating_point and is_sum(node)


def straight_masks(roots: Sequence[Node]) -> dict[Node, int]:
    """For each node, in order, the noise that reaches it through affine operations alone."""
    straight: dict[Node, int] = {}
    for node in walk(roots):
        straight[node] = 0 if node.inputs else node.flow
        for child in node.inputs if is_affine(node) else ():
            straight[node] |= straight[child]
    return straight


def slopes(forms: Sequence[Node], inputs: Sequence[Node], held: Sequence[Node] = ()) -> tuple[Matrix, Matrix]:
    """The matrix and the offsets by which the elements of `forms` follow those of `inputs`, with `held` at zero."""
    sizes = [node.size for node in inputs]
    basis = torch.eye(sum(sizes) + 1, sum(sizes), dtype=REAL, device=CPU).split(sizes, 1)
    known = {node: part.reshape(-1, 1, *node.shape) for node, part in zip(inputs, basis, strict=True)}
    known |= {node: torch.zeros((1, 1, *node.shape), device=CPU) for node in held}
    found = Program(forms, list(known), ties=False)(known, CPU)
    values = torch.cat([value.flatten(1).expand(len(basis[0]), -1) for value in found], 1).to(REAL).numpy()
    return np.asarray((values[:-1] - values[-1]).T), values[-1]


def coefficients(forms: Sequence[Node], leaves: Sequence[Node], straight: dict[Node, int]) -> Matrix:
    """The slope of each element of `forms` (rows) in each element of `leaves` (columns), along affine paths."""
    mask = union(leaves)
    inside = walk(forms, lambda node: not straight[node] & mask)
    return slopes(forms, leaves, [c for node in inside for c in node.inputs if c.mask and not straight[c] & mask])[0]


def curved_mask(roots: Sequence[Node]) -> int:
    """The noise that reaches `roots` through some operation that is not affine."""
    mask = 0
    for node in walk(roots):
        mask |= node.mask if node.inputs and not is_affine(node) else 0
    return mask


def zeros_like(node: Node) -> Node:
    return arrays.expand(node.graph.constant(0.0), node.shape)


def times(matrix: Matrix, vector: Node) -> Node:
    return arrays.matvec(vector.graph.constant(torch.as_tensor(matrix, device=CPU)), vector)
