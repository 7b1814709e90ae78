"""Any scikit-learn estimator in place of the default learner, cross-fitted."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pa_sim.errors import Error, listed
from pa_sim.learners.fit import is_binary
from pa_sim.learners.units import Units
from pa_sim.tables.cells import Mask, is_categorical, plain
from pa_sim.tables.rows import as_names, one_hot
from pa_sim.terms import Array

FOLDS = 5  # as is usual in double machine learning: each fit sees 80% of the rows


@dataclass(frozen=True)
class Learners:
    """The user's learners of the outcome and of the propensity. None is the default learner."""

    outcome: "Learner | None" = None
    propensity: "Learner | None" = None


def choose_learners(learner: Any, y: Array, seed: int) -> Learners:
    """The learners that a user's `learner` stands for, given the outcome `y`.

    A regressor learns the outcome. A classifier learns the propensity, and also the outcome if that is binary. A pair
    is (outcome, propensity). The default fills whatever is left.
    """
    if learner is None:
        return Learners()
    binary = is_binary(y) or not np.ptp(y)
    if isinstance(learner, tuple | list):
        if len(learner) != 2:
            raise Error("learner must be one scikit-learn estimator, or a pair: (for the outcome, for the propensity).")
        outcome, propensity = (None if part is None else Learner(part, seed) for part in learner)
        if outcome is not None and outcome.classifies and not binary:
            raise Error("The outcome is not binary, so its learner must be a regressor and not a classifier.")
        return Learners(outcome, propensity)
    one = Learner(learner, seed)
    return Learners(one if binary else None, one) if one.classifies else Learners(one, None)


class Learner:
    """A scikit-learn estimator. It is cloned for each fit, and sees shuffled rows with named columns."""

    def __init__(self, estimator: Any, seed: int) -> None:
        from sklearn.base import clone, is_classifier

        # The class is asked, since a stack or a search has predict only once it is fitted.
        if not all(hasattr(type(estimator), name) for name in ("fit", "predict", "get_params")):
            raise Error(f"learner must be a scikit-learn estimator, such as LinearRegression(), not {estimator!r}.")
        self.name, self.seed = type(estimator).__name__, seed
        tagged = hasattr(estimator, "__sklearn_tags__") and is_classifier(estimator)
        self.classifies = tagged or hasattr(estimator, "predict_proba")
        # An unseeded estimator would draw from NumPy's global generator, and give a new result each time.
        unseeded = [
            key for key, value in estimator.get_params().items() if key.endswith("random_state") and value is None
        ]
        self.estimator = clone(estimator).set_params(**dict.fromkeys(unseeded, seed))

    def cross_fit(self, features: pd.DataFrame, y: Array, units: Units, train: Mask) -> Array:
        """A prediction for every row, from a fit to `train` rows that never saw that row or its cluster."""
        folds = units.folds(FOLDS, self.seed, train * (1 + (y > y.min()) * is_binary(y[train])))
        predictions = np.empty(len(y))
        for fold in np.unique(folds):
            if not (seen := train & (folds != fold)).any():
                raise Error(
                    f"A value of the treatment has too few rows to cross-fit {self.name}. Use the default learner."
                )
            predictions[folds == fold] = self.fit(features[seen], y[seen], units.weights[seen])(features[folds == fold])
        return predictions

    def fit(self, features: pd.DataFrame, y: Array, weights: Array) -> Callable[[pd.DataFrame], Array]:
        """E[y | features], as a function of other rows."""
        from sklearn.base import clone

        if not features.shape[1] or np.ptp(y) == 0:
            return lambda rows: np.full(len(rows), np.average(y, weights=weights))
        # Rows arrive sorted, and a learner's own folds or early stopping would then hold out ranges of the outcome.
        order = np.random.default_rng(self.seed).permutation(len(y))
        options = {self._weight_keyword(): weights[order] / weights.mean()} if np.ptp(weights) else {}
        low, step = (y.min(), np.ptp(y)) if self.classifies else (0.0, 1.0)
        target, encode = (y[order] > low).astype(int) if self.classifies else y[order], self._encoding(features)
        model, given = clone(self.estimator), encode(features.iloc[order])
        try:
            read = _narrow(model, given)
            if not (unread := [name for name in given if name not in read]):
                model.fit(given, target, **options)
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise Error(
                f"The learner {self.name} failed on {len(y):,} rows with the columns {listed(given)}: {error}"
            ) from error
        if unread:
            raise Error(
                f"The learner's ColumnTransformer selects no {listed(unread)}, so the estimate would ignore that. Give "
                "it to a transformer, or set remainder='passthrough'. Categories arrive with the dtype 'category'."
            )
        if self.classifies and not hasattr(model, "predict_proba"):
            raise Error(f"The learner {self.name} gives no probabilities. Use a classifier that has predict_proba.")

        def predict(rows: pd.DataFrame) -> Array:
            try:
                shown = encode(rows)
                predictions = np.ravel(model.predict_proba(shown)[:, 1] if self.classifies else model.predict(shown))
            except ValueError as error:
                raise Error(f"The learner {self.name} failed to predict: {error}") from error
            if not np.isfinite(predictions).all():
                raise Error(f"The learner {self.name} predicted a value that is not finite. Use another learner.")
            return np.asarray(low + step * predictions.astype(np.float64))

        return predict

    def _encoding(self, features: pd.DataFrame) -> Callable[[pd.DataFrame], pd.DataFrame]:
        """Categories go as they are to a learner that has an encoder for them, and as indicators to any other."""
        from sklearn.compose import ColumnTransformer
        from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, TargetEncoder

        parts = [self.estimator, *self.estimator.get_params().values()]
        named = [
            name
            for part in parts
            if isinstance(part, ColumnTransformer)
            for *_, names in part.transformers
            for name in as_names(names)
        ]
        encodes = any(isinstance(part, OneHotEncoder | OrdinalEncoder | TargetEncoder) for part in parts)
        labelled = [name for name, column in features.items() if is_categorical(column)]
        if encodes or any(name in named for name in labelled) or type(self.estimator).__module__.startswith("pa_sim"):
            return lambda rows: rows.rename(columns=str).reset_index(drop=True)
        header = [
            label
            for name, column in features.items()
            for label in (
                [f"{name}_{plain(c)}" for c in column.cat.categories[1:]] if name in labelled else [str(name)]
            )
        ]
        return lambda rows: pd.DataFrame(one_hot(rows), columns=_acceptable(header))

    def _weight_keyword(self) -> str:
        """The keyword that takes weights through pipelines and searches, to the estimator inside them."""
        from sklearn import get_config

        prefix, last = "", self.estimator
        while "sample_weight" not in (parameters := inspect.signature(last.fit).parameters):
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
                raise Error(
                    f"The learner {type(last).__name__} takes no sample_weight, so it cannot use survey weights."
                )
            if hasattr(last, "steps") and not get_config()["enable_metadata_routing"]:
                step, last = last.steps[-1]
                prefix += f"{step}__"
            elif (last := _wrapped(last)) is None:
                break
        return f"{prefix}sample_weight"


def _wrapped(estimator: Any) -> Any:
    """The one estimator inside a search, a calibration or a transformed target. Otherwise None."""
    return getattr(estimator, "estimator", getattr(estimator, "regressor", None))


def _narrow(estimator: Any, rows: pd.DataFrame) -> set[str]:
    """Make the ColumnTransformers that receive `rows` name no other columns, and return the columns that are read.

    Each level has its own columns, so a pipeline that was written for the whole table names too many for most.
    """
    from sklearn.compose import ColumnTransformer
    from sklearn.utils import _safe_indexing  # public, despite its name

    if hasattr(estimator, "steps"):
        return _narrow(estimator.steps[0][1], rows)
    if not isinstance(estimator, ColumnTransformer):
        named = getattr(estimator, "estimators", getattr(estimator, "transformer_list", ()))
        members = [member for _, member in named] or [_wrapped(estimator)]
        return {name for member in members for name in (rows if member is None else _narrow(member, rows))}
    read, narrowed = set() if estimator.remainder == "drop" else set(rows), []
    for step, transformer, columns in estimator.transformers:
        if absent := [name for name in as_names(columns) if isinstance(name, str) and name not in rows]:
            columns = [name for name in as_names(columns) if name not in absent]
        narrowed.append((step, transformer, columns))
        read.update(pd.DataFrame(_safe_indexing(rows, columns(rows) if callable(columns) else columns, axis=1)))
    estimator.transformers = narrowed
    return read


def _acceptable(header: list[str]) -> list[str]:
    """Distinct names, without the punctuation that LightGBM and XGBoost refuse.

    >>> _acceptable(["Z[0]", "Z_0_", "net pay"])
    ['Z_0_', 'Z_0__1', 'net pay']
    """
    names = dict[str, None]()
    for place, name in enumerate(header):
        name = name.translate(str.maketrans(dict.fromkeys('[]{}<",:', "_")))
        while name.replace(" ", "_") in names or name in names:
            name += f"_{place}"
        names[name] = None
    return list(names)
