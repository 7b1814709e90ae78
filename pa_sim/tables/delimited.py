"""A CSV file as columns of text. No type is guessed here, so no code loses its leading zeros or its last digits."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute
from pyarrow import csv as arrow_csv

from pa_sim.errors import Error
from pa_sim.tables.margins import TOP_ROWS, find_header, without_margins
from pa_sim.tables.notation import decimal_of_file

SEPARATORS = "\t;|,"  # the first wins a tie, since cells hold commas more often than tabs
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
LONGEST_ROW = 2**24  # in bytes
SAMPLED_CELLS = 20_000  # enough to show the decimal mark, and read in a few milliseconds


class Row(NamedTuple):
    """A row that is not blank, and where it starts and ends in the text."""

    cells: list[str]
    start: int
    end: int


def read_delimited(path: Path, encoding: str) -> tuple[pa.Table, str | None]:
    """The table in a plain or compressed file, and its decimal mark."""
    try:
        with io.TextIOWrapper(pa.input_stream(path, COMPRESSIONS.get(path.suffix.lower())), encoding=encoding) as file:
            text = file.read().removeprefix("\ufeff")
    except UnicodeError as error:
        raise Error(
            f"{path} is not {encoding} text: {error}. Name its encoding, such as cp1252 or utf-16, with "
            "pa.TableFile(path, encoding=...) or --encoding."
        ) from error
    except LookupError as error:
        raise Error(f"There is no encoding {encoding!r}. Common ones are UTF-8, cp1252 and utf-16.") from error

    declared = re.match(r'"?sep=(.)', text, re.IGNORECASE)
    tops = {separator: _top_rows(text, separator) for separator in (declared[1] if declared else SEPARATORS)}
    separator = max(tops, key=lambda separator: _usual_width(tops[separator])[1])
    top, (width, usual) = tops[separator], _usual_width(tops[separator])
    if not text.strip("".join(tops) + " \n"):
        raise Error(f"{path} is empty.")
    # Between spaces, as R's write.table puts them by default, a few cells may still hold commas.
    if not width or (2 * usual < len(top) and usual < _usual_width(_top_rows(text, " "))[1] >= len(top) - 1):
        raise Error(
            f"{path} reads as one column, starting {text.strip()[:60]!r}. Separate the cells by commas, semicolons, "
            "tabs or bars."
        )
    header = top[find_header([row.cells for row in top])]
    names = [name.strip() for name in header.cells]
    body = _read_body(text, separator, header, width, path)
    # A separator at the end of the header alone, or of every row alone, adds a column with nothing in it.
    if any(names[width:]) or any(_has_text(column) for column in body.columns[len(names) :]):
        _require_rectangle(text, separator, header, len(names), path)
    body = without_margins(body.select(range(min(width, len(names)))).rename_columns(names[:width]))
    rows = np.unique(np.linspace(0, len(body), max(SAMPLED_CELLS // width, 20), endpoint=False, dtype=int))[: len(body)]
    sample = pa.chunked_array([chunk for column in body.take(rows).columns for chunk in column.chunks], pa.string())
    return body, decimal_of_file(sample, separator)


def _rows(text: str, separator: str, start: int = 0, *, strict: bool = False) -> Iterator[Row]:
    end = start

    def lines() -> Iterator[str]:
        nonlocal end
        for line in re.compile(r".*\n|.+").finditer(text, start):
            end = line.end()
            yield line[0]

    for cells in csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=strict):
        if any(map(str.strip, cells)):
            yield Row(cells, start, end)
        start = end


def _top_rows(text: str, separator: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(csv.Error):  # under the wrong separator, a quote may never end
        rows.extend(islice(_rows(text, separator), TOP_ROWS))
    return rows


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """The most common number of cells, other than one, and how many rows have it."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return widths.most_common(1)[0] if widths else (0, 0)


def _read_body(text: str, separator: str, header: Row, width: int, path: Path) -> pa.Table:
    """The rows below the header. Arrow reads them quickly, and they are looked at again only if some seem odd."""
    body, mark, odd = text[header.end :] + "\n", re.escape(separator), False
    if ' "' in body and re.search(rf'(?m)(?:^|{mark}) +"', body):
        # Arrow would take a quote after a space as part of the cell.
        body = re.sub(rf'(?<![^{mark}\n]) *+("(?:[^"]++|"")*+")', r"\1", body)

    def skip(row: Any) -> str:
        nonlocal odd
        blank = not row.text.replace(separator, "").strip()
        odd = odd or not blank
        return "skip" if blank or row.actual_columns == 1 else "error"

    names = list(map(str, range(width)))
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(body.encode()),
            arrow_csv.ReadOptions(column_names=names, block_size=LONGEST_ROW, use_threads=False),
            arrow_csv.ParseOptions(delimiter=separator, newlines_in_values=True, invalid_row_handler=skip),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
    except ValueError as error:
        _require_rectangle(text, separator, header, width, path)
        raise Error(f"{path} cannot be read as CSV: {error}") from error
    # A stray quote makes one cell of all the lines up to the next quote.
    quoted_lines = '"' in body and len(table) < body.rstrip("\n").count("\n") + 1
    if odd or (quoted_lines and any(compute.any(compute.match_substring(c, "\n")).as_py() for c in table.columns)):
        _require_rectangle(text, separator, header, width, path)
    return table


def _has_text(column: pa.ChunkedArray) -> bool:
    return bool(compute.any(compute.match_substring_regex(column, r"\S")).as_py())


def _require_rectangle(text: str, separator: str, header: Row, width: int, path: Path) -> None:
    """Refuse the first row that has a stray quote or not `width` cells. Notes of one cell may end the file."""

    def line_at(position: int) -> str:
        line = re.compile(r"\s*(.{0,80})").match(text, position)
        assert line is not None
        number = text.count("\n", 0, line.start(1)) + 1
        return f"Line {number} of {path}, {line[1]!r},"

    position, first_odd = header.end, None
    try:
        for row in _rows(text, separator, header.end, strict=True):
            position = row.end
            first_odd = first_odd or (row if len(row.cells) != width else None)
            if first_odd and (len(first_odd.cells) > 1 or any(row.cells[1:])):
                shifted = first_odd.start == header.end and len(first_odd.cells) == width + 1
                hint = " If each line starts with a row name, as from R's write.table, save it with row.names=FALSE."
                raise Error(
                    f"{line_at(first_odd.start)} has {len(first_odd.cells)} cells, and the table has {width} columns. "
                    f"Look for a missing cell, or for {separator!r} inside a cell that has no quotes round it."
                    + hint
                    * shifted
                )
    except csv.Error as error:
        raise Error(f"{line_at(position)} has a quote that does not end with its cell ({error}).") from error
