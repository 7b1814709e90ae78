"""What a few trial runs show of a program: its data plate, and where each column of its arguments goes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import pyro
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import biject_to

from pa_sim.errors import Error, listed, require_known
from pa_sim.fitting.plates.arguments import Call
from pa_sim.fitting.plates.running import Statement, run, without_axis

ROWS_COMPARED = 6  # a program that mixes its rows gives itself away at nearly every one
ADVICE = (
    "Pass each column that it reads as a tensor argument with the rows first, and compute whatever spans the rows, "
    "such as x.mean(), before the call."
)


class Slot(NamedTuple):
    """Some of an argument's columns, as positions in one flattened row."""

    argument: str
    positions: tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """How one row runs.

    Attributes
    ----------
    columns
        The arguments that have a value for each row.
    covariates
        For each argument, the columns that no site observes.
    links
        For an observed site, the columns that hold its `obs=`. Later sites may read those, and not the site.
    axes
        The axis of the rows in each site that has one.
    """

    plate: str
    rows: int
    columns: dict[str, Tensor]
    covariates: list[Slot]
    links: dict[str, Slot]
    axes: dict[str, int]
    parameters: tuple[str, ...]


def lay_out(call: Call, plate: str | None) -> Layout:
    """Find the layout, and refuse a program whose single rows differ from those that it was fitted to."""
    with _undisturbed():
        try:
            whole = _traced(call, None, {})
        except Error:
            raise
        except Exception as error:
            raise Error(f"The model raised {type(error).__name__} on these arguments: {error}") from error
        arrays = call.arrays()
        plate, rows = _data_plate(whole, arrays, plate)
        trial = _Trial(call, whole, plate, rows, {name: each for name, each in arrays.items() if len(each) == rows})
        trial.require_same_rows()
        covariates, links = trial.roles()
    outside = [statement for statement, _ in whole.values() if plate not in statement.plates]
    parameters = [statement.name for statement in outside if statement.given is None]
    return Layout(plate, rows, trial.columns, covariates, links, trial.axes, tuple(parameters))


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Trial runs leave no mark on the caller's handlers or random state. Missing cells may be NaN in them."""
    with torch.random.fork_rng([]), torch.no_grad(), pyro.validation_enabled(False), poutine.block():
        torch.manual_seed(0)
        yield


class _Seen(NamedTuple):
    statement: Statement
    value: Tensor

    @property
    def mechanism(self) -> Tensor:
        """What changes if the site's mechanism does."""
        return self.value if self.statement.is_deterministic else self.statement.distribution.log_prob(self.value)


def _traced(program: Callable[[], object], single: str | None, values: Mapping[str, Tensor]) -> dict[str, _Seen]:
    """Each statement and its value, which is taken from `values` if it is there."""
    seen: dict[str, _Seen] = {}

    def answer(statement: Statement) -> Tensor:
        value = statement.given if statement.is_deterministic else values.get(statement.name, statement.given)
        if value is None:
            value = statement.distribution.sample()
            with suppress(NotImplementedError):  # a vague prior's draws make every density flat, or overflow
                inward = biject_to(statement.distribution.support)
                value = inward(torch.rand(inward.inverse_shape(value.shape), dtype=value.dtype) - 0.5)
        seen[statement.name] = _Seen(statement, value)
        return value

    run(program, answer, single)
    return seen


def _data_plate(whole: Mapping[str, _Seen], arrays: Mapping[str, Tensor], name: str | None) -> tuple[str, int]:
    """The plate around the observations. Among several, the outermost, if it alone is as long as the arguments."""
    sizes, observed, around = dict[str, int](), set[str](), defaultdict[str, set[str]](set)
    for statement in (each for each, _ in whole.values() if not each.is_deterministic):
        axes = {plate: axis for plate, axis in statement.plates.items() if axis is not None}
        for depth, (plate, axis) in enumerate(axes.items()):
            sizes[plate] = max(sizes.get(plate, 1), statement.distribution.batch_shape[axis])
            around[plate].update(list(axes)[:depth])
        observed.update(axes if statement.is_observed else ())
    if not sizes:
        raise Error(
            "The model has no data plate. Put the sites of its rows inside `with pyro.plate('data', len(y)):`, and "
            "not in a for loop. A program that already describes one unit needs no pa.unit."
        )
    if name is not None:
        require_known(name, sizes, "plate")
        return name, sizes[name]
    candidates = [plate for plate in sizes if plate in observed] or list(sizes)
    lengths = {len(array) for array in arrays.values()}
    candidates = [plate for plate in candidates if sizes[plate] in lengths] or candidates
    # Data with the rows last, such as words by documents, are as long as an inner plate.
    candidates = [plate for plate in sizes if any(plate == each or plate in around[each] for each in candidates)]
    if len(candidates) > 1:
        raise Error(
            f"Any of the plates {listed(candidates)} could hold the rows. Name one, as plate={candidates[0]!r}."
        )
    return candidates[0], sizes[candidates[0]]


def _equal(first: Tensor, second: Tensor, tolerance: float = 0.0) -> bool:
    same_shape = first.shape == second.shape
    return same_shape and torch.allclose(first.double(), second.double(), tolerance, tolerance, equal_nan=True)


class _Trial:
    """Single rows, run with the values that the sites had in the run on the `whole` data."""

    def __init__(self, call: Call, whole: dict[str, _Seen], plate: str, rows: int, columns: dict[str, Tensor]):
        self.call, self.whole, self.plate, self.rows, self.columns = call, whole, plate, rows, columns
        inside = [statement for statement, _ in whole.values() if plate in statement.plates]
        if factors := [statement.name for statement in inside if statement.is_factor]:
            raise Error(
                f"The factor {listed(factors)} in plate {plate!r} weighs each row, but says nothing of how to draw "
                "one. Write it as a pyro.sample with obs=."
            )
        self.axes = {s.name: axis for s in inside if not s.is_deterministic and (axis := s.plates[plate]) is not None}
        self.sampled = list(self.axes)
        self.values = {name: seen.value for name, seen in whole.items()}
        self.values |= {
            name: self.values[name].expand(whole[name].statement.distribution.shape()) for name in self.axes
        }

    def _row(self, row: int) -> dict[str, Tensor]:
        return {name: column[row] for name, column in self.columns.items()}

    def _run(self, row: int, changed: Mapping[str, Tensor] | None = None) -> dict[str, _Seen]:
        values = self.values | {name: self.values[name].narrow(self.axes[name], row, 1) for name in self.sampled}
        try:
            return _traced(self.call.on_row({**self._row(row), **(changed or {})}, self.rows), self.plate, values)
        except Exception as error:
            raise Error(f"The model can't run on a single row: {type(error).__name__}: {error}. {ADVICE}") from error

    def require_same_rows(self) -> None:
        densities = {name: self.whole[name].mechanism for name in self.sampled}
        for row in torch.linspace(0, self.rows - 1, ROWS_COMPARED).long().tolist():
            single = self._run(row)
            for name, density in densities.items():
                axis, d = self.axes[name], single[name].statement.distribution
                if d.batch_shape[axis] != 1 or not _equal(
                    without_axis(d, axis).log_prob(self.values[name].select(axis, row)), density.select(axis, row), 1e-3
                ):
                    raise Error(
                        f"Site {name!r} has another distribution in a single row than among all {self.rows:,}, so "
                        f"the model reads other rows, or data from outside its arguments. {ADVICE}"
                    )
        for name, (statement, value) in single.items():
            shrunk = [axis for axis, size in enumerate(value.shape) if size != self.values[name].shape[axis]]
            if statement.is_deterministic and shrunk:
                self.axes[name] = shrunk[0]

    def roles(self) -> tuple[list[Slot], dict[str, Slot]]:
        """The covariates and the links."""
        observed = [name for name in self.sampled if self.whole[name].statement.is_observed]
        slots = {name: slot for name in observed if (slot := self._slot(name))}
        order, covariates = list(self.whole), list[Slot]()
        for name, slot in slots.items():
            if (readers := self._reach(slot)[0]) and order.index(readers[0]) <= order.index(name):
                raise Error(
                    f"Site {readers[0]!r} reads the argument {slot.argument!r} before site {name!r} observes it. "
                    f"Move {name!r} up, so that causes come before their effects."
                )
        taken = Counter((slot.argument, position) for slot in slots.values() for position in slot.positions)
        for argument, column in self.columns.items():
            left = tuple(position for position in range(column[0].numel()) if not taken[argument, position])
            readers, observers = self._reach(Slot(argument, left)) if left else ([], [])
            if readers and observers:
                raise Error(
                    f"Site {observers[0]!r} observes a function of the argument {argument!r}, which site "
                    f"{readers[0]!r} reads too. Transform it before the call, or read the value that pyro.sample "
                    f"returns for {observers[0]!r}."
                )
            if left and not observers and (readers or argument not in self.whole):
                covariates.append(Slot(argument, left))
        if clash := [slot.argument for slot in covariates if slot.argument in self.whole]:
            raise Error(f"{listed(clash)} names both a site and a covariate among the arguments. Rename one.")
        return covariates, {name: slot for name, slot in slots.items() if name != order[-1]}

    def _slot(self, site: str) -> Slot | None:
        """The columns that are the observations of `site`, as they stand."""
        observed = self.values[site].movedim(self.axes[site], 0).reshape(self.rows, -1).double()
        weights = torch.rand(self.rows, dtype=torch.float64) / self.rows
        for argument, column in self.columns.items():
            table = column.reshape(self.rows, -1).double()
            sums, positions = weights @ table.nan_to_num(), list[int]()
            for wanted in observed.T:  # float32 may have rounded them
                near = torch.isclose(sums, weights @ wanted.nan_to_num(), 1e-4, 1e-4).nonzero()[:, 0].tolist()
                positions += [at for at in near if at not in positions and _equal(table[:, at], wanted, 1e-6)][:1]
            slot = Slot(argument, tuple(positions))
            # Two arguments may be equal by chance, so the one must also be seen to reach the site, if it varies.
            if len(positions) == observed.shape[1] and (site in self._reach(slot)[1] or not observed.diff(dim=0).any()):
                return slot
        return None

    def _reach(self, slot: Slot) -> tuple[list[str], list[str]]:
        """The sites whose distributions change with `slot`, and those whose observations do."""
        column, positions = self.columns[slot.argument], list(slot.positions)
        table = column.reshape(self.rows, -1)
        cells = table[:, positions].double()
        extremes = [*cells.nan_to_num(-torch.inf).argmax(0).tolist(), *cells.nan_to_num(torch.inf).argmin(0).tolist()]
        others = list(dict.fromkeys(extremes))
        readers, observers = set[str](), set[str]()
        for row in torch.linspace(0, self.rows - 1, ROWS_COMPARED).long().tolist():
            before = self._run(row)
            for other in others[:: max(len(others) // ROWS_COMPARED, 1)]:
                changed = table[row].clone()
                changed[positions] = table[other, positions]
                for name, after in self._run(row, {slot.argument: changed.reshape(column.shape[1:])}).items():
                    if name in self.axes and not _equal(after.mechanism, before[name].mechanism):
                        readers.add(name)
                    new, old = after.statement.given, before[name].statement.given
                    if new is not None and old is not None and after.statement.is_observed and not _equal(new, old):
                        observers.add(name)
        return [name for name in self.whole if name in readers], [name for name in self.whole if name in observers]
