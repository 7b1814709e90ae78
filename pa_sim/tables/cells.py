"""What a column's cells mean: numbers, categories or gaps. Whatever is ambiguous is refused."""

import numbers
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, NoReturn
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from pa_sim.errors import Error, listed
from pa_sim.tables import notation
from pa_sim.tables.codebook import Codebook
from pa_sim.tables.missing import is_missing_code
from pa_sim.tables.notation import GRAMMARS, LARGEST_EXACT, NUMBER, POINT, TWO_WAY, UNSETTLED, Text, proven_marks
from pa_sim.tables.notation import Mask as Mask
from pa_sim.terms import Array

Cells = Any  # an array of float64, or a pandas Categorical

MOST_CATEGORIES = 1000  # a column with more is an identifier or free text
LARGEST_NUMBER = 1e100  # its cube is still a float
FIRST_CELLS = 100
TRUTH = {"true": "1", "false": "0"}
ANSWERS = TRUTH | {"yes": "1", "no": "0"}
# How R and NumPy write a gap. Among numbers they can mean nothing else; among labels, NA may be North America.
GAPS_AMONG_NUMBERS = ("NA", "NaN", "nan")
DOUBTFUL_LABELS = ("na", "n/a", "#n/a", "nan", "null", "<na>", "?", ".", "-")
# How surveys label the codes of their gaps, often after the code itself: "-9. Refused", "Don't know/Not sure".
NO_ANSWER = re.compile(
    r"[\W\d]*(refus\w+|declined to|(do not|don.?t) know|no (answer|response)|prefer not|inapplicable|missing|unknown"
    r"|not (applicable|stated|asked|answered|ascertained|in universe)|n/?a|dk|iap|niu)\b"
)
NINES = re.compile(r"[89]|9+[6-9]")
DRESSED_NUMBER = "[-+\u2212($€£¥' ]*[.,]?[0-9][0-9.,'\u2019 \u00a0\u202f]*(?:[eE][+-]?[0-9]+)?[-)%$€£¥ ]*"
NUMBER_WITH_UNIT = "[-+]?[0-9][0-9.,]* ?[A-Za-z°/]+"
MOST_LABELS_LIKE_1ST = 12
LONGEST_CELL_SHOWN = 60
STATE_THE_MARK = "for a file, give its decimal mark with pa.TableFile(path, decimal=...) or --decimal"
INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")
IDENTIFIER_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|key|index)$|^id[\W_]|^unnamed)|[a-z]I[dD]$")


def parse_column(column: pd.Series, **options: Any) -> pd.Series:
    """`parse_cells`, as a Series of the same name, with rows numbered from 0."""
    return Codebook.of(column).attach(pd.Series(parse_cells(column, **options), name=column.name))


def parse_cells(
    column: pd.Series, *, number: bool = False, category: bool = False, missing: Collection[object] = ()
) -> Cells:
    """`column` as an array of float64 or as a Categorical, with NaN for its gaps.

    `number` and `category` demand that kind. Cells that are blank or listed in `missing` are gaps.

    >>> parse_cells(pd.Series(["1.5", " 2", "", "n/a"]), missing=["n/a"]).tolist()
    [1.5, 2.0, nan, nan]
    """
    dtype, codebook = column.dtype, Codebook.of(column)
    if dtype.kind in "mMc" and not category:
        raise Error(
            f"Column {column.name!r} holds {dtype} values. Turn them into numbers, or list it in `categorical`."
        )
    values = None
    if dtype.kind in "biuf":
        values = column.to_numpy(dtype=np.float64, na_value=np.nan)
    elif isinstance(dtype, pd.StringDtype) and not category:
        values = _plain_numbers(pa.array(column.array), codebook.decimal)
    if values is not None and (dtype.kind == "f" or not (np.abs(values) >= LARGEST_EXACT).any()):
        values = _checked(column, values, missing)
        if labels := codebook.labels.get(column.name):
            return _labelled(column.name, values, labels, missing, number=number, category=category)
        return pd.Categorical(values) if category else values

    text = _Text(column, missing)
    if category or (isinstance(dtype, pd.CategoricalDtype) and not number):
        return text.categories()
    if (values := text.numbers(codebook.decimal, number=number)) is None:
        return text.categories()
    return _checked(column, values, missing)


def parse_identifiers(column: pd.Series, *, category: bool, missing: Collection[object]) -> Cells:
    """`parse_cells`, for a column whose cells are only the same or different. So 1.1 is not 1.10, and 2A is a label."""
    if category or column.dtype.kind in "biuf":
        return parse_cells(column, category=category, missing=missing)
    text = _Text(column, missing)
    gaps = text.among(GAPS_AMONG_NUMBERS)
    if (text.matching(DRESSED_NUMBER) | text.gaps | gaps).all():
        text.gaps |= gaps
    else:
        text.require_distinct_labels()
    return text.categories()


def _plain_numbers(cells: Text, decimal: str | None) -> Array | None:
    """A clean column of numbers, the usual case, which needs no closer look. Otherwise None."""
    with suppress(pa.ArrowInvalid):
        cells[:FIRST_CELLS].cast(pa.float64())  # a cast fails slowly, so labels should fail it early
        settled = decimal == POINT or POINT in proven_marks(cells[:FIRST_CELLS])
        if settled or not compute.any(compute.match_substring(cells, POINT)).as_py():
            return np.asarray(cells.cast(pa.float64()))
    return None


def _labelled(
    name: object,
    codes: Array,
    labels: Mapping[float, str],
    missing: Collection[object],
    *,
    number: bool,
    category: bool,
) -> Cells:
    """Codes from Stata or SPSS: as categories if each has a label, and otherwise as numbers."""
    codes = np.where(np.isin(codes, [code for code, label in labels.items() if label in missing]), np.nan, codes)
    used = pd.unique(codes[~np.isnan(codes)]).tolist()
    if category or (not number and all(code in labels for code in used)):
        shared = Counter(labels.values())
        unique = {code: label if shared[label] == 1 else f"{label} ({plain(code)})" for code, label in labels.items()}
        return _Text(pd.Series(codes).map({code: unique.get(code, code) for code in used}), ()).categories()
    for code in used:
        if code in labels and (NO_ANSWER.match(folded(labels[code])) or _stands_apart(code, used, labels)):
            place = place_of(name, int(np.argmax(codes == code)), code)
            raise Error(
                f"{place}, which is labelled {labels[code]!r}. List it in `missing`, to drop such rows. If it is a "
                "real value, load the file's codes yourself and pass the DataFrame."
            )
    return codes


def _stands_apart(code: float, used: list[float], labels: Mapping[float, str]) -> bool:
    """Whether a labelled code lies where surveys of any language put gaps: below zero, or at 9 or 99, above the rest.

    The labelled end of a scale, such as -3 to 3, or 18 to "99 or older", does not.

    >>> [_stands_apart(code, [-8, 0, 18, 80, 998], {-8: "", 0: "", 80: "", 998: ""}) for code in (-8, 0, 80, 998)]
    [True, False, False, True]
    """
    if code < 0:
        coded = [other for other in labels if isinstance(other, numbers.Real)]  # Stata also labels .a to .z
        return min(*used, *coded) != -max(*used, *coded) and all(other in labels for other in used if other < 0)
    if not NINES.fullmatch(str(plain(code))) or any(other > code and other not in labels for other in used):
        return False
    while code - 1 in used and code - 1 in labels:  # such codes come in runs, as 97, 98 and 99 do
        code -= 1
    return code > 1.1 * max((other for other in used if other < code), default=code) + 1


class _Text:
    """A column of text, as its distinct cells and each row's place among them."""

    def __init__(self, column: pd.Series, missing: Collection[object]) -> None:
        try:
            self.codes, distinct = pd.factorize(column)
        except TypeError as error:
            raise Error(f"Column {column.name!r} holds lists or arrays. Give each cell one value.") from error
        if not isinstance(distinct.dtype, pd.StringDtype):
            distinct = [str(plain(value)) for value in distinct]
        # A last, blank cell stands for the code -1, which pandas gives to gaps.
        cells = pa.array(distinct, pa.string())
        chunks = [*getattr(cells, "chunks", [cells]), pa.array([""])]
        self.name, self.distinct = column.name, compute.utf8_trim_whitespace(pa.concat_arrays(chunks))
        self.gaps, self.missing = self.among(["", *map(str, missing)]), missing

    def among(self, words: Iterable[str], cells: Any = None) -> Mask:
        cells = self.distinct if cells is None else cells
        return np.asarray(compute.is_in(cells, pa.array(list(words), cells.type)), dtype=bool)

    def matching(self, pattern: str) -> Mask:
        return notation.matching(self.distinct, pattern)

    def categories(self) -> pd.Categorical:
        """The labels, sorted. Codes are sorted as numbers, and 3.0 is the code 3, as they would be in a DataFrame."""
        coded = (self.matching(NUMBER) | self.gaps).all()
        texts = compute.replace_substring_regex(self.distinct, r"([0-9])\.0*$", r"\1") if coded else self.distinct
        cells = np.array([normalize("NFC", label) for label in texts.to_pylist()], dtype=object)
        labels = sorted(set(cells[~self.gaps]))
        if coded:
            values = np.array(labels, dtype=np.float64)
            gaps = is_missing_code(values, self.missing, values.dtype) & (np.abs(values) < LARGEST_EXACT)
            labels = [labels[place] for place in np.argsort(values, kind="stable") if not gaps[place]]
        index = pd.Index(labels, dtype=object)
        return pd.Categorical.from_codes(index.get_indexer(cells)[self.codes], index)

    def numbers(self, decimal: str | None, *, number: bool) -> Array | None:
        """Each row's number, or None for a column of labels or of long codes. `decimal` is the file's mark."""
        filled = ~(self.gaps | self.among(GAPS_AMONG_NUMBERS))
        cells = notation.without_typography(compute.if_else(filled, self.distinct, ""))
        mark = notation.decimal_of_column(cells, decimal)
        parsed = notation.matching(cells, GRAMMARS.get(mark, GRAMMARS[POINT]))
        if not parsed.any():
            words, lowered = ANSWERS if number else TRUTH, compute.utf8_lower(cells)
            if self.among(words, lowered)[filled].all():
                cells, parsed = pa.array([words.get(word) for word in lowered.to_pylist()], pa.string()), filled
        if (filled & ~parsed).any():
            if number or parsed.any():
                self.refuse(filled & ~parsed, could_be_labels=not number)
            self.require_plain_labels()
            return None
        if mark == UNSETTLED:
            raise Error(
                f"{self.first(notation.matching(cells, TWO_WAY))[1]}, whose mark may be a decimal one or may "
                f"group thousands. Write plain numbers or, {STATE_THE_MARK}."
            )
        written, values = notation.plainly_written(cells.filter(parsed), mark), np.full(len(cells), np.nan)
        values[parsed] = written.cast(pa.float64()).to_numpy()
        long = written.filter((np.abs(values[parsed]) >= LARGEST_EXACT) & notation.matching(written, "-?[0-9]+"))
        if not number and len(long.unique()) > len(long.cast(pa.float64()).unique()):
            return None  # as floats, different codes would be the same
        return np.asarray(values[self.codes])

    def first(self, where: Mask) -> tuple[str, str]:
        """The first cell that `where` marks, and where it is, for a message."""
        row = int(np.argmax(where[self.codes]))
        value = self.distinct[int(self.codes[row])].as_py()
        return value, place_of(self.name, row, value[:LONGEST_CELL_SHOWN])

    def refuse(self, where: Mask, *, could_be_labels: bool) -> NoReturn:
        value, place = self.first(where)
        if re.fullmatch(r"\(.*[0-9].*\)|.*[0-9] ?-", value):
            advice = "If it is negative, write it with a minus sign in front"
        elif re.fullmatch(f"{DRESSED_NUMBER}|{NUMBER_WITH_UNIT}", value):
            advice = f"Write numbers with a decimal point and no unit or, {STATE_THE_MARK}"
        else:
            advice = "Correct the cell or, if it marks a missing value, list it in `missing`"
            advice += ". If that row holds units, remove it" if where[self.codes[0]] and where.sum() == 1 else ""
        labels = f". If the column holds labels, list {self.name!r} in `categorical`" if could_be_labels else ""
        raise Error(f"{place}, which is not a number. {advice}{labels}.")

    def require_plain_labels(self) -> None:
        """Refuse labels that may be numbers, gaps, or one label spelt in two ways."""
        dressed, with_unit = (self.matching(pattern) & ~self.gaps for pattern in (DRESSED_NUMBER, NUMBER_WITH_UNIT))
        if with_unit.sum() > max(MOST_LABELS_LIKE_1ST, len(with_unit) / 2):
            dressed = dressed | with_unit
        if dressed.any():
            self.refuse(dressed, could_be_labels=True)
        self.require_distinct_labels()

    def require_distinct_labels(self) -> None:
        keep, lowered = f"list {self.name!r} in `categorical`", compute.utf8_lower(self.distinct)
        if (doubtful := self.among(DOUBTFUL_LABELS, lowered) & ~self.gaps).any():
            raise Error(
                f"{self.first(doubtful)[1]}, which may be a missing value or a label. "
                f"List it in `missing` to drop such rows, or {keep} to keep them."
            )
        spellings: dict[str, str] = {}
        for label in self.distinct.filter(~self.gaps).to_pylist():
            if normalize("NFC", other := spellings.setdefault(folded(label), label)) != normalize("NFC", label):
                place = self.first(self.among([label]))[1]
                raise Error(f"{place}, and also {other!r}. Spell them alike, or {keep} if they differ.")


def folded(text: str) -> str:
    """`text` without what varies as people type it: case, spacing, invisible characters and a closing full stop."""
    return " ".join(INVISIBLE.sub("", normalize("NFKC", text)).casefold().rstrip(".,;").split())


def place_of(name: object, row: int, value: object) -> str:
    """A cell and its place, for a message. Rows count from 1, below the header."""
    return f"Column {name!r} holds {plain(value)!r} in data row {row + 1}"


def cell(column: pd.Series, where: Mask) -> str:
    """The first cell that `where` marks, in a column whose index numbers the rows from 0."""
    row = int(np.argmax(where))
    return place_of(column.name, column.index[row], column.iloc[row])


def plain(value: Any) -> Any:
    """A cell as a person would write it: 3 and not np.float64(3.0)."""
    value = value.item() if isinstance(value, np.generic) else value
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e15 else value


def _checked(column: pd.Series, values: Array, missing: Collection[object]) -> Array:
    """`values` with NaN for the numbers in `missing`. What is too large is refused."""
    if missing:
        values = np.where(is_missing_code(values, missing, column.dtype), np.nan, values)
    if (huge := np.abs(values) > LARGEST_NUMBER).any():
        row = int(huge.argmax())
        raise Error(
            f"{place_of(column.name, row, values[row])}, which is too large to compute with. Correct it, or blank it."
        )
    return values


def is_categorical(column: pd.Series | Cells) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype)


def require_covariate(column: pd.Series) -> None:
    """`require_adjustable`, for a Series."""
    require_adjustable(column.name, column.array if is_categorical(column) else column.to_numpy())


def require_adjustable(name: object, cells: Cells) -> None:
    """Refuse a complete column that only tells the rows apart, or that has too many categories."""
    rows = len(cells)
    if isinstance(cells, pd.Categorical):
        distinct = len(cells.categories)
        identifier = distinct > max(rows / 2, 10)
    else:
        if cells[0] % 1 or (span := np.ptp(cells)) < rows / 2 or (cells != cells.round()).any():
            return
        distinct = len(pd.unique(cells))
        # Measurements as closely packed as this would tie about ten times by chance.
        packed = distinct == rows and span <= rows**2 / 20
        identifier = packed or (distinct > max(rows / 2, 10) and bool(IDENTIFIER_NAME.search(str(name))))
    if identifier:
        raise Error(
            f"Column {name!r} looks like an identifier: it has {distinct:,} different values in {rows:,} rows, "
            f"such as {plain(cells[0])!r}. Leave it out or, if it measures something, give it as fractions."
        )
    if is_categorical(cells) and distinct > MOST_CATEGORIES:
        raise Error(f"Column {name!r} has {distinct:,} categories. Merge them into at most {MOST_CATEGORIES:,}.")


def as_number(value: object) -> float | None:
    """`value` as a float, if it is a number or the text of one."""
    value = value.item() if hasattr(value, "item") and np.ndim(value) == 0 else value  # type: ignore[arg-type]
    if isinstance(value, numbers.Real):
        return float(value)
    text = TRUTH.get(str(value).strip().lower(), str(value).strip())
    return float(text) if re.fullmatch(NUMBER, text) else None


def rows_equal_to(column: pd.Series, value: object) -> Mask:
    """The rows of a parsed column that hold `value`, which may be typed as text or be a label's code. It must occur.

    >>> rows_equal_to(pd.Series([0.0, 1.0]), "1").tolist()
    [False, True]
    """
    number = as_number(value)
    if is_categorical(column):
        labels = list(column.cat.categories)
        same = [label for label in labels if label == normalize("NFC", str(plain(value)).strip())]
        if not same and number is not None and abs(number) < LARGEST_EXACT:
            coded = Codebook.of(column).labels.get(column.name, {}).get(number)
            same = [label for label in labels if label == coded or as_number(label) == number]
        found = column.isin(same or [label for label in labels if not isinstance(label, str) and label == number])
    elif number is None:
        found = np.zeros(len(column), dtype=bool)
    else:  # a column that was stored as float32 holds 0.1 as another number
        found = column == number if (column == number).any() else column == float(np.float32(number))
    if not found.any():
        values = [plain(other) for other in sorted(column.unique())]
        raise Error(f"{value!r} never occurs in column {column.name!r}. Its values are {listed(values)}.")
    return np.asarray(found, dtype=bool)
