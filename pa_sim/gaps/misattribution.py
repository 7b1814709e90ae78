"""Misattribution: what a decomposition calls a difference in effects when only the covariates differ."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from pa_sim.errors import Error
from pa_sim.gaps.additive.ale import Ale, typical_rows
from pa_sim.gaps.additive.covariates import Naming, check_kind, require_comparable
from pa_sim.gaps.additive.fanova import Fanova, choose_basis
from pa_sim.gaps.additive.function import Function, read_function
from pa_sim.gaps.additive.grids import lay_axes
from pa_sim.gaps.additive.population import CovariateRows, Subset, deal, deviations, mixture, welch_df
from pa_sim.gaps.additive.profiles import between_knots, partial_dependence
from pa_sim.gaps.components import TITLES
from pa_sim.gaps.estimates import beyond_rounding, rounding_floor
from pa_sim.learners.curves import ROUNDING
from pa_sim.results import Decomposition, Estimate
from pa_sim.terms import Array

METHOD = "jackknife"
NOTEWORTHY_SHARE = 0.1


def misattribution(
    f: Any,
    baseline: Any,
    other: Any,
    *,
    components: str = "fanova",
    interactions: int = 2,
    covariates: Sequence[str] | None = None,
    categorical: Collection[str] = (),
    missing: Collection[object] = (),
    weights: str | None = None,
    cluster: str | None = None,
    counts: str | None = None,
) -> Decomposition:
    """How much each component of one and the same `f` seems to differ between two populations.

    For each subset S this is ``Delta(S) = E_H[L(f, K, S) - L(f, H, S)]``, where H is the baseline, K is the other
    population and L gives the components (Quintero et al. 2025). Every term should be zero. They add up to zero.

    Parameters
    ----------
    f
        Maps a DataFrame to one number a row. A fitted model will do, and a classifier stands for its probability.
    baseline, other
        Each population's covariates: a DataFrame, a file, or draws from `pa.sample`.
    components
        "fanova" or "ale", which follow each population; or "shared" or "uniform", which use one measure for both.
    interactions, covariates, categorical, missing
        As in `additive_components`.
    weights, cluster, counts
        Columns that both tables have, as in `oaxaca`. A label of `cluster` means the same cluster in both.

    Examples
    --------
    >>> import pandas as pd
    >>> here = pd.DataFrame([(a, b) for a in range(5) for b in range(5)], columns=["x1", "x2"])
    >>> delta = misattribution(lambda x: x.x1 + x.x2, here, here.assign(x1=here.x1 + 1))
    >>> {name: round(term.value, 6) for name, term in delta.items()}
    {'constant': 1.0, 'x1': -1.0, 'x2': 0.0, 'x1:x2': 0.0}
    """
    interactions = check_kind(components, interactions)
    function, samples = read_function(
        f,
        {"baseline": baseline, "other": other},
        covariates=covariates,
        categorical=categorical,
        missing=missing,
        weights=weights,
        cluster=cluster,
        counts=counts,
    )
    naming = Naming(tuple(str(column.name) for column in function.columns), function.active, interactions)
    count, notes = len(samples.populations[0]), samples.notes
    require_comparable(samples.stacked(), {"the baseline": slice(count), "the other population": slice(count, None)})
    title = f"Misattribution to the outcome function. {TITLES[components]}"
    if components in ("shared", "uniform"):
        notes = ("Both populations get the same components, so every difference is exactly zero.", *notes)
        zeros = {name: Estimate(0.0, label=name) for name in naming.names}
        return Decomposition(zeros, Estimate(0.0, label="total", notes=notes), title)

    rng = np.random.default_rng(0)
    here, there = deal(samples.populations, samples.units, rng)
    if components == "ale":
        means = _ale_means(function, here, there, interactions)
    else:
        means = _fanova_means(function, here, there, interactions, rng)
    # Under the baseline's own measure, the constant is the baseline's mean and every other component has mean zero.
    at_baseline = function(here.values)
    means[()] = means[()] - here.mean(at_baseline)
    terms = naming.complete(means, np.zeros_like(means[()]))

    floor, df = rounding_floor(at_baseline), min(here.parts, len(here), len(there)) - 1
    estimates = {name: _estimate(replicates, floor, df, name) for name, replicates in terms.items()}
    is_baseline = np.arange(len(here) + len(there)) < len(here)
    diagnostics = {"baseline rows": samples.units.count(is_baseline), "other rows": samples.units.count(~is_baseline)}
    notes += _beyond_the_rows(here, there, naming)
    total = Estimate(0.0, method=METHOD, diagnostics=diagnostics, label="total", notes=notes)
    return Decomposition(estimates, total, title)


def _estimate(replicates: Array, floor: float, df: float, label: str) -> Estimate:
    """`replicates` has a row for each of the jackknife's, and a column for each panel of `partial_dependence`."""
    panels = replicates.shape[1]
    from_panels = replicates[0].var() / max(panels - 1, 1)
    variance = (deviations(replicates.mean(axis=1)) ** 2).sum() + from_panels
    df = min(df, welch_df(variance, from_panels, panels - 1))
    return beyond_rounding(
        Estimate(replicates[0].mean(), np.sqrt(variance), METHOD, df=df, label=label, kind="Monte Carlo"), floor
    )


def _beyond_the_rows(here: CovariateRows, there: CovariateRows, naming: Naming) -> tuple[str, ...]:
    outside = (here.values < there.values.min(axis=0)) | (here.values > there.values.max(axis=0))
    if (share := here.weights @ outside.any(axis=1)) <= NOTEWORTHY_SHARE:
        return ()
    return (
        f"{share:.0%} of the baseline's rows lie beyond the other population's range, most of them in "
        f"{naming.of((int(np.argmax(here.weights @ outside)),))!r}. The components there rest on f and on how the "
        "covariates depend on each other within that range.",
    )


def _ale_means(function: Function, here: CovariateRows, there: CovariateRows, interactions: int) -> dict[Subset, Array]:
    """The means `here` of the components fitted `there`."""
    span = mixture(here, there)
    axes = lay_axes(span, interactions)
    means = Ale.fit(function, there, axes, borrow=True).means(here)
    try:
        missed = [
            between_knots(function, j, axis, span.values[:, j], typical_rows(there, j, axis))
            for j, axis in enumerate(axes[0] if axes else ())
        ]
    except Error:  # the function isn't defined along the slices
        return means
    for place, part in enumerate(missed):
        means[(place,)] = means[(place,)] + here.mean(part[: len(here)]) - there.mean(part[len(here) :])
    return means


def _fanova_means(
    function: Function, here: CovariateRows, there: CovariateRows, interactions: int, rng: np.random.Generator
) -> dict[Subset, Array]:
    """The means `here` of the components fitted `there`, with the partial dependences taken out and carried exactly.

    They read the function at mixed rows. If it is wild or undefined there, it is fitted as it is.
    """
    span, values = mixture(here, there), function(there.values)
    rest, shifts = values, []
    with suppress(Error):
        for part in partial_dependence(function, next(iter(lay_axes(span, 1)), ()), there, span, rng):
            rest = rest - part[len(here) :]
            shifts.append(here.mean(part[: len(here)]) - there.mean(part[len(here) :]))
    if len(shifts) < len(function.active) or rest.std(axis=0).mean() > 2 * values.std() + ROUNDING * abs(values).max():
        rest, shifts = values, []
    means = Fanova.fit(choose_basis(there, rest.mean(axis=1), interactions, span), there, rest).means(here)
    means[()] = there.mean(np.broadcast_to(values, rest.shape))
    for place, shift in enumerate(shifts):
        means[(place,)] = means[(place,)] + shift
    return means
