"""Running expressions on batches of units."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from pa_sim.scm.expressions.graph import CPU, REAL, Node, runner, uploaded, walk

Values = Mapping[Node, Tensor]

IN_PLACE: dict[str, Callable[..., Tensor]] = {"add": Tensor.add_, "relu": Tensor.relu_, "tanh": Tensor.tanh_}


class Program:
    """The steps that compute `outputs` from the leaves, or from the nodes in `known`.

    Values have two batch dimensions, either of which may be 1, before the unit's own. They are freed after their
    last use. `width` is the most elements alive at once, per unit. Smooth values are computed in `real`, and so are
    all continuous ones if there is no need to keep their `ties`.
    """

    def __init__(
        self, outputs: Sequence[Node], known: Sequence[Node] = (), *, real: torch.dtype = REAL, ties: bool = True
    ) -> None:
        def held_in(node: Node) -> torch.dtype:
            return node.held_in(real) if ties or not (node.flow and node.dtype.is_floating_point) else real

        self.outputs = tuple(outputs)
        given = set(known)
        nodes = list(walk(outputs, given.__contains__))
        uses = Counter([*outputs, *(child for node in nodes for child in node.inputs)])
        self.inputs = [node for node in (*known, *nodes) if uses[node] and (node in given or node.op.name == "leaf")]
        self._dtypes = {node: held_in(node) for node in self.inputs}
        self._constants = {node: node.value.to(held_in(node)) for node in nodes if node.value is not None}
        self._on_device: dict[torch.device, dict[Node, Tensor]] = {}

        calls = {
            node: _call(node, lambda child: uses[child] == 1 and child not in given) for node in nodes if node.inputs
        }
        fused = {child for node, (_, inputs) in calls.items() for child in node.inputs if child not in inputs}
        order = [node for node in calls if node not in fused]
        last_use = {child: node for node in order for child in calls[node][1]}
        self._steps, runners = [], order[0].graph.runners if order else {}
        kept, alive = set(outputs), sum(node.size for node in self.inputs)
        self.width = max(alive, 1)
        for node in order:
            function, inputs = calls[node]
            done = [child for child in set(inputs) if last_use[child] is node and child not in kept]
            key = node, inputs, real, ties, function is IN_PLACE.get(node.op.name)
            if (step := runners.get(key)) is None:
                step = runners[key] = runner(node, held_in, (function, inputs))
            self._steps.append((node, step, inputs, done))
            self.width = max(self.width, alive := alive + node.size)
            alive -= sum(child.size for child in done if child.mask)

    def __call__(self, values: Values, device: torch.device) -> list[Tensor]:
        return list(self.stream(values, device))

    def stream(
        self, values: Values, device: torch.device, memory: dict[Node, Tensor] | None = None
    ) -> Iterator[Tensor]:
        """Each output in turn, computed only when it is asked for. Between two, the caller may change `memory`."""
        if device not in self._on_device:
            self._on_device[device] = self._constants if device == CPU else _together(self._constants, device)
        memory = {} if memory is None else memory
        memory |= self._on_device[device]
        for node, dtype in self._dtypes.items():
            memory[node] = value if (value := values[node]).dtype is dtype else value.to(dtype)
        steps = iter(self._steps)
        for output in self.outputs:
            while output not in memory:
                node, function, inputs, done = next(steps)
                memory[node] = function(*[memory[child] for child in inputs])
                for child in done:
                    del memory[child]
            yield memory[output]


def _together(constants: Values, device: torch.device) -> dict[Node, Tensor]:
    """The constants on a device, by one copy for each dtype."""
    found: dict[Node, Tensor] = {}
    for dtype in {value.dtype for value in constants.values()}:
        alike = {node: value for node, value in constants.items() if value.dtype is dtype}
        whole = uploaded(torch.cat([value.flatten() for value in alike.values()]), device)
        parts = whole.split([value.numel() for value in alike.values()])
        found |= {node: part.view(value.shape) for (node, value), part in zip(alike.items(), parts, strict=True)}
    return found


def _call(node: Node, private: Callable[[Node], bool]) -> tuple[Callable[..., Tensor], tuple[Node, ...]]:
    """The function and inputs of one step. A sum absorbs a product that nothing else reads, saving a pass.

    A layer's bias and activation overwrite its product, which keeps a wide layer in the cache.
    """
    if node.op.name in IN_PLACE and node.shape:
        first, *others = sorted(node.inputs, key=lambda child: not child.mask)
        is_alike = (first.shape, first.dtype) == (node.shape, node.dtype)
        if is_alike and _is_scratch(first, private) and not any(child.mask for child in others):
            return IN_PLACE[node.op.name], (first, *others)
    if node.op.name == "add" and not node.atoms:
        for other, product in (node.inputs, node.inputs[::-1]):
            alike = product.shape == node.shape == other.shape and not product.atoms
            if product.op.name in ("mul", "scale") and alike and private(product):
                for factor, rest in (product.inputs, product.inputs[::-1]):
                    if factor.number is not None and rest.shape == node.shape:
                        return partial(torch.add, alpha=factor.number), (other, rest)
                return torch.addcmul, (other, *product.inputs)
    return (node.op.prepare and node.op.prepare(node)) or node.op.function, node.inputs


def _is_scratch(node: Node, private: Callable[[Node], bool]) -> bool:
    """Whether the node's floating-point value is in memory of its own, which only one step reads."""
    if node.op.name == "reshape":
        return private(node) and _is_scratch(node.inputs[0], private)
    return private(node) and node.op.name in ("matvec", "add") and node.dtype.is_floating_point


def evaluate(outputs: Sequence[Node], values: Values, device: torch.device) -> list[Tensor]:
    """Run `outputs` once."""
    return Program(outputs, list(values))(values, device)
