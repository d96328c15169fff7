"""``fit.diagnose()``: weights against closed forms, and k-hat against tails that are known."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from pyro.infer.autoguide import AutoDelta, AutoNormal
from torch import nn

import inference
from inference.variational.diagnosis import Weights, diagnose, pareto_khat
from inference.variational.weighing import draw_weights

fit = partial(inference.fit, progress=False, seed=0)
Y = torch.randn(230, generator=torch.Generator().manual_seed(0))


def log_weights(result, *args):
    return draw_weights(result._pair, result._pair.arguments(args, None), 100, 0).log_weights


def exact_fit(model, guide, *args, **options):
    return fit(model, guide, *args, steps=1, lr=1e-9, **options)


@pytest.mark.parametrize("shape", [0.2, 0.9])
def test_khat_finds_the_shape_of_a_pareto_tail(shape):
    weights = scipy.stats.genpareto(shape).rvs(100_000, random_state=0)
    assert pareto_khat(np.log(weights)) == pytest.approx(shape, abs=3 * (1 + shape) / 948**0.5)


def test_a_few_distinct_weights_have_no_heavy_tail():
    assert pareto_khat(np.random.default_rng(0).integers(3, size=2000).astype(float)) < 0.5


@pytest.mark.parametrize(("slope", "settled"), [(0, True), (-0.02, False), (0.02, False)])
def test_a_trend_is_told_from_noise(slope, settled):
    losses = 100 + slope * np.arange(2000) + np.random.default_rng(0).normal(0, 5, 2000)
    verdict = diagnose(losses, Weights(missing="none"))
    assert verdict.settled is settled and bool(verdict.advice) is not settled


@pytest.mark.parametrize(("sd", "ok"), [(1.2, True), (4.0, False)])
def test_a_guide_that_is_too_wide_is_found_out(sd, ok):
    z = np.random.default_rng(0).normal(0, sd, (20_000, 1))
    weights = 7 + scipy.stats.norm.logpdf(z) - scipy.stats.norm.logpdf(z, 0, sd)
    verdict = diagnose(np.zeros(1000), Weights(weights))
    error = (sd**2 - 1) / len(z) ** 0.5
    assert verdict.kl == pytest.approx((sd**2 - 1) / 2 - np.log(sd), abs=3 * error)
    assert verdict.khat < 0.5 and verdict.ok is ok and ("too wide" in str(verdict)) is not ok


def ridge():
    covariance = torch.tensor([[1.0, 0.99], [0.99, 1.0]])
    pyro.sample("z", dist.MultivariateNormal(torch.zeros(2), covariance))


def test_a_mean_field_guide_on_a_ridge_is_found_out():
    good, bad = (fit(ridge, guide).diagnose(seed=0) for guide in (None, AutoNormal(ridge)))
    assert good.ok and not good.advice
    assert bad.settled and bad.khat > 0.7 and not bad.ok
    assert "AutoMultivariateNormal" in str(bad)


def test_a_fit_cut_short_has_not_settled():
    def far():
        pyro.sample(
            "y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 100.0)), 1.0), obs=torch.tensor(50.0)
        )

    verdict = fit(far, None, steps=200, lr=0.01).diagnose(seed=0)
    assert not verdict.settled and verdict.loss_change < 0 and "steps" in verdict.advice[0]


def mean_model(y, size=None):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(y), subsample_size=size) as rows:
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y[rows])


@pytest.mark.parametrize("own_size", [None, 50])
def test_a_minibatch_fit_is_weighed_on_all_rows(own_size):
    def exact(y):
        loc = pyro.param("loc", Y.sum() / 231)
        pyro.sample("mean", dist.Normal(loc, 231**-0.5))

    result = exact_fit(partial(mean_model, size=own_size), exact, Y, batch_size=50)
    evidence = dist.MultivariateNormal(torch.zeros(230), torch.eye(230) + 1).log_prob(Y)
    np.testing.assert_allclose(log_weights(result, Y), evidence.item(), atol=2e-3)
    assert result.diagnose(draws=100).khat == 0


def test_summed_out_latents_are_part_of_the_weight():
    transition, y = torch.tensor([[0.9, 0.1], [0.3, 0.7]]), Y[:6]

    def chain(y):
        pyro.sample("z", dist.Normal(0.0, 1.0))
        state = torch.tensor(0)
        for t in pyro.markov(range(len(y))):
            state = pyro.sample(f"state_{t}", dist.Categorical(transition[state]))
            pyro.sample(f"y_{t}", dist.Normal(state.float(), 1.0), obs=y[t])

    def prior(y):
        pyro.sample("z", dist.Normal(pyro.param("loc", torch.tensor(0.0)), 1.0))

    forward = torch.tensor([1.0, 0.0])
    for value in y:
        forward = forward @ transition * dist.Normal(torch.arange(2.0), 1.0).log_prob(value).exp()
    found = log_weights(exact_fit(chain, prior, y), y)
    np.testing.assert_allclose(found, forward.sum().log().item(), atol=1e-4)


def local(y):
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)


@pytest.mark.parametrize(("scale", "ok"), [(0.8, True), (0.1, False)])
def test_an_amortised_guide_is_judged_row_by_row(scale, ok):
    encoder = nn.Linear(1, 1)

    def guide(y):
        pyro.module("encoder", encoder)
        with pyro.plate("data", len(y)):
            pyro.sample("z", dist.Normal(encoder(y[:, None])[:, 0], scale))

    verdict = fit(local, guide, Y, batch_size=50, steps=4000, lr=0.003).diagnose(seed=0)
    assert verdict.row_khats.shape == (100,) and verdict.ok is ok
    assert ok or "iwae" in str(verdict)


def test_point_estimates_are_said_to_be_such():
    verdict = fit(mean_model, AutoDelta(mean_model), Y).diagnose()
    assert verdict.settled and verdict.khat is None and "no uncertainty" in str(verdict)

    def two(y):
        pyro.sample("other", dist.Normal(0.0, 1.0))
        mean_model(y)

    hide = partial(pyro.poutine.block, two)
    guide = inference.combine_guides(
        AutoDelta(hide(hide=["mean"])), AutoNormal(hide(hide=["other"]))
    )
    verdict = fit(two, guide, Y).diagnose(seed=0)
    assert verdict.khat is not None and "point estimates of 'other'" in str(verdict)


@pytest.mark.parametrize("model", [mean_model, local])
def test_a_loaded_fit_gives_the_same_verdict_once_it_has_data(model, tmp_path):
    result = fit(model, None, Y, steps=2000)
    result.save(tmp_path / "fit")
    loaded = inference.load(tmp_path / "fit", model)
    assert loaded.diagnose().khat is None and "arguments" in str(loaded.diagnose())
    assert loaded.diagnose(Y, draws=200, seed=0) == result.diagnose(draws=200, seed=0)
