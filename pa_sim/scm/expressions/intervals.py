"""Interval arithmetic: the range of an expression while some of its noise runs free.

A range may be too wide but is never too narrow. So it can prove that evidence is impossible, which no number of
misses can, and it gives rejection sampling its envelope.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product

import torch
from torch import Tensor

from pa_sim.scm.expressions.graph import CPU, REAL, Node, Op, Range, frontier, runner, union, uploaded, walk
from pa_sim.scm.expressions.program import Values

# Noise beyond this many standard deviations has a chance of 1e-15, which no run can tell from none.
SURE_REACH = 8.0


def ranges(
    roots: Sequence[Node],
    known: Values,
    device: torch.device = CPU,
    reach: float = math.inf,
    narrow: Callable[[Node, Range], Range] | None = None,
) -> list[Range]:
    """The range of each root, with the nodes in `known` held and all other noise within `reach` of zero.

    `narrow` may put a part of a node's range in the place of the whole. A range that owes nothing to that, to `known`
    or to cases is found once for the graph, so the tensors must not be changed in place.
    """
    if not roots:
        return []
    kept: dict[Node, Range] = (graph := roots[0].graph).findings.setdefault((ranges, reach, device), {})
    found: dict[Node, Range] = {node: (held := value.to(node.held_in()), held) for node, value in known.items()}
    moved = -1 if narrow else union([*known, *graph.cases])

    def is_found(node: Node) -> bool:
        if not node.mask & moved and node in kept:
            found.setdefault(node, kept[node])
        return node in found

    for node in walk(roots, is_found):
        if node.value is not None:
            own = (value := uploaded(node.value, device), value)
        elif node in graph.cases:
            low, high = (uploaded(end[None, None], device) for end in graph.span(node))
            own = low, high
        else:
            inputs = [found[child] for child in node.inputs]
            own = _range(node, inputs, device) if inputs else _between(node, -reach, reach, device)
            own = narrow(node, own) if narrow else own
        found[node] = own
        if not node.mask & moved:
            kept[node] = own
    return [found[root] for root in roots]


def ceiling(node: Node, free: int) -> Node:
    """An expression in the other leaves for the most that `node` can be as the noise in `free` varies."""
    if not node.mask & free:
        return node
    held = frontier([node], free)

    def function(*values: Tensor) -> Tensor:
        return ranges([node], dict(zip(held, values, strict=True)), values[0].device if values else CPU)[0][1]

    if not held:
        return node.graph.constant(function()[0, 0])
    op = Op("ceiling", function, "trailing", key=(node, free), steps=True)
    return node.graph.apply(op, held, node.shape, node.dtype)


def sign(node: Node) -> int:
    """1 or -1 if `node` is sure to have that sign, and otherwise 0."""
    low, high = ranges([node], {}, reach=SURE_REACH)[0]
    if not ((low > 0).all() or (high < 0).all()):
        return 0
    least, most = ranges([node], {})[0]  # a bound that only infinite noise attains is never attained
    return int((low > 0).all() & (least >= 0).all()) - int((high < 0).all() & (most <= 0).all())


def corners(function: Callable[..., Tensor], inputs: Sequence[Range]) -> Range:
    """The range of a function that is monotone in each input, whichever way."""
    ends = ((low,) if low is high else (low, high) for low, high in inputs)
    values = [function(*corner) for corner in product(*ends)]
    return reduce(torch.minimum, values), reduce(torch.maximum, values)


def _between(node: Node, low: float, high: float, device: torch.device) -> Range:
    if node.dtype == torch.bool:
        low, high = False, True
    elif not (node.dtype.is_floating_point or node.dtype.is_complex):
        limits = torch.iinfo(node.dtype)  # 2**31 is wide enough for any count, and still safe to add and multiply
        low, high = max(low, limits.min, -(2**31)), min(high, limits.max, 2**31)
    least, most = (torch.full((1, 1, *node.shape), end, dtype=node.held_in(), device=device) for end in (low, high))
    return least, most


def _range(node: Node, inputs: Sequence[Range], device: torch.device) -> Range:
    op, run = node.op, runner(node)
    if all(low is high for low, high in inputs):
        return (value := run(*(low for low, _ in inputs))), value
    found = None
    if any(part.dtype.is_complex for part in (node, *node.inputs)):
        pass  # complex numbers have no order
    elif op.bounds is not None:
        found = op.bounds(node, inputs)
    elif 0 in op.monotone:
        found = corners(run, inputs)
    elif op.monotone:
        ways = [*op.monotone, *op.monotone[-1:] * len(inputs)]
        lows, highs = zip(*(ends[::way] for ends, way in zip(inputs, ways, strict=False)), strict=True)
        found = run(*lows), run(*highs)
    if found is None:
        return _between(node, *op.limits, device)
    if not node.dtype.is_floating_point:
        return found
    low, high = (end.to(REAL).nan_to_num(far, math.inf, -math.inf) for end, far in zip(found, op.limits, strict=True))
    return low.to(node.held_in()), high.to(node.held_in())
