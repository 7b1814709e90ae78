"""What every query starts from: the model with its outcome and its cases, the effort, and words for what is asked."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
from torch import Tensor

from pa_sim.errors import listed
from pa_sim.inference import Effort, Goal, Level, check_prior
from pa_sim.inference.effort import DEFAULT_RELATIVE_TOL
from pa_sim.inference.prior import Spread
from pa_sim.queries.arguments.quantile import Quantile
from pa_sim.queries.arguments.reading import DRAW, Arguments
from pa_sim.scm import Outcome, Scm, Site
from pa_sim.scm.evidence import Evidence, describe
from pa_sim.scm.expressions.graph import Node
from pa_sim.scm.submodels import at_case
from pa_sim.scm.tracing.reader import findings_so_far
from pa_sim.scm.worlds import Question, reads_other_worlds
from pa_sim.terms import Array

T = TypeVar("T")

COUPLING = (
    "This depends on the coupling: each site is its quantile function at its own noise, with categories in their order."
)


@dataclass(frozen=True)
class Setting:
    """A model with an outcome, for some cases that are answered together.

    Attributes
    ----------
    probability
        For a quantile, which one. Without it, levels are means.
    cases
        The values of each case leaf.
    """

    scm: Scm
    outcome: Site
    name: str
    spread: Spread
    effort: Effort
    probability: Node | None = None
    cases: Mapping[Node, Tensor] = field(default_factory=dict)
    share: float = 1.0  # of the cases, which must reach the tolerance in one run, on the same noise
    group: int | None = None  # the cases that share their noise, if they are posterior draws

    @staticmethod
    def read(arguments: Arguments, outcome: Outcome | Quantile) -> "Setting":
        probability = arguments.number("quantile", outcome.probability) if isinstance(outcome, Quantile) else None
        outcome = outcome.outcome if isinstance(outcome, Quantile) else outcome
        site = arguments.outcome(outcome)
        scm = replace(arguments.scm, outcome=site)
        if site.kind == "function":  # what is found of one function says nothing of the next
            scm = replace(scm, findings=findings_so_far(scm.graph) if arguments.posterior is None else {})
        read = {leaf: values for leaf, values in scm.graph.cases.items() if leaf is not probability}
        spread = check_prior(at_case(Question(scm, (), cases=read), 0).scm)
        return Setting(scm, site, outcome if isinstance(outcome, str) else "f", spread, arguments.effort, probability)

    def __len__(self) -> int:
        return next((len(values) for values in self.cases.values()), 1)

    def question(self, given: Mapping[str, Evidence], do: Mapping[str, Node], subgroup: Iterable[str] = ()) -> Question:
        return Question(self.scm, (self.outcome,), given, do, cases=self.cases, subgroup=frozenset(subgroup))

    def goal(self, contrast: Array) -> Goal:
        relative_tol = None if self.effort.spend_all else DEFAULT_RELATIVE_TOL
        return Goal(
            contrast, self.spread.sd, self.spread.step, self.effort.tol, relative_tol, self.share, group=self.group
        )

    @property
    def tol(self) -> float | None:
        return self.goal(np.eye(1)).tol

    @property
    def pilot_tol(self) -> float:
        """A tolerance so loose that the engines stop at their first sound pilot."""
        return self.goal(np.eye(1)).scale

    def run(self, ask: Callable[["Setting"], T], cases: Mapping[Node, Tensor], tol: float | None, share: float) -> T:
        """`ask` for other cases, at a tolerance of its own, and with a `share` of the budget that is left."""
        effort = replace(self.effort, tol=tol, budget=max(int(self.effort.left * share), 1), spent=0)
        self.scm.graph.use_cases(cases)
        try:
            return ask(replace(self, cases=cases, effort=effort))
        finally:
            self.effort.spent += effort.spent

    def label(self, *conditions: str) -> str:
        """Such as "E[Y | X = 1]", or "Q(0.9)[Y | X = 1]" for a quantile."""
        kind = "E" if self.probability is None else f"Q({describe('', self.probability).removeprefix(' = ')})"
        condition = ", ".join(part for part in conditions if part)
        return f"{kind}[{self.name} | {condition}]" if condition else f"{kind}[{self.name}]"


def condition_text(arguments: Arguments, level: Level, actions: Mapping[str, Node]) -> str:
    """Such as "X = 1, do(W = 0), blocked Z1"."""
    question, action = level.question, arguments.text(actions)
    blocked = [name for name in question.scm.sites if name in level.blocked and name != DRAW]
    parts = [
        arguments.text({site.name: question.given.get(site.name) for site in question.observed_sites}),
        action and f"do({action})",
        "blocked " + listed(blocked).replace("'", "") if blocked else "",
    ]
    return ", ".join(part for part in parts if part)


def coupling_notes(levels: Iterable[Level]) -> tuple[str, ...]:
    return (COUPLING,) if any(map(_depends_on_coupling, levels)) else ()


def _depends_on_coupling(level: Level) -> bool:
    """Whether one noise is asked what it would give under two settings of its site's parents."""
    question, scm = level.question, level.question.scm
    functions = [site.mechanism for site in question.targets if site.kind == "function"]
    if (question.do and question.observed_sites) or any(map(reads_other_worlds, (*functions, *question.do.values()))):
        return True
    noise_behind: set[str] = set()  # the sites that free noise reaches
    for site in scm.ancestors(question.observed_sites) if level.blocked else ():
        moved = not noise_behind.isdisjoint(site.parents)
        if moved and site.name in level.blocked:
            return True
        if site.name in question.subgroup and isinstance(question.given[site.name], Node):
            continue
        if moved or (site.has_noise and site.name not in level.blocked):
            noise_behind.add(site.name)
    return False
