"""Pyro's autoguides on models that they cannot start alone, and the automatic guide."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import autoguide as auto
from torch.distributions import constraints

import inference
from benchmarks import posteriors, svi_defaults
from inference import ModelError

fit = partial(inference.fit, progress=False, seed=0)
Y = 2 + torch.randn(30, generator=torch.Generator().manual_seed(0))
GUIDES = [
    auto.AutoNormal,
    auto.AutoDelta,
    auto.AutoDiagonalNormal,
    auto.AutoMultivariateNormal,
    auto.AutoLowRankMultivariateNormal,
    auto.AutoLaplaceApproximation,
    auto.AutoStructured,
    auto.AutoGaussian,
    auto.AutoNormalMessenger,
    auto.AutoHierarchicalNormalMessenger,
]


def draws_of(result, name, draws=2000):
    return result.sample(draws=draws, seed=0).posterior[name].values[0]


def flat(y):
    mean = pyro.sample("mean", dist.ImproperUniform(constraints.real, (), ()))
    pyro.sample("meanless", dist.HalfCauchy(1.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def in_a_list(model):
    guides = auto.AutoGuideList(model)
    guides.append(auto.AutoNormal(poutine.block(model, expose=["mean"])))
    guides.append(auto.AutoDelta(poutine.block(model, hide=["mean"])))
    return guides


@pytest.mark.parametrize("make", [*GUIDES, in_a_list])
def test_flat_priors_and_priors_without_a_mean(make):
    found = draws_of(fit(flat, make(flat), Y, steps=1500), "mean")
    assert found.mean() == pytest.approx(Y.mean().item(), abs=0.3 * 30**-0.5)


def test_the_automatic_guide_takes_a_flat_prior_beside_local_latents():
    def model(y):
        mean = pyro.sample("mean", dist.ImproperUniform(constraints.real, (), ()))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(mean, 1.0)), 1.0), obs=y)

    assert draws_of(fit(model, None, Y), "mean").mean() == pytest.approx(Y.mean().item(), abs=0.06)


def test_a_flow_reaches_a_distant_posterior_with_the_defaults():
    found = draws_of(fit(flat, auto.AutoIAFNormal(flat), Y + 20), "mean")
    assert found.mean() == pytest.approx(Y.mean().item() + 20, abs=0.3 * 30**-0.5)
    assert found.std() == pytest.approx(30**-0.5, rel=0.25)


def test_a_guide_that_shifts_the_prior_refuses_a_flat_one():
    with pytest.raises(ModelError, match="'mean' is flat"):
        fit(flat, auto.AutoRegressiveMessenger(flat), Y)


def shifted():
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    switch = pyro.sample("switch", dist.Bernoulli(0.1))
    pyro.sample("y", dist.Normal(mean + 10 * switch, 1.0), obs=torch.tensor(11.0))


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("make", [*GUIDES, auto.AutoRegressiveMessenger])
def test_a_discrete_latent_is_summed_out_and_never_drawn_from_its_prior(make, hidden):
    guide = make(poutine.block(shifted, hide=["switch"]) if hidden else shifted)
    result = fit(shifted, guide, steps=100)
    assert draws_of(result, "mean", 100).mean() == pytest.approx(0.5, abs=0.45)
    assert draws_of(result, "switch", 20).all()


def test_a_guide_that_runs_the_model_can_take_some_of_the_sites():
    guide = inference.combine_guides(
        auto.AutoNormalMessenger(poutine.block(flat, hide=["meanless"])),
        auto.AutoNormal(poutine.block(flat, expose=["meanless"])),
    )
    found = draws_of(fit(flat, guide, Y), "mean")
    assert found.mean() == pytest.approx(Y.mean().item(), abs=0.3 * 30**-0.5)
    assert found.std() == pytest.approx(30**-0.5, rel=0.1)


@pytest.mark.parametrize("make", [auto.AutoNormalMessenger, lambda model: None])
def test_a_plate_that_is_a_python_loop(make):
    def loop(y):
        for i in pyro.plate("row", len(y)):
            z = pyro.sample(f"z_{i}", dist.Normal(0.0, 1.0))
            pyro.sample(f"y_{i}", dist.Normal(z, 1.0), obs=y[i])

    learned = fit(loop, make(loop), Y[:3], steps=600).params
    found = [value.item() for name, value in sorted(learned.items()) if "locs" in name]
    np.testing.assert_allclose(found, Y[:3] / 2, atol=0.25)


def moving(y):
    top = pyro.sample("top", dist.Uniform(1.0, 5.0))
    pyro.sample("below", dist.Uniform(0.0, top))
    first, second = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in ("first", "second"))
    pyro.sample("y", dist.Normal(first + second, 0.1), obs=y)


def test_the_automatic_guide_keeps_correlations_when_bounds_move(tmp_path):
    result = fit(moving, None, torch.tensor(0.0))
    assert result.backend == "native"
    assert (draws_of(result, "below") < draws_of(result, "top")).all()
    assert draws_of(result, "below").mean() == pytest.approx(1.5, abs=0.15)
    assert draws_of(result, "first").std() == pytest.approx(0.709, rel=0.1)
    result.save(tmp_path / "fit")
    again = inference.load(tmp_path / "fit", moving).sample(torch.tensor(0.0), draws=2000, seed=0)
    np.testing.assert_allclose(again.posterior["below"][0], draws_of(result, "below"), rtol=1e-5)


def test_moving_bounds_are_refused_where_one_of_several_guides_cannot_see_them():
    guide = inference.combine_guides(
        auto.AutoNormal(poutine.block(moving, expose=["top"])),
        auto.AutoNormalMessenger(poutine.block(moving, hide=["top"])),
    )
    with pytest.raises(ModelError, match="bounds of site 'below'"):
        fit(moving, guide, torch.tensor(0.0))


def test_the_automatic_guide_links_many_groups_to_their_mean(tmp_path):
    def groups(y):
        with pyro.plate("group", len(y)):
            offset = pyro.sample("offset", dist.Normal(0.0, 1.0))
        mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
        pyro.sample("y", dist.Normal(mean + offset, 0.3).to_event(1), obs=y)

    y = Y.repeat(4)
    result = fit(groups, None, y)
    sd = (1.09 / len(y)) ** 0.5  # a mean-field guide finds 0.29 of it
    assert draws_of(result, "mean").mean() == pytest.approx(y.mean().item(), abs=0.25 * sd)
    assert draws_of(result, "mean").std() == pytest.approx(sd, rel=0.15)
    with result.scope():
        middle = result.guide.parts[0].median()["offset"]
    np.testing.assert_allclose(middle, (y - y.mean()) / 1.09, atol=0.1)
    result.save(tmp_path / "fit")
    again = inference.load(tmp_path / "fit", groups).sample(y, draws=2000, seed=0).posterior
    np.testing.assert_allclose(again["offset"][0], draws_of(result, "offset"), atol=1e-5)


needs_posteriors = pytest.mark.skipif(not posteriors.available(), reason="needs the posteriors")


@needs_posteriors
@pytest.mark.parametrize("name", ["diamonds", "gauss_mix", "garch", "ar_k", "hmm", "wells"])
def test_the_defaults_reach_the_reference_and_stop(name):
    result = svi_defaults.default_fit(name, 0)
    errors, ratios = svi_defaults.compare(name, result)
    assert result.backend == "native" and result.diagnose(draws=100).settled
    assert errors.max() < 0.25 and ratios.min() > 0.8 and ratios.max() < 1.15


def test_a_matrix_that_float32_cannot_factor_gets_a_remedy():
    def smooth():
        scale = pyro.sample("scale", dist.LogNormal(9.0, 0.01))
        matrix = torch.exp(-(1 - torch.eye(2)) / scale**2)
        pyro.deterministic("factor", torch.linalg.cholesky(matrix))

    with pytest.raises(ModelError, match="float64"):
        fit(smooth, None, steps=2000).sample()


def test_a_scalar_drawn_with_a_spare_axis_has_the_models_shape_in_the_result():
    def scalar():
        pyro.deterministic("twice", 2 * pyro.sample("z", dist.Normal(3.0, 1.0)))

    def padded():
        pyro.sample("z", dist.Normal(pyro.param("loc", torch.zeros(1)), 1.0))

    drawn = inference.fit(scalar, padded, steps=2, progress=False).sample(draws=5).posterior
    assert drawn["z"].shape == drawn["twice"].shape == (1, 5)
