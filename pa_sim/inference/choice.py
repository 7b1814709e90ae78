"""Answering a set of levels: exactly if they are finite, and else by the quickest engine that can be trusted."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pa_sim.errors import CaseError, Error, warn
from pa_sim.inference import escalation
from pa_sim.inference.answer import Answer, Goal, Unreliable, contrasted, stacked
from pa_sim.inference.control import MARGIN, Trial
from pa_sim.inference.effort import Effort
from pa_sim.inference.engines.exact import NotFinite, exact_means
from pa_sim.inference.engines.replicates import CaseValues
from pa_sim.inference.engines.sampler import RowByRow
from pa_sim.inference.escalation import Attempt, Notes
from pa_sim.inference.levels import Builder, Level, require_possible_cases
from pa_sim.inference.outcomes import require_mean
from pa_sim.inference.shapley import over_subsets, with_orders_counted
from pa_sim.terms import plan_terms

CHEAP_UNITS = 2**23  # a second or so, which the pilots of another engine would hardly save
MOST_SOURCES_FOR_EVERY_SUBSET = 10  # which makes 1,024 levels
FEWEST_SOURCES_FOR_RANDOM_ORDERS = 4  # three have no more subsets than an order and its reverse
FIRST_PAIRS, MOST_PAIRS = 16, 512  # of orders, where each needs levels of its own
FEWEST_CASES_TO_PART = 8  # fewer are most often arms to be compared, whose errors should cancel
MOST_CASES = 2**13  # in one run, which keeps a few hundred numbers for each case and level


def solve(levels: Sequence[Level], goal: Goal, effort: Effort, shapley: Sequence[str] = ()) -> Answer:
    """The goal's contrasts of the levels' means. The terms of the sources in `shapley` are means over all orders."""
    solver = _Solver(Builder(averaging=True), effort)
    levels[0].question.scm.graph.use_cases(levels[0].question.cases)
    goal = goal if goal.tol and effort.method == "auto" else replace(goal, share=1.0)
    if len(shapley) > 1:
        return solver.over_orders(levels, goal, shapley)
    return solver.exact(levels, goal) or solver.sampled(levels, goal)


@dataclass(frozen=True)
class _Solver:
    builder: Builder
    effort: Effort

    def exact(self, levels: Sequence[Level], goal: Goal) -> Answer | None:
        if self.effort.method not in ("auto", "exact"):
            return None
        try:
            values, masses, diagnostics = exact_means(levels, self.builder, self.effort)
        except NotFinite as reason:
            if self.effort.method == "exact":
                raise escalation.not_enumerable(reason) from None
            return None
        answer = contrasted(goal.contrast, values, np.zeros((*values.shape, 0)), np.zeros_like(values), masses)
        return replace(answer, diagnostics=diagnostics, tol=goal.tol)

    def sampled(self, levels: Sequence[Level], goal: Goal, share: float = 1.0, shapley: Sequence[str] = ()) -> Answer:
        """Takes `share` of the budget that is left. With `shapley`, it raises `Unreliable` if random orders fail."""
        question, end = levels[0].question, self.effort.spent + int(share * self.effort.left)
        for level in {level.question: level for level in reversed(levels)}.values():
            if question.cases:
                require_possible_cases(level, self.builder)
            require_mean(self.builder.cut(level), level.question)
        pending, found, columns = np.arange(CaseValues(dict(question.cases)).total), [], 0
        try:
            while len(pending):  # each round leaves its hardest cases to the next, so that the rest don't pay for them
                own, left = goal if len(pending) >= FEWEST_CASES_TO_PART else replace(goal, share=1.0), []
                step = max(MOST_CASES // (goal.group or 1), 1) * (goal.group or 1)
                chunks = np.split(pending, range(step, len(pending), step))
                for position, chunk in enumerate(chunks):
                    part = own.share * len(chunk) / (len(pending) - position * step)
                    limit = self.effort.spent + int((end - self.effort.spent) * part)
                    answer = self._some_cases(levels, own, chunk, limit, shapley)
                    is_done = own.errors(answer) <= max(own.tol or 0.0, own.error(answer))
                    found.append((answer.of_cases(is_done), columns, chunk[is_done]))
                    left.append(chunk[~is_done])
                pending, columns = np.concatenate(left), max(at + each.deviations.shape[2] for each, at, _ in found)
        finally:
            question.scm.graph.use_cases(question.cases)
        answers, starts, cases = zip(*found, strict=True)
        return stacked(answers, starts).of_cases(np.concatenate(cases).argsort())

    def _some_cases(
        self, levels: Sequence[Level], goal: Goal, chosen: NDArray[np.intp], limit: int, shapley: Sequence[str]
    ) -> Answer:
        builder, effort, question, search = self.builder, self.effort, levels[0].question, _Search(goal, limit)
        question.scm.graph.use_cases(values := {leaf: each[chosen] for leaf, each in question.cases.items()})
        cases = CaseValues({leaf: each.to(effort.device) for leaf, each in values.items()}, goal.group)
        attempts = escalation.attempts(levels, builder, cases, effort)
        attempts = escalation.with_random_orders(levels, builder, cases, effort, shapley) if shapley else attempts
        if answer := search.best(attempts) if effort.method == "auto" else search.forced(attempts, effort.method):
            return answer
        if shapley:
            raise Unreliable
        error = escalation.no_method(question, search.failures, [builder.cut(level) for level in levels])
        raise (
            error if not values or search.worst_case is None else CaseError(str(error), int(chosen[search.worst_case]))
        )

    def over_orders(self, levels: Sequence[Level], goal: Goal, sources: Sequence[str]) -> Answer:
        """From every subset if that is exact, else from an order for each replicate, and else from listed subsets."""
        effort, pairs, may_be_finite = self.effort, FIRST_PAIRS, True
        rng = np.random.default_rng(effort.seed())
        while True:
            plan = plan_terms(sources, "shapley", rng, most_exact=MOST_SOURCES_FOR_EVERY_SUBSET, pairs=pairs)
            subsets, matrices = over_subsets(levels, sources, plan)
            # Each sample of orders gives quantities too, so that the error between the samples can be found.
            contrasts = [goal.contrast @ matrices.mean(0), *(goal.contrast @ matrices if plan.is_sampled else ())]
            own = replace(goal, contrast=np.vstack(contrasts), held=len(goal.contrast))
            answer = self.exact(subsets, own) if may_be_finite else None
            if answer is None and may_be_finite and len(sources) >= FEWEST_SOURCES_FOR_RANDOM_ORDERS:
                with suppress(Unreliable):
                    return self.sampled(levels, goal, shapley=sources)
            may_be_finite = answer is not None
            answer = answer or self.sampled(subsets, own, 0.5 if plan.is_sampled and goal.tol else 1.0)
            if not plan.is_sampled:
                return answer
            answer = with_orders_counted(answer, pairs)
            excess = goal.error(answer) / goal.tol if goal.tol else 0.0
            if excess <= 1 or pairs == MOST_PAIRS or effort.left < effort.spent:
                return answer
            pairs = min(int(pairs * (MARGIN * excess) ** 2), MOST_PAIRS)


class _Search:
    """`failures` says why each method was set aside, and `worst_case` is the case that first made one fail."""

    def __init__(self, goal: Goal, limit: int) -> None:
        self.goal, self.limit = goal, limit
        self.failures: dict[str, str] = {}
        self.worst_case: int | None = None

    def best(self, attempts: Iterator[Attempt]) -> Answer | None:
        """The first sound answer that reaches the goal, or else the most precise sound one."""
        sound: list[tuple[float, Answer]] = []
        for trial, notes in self._piloted(attempts):
            answer, stage = trial.finish(), trial.stage
            if stage.flaw is None:
                is_plain = answer.method == "importance" and set(notes) <= {escalation.CLOSED_FORM}
                why = escalation.set_aside(self.failures.get("importance", "its weights were uneven"))
                sound.append((stage.se, replace(answer, notes=notes if is_plain else (why, *notes))))
                if answer.tol is None or stage.se <= answer.tol or stage.systematic <= stage.sampling:
                    break
            self.failures.setdefault(answer.method, stage.flaw or "the bias of its inner ratios stayed above tol")
        return min(sound, key=lambda pair: pair[0])[1] if sound else None

    def forced(self, attempts: Iterator[Attempt], method: str) -> Answer | None:
        """A method that the user chose returns its number even if it fails, so that the failure can be studied."""
        for make, _ in attempts:
            try:
                trial = Trial(make(), self.goal, self.limit)
                answer, flaw = trial.finish(), trial.stage.flaw
                if np.isnan(answer.values).any():
                    raise Unreliable(flaw)
            except Unreliable as reason:
                raise Error(f"method={method!r} gave no answer, because {reason}.") from None
            if flaw:
                warn(note := escalation.untrusted(method, flaw))
                return replace(answer, notes=(note,), tol=None)
            return answer
        return None

    def _piloted(self, attempts: Iterator[Attempt]) -> Iterator[tuple[Trial, Notes]]:
        """Pilot engines until one is good enough, and offer the cheapest so far."""
        sound: list[tuple[Trial, Notes]] = []
        for make, notes in attempts:
            engine = make()
            while isinstance(engine, RowByRow) and sound and sound[0][0].price < sound[0][0].left / 2:
                yield sound.pop(0)  # particles cost thousands of evaluations a row, so they would hardly be cheaper
            try:
                trial = Trial(engine, self.goal, self.limit)
            except Unreliable as reason:
                self.failures.setdefault(engine.method, str(reason))
                continue
            if flaw := trial.stage.flaw:
                self.failures.setdefault(engine.method, flaw)
                errors = np.where(np.isnan(trial.stage.answer.values), np.inf, trial.stage.answer.se)
                self.worst_case = int(errors.max(1).argmax()) if self.worst_case is None else self.worst_case
                continue
            sound = sorted([*sound, (trial, notes)], key=lambda pair: pair[0].price)
            is_cheap = trial.price < CHEAP_UNITS or trial.left < CHEAP_UNITS / 4
            if is_cheap or not any(cut.is_peaked for cut in engine.cuts):
                yield sound.pop(0)
        yield from sound
