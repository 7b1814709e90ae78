"""What each Pyro statement means, once the program's own handlers have had their say."""

import math
import threading
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from pyro.poutine.do_messenger import DoMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor
from torch.distributions import Distribution, Transform

from pa_sim.errors import Error
from pa_sim.scm.distributions.mechanisms import ByRecipe, checks
from pa_sim.scm.distributions.opaque import Opaque
from pa_sim.scm.expressions import arrays, ops
from pa_sim.scm.expressions.graph import REAL, Graph, Node, leaf_of
from pa_sim.scm.recording.choices import Choices
from pa_sim.scm.recording.lines import user_line
from pa_sim.scm.recording.recorder import Recorder
from pa_sim.scm.sites import Site, marker_for

Message = dict[str, Any]

MOST_SITES = 5_000  # reading takes seconds by then, and a longer program wants a plate
MOST_NOISE, MOST_OBSERVED = 20_000, 1_000_000
WRAPPERS = (dist.MaskedDistribution, torch.distributions.Independent)
BEFORE_DO = "{} (before do)"  # `poutine.do` keeps the old statement, and evidence on it still counts


class Handler(Messenger):  # type: ignore[misc]
    """Stands outside the program's own handlers, and hides its statements from the caller's."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()

    def statement(self, message: Message) -> None:
        raise NotImplementedError

    def _pyro_param(self, message: Message) -> None:
        message["stop"] = threading.get_ident() == self._thread

    def _pyro_sample(self, message: Message) -> None:
        if threading.get_ident() != self._thread:
            return
        name, d, message["stop"] = message["name"], message["fn"], True
        if type(d).__name__ != "_Subsample":
            self.statement(message)
            message["done"] = True
        elif d.subsample_size is not None and d.subsample_size < d.size:
            raise Error(f"Plate {name!r} subsamples, which would change the unit. Remove subsample_size.")
        elif d.size > MOST_OBSERVED:
            raise Error(f"Plate {name!r} has {d.size:,} elements{user_line()}, and the limit is {MOST_OBSERVED:,}.")


def intervener(message: Message) -> DoMessenger | None:
    """The `poutine.do` that sets this site. The statement that other handlers see still has the old mechanism."""
    handlers = _PYRO_STACK[::-1] if "_intervener_id" in message else ()
    return next((h for h in handlers if isinstance(h, DoMessenger) and h.data.get(message["name"]) is not None), None)


def inputs_of(message: Message) -> Iterator[tuple[str, Tensor]]:
    """Every tensor that a statement is given, under a name that is the same in every run."""
    handler = intervener(message)
    pending = [(key, message[key]) for key in ("fn", "value", "mask", "scale")]
    pending.append(("action", handler and handler.data[message["name"]]))
    seen = set()
    for name, item in pending:
        if isinstance(item, Tensor):
            yield name, item
        elif isinstance(item, list):
            pending += [(f"{name}.{position}", part) for position, part in enumerate(item)]
        elif isinstance(item, Distribution | Transform) and id(item) not in seen:
            seen.add(id(item))
            pending += [(f"{name}.{key}", part) for key, part in vars(item).items() if "_cache" not in key]


class Weighting(NamedTuple):
    """Where a statement's log density counts, if not everywhere, and what it is multiplied by."""

    mask: Node | None
    scale: Node


class Uneven(NamedTuple):
    """The sites that must be read another way, because paths differ on them."""

    observed: frozenset[str] = frozenset()  # on some paths only, or at different values, so they become factors
    selected: frozenset[str] = frozenset()  # from existing tensors, as by `max`, so none of those is the site


class Reading(Handler):
    """One run of the program, which answers each statement with a stand-in value and notes its mechanism.

    Attributes
    ----------
    inputs
        What each statement was given, for the check against the program itself.
    depths
        How many choices came before each site.
    steps, copies
        When each computed site's tensor was made, and the sites that record a copy or a piece of another.
    """

    def __init__(self, graph: Graph, choices: Choices, claims: dict[int, Any], uneven: Uneven) -> None:
        super().__init__()
        self.graph, self.choices, self.uneven = graph, choices, uneven
        self.recorder = Recorder(graph, choices, claims)
        self.sites: dict[str, Site] = {}
        self.inputs: dict[str, dict[str, Node | Tensor]] = {}
        self.depths: dict[str, int] = {}
        self.steps: dict[str, int] = {}
        self.copies: set[str] = set()
        self._restoring = ExitStack()

    def run(self, program: Callable[[Any], object]) -> None:
        with self._restoring, self, self.recorder.recording():
            program(self)

    def value_of(self, site: Site) -> Tensor:
        """A tensor that stands for a site of an earlier reading."""
        with self.recorder.watching(False):
            self.recorder.bind(value := site.example.clone(), site.marker)
        return value

    def result(self, name: str, value: Tensor) -> None:
        """Note what a function of sites returned."""
        with self.recorder.watching(False):
            self.inputs[name] = {"value": self.recorder.node(value)}
            self._add(name, self.recorder.node(value), value, "function")

    def _pyro_post_param(self, message: Message) -> None:
        with self.recorder.watching(False):  # however it was initialised, it is fixed now
            self.recorder.memory.forget(value := message["value"])
            if (unconstrained := getattr(value, "unconstrained", lambda: None)()) is not None:
                self.recorder.memory.forget(unconstrained)

    def statement(self, message: Message) -> None:
        name, d, recorder = message["name"], message["fn"], self.recorder
        if name in self.inputs:
            raise Error(f"Two sites are named {name!r}{user_line()}. Give each a name of its own.")
        if len(self.sites) >= MOST_SITES:
            raise Error(f"The model has over {MOST_SITES:,} sites, which is the limit. Use a pyro.plate for a loop.")
        if not isinstance(d, Distribution):
            raise Error(f"Site {name!r} needs a distribution, such as dist.Normal(0.0, 1.0), not {d!r}.")
        if (size := math.prod((*d.batch_shape, *d.event_shape))) > (most := MOST_OBSERVED):
            raise Error(f"Site {name!r} has {size:,} numbers for one unit{user_line()}, and the limit is {most:,}.")
        with recorder.watching(False):
            given = inputs_of(message)
            self.inputs[name] = {key: recorder.peek(tensor) or tensor.clone() for key, tensor in given}
            if (handler := intervener(message)) is None:
                message["value"] = self._stated(name, message)
                return
            if message["is_observed"] and not is_computed(message):
                self._stated(BEFORE_DO.format(name), message)
            action = torch.as_tensor(handler.data[name])
            message["value"] = self._add(name, recorder.node(action), action)
            # The handler gives the program its own copy of the action, which must stand for the site.
            self._restoring.callback(setattr, handler, "data", handler.data)
            handler.data = ChainMap({name: message["value"]}, handler.data)

    def _stated(self, name: str, message: Message) -> Any:
        d, weight = self._unwrapped(message)
        value = None if message["value"] is None else torch.as_tensor(message["value"])
        if isinstance(d, dist.Unit):
            self._factor(name, self.recorder.node(d.log_factor), weight)
            return value
        if isinstance(d, dist.Delta):
            is_counted = weight.mask is None or weight.mask.number is None
            if is_counted and (log_density := self.recorder.node(d.log_density)).number != 0:
                self._factor(f"{name} (density)", log_density, weight)
            computed, value = (message["value"], None) if is_computed(message) else (d.v, value)
            return self._computed(name, computed, value, message["is_observed"])
        if value is not None and not message["is_observed"]:  # as `poutine.replay` sets it, with no weight
            return self._add(name, self.recorder.node(value), value)
        return self._sampled(name, d, value, weight, message)

    def _unwrapped(self, message: Message) -> tuple[Any, Weighting]:
        """The distribution under any `.mask` and `.to_event`, and the weight of each element of its batch."""

        def node(value: Tensor | float) -> Node:
            if isinstance(value, Tensor):
                return self.recorder.node(value)
            return self.graph.constant(value, torch.bool if isinstance(value, bool) else REAL)

        d, mask, scale = (
            message["fn"],
            node(True if message["mask"] is None else message["mask"]),
            node(message["scale"]),
        )
        while isinstance(d, WRAPPERS):
            if isinstance(d, dist.MaskedDistribution):
                mask = ops.logic("and", mask, node(d._mask))
            else:
                ones = (1,) * d.reinterpreted_batch_ndims
                mask, scale = (
                    arrays.reshape(each, each.shape + ones) if each.shape else each for each in (mask, scale)
                )
            d = d.base_dist
        return d, Weighting(None if mask.number else mask, scale)

    def _add(self, name: str, mechanism: Node, example: Tensor, kind: str = "deterministic", **details: Any) -> Tensor:
        self.recorder.bind(value := example.clone(), marker := marker_for(name, mechanism, example.dtype))
        self._note(Site(name, marker, mechanism, kind, example.dtype, example, line=user_line(), **details))
        return value

    def _note(self, site: Site) -> None:
        self.sites[site.name], self.depths[site.name] = site, len(self.choices.made)

    def _computed(self, name: str, computed: Tensor, value: Tensor | None, is_observed: bool) -> Tensor:
        """A `value` other than the computed one was put there by a handler or by `obs=`."""
        if value is not None and not (is_observed and self.recorder.tracks(computed)):
            return self._add(name, self.recorder.node(value), value)
        if value is not None and (self.recorder.tracks(value) or name in self.uneven.observed):
            raise Error(f"Site {name!r} is computed, and is observed{user_line()} at a value that isn't constant.")
        if block := self.recorder.memory.block(computed):
            self.steps[name] = block.step
        result, is_copy = self.recorder.claim(computed, name, name not in self.uneven.selected)
        marker, observation = self.recorder.node(result), None if value is None else self.graph.constant(value)
        example = result.clone()
        self._note(
            Site(
                name,
                marker,
                marker.inputs[0],
                "deterministic",
                result.dtype,
                example,
                observation=observation,
                line=user_line(),
            )
        )
        self.copies |= {name} if is_copy else set()
        return result

    def _factor(self, name: str, log_weight: Node, weight: Weighting, **details: Any) -> None:
        log_weight = log_weight if weight.mask is None else ops.where(weight.mask, ops.cast(log_weight, REAL), 0.0)
        scaled = arrays.total(ops.mul(log_weight, weight.scale))
        self._add(name, scaled, torch.zeros((), dtype=REAL), "factor", counted=weight.mask, **details)

    def _sampled(self, name: str, d: Any, observed: Tensor | None, weight: Weighting, message: Message) -> Tensor:
        recorder, is_scaled = self.recorder, weight.scale.number != 1
        shape = (*message["kwargs"].get("sample_shape", next(iter(message["args"]), ())), *d.batch_shape)
        if observed is not None:
            shape = torch.broadcast_shapes(observed.shape[: observed.ndim - len(d.event_shape)], shape)
        if math.prod(shape) > MOST_OBSERVED:
            raise Error(
                f"Site {name!r} has shape {tuple(shape)}{user_line()}, and the limit is {MOST_OBSERVED:,} numbers."
            )
        if shape != d.batch_shape:
            with recorder.watching(True):
                d = d.expand(shape)
        mechanism, example = (lowering := ByRecipe(name, recorder)).mechanism(d)
        details: dict[str, Any] = {"checks": tuple(checks(d, recorder))}

        if observed is not None:
            seen = recorder.node(observed)
            if weight.mask or is_scaled or seen.value is None or name in self.uneven.observed:
                point = arrays.expand(ops.cast(seen, mechanism.dtype), mechanism.shape)
                density = Opaque(name, d, recorder).log_density(point)
                self._factor(f"{name} (observed)", density, weight, **details)
                return self._add(name, seen, observed)
            is_root = not self.choices.made and not any(
                isinstance(each, Node) for each in self.inputs[message["name"]].values()
            )
            if is_root and _is_possible(d, observed):  # it says nothing of any other noise
                return self._add(name, seen, observed)
            details["observation"] = arrays.expand(seen, mechanism.shape)
        elif not name.endswith("_unobserved"):  # `obs_mask` masks only the elements that it then discards
            details["counted"] = self.graph.constant(False, torch.bool) if is_scaled else weight.mask

        details["noise"] = next(leaf for leaf in self.graph.leaves(mechanism.mask)[::-1] if leaf_of(leaf).name == name)
        if lowering.scored:
            slot = self.graph.leaf("slot", name, mechanism.shape, mechanism.dtype)
            details["density"] = (arrays.total(Opaque(name, d, recorder).log_density(slot)), slot)
        kind, exogenous = type(d).__name__, bool(message["infer"].get("exogenous"))
        value = self._add(name, mechanism, example, kind, exogenous=exogenous, **details)
        if observed is None or (observed.shape, observed.dtype) == (value.shape, value.dtype):
            return value
        with recorder.watching(True):  # the program goes on with the observation as it gave it
            corner: Any = (*[0] * (value.ndim - observed.ndim), *map(slice, observed.shape))
            return value[corner].to(observed.dtype)


def unwrapped(d: Any) -> Any:
    while isinstance(d, WRAPPERS):
        d = d.base_dist
    return d


def is_computed(message: Mapping[str, Any]) -> bool:
    """Whether this is a `Delta` at its own value, which is how `pyro.deterministic` and `poutine.reparam` put it."""
    point, value = unwrapped(message["fn"]), message["value"]
    if not isinstance(point, dist.Delta) or not isinstance(value, Tensor):
        return False
    return point.v is value or (point.v.data_ptr() == value.data_ptr() and point.v._base is not None)


def _is_possible(d: Any, value: Tensor) -> bool:
    try:
        return bool(d.support.check(value).all() and d.log_prob(value).isfinite().all())
    except (NotImplementedError, RuntimeError, IndexError):
        return False
