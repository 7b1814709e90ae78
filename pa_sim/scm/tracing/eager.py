"""The check of a record against the program itself, run by plain torch on a few units."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pa_sim.errors import Error
from pa_sim.scm.expressions.graph import CPU, REAL, Node
from pa_sim.scm.expressions.program import Program
from pa_sim.scm.sites import Site, markers_under
from pa_sim.scm.tracing.paths import Fork
from pa_sim.scm.tracing.statements import (
    BEFORE_DO,
    Handler,
    Message,
    Reading,
    inputs_of,
    intervener,
    is_computed,
    unwrapped,
)

# A small program is run on many units, and a large one, which mostly repeats itself, on few.
MOST_UNITS, LEAST_UNITS, STATEMENTS = 8, 2, 100
CANDIDATES = 8  # a value is the lowest or highest of this many draws, so that few units meet both sides of a kink
TOLERANCE = 1e-4  # float32's rounding, over a few hundred operations
NUDGES, NUDGE, ROOM = 6, 2e-6, 16.0  # a mismatch may be `ROOM` times what rounding is seen to move the value by


class _NoDraw(Exception):
    """A parameter is invalid, which the check of the prior reports better."""


class EagerRun(Handler):
    """One run of the program by plain torch. `inputs` are what its statements were given.

    The `computed` sites keep their own values in spite of evidence, since the program may go on with either tensor.
    """

    def __init__(self, values: Mapping[str, Tensor], computed: Collection[str]) -> None:
        super().__init__()
        self.values, self._computed = dict(values), computed
        self.inputs: dict[str, dict[str, Tensor]] = {}

    def value_of(self, site: Site) -> Tensor:
        return self.values[site.name].to(site.example).expand_as(site.example).clone()

    def result(self, name: str, value: Tensor) -> None:
        self.inputs[name] = {"value": value}

    def statement(self, message: Message) -> None:
        name = message["name"]
        self.inputs[name] = {key: tensor.clone() for key, tensor in inputs_of(message)}
        if name in self._computed:
            message["value"] = unwrapped(message["fn"]).v
        value = torch.as_tensor(_drawn(message) if message["value"] is None else message["value"])
        # The program may write into what it is given, which must change neither the record nor the user's data.
        kept, message["value"] = (value.clone(), value) if is_computed(message) else (value, value.clone())
        if handler := intervener(message):
            self.values[BEFORE_DO.format(name)], kept = kept, torch.as_tensor(handler.data[name]).clone()
        self.values[name] = kept


def _drawn(message: Message) -> Tensor:
    d = message["fn"]
    try:
        if not (message["args"] or message["kwargs"]) and math.prod((*d.batch_shape, *d.event_shape)) < 1000:
            draws = d.sample(torch.Size([CANDIDATES]))
            if draws.shape == (CANDIDATES, *d.batch_shape, *d.event_shape):
                sums = draws.reshape(CANDIDATES, -1).sum(1)
                return draws[(0, sums.argmin(), sums.argmax())[int(torch.randint(3, ()))]].clone()  # type: ignore[no-any-return]
        return d.sample(*message["args"], **message["kwargs"])  # type: ignore[no-any-return]
    except (RuntimeError, ValueError) as error:
        raise _NoDraw from error


def check(root: Fork, program: Callable[[Any], object], given: Sequence[Mapping[str, Tensor]] | None) -> list[EagerRun]:
    """Refuse a record that differs from `program`. A function of sites is `given` the values of the model's units."""
    count = min(MOST_UNITS, max(LEAST_UNITS, STATEMENTS // max(len(root.reading.inputs), 1)))
    sites = (site for reading in root.readings() for site in reading.sites.values())
    computed = {site.name for site in sites if site.kind == "deterministic" and site.observation is not None}
    units, errors = [], []
    with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        torch.default_generator.manual_seed(0)
        for values in [{}] * count if given is None else given:
            try:
                with EagerRun(values, computed) as unit:
                    program(unit)
                units.append(unit)
            except Exception as error:  # a unit that is far out may fail, and the engines then refuse what matters
                errors.append(error)
        if errors and not units and not any(isinstance(error, _NoDraw) for error in errors):
            raise errors[0]
        groups: dict[Reading, list[EagerRun]] = defaultdict(list)
        for unit in units:
            groups[_path_of(unit, root)].append(unit)
        for reading, group in groups.items():
            _compare(reading, group)
    return units


def _path_of(unit: EagerRun, fork: Fork) -> Reading:
    while fork.choice is not None:
        taken = _evaluated([fork.choice.node], [unit])[0].item()
        fork = fork.branches.get(taken) or next(iter(fork.branches.values()))
    return fork.reading


def _compare(reading: Reading, units: Sequence[EagerRun]) -> None:
    for unit in units:
        for name in (
            name for name in (*reading.inputs, *unit.inputs) if (name in unit.inputs) != (name in reading.inputs)
        ):
            raise _mismatch(reading, name)
    # A distribution that outlives a run may have cached further tensors since.
    pairs = [
        (name, recorded, [unit.inputs[name][key] for unit in units])
        for name, inputs in reading.inputs.items()
        for key, recorded in inputs.items()
        if all(key in unit.inputs[name] for unit in units)
    ]
    nodes = [recorded for _, recorded, _ in pairs if isinstance(recorded, Node)]
    values = dict(zip(nodes, _evaluated(nodes, units), strict=True))
    for name, recorded, seen in pairs:
        if any(tensor.shape != recorded.shape for tensor in seen):
            raise _mismatch(reading, name)
        found, eager = values[recorded] if isinstance(recorded, Node) else _array(recorded), _array(torch.stack(seen))
        if not _agree(found, eager, 0.0) and not (
            isinstance(recorded, Node) and _agree(found, eager, _rounding(recorded, units, found))
        ):
            raise _mismatch(reading, name)


def _rounding(node: Node, units: Sequence[EagerRun], found: NDArray[Any]) -> NDArray[Any]:
    """How far float32 can move a value, as where a difference cancels or a unit lies at a threshold."""
    others = [_evaluated([node], units, NUDGE)[0] for _ in range(NUDGES)]
    others += _evaluated([node], units, real=torch.float32) if node.flow else []
    with np.errstate(invalid="ignore"):
        spread = np.nan_to_num(np.abs([other - found for other in others]), nan=np.inf).max(0)
    return ROOM * spread + TOLERANCE / 10 * (1 + np.abs(found[np.isfinite(found)]).max(initial=0.0))  # type: ignore[no-any-return]


def _agree(found: NDArray[Any], eager: NDArray[Any], slack: Any) -> bool:
    if (same := found == eager).all():
        return True
    with np.errstate(invalid="ignore"):
        near = np.abs(found - eager) <= TOLERANCE * np.abs(found) + slack
    overflows = np.isinf(eager) & (np.abs(found) > np.finfo(np.float32).max)
    return bool((same | near | overflows | (np.isnan(found) & np.isnan(eager))).all())


def _evaluated(
    nodes: Sequence[Node], units: Sequence[EagerRun], nudge: float = 0.0, real: torch.dtype = REAL
) -> list[NDArray[Any]]:
    """The values of `nodes`, with each site at the value that it had in each unit."""
    known = {}
    for node in sorted(markers_under(nodes), key=lambda node: node.index):
        try:
            value = torch.stack([unit.values[str(node.op.key)].expand(node.shape) for unit in units]).cpu()[:, None]
        except (RuntimeError, KeyError) as error:
            raise _changes(f"Site {node.op.key!r}") from error
        is_nudged = nudge and not node.atoms
        known[node] = value + nudge * (1 + value.abs()) * torch.randn(value.shape, device=CPU) if is_nudged else value
    return [_array(value[:, 0]) for value in Program(nodes, list(known), real=real)(known, CPU)]


def _array(tensor: Tensor) -> NDArray[Any]:
    return tensor.detach().to(CPU, torch.complex128 if tensor.is_complex() else REAL).numpy()


def _mismatch(reading: Reading, name: str) -> Error:
    site = reading.sites.get(name)
    return _changes(f"{site.subject}{site.line * (site.kind != 'function')}" if site else f"Site {name!r}")


def _changes(subject: str) -> Error:
    return Error(
        f"{subject} is not what pa_sim recorded when the model is run again. Either it changes from one run to the "
        "next, or it takes a step that can't be followed. Draw all randomness with pyro.sample, and not from NumPy or "
        "the random module, keep no state between runs, and pass sampled values only to plain torch."
    )
