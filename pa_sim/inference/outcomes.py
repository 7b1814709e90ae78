"""The one test of whether an outcome has a mean that sampling could find."""

import math
from dataclasses import replace

import numpy as np

from pa_sim.errors import Error
from pa_sim.inference.engines.tails import Probes
from pa_sim.inference.levels import Cut
from pa_sim.scm.expressions.graph import CPU, walk
from pa_sim.scm.expressions.program import evaluate
from pa_sim.scm.expressions.trials import trial_noise
from pa_sim.scm.worlds import Question

MOST_FAR_SHARE = 0.02  # of the mean absolute value, in noise that the prior as good as never draws
TAIL_NUMBERS, MOST_TAIL_ROWS, TAIL_SHARE = 2**21, 2**17, 1 / 400  # enough for Hill's estimate to within about 6%
MOST_TAIL_INDEX = 0.8  # at an index of 1 the mean ceases to exist
LEAST_LOG_WEIGHT = -12.0  # below the largest, at which the evidence has as good as ruled a unit out


def require_mean(cut: Cut, question: Question) -> None:
    """The mean may be lost in the far tails of the noise, or at a pole that ordinary noise reaches."""
    if cut.is_bounded:
        return
    has_poles = any(node.op.poles and node.op.poles(node) for node in walk(cut.outputs))
    if _lies_far_out(cut) or (has_poles and _tail_index(cut) > MOST_TAIL_INDEX):
        raise Error(
            f"{question.targets[0].subject} has no mean, or tails too heavy for one to be estimated, as a Cauchy has. "
            "The exponential of a skewed value may have none: clamp that value. Or ask for a bounded function of the "
            "outcome, such as lambda v: v['Y'] > 0."
        )


def _lies_far_out(cut: Cut) -> bool:
    probes = Probes.of(replace(cut, blocked=0).pruned())
    near, far = np.bincount(probes.is_far, probes.share * probes.gaps, 2)
    return bool(far > MOST_FAR_SHARE * near > 0 and probes.share @ probes.is_far < 1e-6)


def _tail_index(cut: Cut) -> float:
    """Hill's estimate, from the trial units that the evidence leaves some weight."""
    roots, rows = [cut.outputs[0], cut.log_weight], min(MOST_TAIL_ROWS, TAIL_NUMBERS // max(cut.dimensions(), 1))
    values, log_weights = (each.flatten().expand(rows) for each in evaluate(roots, trial_noise(roots, rows), CPU))
    log_weights = log_weights.nan_to_num(-math.inf)
    kept = values[(log_weights > log_weights.max() + LEAST_LOG_WEIGHT) & values.isfinite()]
    if (count := int(len(kept) * TAIL_SHARE)) < 50:
        return 0.0
    largest = (kept - kept.median()).abs().topk(count).values
    return float((largest / largest[-1]).log().mean().nan_to_num(0.0, 0.0))
