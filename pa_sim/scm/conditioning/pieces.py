"""A mechanism with kinks and jumps as smooth *pieces*, and the solutions of those as one.

A censored value is a constant on one piece and smooth on the other. So its law has an atom and a density, and each
piece says which of the two it gives the evidence.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pa_sim.scm.conditioning.inversion import Solution
from pa_sim.scm.distributions.counts import BERNOULLI
from pa_sim.scm.expressions import arrays, ops
from pa_sim.scm.expressions.graph import Node, Shape, substitute, walk

MOST_PIECES = 32  # five independent kinks on the way to one noise; with more, it is solved numerically
# An atom outweighs any density. This factor is nothing beside a probability, and its exponential is still a float64.
LOG_WIDTH_OF_A_POINT = -200.0


class Piece(NamedTuple):
    """What the mechanism is where all `conditions` hold."""

    value: Node
    conditions: tuple[Node, ...] = ()


def pieces(node: Node, pivot: Node) -> list[Piece]:
    """`node` split at each kink between it and `pivot`, the innermost first, or else whole."""
    route = list(walk([node], lambda part: not part.mask & pivot.mask))
    if node.size > 1 and not all(part.shape == node.shape and is_elementwise(part) for part in route):
        return [Piece(node)]
    found, pending = [], [Piece(node)]
    while pending:
        piece = pending.pop()
        for kink in walk([piece.value], lambda part: not part.mask & pivot.mask):
            moved = any(child.flow & pivot.mask for child in kink.inputs)
            # A choice that other noise makes must still be split where its smooth branch has become a constant.
            chosen = kink.op.name == "where" and node.flow & pivot.mask and not kink.inputs[0].mask & pivot.mask
            if (moved or chosen) and kink.op.pieces and kink.size == node.size and (sides := kink.op.pieces(kink)):
                for side, condition in sides:
                    value = _on_side(piece.value, kink, side, condition)
                    pending += [Piece(value, (*piece.conditions, condition))] * (condition.number != 0)
                break
        else:
            found.append(piece)
        if len(found) + len(pending) > MOST_PIECES:
            return [Piece(node)]
    return found


def _on_side(node: Node, kink: Node, side: Node, condition: Node) -> Node:
    """`node` where `condition` holds. That also settles every other choice on the same test, such as a scale's."""
    [node] = substitute([node], {kink: arrays.expand(ops.cast(side, kink.dtype), kink.shape)})
    test = kink.inputs[0]
    if kink.op.name != "where" or test.size > 1 or not test.mask:
        return node
    return substitute([node], {test: arrays.expand(node.graph.constant(condition is test, test.dtype), test.shape)})[0]


def is_elementwise(node: Node) -> bool:
    """Whether each element of `node` reads only the same element of its inputs."""
    aligned = all(child.shape == node.shape for child in node.inputs)
    return node.op.style == "pointwise" or (aligned and node.op.name in ("quantile", "log_density"))


def merged(solutions: Sequence[Solution], shape: Shape, site: str) -> Solution:
    """Weights add up, and new noise picks one piece in proportion to its weight."""
    possible = [each for each in solutions if each.log_weight.number != -math.inf] or solutions[:1]
    if any(each.log_jacobian is None for each in possible):
        possible = [
            Solution(ops.add(each.log_weight, LOG_WIDTH_OF_A_POINT), each.moves) if each.log_jacobian else each
            for each in possible
        ]
    whole = possible[0]
    for other in possible[1:]:
        _, is_other = picked(other.log_weight, whole.log_weight, site, shape)
        moved = list({**whole.moves, **other.moves})
        images = zip(moved, substitute(moved, other.moves), substitute(moved, whole.moves), strict=True)
        moves = {old: ops.where(is_other, new, otherwise) for old, new, otherwise in images}
        whole = Solution(ops.call("logaddexp", whole.log_weight, other.log_weight), moves, whole.log_jacobian)
    return whole


def picked(log_weight: Node, rest: Node, name: str, shape: Shape = ()) -> tuple[Node, Node]:
    """The log odds of one weight against the `rest`, and whether new noise picks it."""
    odds = ops.where(ops.call("gt", log_weight, -math.inf), ops.sub(log_weight, rest), -math.inf)
    noise = odds.graph.leaf(f"piece {odds.index}", name, shape)
    return odds, ops.call("gt", BERNOULLI.draw(noise, arrays.expand(odds, shape)), 0.0)
