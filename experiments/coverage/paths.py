"""How often the 95% intervals of direct, indirect and front-door effects hold the truth, and those from clusters.

python -m experiments.coverage.paths [DESIGN ...] [--tables 1000] [--seed 2000]

Each design is a function of its noise and of any values that are set, so its truths are means of counterfactuals.
"""

import argparse
import warnings
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

import pa_sim as pa
from experiments.coverage.scoring import score

ROWS, ROWS_FOR_TRUTH = 1000, 2_000_000
FRONT_DOOR = "Z -> {X M Y}; X -> M -> Y; X <-> Y"


def curved(noise, x=None, m=None):
    """A continuous mediator, whose effect bends and depends on the treatment."""
    z, w = noise[0], np.exp(noise[1] / 2)
    x = 1.0 * (ndtr(noise[2]) < expit(0.6 * z + 0.5 * w - 0.6)) if x is None else x
    m = 0.7 * x + np.sin(z) + 0.3 * w + noise[3] if m is None else m
    return {"Z": z, "W": w, "X": x, "M": m, "Y": x + z * w / 2 + (0.6 + 0.4 * x) * m + np.cos(m) + noise[4]}


def binary(noise, x=None, m=None):
    """The mediator and the outcome are binary."""
    z, w = noise[0], 1.0 * (noise[1] > 0.3)
    x = 1.0 * (ndtr(noise[2]) < expit(0.7 * z - 0.6 * w)) if x is None else x
    m = 1.0 * (ndtr(noise[3]) < expit(1.2 * x + 0.5 * z - 0.6)) if m is None else m
    return {"Z": z, "W": w, "X": x, "M": m, "Y": 1.0 * (ndtr(noise[4]) < expit(0.5 * x + m + 0.4 * z**2 + w * m - 1.5))}


def dose(noise, x=None, m=None, wave=0.0):
    """A `wave` of 0.3 in the dose's effect is about as large as 1,000 rows can miss."""
    z, w = noise[:2]
    x = 0.5 + 0.4 * z + noise[2] if x is None else x
    m = 0.8 * x + 0.5 * w + noise[3] if m is None else m
    y = x + wave * np.sin(2 * x) + z + w + (1 + x / 2) * m + m**2 / 4 + noise[4]
    return {"Z": z, "W": w, "X": x, "M": m, "Y": y}


def saturating(noise, x=None, m=None):
    """A skewed dose whose effects level off."""
    z, w = noise[0], 1.0 * (noise[1] > 0)
    x = np.exp(0.25 * z + 0.2 * w + 0.6 * noise[2]) - 0.7 if x is None else x
    m = np.log(x + 1) + 0.4 * z + 0.8 * noise[3] if m is None else m
    y = 3 * (x + 0.7) / (x + 1.5) + np.tanh(z) + w * (1 + m / 2) + m + noise[4]
    return {"Z": z, "W": w, "X": x, "M": m, "Y": y}


def bounded(noise, x=None, m=None):
    """A dose within limits, which works once it passes a soft threshold."""
    z, w = noise[0], np.abs(noise[1])
    x = 2.4 * ndtr(0.4 * z - 0.3 * w + 0.9 * noise[2]) - 0.5 if x is None else x
    m = np.sqrt(x + 1) + 0.3 * z * w + 0.7 * noise[3] if m is None else m
    y = 1.5 * expit(4 * x - 2) + 0.5 * z + np.sqrt(w) + m * (0.8 + 0.2 * x) + noise[4]
    return {"Z": z, "W": w, "X": x, "M": m, "Y": y}


def peaked(noise, x=None, m=None):
    """A dose that helps and then harms, with noise that grows with it. Nothing was tuned on it."""
    z, w = noise[0], ndtr(noise[1])
    x = np.logaddexp(0, 0.6 + 0.5 * z - w + 1.2 * noise[2]) * 1.1 - 0.4 if x is None else x
    m = 0.9 * np.tanh(x) + w * z + 0.9 * noise[3] if m is None else m
    y = 2.5 * (x + 0.4) * np.exp(-0.7 * x) + 0.4 * np.abs(z) + w + np.logaddexp(0, 1.5 * m)
    return {"Z": z, "W": w, "X": x, "M": m, "Y": y + np.sqrt(0.7 + 0.4 * x) * noise[4]}


def response(noise, x=None, m=None):
    """A dose whose mediator and outcome are binary. Nothing was tuned on it."""
    z, w = noise[0], 1.0 * (noise[1] > -0.4)
    x = 0.3 + 0.35 * z + 0.3 * w + 0.8 * noise[2] if x is None else x
    m = 1.0 * (0.7 * x + 0.3 * z + noise[3] > 0.5) if m is None else m
    risk = expit(1.2 * np.arctan(x) + 1.1 * m + 0.5 * z * w - 0.4 * w - 1)
    return {"Z": z, "W": w, "X": x, "M": m, "Y": 1.0 * (ndtr(noise[4]) < risk)}


def door(noise, x=None, m=None, kind="binary"):
    z, hidden = noise[:2]
    own = 0.7 * hidden + 0.4 * z + noise[2]
    x = (0.5 + own if kind == "dose" else 1.0 * (own > 0)) if x is None else x
    m = 0.8 * x + 0.5 * np.tanh(z) + noise[3] if m is None else m
    m = 1.0 * (m > 0.4) if kind == "events" else m
    y = m + np.sin(m) + (1.5 + 0.3 * m) * hidden + 0.5 * z + noise[4]
    return {"Z": z, "X": x, "M": m, "Y": 1.0 * (y > 1) if kind == "events" else y}


def draw(design, seed, clusters=None):
    """Rows of a cluster share W, half of their other noise's variance, and nearly all of the treatment's."""
    rng = np.random.default_rng(seed)
    noise, school = rng.normal(size=(5, ROWS)), np.arange(ROWS) % (clusters or ROWS)
    shared = np.array([0.5, 1, 0.9, 0.5, 0.5])[:, None] * bool(clusters)
    noise = np.sqrt(1 - shared) * noise + np.sqrt(shared) * rng.normal(size=(5, ROWS))[:, school]
    return pd.DataFrame(design(noise)).assign(school=school)


def truths(design):
    noise = np.random.default_rng(10**6).normal(size=(5, ROWS_FOR_TRUTH))
    untreated, treated = design(noise, 0.0), design(noise, 1.0)
    zero, crossed, one = (world["Y"].mean() for world in (untreated, design(noise, 1.0, untreated["M"]), treated))
    if "W" not in treated:
        return {"causal": one - zero, "do": one}
    return {"causal": one - zero, "direct": crossed - zero, "indirect": one - crossed}


def estimate(table):
    options = {"confounders": [["Z", "W"]], "mediators": ["M"]} if "W" in table else {"diagram": FRONT_DOOR}
    cluster = "school" if table["school"].duplicated().any() else None
    with warnings.catch_warnings(action="ignore"):
        whole = pa.total_variation_from_data(table, "X", "Y", 0, 1, cluster=cluster, **options)
    return (
        (whole.causal, whole.direct, whole.indirect) if "W" in table else (whole.causal, whole.spurious_x1.levels[-1])
    )


DESIGNS = {
    "curved": (curved, None),
    "binary": (binary, None),
    "dose": (dose, None),
    "dose-wave": (partial(dose, wave=0.3), None),
    "dose-saturating": (saturating, None),
    "dose-bounded": (bounded, None),
    "dose-peaked": (peaked, None),
    "dose-binary": (response, None),
    "clusters": (curved, 50),
    "door": (door, None),
    "door-binary": (partial(door, kind="events"), None),
    "door-dose": (partial(door, kind="dose"), None),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("designs", nargs="*", metavar="DESIGN", help=", ".join(DESIGNS))
    parser.add_argument("--tables", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=2000, help="the first table's; lower ones were used in tuning")
    options = parser.parse_args()
    for name in options.designs or DESIGNS:
        design, clusters = DESIGNS[name]
        seeds = range(options.seed, options.seed + options.tables)
        score(name, (draw(design, seed, clusters) for seed in seeds), estimate, truths(design))


if __name__ == "__main__":
    main()
