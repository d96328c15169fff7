"""Noise for each row must not change the objective, however a model combines the rows."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer
from torch import nn

import inference
from pyro_models import layers

WIDE = {"bias": False, "weight_initializer": layers.TrainableNormal(0.0, 1.0)}
LAYERS = {
    "flipout": lambda: layers.LinearFlipout(1, 1, **WIDE),
    "local": lambda: layers.LinearLocalReparameterization(1, 1, **WIDE),
    "sparse": lambda: layers.SparseGaussianProcess(1, 1, 1, inducing_points=[1.0], residual=False),
}
LIKELIHOODS = {
    "rows": lambda f: dist.Normal(f, 1.0).to_event(1),
    "pooled": lambda f: dist.Normal(f.sum(), 1.0),
    "pairs": lambda f: dist.Normal(f - f.roll(1), 1.0).to_event(1),
    "joint": lambda f: dist.MultivariateNormal(f, torch.eye(len(f)) + 1),
}


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("kind", LAYERS)
def test_rows_share_a_draw_just_when_the_likelihood_mixes_them(kind, likelihood, stock):
    layer, outputs = LAYERS[kind](), []

    def model():
        outputs.append(layers.sample_prior(layer)(torch.ones(32, 1))[:, 0])
        observed = LIKELIHOODS[likelihood](outputs[-1])
        pyro.sample("y", observed, obs=torch.arange(32.0) if observed.event_dim else torch.ones(()))

    def guide():
        layers.sample_posterior(layer)

    if stock:
        for _ in range(2):
            infer.Trace_ELBO().differentiable_loss(model, guide).backward()
    else:
        inference.fit(model, guide, steps=2, progress=False)
    assert bool(outputs[-1].std() < 1e-6) == (likelihood != "rows")


def test_a_pooled_observation_gives_the_closed_form():
    layer = LAYERS["local"]()

    def model():
        total = layers.sample_prior(layer)(torch.ones(9, 1)).sum()
        pyro.sample("y", dist.Normal(total, 1.0), obs=torch.tensor(0.0))

    def guide():
        layers.sample_posterior(layer)

    inference.fit(model, guide, steps=600, lr=0.1, progress=False)
    # A draw for each row would give 1 / sqrt(10).
    assert layer.weight_log_scale.exp().item() == pytest.approx(1 / math.sqrt(82), rel=0.3)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_plain_call_shares_a_draw_along_time_on_the_first_axis(kind):
    assert LAYERS[kind]()(torch.ones(16, 2, 1)).std() < 1e-6


@pytest.mark.parametrize("kind", LAYERS)
def test_a_plain_recurrence_is_refused_but_repeated_calls_are_not(kind):
    layer, x = LAYERS[kind](), torch.ones(4, 1, requires_grad=True).tanh()
    (layer(x) + layer(x)).sum().backward()
    net = nn.Sequential(layer, nn.Tanh(), layer)
    with pytest.raises(inference.ModelError, match="sample_posterior"):
        net(x)
    function = layers.sample_posterior(net)
    assert torch.equal(function(x), function(x))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("time_axis", [0, 1])
def test_flipout_keeps_its_weights_over_time_in_a_model(time_axis, frozen):
    layer, outputs = LAYERS["flipout"]().requires_grad_(not frozen), []

    def model():
        outputs.append(layers.sample_prior(layer)(torch.ones(24, 24, 1)))
        states = outputs[-1].cumsum(time_axis)
        pyro.sample("y", dist.Normal(states, 1.0).to_event(3), obs=torch.zeros(24, 24, 1))

    for _ in range(2):
        infer.Trace_ELBO().loss(model, lambda: layers.sample_posterior(layer))
    assert outputs[-1].std(time_axis).max() < 1e-6
    assert bool(outputs[-1].std() > 1e-6) == (time_axis == 1)
