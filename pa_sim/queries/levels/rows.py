"""Many rows whose evidence pins down all the noise that matters, so that each level is a formula in the row."""

import math
from collections.abc import Sequence
from itertools import starmap

import numpy as np
import torch
from torch import Tensor

from pa_sim.inference import Answer, Effort, Goal, Level
from pa_sim.inference.levels import unforced
from pa_sim.scm.conditioning.integrand import CHECKED_UNITS, FORWARD_SLACK, build_integrand, forward_miss
from pa_sim.scm.expressions import arrays, ops
from pa_sim.scm.expressions.graph import CPU, REAL, Node, union, walk
from pa_sim.scm.expressions.program import Program
from pa_sim.scm.kept import Kept, key_of
from pa_sim.scm.worlds import Question

FEWEST_ROWS = 4096  # with fewer, the exact engine is about as quick


class _Formula:
    """The outcome as a function of the columns of cases. It holds none of those, and so may be kept for others."""

    def __init__(self, question: Question) -> None:
        question = question.copy()
        graph, integrand = question.scm.graph, unforced(build_integrand(question))
        outcome = arrays.reshape(ops.cast(integrand.outputs[0], REAL), ())
        roots = [outcome, ops.add(outcome, integrand.log_weight), integrand.fault]
        points = [(value, e) for name, value in integrand.forward if isinstance(e := question.given[name], Node)]
        miss = arrays.concatenate([graph.constant(0.0), *starmap(forward_miss, points)])
        self.is_closed = not union(roots) & ~union(question.cases)
        # A numerical inverse was judged to be the only one on these very rows.
        is_examined = any(node.op.name == "crossing" for node in walk([*roots, miss]))
        self.is_general = not (is_examined or miss.mask & ~union(question.cases))
        self._leaves, self._spans = list(question.cases), graph.spans
        self._program, self._miss = Program(roots), Program([miss])
        graph.cases.clear()

    def holds_for(self, columns: Sequence[Tensor]) -> bool:
        """Whether its proofs cover these columns too, and the solved noise gives back their evidence."""
        known = dict(zip(self._leaves, columns, strict=True))
        if not all(((low <= known[leaf]) & (known[leaf] <= high)).all() for leaf, (low, high) in self._spans.items()):
            return False
        some = {leaf: column[:: len(column) // CHECKED_UNITS, None] for leaf, column in known.items()}
        return self._miss(some, CPU)[0].max().item() <= FORWARD_SLACK

    def values(self, columns: Sequence[Tensor], effort: Effort) -> Tensor | None:
        values = torch.empty((len(columns[0]), 1), dtype=REAL, device="cpu")
        for start in range(0, len(values), step := effort.chunk(self._program.width)):
            parts = (column[start : start + step, None].to(effort.device) for column in columns)
            value, total, fault = self._program(dict(zip(self._leaves, parts, strict=True)), effort.device)
            if not math.isfinite(total.sum()) or fault.any():
                return None
            values[start : start + step] = value
        return values


_FORMULAS = Kept[_Formula]()


def by_formula(levels: Sequence[Level], goal: Goal, effort: Effort) -> Answer | None:
    """None if some noise is left, or if something is wrong with a row, which the engines will then name."""
    question = levels[0].question
    columns = list(question.cases.values())
    count = len(columns[0]) if columns else 0
    if len(levels) > 1 or levels[0].blocked or count < FEWEST_ROWS or effort.method not in ("auto", "exact"):
        return None
    formula = _FORMULAS.take(key := key_of([question]))
    if formula is None or not formula.holds_for(columns):
        formula = _Formula(question)
    if not formula.is_closed or (values := formula.values(columns, effort)) is None:
        return None
    _FORMULAS.keep(key if formula.is_general else None, formula)
    found = values.numpy() * goal.contrast.T
    return Answer(found, np.zeros((*found.shape, 0)), np.zeros(found.shape), np.zeros(found.shape), tol=goal.tol)
