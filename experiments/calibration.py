"""How often nominal 95% intervals cover terms that are known by quadrature."""

import argparse
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any, NamedTuple

import numpy as np
import torch

import pa_sim as pa
from experiments.known import HARD, KNOWN, NEED_PARTICLES, REALISTIC, Known

MODELS = KNOWN | REALISTIC | NEED_PARTICLES
USUAL, FOR_PARTICLES = [name for name in KNOWN | REALISTIC if name != "bernoulli24"], [*NEED_PARTICLES, *HARD]
SMALL, SMALL_FOR_HARD, FOR_MCMC = 2**18, 2**20, 2**21  # with far less, the hard models are refused


class Coverage(NamedTuple):
    covered: float
    error_over_se: float
    refused: int


def coverage(case: Known, seeds: Iterable[int], **effort: Any) -> Coverage:
    covered, scores, refused = [], [], 0
    for seed in seeds:
        try:
            terms = case.spurious(seed=seed, progress=False, **effort).to_frame()
        except pa.Error:
            refused += 1
            continue
        covered.append((terms["low"] <= case.terms) & (case.terms <= terms["high"]))
        scores.append((terms["value"] - case.terms) / terms["se"])
    return Coverage(float(np.mean(covered)), float(np.sqrt(np.mean(np.square(scores)))), refused)


def at_each_effort(name: str, seeds: range, mcmc: bool, device: str) -> list[Coverage]:
    torch.set_num_threads(1)
    efforts = [{"budget": SMALL_FOR_HARD if name in HARD else SMALL}, {}]
    efforts = [{"method": "mcmc", "budget": FOR_MCMC}] if mcmc else efforts
    return [coverage(MODELS[name], seeds, device=device, **effort) for effort in efforts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--mcmc", action="store_true", help="force the particle engine, at one budget")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    models = arguments.models or (FOR_PARTICLES if arguments.mcmc else USUAL)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    columns = [
        "Model",
        "What it has",
        *(["Particles"] if arguments.mcmc else ["Small budget", "Default"]),
    ]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    table = []
    with ProcessPoolExecutor(arguments.workers, mp_context=get_context("spawn")) as pool:
        study = partial(at_each_effort, seeds=seeds, mcmc=arguments.mcmc, device=arguments.device)
        for name, rows in zip(models, pool.map(study, models), strict=True):
            table.append([row.covered for row in rows])
            cells = [
                f"{r.covered:.1%} ({r.error_over_se:.2f})" + f", {r.refused} refused" * bool(r.refused) for r in rows
            ]
            print(f"| `{name}` | {MODELS[name].about} | {' | '.join(cells)} |", flush=True)
    print(f"| Overall | | {' | '.join(f'{share:.1%}' for share in np.mean(table, axis=0))} |")


if __name__ == "__main__":
    main()
