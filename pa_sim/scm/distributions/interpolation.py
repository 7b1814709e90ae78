"""The quantile of a log Gamma or a logit Beta, as a piecewise polynomial in its noise and the logs of its shapes.

A *column* has a cell for each short stretch of the noise, within one small box of the shapes. It is fitted to the
exact quantile when its box is first met, and kept. So an element costs the same however widely the shapes vary.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import product
from threading import Lock
from typing import Any

import numpy as np
import torch
from numpy.polynomial.chebyshev import cheb2poly, chebpts1
from numpy.typing import NDArray
from torch import Tensor

from pa_sim.scm.distributions.batches import patched
from pa_sim.scm.expressions.graph import CPU, REAL, uploaded

Solver = Callable[..., tuple[Tensor, Tensor]]  # from the noise and the shapes: the quantile, and its slope in the noise
Powers = tuple[int, ...]

# In the noise, at its centre, which is 2.5 times the error in probability. The second is near the solver's own.
TOLERANCES = {torch.float32: 2e-6, torch.float64: 2e-9}
MOST_LOOSENING = 400.0  # of that in the tails, which hold little probability
# For 0, 1 and 2 varying shapes: the cells in one sd of the noise, the sds that they reach, and the highest degree in
# float32 and in float64. Widened noise reaches 8.3 sds in float32, and the widest 22. These meet the tolerances for any
# Gamma, and for a Beta unless both shapes are under about a half.
LAYOUTS = (32, 24.0, 2, 4), (16, 8.5, 4, 6), (8, 8.5, 5, 8)
BEND = 4.0  # in sds: with varying shapes, cells grow from about here on, which more than halves the cost of a fit
BOX = math.log(2) / 2  # its width in the log of a shape
LEAST_BOX, BOXES = -21, 59  # the shapes from 2**-10 to 2**18, and a box at each end for all the others
MOST_LISTED = 32  # distinct values of constant shapes, each with columns of its own


def interpolated(
    solver: Solver, z: Tensor, shapes: Sequence[Tensor], constants: Sequence[Tensor | None], is_drawn: bool
) -> Tensor:
    """The quantile, to the tolerance of the dtype. `constants` has a copy on the CPU of each shape that is one.

    Noise that `is_drawn` in float32 is within reach of a table for constant shapes, which then needs no wait.
    """
    fixed = {at: value.numpy() for at, value in enumerate(constants) if value is not None}
    rows = np.stack(np.broadcast_arrays(*fixed.values()), -1) if fixed else np.zeros(0)
    listed = rows.reshape(-1, len(fixed)) if fixed else rows[None]
    if len(listed) > 1:
        listed, position = np.unique(listed, axis=0, return_inverse=True)
    if len(listed) > MOST_LISTED:
        return interpolated(solver, z, shapes, [None] * len(shapes), is_drawn)
    varying = {id(shape): shape for at, shape in enumerate(shapes) if at not in fixed}  # Student's t has one twice
    places = (
        [*fixed].index(at) if at in fixed else len(fixed) + [*varying].index(id(s)) for at, s in enumerate(shapes)
    )
    table = _table(solver, tuple(places), tuple(map(tuple, listed.tolist())), z.dtype, z.device)
    key = uploaded(position.reshape(rows.shape[:-1]), z.device, torch.int32) if len(listed) > 1 else None
    value, is_whole = table(z, key, [*varying.values()], is_drawn and z.dtype is torch.float32)
    if varying:
        value.add_(_mode(*shapes))
    if not is_whole:
        z, value = torch.broadcast_tensors(z, value, *shapes)[:2]
        value = patched(value.contiguous(), value.isnan(), lambda *p: solver(*map(Tensor.double, p))[0], z, *shapes)
    return value.expand(np.broadcast_shapes(z.shape, *(shape.shape for shape in shapes)))


class _Table:
    """The columns that have been met, in shape (terms, cells). Where a polynomial would be too rough, it is NaN.

    Each cell has polynomials of a few degrees, and a batch takes the lowest that serves all of its columns.
    `places` says where each shape is, in one of the `listed` rows of constants followed by the shapes that vary.
    """

    def __init__(
        self, solver: Solver, places: Powers, listed: Sequence[Sequence[float]], real: torch.dtype, device: torch.device
    ) -> None:
        self.solver, self.places, self.listed, self.real = solver, places, listed, real
        self.axes = max(places) + 1 - len(listed[0])
        self.density, self.reach, *degrees = LAYOUTS[self.axes]
        self.degrees, self.bend = range(2, degrees[real is REAL] + 1)[-3:], BEND**-2 if self.axes else 0.0
        self.half = math.ceil(self.density * self.reach / math.sqrt(1 + self.bend * self.reach**2) + 0.5)
        terms = [(degree, *powers) for degree in self.degrees for powers in _powers(1 + self.axes, degree)]
        self.terms = {term: row for row, term in enumerate(terms)}
        self._centres = np.zeros(len(listed) * BOXES**self.axes, dtype=np.int32)  # 0 until the column is fitted
        self._too_low, self._lock = np.zeros_like(self._centres), Lock()  # how many of the degrees leave a NaN in it
        self._on_device = (torch.empty((len(self.terms), 0), dtype=real, device=device),) * 2

    def __call__(self, z: Tensor, key: Tensor | None, shapes: Sequence[Tensor], is_inside: bool) -> tuple[Tensor, bool]:
        """The values, and whether every element had a polynomial. `key` is each element's row of `listed`."""
        points = list[Tensor]()
        for shape in shapes:
            box = _cell(point := shape.to(self.real).log().div_(BOX), LEAST_BOX, LEAST_BOX + BOXES - 1).sub_(LEAST_BOX)
            key, points = box if key is None else box.add(key, alpha=BOXES), [*points, point]
        met = np.arange(len(self.listed))
        if shapes or not is_inside:  # one wait tells which columns are needed, and whether they reach far enough
            flags = torch.cat([z.new_zeros(len(self._centres)), torch.stack(z.aminmax())])
            if shapes and key is not None:
                flags.scatter_(0, key.flatten().long(), z.new_ones(()).expand(key.numel()))
            found = flags.cpu().numpy()
            met, is_inside = np.flatnonzero(found[:-2]) if shapes else met, bool(abs(found[-2:]).max() < self.reach)
        coefficients, centres = self._covering(met)
        too_low = int(self._too_low[met].max())
        degree = self.degrees[min(too_low, len(self.degrees) - 1)]
        if self.bend:
            point = torch.addcmul(z.new_full((), self.density**-2), z, z, value=self.bend / self.density**2)
        points.insert(0, point.rsqrt_().mul_(z) if self.bend else z * self.density)
        cell = _cell(points[0], -self.half, self.half)
        cell = cell.add_(self.half) if key is None else cell + centres.index_select(0, key.flatten()).view(key.shape)
        index, spare = cell.flatten(), list[Tensor]()

        def polynomial(powers: Powers) -> Tensor:
            """Horner's rule in each coordinate in turn, for the terms that start with these powers."""
            if len(powers) == len(points):
                out = spare.pop() if spare else z.new_empty(cell.shape)
                torch.index_select(coefficients[self.terms[degree, *powers]], 0, index, out=out.view(-1))
                return out
            value = polynomial((*powers, top := degree - sum(powers)))
            for power in reversed(range(top)):
                spare.append(lower := polynomial((*powers, power)))
                torch.addcmul(lower, value, points[len(powers)], out=value)
            return value

        return polynomial(()), is_inside and too_low < len(self.degrees)

    def _covering(self, keys: NDArray[Any]) -> tuple[Tensor, Tensor]:
        """The coefficients and the centres of the columns on the device, with these among them."""
        with self._lock:
            if len(new := keys[self._centres[keys] == 0]):
                old, columns, centres = self._on_device[0], [self._fitted(key) for key in new], self._centres.copy()
                centres[new] = old.shape[1] + self.half + (2 * self.half + 1) * np.arange(len(new))
                firsts = [self.terms[degree, *[0] * (1 + self.axes)] for degree in self.degrees]
                self._too_low[new] = [int(column[firsts, 1:-1].isnan().any(1).sum()) for column in columns]
                whole = torch.cat([old, uploaded(torch.cat(columns, 1), old.device)], 1)
                self._centres, self._on_device = centres, (whole, uploaded(centres, old.device))
            return self._on_device

    def _fitted(self, key: int) -> Tensor:
        """One column. Each is solved for by itself, so that its last digits don't depend on what was met with it."""
        position, *boxes = np.unravel_index(key, (len(self.listed), *[BOXES] * self.axes))
        column = torch.full((len(self.terms), 2 * self.half + 1), math.nan, dtype=self.real, device=CPU)
        if any(box in (0, BOXES - 1) for box in boxes):
            return column
        nodes, matrices = _interpolation(1 + self.axes, self.degrees)
        z = (nodes[0] + torch.arange(1 - self.half, self.half, device=CPU)) / self.density
        z = z / (1 - self.bend * z * z).sqrt()
        varying = (((node + box + LEAST_BOX) * BOX).exp() for node, box in zip(nodes[1:], boxes, strict=True))
        given = [*(z.new_full((1, 1), value) for value in self.listed[int(position)]), *varying]
        value, slope = self.solver(z, *(shapes := [given[place] for place in self.places]))
        allowed = TOLERANCES[self.real] * slope * (z * z / 5).exp().clamp(max=MOST_LOOSENING)
        allowed += torch.finfo(self.real).eps / 2 * value.abs()
        value = value - _mode(*shapes) if self.axes else value
        column[:, 1:-1] = torch.cat(
            [(kept @ value).where((rest @ value).abs().sum(0) <= allowed.amin(0), math.nan) for kept, rest in matrices]
        )
        return column


_table = lru_cache(maxsize=128)(_Table)


def _mode(a: Tensor, b: Tensor | None = None) -> Tensor:
    """The polynomials leave this out, since a large shape would show the rounding of their coordinates in it."""
    return a.log() if b is None else (a / b).log_()


def _cell(x: Tensor, least: int, most: int) -> Tensor:
    """The nearest whole number, which even for a NaN is within the limits. It is taken from `x` in place."""
    x.sub_(whole := x.round())
    return whole.to(torch.int32).clamp_(least, most)


def _powers(dimensions: int, degree: int) -> list[Powers]:
    return [powers for powers in product(range(degree + 1), repeat=dimensions) if sum(powers) <= degree]


@cache
def _interpolation(dimensions: int, degrees: range) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """Nodes within a half of zero, which determine a Chebyshev series of one degree more than any of these.

    Also, for each degree, the matrices from values there to the polynomial that the series is up to that degree, and
    to the rest of its terms, which bound the error.
    """
    size, line, matrices = degrees[-1] + 2, list[float](), []
    pending = list(chebpts1(size))
    while pending:  # Leja's order keeps every leading part of the line spread out
        line.append(pending.pop(int(np.argmax([abs(x * 1e-9 + np.prod(x - np.array(line))) for x in pending]))))
    every = np.array(_powers(dimensions, size - 1))
    nodes = np.array(line)[every]
    to_series = np.linalg.inv(np.cos(np.arccos(nodes)[:, None] * every).prod(2))
    in_powers = np.stack([np.pad(cheb2poly(np.eye(k + 1)[k]), (0, size - 1 - k)) for k in range(size)], 1)
    to_powers = in_powers[every[:, None], every].prod(2) * 2.0 ** every.sum(1)[:, None]
    for kept in (every.sum(1) <= degree for degree in degrees):
        matrices.append(
            (torch.from_numpy(to_powers[kept][:, kept] @ to_series[kept]), torch.from_numpy(to_series[~kept]))
        )
    return torch.from_numpy(nodes.T[..., None] / 2), matrices
