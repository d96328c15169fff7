"""The ready models take a guide of the user's, and summarise its posterior."""

import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal

from pyro_models import VariationalAutoencoder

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
