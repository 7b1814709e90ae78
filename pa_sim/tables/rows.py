"""A user's table as complete, typed rows in an order that does not depend on the user's."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pa_sim.errors import Error, listed
from pa_sim.tables.cells import is_categorical, parse_cells, parse_identifiers, place_of, require_adjustable
from pa_sim.tables.codebook import Codebook
from pa_sim.tables.columns import as_table, column_names, pick_columns, require_column
from pa_sim.tables.missing import codes_by_column
from pa_sim.tables.outcomes import parse_outcome, split_outcome
from pa_sim.terms import Array

FEWEST_ROWS = 20  # with fewer, a standard error from influence functions means little
FEWEST_PARTS_OF_A_TOTAL = 10  # of fewer small counts, one is often the sum of the others by chance


@dataclass(frozen=True)
class Rows:
    """The usable rows of a table.

    Attributes
    ----------
    frame
        Columns of float64, or Categoricals with sorted categories that all occur. No cell is missing.
    weights
        Positive, with mean 1.
    dropped
        How many rows had a missing value.
    notes
        Sentences for the result, on what was dropped.
    places
        Where in the table each row was.
    """

    frame: pd.DataFrame
    weights: Array
    dropped: int
    notes: tuple[str, ...]
    places: NDArray[np.intp]

    @property
    def diagnostics(self) -> dict[str, int]:
        return {"rows": len(self.frame), "dropped": self.dropped}


def as_names(names: Any) -> list[Any]:
    """One name or several, as a list."""
    if names is None:
        return []
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def read_rows(
    data: Any,
    *,
    outcome: str | None = None,
    labels: Sequence[str] = (),
    covariates: Sequence[str] = (),
    identifiers: Sequence[str] = (),
    weights: Any = None,
    categorical: Collection[str] = (),
    missing: Collection[object] = (),
    fewest: int = FEWEST_ROWS,
) -> Rows:
    """Read the named columns of a DataFrame or a file.

    Parameters
    ----------
    outcome
        A column of numbers or of two labels, or "column=value" for the share of that value.
    labels
        Columns that sort rows into groups, such as a treatment.
    covariates
        Columns to adjust for. An identifier is refused.
    identifiers
        Columns that only tell groups of rows apart, such as a cluster.
    weights
        A column of survey weights, or one weight for each row.
    categorical
        Columns to read as categories, whatever they hold.
    missing
        Cells that mark a missing value, besides blank ones. A dict gives them by column.
    fewest
        The fewest usable rows to accept.

    Examples
    --------
    >>> rows = read_rows({"y": [2, 1, None], "z": ["b", "a", "a"]}, outcome="y", covariates=["z"], fewest=2)
    >>> rows.frame["z"].tolist(), rows.dropped
    (['a', 'b'], 1)
    """
    table, value = as_table(data), None
    header, names = column_names(table), [*covariates, *labels, *identifiers]
    if outcome is not None:
        outcome_column, value = split_outcome(outcome, header)
        names.insert(0, outcome_column)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise Error(f"Column {listed(repeated)} is named more than once. Give each column one role.")
    raw = pick_columns(table, [*names, weights] if isinstance(weights, str) else names)
    places = {name: require_column(name, header) for name in raw}
    categories = {require_column(name, header) for name in as_names(categorical)}
    declared = [
        (None if name is None else require_column(name, header), code) for name, code in codes_by_column(missing)
    ]

    def codes(name: str | None) -> list[object]:
        return [code for place, code in declared if place is None or (name is not None and place == places[name])]

    columns, notes = dict[str, Any](), list[str]()
    if outcome is not None:
        columns[outcome], notes = parse_outcome(raw[outcome_column], value, codes(outcome_column))
    for name in (*covariates, *labels):
        columns[name] = parse_cells(raw[name], category=places[name] in categories, missing=codes(name))
    for name in identifiers:
        columns[name] = parse_identifiers(raw[name], category=places[name] in categories, missing=codes(name))
    count, weights_column = len(raw[names[0]]), weights if isinstance(weights, str) else None
    weight = _read_weights(data, raw[weights] if weights_column else weights, count, codes(weights_column))

    gaps = {name: pd.isna(cells) for name, cells in columns.items()}
    gaps[weights if isinstance(weights, str) else "the weights"] = np.isnan(weight)
    incomplete = np.logical_or.reduce(list(gaps.values()))
    usable = np.flatnonzero(~incomplete & (weight > 0))
    if dropped := int(incomplete.sum()):
        where = listed(name for name, gap in gaps.items() if gap.any())
        notes.append(f"Dropped {dropped:,} of {count:,} rows for a missing value in {where}.")
    if weightless := count - dropped - len(usable):
        notes.append(f"Left out {weightless:,} rows whose weight is 0.")
    if len(usable) < fewest:
        notes += ["If the weights say how many units each row stands for, give them as counts."] * (weights is not None)
        raise Error(" ".join([f"Too few rows: {len(usable)} can be used, and at least {fewest} are needed.", *notes]))

    _require_no_total({name: cells for name, cells in columns.items() if not is_categorical(cells)}, usable)

    keys = [cells.codes if isinstance(cells, pd.Categorical) else cells for cells in [*columns.values(), weight]]
    kept = usable[canonical_order([key[usable] for key in keys] if len(usable) < count else keys)]
    columns = {name: cells.take(kept) for name, cells in columns.items()}
    columns |= {name: cells.remove_unused_categories() for name, cells in columns.items() if is_categorical(cells)}
    for name in covariates:
        require_adjustable(name, columns[name])
    weight = weight[kept]
    frame = Codebook.of(raw[names[-1]]).attach(pd.DataFrame(columns, copy=False))
    return Rows(frame, weight / weight.mean(), dropped, tuple(notes), kept)


def _read_weights(data: Any, weights: Any, count: int, missing: Collection[object]) -> Array:
    if weights is None:
        return np.ones(count)
    if np.shape(weights) != (count,):
        raise Error(f"weights must be a column's name, or one number for each of the {count:,} rows.")
    if not isinstance(weights, pd.Series):
        weights = pd.Series(np.asarray(weights), name="weights")
    elif isinstance(data, pd.DataFrame) and not weights.index.equals(data.index):
        raise Error("weights has another index than the table. Put it in the table, and pass the column's name.")
    values: Array = parse_cells(weights, number=True, missing=missing)
    if (negative := values < 0).any():
        row = int(negative.argmax())
        raise Error(f"{place_of(weights.name or 'weights', row, values[row])}, but a weight cannot be negative.")
    return values


def _require_no_total(columns: dict[str, Array], usable: NDArray[np.intp]) -> None:
    """Refuse a row that is the sum of the others, in two columns of numbers or in the only one."""
    sums = {name: np.nansum(values) for name, values in columns.items()}
    for name, values in columns.items():
        row = int(np.nanargmax(np.abs(values)))
        # A spreadsheet sums what it holds and saves what it shows, so a total is only nearly the sum.
        equal = [other for other in columns if abs(2 * columns[other][row] - sums[other]) < 1e-4 * abs(sums[other])]
        if name not in equal or len(equal) < min(2, len(columns)):
            continue
        if row in usable and np.count_nonzero(np.nan_to_num(values)) > FEWEST_PARTS_OF_A_TOTAL:
            raise Error(f"{place_of(name, row, values[row])}, the sum of all the others. Remove that row of totals.")


def numbers_of(column: pd.Series) -> Array:
    """A parsed column's values, or the codes of its categories."""
    return np.asarray(column.cat.codes if is_categorical(column) else column, dtype=np.float64)


def canonical_order(keys: Sequence[NDArray[Any]]) -> NDArray[np.intp]:
    """The order that sorts rows by the first key, then the second, so that folds and resamples ignore row order."""
    order = np.argsort(keys[0])
    first = keys[0][order]
    same = first[1:] == first[:-1]
    tied = np.flatnonzero(np.append(same, False) | np.append(False, same))
    order[tied] = order[tied][np.lexsort([key[order[tied]] for key in reversed(keys)])]
    return order


def one_hot(features: pd.DataFrame) -> Array:
    """Parsed columns as a matrix, with an indicator for each category but the first."""
    blocks = [
        numbers_of(column)[:, None] == np.arange(1, len(column.cat.categories))
        if is_categorical(column)
        else numbers_of(column)[:, None]
        for _, column in features.items()
    ]
    return np.hstack([np.empty((len(features), 0)), *blocks], dtype=np.float64)
