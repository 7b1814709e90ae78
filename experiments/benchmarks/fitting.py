"""`pa.fit` beside DoWhy's `gcm` with automatic mechanisms: counterfactual error, and CPU time.

python -m experiments.benchmarks.fitting [errors | effect | scaling] [--only NAME] [--tables N]
"""

import argparse
import warnings
from functools import partial

import networkx as nx
import numpy as np
import pandas as pd
from scipy import special, stats

import pa_sim as pa
from experiments.benchmarks.timing import CPU, duration, heading, row, timed
from experiments.papers.fitted_tables import BASELINE
from pa_sim.fitting.fit import DRAWS

ROWS, UNITS, TABLES, REFITS = 2000, 300, 3, 20
GRAPH = nx.DiGraph([("Z", "X"), ("Z", "Y"), ("X", "Y")])

# Y from X, Z and standard normal noise.
ADDITIVE = {
    "Linear": lambda x, z, u: x - 0.7 * z + u,
    "Linear, skewed noise": lambda x, z, u: x - 0.7 * z + stats.expon.ppf(special.ndtr(u)),
    "Curves": lambda x, z, u: 2 * np.tanh(x) + np.sin(2 * z) + 0.5 * u,
    "Interaction": lambda x, z, u: x * z + 0.3 * x**2 + 0.7 * u,
    "Step": lambda x, z, u: 2 * (x > 0.5) + np.abs(z) + 0.5 * u,
}
NOT_ADDITIVE = {
    "Varying spread": lambda x, z, u: x + np.sin(z) + np.exp(0.4 * x) * u,
    "Lognormal": lambda x, z, u: np.exp(0.4 * x + 0.2 * z + 0.5 * u),
    "Gamma": lambda x, z, u: stats.gamma.ppf(special.ndtr(u), 2) * np.log1p(np.exp(x + 0.5 * z)),
    "Share": lambda x, z, u: special.expit(x - 0.5 * z + u),
    "Cubed": lambda x, z, u: (0.5 * x + 0.3 * z + 0.5 * u) ** 3,
    "Zero-heavy": lambda x, z, u: np.maximum(x + 0.5 * z + u, 0),
}


def table(mechanism, rows, rng):
    """The rows, and what Y would have been had X been larger by 1."""
    z, u = rng.normal(size=(2, rows))
    x = 0.6 * z + 0.8 * rng.normal(size=rows)
    y, truth = mechanism(x, z, u), mechanism(x + 1, z, u)
    if (zero := y == 0).any():  # a zero leaves the noise uncertain, so the truth is a mean
        grid = special.ndtri(np.arange(0.001, 1, 0.002))[:, None]
        agrees = mechanism(x[zero], z[zero], grid) == 0
        truth[zero] = (agrees * mechanism(x[zero] + 1, z[zero], grid)).sum(0) / agrees.sum(0).clip(min=1)
    return pd.DataFrame({"Z": z, "X": x, "Y": y}), truth


def fit_own(data, graph=GRAPH):
    return pa.fit(data, graph)


def fit_gcm(data, graph=GRAPH):
    from dowhy import gcm

    gcm.config.disable_progress_bars()
    gcm.config.set_default_n_jobs(1)
    gcm.util.general.set_random_seed(0)
    model = gcm.InvertibleStructuralCausalModel(graph.copy())
    gcm.auto.assign_causal_mechanisms(model, data)
    gcm.fit(model, data)
    return model


def errors(only="", tables=TABLES):
    from dowhy import gcm

    warm = table(ADDITIVE["Linear"], 200, np.random.default_rng(0))[0]
    pa.fit(warm, GRAPH), fit_gcm(warm)
    shift = {"X": lambda v: v["X"] + 1}
    for title, mechanisms in (("Additive noise", ADDITIVE), ("Other noise", NOT_ADDITIVE)):
        heading(title, "Error, pa.fit", "Error, gcm", "Ratio", "Fit, pa.fit", "Fit, gcm")
        for name, mechanism in mechanisms.items():
            if only not in name:
                continue
            found = []
            for seed in range(tables):
                rng = np.random.default_rng(seed)
                data, (units, truth) = table(mechanism, ROWS, rng)[0], table(mechanism, UNITS, rng)
                fitted, ours = timed(partial(fit_own, data), CPU)
                model, theirs = timed(partial(fit_gcm, data), CPU)
                own = pa.expect(fitted.point, "Y", given=units, do=shift, seed=0, tol=0.02).to_frame()["value"]
                other = gcm.counterfactual_samples(model, {"X": lambda x: x + 1}, observed_data=units)["Y"]
                found.append([np.mean((own - truth) ** 2), np.mean((other - truth) ** 2), ours, theirs])
            own, other, ours, theirs = np.mean(found, 0)
            row(
                name,
                f"{own**0.5:.3f}",
                f"{other**0.5:.3f}",
                f"{(own / other) ** 0.5:.2f}",
                *map(duration, (ours, theirs)),
            )


def effect():
    """E[Y | do(X = 1)] - E[Y | do(X = 0)] with a 95% interval, from 500 draws and from gcm's default of 20 refits."""
    from causaldata import nhefs_complete
    from dowhy import gcm

    def ask(fitted):
        return pa.expect(fitted, lambda v: v.do({"X": 1})["Y"] - v.do({"X": 0})["Y"], seed=0).interval()

    def bootstrap(model, data):
        arms = {"interventions_alternative": {"X": lambda x: 1}, "interventions_reference": {"X": lambda x: 0}}
        query = gcm.fit_and_compute(
            gcm.average_causal_effect, model, data, target_node="Y", num_samples_to_draw=len(data), **arms
        )
        return gcm.confidence_intervals(query, num_bootstrap_resamples=REFITS)[1].ravel()

    tables = {
        name: (table((ADDITIVE | NOT_ADDITIVE)[name], ROWS, np.random.default_rng(0))[0], GRAPH)
        for name in ("Linear", "Curves", "Varying spread")
    }
    real = nhefs_complete.load_pandas().data[[*BASELINE, "qsmk", "wt82_71"]].astype(float)
    edges = [*((name, child) for name in BASELINE for child in "XY"), ("X", "Y")]
    tables["NHEFS"] = real.set_axis([*BASELINE, "X", "Y"], axis=1), nx.DiGraph(edges)
    warm = table(ADDITIVE["Linear"], 200, np.random.default_rng(1))[0]
    ask(fit_own(warm)), bootstrap(fit_gcm(warm), warm)

    times, ratios = ("pa.fit", "pa.expect", "gcm's fit", "Its bootstrap"), ("Ratio", "With fits", "For each draw")
    heading("Effect with an interval", *times, *ratios, "Interval", "gcm's")
    for name, (data, graph) in tables.items():
        (fitted, fitting), (model, assigning) = (timed(partial(f, data, graph), CPU) for f in (fit_own, fit_gcm))
        (own, ours), (other, theirs) = timed(partial(ask, fitted), CPU), timed(partial(bootstrap, model, data), CPU)
        ratios = theirs / ours, (assigning + theirs) / (fitting + ours), theirs / REFITS / (ours / DRAWS)
        times = map(duration, (fitting, ours, assigning, theirs))
        row(name, *times, *(f"{ratio:.1f}x" for ratio in ratios), np.round(own, 2), np.round(other, 2))


def scaling():
    heading("Rows", "Fit", "For each thousand rows")
    pa.fit(table(NOT_ADDITIVE["Varying spread"], 500, np.random.default_rng(0))[0], GRAPH)
    for rows in (5000, 50_000, 500_000):
        data = table(NOT_ADDITIVE["Varying spread"], rows, np.random.default_rng(0))[0]
        seconds = timed(partial(pa.fit, data, GRAPH), CPU)[1]
        row(f"{rows:,}", duration(seconds), duration(1000 * seconds / rows))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["errors", "effect", "scaling"])
    parser.add_argument("--only", default="", help="the errors of the mechanisms whose names hold this text")
    parser.add_argument("--tables", type=int, default=TABLES)
    given = parser.parse_args()
    for part in given.parts:
        {"errors": partial(errors, given.only, given.tables), "effect": effect, "scaling": scaling}[part]()
