"""How much one more, hidden, source could change a result (Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis 2022).

Its term is at most ``|rho| * sqrt(cf_y * cf_d / (1 - cf_d)) * sigma * nu``. Here sigma is the size of the outcome's
residuals, and nu is the size of the weights that give the effect, its Riesz representer.
"""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.optimize import brentq

from pa_sim.errors import Error
from pa_sim.estimation.arms import Arm
from pa_sim.estimation.influence import ScoredLevel, mean_level
from pa_sim.estimation.nuisances.regressions import Nuisances
from pa_sim.learners.units import Units
from pa_sim.results import Displayed, Estimate, FrozenMap, TextTable
from pa_sim.terms import Array, Plan
from pa_sim.text import rounded

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DEFAULT_STRENGTH = 0.03  # as in DoubleML, so that results can be compared
NEARLY_ONE = 1 - 1e-12


def variances(given: Nuisances, arms: Sequence[Arm], target: Arm | None = None) -> tuple[ScoredLevel, ScoredLevel]:
    """The squares of sigma and nu, for one arm's level, or for the difference of two."""
    units, weights = given.units, given.units.weights
    if arms[0].is_dose:
        own = mean_level(given.dose_residuals(arms[0]) ** 2, weights, units)
        ends = [float(given.shares() @ given.seen.points.columns[given.seen.treatment]), *(arm.code for arm in arms)]
        nu = (ends[-1] - ends[-2]) ** 2 / (own.value or math.inf)
        errors = given.regression(arms[0]).errors
        return mean_level(errors**2, weights, units), ScoredLevel(nu, own.scores * (-nu / (own.value or math.inf)))
    errors = np.sum([arm.rows * given.regression(arm).errors for arm in arms], axis=0)
    sigma = mean_level(np.square(errors), weights * sum(arm.rows for arm in arms), units)
    share = 1.0 if target is None else float(np.average(target.rows, weights=weights))
    inverses = [given.inverse_propensity(arm) * (1 if target is None else given.propensity(target)) for arm in arms]
    squares = np.square(sum(arm.rows * inverse for arm, inverse in zip(arms, inverses, strict=True)) / share)
    # This form is not moved, to first order, by errors in the propensity. It can be negative if they are large.
    nu_level = mean_level(2 * sum(inverses) * (given.shares(target) / given.shares()) / share - squares, weights, units)
    nu_level = nu_level if nu_level.value > 0 else mean_level(squares, weights, units)
    if target is not None:  # its share is an estimate too, and nu falls as its square
        nu_level += ScoredLevel(
            0.0, mean_level(target.rows.astype(float), weights, units).scores * (-2 * nu_level.value / share)
        )
    return sigma, nu_level


class Source(NamedTuple):
    """An observed source's `term`, and the strengths that it had when it was blocked."""

    term: Estimate
    cf_y: float
    cf_d: float


@dataclass(frozen=True)
class Exposure:
    """What a result keeps for its sensitivity.

    Attributes
    ----------
    scale
        Sigma times nu.
    covariance
        The covariance of the effect and `scale`.
    strengths
        For each term, its source's `cf_y` and `cf_d`.
    """

    scale: float
    covariance: Array = field(compare=False)
    strengths: tuple[tuple[float, float], ...]

    @classmethod
    def of(
        cls, effect: ScoredLevel, last: tuple[ScoredLevel, ScoredLevel], every: Array, plan: Plan, units: Units
    ) -> "Exposure":
        """`last` are the `variances` with every source blocked, and `every` has their values at each level."""
        sigma, nu = last
        scale = math.sqrt(sigma.value * nu.value)
        slope = (sigma * nu.value + nu * sigma.value) * (0.5 / scale if scale else 0.0)
        shares = units.independent(np.array(np.broadcast_arrays(effect.scores, slope.scores)))
        drops = plan.contrast[:-1] @ np.log(every.clip(min=1e-300)) * [1, -1]
        return cls(scale, shares @ shares.T, tuple((y, d) for y, d in (-np.expm1(-drops.clip(min=0))).tolist()))


@dataclass(frozen=True, repr=False)
class Sensitivity(Displayed):
    """What one more source, which the table does not hold, could do to an effect.

    Attributes
    ----------
    effect
        The estimate without that source.
    cf_y
        The share of the outcome's residual variance that the source explains.
    cf_d
        The share of the weights' mean square that it would account for. For a dose, it is the share of the
        treatment's residual variance that it explains.
    rho
        The correlation between its two effects. With 1, they line up in the worst way.
    null
        The value at which the effect counts as removed.
    sources
        Each observed source's term, `cf_y` and `cf_d`, given the sources before it.
    """

    effect: Estimate
    cf_y: float
    cf_d: float
    rho: float
    null: float
    sources: Mapping[str, Source]
    _exposure: Exposure

    @property
    def bound(self) -> float:
        """The largest size that the hidden source's term could have."""
        return self.bound_at(self.cf_y, self.cf_d)

    def bound_at(self, cf_y: float, cf_d: float) -> float:
        """`bound`, at other strengths."""
        return abs(self.rho) * math.sqrt(cf_y * cf_d / (1 - min(cf_d, NEARLY_ONE))) * self._exposure.scale

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the greatest that the effect could then be."""
        return self.effect.value - self.bound, self.effect.value + self.bound

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """`bounds`, widened by their sampling error. With no hidden source, it is the effect's own interval."""
        return self._interval(self.bound, level)

    def _interval(self, bound: float, level: float) -> tuple[float, float]:
        value, covariance, ends = self.effect.value, self._exposure.covariance, []
        for sign, end in zip((-1, 1), self.effect.interval(level), strict=True):
            slope = sign * bound / (self._exposure.scale or 1.0)
            added = 2 * slope * covariance[0, 1] + slope**2 * covariance[1, 1]
            growth = math.sqrt(max(1 + added / self.effect.se**2, 0)) if self.effect.se else 1.0
            ends.append(value + sign * bound + (end - value) * growth)
        return ends[0], ends[1]

    @property
    def robustness_value(self) -> float:
        """The least strength, as `cf_y` and `cf_d` alike, at which a hidden source could remove the effect."""
        return self._least_strength(None)

    @property
    def interval_robustness_value(self) -> float:
        """The least strength at which the 95% interval reaches `null`."""
        return self._least_strength(0.95)

    def _least_strength(self, level: float | None) -> float:
        def room(strength: float) -> float:
            bound, value = self.bound_at(strength, strength), self.effect.value
            low, high = (value - bound, value + bound) if level is None else self._interval(bound, level)
            return max(low - self.null, self.null - high)

        return 0.0 if room(0) <= 0 else 1.0 if room(NEARLY_ONE) > 0 else float(brentq(room, 0, NEARLY_ONE))

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        names = ("cf_y", "cf_d", "rho", "null", "bound", "robustness_value", "interval_robustness_value")
        return {
            "effect": self.effect.value,
            **{name: getattr(self, name) for name in names},
            "bounds": list(self.bounds),
            "interval": list(self.interval()),
            "sources": {name: {**source._asdict(), "term": source.term.value} for name, source in self.sources.items()},
        }

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the hidden source's possible term beside the observed sources' terms and the effect."""
        from pa_sim.plots.sensitivity import beside_sources

        return beside_sources(self, ax)

    def plot_contours(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the effect that could be left at each pair of strengths, with the observed sources as points."""
        from pa_sim.plots.sensitivity import contours

        return contours(self, ax)

    def tables(self) -> Sequence[TextTable]:
        def shown(*values: float) -> str:
            return ", ".join(rounded(value, self.effect.se) for value in values)

        rows = [[name, shown(s.term.value), f"{s.cf_y:.1%}", f"{s.cf_d:.1%}"] for name, s in self.sources.items()]
        rows.append(["a hidden source, at most", f"±{shown(self.bound)}", f"{self.cf_y:.1%}", f"{self.cf_d:.1%}"])
        notes = [
            f"With it, the effect lies in [{shown(*self.bounds)}], and its 95% confidence interval is "
            f"[{shown(*self.interval())}].",
            f"Robustness value {self.robustness_value:.1%}: a source that strong in both could bring the effect to "
            f"{self.null:g}. At {self.interval_robustness_value:.1%}, the interval reaches {self.null:g}.",
        ]
        title = f"Sensitivity to a hidden source: {self.effect.label} = {shown(self.effect.value)}"
        return [TextTable(title, ["", "term", "cf_y", "cf_d"], rows, notes)]


class Sensitive:
    """Gives a result from a table its `sensitivity`. `_exposure` is a reason, where there is none."""

    _exposure: Exposure | str

    def _at_stake(self) -> tuple[Estimate, Mapping[str, Estimate]]:
        """The effect that a hidden source would change, and the observed sources' terms."""
        raise NotImplementedError

    def sensitivity(
        self, cf_y: float = DEFAULT_STRENGTH, cf_d: float = DEFAULT_STRENGTH, *, rho: float = 1.0, null: float = 0.0
    ) -> Sensitivity:
        """How large the term of one more, hidden, source could be, and how strong it must be to remove the effect.

        The arguments are the attributes of `Sensitivity`. Nothing is fitted again.
        """
        if isinstance(self._exposure, str):
            raise Error(self._exposure)
        for name, value, allowed, words in (
            ("cf_y", cf_y, lambda v: 0 <= v <= 1, "a share from 0 to 1, such as 0.03"),
            ("cf_d", cf_d, lambda v: 0 <= v < 1, "a share from 0 to under 1, such as 0.03"),
            ("rho", rho, lambda v: -1 <= v <= 1, "a correlation, from -1 to 1"),
            ("null", null, math.isfinite, "a finite number"),
        ):
            if not (isinstance(value, numbers.Real) and allowed(value)):
                raise Error(f"{name} must be {words}, not {value!r}.")
        effect, terms = self._at_stake()
        pairs = zip(terms.items(), self._exposure.strengths, strict=True)
        sources = FrozenMap({name: Source(term, *strengths) for (name, term), strengths in pairs})
        return Sensitivity(effect, float(cf_y), float(cf_d), float(rho), float(null), sources, self._exposure)
