"""A hidden source beside the observed ones: as terms, and on a map of strengths."""

import math
from collections.abc import Mapping
from typing import Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pa_sim.plots.style import (
    INK,
    NEGATIVE,
    NEUTRAL,
    POSITIVE,
    Uncertain,
    axes_for,
    label_rows,
    largest,
    literal,
    signed_colour,
)

GRID = 80


class Effect(Uncertain, Protocol):
    @property
    def label(self) -> str: ...


class Strengths(Protocol):
    @property
    def cf_y(self) -> float: ...
    @property
    def cf_d(self) -> float: ...


class Observed(Strengths, Protocol):
    @property
    def term(self) -> Uncertain: ...


class Hidden(Strengths, Protocol):
    """What the plots read of a `Sensitivity`."""

    @property
    def effect(self) -> Effect: ...
    @property
    def sources(self) -> Mapping[str, Observed]: ...
    @property
    def null(self) -> float: ...
    @property
    def bound(self) -> float: ...
    @property
    def bounds(self) -> tuple[float, float]: ...
    @property
    def robustness_value(self) -> float: ...
    def bound_at(self, cf_y: float, cf_d: float) -> float: ...
    def interval(self) -> tuple[float, float]: ...


def _largest(result: Hidden) -> dict[str, Observed]:
    terms = {name: source.term for name, source in result.sources.items()}
    return {name: result.sources[name] for name in largest(terms)}


def beside_sources(result: Hidden, ax: Axes | None = None) -> Axes:
    """Each source's term, the range of the hidden one's, and the effect with what could be left of it."""
    sources, effect = _largest(result), result.effect
    hidden, last = len(sources), len(sources) + 1.4
    ax = axes_for(ax, 8.0, 2.0 + 0.42 * (last + 1))
    ax.use_sticky_edges = False  # or the hidden source's bar would end on the frame, and look cut off
    for row, source in enumerate(sources.values()):
        ax.barh(row, source.term.value, 0.6, color=signed_colour(source.term.value))
        ax.plot(source.term.interval(), [row, row], color=INK, linewidth=1)
    ax.barh(hidden, 2 * result.bound, 0.6, left=-result.bound, facecolor="white", edgecolor=INK, hatch="////")
    ax.barh(last, effect.value, 0.6, color=NEUTRAL)
    ax.plot(result.interval(), [last, last], color=INK, linewidth=1)
    ax.plot(result.bounds, [last, last], color=INK, linewidth=4, solid_capstyle="butt")
    ax.axvline(0, color=INK, linewidth=0.6)

    names = [*map(literal, sources), "a hidden source", literal(effect.label)]
    strengths = [f"cf_y {each.cf_y:.1%}, cf_d {each.cf_d:.1%}" for each in (*sources.values(), result)]
    label_rows(ax, [*range(hidden + 1), last], names, [*strengths, ""])
    cut = f" (the largest {hidden} of {len(result.sources)})" if hidden < len(result.sources) else ""
    ax.set_title(f"A hidden source beside the observed ones{cut}", fontsize="medium")
    ax.set_xlabel(
        "The thick line is where the hidden source could leave the effect\nThin lines are 95% intervals", size="small"
    )
    return ax


def contours(result: Hidden, ax: Axes | None = None) -> Axes:
    """The bound that lies towards the null value, at each pair of strengths."""
    sources, value, robustness = _largest(result), result.effect.value, result.robustness_value
    ax = axes_for(ax, 6.5, 5.0)
    marks = [(robustness, robustness), (result.cf_d, result.cf_y), *((s.cf_d, s.cf_y) for s in sources.values())]
    across, up = (np.linspace(0, min(1.25 * max(*side, 0.02), 0.99), GRID) for side in zip(*marks, strict=True))
    bounds = np.array([[result.bound_at(cf_y, cf_d) for cf_d in across] for cf_y in up])
    if bounds.any():
        left = value - math.copysign(1, value - result.null) * bounds
        levels = [level for level in MaxNLocator(8).tick_values(left.min(), left.max()) if level != result.null]
        for drawn, colour, width in ((levels, NEUTRAL, 0.7), ([result.null], POSITIVE, 1.8)):
            lines = ax.contour(across, up, left, drawn, colors=colour, linewidths=width, linestyles="solid")
            ax.clabel(lines, fontsize="x-small")
    for name, source in sources.items():
        ax.plot(source.cf_d, source.cf_y, "o", color=NEGATIVE, clip_on=False)
        ax.annotate(literal(name), (source.cf_d, source.cf_y), (5, 4), textcoords="offset points", fontsize="small")
    ax.plot(*marks[0], "D", color=POSITIVE, label=f"robustness value, {robustness:.1%}")
    ax.plot(*marks[1], "s", color=INK, markerfacecolor="white", label="the hidden source")
    ax.legend(fontsize="small", loc="best")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    ax.set_xlabel("cf_d: its strength for the treatment")
    ax.set_ylabel("cf_y: its strength for the outcome")
    ax.set_title(f"What a hidden source could leave of the effect ({literal(result.effect.label)})", fontsize="medium")
    return ax
