"""A table's rows with their survey weights, counts and clusters."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pa_sim.errors import Error, whole_number
from pa_sim.learners.units import Units
from pa_sim.tables.cells import is_categorical, parse_column, plain, require_covariate
from pa_sim.tables.columns import as_table, column_names, require_column
from pa_sim.tables.outcomes import split_outcome
from pa_sim.tables.rows import FEWEST_ROWS, Rows, numbers_of, read_rows
from pa_sim.terms import Array

# Counts are written out as rows, up to this many. Past it a row stands for several units, so the cost stops growing.
MOST_ROWS_FROM_COUNTS = 100_000
LEAST_COUNT_OF_A_MEAN = 5  # on average. Fewer copies of a row are more likely to come from resampling
FEWEST_CLUSTERS = 2
MOST_DISTINCT_WITH_COPIES = 0.95  # a few copies mislead no learner
MOST_SHARED_BY_COPIES = 0.25  # in a table of counts, at least half of the rows repeat the covariates of another
MOST_ROWS_IN_DOUBT = 10_000  # more cells than this, taken as people, are enough to keep the estimate right
LEAST_TIES_EXPECTED = 5  # a sample would then lack ties by luck under 1% of the time


def settle_seed(seed: object) -> int:
    """A seed that NumPy and scikit-learn accept. None is a fixed seed, so that one table gives one result."""
    return 0 if seed is None else whole_number(seed, "seed", least=0) % 2**32


def read_units(
    data: Any,
    *,
    cluster: str | None,
    counts: str | None,
    labels: Sequence[str] = (),
    covariates: Sequence[str] = (),
    fewest: int = FEWEST_ROWS,
    **options: Any,
) -> tuple[Rows, Units]:
    """`read_rows`, with the columns `cluster` and `counts` too. A row with a count is repeated.

    >>> rows, units = read_units({"y": [0, 1], "n": [30, 10]}, outcome="y", cluster=None, counts="n")
    >>> len(rows.frame), float(rows.frame["y"].mean())
    (40, 0.25)
    """
    for argument, name in (("cluster", cluster), ("counts", counts)):
        if pd.api.types.is_list_like(name):
            raise Error(f"{argument} must be the name of one column, not a {type(name).__name__}.")
    if counts is not None and isinstance(options.get("weights"), str) and options["weights"] == counts:
        raise Error(f"Column {counts!r} is given as both weights and counts. Give it one role.")
    if cluster is not None and cluster not in (*labels, *covariates):
        options["identifiers"] = [cluster]
    if counts is None:
        rows, each = read_rows(data, labels=labels, covariates=covariates, fewest=fewest, **options), None
    else:
        # What makes a covariate an identifier, or the rows too few, is judged once they are repeated.
        cells = read_rows(data, labels=[*covariates, *labels, counts], fewest=1, **options)
        rows, each = _repeated(cells, counts)
        if (outcome := options.get("outcome")) and len(rows.frame) >= LEAST_COUNT_OF_A_MEAN * len(cells.frame):
            rows = replace(rows, notes=rows.notes + _note_on_means(cells.frame.drop(columns=counts), outcome))
        if len(rows.frame) < fewest:
            raise Error(f"Too few rows: {counts!r} adds up to {len(rows.frame)}, and at least {fewest} are needed.")
        for name in covariates:
            require_covariate(rows.frame[name])
    units = Units(rows.weights, each, None if cluster is None else pd.factorize(rows.frame[cluster])[0])
    if units.draws() < FEWEST_CLUSTERS and cluster is not None:
        raise Error(f"Every row is in a single cluster of {cluster!r}, so errors are unknown. Cluster more finely.")
    return rows, units


def with_copies_clustered(units: Units, covariates: pd.DataFrame, others: Sequence[Array]) -> Units:
    """The units, with neighbouring rows that are equal in every column as one cluster, if they are copies.

    They are if the covariates nearly single them out, as after resampling, where in a table of counts the same
    covariates come with several treatments and outcomes. A learner would take a copy for a confirmation.
    """
    if units.clusters is not None or not covariates.shape[1]:
        return units
    differs = np.zeros(len(units.weights) - 1, dtype=bool)
    for column in (*others, *(numbers_of(column) for _, column in covariates.items())):
        differs |= column[1:] != column[:-1]
    distinct = covariates[np.append(True, differs)]
    if differs.mean() > MOST_DISTINCT_WITH_COPIES or distinct.duplicated().mean() > MOST_SHARED_BY_COPIES:
        return units
    return replace(units, clusters=np.append(0, differs.cumsum()))


def sizes(rows: Rows, units: Units) -> dict[str, int]:
    """The diagnostics that count rows and clusters."""
    return {
        **rows.diagnostics,
        "rows": units.count(),
        **({} if units.clusters is None else {"clusters": units.draws()}),
    }


def _repeated(rows: Rows, name: str) -> tuple[Rows, Array | None]:
    counts = parse_column(rows.frame[name].astype(object), number=True) if is_categorical(rows.frame[name]) else None
    counts = np.asarray(rows.frame[name] if counts is None else counts, dtype=np.float64)
    if (odd := ~(counts >= 0) | (counts % 1 != 0)).any():
        raise Error(
            f"Column {name!r} holds {plain(counts[odd][0])!r}, but a count must be a whole number, and not negative. "
            "Survey weights go in weights."
        )
    copies = np.ceil(counts * min(1, MOST_ROWS_FROM_COUNTS / max(counts.sum(), 1))).astype(np.intp)
    source = np.repeat(np.arange(len(counts)), copies)
    frame, each = rows.frame.drop(columns=name).take(source).reset_index(drop=True), counts[source] / copies[source]
    for column in frame.select_dtypes("category"):
        frame[column] = frame[column].cat.remove_unused_categories()
    weights = rows.weights[source] * each
    weights = weights / weights.mean() if len(source) else weights
    repeated = replace(rows, frame=frame, weights=weights, places=rows.places[source])
    return repeated, each if (each > 1).any() else None


def _note_on_means(cells: pd.DataFrame, outcome: str) -> tuple[str, ...]:
    """A table of rates and their denominators looks like a table of counts, but has lost the outcome's spread."""
    if not (cells[outcome] % 1).any() or cells.shape[1] < 2 or cells.drop(columns=outcome).duplicated().any():
        return ()
    return (
        f"Each combination of values has one {outcome!r}. If that is a mean or a rate, the errors miss the spread "
        "around it and are too small. Give each value of the outcome its own row and count.",
    )


def require_sample(data: Any, rows: Rows, outcome: str, weights: Any) -> None:
    """Refuse a table of counts that came as a weighted sample. Its few rows would each be taken for one person."""
    if not np.ptp(rows.weights) or len(rows.frame) > MOST_ROWS_IN_DOUBT:
        return
    tabulated = _is_tabulated(rows.frame, outcome)
    # Other columns may split the cells further, which makes half the rows repeat, or fewer if some cells are empty.
    if not tabulated and rows.frame.duplicated().mean() > 0.2:
        tabulated = _is_tabulated(_dimensions(as_table(data), outcome, weights), 0)
    if tabulated:
        name = weights if isinstance(weights, str) else "n"
        raise Error(
            "This looks like a table of counts: each combination of values has exactly one row. As weights, the counts "
            f"would make a sample of only {len(rows.frame):,} people. Pass counts={name!r} in place of weights."
        )


def _dimensions(table: Any, outcome: str, weights: Any) -> pd.DataFrame:
    """The outcome, as column 0, and the other columns that a table of counts could be classified by.

    Each repeats, as row numbers don't, and splits the cells of those with fewer values, as labels and totals don't.
    """
    header = column_names(table)
    whole = table if isinstance(table, pd.DataFrame) else table.to_pandas(ignore_metadata=True)
    codes = [pd.factorize(column.astype(str), use_na_sentinel=False)[0] for _, column in whole.items()]
    kept = [cells := codes[require_column(split_outcome(outcome, header)[0], header)]]
    if isinstance(weights, str):
        del codes[require_column(weights, header)]
    for code in sorted(codes, key=np.max):
        finer = pd.factorize(cells * len(code) + code)[0]
        if code.max() + 1 < len(code) / 2 and finer.max() > cells.max():
            kept, cells = [*kept, code], finer
    return pd.DataFrame(dict(enumerate(kept)))


def _is_tabulated(frame: pd.DataFrame, outcome: Any) -> bool:
    """Whether rows that differ only in their outcome are common, and yet no two are alike, as in a sample some are."""
    pairs = math.comb(len(frame), 2)
    ties = pairs * math.prod(((n := column.value_counts()) @ (n - 1)) / (2 * pairs) for _, column in frame.items())
    if ties < LEAST_TIES_EXPECTED or frame.duplicated().any():
        return False
    return bool(frame.drop(columns=outcome).duplicated().any())
