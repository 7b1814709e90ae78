"""A question as functions of independent noise: a log weight for each piece of evidence, and the outputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pa_sim.errors import Error
from pa_sim.scm.conditioning.inversion import Solution
from pa_sim.scm.conditioning.matching import as_held, matches
from pa_sim.scm.conditioning.pivots import Search
from pa_sim.scm.evidence import Evidence, Interval, describe
from pa_sim.scm.expressions import arrays, ops
from pa_sim.scm.expressions.graph import CPU, REAL, Node, Op, Range, building, if_any, leaf_of, substitute, union, walk
from pa_sim.scm.expressions.intervals import ranges
from pa_sim.scm.expressions.program import evaluate
from pa_sim.scm.expressions.trials import trial_noise
from pa_sim.scm.sites import Check, Site
from pa_sim.scm.worlds import Question, World, forced_flag, worlds

CHECKED_UNITS = 64
# Solved evidence must come back this closely when it is run forward. It leaves room for float32 and for cancellation,
# and a wrong inverse misses by far more.
FORWARD_SLACK = 1e-3


@dataclass(frozen=True)
class Weight:
    """The log weight from one site's evidence.

    `original` is that weight before any later evidence moved its pivot: the evidence is ruled out where that is minus
    infinity for all free noise. `test` is the log indicator of evidence that has a probability and was solved for
    another site's noise, since that is easier to bound than the solution. Only point evidence is `forcible`.
    """

    site: Site
    log_weight: Node
    original: Node
    forcible: bool
    text: str
    test: Node | None = None


@dataclass(frozen=True, eq=False)
class Integrand:
    """Weights and outputs. `fault` is 0, or one more than the position in `faults` of a broken constraint.

    `forward` has each site that was solved for, with its mechanism at the noise that was found.
    """

    weights: tuple[Weight, ...]
    outputs: tuple[Node, ...]
    fault: Node
    faults: tuple[str, ...]
    pivots: int = 0
    forward: tuple[tuple[str, Node], ...] = ()

    @property
    def roots(self) -> list[Node]:
        return [self.fault, *self.outputs, *(node for w in self.weights for node in (w.log_weight, w.original))]

    @property
    def log_weight(self) -> Node:
        return ops.add(self.fault.graph.constant(0.0), *(weight.log_weight for weight in self.weights))

    def substituted(self, replacements: Mapping[Node, Node]) -> "Integrand":
        new = iter(substitute(self.roots, replacements))
        fault, outputs = next(new), tuple(next(new) for _ in self.outputs)
        weights = (
            replace(w, log_weight=own, original=original)
            for w, own, original in zip(self.weights, new, new, strict=False)
        )
        return replace(self, weights=tuple(weights), outputs=outputs, fault=fault)


def refusal_to_force(weight: Weight) -> Error:
    return Error(
        f"Some values of the blocked noise rule out the evidence {weight.text}. Evidence at one value would be set by "
        "intervention there, but this has no one value to set. Widen it, or block less."
    )


@building()
def build_integrand(question: Question, blocked: int = 0, *, thorough: bool = False, unsolved: int = 0) -> Integrand:
    """Solve each piece of evidence, in program order, for noise that is neither `blocked` nor in `unsolved`."""
    found, sites = worlds(question), question.observed_sites
    outputs = [found[-1].values[site.name] for site in question.targets]
    if question.with_noise:
        outputs += [site.noise for site in question.targets if site.noise is not None]
    fault, faults = _faults(found, question)
    # All of these must see each pivot move: the later mechanisms, the outputs, and the weights so far.
    later = [node for site in sites for node in _evidence_expression(site, question.given.get(site.name), found[0])]
    live, originals, solved = [*later, fault, *outputs], [], {}
    barred, pivots, lost, tests = blocked | unsolved, 0, [], {}
    for site in sites:
        (mechanism, density, *live), evidence = live, question.given.get(site.name)
        solution = Solution(mechanism)
        if evidence is not None:
            search = Search(site, mechanism, evidence, ~barred, union(live), thorough)
            solution = search.best(None if density is mechanism else density)
        moved = union(old for old in solution.moves if not old.inputs)
        moves = {old: new for old, new in solution.moves.items() if old is not new}
        is_borrowed = site.noise is None or moved & ~site.noise.mask
        if evidence is not None and moved and is_borrowed and (isinstance(evidence, Interval) or not mechanism.flow):
            tests[site] = arrays.log_indicator(matches(mechanism, evidence))
        if moves and (forward := substitute([mechanism], moves)[0]).mask:
            solved[site] = forward, solution.log_weight
            if isinstance(evidence, Interval) and mechanism.flow and mechanism.inputs:
                moves[mechanism] = _known_within(forward, evidence)
        if question.is_forcible(site):
            moves = {old: ops.where(forced_flag(site), old, new) for old, new in moves.items()}
        if isinstance(evidence, Node):
            barred |= 0 if mechanism.atoms or any(old.shape for old in moves) else moved
        lost += [site] * bool(moved and not moves)
        live, pivots = [*substitute(live, moves), solution.log_weight], pivots | moved
        originals.append(solution.log_weight)
    _check_forward(solved, question)
    checked = tuple((site.name, value) for site, (value, _) in solved.items())

    weights = []
    for site, log_weight, original in zip(sites, live[1 + len(outputs) :], originals, strict=True):
        evidence = question.given.get(site.name)
        text = f"in factor {site.name!r}" if evidence is None else describe(site.name, evidence)
        weights.append(Weight(site, log_weight, original, question.is_forcible(site), text, tests.get(site)))
    integrand = Integrand(tuple(weights), tuple(live[1 : 1 + len(outputs)]), live[0], faults, pivots, checked)
    _refuse_shared_opaque_noise(question, integrand, lost)
    return integrand


def _known_within(value: Node, interval: Interval) -> Node:
    """`value`, with the range that its evidence gives it. That helps to prove which later evidence is ruled out."""
    held = as_held(interval, value)
    assert isinstance(held, Interval)

    def bounds(node: Node, inputs: Sequence[Range]) -> Range:
        low, high = (end.clamp(held.low, held.high) for end in inputs[0])
        return low, high

    return value.graph.apply(Op("within", key=held, atoms=if_any, bounds=bounds), [value], value.shape, value.dtype)


def forward_miss(value: Node, evidence: Evidence) -> Node:
    """How far a mechanism, run on the noise that was solved for, falls from its evidence."""
    low, high = (evidence.low, evidence.high) if isinstance(evidence, Interval) else (evidence, evidence)
    return ops.div(ops.call("maximum", ops.sub(low, value), ops.sub(value, high)), ops.add(ops.call("abs", value), 1.0))


def _check_forward(solved: Mapping[Site, tuple[Node, Node]], question: Question) -> None:
    """Refuse a mechanism that does not give its evidence back."""
    roots = []
    for site, (value, weight) in solved.items():
        roots += [forward_miss(value, question.given[site.name]), ops.cast(weight, REAL)]
    values = evaluate(roots, trial_noise(roots, CHECKED_UNITS), CPU) if roots else []
    for site, miss, log_weight in zip(solved, values[::2], values[1::2], strict=True):
        misses = miss.reshape(len(miss), -1).amax(1) > FORWARD_SLACK
        # The lightest units lie so far out that their arithmetic may have overflowed.
        finite = log_weight.where(log_weight.isfinite(), -math.inf).flatten()
        counted = finite - finite.max() > -20
        if (misses & counted).any():
            raise Error(
                f"The evidence {describe(site.name, question.given[site.name])} can't be used: the noise that was "
                f"solved for does not give it back, so the mechanism of site {site.name!r} loses too many digits or "
                "can't be undone. Give the site noise of its own, or an interval with pa.between."
            )


def _evidence_expression(site: Site, evidence: Evidence | None, actual: World) -> tuple[Node, Node]:
    """The site's mechanism, and its own log density at the evidence if it has one, or else the mechanism again."""
    mechanism = actual.mechanisms[site.name]
    if site.density is None or not isinstance(evidence, Node):
        return mechanism, mechanism
    return mechanism, substitute([actual.translate(site.density[0])], {site.density[1]: evidence})[0]


def fault_text(site: Site, check: Check) -> str:
    return f"Site {site.name!r} has an invalid parameter: {site.kind}'s {check.parameter} must be {check.requirement}"


def _faults(found: Sequence[World], question: Question) -> tuple[Node, tuple[str, ...]]:
    """The constraints that can't be proved to hold, to be checked on every batch."""
    checks = {check.holds: f"{fault_text(site, check)}." for world in found for site, check in world.checks}
    # A positive parameter reaches zero only at infinite noise, or else so often that the first trials find it.
    weak = [ops.call("ge", *holds.inputs) if holds.op.name == "gt" else holds for holds in checks]
    doubtful = [holds for holds, (sure, _) in zip(checks, ranges(weak, {}), strict=True) if not sure.all()]
    fault = question.scm.graph.constant(0.0)
    for position, holds in reversed(list(enumerate(doubtful))):
        fault = ops.where(holds, fault, position + 1.0)
    return fault, tuple(checks[holds] for holds in doubtful)


def _refuse_shared_opaque_noise(question: Question, integrand: Integrand, lost: Sequence[Site]) -> None:
    draws = [
        leaf_of(node.inputs[0]).name
        for node in walk(integrand.roots)
        if node.op.name == "opaque" and not node.inputs[0].inputs
    ]
    shared = [question.scm.sites[name] for name in draws if draws.count(name) > 1]
    needed = union(integrand.outputs[: len(question.targets)])
    for site in (*shared, *(site for site in lost if site.noise is not None and site.noise.mask & needed)):
        raise no_quantile(site, "the same noise must drive it before and after the action")


def no_quantile(site: Site, need: str) -> Error:
    return Error(
        f"Site {site.name!r} is a {site.kind}, whose quantile function pa_sim doesn't know, but {need}. Write it with "
        "pa.exogenous noise and pyro.deterministic, or use another distribution."
    )
