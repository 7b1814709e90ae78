"""Interval arithmetic is never too narrow: each value that noise can give lies in the range that was claimed for it."""

import random

import pyro
import pyro.distributions as dist
import pytest
import torch

from experiments.checks import torch_calls
from experiments.checks.outcomes import executed
from pa_sim.scm import read_model
from pa_sim.scm.expressions import ops
from pa_sim.scm.expressions.graph import CPU, REAL, Graph, union, walk
from pa_sim.scm.expressions.intervals import ranges
from pa_sim.scm.expressions.program import evaluate

POINTS = 200


def assert_covered(root, rng, reach):
    """For every node under `root`, with some noise held at one value and the rest anywhere within `reach`."""
    generator, spread = torch.Generator().manual_seed(rng.getrandbits(32)), min(reach, 6.0)
    values, held = {}, {}
    for leaf in root.graph.leaves(union([root])):
        noise = torch.rand((POINTS, 1, *leaf.shape), generator=generator, dtype=REAL) * 2 - 1
        noise[: POINTS // 4] = noise[: POINTS // 4].round()  # the ends and the centre
        values[leaf] = spread * noise
        if rng.random() < 0.25:
            values[leaf] = held[leaf] = values[leaf][-1:]
    nodes = [node for node in walk([root]) if node.inputs and not node.dtype.is_complex]
    for node, value, ends in zip(nodes, evaluate(nodes, values, CPU), ranges(nodes, held, reach=reach), strict=True):
        value, low, high = (each.to(REAL) for each in (value, *ends))
        slack = 1e-6 * (1 + value.abs().nan_to_num(0.0, 0.0)) * bool(node.flow)
        assert not ((value < low - slack) | (value > high + slack)).any(), (node, node.inputs)


@pytest.mark.parametrize("name", [*ops.OPERATIONS, -3, -2, -0.5, 0, 1.5, 3])
def test_each_operation(name):
    op, rng = ops.OPERATIONS.get(name) or ops.power(name), random.Random(0)
    binary = {"add", "sub", "mul", "scale", "div", "pow", "maximum", "minimum", "logaddexp", "and", "or", "xor"}
    count = 3 if name == "where" else 2 if name in {*binary, *ops.COMPARISONS, "nonzero product"} else 1
    for _ in range(25):
        graph = Graph()
        operands = [
            ops.add(ops.mul(graph.leaf("noise", str(j)), rng.choice([0.25, 1, 4])), rng.choice([-2, -1, 0, 0.25, 1]))
            for j in range(count)
        ]
        operands = [ops.call("round", each) if rng.random() < 0.3 else each for each in operands]
        if is_logic := name in ("and", "or", "xor", "not"):
            operands = [ops.call("gt", each, 0.0) for each in operands]
        if name == "where":
            operands[0] = ops.call("gt", operands[0], 0.0)
        dtype = torch.bool if is_logic or name in ops.COMPARISONS else REAL
        dtype = rng.choice([torch.bool, torch.long, torch.float32]) if name == "cast" else dtype
        assert_covered(ops.pointwise(op, *operands, dtype=dtype), rng, rng.choice([1.0, 1.0, torch.inf]))


@pytest.mark.parametrize("first", [0, 1])
def test_random_programs(first):
    for seed in range(1000 + first, 1000 + len(torch_calls.ALL_FORMS), 8):
        rng = random.Random(seed)
        model = executed(torch_calls.composed(seed, rng)[0])["model"]
        assert_covered(read_model(model).sites["R"].marker, rng, rng.choice([0.3, 1.0, torch.inf]))


def mixed(logits, components):
    return dist.MixtureSameFamily(dist.Categorical(logits=logits), components)


@pytest.mark.parametrize(
    "law",
    [
        lambda z: dist.Categorical(logits=3 * z),
        lambda z: dist.Categorical(torch.cat([z.relu(), torch.ones(1)])),
        lambda z: dist.OrderedLogistic(4 * z[0], z.exp().cumsum(0)),
        lambda z: mixed(z[:2], dist.Normal(z[1:], z[:2].exp())),
        lambda z: mixed(z, dist.Poisson(z.flip(0).exp())),
        lambda z: mixed(z.expand(2, 3), dist.Gamma(torch.tensor([[1.0], [3.0]]), z.exp())),
    ],
)
def test_laws_with_a_table_of_parameters(law):
    def model():
        pyro.sample("R", law(pyro.sample("Z", dist.Normal(torch.zeros(3), 0.5).to_event(1))))

    rng, site = random.Random(0), read_model(model).sites["R"]
    for reach in (0.3, 1.0, 3.0, torch.inf) * 3:
        assert_covered(site.marker, rng, reach)


def test_a_range_is_found_once_unless_cases_or_known_values_move_it():
    graph, calls = Graph(), []
    noise, case = graph.leaf("noise", "Z"), graph.leaf("case", "x")
    slow = ops.custom("slow", lambda z: calls.append(z) or z.tanh(), noise, monotone=(1,))
    root = ops.add(slow, case)
    for values in ([0.0, 1.0], [5.0, 7.0]):
        graph.cases[case] = torch.tensor(values, dtype=torch.float64)
        assert [end.item() for end in ranges([root], {})[0]] == [values[0] - 1, values[1] + 1]
    assert len(calls) == 2
    assert [end.item() for end in ranges([root], {noise: torch.zeros(1, 1)})[0]] == [5, 7]
