"""Any function as a sum of components: a constant, one for each covariate, one for each pair, and the rest."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pandas as pd

from pa_sim.errors import Error, require_known
from pa_sim.gaps.additive.ale import Ale
from pa_sim.gaps.additive.covariates import CONSTANT, Naming, check_kind, require_comparable
from pa_sim.gaps.additive.fanova import Fanova, choose_basis
from pa_sim.gaps.additive.function import Function, read_function
from pa_sim.gaps.additive.grids import lay_axes
from pa_sim.gaps.additive.population import CovariateRows, Indices, mixture, slices, uniform
from pa_sim.results import Displayed, FrozenMap, TextTable
from pa_sim.terms import Array

TITLES = {
    "fanova": "Generalised functional ANOVA",
    "ale": "Accumulated local effects",
    "uniform": "Functional ANOVA under a uniform measure",
    "shared": "Functional ANOVA under an even mixture of the two populations",
}
CURVE_POINTS = 101
ALE_TOLERANCE = 0.005


@dataclass(frozen=True, repr=False, eq=False)
class Components(Displayed):
    """The additive components of a function. They add up to it exactly, at any row.

    They describe the function under the sample that was given, so they carry no standard errors.

    Attributes
    ----------
    kind
        "fanova", "ale", "uniform" or "shared".
    notes
        Sentences on any rows that were dropped.
    """

    kind: str
    notes: tuple[str, ...]
    _function: Function
    _fit: Fanova | Ale
    _naming: Naming
    _measure: CovariateRows
    _sample: Array
    _places: Indices
    _index: pd.Index

    @property
    def names(self) -> list[str]:
        """ "constant", each covariate, each pair such as "x1:x2", and "remainder" if larger subsets exist."""
        return self._naming.names

    @cached_property
    def sizes(self) -> Mapping[str, float]:
        """The root mean square of each component under the measure."""
        values, weights = self._measure.values, self._measure.weights
        squares = sum(weights[rows] @ self._at(values[rows]) ** 2 for rows in slices(len(values), len(self.names)))
        return FrozenMap(zip(self.names, np.sqrt(squares).tolist(), strict=True))

    def evaluate(self, data: Any) -> pd.DataFrame:
        """Each component at each row of `data`, one component a column."""
        values = self._at(self._function.encode(data))
        return pd.DataFrame(values, columns=self.names, index=data.index if isinstance(data, pd.DataFrame) else None)

    def to_frame(self) -> pd.DataFrame:
        """Each component at each complete row of the sample."""
        order = np.unique(self._places, return_index=True)[1]  # a row with a count was repeated
        return pd.DataFrame(self._at(self._sample[order]), columns=self.names, index=self._index[order])

    def curve(self, covariate: str) -> pd.Series:
        """One covariate's own component, indexed by its categories or by a grid of its values."""
        require_known(covariate, self._naming.covariates, "covariate")
        place = self._naming.covariates.index(covariate)
        column, active = self._function.columns[place], self._naming.active
        if place not in active:
            return pd.Series(0.0, column.decode(self._function.typical[[place]]), name=covariate)
        grid = np.unique(self._measure.values[:, active.index(place)])
        if len(grid) > CURVE_POINTS and column.categories is None:
            by_count = grid[np.linspace(0, len(grid) - 1, CURVE_POINTS).astype(int)]
            grid = np.union1d(by_count, grid[np.searchsorted(grid, np.linspace(grid[0], grid[-1], CURVE_POINTS)[:-1])])
        values = np.tile(self._function.typical[list(active)], (len(grid), 1))
        values[:, active.index(place)] = grid
        if self._naming.rest == covariate:
            effect = self._at(values)[:, self.names.index(covariate)]
        else:
            effect = self._fit(values)[(active.index(place),)]
        index = pd.Index(column.decode(grid), dtype=None if column.categories is None else object)
        return pd.Series(effect, index, name=covariate)

    def plot(self, axes: Any = None) -> Any:
        """Draw each covariate's own component on one scale, and return the axes, one for each covariate."""
        from pa_sim.plots.gap import curves

        shown = [self._naming.covariates[place] for place in self._naming.active or (0,)]
        return curves([self.curve(name) for name in shown], TITLES[self.kind], axes)

    def tables(self) -> Sequence[TextTable]:
        shown = {**self.sizes, CONSTANT: float(self._at(self._sample[:1])[0, 0])}
        floor = 1e-9 * max(map(abs, shown.values()))
        rows = [[name, f"{size:.4g}" if abs(size) > floor else "0"] for name, size in shown.items()]
        note = "The constant is shown as it is, and every other component by its root mean square."
        return [TextTable(TITLES[self.kind], ["", "size"], rows, [note, *self.notes])]

    def _at(self, values: Array) -> Array:
        return np.column_stack(list(self._naming.complete(self._fit(values), self._function(values)[:, 0]).values()))


def additive_components(
    f: Any,
    data: Any,
    *,
    components: str = "fanova",
    other: Any = None,
    interactions: int = 2,
    covariates: Sequence[str] | None = None,
    categorical: Collection[str] = (),
    missing: Collection[object] = (),
    weights: Any = None,
    cluster: str | None = None,
    counts: str | None = None,
) -> Components:
    """Write `f` as a sum of components, one for each subset of the covariates, under the sample `data`.

    Parameters
    ----------
    f
        Maps a DataFrame to one number a row. A fitted model will do, and a classifier stands for its probability.
    data
        The covariates: a DataFrame, a file, or draws from `pa.sample`.
    components
        "fanova": generalised functional ANOVA, which allows for dependent covariates. "ale": accumulated local
        effects. "uniform": functional ANOVA on the box that holds the rows. "shared": functional ANOVA under an
        even mixture of `data` and `other`.
    other
        A second population, for "shared" and "uniform".
    interactions
        The size of the largest subsets. Whatever involves more covariates is the component "remainder".
    covariates
        The columns to pass to `f`. The default is all of them.
    categorical
        Columns of numbers that stand for categories.
    missing
        Cells that mark a missing value, as in `oaxaca`. Such rows are dropped.
    weights
        A column of weights, or one weight for each row.
    cluster, counts
        As in `oaxaca`. Components have no standard errors, so `cluster` only says that its column is no covariate.

    Examples
    --------
    >>> grid = pd.DataFrame([(a, b) for a in range(5) for b in range(5)], columns=["a", "b"])
    >>> parts = additive_components(lambda x: x.a * x.b, grid)
    >>> parts.evaluate(pd.DataFrame({"a": [4], "b": [1]})).round(6)
       constant    a    b  a:b
    0       4.0  4.0 -2.0 -2.0
    """
    interactions = check_kind(components, interactions)
    if components == "shared" and other is None:
        raise Error('components="shared" mixes two populations. Pass the second as other.')
    if components in ("fanova", "ale") and other is not None:
        raise Error(f'components="{components}" uses one population. Leave out other, or use components="shared".')
    function, samples = read_function(
        f,
        {"data": data} if other is None else {"data": data, "other": other},
        covariates=covariates,
        categorical=categorical,
        missing=missing,
        weights=weights,
        cluster=cluster,
        counts=counts,
        drop_unread=components != "ale",
    )
    naming = Naming(tuple(str(column.name) for column in function.columns), function.active, interactions)
    measure = reduce(mixture, samples.populations)
    if components == "uniform":
        measure = uniform(measure)
    elif components != "ale":
        require_comparable(samples.stacked(), {"the sample": slice(None)})

    fit: Fanova | Ale
    if components == "ale":
        fit = Ale.fit(function, measure, lay_axes(measure, interactions), tolerance=ALE_TOLERANCE)
    else:
        values = function(measure.values)
        fit = Fanova.fit(choose_basis(measure, values[:, 0], interactions), measure, values)
    first, places = samples.populations[0], samples.places[0]
    index = data.index[places] if isinstance(data, pd.DataFrame) else pd.Index(places)
    return Components(components, samples.notes, function, fit, naming, measure, first.values, places, index)
