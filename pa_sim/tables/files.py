"""A file as a table, by the reader that its suffix calls for."""

import os
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from pa_sim.errors import Error
from pa_sim.tables.codebook import Codebook
from pa_sim.tables.notation import COMMA, POINT, UNSETTLED

FORMATS = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "a workbook"),
    **dict.fromkeys([".parquet", ".pq"], "Parquet"),
    **dict.fromkeys([".feather", ".arrow"], "Feather"),
    **dict.fromkeys([".sav", ".zsav"], "SPSS"),
    ".dta": "Stata",
    ".sas7bdat": "SAS",
    ".xpt": "SAS",
}
UNREAD_SUFFIXES = (".rds", ".rda", ".rdata", ".json", ".zip", ".xz", ".pkl")
OPTIONS = {"encoding": ("CSV", "SPSS", "Stata", "SAS"), "decimal": ("CSV", "a workbook"), "sheet": ("a workbook",)}
TEXT = dict.fromkeys([pa.string(), pa.large_string()], pd.StringDtype("pyarrow"))


@dataclass(frozen=True)
class TableFile:
    """A file, with what its contents cannot tell. It goes wherever the path of a table does.

    Parameters
    ----------
    path
        A CSV, Excel, OpenDocument, Stata, SPSS, SAS, Parquet or Feather file.
    encoding
        Such as "cp1252" or "utf-16". The default for CSV is UTF-8.
    decimal
        "." or ",". It is needed only if the file does not show what the text 1.204 or 1,204 means.
    sheet
        The name of a workbook's sheet. It is needed only if several have columns of the same names.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    encoding: str | None = None
    decimal: str | None = None
    sheet: str | None = None


def read_file(file: TableFile) -> pd.DataFrame | pa.Table:
    """The file's columns, as it stores them. Readers load on first use, since most programs need only one."""
    path = Path(file.path).expanduser()
    if not path.is_file():
        raise Error(f"There is no file {str(path)!r}.")
    if path.suffix.lower() in UNREAD_SUFFIXES:
        raise Error(f"{path.suffix} files are not read. Save {path} as CSV, or load it and pass the DataFrame.")
    form = FORMATS.get(path.suffix.lower(), "CSV")
    for option, forms in OPTIONS.items():
        if getattr(file, option) is not None and form not in forms:
            raise Error(f"{path} is {form}, which has no use for the option {option}. Leave it out.")
    if file.decimal not in (None, POINT, COMMA):
        raise Error(f"decimal must be '.' or ',', not {file.decimal!r}.")

    try:
        if form == "CSV":
            from pa_sim.tables.delimited import read_delimited

            cells, decimal = read_delimited(path, file.encoding or "UTF-8")
            return Codebook(file.decimal or decimal).attach(cells.to_pandas(types_mapper=TEXT.get))
        if form == "a workbook":
            from pa_sim.tables.workbooks import read_workbook

            # Numbers that a sheet holds as text were pasted from elsewhere, with either mark.
            cells = read_workbook(path, file.sheet)
            return Codebook(file.decimal or UNSETTLED).attach(cells.to_pandas(types_mapper=TEXT.get))
        if form in ("Parquet", "Feather"):
            from pyarrow import feather, parquet

            return (parquet if form == "Parquet" else feather).read_table(path)
        return _read_labelled(path, form, file.encoding)
    except (pa.ArrowException, OSError) as error:
        raise Error(f"{path} cannot be read as {form}: {error}") from error


def _read_labelled(path: Path, form: str, encoding: str | None) -> pd.DataFrame:
    """Values that the file declares missing are gaps, and codes keep their labels beside them."""
    import pyreadstat

    readers: dict[str, Any] = {
        "Stata": pyreadstat.read_dta,
        "SPSS": pyreadstat.read_sav,
        "SAS": pyreadstat.read_xport if path.suffix.lower() == ".xpt" else pyreadstat.read_sas7bdat,
    }
    try:
        table, about = readers[form](path, encoding=encoding)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise Error(f"{path} cannot be read as {form}: {error}.") from error
    return Codebook(labels=about.variable_value_labels).attach(table)
