"""The Oaxaca bootstrap against statsmodels, ALE against PyALE, and the time of each call as rows grow.

pip install statsmodels PyALE
python -m experiments.benchmarks.gaps [bootstrap] [ale] [scaling]

By default it runs the first two, in about two minutes.
The chicago row needs chicago.csv, from the R package oaxaca, in the folder that PA_SIM_DATA names.
"""

import logging
import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd

import pa_sim as pa
from experiments.benchmarks.timing import seconds, timed

REPLICATES = 500
CHICAGO = ["age", "female", "LTHS", "some.college", "college", "advanced.degree"]


def curved(x):
    return np.sin(x["x1"]) + x["x1"] * x["x2"] + x["x3"] ** 2


def simulated(rows, count):
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=rows)
    values = rng.normal(size=(rows, count)) + 0.5 * rng.normal(size=(rows, 1)) + 0.2 * group[:, None]
    x = pd.DataFrame(values, columns=[f"x{j + 1}" for j in range(count)])
    return x.assign(y=curved(x) + 0.3 * group + rng.normal(size=rows), group=group), list(x)


def bootstrap_cases():
    if (path := Path(os.environ.get("PA_SIM_DATA", ".")) / "chicago.csv").is_file():
        chicago = pd.read_csv(path).dropna()
        yield "chicago", chicago.assign(y=np.exp(chicago["ln.real.wage"]), group=1 - chicago["foreign.born"]), CHICAGO
    yield "100,000 x 10", *simulated(100_000, 10)


def bootstrap():
    from statsmodels.stats.oaxaca import OaxacaBlinder

    def rival(table, names):
        model = OaxacaBlinder(table["y"].to_numpy(), table[["group", *names]].to_numpy(float), 0, hasconst=False)
        return model.two_fold(std=True, n=REPLICATES, conf=1)

    print(
        "| Data | pa_sim | statsmodels | Ratio | Explained: ours, theirs | Its se: ours, theirs |"
        + "\n|---"
        + "|---" * 5
        + "|"
    )
    for name, table, names in bootstrap_cases():
        own = partial(pa.oaxaca, table, "y", "group", names, baseline=0, bootstrap=REPLICATES)
        result, ours = own(), seconds(own)
        reference, theirs = timed(partial(rival, table, names))  # once, since it can take a minute
        explained = result.explained.total
        agreement = f"{explained.value:.6f}, {reference.params[1]:.6f} | {explained.se:.4f}, {reference.std[1]:.4f}"
        print(f"| {name} | {ours:.3g} s | {theirs:.3g} s | {theirs / ours:.0f}x | {agreement} |", flush=True)


def ale():
    from PyALE import ale as pyale
    from sklearn.ensemble import HistGradientBoostingRegressor

    logging.disable(logging.INFO)

    def own(model, x, interactions):
        parts = pa.additive_components(model, x, components="ale", interactions=interactions)
        return [parts.curve(name) for name in x]

    def rival(model, x, interactions):
        options = {"feature_type": "continuous", "include_CI": False, "plot": False}
        pairs = [[a, b] for a in x for b in x if a < b] if interactions == 2 else []
        return [pyale(x, model, subset, **options) for subset in [[name] for name in x] + pairs]

    print("| Function | Rows x covariates | Effects | pa_sim | PyALE | Ratio |" + "\n|---" + "|---" * 5 + "|")
    cases = [(1000, 3, 1), (100_000, 10, 1), (1000, 3, 2), (100_000, 4, 2)]
    for kind, (rows, count, interactions) in [(kind, case) for kind in ("formula", "boosted trees") for case in cases]:
        table, names = simulated(rows, count)
        model = SimpleNamespace(predict=lambda x: curved(x).to_numpy())
        if kind != "formula":
            model = HistGradientBoostingRegressor(max_iter=50, random_state=0).fit(table[names], table["y"])
        ours, theirs = (seconds(partial(run, model, table[names], interactions)) for run in (own, rival))
        case = f"{kind} | {rows:,} x {count} | {'main' if interactions == 1 else 'main and pairs'}"
        print(f"| {case} | {ours:.3g} s | {theirs:.3g} s | {theirs / ours:.1f}x |", flush=True)


def scaling():
    sizes = (2000, 20_000, 200_000)
    print(
        "| Call, with 5 covariates | " + " | ".join(f"{rows:,} rows" for rows in sizes) + " |\n|---" + "|---" * 3 + "|"
    )
    calls = {
        "oaxaca": lambda t, x: pa.oaxaca(t, "y", "group", x, baseline=0),
        "explain_gap": lambda t, x: pa.explain_gap(t, "y", "group", x, baseline=0),
        "explain_gap, ALE": lambda t, x: pa.explain_gap(t, "y", "group", x, baseline=0, components="ale"),
        "additive_components": lambda t, x: pa.additive_components(curved, t[x]),
        "misattribution": lambda t, x: pa.misattribution(curved, t[x][t.group == 0], t[x][t.group == 1]),
    }
    for name, call in calls.items():
        times = [seconds(partial(call, *simulated(rows, 5))) for rows in sizes]
        print(f"| {name} | " + " | ".join(f"{s:.2g} s" for s in times) + " |", flush=True)


def main(chosen):
    for part in (bootstrap, ale, scaling):
        if part.__name__ in chosen:
            part()
            print()


if __name__ == "__main__":
    main(sys.argv[1:] or ["bootstrap", "ale"])
