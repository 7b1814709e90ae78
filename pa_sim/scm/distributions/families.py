"""The standard laws that every continuous site is built from. A site's value is `quantile` at its noise."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from pa_sim.scm.distributions.batches import iterated
from pa_sim.scm.distributions.interpolation import interpolated
from pa_sim.scm.distributions.special import (
    LOG_HALF,
    Tails,
    beta_tails,
    gamma_tails,
    in_float64,
    log_beta,
    log_one_minus_exp,
    normal_cdf,
    normal_log_density,
    normal_score,
    normal_tails,
)
from pa_sim.scm.expressions import arrays, ops
from pa_sim.scm.expressions.graph import REAL, Node, Op, Range, Shape, if_all, runner
from pa_sim.scm.expressions.intervals import corners, ranges

MOST_STEPS = 60  # a ceiling only: the iteration stops once it has converged
# Fitting a table costs about as much as solving for so many elements. Constant shapes need one column, which soon pays.
FEWEST_INTERPOLATED = 2**13, 2**7
FREE_NOISE = 4.0  # a count whose noise reaches so far each way is taken to have its whole support
LOG_PI = math.log(math.pi)


@dataclass(frozen=True, eq=False)
class Family:
    """A law on the line. Each function takes the law's parameters after its first argument.

    A quantile is right to about 1e-9 in probability in float64, and to 1e-6 in float32.

    Attributes
    ----------
    quantile, at_rank
        The value at standard normal noise. A law that would turn the noise into a uniform also gives the value at one.
    log_density, tails
        The log density or mass, and the log of P(X <= x) and P(X > x), for any x.
    cdf
        P(X <= x), where that is quicker than `tails`.
    mean, largest
        Each builds an expression from the parameters' expressions: the mean, if it has a closed form, and the last of
        the values 0, 1, 2, ... of a finite law.
    mode
        Where a continuous law's density is greatest, if that is known.
    discrete
        Whether the values are whole numbers.
    heavy
        Whether the tails may be too heavy for a mean.
    sampler
        Draws values from a generator, for a law whose quantile is slow.
    shape
        Gives the value's shape from the parameters' expressions. Without it the law is *elementwise*: each element
        has parameters of its own, and the quantile is monotone in each.
    monotone, bounds
        For a law that has a `shape`: whether its quantile is monotone in each parameter all the same, and a rule for
        the quantile's range, from those of the noise and the parameters.
    prepare, prepare_rank
        The `Op.prepare` of the law's nodes, and a function that may give a quicker `at_rank` for the node of a draw.
    key
        With `name`, it identifies a law that is made from others.
    """

    name: str
    quantile: Callable[..., Tensor]
    log_density: Callable[..., Tensor]
    tails: Callable[..., Tails]
    mean: Callable[..., ops.Operand] | None = None
    support: tuple[float, float] = (-math.inf, math.inf)
    mode: Callable[..., Tensor | float] | None = None
    discrete: bool = False
    heavy: bool = False
    at_rank: Callable[..., Tensor] | None = None
    cdf: Callable[..., Tensor] | None = None
    largest: Callable[..., ops.Operand] | None = None
    sampler: Callable[..., Tensor] | None = None
    shape: Callable[..., Shape] | None = None
    monotone: bool = False
    bounds: Callable[..., Range | None] | None = None
    prepare: Callable[[Node], Callable[..., Tensor] | None] | None = None
    prepare_rank: Callable[[Node], Callable[..., Tensor] | None] = lambda node: None
    key: Hashable = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Family) and (self.name, self.key) == (other.name, other.key)

    def __hash__(self) -> int:
        return hash((self.name, self.key))

    @property
    def elementwise(self) -> bool:
        return self.shape is None

    def draw(self, noise: Node, *parameters: Node) -> Node:
        return self._node("quantile", self.quantile, noise, parameters)

    def log_weight(self, value: Node, *parameters: Node) -> Node:
        return self._node("log_density", self.log_density, value, parameters)

    def log_below(self, value: Node, *parameters: Node) -> Node:
        function = torch.special.log_ndtr if self is NORMAL else lambda *given: self.tails(*given)[0]
        return self._node("log_below", function, value, parameters)

    def log_above(self, value: Node, *parameters: Node) -> Node:
        if self is NORMAL:
            return self.log_below(ops.call("neg", value))
        return self._node("log_above", lambda *given: self.tails(*given)[1], value, parameters)

    def noise_at(self, value: Node, *parameters: Node) -> Node:
        """The largest noise at which the quantile is at most `value`."""
        if self is NORMAL:
            return value
        return self._node("noise_at", lambda *given: normal_score(*self.tails(*given)), value, parameters)

    def _node(self, name: str, function: Callable[..., Tensor], first: Node, parameters: tuple[Node, ...]) -> Node:
        op = Op(name, function, "trailing", key=self, atoms=if_all, monotone=(0,) * self.elementwise)
        op = replace(op, prepare=self.prepare) if self.prepare else op
        if name == "quantile":
            op = replace(op, steps=self.discrete, limits=self.support, poles=lambda node: self.heavy)
            op = replace(op, bounds=self._quantile_bounds if self.elementwise else self._shaped_bounds)
        elif name == "log_density":
            op = replace(op, bounds=self._density_bounds)
        elif name != "noise_at":
            op = replace(op, limits=(-math.inf, 0.0))
        shape = self.shape(*parameters) if self.shape else parameters[0].shape if parameters else first.shape
        return first.graph.apply(op, [arrays.expand(ops.cast(first, REAL), shape), *parameters], shape, REAL)

    def _quantile_bounds(self, node: Node, inputs: Sequence[Range]) -> Range | None:
        """Noise that runs free gives the whole support, which spares a search for the quantile at infinity."""
        (low, high), *parameters = inputs
        far = FREE_NOISE if self.discrete else math.inf
        if not (parameters and ((low <= -far) & (high >= far)).all()):
            return corners(runner(node), inputs)
        if not self.discrete or self.support[0] != 0:
            return None
        at_zero = corners(lambda *given: self.log_density(torch.zeros_like(low), *given), parameters)
        if (at_zero[1] == -math.inf).any():  # the law may be certain of a value other than zero
            return corners(runner(node), inputs)
        last = self.largest(*node.inputs[1:]) if self.largest else math.inf
        top: Any = parameters[node.inputs.index(last) - 1][1] if last in node.inputs else last
        most = torch.where(at_zero[0] == 0, 0.0, math.inf).clamp(max=math.inf if isinstance(top, Node) else top)
        return torch.zeros_like(most), most

    def _shaped_bounds(self, node: Node, inputs: Sequence[Range]) -> Range | None:
        if self.bounds and any(end.isfinite().any() for end in inputs[0]):
            return self.bounds(*((low.to(REAL), high.to(REAL)) for low, high in inputs))
        if self.largest is None:
            return None
        low, last = torch.zeros_like(inputs[0][0]), self.largest(*node.inputs[1:])
        return low, low + (float(ranges([last], {})[0][1].max()) if isinstance(last, Node) else last)

    def _density_bounds(self, node: Node, inputs: Sequence[Range]) -> Range:
        (low, high), *parameters = inputs
        top = torch.full_like(low, 0.0 if self.discrete else math.inf)
        if self.name == "Categorical" and low is high:
            top = self.log_density(low, parameters[0][1]).clamp(max=0.0)
        elif self.discrete and self.elementwise:
            at_most = corners(lambda *given: self.tails(high, *given)[0], parameters)[1]
            at_least = corners(lambda *given: self.tails(low - 1, *given)[1], parameters)[1]
            top = torch.minimum(at_most.nan_to_num(0.0, 0.0, -math.inf), at_least.nan_to_num(0.0, 0.0, -math.inf))
        elif self.mode and all(least is most for least, most in parameters):
            given = [least for least, _ in parameters]
            top = self.log_density((self.mode(*given) + torch.zeros_like(low)).clamp(low, high), *given)
        return torch.full_like(top, -math.inf), top


def family_of(node: Node) -> Family:
    """The law of a quantile, or of bare noise."""
    return node.op.key if isinstance(node.op.key, Family) else NORMAL


def _within(inside: Tensor, log_density: Tensor) -> Tensor:
    return torch.where(inside, log_density, -math.inf)


def _complete(above: Tensor) -> Tails:
    return log_one_minus_exp(above), above


def _mirrored(x: Tensor, small: Tensor) -> Tails:
    """The tails of a symmetric law, from the log of the smaller one."""
    large = log_one_minus_exp(small)
    return torch.where(x < 0, small, large), torch.where(x < 0, large, small)


def _exponential(z: Tensor) -> Tensor:
    if z.dtype is torch.float64:
        return -torch.special.log_ndtr(-z)  # type: ignore[no-any-return]
    small = normal_cdf(-z.abs())  # four times as quick, and good until it underflows at 13
    return torch.where(z > 0, small.log(), (-small).log1p_()).neg_()


def _half_normal_tails(x: Tensor) -> Tails:
    x = x.clamp(min=0)
    return torch.erf(x * math.sqrt(0.5)).log(), torch.special.log_ndtr(-x) - LOG_HALF


def _half_normal(z: Tensor) -> Tensor:
    far = -torch.special.ndtri(normal_cdf(-z) / 2)
    return torch.where(z < 0, math.sqrt(2) * torch.erfinv(normal_cdf(z)), far)


def _half_cauchy(z: Tensor) -> Tensor:
    near = torch.tan(math.pi / 2 * normal_cdf(-z.abs()))
    return torch.where(z < 0, near, 1 / near)


def _standard(name: str, *functions: Any, **known: Any) -> Family:
    """A law with no parameters, whose density is greatest at zero."""
    return replace(Family(name, *functions, **known), mode=lambda: 0.0)


NORMAL = _standard("Normal", lambda z: z, normal_log_density, normal_tails, lambda: 0.0, cdf=normal_cdf)
UNIFORM = _standard(
    "Uniform",
    normal_cdf,
    # The slack admits evidence at an end that the program holds in float32.
    lambda x: _within((x - 0.5).abs() <= 0.5 + 1e-7, x.new_zeros(())),
    lambda x: (x.clamp(0, 1).log(), torch.log1p(-x.clamp(0, 1))),
    lambda: 0.5,
    support=ops.UNIT,
    at_rank=lambda u: u,
)
EXPONENTIAL = _standard(
    "Exponential",
    _exponential,
    lambda x: _within(x >= 0, -x),
    lambda x: _complete(-x.clamp(min=0)),
    lambda: 1.0,
    support=ops.POSITIVE,
    at_rank=lambda u: (-u).log1p_().neg_(),
)
HALF_NORMAL = _standard(
    "HalfNormal",
    _half_normal,
    lambda x: _within(x >= 0, normal_log_density(x) - LOG_HALF),
    _half_normal_tails,
    lambda: math.sqrt(2 / math.pi),
    support=ops.POSITIVE,
    at_rank=lambda u: u.erfinv().mul_(math.sqrt(2)),
)
LAPLACE = _standard(
    "Laplace",
    lambda z: z.sign() * (_exponential(z.abs()) + LOG_HALF),
    lambda x: LOG_HALF - x.abs(),
    lambda x: _mirrored(x, LOG_HALF - x.abs()),
    lambda: 0.0,
    at_rank=lambda u: torch.minimum(u, 1 - u).mul_(2).log_().copysign_(u - 0.5),
)
LOGISTIC = _standard(
    "Logistic",
    lambda z: _exponential(z) - _exponential(-z),
    lambda x: logsigmoid(x) + logsigmoid(-x),
    lambda x: (logsigmoid(x), logsigmoid(-x)),
    lambda: 0.0,
    at_rank=torch.logit,
)
GUMBEL = _standard(
    "Gumbel",
    lambda z: torch.where(z < 10, -_exponential(-z).log(), _exponential(z)),
    lambda x: -x - torch.exp(-x),
    lambda x: (-torch.exp(-x), torch.where(x < 50, log_one_minus_exp(-torch.exp(-x)), -x)),
    lambda: 0.5772156649015329,
    at_rank=lambda u: u.log().neg_().log_().neg_(),
)
CAUCHY = _standard(
    "Cauchy",
    lambda z: z.sign() / torch.tan(math.pi * normal_cdf(-z.abs())),
    lambda x: -LOG_PI - torch.log1p(x * x),
    lambda x: _mirrored(x, torch.atan(1 / x.abs()).log() - LOG_PI),
    lambda: math.nan,
    heavy=True,
    at_rank=lambda u: torch.minimum(u, 1 - u).mul_(math.pi).tan_().reciprocal_().copysign_(u - 0.5),
)
HALF_CAUCHY = _standard(
    "HalfCauchy",
    _half_cauchy,
    lambda x: _within(x >= 0, -LOG_PI - LOG_HALF - torch.log1p(x * x)),
    lambda x: (x.clamp(min=0).atan().log() - LOG_PI - LOG_HALF, (1 / x.clamp(min=0)).atan().log() - LOG_PI - LOG_HALF),
    lambda: math.nan,
    support=ops.POSITIVE,
    heavy=True,
)


def _near_quantile(z: Tensor, a: Tensor, b: Tensor | None = None) -> Tensor:
    """Nearly the quantile of logit Beta(a, b), or of log Gamma(a): its skewness is right, and its tails are heavier."""
    spread, skew = (1 / a, -1 / a) if b is None else (1 / a + 1 / b, 1 / b - 1 / a)
    return (a if b is None else a / b).log() + skew * (2 + z * z) / 6 + z * (spread + (spread * z / 3) ** 2).sqrt()


def _log_concave(name: str, log_kernel: Callable[..., Tensor], tails: Callable[..., Tails], **known: Any) -> Family:
    """A law whose quantile has to be solved for. On a large batch, a table stands in for that."""
    solver = partial(_solved, log_kernel, tails)

    def quantile(z: Tensor, *shapes: Tensor, constants: Sequence[Tensor | None] = (), is_drawn: bool = False) -> Tensor:
        sizes = [part.numel() for part in (z, *shapes)]
        fewest = FEWEST_INTERPOLATED[bool(constants) and all(each is not None for each in constants)]
        if not min(sizes) or (z.dtype is torch.float64 and max(sizes) < fewest):
            return solver(*(part.double() for part in (z, *shapes)))[0].to(z.dtype)
        constants = constants or [shape.cpu() if shape.numel() == 1 else None for shape in shapes]
        return interpolated(solver, z, shapes, constants, is_drawn)

    def log_density(y: Tensor, *shapes: Tensor) -> Tensor:
        return log_kernel(y, *shapes) - _log_whole(*shapes)

    def prepare(node: Node) -> Callable[..., Tensor] | None:
        constants, is_drawn = [shape.value for shape in node.inputs[1:]], not node.inputs[0].inputs
        return partial(quantile, constants=constants, is_drawn=is_drawn) if node.op.name == "quantile" else None

    return Family(name, quantile, in_float64(log_density), tails, prepare=prepare, **known)


def _log_whole(*shapes: Tensor) -> Tensor:
    return log_beta(*shapes) if shapes[1:] else torch.lgamma(*shapes)


def _solved(
    log_kernel: Callable[..., Tensor], tails: Callable[..., Tails], z: Tensor, *shapes: Tensor
) -> tuple[Tensor, Tensor]:
    """The quantile of a log-concave law, by Halley's method on the log of the nearer tail, and its slope in `z`."""

    def step(turn: int, x: Tensor, target: Tensor, side: Tensor, most: Tensor, *given: Tensor) -> list[Tensor]:
        tail = torch.where(side > 0, *tails(x, *given))
        miss, slope = target - tail, side * torch.exp(log_kernel(x, *given[:-1]) - given[-1] - tail)
        score = given[0] - ((given[0] + given[1]) * x.sigmoid() if shapes[1:] else x.exp())
        change = miss / slope
        x = torch.minimum(x + change / (1 + change * (score - slope) / 2).clamp(0.5, 2.0), most)
        return [miss.abs() > 1e-3, x]  # the error after a step is about the cube of that before it

    log_whole, finite = _log_whole(*shapes), z.nan_to_num(math.nan, 0.0, 0.0)
    target, side = torch.special.log_ndtr(-finite.abs()), torch.where(z < 0, 1.0, -1.0)
    # Bernstein's bound keeps a step from overshooting into the gamma law's doubly exponential tail.
    most = z.new_full((), math.inf) if shapes[1:] else (shapes[0] + torch.sqrt(-2 * shapes[0] * target) - target).log()
    start = torch.minimum(_near_quantile(finite.clamp(-1e6, 1e6), *shapes), most)
    given = [part.flatten() for part in torch.broadcast_tensors(start, target, side, most, *shapes, log_whole)]
    found = iterated(step, given[:1], given[1:], MOST_STEPS).view(start.shape)
    return torch.where(z.isinf(), z, found), (normal_log_density(z) - log_kernel(found, *shapes) + log_whole).exp()


def sample_log_gamma(generator: torch.Generator, a: Tensor) -> Tensor:
    if not (a < 0.1).any():
        return torch._standard_gamma(a, generator=generator).log_()
    boost = torch.rand(a.shape, dtype=a.dtype, device=a.device, generator=generator).log() / a  # avoids underflow
    return torch._standard_gamma(a + 1, generator=generator).log_() + boost


LOG_GAMMA = _log_concave(
    "Gamma",
    lambda y, a: a * y - y.exp(),
    gamma_tails,
    mode=torch.log,
    sampler=sample_log_gamma,
)
LOGIT_BETA = _log_concave(
    "Beta",
    lambda y, a, b: a * y - (a + b) * softplus(y, threshold=40),
    beta_tails,
    mode=lambda a, b: torch.log(a / b),
    sampler=lambda generator, a, b: sample_log_gamma(generator, a) - sample_log_gamma(generator, b),
)
