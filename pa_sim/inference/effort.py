"""How hard to work on a query, and the count of work done."""

import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from pa_sim.errors import Error, require_known, whole_number
from pa_sim.progress import progress_bar
from pa_sim.scm.distributions.opaque import GLOBAL_STATE
from pa_sim.scm.expressions.graph import REAL

METHODS = ("auto", "exact", "importance", "rejection", "mcmc")
DEFAULT_BUDGET = 2**28  # a minute or so on a small model
DEFAULT_RELATIVE_TOL = 1e-3
DEFAULT_DEVICE = "cpu"
CPU_UNITS, CPU_NUMBERS = 2**17, 2**24  # torch's threads help from this size on, and a chunk takes at most 128 MB
GPU_UNITS, GPU_MEMORY_SHARE = 2**23, 1 / 16  # more than fills a GPU, in a share that leaves room for copies


class EffortOptions(TypedDict, total=False):
    """The keywords that every query of a model takes.

    Attributes
    ----------
    tol
        Stop once every standard error is at most this. The default is 0.1% of the outcome's prior sd.
    budget
        The most unit evaluations to spend, over all levels. Given without `tol`, it is all spent.
    method
        "auto", "exact", "importance", "rejection" or "mcmc".
    seed
        None draws from torch's global generator, and an int leaves that generator untouched.
    device
        "cpu", "cuda", and so on.
    progress
        Whether to show a bar. The default shows one on long work, in a terminal or a notebook.
    """

    tol: float | None
    budget: int | float | None
    method: str
    seed: int | None
    device: str | torch.device | None
    progress: bool | None


@dataclass
class Effort:
    """Checked options, the query's own random stream, and the unit evaluations `spent` so far."""

    tol: float | None
    budget: int
    spend_all: bool
    method: str
    generator: torch.Generator
    device: torch.device
    progress: bool | None
    spent: int = 0
    _bar: Any = None

    @staticmethod
    def for_trials() -> "Effort":
        """A fixed stream on the CPU, for examining a model before any engine runs."""
        return read_effort({"seed": 0, "device": "cpu"})

    @property
    def left(self) -> int:
        return self.budget - self.spent

    def spend(self, units: int) -> None:
        self.spent += units
        if self._bar is not None:
            self._bar.update(units)

    @contextmanager
    def showing(self, description: str, units: float, *, counting: bool = True) -> Iterator[Callable[[int], None]]:
        """A progress bar for the next `units` evaluations or, unless `counting`, for what the caller reports to it."""
        with progress_bar(units, description, self.progress, unit=" units", unit_scale=True) as bar:
            self._bar = bar if counting else None
            try:
                yield bar.update
            finally:
                self._bar = None

    def chunk(self, width: int) -> int:
        """How many units to evaluate at once, if each keeps `width` numbers alive."""
        if self.device.type != "cuda":
            _keep_freed_memory()
            return max(min(CPU_UNITS, CPU_NUMBERS // width), 1)
        memory = torch.cuda.get_device_properties(self.device).total_memory
        return max(min(GPU_UNITS, int(memory * GPU_MEMORY_SHARE) // (8 * width)), 1)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=REAL, device=self.device)

    def rough_uniform(self, *shape: int) -> Tensor:
        """On a grid of 2**-24, and twice as quick."""
        return torch.rand(shape, generator=self.generator, dtype=torch.float32, device=self.device).to(REAL)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal draws, made in float32 because that is several times quicker."""
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device=self.device).to(REAL)

    def shifts(self, *shape: int) -> Tensor:
        """Uniform shifts of a lattice."""
        return torch.randint(-(2**31), 2**31, shape, generator=self.generator, dtype=torch.int32, device=self.device)

    def seed(self) -> int:
        return int(torch.randint(2**32, (), generator=self.generator, device=self.device))


@cache
def _keep_freed_memory() -> None:
    """glibc maps each large block afresh, until it has seen a larger one freed. That is a third of a run's time."""
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


def read_effort(options: Mapping[str, Any]) -> Effort:
    for name in options:
        require_known(name, EffortOptions.__annotations__, "option")
    tol, budget, method = options.get("tol"), options.get("budget"), options.get("method", "auto")
    require_known(method, METHODS, "method")
    if tol is not None and (
        isinstance(tol, bool) or not isinstance(tol, numbers.Real) or not 0 < float(tol) < math.inf
    ):
        raise Error(f"tol must be a positive number, the standard error to reach, not {tol!r}.")
    device = _present(options.get("device"))
    return Effort(
        tol=None if tol is None else float(tol),
        budget=DEFAULT_BUDGET if budget is None else whole_number(budget, "budget"),
        spend_all=budget is not None and tol is None,
        method=method,
        generator=seeded(options.get("seed"), device),
        device=device,
        progress=options.get("progress"),
    )


def seeded(seed: object, device: torch.device) -> torch.Generator:
    if seed is None:
        with GLOBAL_STATE:
            seed = int(torch.randint(2**62, (), device="cpu"))
    # torch's CPU generator keeps only the low 32 bits of a seed.
    mixed = np.random.SeedSequence(whole_number(seed, "seed", least=0)).generate_state(1)
    return torch.Generator(device).manual_seed(int(mixed[0]))


@cache
def _working(device: torch.device) -> torch.device:
    """Some devices fail only when they are used."""
    torch.ones((), dtype=REAL, device=device).cpu()
    return device


def _present(name: Any) -> torch.device:
    try:
        return _working(torch.empty((), dtype=REAL, device=DEFAULT_DEVICE if name is None else name).device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).strip().splitlines()[0].split(". ")[0].rstrip(".")
        raise Error(f'The device {name!r} can\'t be used here ({reason}). Use device="cpu".') from error
