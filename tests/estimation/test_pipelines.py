"""Pipelines as people write them for a whole table."""

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.compose import TransformedTargetRegressor, make_column_selector, make_column_transformer
from sklearn.ensemble import VotingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import pa_sim as pa

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"age": RNG.normal(size=600), "job": RNG.choice(list("abc"), 600), "w": RNG.uniform(1, 9, 600)})
TABLE["X"] = RNG.logistic(size=600) < TABLE.age / 2
TABLE["M"] = RNG.normal(TABLE.X)
TABLE["Y"] = RNG.normal(TABLE.age + (TABLE.job == "c") + TABLE.M)


def parts(learner, **options):
    result = pa.total_variation_from_data(TABLE, "X", "Y", 0, 1, confounders=["age", "job"], learner=learner, **options)
    return [part.value for part in result.parts.values()]


def selecting(numbers, labels=("job",), last=None, **options):
    steps = (StandardScaler(), numbers), (OneHotEncoder(drop="first"), labels if callable(labels) else list(labels))
    return make_pipeline(make_column_transformer(*steps, **options), last or LinearRegression())


@pytest.mark.parametrize(
    "learner",
    [
        selecting(["age", "M"]),
        selecting(pd.Index(["age", "M"])),
        selecting([0], remainder="passthrough"),
        selecting(make_column_selector(dtype_include="number"), make_column_selector(dtype_include="category")),
        make_pipeline(
            make_column_transformer((StandardScaler(), pd.Index(["age", "M"])), remainder="passthrough"),
            LinearRegression(),
        ),
        GridSearchCV(selecting(["age", "M"]), {"linearregression__positive": [False]}, cv=2),
    ],
)
def test_a_pipeline_may_name_columns_that_a_level_lacks(learner):
    assert parts(learner, mediators=["M"]) == pytest.approx(parts(LinearRegression(), mediators=["M"]))


@pytest.mark.parametrize(
    ("learner", "options", "unread"),
    [
        ((selecting(["age"]), selecting(["age"], last=LogisticRegression())), {"mediators": ["M"]}, "M"),
        (selecting(["age"]), {"estimator": "plugin"}, "X"),
        (selecting(["aeg"]), {}, "age"),
        (selecting(["age"], make_column_selector(dtype_include=object)), {}, "job"),
    ],
)
def test_a_column_that_a_pipeline_would_drop_is_named(learner, options, unread):
    with pytest.raises(pa.Error, match=f"selects no '{unread}'"):
        parts(learner, **options)


def test_one_member_of_an_ensemble_may_read_few_columns():
    members = [("few", selecting(["age"], ())), ("all", selecting(["age"]))]
    assert parts(VotingRegressor(members, weights=[0, 1])) == pytest.approx(parts(LinearRegression()))


def test_weights_reach_a_pipeline_inside_another_estimator():
    expected, pipeline = pytest.approx(parts(LinearRegression(), weights="w")), selecting(["age"])
    assert parts(GridSearchCV(pipeline, {"linearregression__positive": [False]}, cv=2), weights="w") == expected
    assert parts(TransformedTargetRegressor(pipeline), weights="w") == expected
    with config_context(enable_metadata_routing=True):
        routed = make_pipeline(LinearRegression().set_fit_request(sample_weight=True))
        assert parts(VotingRegressor([("only", routed)]), weights="w") == expected
