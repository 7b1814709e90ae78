"""The levels of a decomposition at some values of the treatment, estimated from a table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from pa_sim.errors import Error, listed, require_known, warn, whole_number
from pa_sim.estimation.arms import Arm, find_arm, is_continuous, lump_others
from pa_sim.estimation.classical import Refitted, by_bootstrap, inverse_weighting, plug_in
from pa_sim.estimation.estimators import adjust, allow_for, front_door, mediate
from pa_sim.estimation.identification.mediation import Mediation
from pa_sim.estimation.identification.planning import IdentifiedPlan, identify
from pa_sim.estimation.influence import Reporter, ScoredLevel, in_coordinates
from pa_sim.estimation.nuisances.learners import Learners, choose_learners
from pa_sim.estimation.nuisances.overlap import measure_overlap, require_overlap
from pa_sim.estimation.nuisances.regressions import Columns, Nuisances, Observations
from pa_sim.estimation.sensitivity import Exposure, variances
from pa_sim.estimation.units import read_units, require_sample, settle_seed, sizes
from pa_sim.learners.threads import on_one_blas_thread
from pa_sim.learners.units import Units
from pa_sim.progress import progress_bar
from pa_sim.tables.columns import as_table, column_names, find_column, require_column
from pa_sim.terms import Array, Order, Plan

ESTIMATORS = ("aipw", "plugin", "ipw")
DEFAULT_REPLICATES, FEWEST_REPLICATES = 100, 20  # which leave a standard error uncertain by 7% and by 16%
ADVICE = "Keep only the rows where that value occurs, merge categories, or ask about another value."
BY_THE_DOOR = "Sensitivity is for an effect found by adjustment, and this one is by the front door."
GAPS_IN_PATHS = "Some rows lack a value that only the split needs. To drop them and split it, name the mediators."
NEEDS_ROBUST = 'needs estimator="aipw" and, for a continuous treatment, the default learner'


@dataclass(frozen=True)
class EstimatedLevels:
    """Everything that one call estimates.

    Attributes
    ----------
    levels
        For each arm, every level of `plan`.
    crossed
        The mean outcome under the last arm with `mediators` as under the first, if the effect is split.
    exposures
        For the sensitivity of each arm's spurious effect and then, of two arms, of their total effect.
    """

    plan: Plan
    arms: tuple[Arm, ...]
    levels: list[list[ScoredLevel]]
    crossed: ScoredLevel | None
    mediators: tuple[str, ...]
    exposures: list[Exposure | str]
    reporter: Reporter


@on_one_blas_thread
def estimate_levels(
    data: Any,
    treatment: str,
    outcome: str,
    values: Sequence[object],
    *,
    confounders: Any,
    diagram: Any,
    order: Order,
    mediators: Any,
    estimator: str,
    learner: Any,
    continuous: bool | None,
    bootstrap: int | None,
    seed: int | None,
    **reading: Any,
) -> EstimatedLevels:
    """Identify, read, and estimate. The arguments are those of `total_variation_from_data`."""
    seed, estimator = settle_seed(seed), str(estimator).lower().replace("plug-in", "plugin")
    require_known(estimator, ESTIMATORS, "estimator")
    replicates = whole_number(bootstrap, "bootstrap", FEWEST_REPLICATES) if bootstrap else 0
    planned = identify(treatment, outcome, confounders, diagram, order, mediators, seed)
    table = as_table(data)
    planned = _in_columns(planned, column_names(table), diagram is not None)
    read = partial(read_units, table, outcome=outcome, labels=[treatment], **reading)
    rows, units = read(covariates=planned.columns)
    whole = planned if planned.asked_to_split else planned.unsplit(GAPS_IN_PATHS)
    if rows.dropped and whole.columns != planned.columns:
        more = read(covariates=whole.columns)
        planned, rows, units = (whole, *more) if more[0].dropped < rows.dropped else (planned, rows, units)
    if reading["counts"] is None:
        require_sample(table, rows, outcome, reading["weights"])

    if continuous is None:
        continuous = is_continuous(rows.frame[treatment], list(values))
    arms = tuple(find_arm(rows.frame[treatment], value, continuous, units) for value in values)
    if len({arm.value for arm in arms}) < len(arms):
        raise Error(f"x0 and x1 are both {arms[0].value!r}. Give two different values of {treatment!r}.")
    y = rows.frame[outcome].to_numpy()
    for arm in arms:
        if np.ptp(y if continuous else y[arm.rows]) == 0:
            warn(f"{outcome!r} never varies in the rows with {arm.label}, so they say little about its errors.")

    learners = choose_learners(learner, y, seed)
    if continuous and estimator == "ipw":
        raise Error(f"Inverse weighting needs a discrete treatment, and {treatment!r} is continuous. Use the default.")
    estimator = "plugin" if continuous and learner is not None else estimator
    if learner is not None and estimator != "aipw":  # only the robust estimator has an influence function then
        _require_used(learners, estimator)
        replicates = replicates or DEFAULT_REPLICATES
    if estimator != "aipw":
        if planned.front_door is not None:
            raise Error(f"The front door {NEEDS_ROBUST}.")
        planned = planned.unsplit(f"Splitting the causal effect {NEEDS_ROBUST}.")

    if planned.front_door is None:
        rows.frame[treatment], arms = lump_others(rows.frame[treatment], arms)
    seen = Observations.of(rows.frame[[*planned.columns, treatment]], treatment, y, units, learners, seed)
    levels, last, exposures, overlap = _by_adjustment(seen, planned, arms, estimator)
    if (door := planned.front_door) is not None:
        before, last = Nuisances(seen, door.confounders), Nuisances(seen, (*door.confounders, *door.mediators))
        for arm, own in zip(arms, levels, strict=True):
            own.append(allow_for(require_overlap(before, arm, ADVICE), front_door(before, last, arm), before, arm))
    try:
        crossed = [] if planned.mediation is None else [_crossed(last, planned.mediation, arms, levels)]
    except Error as error:
        crossed, planned = [], planned.unsplit(str(error))

    details = {
        "method": "front door" if door is not None else "regression" if continuous else estimator,
        "diagnostics": {**sizes(rows, units), **overlap, **({"bootstrap": replicates} if replicates else {})},
        "notes": (*planned.notes, *rows.notes),
    }
    every = [*chain(*levels), *crossed]
    if replicates:
        every = [by_bootstrap(level, units, arms, replicates, seed) for level in every]
        resamples = Units(np.ones(np.size(every[0].scores)))
        reporter = Reporter(resamples, None, min(units.df, resamples.df), details)
    else:
        reporter = Reporter(units, last.noise(arms), units.df, details)
    joint = iter(in_coordinates(every, reporter.units))
    levels = [[next(joint) for _ in own] for own in levels]
    held = () if planned.mediation is None else planned.mediation.mediators
    return EstimatedLevels(planned.plan, arms, levels, next(joint, None), held, exposures, reporter)


class _Adjusted(NamedTuple):
    """Each arm's levels, the fits on the last set, the `exposures`, and the diagnostics of overlap."""

    levels: list[list[Any]]
    last: Nuisances
    exposures: list[Exposure | str]
    overlap: dict[str, float]


def _by_adjustment(seen: Observations, planned: IdentifiedPlan, arms: tuple[Arm, ...], estimator: str) -> _Adjusted:
    sets = list(dict.fromkeys(planned.sets))
    # The largest sets go first, so that a table without overlap is refused before the rest is fitted.
    largest = {columns: Nuisances(seen, columns) for columns in sets if not any({*columns} < {*more} for more in sets)}
    uncovered = max(require_overlap(given, arm, ADVICE).uncovered for arm in arms for given in largest.values())
    effective = min(given.effective_rows(arm) for arm in arms for given in largest.values())
    last = largest.setdefault(planned.sets[-1], Nuisances(seen, planned.sets[-1]))
    lacking = BY_THE_DOOR if planned.front_door else "" if estimator == "aipw" else f"Sensitivity {NEEDS_ROBUST}."
    questions = [] if lacking else [*([arm] for arm in arms), *[arms] * (len(arms) > 1)]

    found, spreads, given = dict[Columns, list[ScoredLevel | Refitted]](), dict[Columns, Array](), None
    with progress_bar(len(sets), "levels", None) as bar:
        for columns in sets:
            given = largest.pop(columns) if columns in largest else Nuisances(seen, columns, given, last)
            found[columns] = [_level(given, arm, estimator, given is last, bool(uncovered)) for arm in arms]
            spreads[columns] = np.array([[part.value for part in variances(given, asked)] for asked in questions])
            bar.update()
    levels: list[list[Any]] = [[found[columns][number] for columns in planned.sets] for number in range(len(arms))]

    exposures: list[Exposure | str] = [lacking] * (len(arms) + 1)
    for number, asked in enumerate(questions):
        effect = levels[number][0] - levels[number][-1] if len(asked) == 1 else levels[1][-1] - levels[0][-1]
        every = np.array([spreads[columns][number] for columns in planned.sets])
        exposures[number] = Exposure.of(effect, variances(last, asked), every, planned.plan, seen.units)
    return _Adjusted(levels, last, exposures, {"overlap": 1 - uncovered, "effective_rows": effective})


def _crossed(
    last: Nuisances, mediation: Mediation, arms: tuple[Arm, ...], levels: list[list[ScoredLevel]]
) -> ScoredLevel:
    """E[Y(x1, M(x0))]. It is E[Y(x1)] without mediators, and E[Y(x0)] if they carry the whole effect."""
    if mediation.carries_all or not mediation.mediators:
        return levels[0 if mediation.mediators else 1][-1]
    before = last if {*mediation.confounders} == {*last.columns} else Nuisances(last.seen, mediation.confounders)
    crossed = mediate(before, Nuisances(last.seen, (*before.columns, *mediation.mediators)), arms[1], arms[0])
    return allow_for(measure_overlap(before, arms[0]), crossed, before, arms[0])


def _level(given: Nuisances, arm: Arm, estimator: str, is_last: bool, may_lack_overlap: bool) -> ScoredLevel | Refitted:
    if estimator == "aipw":
        level: ScoredLevel | Refitted = adjust(given, arm)
    else:
        level = plug_in(given, arm, is_last) if estimator == "plugin" else inverse_weighting(given, arm)
    if may_lack_overlap and isinstance(level, ScoredLevel):
        return allow_for(measure_overlap(given, arm), level, given, arm)
    return level


def _require_used(learners: Learners, estimator: str) -> None:
    if (learners.propensity if estimator == "ipw" else learners.outcome) is None:
        needed = "a classifier, for the propensity" if estimator == "ipw" else "a regressor, for the outcome"
        raise Error(f"That learner would go unused: this estimator needs {needed}.")


def _in_columns(planned: IdentifiedPlan, header: list[Any], from_diagram: bool) -> IdentifiedPlan:
    """The plan with columns in place of variables. A vector site Z stands for Z[0], Z[1] and so on."""
    columns = {}
    for name in planned.columns:
        parts = [column for column in header if re.fullmatch(rf"{re.escape(str(name))}\[[\d, ]+\]", str(column))]
        columns[name] = tuple(parts) if parts and name not in header else (name,)
    absent = [name for name, parts in columns.items() if find_column(parts[0], header) is None]
    if absent and not planned.asked_to_split:
        planned = planned.unsplit(f"The table has no column for {listed(absent)}.")
    for name in planned.columns:
        try:
            require_column(columns[name][0], header)
        except Error as error:
            hint = f" If it was not measured, write {name} [latent] in the diagram." if from_diagram else ""
            raise Error(f"{error}{hint}") from None
    return planned.renamed(lambda names: tuple(column for name in names for column in columns[name]))
