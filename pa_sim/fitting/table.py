"""A table and a diagram, as columns of numbers and each column's parents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pa_sim.diagrams import Diagram
from pa_sim.errors import Error, listed
from pa_sim.estimation import spurious_from_data
from pa_sim.estimation.units import read_units, require_sample
from pa_sim.fitting.mechanisms.training import Training
from pa_sim.learners.covariates import Column, Covariate, Points
from pa_sim.learners.curves import Indices
from pa_sim.learners.units import Units
from pa_sim.results import Decomposition
from pa_sim.tables.cells import as_number, folded, is_categorical, plain
from pa_sim.tables.codebook import Codebook
from pa_sim.tables.columns import as_table, pick_columns
from pa_sim.tables.outcomes import parse_outcome
from pa_sim.terms import Array

MOST_COLUMNS = 200  # a complete diagram of this size has 20,000 edges, and takes minutes

Parents = Mapping[str, tuple[str, ...]]


def parents_in(diagram: Any) -> dict[Any, tuple[Any, ...]]:
    """Each variable's parents, causes first. A list of columns stands for the complete diagram."""
    if isinstance(diagram, set | frozenset):
        raise Error("The columns must be a list, with causes before their effects, and a set has no order.")
    if isinstance(diagram, list | tuple | pd.Index | np.ndarray) and not any(map(pd.api.types.is_list_like, diagram)):
        columns = [plain(name) for name in diagram]
        if len(set(columns)) < len(columns) or not columns:
            raise Error(f"The columns are {listed(columns)}. Name each column once, with causes before their effects.")
        found = {name: tuple(columns[:place]) for place, name in enumerate(columns)}
    else:
        diagram = Diagram(diagram)
        graph = diagram.to_networkx()
        hidden = [f"{first} <-> {second}" for first, second, shared in graph.edges(data="bidirected") if shared]
        # A latent variable with one child and no parent is only that child's noise.
        hidden += [name for name in diagram.latent if graph.in_degree(name) or graph.out_degree(name) > 1]
        if hidden:
            raise Error(
                f"The diagram has the hidden cause {listed(hidden)}, so the data can't identify its mechanisms. "
                "pa.spurious_from_data takes such a diagram, and estimates the terms that are identified."
            )
        observed = [name for name in diagram.variables if name not in diagram.latent]
        found = {name: tuple(other for other in observed if graph.has_edge(other, name)) for name in observed}
    if len(found) > MOST_COLUMNS:
        raise Error(f"The diagram has {len(found):,} variables, and the limit is {MOST_COLUMNS}. Leave some out.")
    return found


@dataclass(frozen=True)
class CompleteRows:
    """Complete rows. A column of labels holds each label's position in `labels`.

    Attributes
    ----------
    kinds
        For each column, "numeric", "ordinal" or "categorical".
    units
        As in the learner's `Sample`.
    """

    columns: dict[str, Array]
    kinds: dict[str, str]
    labels: dict[str, tuple[Any, ...]]
    units: Units
    notes: tuple[str, ...]

    @classmethod
    def read(cls, data: Any, names: Sequence[Any], **options: Any) -> "CompleteRows":
        data = as_table(data)
        rows, units = read_units(data, covariates=names, **options)
        if options["counts"] is None:
            require_sample(data, rows, names[-1], options["weights"])
        stored, columns, kinds, labels = pick_columns(data, names), {}, {}, {}
        for name, column in zip(map(str, names), (rows.frame[name] for name in names), strict=True):
            if not is_categorical(column):
                columns[name], kinds[name] = column.to_numpy(), "numeric"
                continue
            raw, categories = stored[column.name], list(column.cat.categories)
            kinds[name] = "ordinal" if is_categorical(raw) and raw.cat.ordered else "categorical"
            numbers = [as_number(label) for label in categories]
            if None not in numbers and len(set(numbers)) == len(numbers):  # a code stands for itself
                columns[name] = np.array(numbers)[column.cat.codes]
            else:
                labels[name] = tuple(_in_order(categories, raw))
                columns[name] = column.cat.reorder_categories(labels[name]).cat.codes.to_numpy(np.float64)
        return cls(columns, kinds, labels, units.effective(), rows.notes)

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def weights(self) -> Array:
        return self.units.weights

    def shown(self, name: str, value: float) -> Any:
        """A column's value as the user would write it."""
        labels = self.labels.get(name, ())
        return labels[int(value)] if value in range(len(labels)) else plain(value)

    def doubly_robust(self, treatment: str, outcome: str, x: float, confounders: Sequence[str]) -> Decomposition:
        """The spurious effect, as one term."""
        frame = pd.DataFrame({name: self.columns[name] for name in (treatment, outcome, *confounders)})
        given = {"counts": self.units.counts, "cluster": self.units.clusters}
        design = {option: column for option, column in given.items() if column is not None}
        frame = frame.assign(**{f"[{option}]": np.ceil(column) for option, column in design.items()})
        options: dict[str, Any] = {option: f"[{option}]" for option in design}
        options["weights"] = self.weights / frame.get("[counts]", 1) if np.ptp(self.weights) else None
        options["categorical"] = [name for name in confounders if self.kinds[name] != "numeric"]
        return spurious_from_data(frame, treatment, outcome, x, confounders=[confounders], **options)

    def take(self, rows: Indices) -> "CompleteRows":
        columns = {name: column[rows] for name, column in self.columns.items()}
        return CompleteRows(columns, self.kinds, self.labels, self.units.take(rows), self.notes)

    def thinned(self, most: int) -> "CompleteRows":
        """At most `most` rows. They are drawn at random, since the rows are sorted."""
        return self if len(self) <= most else self.take(np.sort(np.random.default_rng(0).permutation(len(self))[:most]))

    def training(self, rng: np.random.Generator) -> Training:
        return Training.of(Points(dict(self.columns.items()), len(self)), self.units, rng)

    def covariates(self, training: Training, parents: Parents) -> dict[str, Covariate]:
        """The learner's view of each column that has a child."""
        causes = {name for own in parents.values() for name in own}
        return {
            name: Covariate.fit(Column(name), training.points, self.kinds[name] != "numeric")
            for name in self.columns
            if name in causes
        }


def _in_order(labels: list[Any], stored: pd.Series) -> list[Any]:
    """As the table declares them, or else as they are sorted. Of two, the one that an outcome counts as 1 is last."""
    coded = Codebook.of(stored).labels.get(stored.name, {})
    declared = stored.cat.categories if is_categorical(stored) and stored.cat.ordered else map(coded.get, sorted(coded))
    places = {folded(str(label)): place for place, label in enumerate(declared)}
    if len(labels) == 2 and not places:
        ones = parse_outcome(pd.Series(pd.Categorical(labels), name=stored.name), None, [])[0]
        return [labels[place] for place in np.argsort(ones)]
    return sorted(labels, key=lambda label: places.get(folded(str(label)), len(places)))
