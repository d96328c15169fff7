"""The ready models take a guide of the user's, and summarise its posterior."""

import pyro.distributions as dist
import pytest
import scipy.sparse
import torch
from pyro.infer.autoguide import AutoNormal

import inference
from pyro_models import BayesianNeuralNetwork, DeepExponentialFamily, VariationalAutoencoder, layers

OPTIONS = {"seed": 0, "progress": False}


@pytest.fixture
def linear_vae():
    torch.manual_seed(0)
    x = 1000 + 100 * (torch.randn(40, 1) + 0.5 * torch.randn(40, 3))
    vae = VariationalAutoencoder(3, [], 1, likelihood="normal")
    return vae, x, vae.fit(x, guide=AutoNormal(vae.model), steps=1500, lr=0.02, **OPTIONS)


def test_a_linear_vae_matches_factor_analysis(linear_vae):
    vae, x, fit = linear_vae
    with torch.no_grad():
        origin = vae.decode([0.0])
        loading = vae.decode([1.0]).mean - origin.mean
    marginal = dist.LowRankMultivariateNormal(origin.mean, loading[:, None], origin.variance)
    codes = (x - origin.mean) @ marginal.precision_matrix @ loading
    spread = (1 - loading @ marginal.precision_matrix @ loading).sqrt()

    scores = vae.log_likelihood(x, 4000, posterior=fit, seed=0)
    assert (scores - marginal.log_prob(x)).mean().abs() < 0.02
    for posterior in (fit, fit.sample(seed=0)):
        assert (vae.encode(x, posterior).mean[:, 0] - codes).abs().mean() < spread / 2
    expected = origin.mean + codes[:, None] * loading
    assert ((vae.reconstruct(x, fit) - expected) / loading).abs().mean() < spread / 2


def test_a_bypassed_encoder_is_refused_until_it_is_trained(linear_vae):
    vae, x, fit = linear_vae
    for method in (vae.encode, vae.reconstruct, vae.log_likelihood, vae.kl_divergence):
        with pytest.raises(ValueError, match="another guide"):
            method(x)
    before = vae.reconstruct(x, fit)
    vae.fit(x, steps=10, lr=0.1, **OPTIONS)
    assert vae.reconstruct(x).shape == x.shape
    assert torch.equal(vae.reconstruct(x, fit), before)
    with pytest.raises(ValueError, match=r"shape \(5, 1\)"):
        vae.encode(x[:5], fit.sample(draws=5))
    with pytest.raises(ValueError, match="drawn for other rows"):
        vae.encode(x.flip(0), fit.sample(draws=5))


COUNTS = torch.tensor([[60.0, 30.0, 10.0], [120.0, 60.0, 20.0]]).repeat(5, 1)


@pytest.mark.parametrize("container", [torch.as_tensor, scipy.sparse.csr_array])
def test_one_topic_under_another_guide_has_the_shares_of_the_words(container):
    model = DeepExponentialFamily(3, [1])
    fit = model.fit(container(COUNTS), guide=AutoNormal(model.model), steps=400, **OPTIONS)
    # The posterior's spread of a share is at most 0.5 / sqrt(1500 words).
    assert (model.topics(fit) - COUNTS[0] / 100).abs().max() < 0.013


def test_a_fit_keeps_its_topics_and_a_bypassed_guide_is_refused(tmp_path):
    model = DeepExponentialFamily(3, [1])
    own = model.fit(COUNTS, steps=10, **OPTIONS)
    before = model.topics()
    model.fit(COUNTS, guide=AutoNormal(model.model), steps=2, **OPTIONS)
    with pytest.raises(ValueError, match="another guide"):
        model.topics()
    model.fit(COUNTS, steps=10, **OPTIONS)
    assert not torch.equal(model.topics(), before)
    assert torch.equal(model.topics(own), before)

    own.save(tmp_path / "fit")
    loaded = inference.load(tmp_path / "fit", model.model, model.guide)
    with pytest.raises(TypeError, match="Pass the model's arguments"):
        loaded.sample()  # the model runs without arguments, but its guide does not


@pytest.fixture
def line():
    torch.manual_seed(0)
    x = 1000 + 50 * torch.randn(100)
    return BayesianNeuralNetwork(layers.LinearFlipout(1, 1)), x, 0.2 * x + 3 * torch.randn(100)


def test_a_linear_network_under_another_guide_matches_least_squares(line):
    bnn, x, y = line
    fit = bnn.fit(x, y, guide=AutoNormal(bnn.model), steps=600, **OPTIONS)
    expected = y.mean() + 50 * torch.cov(torch.stack([x, y]))[0, 1] / x.var()
    # Half of the posterior's spread there, which is about 3 * sqrt(2 / 100).
    assert (bnn.predict([x.mean().item() + 50], fit, seed=0).mean - expected).abs() < 0.2
    with pytest.raises(ValueError, match="own guide was not trained"):
        bnn.predict(x)


def test_a_network_standardised_for_another_engine_needs_its_posterior(line):
    bnn, x, y = line
    bnn.standardize(x, y)
    with pytest.raises(ValueError, match="own guide was not trained"):
        bnn.log_predictive(x, y)
    inference.fit(bnn.model, bnn.guide, x, y, steps=2, **OPTIONS)
    assert bnn.predict(x, draws=2).mean.shape == y.shape
