"""What `oaxaca` and `explain_gap` share: the table that goes in, and the result that comes out."""

import json
import pickle
from dataclasses import FrozenInstanceError

import numpy as np
import pandas as pd
import polars
import pytest

import pa_sim as pa
from tests.gaps.tables import staff, values

COVARIATES = ["years", "hours", "job"]


@pytest.fixture(params=["oaxaca", "explain_gap"])
def split(request):
    def run(table, covariates=COVARIATES, baseline="south", **options):
        options |= {"bootstrap": 50} if request.param == "oaxaca" else {}
        return getattr(pa, request.param)(table, "pay", "site", covariates, baseline=baseline, **options)

    return run


@pytest.mark.parametrize("labels", [("a", "z"), (1, 0), (False, True)])
def test_labels_row_order_and_index_change_nothing(split, labels):
    table = staff(300).round()
    renamed = table.assign(site=table.site.map(dict(zip(["south", "north"], labels, strict=True))))
    shuffled = renamed.sample(frac=1, random_state=0).set_axis(np.arange(300) % 7)
    pd.testing.assert_frame_equal(split(shuffled, baseline=labels[0]).to_frame(), split(table).to_frame(), rtol=1e-12)


def test_true_and_false_stay_words(split):
    table = staff(300).assign(site=lambda t: t.site == "north")
    assert split(table, baseline=False).title == "Gap in pay: site = True minus site = False (the baseline)"


def test_every_kind_of_table_gives_one_result(split, tmp_path):
    table = staff(300)
    table.to_csv(tmp_path / "staff.csv", index=False)
    apart = {site: rows.drop(columns="site") for site, rows in table.groupby("site")}
    for source in (tmp_path / "staff.csv", polars.from_pandas(table), apart):
        pd.testing.assert_frame_equal(split(source).to_frame(), split(table).to_frame())
    pd.testing.assert_frame_equal(table, staff(300))


def test_a_set_of_covariates_is_sorted(split):
    assert list(split(staff(300), set(COVARIATES)).explained) == sorted(COVARIATES)


@pytest.mark.parametrize("constant", [7, "same"])
def test_a_constant_covariate_gets_zeros_and_changes_nothing(split, constant):
    plain, padded = split(staff(300)).parts, split(staff(300).assign(flat=constant), ["flat", *COVARIATES]).parts
    assert values(padded) == pytest.approx({name: plain[name].value if "flat" not in name else 0 for name in padded})
    assert padded["explained: flat"].se == padded["unexplained: flat"].se == 0


def test_only_constant_covariates_explain_nothing(split):
    result = split(staff(300).assign(flat=1), ["flat"])
    assert result.explained.total.value == 0
    assert result.unexplained["constant"].value == pytest.approx(result.gap.value)


def test_a_constant_outcome_has_no_gap(split):
    assert not split(staff(300).assign(pay=2.5)).to_frame().any(axis=None)


def test_incomplete_rows_are_dropped_and_counted(split):
    table = staff(300)
    table.loc[:9, "hours"] = np.nan
    result = split(table)
    pd.testing.assert_frame_equal(result.to_frame(), split(table[10:]).to_frame())
    assert "Dropped 10 of 300 rows for a missing value in 'hours'" in str(result)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t.assign(site=t.job), {"covariates": ["years"]}, "exactly two groups, but it has 3"),
        (lambda t: t.assign(site="south"), {}, "exactly two groups, but it has 1"),
        (lambda t: t, {"baseline": "east"}, "baseline 'east' never occurs.*'north', 'south'"),
        (lambda t: t, {"covariates": ["yaers"]}, "Did you mean 'years'"),
        (lambda t: t, {"covariates": []}, "covariates is empty"),
        (lambda t: t, {"covariates": ["pay"]}, "'pay' is named more than once"),
        (lambda t: t.assign(constant=t.years), {"covariates": ["constant"]}, "named 'constant'"),
        (lambda t: t[(t.job != "clerk") | (t.site == "south")], {}, "'clerk' of 'job' is found in only one group"),
        (lambda t: t.assign(job=t.years - t.hours), {}, "'years', 'hours', 'job' are collinear"),
        (lambda t: t.assign(hours=t.job == "driver"), {}, "'hours', 'job' are collinear"),
        (lambda t: t.assign(hours=t.hours * (t.site == "north")), {}, "'hours' is always 0 in the group site = south"),
        (lambda t: t.groupby("site").head(3), {"covariates": ["years", "hours"]}, "Too few rows in the group"),
    ],
)
def test_bad_tables_are_named(split, change, options, message):
    with pytest.raises(pa.Error, match=message):
        split(change(staff(300)), **options)


@pytest.mark.parametrize("call", [pa.oaxaca, pa.explain_gap])
def test_swapped_arguments_get_a_hint(call):
    table = staff(300).assign(north=lambda t: 1 * (t.site == "north"), hired=lambda t: t.pay > 20)
    for group, outcome, baseline in (("site", "pay", "south"), ("north", "pay", 0), ("site", "hired", "south")):
        with pytest.raises(pa.Error, match=f"Is '{group}' the group\\? The order is data, outcome, group"):
            call(table, group, outcome, ["years"], baseline=baseline)
    with pytest.raises(pa.Error, match=r"group must be the name of one column, not a list\. The order is"):
        call(table, "pay", ["years"], "site", baseline="south")
    with pytest.raises(pa.Error, match=r"Keep the rows of two of them\.$"):
        call(table, "hired", "job", ["years"], baseline="clerk")


def test_results_are_frozen_and_survive_pickle_and_json(split):
    result = split(staff(300))
    with pytest.raises(FrozenInstanceError):
        result.gap = None
    assert pickle.loads(pickle.dumps(result)) == result
    plain = json.loads(json.dumps(result.to_dict()))
    assert plain["total"]["value"] == plain["gap"]["value"] == result.gap.value
    assert plain["terms"]["explained: job"]["se"] == plain["explained"]["terms"]["job"]["se"] > 0


def test_names_stay_text_in_a_notebook(split):
    page = split(staff(300).rename(columns={"years": "<b>years"}), ["<b>years"])._repr_html_()
    assert "&lt;b&gt;years" in page
    assert "<b>" not in page


def test_a_frame_with_totals_has_the_gap_and_the_parts_that_add_up_to_it(split):
    result = split(staff(300))
    totals = result.to_frame(totals=True).value.xs("total", level="term")
    assert totals["gap"] == result.gap.value == pytest.approx(totals["explained"] + totals["unexplained"])
