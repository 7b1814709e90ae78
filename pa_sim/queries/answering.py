"""Asking one question for every case and every posterior draw, in batches, and gathering the results."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor

from pa_sim.errors import CaseError, Error, warn
from pa_sim.inference import Answer
from pa_sim.inference.choice import MOST_CASES
from pa_sim.queries.anchoring import under_draws
from pa_sim.queries.arguments.each import Positions
from pa_sim.queries.arguments.posterior import ParameterDraws
from pa_sim.queries.arguments.reading import Arguments
from pa_sim.queries.setting import COUPLING, Setting
from pa_sim.results import Cases, Estimate
from pa_sim.results.batch import Batch
from pa_sim.results.cases import CaseGroup, Fill, Result
from pa_sim.results.estimate import Remark
from pa_sim.scm.expressions.graph import Node, union

Build = Callable[[list[Estimate], Fill], Result]
Ask = Callable[..., tuple[Answer, Build[Result]]]  # takes a setting, and the arguments that vary, in one form each

EASY_SHARE = 0.75  # of the cases: the hardest quarter, such as the ends of a curve, get runs of their own
MOST_DRAWN_CASES = 10**8  # cases times posterior draws: the result keeps 800 MB for each quantity
BATCH_NUMBERS = 2**24  # in the case values of a batch, which repeats every posterior draw for each of its rows
# A run works as hard on every case as its hardest needs. So a pilot sorts the cases by their error, into classes this
# many times apart, unless they are so few that it would cost more than it saves.
CLASS_WIDTH, FEWEST_SORTED = 2.0, 8
ONE_POINT = "The posterior is a single point, so nothing here counts the uncertainty of the parameters."


def answered(
    arguments: Arguments, setting: Setting, varying: Sequence[Mapping[str, Any]], ask: Ask[Result]
) -> Result | Cases[Result]:
    sweep, call, parts, shortfall = arguments.sweep, uuid.uuid4(), list[CaseGroup[Result]](), None
    if len(sweep) * (draws := len(arguments.posterior or [None])) > MOST_DRAWN_CASES:
        raise Error(
            f"{len(sweep):,} cases under {draws:,} posterior draws make over {MOST_DRAWN_CASES:,} numbers, which is "
            "the limit. Thin the draws, or ask for the cases in parts."
        )
    for positions, forms in sweep.patterns(varying):
        for some, answer, build in _Pattern(arguments, setting, forms, ask).batches(positions):
            batch = _batch(answer, arguments.posterior, len(some), (call, len(parts)))
            if missed := _shortfall(answer, setting.effort.budget, batch.draws is not None):
                shortfall = missed
                batch = replace(batch, notes=(*batch.notes, shortfall))
            parts.append(CaseGroup(some, batch, build))
    if shortfall:
        warn(shortfall)
    if not sweep.is_plural:
        return parts[0].build(parts[0].batch.estimates(0), str)
    return Cases(sweep.index, parts, sweep.blanks, not sweep.has_rows)


@dataclass(frozen=True)
class _Pattern(Generic[Result]):
    """The cases in which the arguments have these `forms`."""

    arguments: Arguments
    setting: Setting
    forms: Sequence[Mapping[str, Any]]
    ask: Ask[Result]

    def batches(self, positions: Positions) -> Iterator[tuple[Positions, Answer, Build[Result]]]:
        if self.arguments.posterior is not None:
            yield from self._with_posterior(positions, len(self.arguments.posterior) + 1)
            return
        tol, classes = self.setting.tol, np.zeros(len(positions), dtype=int)
        if tol and len(positions) >= FEWEST_SORTED and self.setting.probability is None:
            pilot, build = self._answer(positions, self.setting.pilot_tol)
            if pilot.method == "exact" and not (pilot.deviations.size or pilot.allowance.any()):
                yield positions, pilot, build
                return
            errors = np.maximum(np.nan_to_num(pilot.se.max(1)), tol)
            classes = (np.log(errors / errors.min()) / np.log(CLASS_WIDTH)).astype(int)
        for each in (every := np.unique(classes)):
            if (chosen := classes == each).sum() < FEWEST_SORTED and each != every[-1]:
                classes[chosen] = every[every > each][0]  # so few cost less beside harder ones than alone
            else:
                yield positions[chosen], *self._answer(positions[chosen], tol)

    def _with_posterior(self, positions: Positions, draws: int) -> Iterator[tuple[Positions, Answer, Build[Result]]]:
        """Sampled cases go together as far as memory allows, so that errors cancel in their differences."""
        width = sum(leaf.size for leaf in (*self.arguments.parameters, *self.arguments.sweep.values))
        most = max(BATCH_NUMBERS // (width * draws), 1)
        step = most_sampled = min(max(MOST_CASES // draws, 1), most)
        while len(positions):
            some, positions = positions[:step], positions[step:]
            answer, build = self._answer(some, self.setting.tol)
            yield some, answer, build
            step = most if answer.method == "exact" else most_sampled

    def _answer(self, positions: Positions, tol: float | None) -> tuple[Answer, Build[Result]]:
        arguments, effort, sweep = self.arguments, self.setting.effort, self.arguments.sweep
        budget = max(int(effort.budget * len(positions) / len(sweep)), 1) if arguments.has_budget else effort.budget
        own = replace(self.setting, cases=self._cases(positions), effort=replace(effort, budget=budget, spent=0))

        def ask(setting: Setting) -> tuple[Answer, Build[Result]]:
            return self.ask(setting, *self.forms)

        try:
            if arguments.posterior is None:
                answer, build = replace(own, share=EASY_SHARE).run(ask, own.cases, tol, 1.0)
            else:
                answer, build = under_draws(own, arguments.parameters, len(positions), ask)
        except CaseError as error:
            raise sweep.named(error, int(positions[error.case])) from None
        except Error as error:  # no one case is to blame, so a pattern is named for its first
            if not sweep.is_plural:
                raise
            is_all = len(positions) == len(sweep)
            raise Error(sweep.blanks.dropped(str(error))) if is_all else sweep.named(error, int(positions[0])) from None
        work = {} if answer.method == "exact" else {"evaluations": own.effort.spent}
        is_routine = effort.method == "auto"  # only a forced method can return an answer that failed its checks
        notes = tuple(Remark(note) if is_routine and note != COUPLING else note for note in answer.notes)
        return replace(answer, diagnostics={**answer.diagnostics, **work}, notes=(*notes, *arguments.notes)), build

    def _cases(self, positions: Positions) -> dict[Node, Tensor]:
        """The values of the leaves that are read."""
        setting, sweep = self.setting, self.arguments.sweep
        nodes = [value for form in self.forms for value in form.values() if isinstance(value, Node)]
        read = union([setting.outcome.marker, *nodes, *([setting.probability] if setting.probability else [])])
        rows = slice(None) if len(positions) == len(sweep) else torch.from_numpy(positions)
        return {leaf: values[rows] for leaf, values in sweep.values.items() if leaf.mask & read}


def _shortfall(answer: Answer, budget: int, has_posterior: bool) -> str | None:
    if answer.tol is None or not (has_posterior or (answer.deviations.size and answer.se.max() > answer.tol)):
        return None
    missed = "The Monte Carlo error did not get small beside the posterior sd"
    if not has_posterior:
        missed = f"The standard error reached {answer.se.max():.2g}, and not tol={answer.tol:.2g},"
    return f"{missed} within the budget of {budget:,} unit evaluations. Raise budget to go further."


def _batch(answer: Answer, posterior: ParameterDraws | None, rows: int, key: tuple[uuid.UUID, int]) -> Batch:
    arrays, draws = [answer.values, answer.deviations, answer.allowance, answer.forced_mass], None
    diagnostics, notes = answer.diagnostics, answer.notes
    if posterior is not None:
        draws = answer.values.swapaxes(1, 2).reshape(rows, answer.values.shape[2], posterior.chains, -1)
        arrays = [array.mean(1) for array in arrays]
        diagnostics = {**diagnostics, "posterior_draws": len(posterior)}
        notes = (*notes, *[ONE_POINT] * all(bool((each == each[0]).all()) for each in posterior.draws.values()))
    # Where nothing that the question reads differs between cases, one answer stands for them all.
    values, deviations, allowance, masses = (a if len(a) == rows else a.repeat(rows, 0) for a in arrays)
    return Batch(values, deviations, allowance, masses, answer.method, answer.df, diagnostics, notes, key, draws)
