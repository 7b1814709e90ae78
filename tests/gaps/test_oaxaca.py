from itertools import permutations

import numpy as np
import pandas as pd
import pytest

import pa_sim as pa
from pa_sim.gaps.regressions import PooledRows
from pa_sim.learners.units import Units
from tests.gaps.tables import assert_near, gaussian, staff, two_groups, values

NUMBERS = ["years", "hours"]
EVERYTHING = [*NUMBERS, "job"]
REFERENCES = ["pooled", "neumark", "reimers", "cotton", "baseline", "other"]


def split(table, covariates=EVERYTHING, **options):
    return pa.oaxaca(table, "pay", "site", covariates, **{"baseline": "south", **options})


def least_squares(design, y, weights):
    root = np.sqrt(weights)
    return np.linalg.lstsq(design * root[:, None], y * root)[0]


def textbook(table, reference, weights):
    """The explained and unexplained terms of the constant, years and hours, straight from the definitions."""
    x, y = np.column_stack([np.ones(len(table)), table[NUMBERS]]), table.pay.to_numpy()
    north = (table.site == "north").to_numpy()
    b0, b1 = (least_squares(x, y, weights * rows) for rows in (~north, north))
    x0, x1 = (np.average(x, 0, weights * rows) for rows in (~north, north))
    share = {"baseline": 0, "other": 1, "reimers": 0.5, "cotton": np.average(north, weights=weights)}
    if reference == "pooled":
        r = least_squares(np.column_stack([x, north]), y, weights)[:-1]
    elif reference == "neumark":
        r = least_squares(x, y, weights)
    else:
        r = b0 + share.get(reference, reference) * (b1 - b0)
    return (x1 - x0) * r, x1 * (b1 - r) + x0 * (r - b0), ((x1 - x0) * b0, x0 * (b1 - b0), (x1 - x0) * (b1 - b0))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("reference", [*REFERENCES, 0.3])
def test_every_term_matches_the_textbook(reference, weighted):
    table = staff()
    result = split(table, NUMBERS, reference=reference, weights="weight" if weighted else None)
    explained, unexplained, threefold = textbook(table, reference, table.weight.to_numpy() ** weighted)
    assert values(result.explained) == pytest.approx(dict(zip(NUMBERS, explained[1:], strict=True)))
    assert values(result.unexplained) == pytest.approx(dict(zip(["constant", *NUMBERS], unexplained, strict=True)))
    assert list(values(result.threefold).values()) == pytest.approx([part.sum() for part in threefold])
    for part, truth in zip((result.endowments, result.coefficients, result.interaction), threefold, strict=True):
        assert [part[name].value for name in NUMBERS] == pytest.approx(truth[1:])
    assert result.gap.value == pytest.approx(explained.sum() + unexplained.sum())
    assert result.unexplained_by_group.total.value == pytest.approx(unexplained.sum())


def test_chicago_matches_the_r_package(data_folder):
    table = pd.read_csv(data_folder / "chicago.csv")
    covariates = ["age", "female", "LTHS", "some.college", "college", "advanced.degree"]
    table["wage"] = np.exp(table["ln.real.wage"])
    explained = [0.9525717, 1.3557222, 0.8993911, 0.9984559, 1.6165339, 0.1822482]
    for reference, truth in zip(REFERENCES, explained, strict=True):
        result = pa.oaxaca(table, "wage", "foreign.born", covariates, baseline=1, reference=reference)
        assert result.explained.total.value == pytest.approx(truth, abs=1e-6)
    assert result.gap.value == pytest.approx(3.015574, abs=1e-6)
    assert list(values(result.threefold).values()) == pytest.approx([1.6165339, 2.8333261, -1.4342857], abs=1e-6)


def test_swiss_wages_match_statsmodels(data_folder):
    result = pa.oaxaca(data_folder / "swiss_wages.csv", "lnwage", "female", ["educ", "exper", "tenure"], baseline=1)
    assert result.gap.value == pytest.approx(0.17346074, abs=1e-6)
    assert list(values(result.threefold).values()) == pytest.approx([0.08527982, 0.08256296, 0.00561796], abs=1e-6)
    assert result.explained.total.value == pytest.approx(0.08934705, abs=1e-6)


def test_categories_average_the_choices_of_base():
    """Yun (2005): the normalised terms are the mean of those under each omitted category."""
    table = staff()
    dummies = pd.get_dummies(table.job)
    runs = [split(table.join(dummies), [*NUMBERS, *dummies.columns.drop(base)]) for base in dummies]
    result = split(table)
    for side in ("explained", "unexplained"):
        for job in dummies:
            mean = np.mean([values(getattr(run, side)).get(job, 0) for run in runs])
            assert result.by_category[side][f"job[{job}]"].value == pytest.approx(mean)
    assert result.unexplained["constant"].value == pytest.approx(
        np.mean([run.unexplained["constant"].value for run in runs])
    )


def test_the_order_of_categories_changes_nothing():
    table = staff()
    expected = split(table).to_frame()
    for labels in permutations([1, 2, 3]):
        coded = table.assign(job=table.job.map(dict(zip(["clerk", "driver", "manager"], labels, strict=True))))
        pd.testing.assert_frame_equal(split(coded, categorical=["job"]).to_frame(), expected, rtol=1e-8)


def test_a_named_set_is_one_term_whose_error_allows_for_covariance():
    apart, together = split(staff(), NUMBERS), split(staff(), NUMBERS, detail={"work": NUMBERS})
    assert list(together.explained) == ["work"]
    assert list(together.unexplained) == ["constant", "work"]
    assert together.explained["work"].value == pytest.approx(sum(values(apart.explained).values()))
    assert together.explained["work"].se == pytest.approx(apart.explained.total.se)


def test_whole_weights_act_as_repeated_rows():
    table = staff()
    repeated = split(table.loc[table.index.repeat(table.weight)])
    assert values(split(table, weights="weight").parts) == pytest.approx(values(repeated.parts))


def test_the_scale_of_the_weights_changes_nothing():
    table = staff()
    pd.testing.assert_frame_equal(
        split(table, weights=table.weight * 1e4).to_frame(), split(table, weights="weight").to_frame()
    )


def test_the_gap_has_welchs_error():
    pay = staff().groupby("site").pay
    assert split(staff()).gap.se == pytest.approx(np.sqrt((pay.var() / pay.size()).sum()))


@pytest.mark.parametrize("reference", ["pooled", "neumark", "cotton"])
def test_analytic_errors_match_a_jackknife_of_the_textbook(reference):
    table = staff(400)
    left_out = [
        np.concatenate(textbook(table, reference, table.weight.to_numpy() * keep)[:2]) for keep in 1 - np.eye(400)
    ]
    result = split(table, NUMBERS, reference=reference, weights="weight")
    errors = [term.se for term in (*result.explained.values(), *result.unexplained.values())]
    assert errors == pytest.approx(np.sqrt(399 * np.var(left_out, axis=0))[1:], rel=0.03)


@pytest.mark.parametrize("cluster", [None, "team"])
def test_bootstrap_and_analytic_errors_agree(cluster):
    analytic, resampled = (split(staff(2000), cluster=cluster, weights="weight", bootstrap=b) for b in (0, 3000))
    assert values(resampled.parts) == values(analytic.parts)
    assert resampled.to_frame().se.to_numpy() == pytest.approx(analytic.to_frame().se.to_numpy(), rel=0.08)


@pytest.mark.parametrize("bootstrap", [0, 2000])
def test_clustering_undoes_copied_rows(bootstrap):
    table = staff().assign(person=range(600))
    copied = split(table.loc[table.index.repeat(5)], cluster="person", bootstrap=bootstrap)
    assert copied.to_frame().se.to_numpy() == pytest.approx(split(table).to_frame().se.to_numpy(), rel=0.07)
    assert copied.gap.diagnostics["clusters"] == 600


@pytest.mark.parametrize("replicates", [3, 8])
def test_a_bootstrap_replicate_is_a_refit(replicates):
    rng = np.random.default_rng(0)
    table, weights, is_other = rng.normal(size=(90, 4)), rng.uniform(1, 2, 90), np.arange(90) >= 40
    table[:, 0] = 1
    (fits,) = PooledRows(table, Units(weights), is_other).resample(replicates, seed=3)
    for counts, other in zip(next(Units(weights).resample(replicates, 3)), fits.other, strict=True):
        assert other == pytest.approx(least_squares(table[:, :-1], table[:, -1], weights * counts * is_other), abs=1e-6)


def test_the_bootstrap_follows_its_seed_and_survives_a_rare_category():
    table = staff(200)
    table.loc[table.groupby("site").head(1).index, "job"] = "cook"
    first, again, other = (split(table, bootstrap=200, seed=seed).to_frame() for seed in (1, 1, 2))
    pd.testing.assert_frame_equal(first, again)
    assert (first.se != other.se).all()
    assert (first.se < 3 * split(table).to_frame().se).all()


def test_population_values_are_recovered():
    rng = np.random.default_rng(1)
    groups = gaussian(rng, 20_000, (1, 2), 0.4), gaussian(rng, 10_000, (2, 1))
    table = two_groups(rng, *groups, lambda t: t.x1 + 2 * t.x2 + t.group * (1 + 3 * t.x1))
    result = pa.oaxaca(table, "y", "group", ["x1", "x2"], baseline=0)
    assert_near(result.threefold, {"endowments": -1, "coefficients": 4, "interaction": 3}, 0.05)


def test_the_result_says_who_is_subtracted():
    north, south = (split(staff(), baseline=site) for site in ("north", "south"))
    means = staff().groupby("site").pay.mean()
    assert (south.other.value, south.baseline.value) == pytest.approx((means["north"], means["south"]))
    assert "site = north minus site = south" in str(south)
    assert values(north.parts) == pytest.approx({name: -value for name, value in values(south.parts).items()})


def test_a_sign_that_depends_on_the_reference_is_shown():
    rng = np.random.default_rng(0)
    groups = gaussian(rng, 500, (0, 0)), gaussian(rng, 500, (1, 1))
    table = two_groups(rng, *groups, lambda t: (1 - 2 * t.group) * t.x1 + 5 * t.x2, 0.1)
    result = pa.oaxaca(table, "y", "group", ["x1", "x2"], baseline=0)
    assert "explained: x1" in result.sign_flips
    assert not {"explained", "explained: x2"} & set(result.sign_flips)
    assert "flips the sign of 'explained: x1'" in str(result)
    for reference in REFERENCES:
        alone = pa.oaxaca(table, "y", "group", ["x1", "x2"], baseline=0, reference=reference)
        assert result.references[reference]["explained"].value == pytest.approx(alone.explained.total.value)


def test_huge_offsets_lose_no_precision():
    table = staff()
    moved = split(table.assign(years=table.years + 1e8, pay=table.pay + 1e8))
    assert values(moved.explained) == pytest.approx(values(split(table).explained), abs=1e-6)


def test_groups_that_do_not_overlap_are_accepted():
    table = staff()
    table["years"] += 100 * (table.site == "north")
    explained = textbook(table, "pooled", np.ones(600))[0].sum()
    assert split(table, NUMBERS).explained.total.value == pytest.approx(explained)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": "nuemark"}, "Did you mean 'neumark'"),
        ({"reference": 1.5}, "weight from 0 to 1"),
        ({"bootstrap": 1}, "bootstrap must be 0"),
        ({"bootstrap": 10**7}, "1,000,000"),
        ({"detail": ["years"]}, "detail must map"),
        ({"detail": {"work": ["yeras"]}}, "Did you mean 'years'"),
        ({"detail": {"a": ["years"], "b": ["years"]}}, "'years' more than once"),
        ({"detail": {"hours": ["years"]}}, "named 'hours'"),
        ({"cluster": "building"}, "single cluster of 'building'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(pa.Error, match=message):
        split(staff().assign(building=lambda t: t.site), **options)
