"""The operations on a unit's own dimensions, each in one record with the function that builds it.

A batch keeps those dimensions outermost in memory, since torch is slow along a short inner axis.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from pa_sim.errors import Error
from pa_sim.scm.expressions.graph import REAL, Inverse, Node, Op, Range, Shape, if_any, uploaded
from pa_sim.scm.expressions.ops import OPERATIONS, pointwise, where

Positions = NDArray[np.int64]

MOST_COMPARED = 2**22  # the entries that the range of a lookup may compare at once, which take 32 MB
FAR = 1e150  # stands for infinity in the range of a product, where zero times it must be zero


def _mover(name: str, function: object, style: str = "trailing", **known: object) -> Op:
    return Op(name, function, style, monotone=(1,), linear="all", atoms=if_any, **known)  # type: ignore[arg-type]


def _flat(value: Tensor) -> Tensor:
    """A batch in shape (elements, batch, batch)."""
    return value.reshape(*value.shape[:2], math.prod(value.shape[2:])).movedim(2, 0)


def _same(op: Op, inputs: Sequence[Node], shape: Shape) -> Node:
    return inputs[0]


def _reshaped_back(node: Node, position: int) -> Inverse | None:
    inner = node.inputs[0]
    return Inverse(lambda y: reshape(expand(y, node.shape), inner.shape)) if inner.size == node.size else None


def expand(node: Node, shape: Shape) -> Node:
    if node.shape == shape:
        return node
    op = _mover("expand", lambda value: value.expand(*value.shape[:2], *shape), "pointwise", inverse=_reshaped_back)
    return node.graph.apply(op, [node], shape, node.dtype)


def reshape(node: Node, shape: Shape) -> Node:
    if node.op.name == "reshape" and node.shape != shape:
        node = node.inputs[0]
    if node.shape == shape:
        return node
    op = _mover("reshape", lambda v: v.reshape((*v.shape[:2], *shape)), inverse=_reshaped_back, simplify=_same)
    return node.graph.apply(op, [node], shape, node.dtype)


def concatenate(nodes: Sequence[Node]) -> Node:
    """The elements of `nodes` in one vector."""

    def function(*values: Tensor) -> Tensor:
        batch = [max(value.shape[dim] for value in values) for dim in (0, 1)]
        return torch.cat([_flat(value).expand(-1, *batch) for value in values]).movedim(0, 2)

    size = sum(node.size for node in nodes)
    if len(nodes) == 1:
        return reshape(nodes[0], (size,))
    return nodes[0].graph.apply(_mover("concatenate", function), nodes, (size,), nodes[0].dtype)


def take(node: Node, positions: ArrayLike) -> Node:
    """The elements at `positions` in the flattened unit, in the shape of `positions`."""
    places = np.array(positions, dtype=np.int64)
    index = torch.from_numpy(places.ravel())

    def function(value: Tensor) -> Tensor:
        if places.size == 1:
            return _flat(value)[int(places.item())].reshape((*value.shape[:2], *places.shape))
        chosen = _flat(value).index_select(0, uploaded(index, value.device))
        return chosen.movedim(0, 2).reshape(*value.shape[:2], *places.shape)

    op = _mover("take", function, key=places.tobytes(), simplify=_taken_sooner)
    return node.graph.apply(op, [node], places.shape, node.dtype)


def gathered(parts: Sequence[Node], positions: Positions) -> Node:
    """`take` from the elements of several nodes. Those that give none are left out."""
    sizes = np.array([part.size for part in parts])
    owners = np.searchsorted(sizes.cumsum(), positions, side="right")
    used = np.bincount(np.ravel(owners), minlength=len(parts)) > 0
    kept = [part for part, is_used in zip(parts, used.tolist(), strict=True) if is_used]
    return take(concatenate(kept) if kept[1:] else kept[0], positions - (sizes * ~used).cumsum()[owners])


def overwritten(node: Node, places: Positions, values: Node) -> Node:
    """`node` with `values` at `places`. A series of writes makes one rearrangement, and not a chain of them."""
    inner, positions = node, np.arange(node.size)
    while inner.op.name in ("take", "reshape"):
        inner, positions = inner.inputs[0], positions_of(inner)[positions]  # type: ignore[index]
    positions[places.ravel()] = inner.size + np.arange(values.size)
    parts = inner.inputs if inner.op.name == "concatenate" else [inner]
    return gathered([*parts, values], positions.reshape(node.shape))


def moved(node: Node, source: Iterable[int], destination: Iterable[int]) -> Node:
    """As `torch.movedim`."""
    if (axes := list(source)) == (places := list(destination)):
        return node
    return take(node, np.moveaxis(np.arange(node.size).reshape(node.shape), axes, places))


def positions_of(node: Node) -> Positions | None:
    """For a node that only rearranges its inputs: where each of its elements lies among all of theirs."""
    if node.op.name == "take":
        return np.frombuffer(node.op.key, np.int64)  # type: ignore[call-overload,no-any-return]
    if node.op.name == "expand":
        inner = node.inputs[0]
        return np.broadcast_to(np.arange(inner.size).reshape(inner.shape), node.shape).ravel()
    return np.arange(node.size) if node.op.name in ("reshape", "concatenate") else None


def _taken_sooner(op: Op, inputs: Sequence[Node], shape: Shape) -> Node | None:
    """Reach through rearrangements, so that a piece depends only on what was put there."""
    (node,), places = inputs, np.frombuffer(op.key, np.int64)  # type: ignore[call-overload]
    if len(places) == node.size and (places == np.arange(node.size)).all():
        return reshape(node, shape)
    if (inner := positions_of(node)) is None or not len(places):
        return None
    if len(node.inputs) == 1:
        return take(node.inputs[0], inner[places].reshape(shape))
    ends = np.cumsum([part.size for part in node.inputs])
    needs_all = np.bincount(np.searchsorted(ends, places, side="right"), minlength=len(ends)).all()
    return None if needs_all else gathered(node.inputs, places.reshape(shape))


def lookup(table: Node, indices: Sequence[Node], origin: str = "") -> Node:
    """`table[*indices]`, for whole numbers that broadcast together. Negative ones count from the end."""
    extent = (
        indices[0].shape if len({i.shape for i in indices}) == 1 else np.broadcast_shapes(*(i.shape for i in indices))
    )
    sizes, rest = table.shape[: len(indices)], table.shape[len(indices) :]

    def function(values: Tensor, *given: Tensor) -> Tensor:
        row: Tensor | None = None
        for index, size in zip(given, sizes, strict=True):
            low, high = map(int, index.aminmax()) if index.numel() else (0, 0)
            if low < -size or high >= size:
                stray = high if high >= size else low
                raise Error(f"An index can be {stray}{origin}, but its dimension has size {size}.")
            index = (index % size if low < 0 else index).long()
            row = index if row is None else torch.add(index, row, alpha=size)
        assert row is not None
        if values.shape[:2] == (1, 1):
            chosen = values.reshape(math.prod(sizes), -1).T.index_select(1, row.flatten())
            return chosen.T.reshape(*row.shape, *rest)
        rows = values.reshape(*values.shape[:2], math.prod(sizes), -1)
        chosen = rows.take_along_dim(row.reshape(*row.shape[:2], -1, 1), 2)
        return chosen.reshape(*chosen.shape[:2], *extent, *rest)

    op = Op("lookup", function, "trailing", bounds=_lookup_bounds, linear="first", atoms=lambda nodes: nodes[0].atoms)
    return table.graph.apply(op, [table, *(expand(index, extent) for index in indices)], (*extent, *rest), table.dtype)


def _lookup_bounds(node: Node, inputs: Sequence[Range]) -> Range:
    """The least and the most over the rows that the indices can reach."""
    (least, most), *indices = inputs
    sizes, count = node.inputs[0].shape[: len(indices)], node.inputs[1].size
    batch = [max(end.shape[dim] for ends in inputs for end in ends) for dim in (0, 1)]
    reached = torch.ones((1, 1, 1, 1), dtype=torch.bool, device=least.device)
    if math.prod(batch) * count * node.inputs[0].size <= MOST_COMPARED:
        for (low, high), size in zip(indices, sizes, strict=True):
            low, high = (end.reshape(*end.shape[:2], count, 1, 1) for end in (low, high))
            places = torch.arange(size, device=least.device)
            inside = ((low <= places) & (places <= high)) | ((low <= places - size) & (places - size <= high))
            reached = (reached[..., None] & inside).flatten(3)
    ends = []
    for end, other, extreme in ((least, most, torch.amin), (most, least, torch.amax)):
        rows, spare = (value.reshape(*value.shape[:2], 1, math.prod(sizes), -1) for value in (end, other))
        unreached = (torch.amax if extreme is torch.amin else torch.amin)(spare, 3, keepdim=True)
        found = extreme(torch.where(reached[..., None], rows, unreached), 3)
        ends.append(found.expand(-1, -1, count, -1).reshape(*found.shape[:2], *node.shape).to(node.held_in()))
    return ends[0], ends[1]


def along(name: str, node: Node, dims: Sequence[int]) -> Node:
    """One of `ALONG`, over some dimensions. Those that it reduces are kept, with size 1."""
    if len(dims) == len(node.shape) and name in ("sum", "all"):
        return total(node) if name == "sum" else every(node)
    node, dims = (node, dims) if dims else (reshape(node, (1,)), [0])
    known, axes = ALONG[name], tuple(dim + 2 for dim in dims)
    if name in ("cumsum", "softmax", "log_softmax"):
        function, shape = partial(getattr(torch, name), dim=axes[0]), node.shape
    else:
        function = partial(getattr(torch, name), dim=axes, keepdim=True)
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(node.shape))
    op = Op(name, function, "trailing", key=axes, atoms=if_any, **known)
    return node.graph.apply(op, [node], shape, node.dtype)


ALONG: dict[str, dict[str, Any]] = {
    **{name: {"monotone": (1,), "linear": "all"} for name in ("sum", "cumsum")},
    **{name: {"monotone": (1,)} for name in ("logsumexp", "amax", "amin", "any", "all")},
    "softmax": {"limits": (0.0, 1.0)},
    "log_softmax": {"limits": (-math.inf, 0.0)},
}


def total(node: Node) -> Node:
    """The sum of a unit's elements."""
    op = _mover("total", lambda value: _flat(value).sum(0, dtype=value.dtype))
    return node.graph.apply(op, [node], (), node.dtype) if node.size != 1 else reshape(node, ())


def every(condition: Node) -> Node:
    """Whether all of a unit's elements are true."""
    op = Op("every", lambda value: _flat(value).all(0), "trailing", monotone=(1,))
    return condition.graph.apply(op, [condition], (), torch.bool) if condition.shape else condition


def matvec(matrix: Node, vector: Node, dtype: torch.dtype = REAL) -> Node:
    """Matrices times vectors. The matrices' batch shape is the vectors', or has ones in its place."""
    op = Op("matvec", _matvec, "trailing", linear="each", bounds=_matvec_bounds, atoms=_may_vanish)
    return vector.graph.apply(op, [matrix, vector], (*vector.shape[:-1], matrix.shape[-2]), dtype)


def _matvec(matrix: Tensor, vector: Tensor) -> Tensor:
    if matrix.shape[:-2].numel() == 1:  # one large product is far quicker than many small ones
        product = matrix.reshape(matrix.shape[-2:]) @ vector.movedim(-1, 0).flatten(1)
        return torch.unflatten(product, 1, vector.shape[:-1]).movedim(0, -1)
    return (matrix @ vector[..., None])[..., 0]


def _may_vanish(inputs: Sequence[Node]) -> bool:
    """A product has atoms if both factors do, or if one can be all zeros along the dimension that is summed."""
    zeros = (node.atoms if node.value is None else not node.value.any(-1).all() for node in inputs)
    return all(node.atoms for node in inputs) or any(zeros)


def _matvec_bounds(node: Node, inputs: Sequence[Range]) -> Range | None:
    """If one factor is known, each of its signs picks an end of the other."""
    fixed = next((at for at, (low, high) in enumerate(inputs) if low is high), None)
    if fixed is None or not node.dtype.is_floating_point:
        return None
    known, ends = inputs[fixed][0].to(REAL), [end.to(REAL).clamp(-FAR, FAR) for end in inputs[1 - fixed]]

    def product(factor: Tensor, end: Tensor) -> Tensor:
        return _matvec(end, factor) if fixed else _matvec(factor, end)

    low, high = (product(known.relu(), same) - product((-known).relu(), other) for same, other in (ends, ends[::-1]))
    return low.where(low > -math.sqrt(FAR), -math.inf), high.where(high < math.sqrt(FAR), math.inf)


def matmul(left: Node, right: Node) -> Node:
    """As `torch.matmul`, for operands with the same batch shape. Dimensions of size 1 may be left out."""
    left = left if len(left.shape) > 1 else reshape(left, (1, left.size))
    right = right if len(right.shape) > 1 else reshape(right, (right.size, 1))
    *batch, rows, inner = left.shape
    columns, dtype = right.shape[-1], left.dtype
    if rows * columns * math.prod(batch) == 1:
        return total(pointwise(OPERATIONS["mul"], reshape(left, (inner,)), reshape(right, (inner,)), dtype=dtype))
    right = moved(right, [-1], [-2])
    if left.value is not None and right.value is None:  # a constant is quickest as the matrix
        return moved(matvec(reshape(left, (*batch, 1, rows, inner)), right, dtype), [-1], [-2])
    return matvec(reshape(right, (*batch, 1, columns, inner)), left, dtype)


def log_indicator(condition: Node) -> Node:
    """0 where all of `condition` holds, and minus infinity elsewhere."""
    return where(every(condition), 0.0, -math.inf)
