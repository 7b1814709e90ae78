"""The default learner behind scikit-learn's interface."""

from collections.abc import Hashable
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from pa_sim.errors import Error
from pa_sim.learners.covariates import Column, Covariate, Points
from pa_sim.learners.fit import fit_curves
from pa_sim.learners.ridge import Sample
from pa_sim.learners.threads import one_blas_thread
from pa_sim.learners.units import Units
from pa_sim.terms import Array


class _Splines(BaseEstimator):  # type: ignore[misc]
    """What the regressor and the classifier share. A DataFrame's columns that don't hold numbers are categories."""

    def _read_training(self, table: Any, y: Any, sample_weight: Any, **checks: Any) -> tuple[Array, Any, Array]:
        columns = [column for _, column in table.items()] if isinstance(table, pd.DataFrame) else []
        self.categories_ = {
            place: pd.Index(column.dropna().unique())
            for place, column in enumerate(columns)
            if not pd.api.types.is_numeric_dtype(column)
        }
        values, y = validate_data(self, self._coded(table), y, dtype=np.float64, **checks)
        if sample_weight is None:
            return values, y, np.ones(len(y))
        weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
        if weights.shape != (len(y),) or (weights < 0).any() or not weights.any():
            raise Error(f"sample_weight must hold {len(y):,} weights that are not negative, and not all zero.")
        return values[weights > 0], y[weights > 0], weights[weights > 0]

    def _coded(self, table: Any) -> Any:
        """Labels as their codes. One that was not seen in training gets the mean effect."""
        if not self.categories_:
            return table
        coded = pd.DataFrame(table).copy()
        for place, labels in self.categories_.items():
            if place < coded.shape[1]:
                column = coded.iloc[:, place]
                coded.isetitem(place, np.where(column.isna(), np.nan, labels.get_indexer(column)))
        return coded

    @one_blas_thread()
    def _learn(self, values: Array, y: Array, weights: Array, binary: bool) -> Self:
        points = _points(values)
        covariates = [Covariate.fit(Column(place), points, place in self.categories_) for place in points.columns]
        self.curve_ = fit_curves(covariates, Sample(points, y, Units(weights), binary), bumps=True).curve
        return self

    def _mean(self, table: Any) -> Array:
        check_is_fitted(self)
        return self.curve_(_points(validate_data(self, self._coded(table), dtype=np.float64, reset=False)))


def _points(values: Array) -> Points:
    return Points(dict[Hashable, Array](enumerate(np.ascontiguousarray(values.T))), len(values))


class SplineRegressor(RegressorMixin, _Splines):  # type: ignore[misc]
    """Penalised splines that add the products and the steps that their residuals call for. There is nothing to tune.

    Examples
    --------
    >>> x = np.random.default_rng(0).uniform(-1, 1, (500, 2))
    >>> fitted = SplineRegressor().fit(x, x[:, 0] * x[:, 1] + (x[:, 0] > 0))
    >>> fitted.predict([[0.5, 0.4]]).round(2)
    array([1.2])
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """A row's `sample_weight` is the number of observations that it is worth."""
        values, y, weights = self._read_training(X, y, sample_weight, y_numeric=True)
        return self._learn(values, y.astype(np.float64), weights, binary=False)

    def predict(self, X: Any) -> Array:
        return self._mean(X)


class SplineClassifier(ClassifierMixin, _Splines):  # type: ignore[misc]
    """`SplineRegressor`'s model for the log odds of two classes."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """A row's `sample_weight` is the number of observations that it is worth."""
        values, y, weights = self._read_training(X, y, sample_weight)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) > 2:
            raise Error("Only binary classification is supported. For more classes, use OneVsRestClassifier on this.")
        if len(self.classes_) < 2:
            raise Error("y holds only one class, and two are needed.")
        return self._learn(values, codes.astype(np.float64), weights, binary=True)

    def predict_proba(self, X: Any) -> Array:
        second = self._mean(X)
        return np.column_stack([1 - second, second])

    def predict(self, X: Any) -> NDArray[Any]:
        is_second = self._mean(X) > 0.5
        return np.asarray(self.classes_[is_second.astype(int)])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags
