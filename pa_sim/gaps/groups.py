"""A table as two groups, a baseline and the other, whose covariates can be compared."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pa_sim.errors import Error, listed
from pa_sim.estimation.units import FEWEST_CLUSTERS, read_units, require_sample, sizes
from pa_sim.gaps.additive.covariates import require_comparable, require_distinct
from pa_sim.learners.units import Units
from pa_sim.results import Displayed
from pa_sim.tables.cells import Mask, plain, rows_equal_to
from pa_sim.tables.columns import as_table, load_columns
from pa_sim.tables.rows import as_names, read_rows
from pa_sim.terms import Array

ARGUMENTS = "The order is data, outcome, group, covariates."


@dataclass(frozen=True)
class Groups:
    """The usable rows, the baseline's first, in an order that depends neither on the table's nor on the labels.

    `features` holds the covariates that vary, and `covariates` names all that were asked for.
    """

    outcome: str
    group: str
    baseline: str
    other: str
    covariates: tuple[str, ...]
    features: pd.DataFrame
    y: Array
    is_other: Mask
    units: Units
    diagnostics: dict[str, int]
    notes: tuple[str, ...]

    @property
    def title(self) -> str:
        return f"Gap in {self.outcome}: {self.other} minus {self.baseline} (the baseline)"


def read_groups(
    data: Any,
    outcome: str,
    group: str,
    covariates: Any,
    *,
    baseline: object,
    weights: Any,
    categorical: Collection[str],
    missing: Collection[object],
    cluster: str | None,
    counts: str | None,
    as_sample: bool = False,
) -> Groups:
    """With `as_sample`, a table of counts that came with `weights` is refused."""
    for argument, name in (("outcome", outcome), ("group", group)):
        if pd.api.types.is_list_like(name) and not isinstance(name, tuple):
            raise Error(f"{argument} must be the name of one column, not a {type(name).__name__}. {ARGUMENTS}")
    # A set's own order changes from run to run, and the explained terms would change with it.
    names = sorted(covariates, key=str) if isinstance(covariates, set | frozenset) else as_names(covariates)
    if not names:
        raise Error("covariates is empty. Name at least one column to explain the gap with.")
    require_distinct(list(map(str, dict.fromkeys(names))))
    if isinstance(data, Mapping) and data and all(map(_is_table, data.values())):
        roles = [name for name in (cluster, counts, weights) if isinstance(name, str) and name != group]
        data = _stack(data, group, list(dict.fromkeys([outcome, *names, *roles])))
    data = as_table(data)
    rows, units = read_units(
        data,
        outcome=outcome,
        covariates=names,
        labels=[group],
        cluster=cluster,
        counts=counts,
        weights=weights,
        categorical=categorical,
        missing=missing,
        fewest=4,
    )
    if as_sample and counts is None:
        require_sample(data, rows, outcome, weights)
    values = [plain(value) for value in sorted(rows.frame[group].unique())]
    if len(values) != 2:
        problem = f"Column {group!r} must hold exactly two groups, but it has {len(values):,}: {listed(values)}."
        advice = _swapped(data, outcome, baseline, missing) or ["Keep the rows of two of them."]
        raise Error(" ".join([problem, *rows.notes, *advice * (len(values) > 2)]))
    try:
        is_other = ~rows_equal_to(rows.frame[group], baseline)
    except Error as error:
        raise Error(" ".join([f"The baseline {error}", *_swapped(data, outcome, baseline, missing)])) from None

    order = np.argsort(is_other, kind="stable")
    columns = {name: column.array.take(order) for name, column in rows.frame.items()}
    is_other, count = is_other[order], int((~is_other).sum())
    shown = bool if isinstance(baseline, bool | np.bool_) and values == [0, 1] else plain
    sides = [f"{group} = {shown(columns[group][end])}" for end in (0, -1)]
    varied = {str(name): columns[name] for name in names if (columns[name] != columns[name][0]).any()}
    features = pd.DataFrame(varied, index=pd.RangeIndex(len(order)), copy=False)
    require_comparable(features, {f"the group {sides[0]}": slice(count), f"the group {sides[1]}": slice(count, None)})
    units = units.take(order)
    if cluster is not None and min(units.draws(is_other), units.draws(~is_other)) < FEWEST_CLUSTERS:
        raise Error(f"One group lies in a single cluster of {cluster!r}, so its error is unknown. Cluster more finely.")
    return Groups(
        outcome=str(outcome),
        group=str(group),
        baseline=sides[0],
        other=sides[1],
        covariates=tuple(map(str, names)),
        features=features,
        y=np.asarray(columns[outcome]),
        is_other=is_other,
        units=units,
        diagnostics={**sizes(rows, units), "baseline rows": units.count(~is_other)},
        notes=rows.notes,
    )


def _swapped(data: Any, outcome: str, baseline: object, missing: Collection[object]) -> list[str]:
    """A hint, if the outcome would do as the group. The other calls take the treatment before the outcome."""
    with suppress(Error):
        column = read_rows(data, labels=[outcome], missing=missing, fewest=2).frame[outcome]
        if column.nunique() == 2 and rows_equal_to(column, baseline).any():
            return [f"Is {outcome!r} the group? {ARGUMENTS}"]
    return []


def _is_table(value: object) -> bool:
    return isinstance(value, Displayed) or hasattr(value, "columns")


def _stack(tables: Mapping[Any, Any], group: str, columns: list[str]) -> pd.DataFrame:
    """One table from a table for each group, with the keys in a new column `group`."""
    frames = [load_columns(table, columns) for table in tables.values()]
    stacked = pd.concat(frames, ignore_index=True)
    for name in stacked:
        if any(isinstance(frame[name].dtype, pd.CategoricalDtype) for frame in frames):
            stacked[name] = stacked[name].astype("category")
    stacked[group] = pd.Series(list(tables)).repeat([len(frame) for frame in frames]).to_numpy()
    return stacked
