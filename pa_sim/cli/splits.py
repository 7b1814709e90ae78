"""The options of the commands that split an effect, from a model or from a table."""

import argparse

from pa_sim.cli.data import ESTIMATOR_OPTIONS, FILE_OPTIONS, READING_OPTIONS, add_table_options
from pa_sim.cli.effort import EFFORT, MODEL_HELP, add_effort
from pa_sim.cli.fitting import add_fit
from pa_sim.cli.options import add_order, given_options
from pa_sim.cli.output import add_output
from pa_sim.cli.questions import QUESTION, add_cases, add_given
from pa_sim.errors import Error


def add_split_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help=MODEL_HELP)
    parser.add_argument("--treatment", required=True, metavar="NAME", help="from a model, several can be named: A0,A1")
    parser.add_argument("--outcome", required=True, metavar="NAME")
    add_given(parser, "a subgroup")
    add_cases(parser)
    add_order(parser)
    add_output(parser)
    add_effort(parser)
    add_table_options(parser)
    add_fit(parser)


def is_from_table(arguments: argparse.Namespace) -> bool:
    """Whether a command runs on --data. Options of the other kind are refused, since they would have no effect."""
    if arguments.fit:
        return False
    if (arguments.model is None) == (arguments.data is None):
        raise Error("Give a model, or a table with --data, and not both.")
    if arguments.data is not None:
        if stray := given_options(arguments, *EFFORT, *QUESTION):
            raise Error(f"--{stray[0]} is for a model, and not for --data.")
        return True
    for_files = () if arguments.rows or arguments.posterior else (*FILE_OPTIONS, "missing")
    if stray := given_options(arguments, "confounders", "diagram", *ESTIMATOR_OPTIONS, *READING_OPTIONS, *for_files):
        raise Error(f"--{stray[0]} is for --data, and not for a model.")
    return False
