import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

import inference
from pyro_models import VariationalAutoencoder, layers
from pyro_models.vae import Encoder

DATA = torch.rand(6, 8, generator=torch.Generator().manual_seed(0)).round()
AXIS = torch.linspace(-9, 9, 301)
GRID, LOG_CELL = torch.cartesian_prod(AXIS, AXIS), 2 * (AXIS[1] - AXIS[0]).log()


def bent(layer):
    """Flows start as the identity, which would hide a missing Jacobian."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.12)
    return layer


def inverse_autoregressive(context_features=0):
    layer = layers.AffineAutoregressive(2, [8], context_features=context_features)
    return layers.Reverse(bent(layer))


def autoencoder(**options):
    options.setdefault("posterior_flow", inverse_autoregressive(3))
    options.setdefault("prior_flow", bent(layers.AffineCoupling(2, [8])))
    return VariationalAutoencoder(8, [16], 2, **options)


@torch.no_grad()
def test_likelihood_divergence_and_samples_against_quadrature():
    vae, z = autoencoder(), GRID[:, None]
    prior, posterior = vae.prior.log_prob(z), vae.encode(DATA).log_prob(z)
    assert (posterior + LOG_CELL).logsumexp(0) == pytest.approx([0] * 6, abs=1e-3)
    exact = (vae.decode(z).log_prob(DATA) + prior + LOG_CELL).logsumexp(0)
    assert vae.log_likelihood(DATA, 50_000, seed=0) == pytest.approx(exact, abs=0.05)
    divergence = ((posterior + LOG_CELL).exp() * (posterior - prior)).sum(0)
    assert vae.kl_divergence(DATA, 50_000) == pytest.approx(divergence, rel=0.03, abs=0.02)
    assert vae.kl_divergence(DATA).shape == (6,)
    mean = ((prior + LOG_CELL).exp() * vae.decode(GRID).mean).sum(0)
    assert vae.sample(40_000, seed=0).mean(0) == pytest.approx(mean, abs=0.01)


def test_reconstruct_passes_the_mean_through_the_flow():
    vae = autoencoder()
    mean, _, context = vae.encoder(DATA)
    assert torch.allclose(vae.reconstruct(DATA), vae.decode(vae.posterior_flow(mean, context)).mean)


def test_fitting_trains_both_flows_and_saves_them(tmp_path):
    vae = autoencoder()
    before = copy.deepcopy(vae)
    fit = vae.fit(DATA.repeat(10, 1), steps=300, lr=0.01, seed=0, progress=False)
    assert all(not a.equal(b) for a, b in zip(vae.parameters(), before.parameters(), strict=True))
    score = vae.log_likelihood(DATA, seed=0)
    assert score.mean() > before.log_likelihood(DATA, seed=0).mean() + 1.5
    assert -fit.losses[-50:].mean() / 60 == pytest.approx(score.mean() - 0.4, abs=0.5)
    assert fit.sample(DATA, draws=5).posterior["z"].shape == (1, 5, 6, 2)
    assert fit.diagnose(DATA, draws=200).khat is not None
    fit.save(tmp_path / "fit")
    fresh = autoencoder()
    inference.load(tmp_path / "fit", fresh.model, fresh.guide)
    assert fresh.log_likelihood(DATA, seed=0).equal(score)
    assert fresh.double().log_likelihood(DATA, 10).dtype == torch.float64


def test_stock_svi_trains_every_parameter():
    vae = autoencoder()
    before = copy.deepcopy(vae)
    pyro.infer.SVI(vae.model, vae.guide, pyro.optim.Adam({}), pyro.infer.Trace_ELBO()).step(DATA)
    assert all(not a.equal(b) for a, b in zip(vae.parameters(), before.parameters(), strict=True))


def test_the_iwae_gradient_is_unbiased():
    vae, rows = autoencoder(), DATA[:1].repeat(40_000, 1)
    weights = [vae.encoder.layers[-1].bias, vae.posterior_flow.layer.network.output.bias]
    found = torch.autograd.grad(inference.IWAE(vae.model, vae.guide, 3)(rows) / len(rows), weights)
    posterior = vae.encode(rows)
    z = posterior.rsample([3])
    log_weights = vae.decode(z).log_prob(rows) + vae.prior.log_prob(z) - posterior.log_prob(z)
    expected = torch.autograd.grad(-log_weights.logsumexp(0).mean(), weights)
    assert torch.cat(found) == pytest.approx(torch.cat(expected), abs=0.03)


def test_a_flows_distribution_is_a_prior(zuko):
    base = dist.Normal(torch.ones(2), 2.0).to_event(1)
    layer, transform = bent(layers.AffineCoupling(2, [8])), dist.transforms.spline(2)
    theirs, z = zuko.flows.MAF(2), torch.randn(5, 2)
    for prior, owner, density in [
        (layer.distribution(base), layer, layer.distribution(base)),
        (layer, layer, layer.distribution(dist.Normal(torch.zeros(2), 1.0))),
        (dist.TransformedDistribution(base, [transform]), transform, None),
        (theirs, theirs, theirs()),
    ]:
        vae = VariationalAutoencoder(8, [], 2, prior=prior)
        assert torch.allclose(vae.prior.log_prob(z), (density or prior).log_prob(z), atol=1e-5)
        assert set(owner.parameters()) <= set(vae.parameters())


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"posterior_flow": dist.transforms.planar(2)},  # it has no inverse
        lambda: {"posterior_flow": dist.transforms.conditional_affine_autoregressive(2, 5)},
        lambda: {"posterior_flow": dist.transforms.conditional_planar(2, 3)},
        lambda: {"posterior_flow": inverse_autoregressive(4), "encoder": Encoder(8, [], 2)},
    ],
)
def test_other_posterior_flows(options):
    vae = autoencoder(**options())
    vae.fit(DATA, steps=5, progress=False)
    with torch.no_grad():
        joint = vae.decode(GRID[:, None]).log_prob(DATA) + vae.prior.log_prob(GRID[:, None])
    exact = (joint + LOG_CELL).logsumexp(0)
    assert vae.log_likelihood(DATA, 50_000, seed=0) == pytest.approx(exact, abs=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"prior_flow": layers.Exp()}, "all real vectors"),
        (lambda: {"prior_flow": inverse_autoregressive(3)}, "no context"),
        (lambda: {"encoder": Encoder(8, [], 2, nn.Tanh)}, "third output"),
        (lambda: {"posterior_flow": layers.AffineCoupling(3)}, r"\(\.\.\., 3\)"),
    ],
)
def test_unsuitable_flows_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        autoencoder(**options()).fit(DATA, steps=1, progress=False)
