"""The options that commands on a model share."""

import argparse
from typing import Any

from pa_sim.cli.options import add_seed, count

EFFORT = ("tol", "budget", "method", "device")
MODEL_HELP = "a bundled model (see pa-sim models) or FILE.py:FUNCTION"


def add_effort(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("effort")
    group.add_argument("--tol", type=float, help="the standard error to reach (default: 0.1%% of the outcome's sd)")
    group.add_argument("--budget", type=count, help="the most unit evaluations to spend")
    group.add_argument("--method", help="auto (the default), exact, importance, rejection or mcmc")
    group.add_argument("--device", help="cpu (the default) or cuda")
    group.add_argument("--progress", action=argparse.BooleanOptionalAction, help="show a progress bar")
    add_seed(group)


def effort_of(arguments: argparse.Namespace) -> Any:
    return {name: value for name in (*EFFORT, "progress", "seed") if (value := getattr(arguments, name)) is not None}
