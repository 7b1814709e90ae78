"""The default estimator against DoubleML with LightGBM, fitted once for each level, and its growth with rows.

pip install doubleml lightgbm
python -m experiments.benchmarks.estimation [--only race terms sensitivity scaling]
    [--rows 5000 500000] [--replicates N] [--designs smooth stepped] [--trees small default]

By default it runs all but `scaling`, in about five minutes. Both sides get the same tables and one thread, and times
are CPU times. "Error" is the root mean square, over terms and tables, of the distance from the truth. Most of that is
sampling noise that no method can avoid, so "excess" is the distance from the oracle: the doubly robust estimate on the
same table, made with the true regressions.
"""

import argparse
import tracemalloc
import warnings
from functools import cache, partial
from itertools import product

import numpy as np
import pandas as pd
from scipy import special
from scipy.stats import qmc
from threadpoolctl import threadpool_limits

import pa_sim as pa
from experiments.benchmarks.timing import CPU, timed

CONFOUNDERS = ["Z1", "Z2", "Z3"]
# LightGBM as it comes overfits a small table, so it also runs with fewer and smaller trees.
LIGHTGBM = {"default": {}, "small": {"num_leaves": 8, "n_estimators": 50}}


def smooth(u1, u2, u3):
    """The confounders, P(X = 1) and E[Y | X = 1], from standard normal noise."""
    z2 = np.sin(u1) + 0.8 * u2
    z3 = 0.4 * u1 * np.tanh(z2) + 0.7 * u3
    return (u1, z2, z3), special.expit(0.8 * u1 + 0.6 * z2 + z3 - 0.5), 1 + 0.5 * u1 + 0.3 * z2**2 + z3


def stepped(u1, u2, u3):
    """Jumps and kinks, which suit trees."""
    z2, z3 = np.exp(0.5 * u2 + 0.2 * u1), u3 + (u1 > 0)
    chance = special.expit((u1 > 0.3) + 0.8 * (z2 > 1.2) * (z3 > 0) + 0.3 * np.minimum(z3, 1) - 1)
    return (u1, z2, z3), chance, 2 * (u1 > 0.3) + np.minimum(z2, 2) * (1 + (z3 > 0.5)) - (z3 < -0.5)


def draw(design, rows, seed):
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(3, rows))
    confounders, chance, mean = design(*noise)
    x = rng.random(rows) < chance
    columns = dict(zip(CONFOUNDERS, confounders, strict=True))
    return pd.DataFrame({**columns, "X": x * 1, "Y": mean - ~x + rng.normal(size=rows)}), noise


def normal_points(dimensions, count):
    return special.ndtri(qmc.Sobol(dimensions, seed=count).random(count)).T


def regressions(design, blocked, points):
    """P(X = 1) and E[Y | X = 1] given the first noises, with the others integrated out."""
    chance, joint = 0, 0
    others = normal_points(3 - len(blocked), points).T if len(blocked) < 3 else [()]
    for rest in others:
        _, p, mean = design(*blocked, *rest)
        chance, joint = chance + p, joint + p * mean
    return chance / len(others), joint / chance


@cache
def true_terms(design):
    _, chance, mean = design(*normal_points(3, 2**21))
    partly = [regressions(design, normal_points(count, 2**14), 2**12)[1].mean() for count in (1, 2)]
    return -np.diff([np.average(mean, weights=chance), *partly, mean.mean()])


def oracle_terms(design, table, noise):
    x, y = table["X"].to_numpy(), table["Y"].to_numpy()
    fits = [regressions(design, noise[:count], 64) for count in (1, 2, 3)]
    return -np.diff([y[x == 1].mean(), *(np.mean(mean + x * (y - mean) / chance) for chance, mean in fits)])


def ours(table):
    return [term.value for term in pa.spurious_from_data(table, "X", "Y", 1, confounders=CONFOUNDERS).values()]


def doubleml(table, **settings):
    from doubleml import DoubleMLAPO, DoubleMLData
    from lightgbm import LGBMClassifier, LGBMRegressor

    levels = [table["Y"][table["X"] == 1].mean()]
    for count in (1, 2, 3):
        learners = LGBMRegressor(verbose=-1, **settings), LGBMClassifier(verbose=-1, **settings)
        with warnings.catch_warnings(action="ignore"):
            fit = DoubleMLAPO(DoubleMLData(table, "Y", "X", CONFOUNDERS[:count]), *learners, treatment_level=1).fit()
        levels.append(fit.coef[0])
    return -np.diff(levels)


def race(design, rows, replicates, methods):
    truth, records = true_terms(design), []
    for method in methods.values():  # imports are not timed
        method(draw(design, 4000, 0)[0])
    for seed in range(replicates):
        table, noise = draw(design, rows, seed)
        oracle = oracle_terms(design, table, noise)
        for name, method in methods.items():
            terms, seconds = timed(partial(method, table), CPU)
            records.append((name, seconds, np.mean((terms - truth) ** 2), np.mean((terms - oracle) ** 2)))
    runs = pd.DataFrame(records, columns=["method", "seconds", "error", "excess"]).groupby("method", sort=False)
    summary = runs[["seconds"]].median().join(runs[["error", "excess"]].mean() ** 0.5)
    summary.insert(1, "ratio", summary["seconds"] / summary["seconds"]["pa_sim"])
    print(f"\n{design.__name__}: {rows:,} rows, {replicates} tables")
    print(summary.to_string(float_format="{:.3g}".format, index_names=False), flush=True)


def scaling():
    ours(draw(smooth, 4000, 0)[0])
    print("     rows  seconds  peak MB")
    for rows in (5_000, 50_000, 500_000, 2_000_000):
        table = draw(smooth, rows, 0)[0]
        tracemalloc.start()
        seconds, peak = timed(partial(ours, table), CPU)[1], tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"{rows:9,} {seconds:8.2f} {peak / 1e6:8.0f}", flush=True)


def terms():
    """What a term for each of 100 covariates costs beside one for them all, and a dose beside a binary treatment."""
    rng, names = np.random.default_rng(0), [f"Z{k}" for k in range(100)]
    wide = pd.DataFrame(rng.normal(size=(5000, 100)), columns=names)
    index = wide.to_numpy() @ (1 / np.arange(1, 101))
    wide["X"] = 1 * (rng.logistic(size=5000) < 0.7 * index)
    wide["Y"] = rng.normal(index + np.sin(wide["Z0"]) + wide["X"])
    binary = draw(smooth, 5000, 0)[0]
    dose = binary.assign(X=rng.normal(binary["X"] + binary["Z1"] / 2))
    for title, *pair in (
        ("100 terms over 1", (wide, names), (wide, [names])),
        ("a dose over a binary treatment", (dose, CONFOUNDERS), (binary, CONFOUNDERS)),
    ):
        seconds = np.zeros((3, 2))
        for run, side in np.ndindex(seconds.shape):
            ask = partial(pa.spurious_from_data, pair[side][0], "X", "Y", 1, confounders=pair[side][1])
            seconds[run, side] = timed(ask, CPU)[1]
        more, fewer = np.median(seconds, axis=0)
        print(f"{title}: {more:.3g} s / {fewer:.3g} s = {more / fewer:.2g}", flush=True)


def sensitivity():
    """The bound on a hidden source, with the same learners on both sides. Each draws its own folds."""
    from doubleml import DoubleMLData, DoubleMLIRM
    from lightgbm import LGBMClassifier, LGBMRegressor
    from sklearn.linear_model import LinearRegression, LogisticRegression

    trees = {"verbose": -1, "n_jobs": 1, **LIGHTGBM["small"]}
    pairs = {
        "linear": (LinearRegression(), LogisticRegression()),
        "trees": (LGBMRegressor(**trees), LGBMClassifier(**trees)),
    }
    print("design, learners, method: effect, bound, robustness value")
    for design, (name, pair) in product((smooth, stepped), pairs.items()):
        table = draw(design, 5000, 0)[0]
        found = pa.total_variation_from_data(
            table, "X", "Y", 0, 1, confounders=[CONFOUNDERS], learner=pair
        ).sensitivity()
        with warnings.catch_warnings(action="ignore"):
            peer = DoubleMLIRM(DoubleMLData(table, "Y", "X", CONFOUNDERS), *pair).fit().sensitivity_analysis()
        theirs = peer.sensitivity_params
        for method, *figures in (
            ("pa_sim", found.effect.value, found.bound, found.robustness_value),
            ("DoubleML", peer.coef[0], theirs["theta"]["upper"][0] - peer.coef[0], theirs["rv"][0]),
        ):
            print(f"{design.__name__}, {name}, {method}:", ", ".join(f"{figure:.4f}" for figure in figures), flush=True)


def main():
    designs = {design.__name__: design for design in (smooth, stepped)}
    others = {measure.__name__: measure for measure in (terms, sensitivity, scaling)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[5_000, 500_000])
    parser.add_argument("--designs", nargs="+", choices=designs, default=["smooth"])
    parser.add_argument("--trees", nargs="+", choices=LIGHTGBM, default=["small"], help="small trees are the faster")
    parser.add_argument("--replicates", type=int, help="the default is 20 small tables, or 5 large ones")
    parser.add_argument("--only", nargs="+", choices=["race", *others], default=["race", "terms", "sensitivity"])
    arguments = parser.parse_args()
    rivals = {f"DoubleML, {name} trees": partial(doubleml, n_jobs=1, **LIGHTGBM[name]) for name in arguments.trees}
    with threadpool_limits(1):
        for rows, name in product(arguments.rows, arguments.designs) if "race" in arguments.only else ():
            race(designs[name], rows, arguments.replicates or (20 if rows < 100_000 else 5), {"pa_sim": ours, **rivals})
        for name in filter(arguments.only.__contains__, others):
            print()
            others[name]()


if __name__ == "__main__":
    main()
