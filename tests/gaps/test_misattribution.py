import numpy as np
import pandas as pd
import pytest
from scipy import special

import pa_sim as pa
from tests.gaps.tables import assert_near, gaussian, staff, values

SUBSETS = ["constant", "x1", "x2", "x1:x2"]


def populations(shift, correlation=0.0, rows=5000, seed=0):
    rng = np.random.default_rng(seed)
    return gaussian(rng, rows, np.zeros(len(shift)), correlation), gaussian(rng, rows, shift, correlation)


def named(*deltas):
    return dict(zip(SUBSETS, deltas, strict=True))


def total(x):
    return x.x1 + x.x2


def product(x):
    return x.x1 * x.x2


@pytest.mark.parametrize(
    ("f", "shift", "correlation", "components", "truths"),
    [
        (total, (1, 0), 0.0, "fanova", named(1, -1, 0, 0)),
        (total, (1, 0), 0.0, "ale", named(1, -1, 0, 0)),
        (product, (1, 2), 0.0, "fanova", named(2, -2, -2, 2)),
        (product, (1, 2), 0.0, "ale", named(2, -2, -2, 2)),
        (product, (1, 2), 0.5, "fanova", named(2, -1.6, -0.4, 0)),
        (product, (1, 2), 0.5, "ale", named(2, -1.75, -1, 0.75)),
    ],
)
def test_closed_forms_for_normal_covariates(f, shift, correlation, components, truths):
    delta = pa.misattribution(f, *populations(shift, correlation, 200_000), components=components)
    assert list(delta) == SUBSETS
    assert values(delta) == pytest.approx(truths, abs=0.05)
    assert_near(delta, truths, 0.03)
    assert sum(values(delta).values()) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("components", ["shared", "uniform"])
def test_one_measure_misattributes_nothing(components):
    here, there = populations((1, 2), 0.5, 500)
    assert values(pa.misattribution(product, here, there, components=components)) == named(0, 0, 0, 0)
    first, second = (
        pa.additive_components(product, one, other=two, components=components).evaluate(here)
        for one, two in ((here, there), (there, here))
    )
    pd.testing.assert_frame_equal(first, second, atol=1e-8)


@pytest.mark.parametrize("components", ["fanova", "ale"])
def test_delta_is_the_difference_of_each_populations_components(components):
    here, there = populations((0.4, 0.3, -0.2), 0.4, 20_000)

    def f(x):
        return x.x1 * x.x2 + np.tanh(x.x3) * x.x1

    own, other = (pa.additive_components(f, table, components=components).evaluate(here) for table in (here, there))
    delta = pa.misattribution(f, here, there, components=components)
    assert values(delta) == pytest.approx((other - own).mean().to_dict(), abs=0.004)


@pytest.mark.parametrize("components", ["fanova", "ale"])
def test_an_additive_function_is_exact_however_far_apart(components):
    here, there = populations((10, 1), 0.5, 500)
    parts = [np.sin(3 * here.x1).mean() - np.sin(3 * there.x1).mean(), (here.x2 > 0).mean() - (there.x2 > 0).mean()]
    delta = pa.misattribution(lambda x: np.sin(3 * x.x1) + (x.x2 > 0), here, there, components=components)
    assert values(delta) == pytest.approx(named(-sum(parts), *parts, 0), abs=1e-8)
    assert "beyond the other population's range, most of them in 'x1'" in str(delta)


@pytest.mark.parametrize("components", ["fanova", "ale"])
def test_an_interaction_is_followed_beyond_the_other_populations_rows(components):
    """With independent covariates, f = g(x1) x2 has the main effect 3 (g - E[g]) when E[x2] = 3."""
    mean = np.sin(6) / np.e**2
    delta = pa.misattribution(
        lambda x: np.sin(2 * x.x1) * x.x2, *populations((3, 3), rows=20_000), components=components
    )
    assert_near(delta, named(3 * mean, -3 * mean, -3 * mean, 3 * mean), 0.25)


def test_a_step_that_the_other_population_never_meets():
    high = special.ndtr(-0.5)
    delta = pa.misattribution(lambda x: 2.0 * (x.x1 > 0) * (x.x2 > 0.5), *populations((10, 0)))
    assert_near(delta, named(high, -high, 0, 0), 0.05)


def test_a_function_that_is_undefined_at_mixed_rows():
    here, there = (table.assign(x2=table.x1 + np.exp(table.x2 / 4)) for table in populations((0.3, 0)))
    delta = pa.misattribution(lambda x: np.sqrt(x.x2 - x.x1) ** 2 + 3 * x.x1, here, there)
    assert_near(delta, named(0.9, -0.6, -0.3, 0), 0.07)


@pytest.mark.parametrize("components", ["fanova", "ale"])
def test_errors_match_the_spread_over_samples(components):
    runs = [
        pa.misattribution(product, *populations((1, 0.5), 0.5, 1000, seed), components=components) for seed in range(60)
    ]
    frame = pd.concat(run.to_frame() for run in runs).groupby("term")
    assert (frame.se.mean() / frame.value.std()).to_numpy() == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("components", ["fanova", "ale"])
def test_categories_weights_and_columns_that_the_function_ignores(components):
    north, south = (rows for _, rows in staff().assign(copy=lambda t: t.years).groupby("site"))
    delta = pa.misattribution(lambda t: 2 * (t.job == "manager"), south, north, components=components, weights="weight")
    shares = [np.average(t.job == "manager", weights=t.weight) for t in (south, north)]
    shift = 2 * (shares[1] - shares[0])
    assert {name: value for name, value in values(delta).items() if value} == pytest.approx(
        {"constant": shift, "job": -shift}
    )


def test_shuffling_rows_changes_nothing():
    here, there = populations((1, 1), 0.3, 300)
    shuffled = (table.sample(frac=1, random_state=0) for table in (here, there))
    assert pa.misattribution(product, *shuffled).to_dict() == pa.misattribution(product, here, there).to_dict()


def test_tied_rows_with_weights_may_come_in_any_order():
    tables = [table.round().assign(w=np.arange(300) % 7 + 1) for table in populations((1, 1), 0.3, 300)]
    found, expected = (pa.misattribution(product, *rows, weights="w") for rows in ([t[::-1] for t in tables], tables))
    assert [term.se for term in found.values()] == pytest.approx([term.se for term in expected.values()])


def test_missing_codes_drop_their_rows():
    here, there = populations((1, 1), 0.3, 300)
    coded = here.assign(x1=here.x1.mask(here.index < 5, -99))
    assert values(pa.misattribution(product, coded, there, missing=[-99])) == pytest.approx(
        values(pa.misattribution(product, here[5:], there))
    )
    sizes = pa.additive_components(product, coded, missing={"x1": -99}).sizes
    assert dict(sizes) == pytest.approx(dict(pa.additive_components(product, here[5:]).sizes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.drop(columns="hours"), "Only one of baseline and other has the column 'hours'"),
        (lambda t: t.assign(job=t.job.replace("clerk", "cook")), "'cook' of 'job' is found in only one group"),
        (lambda t: t.assign(job=1.5), "numbers in one table and labels in the other"),
        (lambda t: t.assign(hours=2 * t.years), "'years', 'hours' are collinear in the other population"),
        (lambda t: t[:5], "In other: Too few rows"),
    ],
)
def test_bad_input_is_named(change, message):
    table = staff()[["years", "hours", "job"]]
    with pytest.raises(pa.Error, match=message):
        pa.misattribution(lambda t: t.years * t.hours + (t.job == "driver"), table, change(table))


@pytest.mark.parametrize(("step", "largest_error"), [(-1, 0.04), (-1.65, 0.02)])
def test_ales_error_holds_at_a_step_where_the_other_population_is_sparse(step, largest_error):
    """The step's height is 1 + E[x2 | x1 = step], and about ten or two of the other population's rows lie below it."""
    truth, runs = (2 + 0.6 * (step - 1)) * (special.ndtr(-step) - special.ndtr(1 - step)), []
    for seed in range(80):
        rng = np.random.default_rng(seed)
        here, there = gaussian(rng, 500, (0, 0), 0.6), gaussian(rng, 500, (1, 1), 0.6)
        term = pa.misattribution(lambda t: (t.x1 > step) * (1 + t.x2), here, there, components="ale")["x1"]
        runs.append((term.value - truth, term.se))
    errors, stated = np.transpose(runs)
    assert np.sqrt(np.mean((errors / stated) ** 2)) == pytest.approx(1, abs=3 / np.sqrt(2 * len(runs)))
    assert np.sqrt(np.mean(errors**2)) < largest_error
    assert abs(errors.mean()) < 3 * errors.std() / np.sqrt(len(runs))
