"""From confounders or a diagram to the terms that data identify, and each level's adjustment set."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pa_sim.errors import Error, listed
from pa_sim.estimation.identification.mediation import Mediation, Names
from pa_sim.tables.rows import as_names
from pa_sim.terms import Order, Plan, plan_terms


@dataclass(frozen=True)
class IdentifiedPlan:
    """A plan whose every level is identified.

    Attributes
    ----------
    sets
        An adjustment set for each of the plan's blocks, but for the last if that takes the `front_door`.
    mediation
        What splits the causal effect, if anything does.
    asked_to_split
        Whether the user named the mediators. If they come from a diagram, the split is made only where it can be.
    """

    plan: Plan
    sets: tuple[Names, ...]
    notes: tuple[str, ...] = ()
    front_door: Mediation | None = None
    mediation: Mediation | None = None
    asked_to_split: bool = False

    @property
    def columns(self) -> list[Any]:
        """Every variable that an estimate needs, besides the treatment and the outcome."""
        paths = [part for path in (self.front_door, self.mediation) if path is not None for part in path[:2]]
        return list(dict.fromkeys(name for names in (*self.sets, *paths) for name in names))

    def renamed(self, rename: Callable[[Names], Names]) -> "IdentifiedPlan":
        door, mediation = (
            path and path._replace(mediators=rename(path.mediators), confounders=rename(path.confounders))
            for path in (self.front_door, self.mediation)
        )
        return replace(self, sets=tuple(map(rename, self.sets)), front_door=door, mediation=mediation)

    def unsplit(self, reason: str) -> "IdentifiedPlan":
        """Without direct and indirect effects, unless they were asked for."""
        if self.mediation is None or not self.mediation.mediators:
            return self
        if self.asked_to_split:
            raise Error(reason)
        return replace(self, mediation=None, notes=(*self.notes, f"The causal effect is not split. {reason}"))


def identify(
    treatment: str, outcome: str, confounders: Any, diagram: Any, order: Order, mediators: Any, seed: int
) -> IdentifiedPlan:
    """`mediators` is None for those of the diagram, if there is one, and False if the effect is not wanted."""
    if (confounders is None) == (diagram is None):
        raise Error("Give either confounders, with causes first, or a diagram, and not both.")
    if mediators is not None and mediators is not False:
        mediators = tuple(
            dict.fromkeys(sorted(mediators, key=str) if isinstance(mediators, set) else as_names(mediators))
        )
    if diagram is not None:
        return plan_from_diagram(diagram, treatment, outcome, order, mediators, seed)
    planned = plan_from_confounders(confounders, order)
    if not isinstance(mediators, tuple):
        return planned
    if both := [name for name in mediators if name in planned.sets[-1]]:
        raise Error(f"{listed(both)} is both a confounder and a mediator. Give each column one role.")
    return replace(planned, mediation=Mediation(mediators, planned.sets[-1]), asked_to_split=True)


def plan_from_confounders(confounders: Any, order: Order) -> IdentifiedPlan:
    """Each confounder may cause the later ones, so only the first few together are identified (Theorem 2)."""
    if isinstance(confounders, set | frozenset):
        raise Error("confounders must be a list, with causes before their effects, and a set has no order.")
    groups = [as_names(entry) for entry in as_names(confounders)]
    columns = [column for group in groups for column in group]
    names = [str(column) for column in columns]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise Error(f"confounders names {listed(repeated)} more than once. Name each column once.")
    default = [[str(column) for column in group] for group in groups]
    plan = plan_terms(names, default if order is None else order, np.random.default_rng(0), kind="confounder")
    for block in plan.blocks:
        if skipped := [name for name in names[: len(block)] if name not in block]:
            later = [name for name in names[len(block) :] if name in block]
            raise Error(
                f"That order is not identified: it blocks {listed(later)} but not {listed(skipped)}, which comes "
                "earlier in confounders and so may be a cause. Keep the order of confounders, merge neighbours into "
                "a group, or pass a diagram that shows which confounders do not cause each other."
            )
    return IdentifiedPlan(plan, tuple(tuple(columns[: len(block)]) for block in plan.blocks))


def plan_from_diagram(
    diagram: Any, treatment: str, outcome: str, order: Order, mediators: Any, seed: int
) -> IdentifiedPlan:
    """By default, the finest groups that are identified. An order that is not identified is refused."""
    from pa_sim.diagrams import Diagram  # here, so that work without a diagram does not load networkx
    from pa_sim.estimation.identification.paths import Paths

    diagram = Diagram(diagram)
    sources, groups = diagram.sources(treatment, outcome), diagram.groups(treatment, outcome)
    paths, whole = Paths(diagram, treatment, outcome), diagram.identify(treatment, outcome, sources)
    door = None if whole else paths.front_door()
    if not whole and door is None:
        raise Error(
            f"The spurious effect of {treatment!r} on {outcome!r} is not identified. {whole.reason} Nor is there a "
            "front door: observed mediators that carry the whole effect, and share no hidden cause with either."
        )

    def adjustment(block: Any) -> tuple[str, ...]:
        level = diagram.identify(treatment, outcome, block)
        if level.adjustment is None:
            raise Error(
                f"That order is not identified: it needs the level with {listed(level.blocked)} blocked. "
                f"{level.reason} Leave order out to get the finest that is: {listed(map('+'.join, groups))}."
            )
        return tuple(level.adjustment)

    notes = []
    if order is None:
        order = groups
        if merged := ["+".join(group) for group in groups if len(group) > 1]:
            notes.append(f"The data cannot identify a finer split of {listed(merged)} by adjustment.")
    elif isinstance(order, list | tuple):
        order = [[diagram.noise_name(str(name)) for name in as_names(entry)] for entry in order]
    elif isinstance(order, str) and order == "shapley":
        for source in sources:  # sampled orders might pass by the one that is not identified
            if len(sources) > 1:
                adjustment([source])
    plan = plan_terms(sources, order, np.random.default_rng(seed))
    sets = tuple(adjustment(block) for block in plan.blocks[: None if door is None else -1])
    if door is not None:
        notes.append(
            f"E[{outcome} | do({treatment})] is identified by the front door, through {listed(door.mediators)}."
        )
    planned = IdentifiedPlan(plan, sets, tuple(notes), door, asked_to_split=isinstance(mediators, tuple))
    if mediators is False:
        return planned
    held = mediators if planned.asked_to_split else paths.between if door is None else door.mediators
    if not planned.asked_to_split and paths.carry_all(()):
        note = f"The diagram has no path from {treatment!r} to {outcome!r}, so there is no causal effect to split."
        return replace(planned, notes=(*notes, note))
    planned = replace(planned, mediation=Mediation(held, ()))
    try:
        return replace(planned, mediation=paths.mediation(held, sets[-1])) if held else planned
    except Error as error:
        return planned.unsplit(str(error))
