"""Discrete switches that the evidence reads, summed out.

If the likelihood is sharp in one state of a switch and broad in another, draws from the prior only ever meet the broad
one, and their weights look even. So each joint state, or *stratum*, is conditioned by itself.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch

from pa_sim.inference.levels import Cut
from pa_sim.inference.rewrites.conjugate import conditioned
from pa_sim.scm.conditioning.inversion import count_at
from pa_sim.scm.conditioning.pieces import picked
from pa_sim.scm.distributions.families import family_of
from pa_sim.scm.expressions import arrays, ops
from pa_sim.scm.expressions.graph import CPU, Node, substitute, union, walk
from pa_sim.scm.expressions.intervals import ranges
from pa_sim.scm.expressions.trials import on_trial

MOST_STRATA = 16  # each costs a run of the model
TRIAL_ROWS, TRIAL_SPREAD = 1024, 4.0
LEAST_EFFECTIVE_TRIALS = 5.0
FAR_BELOW = 5.0  # in log weight: trials that stay so far under a stratum's bound have missed its peak, if it has one
RARE = 1e-4  # a pilot would draw such a state a few times at most
NEGLIGIBLE = 15.0  # in log weight, under another stratum's mean


def switches(cut: Cut) -> dict[Node, int]:
    """The free finite draws that the weights read, and their counts of states. Those that set a scale come first."""
    draws = [node for node in walk(cut.weights) if node.op.name == "quantile" and family_of(node).largest]
    draws = [d for d in draws if d.size == 1 and not d.inputs[0].inputs and d.inputs[0].mask & ~cut.blocked]
    scales = union(weight for weight in cut.weights if weight.op.name == "neg")
    found: dict[Node, int] = {}
    for draw in sorted(draws, key=lambda draw: (not draw.inputs[0].mask & scales, -draw.index)):
        last = family_of(draw).largest(*draw.inputs[1:])  # type: ignore[misc]
        states = 1 + ((math.inf if last.number is None else last.number) if isinstance(last, Node) else last)
        if states * math.prod(found.values()) <= MOST_STRATA and all(draw.inputs[0] is not d.inputs[0] for d in found):
            found[draw] = int(states)
    return found


def states_of(counts: dict[Node, int]) -> list[tuple[int, ...]]:
    return list(product(*map(range, counts.values())))


def fixed(cut: Cut, draws: Sequence[Node], values: Sequence[Node]) -> Cut:
    """`cut` with each draw held at its value, and weighted by the probability of that."""
    pending = list(draws)
    for position, value in enumerate(values):
        solution = count_at(pending[position], value)
        cut = cut.substituted(solution.moves)
        cut, pending = (
            replace(cut, weights=(*cut.weights, arrays.total(solution.log_weight))),
            substitute(pending, solution.moves),
        )
    return cut


def strata(cut: Cut) -> list[Cut]:
    """Levels that differ only in what they block, and have the same switches, share the work."""
    shared = cut.fault.graph.once(_strata, replace(cut, blocked=0), tuple(switches(cut).items()))
    return [replace(part, blocked=cut.blocked) for part in shared]


def _strata(cut: Cut, pairs: Sequence[tuple[Node, int]]) -> list[Cut]:
    counts, constant = dict(pairs), cut.fault.graph.constant
    return [fixed(cut, list(counts), [constant(float(value)) for value in state]) for state in states_of(counts)]


def _may_hide(cut: Cut) -> bool:
    """A probability is at most 1, so only a density or a product of many can have a peak that is hard to find."""
    return cut.is_peaked and not cut.fault.graph.once(_is_one_probability, cut.log_weight) and bool(switches(cut))


def _is_one_probability(log_weight: Node) -> bool:
    densities = [node for node in walk([log_weight]) if node.op.name in ("log_density", "opaque_density")]
    return sum(node.size for node in densities) == 1 and family_of(densities[0]).discrete


def _needs_strata(cut: Cut, parts: Sequence[Cut]) -> bool:
    """Whether draws from the prior would miss a stratum, for being rare or for being sharp."""
    log_chances = (ops.add(cut.fault.graph.constant(0.0), *part.weights[len(cut.weights) :]) for part in parts)
    is_rare = any(-math.inf < on_trial(each, TRIAL_ROWS // 8).max() < math.log(RARE) for each in log_chances)
    return is_rare or hides_a_stratum(parts)


def hides_a_stratum(cuts: Sequence[Cut]) -> bool:
    """Whether one of these strata has a peak that wide trials miss, and that could matter."""
    trials = [on_trial(cut.log_weight, TRIAL_ROWS, TRIAL_SPREAD).nan_to_num(-math.inf).flatten() for cut in cuts]
    least = max(float(each.logsumexp(0)) - math.log(len(each)) for each in trials) - NEGLIGIBLE
    for cut, found in zip(cuts, trials, strict=True):
        if cut.is_weighted and 1 / found.softmax(0).square().sum() < LEAST_EFFECTIVE_TRIALS:
            bound = float(ranges([cut.log_weight], {}, CPU, reach=2 * TRIAL_SPREAD)[0][1].max())
            if bound > max(float(found.max()) + FAR_BELOW, least):
                return True
    return False


def summed(cut: Cut, *, averaging: bool) -> Cut | None:
    """`cut`, with its strata conditioned on in closed form and summed if one would be missed. None if that fails.

    A mean weighs the strata's outcomes by their probabilities, and a draw picks one stratum with new noise.
    """
    if not _may_hide(cut) or not _needs_strata(cut, parts := strata(cut)):
        return cut
    if hides_a_stratum(parts := [conditioned(part) for part in parts]):
        return None
    whole = parts[0]
    for other in parts[1:]:
        odds, is_other = picked(other.log_weight, whole.log_weight, "stratum")
        pairs = list(zip(other.outputs, whole.outputs, strict=True))
        outputs = [ops.where(is_other, new, old) for new, old in pairs]
        if averaging:
            shares = zip((ops.call("sigmoid", side) for side in (odds, ops.call("neg", odds))), pairs[0], strict=True)
            outputs = [ops.add(*(ops.where(ops.call("gt", p, 0.0), ops.mul(p, y), 0.0) for p, y in shares))]
        fault = ops.call("maximum", whole.fault, ops.where(ops.call("gt", odds, -math.inf), other.fault, 0.0))
        weight = ops.call("logaddexp", whole.log_weight, other.log_weight)
        whole = replace(whole, weights=(weight,), outputs=tuple(outputs), fault=fault)
    return whole


def stratified(cut: Cut) -> tuple[Cut, dict[Node, torch.Tensor]]:
    """`cut` with a leaf in place of each switch, and the values of those leaves in each stratum."""
    counts = switches(cut) if _may_hide(cut) and _needs_strata(cut, strata(cut)) else {}
    leaves = [draw.graph.leaf("slot", f"switch {draw.index}", dtype=torch.int64) for draw in counts]
    table = torch.tensor(states_of(counts), device=CPU).T
    return fixed(cut, list(counts), [ops.cast(leaf, torch.float64) for leaf in leaves]), dict(
        zip(leaves, table, strict=True)
    )
