"""The options and the work of commands that estimate from a table."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pa_sim.cli.options import load_model, load_object, names

if TYPE_CHECKING:
    from pa_sim.diagrams import Diagram
    from pa_sim.tables import TableFile

FILE_OPTIONS = ("encoding", "decimal", "sheet")
READING_OPTIONS = ("weights", "cluster", "counts", "categorical")
ESTIMATOR_OPTIONS = ("estimator", "bootstrap", "continuous", "learner", "sensitivity")
TABLE_FORMS = "a CSV, Excel, Stata, SPSS or Parquet file"
DIAGRAM_FORMS = "edges such as 'Z -> {X Y}; X -> Y', a file (also DOT or GML), a bundled model, or FILE.py:FUNCTION"


def missing_codes(text: str) -> list[Any]:
    """Cells for every column, or for the one before an equals sign.

    >>> missing_codes("n/a,-99"), missing_codes("age=998,999")
    (['n/a', '-99'], [{'age': ['998', '999']}])
    """
    column, equals, cells = text.partition("=")
    return [{column.strip(): names(cells)}] if equals and column else names(text)


def add_sampling_options(group: argparse._ActionsContainer) -> None:
    """How a table's rows were sampled, and how its cells are read."""
    group.add_argument("--weights", metavar="COLUMN", help="survey weights")
    group.add_argument("--cluster", metavar="COLUMN", help="marks rows that were sampled together")
    group.add_argument("--counts", metavar="COLUMN", help="how many units each row stands for")
    group.add_argument("--categorical", type=names, default=[], metavar="COLUMNS", help="columns to read as categories")
    add_file_options(group)


def add_reading_options(group: argparse._ActionsContainer) -> None:
    """How a table is read, and what learns from it."""
    add_sampling_options(group)
    group.add_argument("--learner", metavar="FILE.py:NAME", help="a scikit-learn estimator, in place of the default")
    group.add_argument(
        "--sensitivity",
        type=float,
        metavar="STRENGTH",
        help="also show, and with --plot draw, what a hidden source of this strength, such as 0.03, could do",
    )


def add_file_options(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--missing",
        type=missing_codes,
        action="extend",
        default=[],
        metavar="[COLUMN=]CELLS",
        help="cells that mark a missing value, such as n/a,-99 or age=999; repeatable",
    )
    group.add_argument("--encoding", help="the file's encoding, such as cp1252 or utf-16 (default: UTF-8)")
    group.add_argument(
        "--decimal", metavar="MARK", help="the file's decimal mark, . or , (default: as its numbers show)"
    )
    group.add_argument("--sheet", metavar="NAME", help="a workbook's sheet (default: the longest)")


def table_file(path: str, arguments: argparse.Namespace) -> "TableFile":
    from pa_sim.tables import TableFile

    return TableFile(path, **{name: getattr(arguments, name) for name in FILE_OPTIONS})


def reading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords that every function of a table takes."""
    return {name: getattr(arguments, name) for name in (*READING_OPTIONS, "missing")}


class _WithSensitivity:
    """A result and its sensitivity, as one thing to report."""

    def __init__(self, result: Any, strength: float) -> None:
        self.result, self.sensitivity = result, result.sensitivity(strength, strength)
        self.plot = self.sensitivity.plot

    def __str__(self) -> str:
        return f"{self.result}\n\n{self.sensitivity}"

    def to_dict(self) -> dict[str, Any]:
        return {**self.result.to_dict(), "sensitivity": self.sensitivity.to_dict()}


def with_sensitivity(result: Any, arguments: argparse.Namespace) -> Any:
    return result if arguments.sensitivity is None else _WithSensitivity(result, arguments.sensitivity)


def learner_of(arguments: argparse.Namespace) -> Any:
    return load_object(arguments.learner) if arguments.learner else None


def load_diagram(reference: str) -> "Diagram":
    """A diagram as typed, from a text file, or from a model."""
    from pa_sim.diagrams import Diagram

    if any(mark in reference for mark in ("->", "<-", "{", ";", *"↔→←")):
        return Diagram(reference)
    path = Path(reference)
    if ".py:" in reference or path.suffix == ".py" or (reference.isidentifier() and not path.is_file()):
        return Diagram.from_model(load_model(reference))
    return Diagram(path)


def add_table_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("from a table, in place of a model")
    group.add_argument("--data", metavar="FILE", help=TABLE_FORMS)
    group.add_argument("--confounders", type=names, metavar="COLUMNS", help="causes first, such as sex,age")
    group.add_argument("--diagram", help=f"in place of --confounders: {DIAGRAM_FORMS}")
    group.add_argument("--estimator", help="aipw (doubly robust, the default), plugin or ipw")
    group.add_argument("--bootstrap", type=int, metavar="N", help="take standard errors from N resamples")
    group.add_argument(
        "--continuous",
        action=argparse.BooleanOptionalAction,
        help="whether the treatment is a dose, to regress on (default: if it has many fractional values)",
    )
    add_reading_options(group)


def estimate_from_table(estimate: Callable[..., Any], arguments: argparse.Namespace, *values: str, **more: Any) -> Any:
    """Call `spurious_from_data` or `total_variation_from_data`, at these `values` of the treatment."""
    passed_on = ("confounders", "order", "estimator", "bootstrap", "continuous", "seed")
    options = {name: value for name in passed_on if (value := getattr(arguments, name)) is not None}
    options |= reading_options(arguments) | more
    options["diagram"] = load_diagram(arguments.diagram) if arguments.diagram else None
    columns = (table_file(arguments.data, arguments), arguments.treatment, arguments.outcome)
    return with_sensitivity(estimate(*columns, *values, learner=learner_of(arguments), **options), arguments)
