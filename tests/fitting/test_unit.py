"""One unit of a program with a data plate. Parameters are fixed by `poutine.do`, so that truths are closed forms."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.nn import PyroModule, PyroSample

import pa_sim as pa

ROWS = 40
_generator = torch.Generator().manual_seed(0)
Z = torch.randn(ROWS, generator=_generator) + 0.5
X = (torch.rand(ROWS, generator=_generator) < 0.5).float()
Y = torch.randn(ROWS, generator=_generator)
SLOPES = torch.tensor([2.0, 3.0])


def slopes():
    return pyro.sample("b", dist.Normal(0.0, 100.0).expand([2]).to_event(1))


def returned_values(z, x, y):
    b = slopes()
    with pyro.plate("data", len(y)):
        x = pyro.sample("X", dist.Bernoulli(logits=z), obs=x)
        pyro.sample("Y", dist.Normal(b[0] * x + b[1] * z, 1.0), obs=y)


def reads_its_arguments(z, x, y):
    b = slopes()
    with pyro.plate("data", ROWS):
        pyro.sample("X", dist.Bernoulli(logits=z), obs=x)
        pyro.sample("Y", dist.Normal(torch.stack([x, z], -1) @ b, 1.0), obs=y)


def subsamples(z, x, y):
    b = slopes()
    with pyro.plate("data", len(y), subsample_size=7) as rows:
        pyro.sample("X", dist.Bernoulli(logits=z[rows]), obs=x[rows])
        mean = pyro.deterministic("mean", b[0] * x[rows] + b[1] * pyro.subsample(z, 0))
        pyro.sample("Y", dist.Normal(mean, 1.0), obs=y[rows])


def one_matrix(z):
    b = slopes()
    with pyro.plate("data"):
        pyro.sample("X", dist.Bernoulli(logits=z[:, 2]), obs=z[:, 0])
        pyro.sample("Y", dist.Normal(z[:, [0, 2]] @ b, 1.0), obs=z[:, 1])


def takes_a_dict(data, n):
    b = slopes()
    pyro.sample("pilot", dist.Normal(b[0], 1.0), obs=torch.tensor(1.0))
    with pyro.plate("data", n), poutine.scale(scale=3.0):
        pyro.sample("X", dist.Bernoulli(logits=data["z"] + torch.zeros(n)), obs=data["x"])
        with poutine.mask(mask=~data["y"].isnan()):
            pyro.sample("Y", dist.Normal(b[0] * data["x"] + b[1] * data["z"], 1.0), obs=data["y"])


class Module(PyroModule):
    def __init__(self):
        super().__init__()
        self.b = PyroSample(dist.Normal(0.0, 1.0).expand([2]).to_event(1))

    def forward(self, z, x=None, y=None):
        b = self.b
        with pyro.plate("data", len(z)):
            x = pyro.sample("X", dist.Bernoulli(logits=z), obs=x)
            pyro.sample("Y", dist.Normal(self.b[0] * x + b[1] * z, 1.0), obs=y)


@pytest.mark.parametrize(
    ("model", "arguments"),
    [
        (returned_values, (Z, X, Y)),
        (returned_values, (Z, X, Y.numpy())),
        (reads_its_arguments, (Z, X, Y)),
        (subsamples, (Z, X, Y)),
        (one_matrix, (torch.stack([X, Y, Z], 1),)),
        (takes_a_dict, ({"z": Z, "x": X, "y": Y.index_fill(0, torch.tensor(0), torch.nan)}, ROWS)),
        (Module(), (Z, X, Y)),
        (Module(), (Z,)),
    ],
)
def test_every_way_to_write_one_model_gives_its_terms(model, arguments):
    unit = pa.unit(model, *arguments)
    assert unit.parameters_outside_plate == ("b",)
    result = pa.spurious(poutine.do(lambda: unit(), {"b": SLOPES}), "X", "Y", 1, seed=0)
    seen, done = (Z * Z.sigmoid()).sum() / Z.sigmoid().sum(), Z.mean()
    assert list(result) == ["row"]
    for estimate, truth in zip(result.levels, (2 + 3 * seen, 2 + 3 * done), strict=True):
        assert estimate.value == pytest.approx(float(truth), abs=4 * estimate.se + 1e-5)
        assert estimate.se < 0.05


def test_covariates_are_drawn_as_whole_rows_and_can_be_set():
    def model(z, group, y):
        with pyro.plate("groups", 2):
            level = pyro.sample("level", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(y)):
            pyro.sample("Y", dist.Normal(level[group] + z, 1.0), obs=y)

    unit = pa.unit(model, Z, (Z > 0).long(), Y)
    fixed = poutine.do(lambda: unit(), {"level": SLOPES})
    draws = pa.sample(fixed, 500, seed=0).to_frame()
    assert set(draws["z"]) == set(Z.tolist())
    assert ((draws["z"] > 0) == draws["group"]).all()
    mean = pa.expect(fixed, "Y", do={"group": 1}, seed=0)
    assert mean.value == pytest.approx(3 + float(Z.mean()), abs=4 * mean.se + 1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda z: dist.MultivariateNormal(torch.stack([z, -z], -1), torch.eye(2) + 0.5),
        lambda z: dist.MultivariateNormal(torch.zeros(2), scale_tril=z.exp()[:, None, None] * torch.eye(2)),
        lambda z: dist.Categorical(logits=torch.stack([z, -z, 0 * z], -1)),
        lambda z: dist.OneHotCategorical(probs=torch.stack([z, -z], -1).exp()),
        lambda z: dist.Normal(z[:, None], torch.ones(3)).to_event(1),
        lambda z: dist.LogNormal(z, 1.0),
        lambda z: dist.Beta(z.exp(), 2.0),
        lambda z: dist.StudentT(4.0, z, 1.0),
        lambda z: dist.Uniform(z, z + 1),
        lambda z: dist.NegativeBinomial(3.0, logits=z),
        lambda z: dist.ZeroInflatedPoisson(z.exp(), gate=z.sigmoid()),
        lambda z: dist.OrderedLogistic(z, torch.tensor([-1.0, 1.0])),
        lambda z: dist.TransformedDistribution(dist.Gamma(2.0, 1.0), dist.transforms.AffineTransform(z, 2.0)),
        lambda z: dist.MixtureSameFamily(
            dist.Categorical(torch.ones(len(z), 2)), dist.Normal(torch.stack([z, -z], -1), 1.0)
        ),
    ],
)
def test_a_site_loses_the_axis_of_the_rows_and_keeps_its_distribution(make):
    def model(z):
        with pyro.plate("data", len(z)):
            pyro.sample("Y", make(z))

    sites = poutine.trace(pa.unit(model, Z)).get_trace().nodes
    whole, value = make(sites["z"]["value"][None]), sites["Y"]["value"]
    assert value.shape == whole.event_shape
    assert sites["Y"]["fn"].log_prob(value).item() == pytest.approx(whole.log_prob(value[None]).item(), abs=1e-5)


def items(answers):
    with pyro.plate("items", answers.shape[1], dim=-1):
        difficulty = pyro.sample("difficulty", dist.Normal(0.0, 1.0))
    with pyro.plate("people", len(answers), dim=-2):
        ability = pyro.sample("ability", dist.Normal(0.0, 1.0))
        with pyro.plate("answered", answers.shape[1], dim=-1):
            pyro.sample("answer", dist.Bernoulli(logits=ability - difficulty), obs=answers)


def test_nested_plates():
    unit = pa.unit(items, torch.ones(5, 3))
    assert unit.parameters_outside_plate == ("difficulty",)
    assert {name: value.shape for name, value in unit().items()} == {"ability": (1,), "answer": (3,)}
    with pytest.raises(pa.Error, match="Any of the plates 'people', 'answered'"):
        pa.unit(items, torch.ones(3, 3))
    assert pa.unit(items, torch.ones(3, 3), plate="people")()["answer"].shape == (3,)


def test_an_inner_plate_is_not_taken_for_the_rows_unless_it_is_named():
    def topics(words):
        with pyro.plate("documents", 6) as index:
            shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
            with pyro.plate("words", 4):
                pyro.sample("word", dist.Categorical(shares), obs=words[:, index])

    words = torch.zeros(4, 6, dtype=torch.long)
    with pytest.raises(pa.Error, match=r"Any of the plates 'documents', 'words'.*plate='documents'"):
        pa.unit(topics, words)
    assert pa.unit(topics, words, plate="documents")()["word"].numel() == 4
    assert pa.unit(topics, words, plate="words").parameters_outside_plate == ("shares",)


def in_plate(body):
    def model(z, x, y):
        with pyro.plate("data", len(y)) as rows:
            body(z, x, y, rows)

    return model


def observe(name, mean, value):
    return pyro.sample(name, dist.Normal(mean, 1.0), obs=value)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (in_plate(lambda z, x, y, rows: observe("Y", z - z.mean(), y)), "reads other rows"),
        (in_plate(lambda z, x, y, rows: observe("Y", Z[rows], y)), "outside its arguments"),
        (in_plate(lambda z, x, y, rows: observe("Y", Z, y)), "Pass each column"),
        (in_plate(lambda z, x, y, rows: [observe("Y", x, y), observe("X", z, x)]), "before site 'X' observes"),
        (in_plate(lambda z, x, y, rows: [observe("X", z, 2 * x), observe("Y", x, y)]), "a function of the argument"),
        (in_plate(lambda z, x, y, rows: pyro.factor("fit", -(y**2))), "The factor 'fit'"),
        (in_plate(lambda z, x, y, rows: observe("z", z, y)), "names both a site and a covariate"),
        (lambda z, x, y: [observe(f"Y{i}", z[i], y[i]) for i in pyro.plate("data", 3)], "no data plate"),
        (lambda z: None, "arguments that the model was fitted with"),
    ],
)
def test_refusals(model, cause):
    with pytest.raises(pa.Error, match=cause):
        pa.unit(model, Z, X, Y)


def test_global_state_is_left_alone():
    state = torch.get_rng_state()
    with poutine.trace() as outer:
        pa.unit(subsamples, Z, X, Y)
    assert not outer.trace.nodes
    assert torch.equal(state, torch.get_rng_state())
    assert len(pyro.plate("data", 10, subsample_size=3).indices) == 3


def test_a_program_with_a_data_plate_is_pointed_to_unit():
    for model in (returned_values, lambda: returned_values(Z, X, Y)):
        with pytest.raises(pa.Error, match=r"pa\.unit"):
            pa.spurious(model, "X", "Y", 1)
