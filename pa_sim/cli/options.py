"""Ways of typing a value that several commands share."""

import argparse
import re
import runpy
import sys
from contextlib import redirect_stdout
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from pa_sim.errors import Error, require_known

CARRIED = ("posterior", "parameters_outside_plate", "arguments", "labels", "check_value")  # queries read these


def names(text: str) -> list[str]:
    """Names separated by commas, which may also stand within an element's brackets.

    >>> names("A, Z[0,1]")
    ['A', 'Z[0,1]']
    """
    return [name.strip() for name in re.split(r",(?![^\[]*\])", text) if name.strip()]


def count(text: str) -> float:
    """A whole number, which may be written as 1e6."""
    return int(number) if (number := float(text)).is_integer() else number


def order(text: str) -> Any:
    """An order of terms: "shapley", or names separated by commas, with + inside a group.

    >>> order("Z1+Z2, Z3")
    [['Z1', 'Z2'], ['Z3']]
    """
    return text if text == "shapley" else [[name.strip() for name in group.split("+")] for group in names(text)]


def add_order(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--order", type=order, help="the order of the terms, such as Z2,Z1 or Z1+Z2,Z3, or shapley")


def add_seed(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--seed", type=int, help="makes the result repeatable")


def given_options(arguments: argparse.Namespace, *options: str) -> list[str]:
    """Those of `options` that were typed."""
    return [name for name in options if getattr(arguments, name, None) not in (None, [])]


def load_object(reference: str) -> Any:
    """The object that `file.py:name` refers to. The file can import its neighbours, as a script can."""
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise Error(f"Write {reference!r} as FILE.py:NAME, such as my_model.py:model.")
    if not Path(file).is_file():
        raise Error(f"There is no file {file!r}.")
    sys.path.insert(0, str(Path(file).resolve().parent))
    try:
        with redirect_stdout(sys.stderr):  # standard output is for results
            defined = runpy.run_path(file, run_name="__pa_sim_script__")
    except (Exception, SystemExit) as error:
        raise Error(f"{file} failed to load: {type(error).__name__}: {error}") from error
    own = [key for key, value in defined.items() if not (key.startswith("__") or isinstance(value, ModuleType))]
    require_known(name, own, f"name in {file} called")
    return defined[name]


def load_model(reference: str) -> Any:
    """A bundled model by its name, or the function that `file.py:name` refers to."""
    if ":" in reference or reference.endswith(".py"):
        model = load_object(reference)

        @wraps(model, assigned=(), updated=())
        def quiet() -> Any:
            with redirect_stdout(sys.stderr):
                return model()

        vars(quiet).update({name: getattr(model, name) for name in CARRIED if hasattr(model, name)})
        return quiet if callable(model) else model
    from pa_sim.models import MODELS

    require_known(reference, MODELS, "bundled model")
    return MODELS[reference]
