"""Estimates with their influence functions, which add up like the estimates do, and the intervals that follow."""

import math
import uuid
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import special

from pa_sim.learners.curves import Indices
from pa_sim.learners.fit import is_binary
from pa_sim.learners.units import MOST_CELLS_IN_BATCH, Units
from pa_sim.results import Decomposition, Estimate
from pa_sim.results.estimate import Errors
from pa_sim.terms import Array, Plan, assemble

MOST_OWN_SHARE = 0.9  # one draw that makes up a whole mean has no deviation to scale up
LEAST_SKEWNESS = 1.5  # of an outcome whose noise is modelled: an exponential has 2, and normal noise never reaches it
LEAST_BINARY_VARIANCE = 1e-12  # any that is not 0 gives Wilson's interval for an arm without events
SCORING_STEPS = 4  # of Fisher's, for one slope: enough to settle it to two digits


@dataclass(frozen=True)
class ScoredLevel:
    """An estimate, and what its error is made of.

    Attributes
    ----------
    scores
        Each row's share of the sampling error.
    biases
        What the estimate would be off by, if some unknown that the data leave open were one standard deviation from
        its guess. Levels that name the same unknown share it, so it can cancel in their difference.
    slopes
        The estimate's derivative by each row's outcome.
    coordinates
        The same error in a few numbers, set by `in_coordinates`. A result keeps these, to combine its estimates.
    """

    value: float
    scores: Array | float = 0.0
    biases: Mapping[Hashable, Array] = field(default_factory=dict)
    slopes: Array | float = 0.0
    coordinates: Array | float = 0.0

    def __add__(self, other: "ScoredLevel") -> "ScoredLevel":
        both = {key: bias + self.biases[key] for key, bias in other.biases.items() if key in self.biases}
        biases = {**self.biases, **other.biases, **both}
        slopes, coordinates = self.slopes + other.slopes, self.coordinates + other.coordinates
        return ScoredLevel(self.value + other.value, self.scores + other.scores, biases, slopes, coordinates)

    def __mul__(self, factor: float) -> "ScoredLevel":
        biases = {key: bias * factor for key, bias in self.biases.items()}
        return ScoredLevel(
            self.value * factor, self.scores * factor, biases, self.slopes * factor, self.coordinates * factor
        )

    def __sub__(self, other: "ScoredLevel") -> "ScoredLevel":
        return self + other * -1.0

    def allowing(self, unknown: Hashable, size: float) -> "ScoredLevel":
        """With a bias whose standard deviation is `size`."""
        return self + ScoredLevel(0.0, biases={unknown: np.array([size])}) if size else self


def in_coordinates(levels: Sequence[ScoredLevel], units: Units) -> list[ScoredLevel]:
    """The levels, with `coordinates` whose dot products are their covariances."""
    rows, count = np.arange(len(units.weights)), len(levels)
    scores = [np.broadcast_to(level.scores, rows.shape) for level in levels]
    runs = np.array_split(rows, len(rows) * count // MOST_CELLS_IN_BATCH + 1)
    covariance = units.covariance((run, np.column_stack([own[run] for own in scores])) for run in runs)
    sharing = defaultdict[Hashable, list[int]](list)
    for place, level in enumerate(levels):
        for unknown in level.biases:
            sharing[unknown].append(place)
    for unknown, places in sharing.items():
        biases = np.array([levels[place].biases[unknown] for place in places])
        covariance[np.ix_(places, places)] += biases @ biases.T
    variances, axes = np.linalg.eigh(covariance)
    roots = axes * np.sqrt(variances.clip(min=0))
    # A level that occurs twice must cancel exactly, so it gets one row of the roots.
    first = {id(level): root for level, root in zip(levels, roots, strict=True)}
    return [replace(level, coordinates=first[id(level)]) for level in levels]


def mean_level(values: Array, weights: Array, units: Units) -> ScoredLevel:
    """The weighted mean of `values`. Each draw pulls the mean towards itself, and its share is scaled up for that."""
    shares = weights / weights.sum()
    mean = float(shares @ values)
    return ScoredLevel(mean, shares * (values - mean) / np.sqrt(1 - units.own_shares(shares).clip(max=MOST_OWN_SHARE)))


def mean_outcome(y: Array, weights: Array, units: Units) -> ScoredLevel:
    """`mean_level` of the outcome itself, or of its residuals."""
    return replace(mean_level(y, weights, units), slopes=weights / weights.sum())


@dataclass(frozen=True)
class ResidualMoments:
    """How far each row's squared and cubed residual falls short of what rows like it lead one to expect.

    When costs are skewed or events rare, the rows with the most weight often show no large residual at all. Errors
    from their own residuals are then too small, just when the estimate is furthest off. Both are in units of `scale`.
    """

    squares: Array
    cubes: Array
    scale: float
    binary: bool

    @classmethod
    def of(cls, y: Array, means: Array, arms: Indices, weights: Array) -> "ResidualMoments | None":
        """For a binary or a skewed outcome, from its held-out `means`. Rows with no weight are not used.

        The spread of skewed noise is taken to be log-linear in the normal score of the mean, and to differ by arm.
        """
        scale = float(np.average(np.abs(y - means), weights=weights))
        if not np.ptp(y) or not (scale := scale or float(np.ptp(y) * is_binary(y))):
            return None
        errors, standard = (y - means) / scale, (y - y.mean()) / y.std()
        if is_binary(y):
            chances, step = (means - y.min()) / np.ptp(y), np.ptp(y) / scale
            variances = (chances * (1 - chances)).clip(min=LEAST_BINARY_VARIANCE) * step**2
            return cls(variances - errors**2, variances * (1 - 2 * chances) * step - errors**3, scale, binary=True)
        if abs(np.mean(standard**2 * standard)) < LEAST_SKEWNESS:
            return None

        def in_arm(values: Array) -> Array:
            return np.asarray(np.bincount(arms, weights * values) / (np.bincount(arms, weights) + 1e-300))[arms]

        _, rank, ties = np.unique(means, return_inverse=True, return_counts=True)
        place = special.ndtri((ties.cumsum() - ties / 2) / len(y))[rank]
        place, spread = place - in_arm(place), in_arm(np.abs(errors))
        for _ in range(SCORING_STEPS):
            slope = (weights * place) @ (np.abs(errors) / (spread + 1e-9)) / (weights @ place**2 + 1e-9)
            spread = spread * np.exp(place * np.clip(slope, -0.5, 0.5))
            spread = spread * in_arm(np.abs(errors) / (spread + 1e-9))
        # A rare count is huge beside the spread of a row with a low mean, and says little of the other rows' tails.
        ratios = errors / (spread + 1e-9)
        second, third = (
            np.average(ratios**power, weights=weights * (spread + 1e-9) ** (power / 2)) for power in (2, 3)
        )
        return cls(second * spread**2 - errors**2, third * spread**3 - errors**3, scale, binary=False)

    def unseen(self, slopes: Array | float, units: Units) -> tuple[float, float]:
        """What to add to the variance and the third moment of ``slopes @ y``, if its own rows show too little."""
        each = units.per_unit(np.asarray(slopes))
        variance = float(np.sum(slopes * each * self.squares))
        return (variance, float(np.sum(slopes * each * each * self.cubes))) if variance > 0 else (0.0, 0.0)


@dataclass(frozen=True, repr=False)
class SkewedEstimate(Estimate):
    """An estimate whose sampling distribution has some `skewness`, as the mean of costs or of rare events does.

    Such an estimate is low just when its standard error is. For a `binary` outcome the interval is Wilson's, which
    lets the variance grow with the true value. With a long tail, one large outcome can also carry the estimate too
    far, so the near arm keeps its length, and the far arm grows half as much.

    >>> [round(end, 2) for end in SkewedEstimate(4.0, 2.0, skewness=0.5, binary=True).interval()]  # four events
    [1.56, 10.29]
    """

    skewness: float = 0.0
    binary: bool = False

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The two-sided confidence interval at `level`."""
        z, t = (Estimate(0.0, 1.0, df=df).interval(level)[1] for df in (math.inf, self.df))
        shift = self.skewness * z / 2
        below, above = (-shift, shift) if self.binary else (max(-shift, 0) / 2, max(shift, 0) / 2)
        return (
            self.value - self.se * t * (below + math.hypot(1, below)),
            self.value + self.se * t * (above + math.hypot(1, above)),
        )


@dataclass(frozen=True)
class Reporter:
    """Turns the levels of one call into estimates. `details` are fields of them all, and `df` is the most they get."""

    units: Units
    noise: ResidualMoments | None
    df: float
    details: Mapping[str, Any]
    call: Hashable = field(default_factory=uuid.uuid4)

    def estimate(self, level: ScoredLevel, label: str = "estimate") -> Estimate:
        """The degrees of freedom are Satterthwaite's: about the number of draws that the variance really rests on."""
        biases = np.concatenate([np.zeros(1), *level.biases.values()])
        # Fourth powers would overflow or vanish in some units of the outcome.
        typical = 0.0 if self.noise is None else np.abs(level.slopes).max() * self.noise.scale
        if not (size := float(max(np.abs(level.scores).max(), np.abs(biases).max(), typical))):
            return Estimate(level.value, label=label, **self.details)
        variance, cubes, fourths = self.units.power_sums(np.broadcast_to(level.scores / size, self.units.weights.shape))
        variance += float((biases / size) @ (biases / size))
        binary = self.noise is not None and self.noise.binary
        if self.noise is not None:
            unseen, unseen_cubes = self.noise.unseen(level.slopes * (self.noise.scale / size), self.units)
            variance, cubes = variance + unseen, cubes + unseen_cubes
        # A binary outcome's variance follows from its mean, which Wilson's interval allows for. Clusters' does not.
        known = not fourths or (binary and self.units.clusters is None)
        se, length = size * math.sqrt(variance), float(np.linalg.norm(level.coordinates))
        return SkewedEstimate(
            level.value,
            se,
            errors=Errors(self.call, {0: np.asarray(level.coordinates) * (se / length)}) if length else None,
            df=self.df if known else min(self.df, 3 * variance**2 / fourths),
            label=label,
            skewness=cubes / variance**1.5 if cubes else 0.0,
            binary=binary and self.units.clusters is None,
            **self.details,
        )

    def decompose(self, plan: Plan, levels: Sequence[ScoredLevel], title: str, ends: tuple[str, str]) -> Decomposition:
        """The terms of `plan`, from its `levels`. `ends` labels the first and the last."""
        orders, values = len(plan.contrasts), [level.value for level in levels]
        spreads = (plan.contrasts @ values).std(axis=0, ddof=orders > 1) / math.sqrt(orders)
        sampled = replace(self, df=min(self.df, orders - 1 or math.inf))
        terms = (
            sum((levels[k] * row[k] for k in np.flatnonzero(row).tolist()), ScoredLevel(0.0))
            for row in plan.contrast[:-1]
        )
        estimates = [sampled.estimate(term.allowing("orders", sd)) for term, sd in zip(terms, spreads, strict=True)]
        shown = [levels[0] - levels[-1], *(levels if plan.stepwise else (levels[0], levels[-1]))]
        return assemble(plan, [*estimates, *map(self.estimate, shown)], title=title, ends=ends)
