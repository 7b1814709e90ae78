"""A query's arguments as expressions over the model's sites."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributions import Distribution

from pa_sim.errors import CaseError, Error, listed, require_known
from pa_sim.inference import read_effort
from pa_sim.queries.arguments.each import Sweep, Varying, each
from pa_sim.queries.arguments.posterior import ParameterDraws, read_posterior
from pa_sim.scm import Interval, Model, Outcome, Scm, Site, read_model
from pa_sim.scm.evidence import (
    Each,
    Evidence,
    as_numbers,
    category_count,
    checked_values,
    describe,
    settable,
)
from pa_sim.scm.expressions import arrays, ops
from pa_sim.scm.expressions.graph import Node, Op, rewrite
from pa_sim.scm.functions import Functions, on_every_path, put
from pa_sim.scm.submodels import computed_site, element_name, fixed_at, locate, parts, with_elements, with_sites

Values = Mapping[str, Any] | None
Names = Iterable[str] | str

FUNCTION = "the outcome function"
DRAW = "the posterior draw"
MOST_CHECKED = 100  # of a treatment's values; more must be a dose, whose ends are what can be out of range
MOST_NAMED = 4  # in a title


class Arguments:
    """Reads one call's arguments. `scm` is the model with its parameters fixed, and the elements named made sites.

    The draws of a posterior are cases. With `mixed`, each unit instead picks one by the noise of the site `DRAW`.
    """

    def __init__(
        self, model: Model, posterior: Any, options: Mapping[str, Any], names: Iterable[Any], *, mixed: bool = False
    ) -> None:
        self.effort, self.program = read_effort(options), read_model(model)
        self.has_budget = options.get("budget") is not None
        self.posterior = read_posterior(posterior, model, self.program, self.effort)
        self.labels: Mapping[str, tuple[Any, ...]] = _attribute(model, "labels", Mapping) or {}
        self.notes: tuple[str, ...] = _attribute(model, "notes", tuple) or ()  # such as the rows that a fit dropped
        self.sweep = Sweep(self.program.graph)
        self.parameters: dict[Node, Tensor] = {}
        self._check_value = (check := _attribute(model, "check_value", Callable)) and cache(check)
        scm = self.program if self.posterior is None else self._with_parameters(self.posterior, mixed)
        places = (locate(scm, name) for name in names if isinstance(name, str) and name.endswith("]"))
        self.scm = with_elements(scm, {site.name for site, position in places if position is not None})
        self._functions = Functions(self.scm, self.program, self._action_value)

    def outcome(self, outcome: Outcome) -> Site:
        if isinstance(outcome, str):
            site, position = locate(self.scm, outcome)
            on_every_path(site)
            site = site if position is None else computed_site(FUNCTION, arrays.take(site.marker, position))
        elif callable(outcome):
            site = computed_site(FUNCTION, self._functions.outcome(FUNCTION, outcome))
        else:
            raise Error(f"outcome must be a site's name or a function of the dict of site values, not {outcome!r}.")
        if site.marker.size != 1:
            raise Error(
                f"{site.subject} has shape {site.marker.shape}, and an outcome must be one number. "
                "Name one element, such as 'Y[0]', or give a function, such as lambda v: v['Y'].sum(). "
                "If its elements are the rows of a data plate, pass pa.unit(model, *args)."
            )
        return site

    def sites(self, name: object) -> list[Site]:
        """The site or the element that `name` refers to, or all the elements of a site that has been split."""
        site, position = locate(self.scm, name)
        return parts(self.scm, site) if position is None else [self.scm.sites[element_name(site, position)]]

    def given(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The evidence at each site, together with the program's own observations."""
        found: dict[str, Any] = {}
        for name, value in given.items():
            whole = locate(self.scm, name)[0]
            if whole.observed:
                raise Error(f"Site {whole.name!r} is already observed in the model, with obs=. Remove one of the two.")
            if whole.kind == "parameter":
                raise Error(f"Site {whole.name!r} is a parameter with posterior draws, so it can't be given as well.")
            _merge(found, self._spread(name, self._value(*locate(self.scm, name), value, "given")), "given")
        for name, site in self.scm.sites.items():
            if site.observation is not None:
                found |= self._spread(name, self._value(site, None, site.observation.value[0, 0], "obs"))  # type: ignore[index]
        return found

    def treatment(self, names: list[str], values: Any, argument: str) -> dict[str, Any]:
        """The value of each treatment. `values` has one for each, or is `each` of such lists."""
        if isinstance(values, Each) and values.values.shape[1:] == (len(names),):
            values = [Each(values.values[:, at], values.index) for at in range(len(names))]
        elif isinstance(values, Each) and all(np.shape(v) == (len(names),) for v in values.values):
            values = [Each(np.array([v[at] for v in values.values], object), values.index) for at in range(len(names))]
        if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != len(names):
            raise Error(f"{argument} must be a list with a value for each of {listed(names)}, not {values!r}.")
        found: dict[str, Any] = {}
        for name, value in zip(names, values, strict=True):
            site, position = locate(self.scm, name)
            _merge(found, self._spread(name, self._value(settable(site), position, value, argument)), "treatment")
        return found

    def do(self, do: Mapping[str, Any]) -> dict[str, Any]:
        """Each action, under the name that it was given. `merged` makes them one for each site."""
        return {name: self._action(name, value) for name, value in do.items()}

    def merged(self, actions: Mapping[str, Node]) -> dict[str, Node]:
        found: dict[str, Node] = {}
        for name, value in actions.items():
            site = locate(self.scm, name)[0]
            found[site.name] = rewrite([value], {site.marker: found[site.name]})[0] if site.name in found else value
        return found

    def blocked(self, names: Iterable[str]) -> frozenset[str]:
        found = {DRAW} & self.scm.sites.keys()  # evidence about one unit says nothing new of the parameters
        for name in names:
            whole, position = locate(self.scm, name)
            noisy = {site.name for site in (*self.sites(name), *[whole] * (position is None)) if site.has_noise}
            if not noisy and whole.kind == "parameter":
                raise Error(f"Site {name!r} is a parameter with posterior draws, so it owns no noise to block.")
            if not noisy:
                behind = [other.name for other in self.scm.ancestors([whole]) if other.has_noise]
                raise Error(
                    f"Site {name!r} is computed, so it owns no noise to block. Block the noise that it is computed "
                    f"from instead: {', '.join(map(repr, behind)) or 'there is none'}."
                )
            found |= noisy
        return frozenset(found)

    def number(self, name: str, value: float | Each) -> Node:
        """A number that belongs to no site."""
        if isinstance(value, Each):
            return self.sweep.leaf(self.sweep.add(name, value), as_numbers(value.values, name))
        return self.scm.graph.constant(value)

    def text(self, values: Mapping[str, Evidence | None]) -> str:
        """Such as "X = 1, race = Black". A factor has no value."""
        texts = []
        for name, value in values.items():
            if isinstance(value, Node) and name not in self.program.sites:
                position = locate(self.scm, name)[1]
                value = arrays.take(value, position) if position is not None and value.shape else value
            labels, code = self.labels.get(name, ()), value.number if isinstance(value, Node) else None
            if code in range(len(labels)):
                texts.append(f"{name} = {labels[int(code)]}")  # type: ignore[arg-type]
            else:
                texts.append(name if value is None else describe(name, value))
        return ", ".join(texts[:MOST_NAMED]) + f" and {len(texts) - MOST_NAMED} more" * (len(texts) > MOST_NAMED)

    def _with_parameters(self, posterior: ParameterDraws, mixed: bool) -> Scm:
        scm, graph = self.program, self.program.graph
        if not mixed:
            leaves = {
                name: graph.leaf("case", f"draw of {name}", tuple(draws.shape[1:]), draws.dtype)
                for name, draws in posterior.draws.items()
            }
            self.parameters = {leaves[name]: draws for name, draws in posterior.draws.items()}
            graph.cases |= self.parameters
            return with_sites(scm, {name: [fixed_at(scm.sites[name], leaf)] for name, leaf in leaves.items()})
        noise = graph.leaf("noise", DRAW)
        draw = replace(computed_site(DRAW, noise, "Normal"), noise=noise)
        scm = replace(scm, sites={DRAW: draw, **scm.sites})
        picked = {name: _picked(name, draws, draw.marker) for name, draws in posterior.draws.items()}
        return with_sites(scm, {name: [fixed_at(scm.sites[name], value)] for name, value in picked.items()})

    def _action(self, name: str, value: Any) -> Node | Varying:
        site, position = locate(self.scm, name)
        if _is_rule(value):
            return self._functions.action(name, value)

        def whole(node: Node) -> Node:
            return node if position is None else put(site.marker, position, node)

        return self._value(settable(site), position, value, "do", partial(self._functions.action, name), whole)  # type: ignore[return-value]

    def _action_value(self, site: Site, position: int | None, value: Any) -> Node:
        found = self._value(site, position, value, "do")
        assert isinstance(found, Node)
        return found

    def _spread(self, name: str, value: Any) -> dict[str, Any]:
        """`value` for each of the sites that `name` stands for."""
        sites = self.sites(name)
        if len(sites) == 1 and sites[0].name == name:
            return {name: value}

        def element(value: Any, position: int) -> Any:
            if isinstance(value, Varying):
                return Varying([element(form, position) for form in value.forms], value.codes)
            return arrays.take(value, position) if isinstance(value, Node) else value

        return {site.name: element(value, position) for position, site in enumerate(sites)}

    def _value(
        self,
        site: Site,
        position: int | None,
        value: Any,
        argument: str,
        read_rule: Callable[[Any], Node] | None = None,
        finish: Callable[[Node], Node] = lambda node: node,
    ) -> Node | Interval | Varying:
        """One value, or `each` of many. Evidence may also be an interval or missing, and an action a rule."""
        name, is_evidence = site.name if position is None else element_name(site, position), argument == "given"
        like, subject = (
            site.marker if position is None else arrays.take(site.marker, position),
            f"{argument} for site {name!r}",
        )
        categories = category_count(self.program.sites[site.name]) * (argument == "do")

        def special(item: Any) -> Any:
            if isinstance(item, Interval) and not is_evidence:
                raise Error(f"{subject} must be one value, for do(x) to set. An interval can go to given=.")
            if _is_rule(item) and read_rule is None:
                raise Error(f"{subject} must be a number here. A function or a distribution can go to do= or v.do.")
            return item if isinstance(item, Interval) else read_rule(item) if read_rule and _is_rule(item) else None

        def checked(values: Tensor) -> Tensor:
            values = checked_values(values, like, subject, categories)
            if self._check_value and not is_evidence and argument != "obs":
                distinct = values.unique()
                for number in (distinct if len(distinct) <= MOST_CHECKED else distinct[[0, -1]]).tolist():
                    self._check_value(site.name, number)
            return values

        if not isinstance(value, Each):
            if (form := special(value)) is not None:
                return form  # type: ignore[no-any-return]
            return finish(like.graph.constant(checked(as_numbers(self._coded(site, value), subject)[None])[0]))
        key = self.sweep.add(name, value)
        try:
            if site.name not in self.labels and (numbers := _plain_numbers(value.values)) is not None:
                return finish(self.sweep.leaf(key, checked(numbers)))
            values, others, codes = self._sorted(site, value.values, like, subject, is_evidence)
            forms = [None, *(None if other is None else special(other) for other in others)]
            if (is_number := codes == 0).any():
                if not is_number.all():  # the other rows are never read, but must pass the checks
                    values = values[np.where(is_number, np.arange(len(codes)), is_number.argmax())]
                forms[0] = finish(self.sweep.leaf(key, checked(values)))
        except CaseError as error:
            raise self.sweep.named(error, error.case) from None
        return Varying(forms, codes) if codes.any() else forms[0]  # type: ignore[return-value]

    def _sorted(
        self, site: Site, items: NDArray[Any], like: Node, subject: str, may_be_missing: bool
    ) -> tuple[Tensor, list[Any], NDArray[np.int64]]:
        """The items as numbers, the other forms that they take (None is missing), and each one's form, from 1."""
        import pandas as pd

        missing = pd.isna(items).reshape(len(items), -1).all(1) & may_be_missing
        if items.dtype != object and site.name not in self.labels:
            return torch.from_numpy(items.astype(float)), [None], missing.astype(np.int64)
        try:
            kinds, distinct = pd.factorize(items, use_na_sentinel=False)
        except (TypeError, ValueError):  # arrays can't be hashed
            kinds, distinct = np.arange(len(items)), items
        rows, codes, others = [], [], [None]
        for kind, first in enumerate(np.unique(kinds, return_index=True)[1]):
            item, row = distinct[kind], torch.zeros(like.shape, dtype=torch.float64, device="cpu")
            if is_other := isinstance(item, Interval) or _is_rule(item):
                others.append(item)
            elif not missing[first]:
                try:
                    row = checked_values(as_numbers(self._coded(site, item), subject)[None], like, subject)[0]
                except Error as error:
                    raise CaseError(str(error), int(first)) from None
            rows.append(row.double())
            codes.append(len(others) if is_other else int(missing[first]))
        return torch.stack(rows)[torch.from_numpy(kinds)], others, np.array(codes)[kinds]

    def _coded(self, site: Site, value: Any) -> Any:
        """A category's position, if `value` is its label. Where no label is a number, a number is itself a position."""
        labels = self.labels.get(site.name, ())
        value = value.item() if labels and isinstance(value, Tensor | np.generic) and not value.ndim else value
        if not labels or not np.isscalar(value):
            return value
        if isinstance(value, Real) and not any(isinstance(label, Real) for label in labels):
            return value
        require_known(value, labels, f"category of {site.name!r} called")
        return list(labels).index(value)


def settings(values: Any, argument: str) -> Mapping[str, Any]:
    """`values` by site. A table is `each` of its columns, and a Series is one row."""
    if values is None or isinstance(values, Mapping):
        return values or {}
    import pandas as pd

    if isinstance(values, pd.Series):
        return dict(values.dropna())
    if not isinstance(values, pd.DataFrame) and hasattr(values, "__arrow_c_stream__"):  # such as a polars table
        import pyarrow

        values = pyarrow.table(values).to_pandas()
    if not isinstance(values, pd.DataFrame):
        raise Error(f"{argument} must map site names to values, such as {{'X': 1}}, or be a DataFrame, not {values!r}.")
    if values.columns.has_duplicates or not len(values.columns):
        twice = values.columns[values.columns.duplicated()]
        raise Error(f"The table for {argument} has " + (f"two columns {twice[0]!r}." if len(twice) else "no columns."))
    return {name: each(column) for name, column in values.items()}


def names_in(names: Names | None, argument: str) -> list[str]:
    if not (names is None or isinstance(names, Iterable)):
        raise Error(f"{argument} must be a list of site names, not {names!r}.")
    return [names] if isinstance(names, str) else list(names if names is not None else ())


def _plain_numbers(items: NDArray[Any]) -> Tensor | None:
    """`items` if they are numbers with no gap, as a large table's are. They are only read, so no copy is needed."""
    if items.dtype == object or math.isnan(items.sum()):
        return None
    view = np.ascontiguousarray(items, dtype=float).view()
    with suppress(ValueError):
        view.flags.writeable = True  # pandas hands out read-only views, of which torch warns
    return torch.from_numpy(view if view.flags.writeable else view.copy())


def _attribute(model: Model, name: str, kind: Any) -> Any:
    return found if isinstance(found := getattr(model, name, None), kind) else None


def _is_rule(value: Any) -> bool:
    return callable(value) or isinstance(value, Distribution)


def _merge(found: dict[str, Any], more: Mapping[str, Any], argument: str) -> None:
    if twice := [name for name in more if name in found]:
        raise Error(f"{argument} names {listed(twice)} more than once. Give each site or element one value.")
    found |= more


def _picked(name: str, draws: Tensor, noise: Node) -> Node:
    """One of `draws`, each as likely as the next."""

    def function(share: Tensor) -> Tensor:
        return draws.to(share.device)[(share * len(draws)).long().clamp(0, len(draws) - 1)]

    op = Op("posterior", function, "trailing", key=name, steps=True)
    return noise.graph.apply(op, [ops.call("ndtr", noise)], tuple(draws.shape[1:]), draws.dtype)
