import copy

import numpy as np
import pyro
import pytest
import torch
from scipy import special, stats
from torch import nn

from pyro_models import RandomVariable, condition, tape
from pyro_models.layers import stochastic

LAYERS = ["Normal", "Bernoulli", "Categorical", "Poisson", "MixtureLogistic"]


def softplus(raw):
    return np.logaddexp(0, raw)


def mixture_log_density(features, value):
    logits, loc, raw = np.moveaxis(features.reshape(-1, 3, 5, 2), 1, 0)
    densities = stats.logistic.logpdf(value[:, None], loc, softplus(raw))
    return special.logsumexp(special.log_softmax(logits, 1) + densities, 1)


REFERENCES = {
    "Normal": lambda h, y: stats.norm.logpdf(y, h[:, :15], softplus(h[:, 15:])),
    "Bernoulli": lambda h, y: stats.bernoulli.logpmf(y, special.expit(h)),
    "Categorical": lambda h, y: special.log_softmax(h, 1)[np.arange(len(y)), y],
    "Poisson": lambda h, y: stats.poisson.logpmf(y, np.exp(h)),
    "MixtureLogistic": mixture_log_density,
}


@pytest.mark.parametrize("kind", LAYERS)
def test_densities_match_scipy(kind):
    features = torch.randn(7, 30, dtype=torch.float64)
    output = getattr(stochastic, kind)()(features)
    assert isinstance(output, RandomVariable)
    expected = REFERENCES[kind](features.numpy(), output.value.numpy())
    np.testing.assert_allclose(output.distribution.log_prob(output), expected, rtol=1e-9)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("units", [None, 3])
@pytest.mark.parametrize("dim", [1, -3])
def test_channels_first_is_channels_last_transposed(kind, units, dim):
    last = getattr(stochastic, kind)(units)
    features = torch.randn(2, 4, 5, 30)
    output = last(features)
    first = copy.deepcopy(last)
    first.dim = dim
    move = (lambda t: t) if kind == "Categorical" else (lambda t: t.movedim(-1, 1))
    scores = first.distribution(features.movedim(-1, 1)).log_prob(move(output))
    torch.testing.assert_close(scores, move(output.distribution.log_prob(output)))


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("in_features", [None, 6])
def test_a_projection_trains_copies_and_loads(kind, in_features):
    def build():
        layer = getattr(stochastic, kind)(3, in_features=in_features)
        return copy.deepcopy(nn.Sequential(nn.Linear(2, 6), layer)).double()

    net, x = build(), torch.randn(9, 2, dtype=torch.float64)
    output = net(x)
    assert output.shape == ((9,) if kind == "Categorical" else (9, 3))
    scores = output.distribution.log_prob(output.detach())
    scores.sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in net.parameters())
    fresh = build()
    fresh.load_state_dict(net.state_dict())
    torch.testing.assert_close(fresh(x).distribution.log_prob(output), scores)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_named_layer_is_a_site_that_takes_the_plate(kind):
    layer, features = getattr(stochastic, kind)(name="y"), torch.randn(7, 30)
    data = layer(features).value
    with tape() as sites, condition(y=data), pyro.plate("data", 7):
        assert torch.equal(layer(features), data)
    site = sites.trace.nodes["y"]
    assert site["is_observed"] and site["fn"].batch_shape == (7,)
    expected = layer.distribution(features).log_prob(data).sum()
    torch.testing.assert_close(sites.trace.log_prob_sum(), expected)


def test_mixture_draws_follow_the_density():
    features = torch.tensor([0.0, 1.0, -3.0, 2.0, 0.0, 1.0])
    draws = stochastic.MixtureLogistic(components=2)(features.expand(5000, 6)).value[:, 0]
    weights = special.softmax([0, 1])

    def cdf(x):
        return stats.logistic.cdf(x[:, None], [-3, 2], softplus([0, 1])) @ weights

    assert stats.kstest(draws.numpy(), cdf).pvalue > 0.001


def test_mixture_draws_are_finite_when_the_noise_is_zero(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "uniform_", torch.Tensor.zero_)
    assert stochastic.MixtureLogistic()(torch.zeros(3, 15)).isfinite().all()


def test_normal_draws_pass_gradients():
    features = torch.zeros(4, 2, requires_grad=True)
    output = stochastic.Normal()(features)
    output.sum().backward()
    noise = output.detach()[:, 0] / np.log(2)
    torch.testing.assert_close(features.grad, torch.stack([torch.ones(4), noise / 2], 1))


def test_extreme_features_keep_their_digits():
    assert stochastic.Bernoulli().distribution(torch.tensor([20.0])).log_prob(torch.zeros(1)) == -20
    narrow = stochastic.Normal().distribution(torch.tensor([0.0, -200.0]))
    assert narrow.log_prob(torch.ones(1)).isfinite()


def test_mistakes_are_refused():
    with pytest.raises(ValueError, match=r"2 features for each unit.*\(4, 3\)"):
        stochastic.Normal()(torch.zeros(4, 3))
    with pytest.raises(ValueError, match="units must be an integer of at least 1"):
        stochastic.Poisson(0)
    with pytest.raises(ValueError, match="give units too"):
        stochastic.Poisson(in_features=3)
    with pytest.raises(ValueError, match=r"shape \(4,\) but a distribution of shape \(4, 1\)"):
        stochastic.Normal()(torch.zeros(4, 2), value=torch.zeros(4))
