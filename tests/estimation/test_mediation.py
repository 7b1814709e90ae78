"""Direct and indirect effects, and the front door, against closed forms."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression

import pa_sim as pa

MEDIATED = "Z -> {X M Y}; X -> {M Y}; M -> Y"
FRONT_DOOR = "X -> M -> Y; X <-> Y"
# With M(x) = 0.8 x + 0.5 Z + noise and Y = x + Z + (1 + x) M + M^2 / 4.
DIRECT, INDIRECT = 1.0, 2 * 0.8 + 0.8**2 / 4


def mediated(rows, seed=0, dose=False):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=rows)
    x = rng.normal(0.5 + 0.4 * z) if dose else 1.0 * (rng.random(rows) < special.expit(0.7 * z))
    m = rng.normal(0.8 * x + 0.5 * z)
    return pd.DataFrame({"Z": z, "X": x, "M": m, "Y": rng.normal(x + z + (1 + x) * m + m**2 / 4)})


def hidden(rows, treatment, seed=0):
    """A hidden U moves X and Y. E[Y | do(x)] = 2 x + x^2 / 4 and a constant, whatever C is."""
    rng = np.random.default_rng(seed)
    u, c = rng.normal(size=(2, rows))
    x = 0.5 * u + 0.3 * c + rng.normal(size=rows)
    x = {"binary": 1 * (x > 0), "three": np.digitize(x, [-0.5, 0.5]) / 2, "dose": x}[treatment]
    m = rng.normal(x + 0.4 * c)
    return pd.DataFrame({"C": c, "X": x, "M": m, "Y": rng.normal(2 * m + m**2 / 4 + (2 + m) * u + c)})


def whole(table, **options):
    return pa.total_variation_from_data(table, "X", "Y", 0, 1, **options)


def assert_near(estimate, truth, largest_se):
    assert estimate.se < largest_se
    assert abs(estimate.value - truth) < 4 * estimate.se


@pytest.mark.parametrize("dose", [False, True])
def test_direct_and_indirect_effects_add_up_and_find_the_truth(dose):
    result = whole(mediated(8000, dose=dose), confounders=["Z"], mediators=["M"])
    assert_near(result.direct, DIRECT, 0.06)
    assert_near(result.indirect, INDIRECT, 0.15 if dose else 0.08)
    assert (list(result.parts), result.mediators) == (["direct", "indirect", "spurious: Z"], ("M",))
    assert result.direct.value + result.indirect.value == pytest.approx(result.causal.value)
    assert sum(part.value for part in result.parts.values()) == pytest.approx(result.total.value)
    assert pickle.loads(pickle.dumps(result)).direct == result.direct


def test_gaps_in_a_mediator_that_was_not_asked_about_cost_the_effect_no_rows():
    table = mediated(4000)
    table["M"] = table["M"].mask(table["Y"] > 3)
    result = whole(table, diagram=MEDIATED)
    assert_near(result.causal, DIRECT + INDIRECT, 0.1)
    assert result.mediators == ()
    assert "name the mediators" in str(result)
    with warnings.catch_warnings(action="ignore"):
        assert whole(table, diagram=MEDIATED, mediators=["M"]).causal.diagnostics["dropped"] == table["M"].isna().sum()


@pytest.mark.parametrize(
    "learner", [(DummyRegressor(), None), (None, DummyClassifier()), (LinearRegression(), LogisticRegression())]
)
def test_the_split_survives_wrong_regressions_or_wrong_propensities(learner):
    result = whole(mediated(8000), confounders=["Z"], mediators=["M"], learner=learner)
    assert_near(result.direct, DIRECT, 0.2)
    assert_near(result.indirect, INDIRECT, 0.2)


def test_smoothing_leaves_little_bias_in_a_faint_bend_of_a_dose():
    """Each table comes with its noise and with the opposite, so the mean error is nearly all bias."""
    errors = []
    for seed in range(12):
        z, own, noise = np.random.default_rng(seed).normal(size=(3, 1000))
        x = 0.5 + 0.4 * z + own
        for sign in (1, -1):
            table = {"Z": z, "X": x, "Y": special.expit(3 * x - 1.5) + z + 2 * sign * noise}
            causal = whole(table, confounders=["Z"]).causal
            errors.append((causal.value - np.tanh(0.75)) / causal.se)
    assert abs(np.mean(errors)) < 0.6  # a 95% interval then still covers 91%


def test_estimates_of_one_call_combine():
    result = whole(mediated(2000), confounders=["Z"], mediators=["M"])
    assert (result.direct + result.indirect).se == pytest.approx(result.causal.se, rel=0.01)
    assert (result.spurious_x1.levels[-1] - result.spurious_x0.levels[-1]).se == pytest.approx(result.causal.se, 0.01)
    assert_near(result.indirect / result.causal, INDIRECT / (DIRECT + INDIRECT), 0.04)
    with pytest.raises(pa.Error, match="can't be combined"):
        result.direct + whole(mediated(200), confounders=["Z"]).causal


def test_standard_errors_match_the_spread_of_repeated_samples():
    runs = [whole(mediated(500, seed), confounders=["Z"], mediators="M") for seed in range(60)]
    doors = [whole(hidden(500, "binary", seed), diagram="C -> {X M Y}; " + FRONT_DOOR) for seed in range(60)]
    errors = [
        [(run.direct.value - DIRECT) / run.direct.se, (run.indirect.value - INDIRECT) / run.indirect.se] for run in runs
    ]
    errors = np.column_stack([errors, [(door.causal.value - 2.25) / door.causal.se for door in doors]])
    assert np.sqrt(np.mean(errors**2, axis=0)) == pytest.approx(1, abs=3 / np.sqrt(2 * 60))


def test_a_diagram_gives_the_mediators_and_what_confounds_them():
    table = mediated(4000)
    named = whole(table, confounders=["Z"], mediators=["M"])
    assert whole(table, diagram=MEDIATED).direct.value == pytest.approx(named.direct.value)
    rng = np.random.default_rng(0)
    w, x = rng.normal(size=4000), rng.integers(2, size=4000)
    m = rng.normal(x + w)
    trial = {"W": w, "X": x, "M": m, "Y": rng.normal(x + m + 3 * w)}
    assert_near(whole(trial, diagram="X -> {M Y}; M -> Y; W -> {M Y}").indirect, 1, 0.08)


def test_what_the_diagram_rules_out_is_exactly_zero():
    table = mediated(500)
    through, around = whole(table, diagram="Z -> {X Y}; X -> M -> Y"), whole(table, diagram="Z -> {X Y}; X -> Y")
    assert (through.direct.value, through.direct.se, through.indirect.value) == (0, 0, through.causal.value)
    assert (around.indirect.value, list(around.parts)) == (0, ["causal", "spurious: Z"])
    assert whole(hidden(500, "dose"), diagram=FRONT_DOOR).direct.interval() == (0, 0)
    apart = whole(table, diagram="Z -> {X Y}; X -> M")
    assert (apart.direct, apart.indirect) == (None, None)
    assert "no path from 'X' to 'Y'" in str(apart)


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        ({}, {"diagram": MEDIATED + "; M <-> Y"}, "not identified"),
        ({}, {"diagram": MEDIATED + "; L [latent]; X -> L -> {M Y}"}, "not identified"),
        ({}, {"diagram": MEDIATED + "; W -> {M Y}"}, "no column.* 'W'"),
        ({}, {"diagram": MEDIATED, "estimator": "ipw"}, "aipw"),
        ({"M": lambda t: t.M + 20 * t.X}, {"diagram": MEDIATED}, "No overlap.* mediators must"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused_if_asked_for_and_else_noted(change, options, reason):
    table = mediated(500).assign(**change)
    result = whole(table, **options)
    assert (result.direct, result.mediators, next(iter(result.parts))) == (None, (), "causal")
    assert "not split" in str(result)
    with pytest.raises(pa.Error, match=reason):
        whole(table, mediators=["M"], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"confounders": ["Z", "M"], "mediators": ["M"]}, "both a confounder and a mediator"),
        ({"confounders": ["Z"], "mediators": ["Y"]}, "more than once"),
        ({"diagram": MEDIATED, "mediators": ["Z"]}, "can't be a mediator"),
        ({"diagram": "X -> Z -> {M Y}; X -> M -> Y", "mediators": ["M"]}, "'X' affects"),
        ({"diagram": FRONT_DOOR + "; X -> Y"}, "Nor is there a front door"),
        ({"diagram": FRONT_DOOR + "; M <-> Y"}, "Nor is there a front door"),
        ({"diagram": FRONT_DOOR + "; X <-> M"}, "Nor is there a front door"),
        ({"diagram": FRONT_DOOR, "estimator": "plugin"}, "front door needs"),
    ],
)
def test_what_is_not_identified_is_refused(options, message):
    with pytest.raises(pa.Error, match=message):
        whole(mediated(200), **options)


@pytest.mark.parametrize("treatment", ["binary", "three", "dose"])
def test_the_front_door_finds_the_effect_beside_each_source(treatment):
    table = hidden(6000, treatment)
    result = whole(table, diagram="C -> {X M Y}; " + FRONT_DOOR)
    assert_near(result.causal, 2.25, 0.2 if treatment == "dose" else 0.12)
    assert (result.method, list(result.spurious_x1)) == ("front door", ["C", "X<->Y"])
    assert result.parts["spurious: X<->Y"].value > 5 * result.parts["spurious: X<->Y"].se
    with pytest.raises(pa.Error, match="front door"):
        result.sensitivity()


def test_the_front_door_on_cells_is_pearls_formula():
    rng = np.random.default_rng(0)
    u = rng.random(20_000) < 0.5
    x = rng.random(20_000) < 0.2 + 0.6 * u
    m = rng.random(20_000) < 0.2 + 0.5 * x
    table = pd.DataFrame({"X": x, "M": m, "Y": rng.random(20_000) < 0.1 + 0.3 * m + 0.3 * u + 0.2 * u * m}) * 1
    inner = table.groupby(["M", "X"]).Y.mean().unstack() @ table.X.value_counts(normalize=True)
    formula = inner @ table.M[x].value_counts(normalize=True)
    do = pa.spurious_from_data(table, "X", "Y", 1, diagram=FRONT_DOOR).levels[-1]
    assert do.value == pytest.approx(formula, abs=1e-4)
    assert_near(do, 0.25 + 0.4 * 0.7, 0.006)


def test_parts_have_the_names_that_the_model_gives_them():
    model = pa.models.example4
    estimated = whole(pa.sample(model, 500, seed=0).to_frame(), confounders=["Z1", "Z2"])
    assert list(estimated.parts)[-2:] == list(pa.total_variation(model, "X", "Y", 0, 1).parts)[-2:]
