"""`cluster` and `counts`, on every function that takes a table."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.linear_model import LinearRegression

import pa_sim as pa
from pa_sim.estimation import units
from tests.estimation.tables import curved

NAMES = ["A", "B"]
CALLS = {
    "spurious": lambda t, **o: pa.spurious_from_data(t, "X", "Y", 1, confounders=NAMES, **o).total,
    "own learner": lambda t, **o: (
        pa.spurious_from_data(t, "X", "Y", 1, confounders=NAMES, learner=LinearRegression(), **o).total
    ),
    "bootstrap": lambda t, **o: pa.spurious_from_data(t, "X", "Y", 1, confounders=NAMES, bootstrap=400, **o).total,
    "indirect": lambda t, **o: (
        pa.total_variation_from_data(t, "X", "Y", 0, 1, confounders=["A"], mediators=["B"], **o).indirect
    ),
    "oaxaca": lambda t, **o: pa.oaxaca(t, "Y", "X", NAMES, baseline=0, **o).unexplained.total,
    "oaxaca bootstrap": lambda t, **o: pa.oaxaca(t, "Y", "X", NAMES, baseline=0, bootstrap=400, **o).explained.total,
    "explained": lambda t, **o: pa.explain_gap(t, "Y", "X", NAMES, baseline=0, **o).explained["A"],
    "unexplained": lambda t, **o: pa.explain_gap(t, "Y", "X", NAMES, baseline=0, **o).unexplained["A"],
    "misattribution": lambda t, **o: pa.misattribution(
        lambda r: r.A * r.B, t[t.X == 0], t[t.X == 1], covariates=NAMES, **o
    )["constant"],
}


def people(rows, seed=0):
    rng = np.random.default_rng(seed)
    a = rng.integers(4, size=rows)
    x = 1 * (rng.random(rows) < special.expit(0.6 * a - 1))
    b = rng.binomial(2, 0.3 + 0.3 * x)
    return pd.DataFrame(
        {"A": a, "B": b, "X": x, "Y": rng.binomial(3, special.expit(0.4 * a + 0.5 * b + x * a / 2 - 2))}
    )


def tabulated(table):
    return table.value_counts().rename("n").reset_index()


def berkeley():
    """Admissions in 1973 (Bickel, Hammel and O'Connell 1975)."""
    n = [89, 19, 17, 8, 202, 391, 131, 244, 94, 299, 24, 317, 512, 313, 353, 207, 120, 205, 138, 279, 53, 138, 22, 351]
    cells = pd.MultiIndex.from_product([[0, 1], list("ABCDEF"), [1, 0]], names=["man", "department", "admitted"])
    return pd.Series(n, cells, name="n").reset_index()


@pytest.mark.parametrize("name", CALLS)
def test_a_table_of_counts_gives_what_its_rows_give(name, monkeypatch):
    table = people(4000)
    rows, counted = CALLS[name](table), CALLS[name](tabulated(table), counts="n")
    assert counted.value == pytest.approx(rows.value, abs=1e-9)
    assert counted.se == pytest.approx(rows.se, rel=0.3 if name == "misattribution" else 1e-6)
    monkeypatch.setattr(units, "MOST_ROWS_FROM_COUNTS", 600)  # as if there were too many to write out
    packed = CALLS[name](tabulated(table), counts="n")
    assert packed.value == pytest.approx(rows.value, abs=0.3 * rows.se)
    assert packed.se == pytest.approx(rows.se, rel=0.4 if name in ("misattribution", "unexplained") else 0.15)


@pytest.mark.parametrize("name", CALLS)
def test_copies_of_a_row_in_one_cluster_add_nothing(name):
    table = people(600).reset_index(names="home")
    once, copied = CALLS[name](table), CALLS[name](pd.concat([table] * 6), cluster="home")
    assert copied.value == pytest.approx(once.value, abs=0.5 * once.se)
    assert copied.se == pytest.approx(once.se, rel=0.4 if name in ("misattribution", "unexplained") else 0.2)


def test_a_learner_does_not_take_a_copy_for_a_confirmation():
    table = curved(500).assign(n=np.random.default_rng(0).integers(1, 12, 500))
    counted, weighted = (
        pa.total_variation_from_data(table, "X", "Y", 0, 1, confounders=[["Z1", "Z2"]], **{option: "n"}).causal
        for option in ("counts", "weights")
    )
    assert counted.value == pytest.approx(weighted.value, abs=weighted.se / 2)
    assert counted.se < 0.6 * weighted.se


def test_errors_hold_when_whole_clusters_are_treated():
    errors = []
    for seed in range(50):
        rng = np.random.default_rng(seed)
        size, shock = rng.normal(size=(2, 60))
        treated, school = rng.random(60) < special.expit(0.5 * size), np.repeat(np.arange(60), 10)
        table = pd.DataFrame(
            {"school": school, "size": size[school], "X": treated[school], "own": rng.normal(size=600)}
        )
        table["Y"] = rng.normal(table["size"] + table["own"] + table["X"] + shock[school])
        options = {"confounders": [["size", "own"]], "cluster": "school"}
        causal = pa.total_variation_from_data(table, "X", "Y", 0, 1, **options).causal
        errors.append((causal.value - 1) / causal.se)
    assert np.sqrt(np.mean(np.square(errors))) == pytest.approx(1, abs=3 / np.sqrt(2 * 50))
    assert causal.diagnostics["clusters"] == 60 > causal.df


def test_berkeleys_counts_keep_their_sign_or_are_refused():
    table, question = berkeley(), ("man", "admitted", 0, 1)
    rates = table.assign(k=table.n * table.admitted).groupby(["department", "man"])[["k", "n"]].sum()
    by_hand = (rates.k / rates.n).unstack().diff(axis=1)[1] @ table.groupby("department").n.sum() / table.n.sum()
    result = pa.total_variation_from_data(table, *question, confounders=["department"], counts="n")
    assert result.causal.value == pytest.approx(by_hand, abs=0.003)
    assert result.total.diagnostics["rows"] == 4526
    split_further = pd.concat([table.assign(year=year) for year in (1973, 1974, 1975)])
    partly_split = split_further[:36]
    decorated = split_further.assign(row=range(72), share=lambda t: t.n / t.n.sum(), word=lambda t: t.admitted == 1)
    with pytest.raises(pa.Error, match="table of counts"):
        pa.total_variation_from_data(decorated, *question, confounders=["department"], weights=decorated.n)
    with pytest.raises(pa.Error, match="give them as counts"):
        pa.total_variation_from_data(table[table.department < "C"], *question, confounders=["department"], weights="n")
    for counted in (table, table.assign(n=table.n / 4526), split_further, decorated, partly_split):
        with pytest.raises(pa.Error, match=r"table of counts.* counts='n'"):
            pa.total_variation_from_data(counted, *question, confounders=["department"], weights="n")
    with pytest.raises(pa.Error, match="table of counts"):
        pa.explain_gap(table, "admitted", "man", ["department"], baseline=0, weights="n")


def test_a_table_of_rates_is_told_that_its_errors_are_too_small():
    table = berkeley().assign(admitted=lambda t: t.admitted * t.n).groupby(["man", "department"]).sum().reset_index()
    options = {"confounders": ["department"], "counts": "n"}
    rates = pa.spurious_from_data(table.assign(admitted=table.admitted / table.n), "man", "admitted", 1, **options)
    assert "a mean or a rate" in rates.notes[0]
    assert not pa.spurious_from_data(berkeley().eval("admitted = admitted / 2"), "man", "admitted", 1, **options).notes


@pytest.mark.parametrize(
    "spell",
    [
        lambda k: f"{k // 12}.{k % 12 + 1}",  # a school and its class, so 1.1 is not 1.10
        lambda k: f"{k}A" if k % 7 == 0 else str(k),
        lambda k: pd.Timestamp("2020-01-01") + pd.Timedelta(days=k),
    ],
)
def test_a_clusters_label_may_look_like_anything(spell):
    table = people(600).assign(k=np.arange(600) % 36)
    found, expected = (
        pa.oaxaca(rows, "Y", "X", NAMES, baseline=0, cluster="k").gap
        for rows in (table.assign(k=table.k.map(spell)), table)
    )
    assert (found.se, found.diagnostics["clusters"]) == (pytest.approx(expected.se), 36)


def test_rs_gap_among_numbered_clusters_is_no_cluster():
    table = people(600).assign(k=["NA", *(str(k % 36) for k in range(599))])
    assert pa.oaxaca(table, "Y", "X", NAMES, baseline=0, cluster="k").gap.diagnostics["dropped"] == 1


def test_a_census_costs_no_more_than_a_sample():
    table = berkeley().assign(n=lambda rows: rows.n * 10**6)
    sample, census = (
        pa.spurious_from_data(rows, "man", "admitted", 1, confounders=["department"], counts="n").total
        for rows in (berkeley(), table)
    )
    assert (census.value, census.se * 1000) == pytest.approx((sample.value, sample.se), rel=0.03)


def test_a_weighted_survey_of_discrete_answers_is_no_table_of_counts():
    table = people(300).assign(w=np.random.default_rng(0).integers(1, 5, 300))
    panel = table.assign(person=np.arange(300) // 3, wave=np.arange(300) % 3)
    assert CALLS["spurious"](panel, weights="w") == CALLS["spurious"](table, weights="w")


def test_components_count_rows_and_list_each_once():
    table = people(500)[NAMES]
    rows = pa.additive_components(lambda r: r.A * r.B, table)
    counted = pa.additive_components(lambda r: r.A * r.B, tabulated(table).assign(g=1), counts="n", covariates=NAMES)
    assert dict(counted.sizes) == pytest.approx(dict(rows.sizes))
    assert len(counted.to_frame()) == 12


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"n": 1.5}, {"counts": "n"}, "holds 1.5, but a count must be a whole number"),
        ({"n": -1}, {"counts": "n"}, "not negative"),
        ({"n": "many"}, {"counts": "n"}, "'many'"),
        ({"n": 0}, {"counts": "n"}, "adds up to 0"),
        ({"n": 2}, {"counts": "n", "weights": "n"}, "one role"),
        ({}, {"counts": np.ones(100)}, "name of one column"),
        ({}, {"cluster": ["A", "B"]}, "name of one column"),
        ({}, {"cluster": "school"}, "no column 'school'"),
        ({"school": "x"}, {"cluster": "school"}, "single cluster"),
        ({}, {"cluster": "X"}, "single cluster"),
    ],
)
@pytest.mark.parametrize("name", ["spurious", "explained"])
def test_bad_counts_and_clusters_are_named(name, columns, options, message):
    with pytest.raises(pa.Error, match=message):
        CALLS[name](people(100).assign(**columns), **options)
