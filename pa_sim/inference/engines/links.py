"""What to regress: the one value in a program that a log weight, or an outcome, is mostly a curve of."""

from collections.abc import Sequence
from typing import NamedTuple

from torch.special import ndtr

from pa_sim.scm.expressions import arrays, ops
from pa_sim.scm.expressions.affine import is_sum
from pa_sim.scm.expressions.graph import CPU, REAL, Node, union, walk
from pa_sim.scm.expressions.program import evaluate
from pa_sim.scm.expressions.trials import trial_noise

PRODUCTS = frozenset({"mul", "scale", "nonzero product", "div", "reciprocal", "power", "pow", "sqrt", "square"})
CHOICES = frozenset({"minimum", "maximum"})
TRIAL_ROWS = 128
LEAST_SHARE = 0.05  # of its least value on trial, at which a factor's log levels off, so that it is always finite


class Link(NamedTuple):
    """The `predictor` is a sum in the program, or else the log of a product whose factors have `logs`.

    It `has_rest` if some noise reaches the root other than through it.
    """

    predictor: Node
    logs: Sequence[Node]
    has_rest: bool


def find_link(root: Node, ranked: frozenset[Node] = frozenset()) -> Link:
    """From the predictor with the most noise in it that some curve near `root` takes, or else from `root` itself.

    The leaves that are `ranked` stand for uniform noise.
    """
    return root.graph.once(_link, root, ranked)


def _link(root: Node, ranked: frozenset[Node]) -> Link:
    found, seen, pending = list[Node](), {root}, [root]
    while pending:
        node = pending.pop()
        for child in node.inputs:
            if is_sum(child) and not is_sum(node) and _adds(child):
                found += [child] if child.size == 1 else []
            elif child not in seen and child.op.name not in ("quantile", "at_rank"):
                found += [child] if _multiplies(child) else []
                seen.add(child)
                pending.append(child)
    positive = _logs([node for node in found if not is_sum(node)], ranked)
    usable = (node for node in found if is_sum(node) or node in positive)
    best = max(usable, key=lambda node: (node.mask.bit_count(), node.index), default=root)
    if best in positive:
        return Link(positive[best], list(_logs(_factors(best), ranked).values()), _has_rest(root, best))
    return Link(_scalar(best), (), _has_rest(root, best))


def _noises(nodes: Sequence[Node]) -> set[int]:
    return {node.mask & ~union(node.graph.cases) for node in nodes} - {0}


def _adds(total: Node) -> bool:
    """Whether a sum joins different things. One that only shifts, scales or adds curves of one value is in the link."""
    sums = walk([total], lambda node: not is_sum(node))
    parts = [part for node in sums for part in node.inputs if _noises([part]) and not is_sum(part)]
    return len(_noises(parts)) > 1 or any(part.size > 1 for part in parts)


def _multiplies(node: Node) -> bool:
    """A case's value counts as a factor, so that one guess suits all the cases."""
    masks = {child.mask for child in node.inputs} - {0}
    return node.op.name in PRODUCTS | CHOICES and node.size == 1 and len(masks) > 1 and bool(_noises([node]))


def _factors(product: Node) -> list[Node]:
    """Also those of the products that a factor is made of. Constant multiples are taken off."""
    inside = walk([product], lambda node: not (is_sum(node) or node.op.name in PRODUCTS | CHOICES))
    factors = (factor for node in inside if node.op.name in PRODUCTS and not is_sum(node) for factor in node.inputs)
    found = dict[Node, None]()
    for factor in factors:
        while is_sum(factor) and factor.op.name in PRODUCTS | {"cast"}:
            factor = next(child for child in factor.inputs if child.mask)
        if factor.mask and factor.size == 1 and factor.op.name not in PRODUCTS:
            found[factor] = None
    return list(found)


def _logs(nodes: Sequence[Node], ranked: frozenset[Node]) -> dict[Node, Node]:
    """For those that seem to be positive."""
    noise = {leaf: ndtr(z) if leaf in ranked else z for leaf, z in trial_noise(nodes, TRIAL_ROWS).items()}
    values = evaluate(nodes, noise, CPU) if nodes else []
    floors = {node: LEAST_SHARE * float(value.min()) for node, value in zip(nodes, values, strict=True)}
    return {node: ops.call("log", ops.call("maximum", _scalar(node), at)) for node, at in floors.items() if at > 1e-30}


def _scalar(node: Node) -> Node:
    return ops.cast(arrays.reshape(node, ()), REAL)


def _has_rest(root: Node, link: Node) -> bool:
    return any(node.mask and not node.inputs for node in walk([root], lambda node: node is link))
