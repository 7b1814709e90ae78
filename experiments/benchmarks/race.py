"""Squared error times seconds: `pa.spurious` against the best hand-written rival, picked in hindsight."""

import argparse
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib import pyplot as plt

from experiments.benchmarks import by_hand
from experiments.benchmarks.held_out import HELD_OUT
from experiments.benchmarks.timing import duration, heading, row, seconds
from experiments.known import ORDINARY, Array, Known
from experiments.known.realistic import FERTILISER
from pa_sim.plots.style import NEGATIVE, NEUTRAL

PLOTTED = ("nonlinear", "counts", "gamma10")


@dataclass(frozen=True)
class Race:
    """A run takes about `seconds`. A gain counts as `most_counted` at most, so that one model can't carry the mean."""

    cases: dict[str, Known]
    discrete_treatment: set[str]
    seconds: float
    repeats: int
    most_counted: int


CLASSIC = Race(
    # `categories` can't be batched as written.
    {name: case for name, case in ORDINARY.items() if name != "categories"} | {"fertiliser": FERTILISER},
    {"obesity", "heavy_tails", "counts", "normal20", "gamma10", "bernoulli24"},
    seconds=0.4,
    repeats=8,
    most_counted=1000,
)
UNSEEN = Race(HELD_OUT, {"lending", "referral", "dialysis"}, seconds=1.0, repeats=6, most_counted=10_000)


def measured(run: Callable[[int], Array], case: Known, repeats: int) -> tuple[float, float]:
    """The root mean squared error of a term, and the seconds of a run.

    Where the known terms were sampled, up to two of their standard errors are forgiven, but never the runs' own spread.
    """
    start = time.perf_counter()
    errors = np.array([run(seed) - case.terms for seed in range(repeats)])
    spent, squared = (time.perf_counter() - start) / repeats, np.square(errors).mean()
    if case.term_variance:
        squared = max(squared - 4 * case.term_variance, errors.var(0, ddof=1).mean())
    return float(np.sqrt(squared)), spent


def ours(case: Known, budget: int, device: str, seed: int) -> Array:
    return case.spurious(budget=budget, seed=seed, device=device, progress=False).to_frame()["value"].to_numpy()


def best_rival(rules: Race, name: str, allowed: float, repeats: int, device: str) -> tuple[float, float, str]:
    case, found = rules.cases[name], []
    rivals = {f"nested, {inner} inner": by_hand.weighting(inner) for inner in (32, 128, 512)}
    if name in rules.discrete_treatment:
        rivals["rejection"] = by_hand.rejecting
    for label, batch in rivals.items():
        with nullcontext() if device == "cpu" else torch.device(device):
            batches = max(round(allowed / seconds(partial(by_hand.terms, batch, case, 1), 1e-9)), 1)
            found.append((*measured(lambda _: by_hand.terms(batch, case, batches), case, repeats), label))  # noqa: B023
    return min(found, key=lambda each: each[0] ** 2 * each[1])


def race(rules: Race, device: str) -> None:
    heading("Model", "What it has", "pa_sim", "Best rival", "Gain")
    gains = []
    for name, case in rules.cases.items():
        budget = 2**20
        while budget < 2**32 and seconds(partial(ours, case, budget, device, 0), 1e-9) < 0.7 * rules.seconds:
            budget *= 2
        error, spent = measured(partial(ours, case, budget, device), case, rules.repeats)
        their_error, their_seconds, label = best_rival(rules, name, spent, rules.repeats, device)
        gains.append(their_error**2 * their_seconds / (error**2 * spent))
        theirs = f"{their_error:.1e} in {duration(their_seconds)} ({label})"
        row(f"`{name}`", case.about, f"{error:.1e} in {duration(spent)}", theirs, f"{float(f'{gains[-1]:.2g}'):,.0f}x")
    most = rules.most_counted
    mean = np.exp(np.log(np.minimum(gains, most)).mean())
    print(f"\nGeometric mean {mean:,.0f}x, counting each gain as at most {most:,}; least {min(gains):,.0f}x.")


def plot(device: str, path: Path) -> None:
    figure, axes = plt.subplots(1, len(PLOTTED), figsize=(9, 3.2), sharex=True, sharey=True, layout="constrained")
    for ax, name in zip(axes, PLOTTED, strict=True):
        case = CLASSIC.cases[name]
        ours(case, 2**16, device, 0)  # to warm up
        own = [measured(partial(ours, case, 2**power, device), case, 5) for power in (18, 20, 22, 24)]
        theirs = [best_rival(CLASSIC, name, allowed, 4, device)[:2] for allowed in (0.05, 0.25, 1.0)]
        for points, colour, label in ((theirs, NEUTRAL, "best hand-written Pyro"), (own, NEGATIVE, "pa_sim")):
            ax.loglog(*np.transpose(points)[::-1], "o-", color=colour, label=label)
        ax.set(title=name, xlabel="seconds")
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("root mean squared error of a term")
    axes[1].legend(frameon=False, loc="lower left")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)
    print(f"The plot is in {path}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="race only these")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", choices=["table", "plot"])
    parser.add_argument("--picture", type=Path, default=Path("output/race.png"), help="where the plot goes")
    parser.add_argument("--held-out", action="store_true", help="race the realistic models that nothing was tuned on")
    arguments = parser.parse_args(argv)
    torch.manual_seed(0)
    if arguments.only != "plot":
        rules = UNSEEN if arguments.held_out else CLASSIC
        race(
            replace(rules, cases={name: rules.cases[name] for name in arguments.models or rules.cases}),
            arguments.device,
        )
    if arguments.only != "table" and not arguments.held_out:
        plot(arguments.device, arguments.picture)


if __name__ == "__main__":
    main()
