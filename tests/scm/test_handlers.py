"""Pyro's handlers and kinds of statement mean what they mean in Pyro. The truths are Gaussian closed forms."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.reparam import LocScaleReparam, TransformReparam

import pa_sim as pa
from tests.checks import assert_near


def confounded():
    """E[Z | X = x] is x / 5."""
    z = pyro.sample("Z", dist.Normal(0.0, 1.0))
    x = pyro.sample("X", dist.Normal(z, 2.0))
    pyro.deterministic("Y", x + 10 * z)


def see(model):
    return poutine.condition(model, {"X": torch.tensor(1.0)})


def act(model):
    return poutine.do(model, {"X": torch.tensor(-4.0)})


@pytest.mark.parametrize("model", [see(act(confounded)), act(see(confounded))])
def test_evidence_on_a_site_outlasts_an_action_on_it(model):
    assert_near(pa.expect(model, "Y", seed=0), -2.0, 0.03)


def test_an_action_replaces_that_of_a_handler():
    model = act(confounded)
    assert_near(pa.expect(model, "Y", do={"X": 7.0}, seed=0), 7.0, 0.03)
    assert_near(pa.expect(model, "Y", seed=0), -4.0, 0.03)


def test_a_handler_may_act_with_a_sampled_value():
    def policy():
        poutine.do(confounded, {"X": pyro.sample("dose", dist.Uniform(2.0, 4.0))})()

    assert_near(pa.expect(policy, "Y", given={"dose": 2.5}, seed=0), 2.5, 0.03)


def test_a_replayed_value_has_no_weight():
    guide = poutine.trace(lambda: pyro.sample("X", dist.Delta(torch.tensor(5.0)))).get_trace()
    assert_near(pa.expect(poutine.replay(confounded, guide), "Y", seed=0), 5.0, 0.03)


def test_reparameterising_changes_no_answer():
    model = poutine.reparam(confounded, {"X": LocScaleReparam(0.0)})
    assert_near(pa.spurious(model, "X", "Y", 1.0, seed=0).total, 2.0, 0.03)

    def shifted():
        with pyro.plate("pair", 2), poutine.reparam(config={"X": TransformReparam()}):
            shift = dist.transforms.AffineTransform(3.0, 2.0)
            pyro.sample("X", dist.TransformedDistribution(dist.Normal(0.0, 1.0), [shift]))

    assert_near(pa.expect(shifted, lambda v: v["X"].sum(), seed=0), 6.0, 0.01)


def test_a_conditioned_root_is_a_parameter():
    def model():
        z, slope = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in ("Z", "slope"))
        pyro.deterministic("Y", pyro.sample("X", dist.Normal(z, 2.0)) + slope * z)

    assert_near(pa.spurious(poutine.condition(model, {"slope": torch.tensor(5.0)}), "X", "Y", 1.0).total, 1.0, 0.02)


def test_an_impossible_observation_of_a_root_is_refused():
    def model():
        pyro.sample("rate", dist.Exponential(1.0), obs=torch.tensor(-1.0))
        confounded()

    with pytest.raises(pa.Error, match="rate"):
        pa.expect(model, "Y")


def test_the_program_goes_on_with_an_observation_as_it_gave_it():
    def model():
        z = pyro.sample("Z", dist.Normal(0.0, 1.0))
        with pyro.plate("three", 3):
            x = pyro.sample("X", dist.Normal(z, 1.0), obs=torch.tensor(2.0))
        pyro.deterministic("Y", x.sum() + z)

    assert_near(pa.expect(model, "Y", seed=0), 2 + 1.5, 0.003)


def test_scales_and_masks_weigh_observations():
    def model():
        z = pyro.sample("Z", dist.Normal(0.0, 1.0))
        weights, is_seen = torch.tensor([0.5, 2.5, 9.0]), torch.tensor([True, True, False])
        with pyro.plate("data", 3), poutine.scale(scale=weights), poutine.mask(mask=is_seen):
            pyro.sample("X", dist.Normal(z, 1.0), obs=torch.tensor([2.0, -2.0, 50.0]))

    assert_near(pa.expect(model, "Z", seed=0), -1.0, 0.003)


def test_a_mask_under_to_event_counts():
    def model(prior):
        z = pyro.sample("Z", prior)
        seen = dist.Normal(z, torch.ones(2)).mask(torch.tensor([True, False])).to_event(1)
        pyro.sample("X", seen, obs=torch.tensor([3.0, torch.nan]))

    assert_near(pa.expect(lambda: model(dist.Normal(0.0, 1.0)), "Z", seed=0), 1.5, 0.003)
    with pytest.raises(pa.Error, match="'Z' is drawn under a mask"):
        pa.expect(lambda: model(dist.Normal(torch.zeros(1), 1.0).mask(False).to_event(1)), lambda v: v["Z"][0])


def test_padding_may_mask_latent_sites_too():
    def model():
        z = pyro.sample("Z", dist.Normal(0.0, 1.0))
        with pyro.plate("data", 2), poutine.mask(mask=torch.tensor([True, False])):
            pyro.sample("X", dist.Normal(pyro.sample("W", dist.Normal(z, 1.0)), 1.0), obs=torch.tensor([3.0, 0.0]))

    assert_near(pa.expect(model, "Z", seed=0), 1.0, 0.005)


def test_obs_mask_imputes():
    def model():
        z = pyro.sample("Z", dist.Normal(0.0, 1.0))
        with pyro.plate("data", 2):
            pyro.sample("X", dist.Normal(z, 1.0), obs=torch.tensor([3.0, 0.0]), obs_mask=torch.tensor([True, False]))

    assert_near(pa.expect(model, lambda v: v["X"].sum(), seed=0), 4.5, 0.01)


def test_a_deltas_density_is_a_weight():
    def model():
        z = pyro.sample("Z", dist.Normal(0.0, 1.0))
        pyro.sample("W", dist.Delta(2 * z, log_density=-0.7 * z))

    assert_near(pa.expect(model, "W", seed=0), -1.4, 0.01)


@pytest.mark.parametrize("weigh", [poutine.mask(mask=False), poutine.scale(scale=0.5)])
def test_a_weighted_latent_site_is_drawn_but_takes_no_evidence(weigh):
    assert_near(pa.expect(weigh(confounded), lambda v: v["X"] ** 2, seed=0), 5.0, 0.03)
    with pytest.raises(pa.Error, match=r"'Z' is drawn under a mask or a scale at line \d+ of test_handlers.py"):
        pa.expect(weigh(confounded), "Z", given={"X": 1.0})


@pytest.mark.parametrize("handler", [poutine.do, poutine.condition])
def test_a_handler_around_the_query_is_refused(handler):
    with handler(data={"X": torch.tensor(1.0)}), pytest.raises(pa.Error, match="around this query sets 'X'"):
        pa.expect(confounded, "Y")


def test_parameters_stay_trainable_and_unchanged():
    def model():
        spread = pyro.param("spread", lambda: 1 + torch.rand(()), constraint=dist.constraints.positive)
        pyro.sample("Y", dist.Normal(pyro.param("level", torch.randn(())) + spread, spread))

    with pyro.get_param_store().scope():
        estimate = pa.expect(model, "Y")
        parameters = [pyro.param(name) for name in ("spread", "level")]
        assert all(each.unconstrained().requires_grad for each in parameters)
        assert_near(estimate, sum(parameters).item(), 0)


def test_a_query_leaves_torchs_generator_alone():
    before = torch.get_rng_state()
    pa.expect(lambda: pyro.sample("Y", dist.Normal(0.123, 1.0)), "Y", seed=0)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("sizes", [[10**8], [10**4, 10**4]])
def test_a_huge_plate_is_refused(sizes):
    def model():
        with pyro.plate_stack("cells", sizes):
            pyro.sample("Z", dist.Normal(0.0, 1.0))

    with pytest.raises(pa.Error, match=r"100,000,000 .* at line \d+ of test_handlers.py"):
        pa.expect(model, "Z")


@pytest.mark.parametrize("goes_on_with_the_result", [False, True])
def test_evidence_on_a_computed_site_whichever_tensor_the_program_keeps(goes_on_with_the_result):
    shift = 1.25 + goes_on_with_the_result  # so that neither record is taken for the other, and left unchecked

    def model():
        moved = pyro.sample("Z", dist.Normal(0.0, 1.0)) + shift
        recorded = pyro.deterministic("D", moved)
        pyro.sample("Y", dist.Normal(2 * (recorded if goes_on_with_the_result else moved), 1.0))

    conditioned = poutine.condition(model, {"D": torch.tensor(3.0)})
    assert pa.expect(conditioned, lambda v: v["Y"] + v["Z"], tol=1e-3, seed=0).value == pytest.approx(
        9 - shift, abs=4e-3
    )
