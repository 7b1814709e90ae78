"""Where a column's values can lie, and the link that keeps a mechanism there."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from pa_sim.fitting.mechanisms.bijections import Bijection, Bounded, Power
from pa_sim.fitting.mechanisms.predictors import constant
from pa_sim.fitting.mechanisms.regressions import probes, projection
from pa_sim.fitting.mechanisms.training import Training
from pa_sim.terms import Array

MOST_HEAPS = 2  # each atom inside the range doubles the work of drawing a value
# A value is an atom if it holds this share of the rows and is several times as common as those next to it. At an end
# of the range, as with a top code, a smaller share will do.
HEAP_SHARE, END_SHARE, TIMES_AS_COMMON, FEWEST_ON_ATOM = 0.05, 0.005, 3, 5
FEWEST_AT_CEILING = 10  # rows in the last twentieth. A tail that went on would put several beyond.
MOST_ROWS_TO_COMPARE = 4000  # links that this many rows can't tell apart give nearly the same mechanism
CLEARLY_BETTER = 2.0  # standard errors of log likelihood, by which a bent link must beat the straight one
POWERS = ((1.0, 2.0), (0.1, 2.0), (0.02, 3.0))  # the straight part's width, in median distances, and the power beyond
MOST_LEAK = 1e-3  # of a straight link's mass may lie beyond a bound, where it is pressed against that bound


@dataclass(frozen=True)
class Support:
    """Sorted `atoms`, and between `bounds` the other values, which are `step` apart as recorded."""

    atoms: tuple[float, ...]
    bounds: tuple[float, float]
    whole: bool
    step: float

    @property
    def kind(self) -> str:
        low, high = self.bounds
        if self.atoms:
            return "zero-heavy" if self.atoms == (0,) else f"heaped at {', '.join(f'{atom:g}' for atom in self.atoms)}"
        return "whole" if self.whole else "bounded" if high < math.inf else "positive" if low == 0 else "continuous"

    def dithered(self, y: Array, rng: np.random.Generator) -> Array:
        """`y` with each value spread over the cell that it was rounded from, so that none are tied."""
        room = np.minimum(y - self.bounds[0], self.bounds[1] - y).clip(max=self.step / 2)
        return np.asarray(y + room * rng.uniform(-1, 1, len(y)))


def find_support(training: Training, y: Array) -> Support:
    values, places = np.unique(y, return_inverse=True)
    shares, whole = np.bincount(places, training.weights) / training.size, bool((values == values.round()).all())
    beside = np.maximum(np.append(shares[1:], 0), np.append(0, shares[:-1]))
    raised = (shares > TIMES_AS_COMMON * beside) & (shares * training.size >= FEWEST_ON_ATOM)
    heaps = [place for place in np.argsort(-shares)[: MOST_HEAPS + 2] if 0 < place < len(values) - 1]
    atoms = [place for place in heaps if raised[place] and shares[place] >= HEAP_SHARE][:MOST_HEAPS]
    at_low, at_high = (shares[end] >= END_SHARE and raised[end] for end in (0, -1))
    ceiling = _ceiling(training, y)
    at_low = at_low or (values[0] == 0 and (shares[0] >= HEAP_SHARE or not whole))
    at_high = at_high or (values[-1] == ceiling and not whole)
    half = 0.5 * whole
    low = values[0] + half if at_low else -math.inf if values[0] < 0 else min(values[0], 1) * whole - half
    high = values[-1] - half if at_high else ceiling + half
    atoms = sorted([*atoms, *[0] * bool(at_low), *[len(values) - 1] * bool(at_high)])
    step = 1.0 if whole else float(np.diff(values).min())
    return Support(tuple(values[atoms].tolist()), (float(low), float(high)), whole, step)


def _ceiling(training: Training, y: Array) -> float:
    """1 for a share. A higher power of ten, as for a percentage, only if the rows crowd up to it and none pass it."""
    if y.min() < 0 or y.max() <= 1:
        return math.inf if y.min() < 0 else 1.0
    power = 10.0 ** math.ceil(math.log10(y.max()))
    return power if training.units.count(y > 0.95 * power) >= FEWEST_AT_CEILING else math.inf


def choose_link(training: Training, y: Array, support: Support) -> Bijection | None:
    """The straight link, unless it leaks out of the support or a bent one has a clearly higher likelihood."""
    links = _candidates(y, *support.bounds)
    if len(links) == 1 or (links[0] is None and not training.parents):
        return links[0]
    kept = np.zeros(len(y), dtype=bool)
    kept[:: len(y) // MOST_ROWS_TO_COMPARE + 1] = True
    training, y = training.where(kept), y[kept]
    sketch = _Sketch(training)
    straight, leak = sketch.log_likelihoods(y, links[0], support.bounds)
    gains = [sketch.log_likelihoods(y, link, support.bounds)[0] - straight for link in links[1:]]
    best = int(np.argmax([training.mean(gain) for gain in gains]))
    gain = training.mean(gains[best])
    clear = gain > CLEARLY_BETTER * np.linalg.norm(training.influence(gains[best] - gain))
    return links[best + 1] if clear or leak > MOST_LEAK else links[0]


def _candidates(y: Array, low: float, high: float) -> list[Bijection | None]:
    """The straightest first. The last with bounds is all but the log, or the logit."""
    if math.isinf(low) and math.isinf(high):
        centres = [np.median(y), *[0.0] * bool(0.05 < (y < 0).mean() < 0.95)]
        bends = [
            (centre, share * np.median(np.abs(y - centre)), power) for centre in centres for share, power in POWERS
        ]
        return [None, *(Power(*map(constant, bend)) for bend in bends)]
    distances = np.minimum(y - low, high - y)
    widths = [distances.min() / 5, *np.quantile(distances, [0.15, 0.6]), 10 * distances.max()]
    return [Bounded(constant(low), constant(high), constant(width)) for width in widths]


class _Sketch:
    """A quick fit of a mean, a spread and a shape, by least squares on the learner's first basis."""

    def __init__(self, training: Training) -> None:
        self.training = training
        self.means = projection(training)
        self.spreads = projection(training, np.vstack([np.ones((1, len(training))), probes(training)]))

    def log_likelihoods(self, y: Array, link: Bijection | None, bounds: tuple[float, float]) -> tuple[Array, float]:
        """Each row's, and the share of the latent value's mass that lies beyond `bounds`."""
        latent = y if link is None else link.inverse(constant(y)).numpy()
        log_slope = 0.0 if link is None else link.log_slope(constant(latent), constant(y)).numpy()
        mean = latent.mean() + self.means(latent - latent.mean())
        sizes = np.abs(latent - mean) + 1e-9 * latent.std()
        spread = np.exp(self.spreads(np.log(sizes + 0.2 * np.median(sizes))))
        residuals, scores = (latent - mean) / spread, np.linspace(-2.4, 2.4, 9)
        edges = np.quantile(residuals, special.ndtr(scores))
        slopes = np.diff(scores) / np.diff(edges).clip(min=1e-12)

        def normal(values: Array) -> tuple[Array, Array]:
            piece = edges[1:-1].searchsorted(values)
            return scores[piece] + slopes[piece] * (values - edges[piece]), slopes[piece]

        noise, slope = normal(residuals)
        under, over = (special.ndtr(normal((bound - mean) / spread)[0]) for bound in bounds)
        # Huber's loss for the square, since the real fit gives the tails slopes of their own.
        return np.log(slope / spread) - special.huber(3.0, noise) - log_slope, self.training.mean(under + 1 - over)
