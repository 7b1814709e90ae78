"""Every engine on every device that is present, and on a make-believe one that refuses tensors from anywhere else."""

from contextlib import nullcontext

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pa_sim as pa
from experiments.benchmarks.launches import PRETEND, PretendDevice
from experiments.known import KNOWN
from pa_sim.models import example4, linear_gaussian, linear_gaussian_level
from tests.checks import assert_mean, assert_near, assert_terms


@pytest.fixture(params=[str(PRETEND), *(f"cuda:{index}" for index in range(torch.cuda.device_count()))])
def device(request, monkeypatch):
    def tagging_vmap(function, dims, vmap=torch.vmap):  # vmap's own wrappers would lose the tag
        def run(*values):
            tagged = [value for value in values if hasattr(value, "pretend")]
            return vmap(function, dims)(*values).to(tagged[0].device if tagged else values[0].device)

        return run

    monkeypatch.setattr(torch, "vmap", tagging_vmap)
    with PretendDevice() if request.param == str(PRETEND) else nullcontext() as mode:
        yield request.param
    assert mode is None or mode.calls > 10


def test_the_pretend_device_catches_a_stray_tensor():
    with PretendDevice(), pytest.raises(AssertionError, match="on the CPU"):
        torch.ones(2, device=PRETEND) + torch.ones(2)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *((name, "auto") for name in ("linear_gaussian", "counts", "categories", "threshold", "two_modes", "normal20")),
        ("obesity", "rejection"),
        ("rare_treatment", "mcmc"),
    ],
)
def test_sampled_terms(device, name, method):
    assert_terms(KNOWN[name].spurious(method=method, tol=0.03, seed=0, device=device), KNOWN[name].terms, 0.03)


def test_enumeration(device):
    assert_near(pa.expect(example4, "Y", given={"X": 1}, blocked=["Z2"], device=device), 649 / 300, 0)
    assert_mean(pa.sample(example4, 4000, given={"X": 1}, blocked=["Z2"], seed=0, device=device)["Y"], 649 / 300, 0.02)


@pytest.mark.parametrize("method", ["auto", "importance", "rejection", "mcmc"])
def test_draws(device, method):
    draws = pa.sample(linear_gaussian, 300, given={"X": 1.0}, blocked=["Z1"], method=method, seed=0, device=device)
    assert_mean(draws["Y"], linear_gaussian_level(1.0, ["Z1"]), 0.15)


def test_constants_tables_and_solved_mechanisms_follow_the_query(device):
    def model():
        z = pyro.sample("Z", dist.MultivariateNormal(torch.zeros(2), torch.eye(2)))
        shares = pyro.sample("P", dist.Dirichlet(torch.ones(3)))
        u = pyro.sample("U", dist.Normal(0.0, 1.0))
        pyro.deterministic("X", u + u**3)
        pyro.deterministic("Y", torch.tensor([1.0, 3.0])[(z[0] > 0).long()] + shares @ torch.arange(3.0) + u)

    assert_near(pa.expect(model, "Y", given={"X": 2.0}, tol=0.01, seed=0, device=device), 4.0, 0.01)


def test_tables_and_their_patches_follow_the_query(device):
    def model():
        z = pyro.sample("Z", dist.Normal(0.0, 1.0)).sigmoid()
        share = pyro.sample("S", dist.Beta(0.1 + 0.1 * z, 0.2 - 0.1 * z))
        count = pyro.sample("N", dist.NegativeBinomial(2.0, logits=(40 * z).log()))
        pyro.deterministic("Y", share * pyro.sample("K", dist.Binomial(30, z)) / (30 * z) + count.minimum(z + 1e4) / 40)

    assert_near(pa.expect(model, "Y", tol=0.01, seed=0, device=device), 1.5, 0.01)


def test_proofs_that_evidence_is_ruled_out_follow_the_query(device):
    def model():
        z = pyro.sample("Z", dist.Uniform(0.0, 1.0))
        switch = dist.Categorical(torch.stack([z + 1, 2 - z]))
        w = pyro.sample("W", dist.MixtureSameFamily(switch, dist.Normal(torch.stack([z, -z]), 1.0)))
        pyro.sample("X", dist.OrderedLogistic((z - 0.5).abs() * (w > 0) + z, torch.tensor([0.0, 1.0])))

    here, there = (pa.sample(model, 300, given={"X": 2}, blocked=["W", "X"], seed=0, device=d) for d in ("cpu", device))
    assert 0.3 < here.forced_mass < 0.7
    assert there.forced_mass == pytest.approx(here.forced_mass, abs=0.15)


def test_waiting_on_the_device_does_not_grow_with_the_sites():
    def waits(sites):
        def chain():
            z = 0.0
            for site in range(sites):
                z = torch.tanh(pyro.sample(f"Z{site}", dist.Normal(z, 1.0)))
            pyro.sample("X", dist.Bernoulli(logits=z))

        with PretendDevice() as mode:
            pa.expect(chain, f"Z{sites - 1}", given={"X": 1}, blocked=["Z0"], budget=20_000, seed=0, device=PRETEND)
        return mode.waits

    waits(10)  # a device is tried out the first time that it is named
    assert waits(40) == waits(10) > 0


def test_the_pretend_device_sees_waits_that_are_not_spelled_out():
    with PretendDevice() as mode:
        values = torch.tensor([1.0, -1.0, 2.0], device=PRETEND)
        values[values > 0].unique()
        torch.exp(values.view(3, 1), out=torch.empty(3, 1, device=PRETEND))
    assert (mode.waits, mode.uploads, mode.launches) == (2, 1, [3, 3, 3, 2, 3])


def test_constant_shapes_and_bounded_rates_need_no_wait():
    def waits(count):
        def model():
            total = 0.0
            for site in range(count):
                share = pyro.sample(f"share{site}", dist.Beta(2.0, 3.0))
                total = total + pyro.sample(f"count{site}", dist.Poisson(2 * share))
            pyro.deterministic("Y", total.sqrt())

        with PretendDevice() as mode:
            pa.expect(model, "Y", budget=20_000, seed=0, device=PRETEND)
        return mode.waits + mode.uploads

    assert waits(4) >= waits(8) > 0


@pytest.mark.parametrize("name", ["cuda:99", "gpu", "meta", np.nan])
def test_a_device_that_is_not_there(name):
    with pytest.raises(pa.Error, match="can't be used here"):
        pa.expect(example4, "Y", device=name)
