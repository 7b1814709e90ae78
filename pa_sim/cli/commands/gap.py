"""Split the gap in a mean outcome between two groups of a table."""

import argparse
from typing import Any

from pa_sim.cli.data import TABLE_FORMS, add_reading_options, learner_of, reading_options, table_file, with_sensitivity
from pa_sim.cli.options import add_order, add_seed, names
from pa_sim.cli.output import add_output, report
from pa_sim.errors import Error

OPTIONS = {
    "oaxaca": ("reference", "bootstrap", "detail"),
    "nonlinear": ("components", "order", "interactions", "learner", "sensitivity"),
}


def reference(text: str) -> str | float:
    """A reference's name, or a weight."""
    try:
        return float(text)
    except ValueError:
        return text


def named_set(text: str) -> tuple[str, list[str]]:
    name, _, members = text.partition("=")
    if not (name.strip() and names(members)):
        raise argparse.ArgumentTypeError(f"write {text!r} as NAME=COLUMNS, such as schooling=college,doctorate")
    return name.strip(), names(members)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("file", nargs="?", metavar="FILE", help=TABLE_FORMS)
    source.add_argument("--data", metavar="FILE", help="the same, as an option")
    parser.add_argument("--outcome", required=True, metavar="COLUMN")
    parser.add_argument("--group", required=True, metavar="COLUMN", help="a column with exactly two values")
    parser.add_argument("--baseline", required=True, metavar="VALUE", help="the group whose mean is subtracted")
    parser.add_argument("--covariates", required=True, type=names, metavar="COLUMNS", help="such as age,education")
    parser.add_argument(
        "--method",
        choices=list(OPTIONS),
        help="the default is oaxaca, unless an option of the nonlinear method is given",
    )
    add_reading_options(parser)
    add_seed(parser)
    add_output(parser)

    linear = parser.add_argument_group("the oaxaca method")
    linear.add_argument(
        "--reference",
        type=reference,
        help="pooled (the default), neumark, reimers, cotton, baseline, other, or a weight",
    )
    linear.add_argument("--bootstrap", type=int, metavar="N", help="take standard errors from N resamples")
    linear.add_argument(
        "--detail", type=named_set, action="append", metavar="NAME=COLUMNS", help="report these as one term; repeatable"
    )
    nonlinear = parser.add_argument_group("the nonlinear method, which also takes --learner and --sensitivity")
    nonlinear.add_argument("--components", help="shared (the default), fanova, ale or uniform")
    nonlinear.add_argument("--interactions", type=int, metavar="N", help="the size of the largest subsets")
    add_order(nonlinear)


def run(arguments: argparse.Namespace) -> None:
    given: dict[str, dict[str, Any]] = {
        method: {name: value for name in options if (value := getattr(arguments, name)) is not None}
        for method, options in OPTIONS.items()
    }
    method = arguments.method or ("nonlinear" if given["nonlinear"] else "oaxaca")
    options = given.pop(method)
    for owner, misplaced in given.items():
        if misplaced:
            raise Error(f"--{next(iter(misplaced))} belongs to the {owner} method, and this is the {method} method.")
    options.pop("sensitivity", None)
    if "learner" in options:
        options["learner"] = learner_of(arguments)
    if sets := options.get("detail"):
        options["detail"] = {name: [c for same, columns in sets if same == name for c in columns] for name, _ in sets}

    from pa_sim.gaps import explain_gap, oaxaca

    split = oaxaca if method == "oaxaca" else explain_gap
    columns = (arguments.outcome, arguments.group, arguments.covariates)
    options |= {"baseline": arguments.baseline, "seed": arguments.seed, **reading_options(arguments)}
    result = split(table_file(arguments.file or arguments.data, arguments), *columns, **options)
    report(with_sensitivity(result, arguments), arguments)
