"""Running a program on some rows of its data plate, out of sight of the caller's handlers."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import _PYRO_STACK
from pyro.poutine.subsample_messenger import SubsampleMessenger
from torch import Tensor
from torch.distributions import Distribution, Transform


@dataclass(frozen=True)
class Statement:
    """One `pyro.sample`, `pyro.deterministic` or `pyro.factor` call.

    Attributes
    ----------
    given
        The value of `obs=`, or of a deterministic site.
    plates
        For each plate around it, outermost first, its axis in the value, counted from the left. A loop has none.
    """

    name: str
    distribution: Any
    given: Tensor | None
    plates: dict[str, int | None]
    infer: dict[str, Any]

    @property
    def is_deterministic(self) -> bool:
        return bool(self.infer.get("_deterministic"))

    @property
    def is_factor(self) -> bool:
        return isinstance(self.distribution, dist.Unit)

    @property
    def is_observed(self) -> bool:
        return self.given is not None and not self.is_deterministic


class _Answers(Messenger):  # type: ignore[misc]
    """Hands each statement to `answer`, which sees the handlers outside this one, and no others."""

    def __init__(self, answer: Callable[[Statement], Tensor]) -> None:
        super().__init__()
        self.answer = answer

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        d, given = message["fn"], message["value"]
        given = None if given is None else torch.as_tensor(given)
        while isinstance(d, dist.MaskedDistribution):
            d = d.base_dist
        if given is not None and not message["infer"].get("_deterministic"):
            d = d.expand(torch.broadcast_shapes(d.batch_shape, given.shape[: given.ndim - len(d.event_shape)]))
        frames = message["cond_indep_stack"]
        plates = {frame.name: None if frame.dim is None else len(d.batch_shape) + frame.dim for frame in frames}
        inner = _PYRO_STACK[_PYRO_STACK.index(self) :]
        del _PYRO_STACK[-len(inner) :]
        try:
            value = self.answer(Statement(message["name"], d, given, plates, message["infer"]))
        finally:
            _PYRO_STACK.extend(inner)
        message.update(value=value, done=True, stop=True)


@contextmanager
def _resized(single: str | None) -> Iterator[None]:
    """The plate `single` has one row, and no other subsamples. No handler can overrule a `subsample_size`."""

    def subsample(name: str, size: int | None = None, *_: object) -> tuple[int, int, Tensor | None]:
        size = 1 if name == single else size
        return (-1, -1, None) if size is None else (size, size, torch.arange(size))

    original = vars(SubsampleMessenger)["_subsample"]
    SubsampleMessenger._subsample = staticmethod(subsample)
    try:
        yield
    finally:
        SubsampleMessenger._subsample = original


def run(program: Callable[[], object], answer: Callable[[Statement], Tensor], single: str | None = None) -> None:
    """Run `program`, with `answer` giving each statement's value, and with one row in the plate `single`."""
    with _resized(single), _Answers(answer):
        program()


def without_axis(d: Any, axis: int) -> Any:
    """The distribution `d` without a batch axis of length one. torch can add such an axis, but not remove it."""
    if isinstance(d, dist.torch_distribution.ExpandedDistribution):
        base, added = d.base_dist, len(d.batch_shape) - len(d.base_dist.batch_shape)
        base = base if axis < added else without_axis(base, axis - added)
        shape = _dropped(d.batch_shape, axis)
        return base if base.batch_shape == shape else base.expand(shape)
    batch, constraints = d.batch_shape, getattr(type(d), "arg_constraints", {})

    def shorn(part: Any, name: str, event: int) -> Any:
        if isinstance(part, Distribution):
            return without_axis(part, axis) if part.batch_shape[: axis + 1] == batch[: axis + 1] else part
        if isinstance(part, list):
            return [shorn(item, name, event) for item in part]
        if isinstance(part, Transform):
            part = copy.copy(part)
            vars(part).update({key: shorn(item, "", len(d.event_shape)) for key, item in vars(part).items()})
        elif isinstance(part, Tensor):
            if isinstance(constraints, dict) and (known := name.removeprefix("_unbroadcasted_")) in constraints:
                event = getattr(constraints[known], "event_dim", event)
            place = axis - len(batch) - event  # from the right, as broadcasting counts
            if name in ("_param", "probs", "logits"):
                place = axis - part.ndim
            return part.squeeze(place) if part.ndim >= -place else part
        return part

    smaller, done = copy.copy(d), dict[int, Any]()
    for name, part in vars(d).items():  # torch tells `probs` from `logits` by which of them `_param` is
        vars(smaller)[name] = done.setdefault(id(part), shorn(part, name, len(d.event_shape)))
    smaller._batch_shape = _dropped(batch, axis)
    return smaller


def _dropped(shape: Sequence[int], axis: int) -> torch.Size:
    return torch.Size([*shape[:axis], *shape[axis + 1 :]])
