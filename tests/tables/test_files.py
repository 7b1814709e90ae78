"""A file as people save it gives the rows of the table that it came from, or a message that names the cause."""

import csv
import json

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pa_sim as pa
from pa_sim.cli import main
from pa_sim.tables.columns import load_columns
from pa_sim.tables.rows import read_rows
from tests.tables.survey import TABLE, assert_same, split

CSV = TABLE.to_csv(index=False)
HEADER, BODY = CSV.split("\n", 1)
GERMAN = TABLE.to_csv(index=False, sep=";", decimal=",")


@pytest.fixture
def saved(tmp_path):
    def save(content, name="a [1].csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def rows_of(data, **options):
    return read_rows(data, outcome="score", labels=["city"], covariates=["sex", "age"], **options)


def assert_same_rows(data, table=TABLE, **options):
    found, expected = rows_of(data, **options), rows_of(table)
    pd.testing.assert_frame_equal(found.frame, expected.frame, check_exact=True)
    assert found.notes == expected.notes


TEXTS = {
    "Excel's UTF-8": "\ufeff" + TABLE.to_csv(index=False, sep=";", lineterminator="\r\n"),
    "tabs and an index": TABLE.to_csv(sep="\t"),
    "bars and old line ends": TABLE.to_csv(index=False, sep="|", lineterminator="\r"),
    "all quoted": TABLE.to_csv(index=False, quoting=csv.QUOTE_ALL, lineterminator="\n\n"),
    "space after the separator": TABLE.to_csv(index=False, sep="\t")
    .replace("Bern, BE", '"Bern, BE"')
    .replace("\t", ", "),
    "title": "Pay review\n\n" + CSV,
    "title with commas": "Pay review, Bern, 2024\n" + CSV,
    "title with a quote": '"Pay" review\n' + CSV,
    "padded title and an index": "Survey,,,,\n,,,,\n" + TABLE.to_csv(),
    "details": "# Exported: 2024-01-31\nRows,300\nBy,Payroll\n" + CSV,
    "group names": "Person,,Result,\n" + CSV,
    "repeated group names": "Person,Person,Result,Result\n" + CSV,
    "sep line": "sep=;\n" + GERMAN,
    "unusual sep line": "sep=~\n" + TABLE.to_csv(index=False, sep="~"),
    "capitals": HEADER.upper().replace(",", " ,") + "\n" + BODY,
    "numbers among the names": TABLE.assign(**{str(year): 1.5 for year in range(2000, 2010)}).to_csv(),
    "a column that holds its name": "Title\n" + TABLE.assign(male=TABLE["sex"]).to_csv(index=False),
    "blank rows": CSV.replace("\n", "\n,,,\n  \n , , , \n,\n", 7) + ",,,\n" * 200,
    "separator after each line": CSV.replace("\n", ",\n"),
    "separator after the header": f"{HEADER},\n{BODY}",
    "separator after the data": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "totals and notes": CSV + "Total,13000,,800\n\nSource: payroll\nProvisional,,,\n",
    "code fence": f"```csv\n{CSV}```\n",
    "line breaks in a cell": TABLE.assign(note='one, "two"\nthree; four').to_csv(index=False),
    "semicolons in every cell": TABLE.assign(tags="a;b;c;d;e;f;g").to_csv(index=False),
    "decimal commas": GERMAN,
    "decimal commas and tabs": TABLE.to_csv(index=False, sep="\t", decimal=","),
    "decimal commas in quotes": TABLE.to_csv(index=False, decimal=","),
}


@pytest.mark.parametrize("form", TEXTS)
def test_a_csv_file_as_it_is_saved(form, saved):
    assert_same_rows(saved(TEXTS[form]))


WRITERS = {
    "a.csv.gz": lambda table, path: table.to_csv(path),
    "a.parquet": lambda table, path: table.to_parquet(path),
    "a.feather": lambda table, path: table.to_feather(path),
    "a.xlsx": lambda table, path: table.to_excel(path, startrow=3, startcol=2),
    "a.dta": lambda table, path: table.to_stata(path, version=118),
    "old.dta": lambda table, path: table.to_stata(path),
    "labels.dta": lambda table, path: table.astype({"sex": "category", "city": "category"}).to_stata(path, version=118),
    "a.xpt": lambda table, path: pyreadstat.write_xport(table, path),
    "a.sav": lambda table, path: pyreadstat.write_sav(table, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows_under_either_case_of_suffix(name, tmp_path):
    table = TABLE.assign(age=TABLE["age"].mask(TABLE.index == 4))
    WRITERS[name](table, tmp_path / name)
    assert_same_rows(str(tmp_path / name), table)
    assert_same_rows((tmp_path / name).rename(tmp_path / f"B{name.upper()}"), table)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_one_option(encoding, saved):
    path = saved(GERMAN.encode(encoding))
    with pytest.raises(pa.Error, match=r"not UTF-8 text.*encoding="):
        rows_of(path)
    assert_same_rows(pa.TableFile(path, encoding=encoding))


def pays(saved, cells, separator, other, decimal=None, **options):
    """The numbers read from a column `pay`, beside a column that may show the decimal mark."""
    path = saved(pd.DataFrame({"pay": cells.split("|"), "other": other}).to_csv(index=False, sep=separator))
    return read_rows(pa.TableFile(path, decimal=decimal), outcome="pay", fewest=1, **options).frame["pay"].tolist()


@pytest.mark.parametrize(
    ("cells", "separator", "other", "expected"),
    [
        ("1.204|2.500", ",", "1", [1.204, 2.5]),
        ("1.204|2.500", "\t", "1", [1.204, 2.5]),
        ("1.204|2.500", ";", "0.5", [1.204, 2.5]),
        ("1.204|2.500", ";", "0,5", [1204, 2500]),
        ("1,204|2,500", ";", "0,5", [1.204, 2.5]),
        ("1,204|2,500", ",", "0.5", [1204, 2500]),
        ("0.204|2.500", ";", "1", [0.204, 2.5]),
        ("1.204|1.000.000", ";", "1", [1204, 1e6]),
        ("1,204|1,000,000", ",", "1", [1204, 1e6]),
        ("1.204|2.500,75", ";", "v1.2", [1204, 2500.75]),
        ("1,5E3|12\u202f500,5", ";", "1", [1500, 12500.5]),
        ("\u22123.5|1\u2019204.5", ";", "1", [-3.5, 1204.5]),
        ("\uff13\uff0e\uff15|4", ",", "1", [3.5, 4]),
        ("-$5|$1,204.50", ",", "1", [-5, 1204.5]),
        ("5 €|1.204,50 €", ";", "1", [5, 1204.5]),
    ],
)
def test_a_number_means_what_the_file_shows(cells, separator, other, expected, saved):
    assert pays(saved, cells, separator, other) == expected


@pytest.mark.parametrize(
    ("cells", "separator", "other", "as_point", "as_comma"),
    [
        ("1.204", ";", "1", 1.204, 1204),
        ("1,204", ";", "1", 1204, 1.204),
        ("1,204", ",", "1", 1204, 1.204),
        ("1.204", "\t", "1,2", 1.204, 1204),
        ("1.204|1.350|2.001|733|850|999", "\t", "1", 1.204, 1204),
    ],
)
def test_an_ambiguous_number_is_named_until_the_mark_is_given(cells, separator, other, as_point, as_comma, saved):
    with pytest.raises(pa.Error, match=f"'pay' holds '{cells[:5]}' in data row 1, .* thousands.*--decimal"):
        pays(saved, cells, separator, other)
    assert as_point in pays(saved, cells, separator, other, decimal=".")
    assert as_comma in pays(saved, cells, separator, other, decimal=",")


@pytest.mark.parametrize(
    ("cells", "separator", "other"),
    [
        ("1,5|2,5|3.5", ";", "1"),
        ("1|1,2", ",", "0.5"),
        ("$5|€5", ",", "1"),
        ("5|10²", ",", "1"),
        ("1,20,4|3", ";", "1"),
    ],
)
def test_numbers_that_agree_on_no_notation_are_refused(cells, separator, other, saved):
    with pytest.raises(pa.Error, match="not a number"):
        pays(saved, cells, separator, other)


@pytest.mark.parametrize("code", ["9.999,9", 9999.9])
def test_a_missing_code_is_found_as_written_or_as_a_number(code, saved):
    assert pays(saved, "1,5|9.999,9|NA", ";", "1", missing=[code]) == [1.5]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(-(10**9), 10**9) | st.integers(-9999, 9999), min_size=1, max_size=5),
    st.integers(0, 4),
    st.sampled_from([("", "."), (",", "."), ("'", "."), ("", ","), (".", ","), (" ", ",")]),
)
def test_a_number_between_semicolons_is_read_rightly_or_refused(tmp_path_factory, digits, places, marks):
    numbers, path = sorted(whole / 10**places for whole in digits), tmp_path_factory.getbasetemp() / "numbers.csv"
    cells = [f"{number:,.{places}f}".translate(dict(zip(b",.", marks, strict=True))) for number in numbers]
    path.write_text("y;z\n" + "".join(f"{cell};1\n" for cell in cells))
    try:
        found = read_rows(path, outcome="y", fewest=1)
    except pa.Error:
        assert places in (0, 3)
        found = read_rows(pa.TableFile(path, decimal=marks[1]), outcome="y", fewest=1)
    assert found.frame["y"].tolist() == numbers


def test_codes_keep_their_zeros_and_sort_as_numbers(saved):
    path = saved("y,code\n1,10\n2,2.0\n3,2\n4,007\n5,1.10\n6,1.1\n7,-9.0\n")
    frame = read_rows(path, outcome="y", labels=["code"], categorical=["code"], missing=[-9], fewest=1).frame
    assert list(frame["code"].cat.categories) == ["1.1", "1.10", "2", "007", "10"]


def test_a_last_row_of_data_is_no_footer(saved):
    assert len(load_columns(saved("rating,y\nAverage,1\nGood,2\nAverage,3\n"), ["y"])) == 3
    assert len(load_columns(saved("firm,y\nShell,1\nTotal Energies,3\n"), ["y"])) == 2


def with_line(line, place=100):
    lines = TABLE.assign(note="x").to_csv(index=False).splitlines()
    return "\n".join([*lines[:place], line, *lines[place:]])


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", b"", {}, "empty"),
        ("a.csv", HEADER, {}, "Too few rows: 0"),
        ("a.csv", BODY, {}, "no column 'score'"),
        ("a.csv", "sex age\nmale 3\n", {}, "one column"),
        ("a.txt", "sex age city\n" + 'male 3 "Bern, BE"\nmale 4 Basel\nmale 5 Chur\n' * 9, {}, "one column"),
        ("a.tsv", TABLE.to_csv(sep="\t", index_label=False), {}, "Line 2 .* row.names=FALSE"),
        ("a.csv", "Title\n\n" + CSV + "male,3,5,Bern,1\n", {}, "Line 304 .* 5 cells"),
        ("a.csv", CSV + "male,3", {}, "Line 302 .* 2 cells"),
        ("a.csv", with_line("male"), {}, "Line 101 .* 1 cells"),
        ("a.csv", with_line('male,3,Bern,1,"tall'), {}, "Line 101 .* quote"),
        ("a.csv", with_line('male,3,Bern,1,"tall', 301) + "\nmale,3,Bern,1,x", {}, "Line 302 .* quote"),
        ("a.csv", f"{HEADER}\n" + "male,3,Bern,1,5\n" * 30, {}, "Line 2 .* 5 cells"),
        ("a.csv", f"{HEADER}\n,years,,points\n{BODY}", {}, "'points' in data row 1.* units"),
        ("a.csv", CSV, {"encoding": "latin-99"}, "no encoding"),
        ("a.csv", CSV, {"decimal": ";"}, "decimal must be"),
        ("a.csv", CSV, {"sheet": "a"}, "no use for the option sheet"),
        ("a.csv.gz", CSV, {}, "as CSV"),
        ("a.xlsx", CSV, {}, "as a workbook"),
        ("a.xls", CSV, {}, "as a workbook"),
        ("a.parquet", CSV, {}, "as Parquet"),
        ("a.dta", CSV, {}, "as Stata"),
        ("a.sav", CSV, {}, "as SPSS"),
        ("a.rds", CSV, {}, "pass the DataFrame"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_refused(name, content, options, message, saved, tmp_path):
    with pytest.raises(pa.Error, match="no file"):
        rows_of(tmp_path / name)
    with pytest.raises(pa.Error, match=message):
        rows_of(pa.TableFile(saved(content, name), **options))


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


ROWS = [list(TABLE), *TABLE.to_numpy().tolist()]


def test_the_table_is_found_among_a_workbooks_notes(tmp_path):
    report = [["Pay review", None, 2024], [], *ROWS[:50], [], *ROWS[50:], ["Total", 13000, None, 800], ["Draft"]]
    workbook(tmp_path / "a.xlsx", About=[["column", "meaning"], ["age", "in years"]], Data=report)
    assert_same_rows(tmp_path / "a.xlsx")


def test_numbers_that_a_sheet_holds_as_text_show_their_own_mark(tmp_path):
    workbook(tmp_path / "a.xlsx", Data=[["stored", "pasted", "doubtful"], [1.204, "1.204,5", "1.204"]])

    def number(column, decimal=None):
        return read_rows(pa.TableFile(tmp_path / "a.xlsx", decimal=decimal), outcome=column, fewest=1).frame.iloc[0, 0]

    assert [number("stored"), number("stored", ","), number("pasted"), number("doubtful", ",")] == [
        1.204,
        1.204,
        1204.5,
        1204,
    ]
    with pytest.raises(pa.Error, match="may group thousands"):
        number("doubtful")


def test_like_sheets_need_a_choice(tmp_path):
    workbook(tmp_path / "a.xlsx", Raw=ROWS, Clean=ROWS[:101])
    with pytest.raises(pa.Error, match=r"sheets 'Raw', 'Clean'.*--sheet"):
        rows_of(tmp_path / "a.xlsx")
    with pytest.raises(pa.Error, match="Did you mean 'Clean'"):
        rows_of(pa.TableFile(tmp_path / "a.xlsx", sheet="Claen"))
    assert_same_rows(pa.TableFile(tmp_path / "a.xlsx", sheet="Clean"), TABLE[:100])


def test_a_merged_cell_holds_for_all_its_rows(tmp_path):
    TABLE.set_index(["city", "sex", "age"]).sort_index().to_excel(tmp_path / "a.xlsx", startrow=2, startcol=1)
    assert_same_rows(tmp_path / "a.xlsx")


def test_an_error_in_a_cell_is_named(tmp_path):
    workbook(tmp_path / "a.xlsx", Data=[*ROWS, ["male", 30, "Zürich", "#DIV/0!"]])
    with pytest.raises(pa.Error, match="'#DIV/0!' in data row 301"):
        rows_of(tmp_path / "a.xlsx")


@pytest.mark.parametrize(("name", "write"), [("a.dta", pyreadstat.write_dta), ("a.sav", pyreadstat.write_sav)])
def test_value_labels_are_categories_and_their_codes_still_work(name, write, tmp_path):
    high, path = TABLE["score"] > 2.5, tmp_path / name
    coded = TABLE.assign(
        city=1 + (TABLE["city"] == "Zürich"), score=2 - high, age=TABLE["age"].mask(TABLE.index == 4, 99)
    )
    labels = {"city": {1: "Bern", 2: "Zürich"}, "score": {1: "Yes", 2: "No"}, "age": {18: "18 or less", 99: "Refused"}}
    write(coded, path, variable_value_labels=labels)
    with pytest.raises(pa.Error, match="99 in data row 5, which is labelled 'Refused'"):
        split(path)
    expected = split(TABLE.assign(score=high * 1.0).drop(4))
    assert_same(split(path, "Zürich", missing={"age": 99}), expected)
    assert_same(split(path, 2, missing=["Refused"]), expected)


def test_a_labelled_scale_is_an_outcome_by_its_codes_and_declared_gaps_are_dropped(tmp_path):
    scale = TABLE.assign(score=TABLE["score"].clip(1, 3).round().mask(TABLE.index == 4, 9))
    labels = {"score": {1: "poor", 2: "fair", 3: "good", 9: "skipped"}}
    pyreadstat.write_sav(scale, tmp_path / "a.sav", variable_value_labels=labels, missing_ranges={"score": [9]})
    assert_same_rows(tmp_path / "a.sav", scale.replace({"score": {9: np.nan}}))


@pytest.mark.parametrize(
    "command",
    [
        "gap --group city --baseline Zürich --covariates age",
        "spurious --treatment city --at Zürich --confounders age",
        "total-variation --treatment sex --x0 male --x1 female --confounders age",
    ],
)
def test_the_commands_take_the_options_of_a_file(command, saved, tmp_path, capsys):
    def answer(path, options=""):
        assert main([*command.split(), "--outcome", "score", "--json", "--data", str(path), *options.split()]) == 0
        return json.loads(capsys.readouterr().out)

    table = TABLE.assign(score=TABLE["age"] * 25 + TABLE.index + 1000)
    expected = answer(saved(table.assign(age=table["age"].mask(table["age"] == 30)).to_csv()))
    grouped = table.assign(score=table["score"].map("{:,}".format).str.replace(",", "."))
    path = saved(grouped.to_csv(sep=";").encode("cp1252"))
    assert answer(path, "--encoding cp1252 --decimal , --missing age=30 --missing n/a") == expected
    workbook(tmp_path / "a.xlsx", Old=ROWS[:2], New=[list(table), *table.to_numpy().tolist()])
    assert answer(tmp_path / "a.xlsx", "--sheet New --missing age=30,999") == expected


def with_a_label(code, label, tmp_path):
    table = TABLE.assign(age=TABLE["age"].mask(TABLE.index < 3, code))
    pyreadstat.write_dta(table, tmp_path / "a.dta", variable_value_labels={"age": {code: label}})
    return table, tmp_path / "a.dta"


@pytest.mark.parametrize(
    ("code", "label"),
    [(7, "Don't know/Not sure"), (0, "NIU (not in universe)"), (8, "8. Refused"), (-1, "keine Angabe"), (998, "NSP")],
)
def test_a_surveys_code_for_a_gap_is_not_taken_as_a_number(code, label, tmp_path):
    table, path = with_a_label(code, label, tmp_path)
    with pytest.raises(pa.Error, match=f"holds {code} .* labelled"):
        rows_of(path)
    assert_same_rows(path, table.assign(age=table["age"].mask(table["age"] == code)), missing={"age": code})


@pytest.mark.parametrize(("code", "label"), [(0, "Under a year"), (90, "90 or older")])
def test_the_labelled_end_of_a_range_is_a_number(code, label, tmp_path):
    table, path = with_a_label(code, label, tmp_path)
    assert_same_rows(path, table)


def test_a_labelled_scale_may_run_below_zero(tmp_path):
    labels = dict(zip(range(-2, 3), ["Declined a lot", "Declined", "Same", "Rose", "Rose a lot"], strict=True))
    table = TABLE.assign(score=TABLE.index % 4 - 2.0)
    pyreadstat.write_sav(table, tmp_path / "a.sav", variable_value_labels={"score": labels})
    assert_same_rows(tmp_path / "a.sav", table)


def test_a_nine_is_a_gap_only_where_it_is_no_step_of_the_scale(tmp_path):
    path, steps = tmp_path / "a.sav", TABLE.assign(score=TABLE.index % 9 + 1.0)
    labels = {"score": {code: f"Stufe {code}" for code in range(1, 10)}}
    pyreadstat.write_sav(steps, path, variable_value_labels=labels)
    assert_same_rows(path, steps)
    labels = {"score": {1: "Ja", 2: "Nein", 8: "weiss nicht", 9: "keine Angabe"}}
    pyreadstat.write_sav(steps[steps["score"].isin(labels["score"])], path, variable_value_labels=labels)
    with pytest.raises(pa.Error, match="labelled 'keine Angabe'"):
        rows_of(path, missing={"score": 8})
