"""A user's function of a DataFrame, as a function of rows of numbers, and the tables that it is read on."""

import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd

from pa_sim.errors import Error, listed
from pa_sim.estimation.units import read_units
from pa_sim.gaps.additive.covariates import population_of, varying
from pa_sim.gaps.additive.population import CovariateRows, Indices, mixture
from pa_sim.learners.units import Units
from pa_sim.tables.cells import cell, is_categorical, parse_column, plain, require_covariate
from pa_sim.tables.columns import as_table, column_names, load_columns
from pa_sim.tables.rows import as_names, numbers_of
from pa_sim.terms import Array

ROWS_IN_QUICK_LOOK = 256


@dataclass(frozen=True)
class CellDecoder:
    """How to turn a covariate's numbers back into the cells that the user's function expects.

    A categorical covariate has its parsed `categories`, and the original `cells` that they stand for.
    """

    name: Any
    dtype: Any
    categories: pd.Index | None = None
    cells: Any = None

    def decode(self, values: Array) -> Any:
        if self.categories is not None:
            return self.cells.take(values.astype(np.intp))
        if self.dtype.kind in "biu" and (values == values.round()).all():
            return values.astype(bool if self.dtype.kind == "b" else np.int64)
        return values

    def encode(self, raw: pd.Series) -> Array:
        parsed = parse_column(raw, number=self.categories is None, category=self.categories is not None)
        if (blank := parsed.isna().to_numpy()).any():
            raise Error(f"{cell(parsed, blank)}. Components can be evaluated only at complete rows.")
        if self.categories is None:
            return numbers_of(parsed)
        codes = self.categories.get_indexer(parsed.astype(object))
        if (codes < 0).any():
            raise Error(f"{cell(parsed, codes < 0)}, and the categories are {listed(map(plain, self.categories))}.")
        return np.asarray(codes, dtype=float)


@dataclass(frozen=True)
class Function:
    """Calls `f` on the `active` columns, with every other column held at its value in `typical`."""

    f: Callable[[pd.DataFrame], Any]
    columns: tuple[CellDecoder, ...]
    typical: Array
    active: tuple[int, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        # Users pass lambdas, which plain pickle refuses.
        return _restore, (cloudpickle.dumps(self.f), self.columns, self.typical, self.active)

    def __call__(self, values: Array) -> Array:
        """The function at each row, as one column."""
        try:
            with np.errstate(all="ignore"):  # a value that isn't finite is refused below, with its row
                output = self.f(self._frame(values))
        except Exception as error:
            names, problem = listed(column.name for column in self.columns), f"{type(error).__name__}: {error}"
            raise Error(f"f failed on a DataFrame with the columns {names}. {problem}") from error
        try:
            result = np.array(output.detach().numpy() if hasattr(output, "detach") else output, dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise Error(f"f must return numbers, one for each row: {error}.") from error
        if result.shape not in ((len(values),), (len(values), 1)):
            raise Error(f"f must return one number for each row, but for {len(values):,} it gave shape {result.shape}.")
        if not (finite := np.isfinite(result).ravel()).all():
            row = int(np.argmin(finite))
            at = ", ".join(f"{name} = {plain(cells[0])!r}" for name, cells in self._frame(values[[row]]).items())
            raise Error(f"f gave {result.ravel()[row]} at {at}. It must be finite wherever the components read it.")
        return result.reshape(-1, 1)

    @cached_property
    def _header(self) -> pd.Index:
        return pd.Index([column.name for column in self.columns])

    def _frame(self, values: Array) -> pd.DataFrame:
        """A new table each time, because `f` may write into it."""
        if len(self.active) == len(self.columns):
            full = values.copy(order="F")
        else:
            full = np.tile(self.typical[:, None], len(values)).T
            full[:, list(self.active)] = values
        if all(column.categories is None and column.dtype.kind == "f" for column in self.columns):
            return pd.DataFrame(full, columns=self._header, copy=False)
        return pd.DataFrame(
            {c.name: c.decode(cells) for c, cells in zip(self.columns, full.T, strict=True)}, copy=False
        )

    def restricted(self, active: Sequence[int]) -> "Function":
        return Function(self.f, self.columns, self.typical, tuple(active))

    def encode(self, data: Any) -> Array:
        """The active columns of a table, as numbers, in the table's order."""
        raw = load_columns(data, [column.name for column in self.columns])
        values = [self.columns[place].encode(raw[self.columns[place].name]) for place in self.active]
        return np.array(values).reshape(-1, len(raw)).T


def _restore(pickled: bytes, *fields: Any) -> Function:
    return Function(pickle.loads(pickled), *fields)


@dataclass(frozen=True)
class Samples:
    """Each table's complete rows of the active covariates, where in the table each row was, and what was dropped."""

    populations: list[CovariateRows]
    places: list[Indices]
    units: Units
    notes: tuple[str, ...]
    _frames: list[pd.DataFrame]
    _active: list[int]

    def stacked(self) -> pd.DataFrame:
        return pd.concat(self._frames, ignore_index=True).iloc[:, self._active]


def read_function(
    f: Any,
    tables: Mapping[str, Any],
    *,
    covariates: Any,
    categorical: Collection[str],
    missing: Collection[object],
    weights: Any,
    cluster: str | None,
    counts: str | None,
    drop_unread: bool = True,
) -> tuple[Function, Samples]:
    """`f`, and the rows of the named `tables`.

    The active covariates are those that vary and, with `drop_unread`, that `f` responds to. The others have no
    components, so a simulated population can bring its outcome and its noise along.
    """
    f = _as_function(f)
    loaded = {role: as_table(table) for role, table in tables.items()}
    roles = [name for name in (weights, cluster, counts) if isinstance(name, str)]
    names = as_names(covariates) if covariates is not None else _common_columns(loaded, roles)
    if not names:
        raise Error("There are no covariates. Give a table with at least one column.")

    frames, places, originals, units, labels, notes = [], [], [], [], list[pd.Series](), list[str]()
    for role, table in loaded.items():
        try:
            raw = load_columns(table, list(dict.fromkeys([*names, *roles])))
            raw.index = table.index if isinstance(weights, pd.Series) and hasattr(table, "index") else raw.index
            options = {"weights": weights, "cluster": cluster, "counts": counts, "categorical": categorical}
            rows, own = read_units(raw, labels=names, missing=missing, **options)
        except Error as error:
            raise Error(f"In {role}: {error}") from None
        frames.append(rows.frame[names])
        places.append(rows.places)
        originals.append(raw)
        units.append(own)
        labels += [] if cluster is None else [rows.frame[cluster].astype(object).map(plain).astype(str)]
        notes += [f"In {role}: {note}" for note in rows.notes]
    columns = tuple(_unite(name, frames, originals, places) for name in names)

    populations = [population_of(frame, own.weights) for frame, own in zip(frames, units, strict=True)]
    values = reduce(mixture, populations).values
    step = max(len(values) // ROWS_IN_QUICK_LOOK, 1)
    typical = np.sort(values[::step], axis=0)[len(values[::step]) // 2]
    function, active = Function(f, columns, typical, tuple(range(len(names)))), varying(values)
    if drop_unread:
        active = [j for j in active if _responds(function, values[::step], j) or _responds(function, values, j)]
    for place in active:
        if columns[place].categories is not None:
            require_covariate(pd.concat([frame[names[place]] for frame in frames]))
    kept = [population.select(active) for population in populations]
    each = np.concatenate([np.ones(len(own.weights)) if own.counts is None else own.counts for own in units])
    clusters = pd.factorize(pd.concat(labels))[0] if labels else None  # one label is one cluster, in either table
    together = Units(np.concatenate([own.weights for own in units]), each if (each > 1).any() else None, clusters)
    return function.restricted(active), Samples(kept, places, together, tuple(notes), frames, active)


def _as_function(f: Any) -> Callable[[pd.DataFrame], Any]:
    """A fitted classifier stands for its probability of the second class, and any other model for its prediction."""
    if hasattr(f, "predict_proba"):
        if len(classes := getattr(f, "classes_", (0, 1))) != 2:
            raise Error(
                f"f is a classifier of {len(classes)} classes, so it has no one probability. Pass that of one class, "
                "such as lambda rows: model.predict_proba(rows)[:, 0]."
            )
        return lambda rows: np.asarray(f.predict_proba(rows))[:, 1]
    if hasattr(f, "classes_"):
        raise Error(
            "f is a classifier that gives no probabilities, and its labels would hide most of what it does. Pass its "
            "decision_function, or wrap it in CalibratedClassifierCV."
        )
    if not callable(function := getattr(f, "predict", f)):
        raise Error(f"f must be a function of a DataFrame, or a fitted model with predict, not {f!r}.")
    return function  # type: ignore[no-any-return]


def _common_columns(tables: Mapping[str, Any], besides: Sequence[str]) -> list[Any]:
    first, *others = ([name for name in column_names(table) if name not in besides] for table in tables.values())
    for names in others:
        if odd := [name for name in (*first, *names) if (name in first) != (name in names)]:
            raise Error(f"Only one of {' and '.join(tables)} has the column {listed(odd)}. List covariates to use.")
    return first


def _unite(name: Any, frames: list[pd.DataFrame], originals: list[pd.DataFrame], places: list[Indices]) -> CellDecoder:
    """Give the column `name` the same categories in each of `frames`."""
    kinds = {is_categorical(frame[name]) for frame in frames}
    if len(kinds) > 1:
        raise Error(f"Column {name!r} holds numbers in one table and labels in the other. Make them alike.")
    if not kinds.pop():
        return CellDecoder(name, np.result_type(*(_number_type(raw[name].dtype) for raw in originals)))
    firsts = [frame[name].drop_duplicates() for frame in frames]
    parsed = pd.concat([first.astype(object) for first in firsts])
    cells = pd.concat(
        [raw[name].iloc[at[first.index]] for raw, at, first in zip(originals, places, firsts, strict=True)]
    )
    codes, categories = pd.factorize(parsed, sort=True)
    for frame in frames:
        frame[name] = frame[name].cat.set_categories(categories)
    return CellDecoder(name, cells.dtype, categories, cells.array.take(np.unique(codes, return_index=True)[1]))


def _number_type(dtype: Any) -> type:
    return {"b": bool, "i": int, "u": int}.get(dtype.kind, float)


def _responds(function: Function, values: Array, column: int) -> bool:
    """Whether shuffling a column changes the function. If shuffled rows make it fail, it reads the column."""
    before, shuffled = function(values), values.copy(order="F")
    shuffled[:, column] = np.random.default_rng(0).permutation(values[:, column])
    try:
        return not np.array_equal(function(shuffled), before)
    except Error:
        return True
