"""A model with its true levels, and the quadrature that finds them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

import pa_sim as pa

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Known:
    """`truth` gives E[Y | x] with the first 0, 1, 2, ... sources blocked."""

    about: str
    model: Callable[[], object]
    x: float
    truth: Callable[[], Sequence[float]]
    treatment: str = "X"
    outcome: str = "Y"
    term_variance: float = 0.0  # the mean squared standard error of the terms, where they were sampled
    instruments: tuple[str, ...] = ()  # sites that reach the outcome only through the treatment, and so have no term

    @cached_property
    def levels(self) -> Array:
        return np.array(self.truth())

    @property
    def terms(self) -> Array:
        return -np.diff(self.levels)

    def with_sampled(self, given: float, terms: Mapping[str, Sequence[float]]) -> "Known":
        """The same model, with E[Y | x] and each term's value and standard error as its truth."""
        values, errors = np.array(list(terms.values())).T
        return replace(self, truth=lambda: given - np.cumsum([0, *values]), term_variance=float(np.mean(errors**2)))

    def spurious(self, **effort: Any) -> pa.Decomposition:
        return pa.spurious(self.model, self.treatment, self.outcome, self.x, **effort)


class Grid:
    """Quadrature with an axis for each source, in order: the trapezoid rule in normal scores, or a law's support."""

    def __init__(self, sources: int) -> None:
        self.sources, self.weights = sources, list[Array]()

    def draw(self, law: Any, points: int = 81, reach: float = 8.0) -> Array:
        shape = [-1 if axis == len(self.weights) else 1 for axis in range(self.sources)]
        if hasattr(law, "pmf"):
            values = np.arange(float(points)).reshape(shape)
            self.weights.append(law.pmf(values))
            return values
        score = np.linspace(-reach, reach, points).reshape(shape)
        self.weights.append(stats.norm.pdf(score) / stats.norm.pdf(score).sum())
        return np.where(score < 0, law.ppf(special.ndtr(score)), law.isf(special.ndtr(-score)))

    def levels(self, log_likelihood: Array, outcome: Array) -> list[float]:
        found = []
        for blocked in range(self.sources + 1):
            free = tuple(range(blocked, self.sources))
            with np.errstate(divide="ignore"):
                log_joint = log_likelihood + sum(np.log(weight + 1e-300) for weight in self.weights[blocked:])
            log_joint = np.broadcast_to(log_joint, np.broadcast_shapes(log_joint.shape, outcome.shape))
            mean = (special.softmax(log_joint, axis=free) * outcome).sum(free, keepdims=True)
            for weight in self.weights[:blocked]:
                mean = mean * weight
            found.append(float(mean.sum()))
        return found


SCORES = np.linspace(-16.0, 16.0, 321)  # A chain's score must stay in this range, but for a negligible chance.
STENCIL = range(-2, 4)  # Six points interpolate a smooth function of the score to about 1e-8.


@dataclass(frozen=True)
class Link:
    """One confounder of a chain. Its law reads the confounder before it, and a score that sums up all earlier ones.

    `nodes` are its values, evenly spaced on some scale. `score` gives the next score from its value and the present
    score. The outcome's mean is `adds` plus `scales` times whatever the later links and the chain's end contribute.
    """

    nodes: Array
    widths: Array | float
    law: Callable[[Array, Array], Any]
    score: Callable[[Array, Array], Array]
    adds: Callable[[Array], Array] = np.zeros_like
    scales: Callable[[Array], Array] = np.ones_like


def reals(centre: float, reach: float, points: int = 81) -> tuple[Array, Array]:
    """Nodes that thin out towards the tails, and their widths."""
    steps = np.linspace(-np.arcsinh(reach), np.arcsinh(reach), points)
    return centre + np.sinh(steps), np.cosh(steps)


def positives(low: float, high: float, points: int = 81) -> tuple[Array, Array]:
    nodes = np.geomspace(low, high, points)
    return nodes, nodes


def shares(points: int = 61) -> tuple[Array, Array]:
    nodes = special.expit(np.linspace(-10, 10, points))
    return nodes, nodes * (1 - nodes)


def integers(count: int) -> tuple[Array, float]:
    return np.arange(float(count)), 1.0


def _interpolate(tables: Array, scores: Array) -> Array:
    """Read `tables[..., node, :]`, which is given on SCORES, at `scores[node]`, by Lagrange's formula."""
    position = np.clip((scores - SCORES[0]) / (SCORES[1] - SCORES[0]), -STENCIL[0], len(SCORES) - 1 - STENCIL[-1])
    below, nodes = position.astype(int), np.arange(len(scores))[:, None]
    return sum(
        tables[..., nodes, below + i] * np.prod([(position - below - j) / (i - j) for j in STENCIL if j != i], axis=0)
        for i in STENCIL
    )


def chain_levels(
    links: Sequence[Link], likelihood: Callable[[Array], Array], outcome: Callable[[Array], Array]
) -> list[float]:
    """The levels of a chain whose last score gives the treatment's `likelihood` and the rest of the `outcome`.

    It works backwards through tables over the last confounder and the score. `evidence` is the expected likelihood,
    `joint` the expected product of likelihood and outcome, and their ratio starts the level that blocks all before.
    """
    evidence = np.tile(likelihood(SCORES), (len(links[-1].nodes), 1))
    joint, levels = evidence * outcome(SCORES), np.broadcast_to(outcome(SCORES), (1, *evidence.shape))
    for link, before in reversed(list(zip(links, [np.zeros(1), *(link.nodes for link in links)], strict=False))):
        z = link.nodes[:, None]
        tables = _interpolate(np.stack([evidence, joint, *levels]), link.score(z, SCORES) + 0 * z * SCORES)
        tables[1] = link.adds(z) * tables[0] + link.scales(z) * tables[1]
        tables[2:] = link.adds(z) + link.scales(z) * tables[2:]
        law = link.law(before[:, None, None], SCORES[:, None])
        weights = (law.pmf if hasattr(law, "pmf") else law.pdf)(link.nodes) * link.widths
        weights = np.broadcast_to(weights / weights.sum(-1, keepdims=True), (len(before), len(SCORES), len(z)))
        evidence, joint, *levels = np.einsum("bsz,tzs->tbs", weights, tables, optimize=True)
        levels = [joint / evidence, *levels]
    return [float(level[0, len(SCORES) // 2]) for level in levels]
