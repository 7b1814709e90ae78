"""Expressions over noise: the form in which a program is analysed, rewritten and run.

A node describes a tensor of one unit. Equal expressions are one node, so whatever two worlds or two levels have in
common is computed once. When a node is run, its value gains two leading dimensions, one for blocked
draws and one for free draws, in either order.
"""

import gc
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from pa_sim.errors import Error

REAL = torch.float64
CPU = torch.device("cpu")
Found = TypeVar("Found")
Shape = tuple[int, ...]
Range = tuple[Tensor, Tensor]  # a known value is the same tensor twice


class Inverse(NamedTuple):
    """How to undo an operation in one input. `log_slope` takes that input and the output.

    `direction` is 1 if it rises, -1 if it falls, 0 if it may do either, and None if it is one-to-one but not monotone.
    """

    solve: Callable[["Node"], "Node"]
    log_slope: Callable[["Node", "Node"], "Node"] | None = None
    direction: int | None = 1


@dataclass(slots=True, eq=False)  # never changed, but a frozen one takes five times as long to make
class Op:
    """All that is known of an operation. Ops with the same `name` and `key` are the same function.

    Every default is the claim that is always safe, so an operation of which nothing is known still runs.

    Attributes
    ----------
    style
        How it is batched: "pointwise" functions broadcast, "trailing" ones touch only a unit's own dimensions, and
        "unit" ones know nothing of batches and run under `torch.vmap`.
    steps
        Whether the result takes countably many values, whatever the inputs.
    origin
        The line of the user's program.
    aten
        The ATen operations that mean it.
    monotone
        For each input, 1 if the result never falls with it, -1 if it never rises, and 0 if it does one or the other.
        The last entry stands for any further inputs.
    limits, bounds
        The range of every result, and a rule for the range given those of the inputs, where it is not monotone.
    linear
        "all" for a sum, "each" for a product, and "first" if it is linear in its first input alone.
    inverse
        Its `Inverse` in the input at a position, if there is one.
    pieces
        For an operation with a kink or a jump: the smooth expressions that it equals, each with its condition.
    cell
        For a rounding: where the inputs that give k start and end, relative to k.
    atoms
        Whether the result can stay at one value as the noise moves, given its inputs.
    poles
        Whether the result can be huge at ordinary inputs.
    simplify
        A plainer node with the same value, if there is one.
    prepare
        A quicker `function` for one node, from what is known of its inputs before it runs, if there is one.
    """

    name: str
    function: Callable[..., Tensor] = lambda value: value
    style: Literal["pointwise", "trailing", "unit"] = "pointwise"
    key: Hashable = None
    steps: bool = False
    origin: str = ""
    aten: tuple[str, ...] = ()
    monotone: tuple[int, ...] = ()
    limits: tuple[float, float] = (-math.inf, math.inf)
    bounds: Callable[["Node", Sequence[Range]], Range | None] | None = None
    linear: Literal["all", "each", "first"] | None = None
    inverse: Callable[["Node", int], Inverse | None] | None = None
    pieces: Callable[["Node"], Sequence[tuple["Node", "Node"]]] | None = None
    cell: tuple[float, float] | None = None
    atoms: Callable[[Sequence["Node"]], bool] = lambda inputs: True
    poles: Callable[["Node"], bool] | None = None
    simplify: Callable[["Op", Sequence["Node"], Shape], "Node | None"] | None = None
    prepare: Callable[["Node"], Callable[..., Tensor] | None] | None = None


def if_all(inputs: Sequence["Node"]) -> bool:
    """The rule for the atoms of a function with no flat part: any input that has none smooths them away."""
    return all(node.atoms for node in inputs)


def if_any(inputs: Sequence["Node"]) -> bool:
    """The rule for the atoms of a function that passes one of its inputs on."""
    return any(node.atoms for node in inputs)


class Node:
    """One expression, whose `dtype` is the program's own.

    `mask` has a bit for each leaf that it depends on. `flow` keeps only the leaves that move it continuously, so a
    node without flow is discrete. `atoms` is false only if no single value has positive probability.
    """

    __slots__ = ("atoms", "dtype", "flow", "graph", "index", "inputs", "mask", "op", "shape", "size", "value")

    def __init__(self, graph: "Graph", op: Op, inputs: tuple["Node", ...], shape: Shape, dtype: torch.dtype) -> None:
        self.graph, self.op, self.inputs, self.shape, self.dtype = graph, op, inputs, shape, dtype
        self.index, self.size = len(graph.nodes), math.prod(shape)
        self.value: Tensor | None = None
        mask = flow = 0
        for node in inputs:
            mask |= node.mask
            flow |= node.flow
        self.mask: int = mask
        self.flow: int = flow if (dtype.is_floating_point or dtype.is_complex) and not op.steps else 0
        self.atoms: bool = not self.flow or op.atoms(inputs)

    @property
    def number(self) -> float | None:
        """The value of a constant whose elements are all one number."""
        return self.op.key[2] if self.value is not None else None  # type: ignore[index]

    def held_in(self, real: torch.dtype = REAL) -> torch.dtype:
        """The dtype of its values. One with atoms keeps the program's, so that its ties are the program's too."""
        return real if self.dtype is REAL or (not self.atoms and self.dtype.is_floating_point) else self.dtype

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.op.key if self.op.name in ('leaf', 'site') else self.index}>"


@dataclass(frozen=True, slots=True)
class Leaf:
    """What a leaf stands for. Every role but "flag", "case" and "slot" is standard normal noise."""

    role: str
    name: str


class Graph:
    """Makes nodes, each once, and folds constants.

    Attributes
    ----------
    recorded, transcript
        How many of the nodes came from reading the program, and a key that identifies a plain program.
    spans
        The ranges of cases that proofs have relied on.
    """

    def __init__(self) -> None:
        self.nodes: dict[Hashable, Node] = {}
        self.cases: dict[Node, Tensor] = {}  # each "case" leaf's values, in shape (cases, *leaf)
        self.findings: dict[Hashable, Any] = {}
        self.runners: dict[Hashable, Callable[..., Tensor]] = {}  # the steps that programs have in common
        self.recorded = 0
        self.transcript: Hashable = None
        self.spans: dict[Node, Range] = {}
        self._program: Hashable = None  # the fingerprint of the recorded nodes
        self._leaves: list[Node] = []
        self._known: dict[Hashable, Node] = {}  # what each number or call has come to

    def leaf(self, role: str, name: str, shape: Shape = (), dtype: torch.dtype = REAL) -> Node:
        node = self._intern(Op("leaf", key=Leaf(role, name)), (), shape, dtype)
        if not node.mask:
            node.mask = 1 << len(self._leaves)
            node.flow = node.mask if dtype.is_floating_point and role != "case" else 0
            node.atoms = not node.flow
            self._leaves.append(node)
        return node

    def leaves(self, mask: int) -> list[Node]:
        """The leaves in `mask`, oldest first."""
        found = []
        while mask:
            lowest = mask & -mask
            found.append(self._leaves[lowest.bit_length() - 1])
            mask ^= lowest
        return found

    def constant(self, value: Tensor | float, dtype: torch.dtype = REAL) -> Node:
        """A constant. A Python number takes `dtype`, and a tensor keeps its own."""
        if isinstance(value, Tensor):
            if value.ndim:
                return self._tensor(value.detach().cpu().resolve_conj().resolve_neg())
            dtype, value = value.dtype, value.item()
        if (key := (value, math.copysign(1, value.real), dtype)) not in self._known:
            self._known[key] = self._tensor(torch.tensor(value, dtype=dtype, device="cpu"))
        return self._known[key]

    def _tensor(self, tensor: Tensor) -> Node:
        array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
        uniform = array.size == 1 or (array.size and (array == array.flat[0]).all())
        number = array.flat[0].item() if uniform else None
        contents = (array.tobytes(), tensor.dtype, number if number == number else None)
        node = self._intern(Op("constant", key=contents), (), tuple(tensor.shape), tensor.dtype)
        if node.value is None:
            node.value = tensor.clone()[None, None]
        return node

    def apply(self, op: Op, inputs: Sequence[Node], shape: Shape, dtype: torch.dtype) -> Node:
        inputs = tuple(inputs)
        if (known := self._known.get(key := (op.name, op.key, inputs, shape, dtype))) is None:
            known = self._known[key] = self._made(op, inputs, shape, dtype)
        return known

    def _made(self, op: Op, inputs: tuple[Node, ...], shape: Shape, dtype: torch.dtype) -> Node:
        if op.name != "site" and all(node.value is not None for node in inputs):
            folded = runner(Node(self, op, inputs, shape, dtype))(*(node.value for node in inputs))
            return self.constant(folded[0, 0])
        simpler = op.simplify(op, inputs, shape) if op.simplify else None
        # A smooth value is held at one precision, whichever floating dtype the program gives it.
        if simpler and simpler.shape == shape and (simpler.dtype == dtype or _is_smooth(simpler, dtype)):
            return simpler
        return self._intern(op, inputs, shape, dtype)

    def use_cases(self, cases: Mapping[Node, Tensor]) -> None:
        self.cases.update(cases)
        if cases:  # what was found may hold only for the old ones
            self.findings.clear()

    def span(self, leaf: Node) -> Range:
        """The least and the most of each element of a case leaf."""
        low, high = self.spans[leaf] = self.cases[leaf].amin(0), self.cases[leaf].amax(0)
        return low, high

    def once(self, function: Callable[..., Found], *arguments: Hashable) -> Found:
        """A costly fact about some nodes, which is found only the first time."""
        if (key := (function, arguments)) not in self.findings:
            self.findings[key] = function(*arguments)
        return self.findings[key]  # type: ignore[no-any-return]

    def fingerprint(self) -> Hashable:
        """Every node so far, in a form that is equal for equal graphs."""
        nodes = islice(self.nodes.values(), self.recorded, None)
        return self._program, *[(n.op.name, n.op.key, n.shape, n.dtype, *[c.index for c in n.inputs]) for n in nodes]

    def seal(self) -> None:
        """Mark the nodes so far as the program's."""
        self._program, self.recorded = frozenset([self.fingerprint()]), len(self.nodes)  # a set remembers its hash

    def copy(self) -> tuple["Graph", Callable[[Node], Node]]:
        """A graph of its own with the same nodes and no cases, and the function that gives each node's twin there."""
        graph, twins = Graph(), list[Node]()
        graph.recorded, graph.transcript, graph._program = self.recorded, self.transcript, self._program
        for node in self.nodes.values():
            twins.append(twin := object.__new__(Node))
            twin.graph, twin.inputs = graph, tuple([twins[child.index] for child in node.inputs])
            twin.op, twin.shape, twin.dtype = op, shape, dtype = node.op, node.shape, node.dtype
            twin.index, twin.size = node.index, node.size
            twin.mask, twin.flow, twin.atoms = node.mask, node.flow, node.atoms
            twin.value = None if node.value is None else node.value.clone()
            graph.nodes[op.name, op.key, twin.inputs, shape, dtype] = twin
        graph._leaves = [twins[leaf.index] for leaf in self._leaves]
        return graph, lambda node: twins[node.index]

    def _intern(self, op: Op, inputs: tuple[Node, ...], shape: Shape, dtype: torch.dtype) -> Node:
        key = (op.name, op.key, inputs, shape, dtype)
        return self.nodes.get(key) or self.nodes.setdefault(key, Node(self, op, inputs, shape, dtype))


@contextmanager
def building() -> Iterator[None]:
    """Holds off Python's cycle collector, which would scan the many new nodes again and again, and free none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def uploaded(data: Tensor | NDArray[Any], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Data of the host's on the device. An ordinary copy would first wait for all the work that is queued there."""
    return torch.as_tensor(data, dtype=dtype, device=CPU).to(device, non_blocking=True)


def _is_smooth(node: Node, dtype: torch.dtype) -> bool:
    return not node.atoms and node.dtype.is_floating_point and dtype.is_floating_point


def runner(
    node: Node,
    held_in: Callable[[Node], torch.dtype] = Node.held_in,
    call: tuple[Callable[..., Tensor], Sequence[Node]] | None = None,
) -> Callable[..., Tensor]:
    """The operation of `node`, or another `call` that gives it, as a function of batched values."""
    op, shape, dtype = node.op, node.shape, held_in(node)
    function, inputs = call or (op.function, node.inputs)
    kinds = [held_in(child) for child in inputs]
    # Inputs meet at the higher precision, unless they can tie in float32: as max(a, 0) can with a, and an action with
    # a threshold.
    narrow = [child for child in inputs if child.held_in() is torch.float32] if not node.flow else []
    is_fixed = node.dtype is not REAL and not any(child.flow for child in inputs)
    is_tied = any(child.flow or is_fixed for child in narrow)
    common = torch.float32 if is_tied else REAL if dtype is REAL or REAL in kinds else None
    changes = []
    for at, (child, kind) in enumerate(zip(inputs, kinds, strict=True)):
        missing = len(shape) - len(child.shape) if op.style == "pointwise" else 0
        if (converts := common is not None and kind is not common and kind.is_floating_point) or missing:
            changes.append((at, converts, missing and (slice(None), slice(None), *[None] * missing)))
    function = partial(_vmapped, op, shape) if op.style == "unit" else function

    def run(*values: Tensor) -> Tensor:
        result = function(*values)
        return result if result.dtype is dtype else result.to(dtype)

    def change_and_run(*values: Tensor) -> Tensor:
        given = list(values)
        for at, converts, padding in changes:
            value = given[at].to(common) if converts else given[at]
            given[at] = value[padding] if padding else value
        return run(*given)

    return change_and_run if changes else run


def _vmapped(op: Op, shape: Shape, *values: Tensor) -> Tensor:
    batch = tuple(max(value.shape[dim] for value in values) for dim in (0, 1))
    dims = tuple(None if value.shape[:2] == (1, 1) else 0 for value in values)
    flat = [
        value[0, 0] if dim is None else value.expand(*batch, *value.shape[2:]).flatten(0, 1)
        for value, dim in zip(values, dims, strict=True)
    ]
    try:
        result: Tensor = op.function(*flat) if batch == (1, 1) else torch.vmap(op.function, dims)(*flat)
        return result.reshape((*batch, *shape))
    except (RuntimeError, IndexError, ValueError) as error:
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        if "vmap" in reason or "Batching rule" in reason:
            reason = "torch can't run it on many units at once. Write it with plain tensor operations."
        raise Error(f"{op.name} fails for some units{op.origin}: {reason}") from error


def walk(roots: Iterable[Node], stop: Callable[[Node], Any] | None = None) -> Iterator[Node]:
    """The nodes under `roots`, each after its inputs. A node for which `stop` is true is left out and not entered."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif node not in seen:
            seen.add(node)
            if stop is None or not stop(node):
                stack.append((node, True))
                stack.extend([(child, False) for child in reversed(node.inputs) if child not in seen])


def rebuilt(node: Node, inputs: Sequence[Node]) -> Node:
    """`node` with other inputs."""
    return node if tuple(inputs) == node.inputs else node.graph.apply(node.op, inputs, node.shape, node.dtype)


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """`roots` with some nodes, none of them constant, replaced. The replacements themselves are left as they are."""
    touched, done = union(replacements), dict(replacements)
    rewrite([root for root in roots if root.mask & touched], done, touched)
    return [done.get(root, root) for root in roots]


def rewrite(roots: Sequence[Node], done: dict[Node, Node], touched: int | None = None) -> list[Node]:
    """`substitute`, adding what it rebuilds to `done`. If given, only nodes with a leaf in `touched` can change."""
    for node in walk(roots, lambda node: node in done or (touched is not None and not node.mask & touched)):
        done[node] = rebuilt(node, [done.get(child, child) for child in node.inputs])
    return [done.get(root, root) for root in roots]


def transform(roots: Sequence[Node], change: Callable[[Node, list[Node]], Node | None]) -> list[Node]:
    """`roots` rebuilt from the leaves up. `change` takes a node and its new inputs, and may give another node."""
    done: dict[Node, Node] = {}
    for node in walk(roots):
        inputs = [done[child] for child in node.inputs]
        done[node] = change(node, inputs) or rebuilt(node, inputs)
    return [done[root] for root in roots]


def union(nodes: Iterable[Node]) -> int:
    """The mask of every leaf that `nodes` depend on."""
    mask = 0
    for node in nodes:
        mask |= node.mask
    return mask


def frontier(roots: Sequence[Node], mask: int) -> list[Node]:
    """The largest parts of `roots`, constants aside, that depend on no leaf in `mask`."""
    inside = walk(roots, lambda node: not node.mask & mask)
    parts = [*roots, *(child for node in inside for child in node.inputs)]
    return list(dict.fromkeys(part for part in parts if part.mask and not part.mask & mask))


def leaf_of(node: Node) -> Leaf:
    assert isinstance(node.op.key, Leaf)
    return node.op.key
