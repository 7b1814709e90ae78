"""The model that a command asks about: one that is named, or with --fit, one fitted to --data."""

import argparse
import sys
from typing import Any

from pa_sim.cli.data import ESTIMATOR_OPTIONS, READING_OPTIONS, load_diagram, reading_options, table_file
from pa_sim.cli.options import given_options, load_model, names
from pa_sim.errors import Error


def add_fit(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--fit", action="store_true", help="fit a model to --data and --diagram, and ask that")


def model_of(arguments: argparse.Namespace) -> Any:
    """What was fitted is shown on standard error."""
    if not arguments.fit:
        if stray := given_options(arguments, "data", "diagram", *READING_OPTIONS):
            raise Error(f"--{stray[0]} needs --fit, which fits a model to a table.")
        if arguments.model is None:
            raise Error("Give a model, or fit one with --data, --diagram and --fit.")
        return load_model(arguments.model)
    confounders = getattr(arguments, "confounders", None)
    if arguments.model is not None or arguments.data is None or (arguments.diagram is None) == (confounders is None):
        either = " or --confounders" * hasattr(arguments, "confounders")
        raise Error(f"--fit needs --data and one --diagram{either}, in place of a model.")
    if stray := given_options(arguments, *ESTIMATOR_OPTIONS):
        raise Error(f"--{stray[0]} is for estimates straight from --data, and not for --fit.")
    from pa_sim.fitting import fit

    if confounders is None:
        diagram: Any = load_diagram(arguments.diagram)
    else:
        between = getattr(arguments, "mediators", None) or []
        diagram = [*confounders, *names(arguments.treatment), *between, arguments.outcome]
    fitted = fit(table_file(arguments.data, arguments), diagram, arguments.seed, **reading_options(arguments))
    print(fitted, end="\n\n", file=sys.stderr)
    return fitted
