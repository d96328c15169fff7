import copy
import pickle

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.sparse
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from scipy import stats
from torch import nn

import inference
from pyro_models import VariationalAutoencoder, condition, tape

PATTERNS = torch.tensor([[1.0] * 6 + [0.0] * 6, [0.0] * 6 + [1.0] * 6])
BINARY = PATTERNS.repeat(20, 1)
INDEPENDENT_PIXELS = 12 * np.log(2)  # the best loss a row without using the code


def test_networks_mirror_and_start_from_xavier():
    vae = VariationalAutoencoder(300, [200, 100], 10)
    layers = [layer for layer in vae.modules() if isinstance(layer, nn.Linear)]
    assert [layer.out_features for layer in layers] == [200, 100, 20, 100, 200, 300]
    for layer in layers:
        assert layer.weight.var().item() == pytest.approx(2 / sum(layer.weight.shape), rel=0.15)


@pytest.mark.parametrize("likelihood", ["bernoulli", "normal"])
def test_no_hidden_layers_copies_and_double(likelihood):
    vae = VariationalAutoencoder(12, [], 2, likelihood=likelihood)
    vae.fit(BINARY, steps=2, progress=False)
    twin = pickle.loads(pickle.dumps(copy.deepcopy(vae))).double()
    torch.testing.assert_close(twin.reconstruct(BINARY).float(), vae.reconstruct(BINARY))
    twin.fit(BINARY, steps=2, progress=False)
    assert twin.sample(3).dtype == torch.float64 and twin.sample(3).shape == (3, 12)


def test_kl_against_the_standard_prior():
    vae = VariationalAutoencoder(12, [5], 3)
    mean, log_variance = vae.encoder(PATTERNS)
    expected = -0.5 * (1 + log_variance - mean**2 - log_variance.exp()).sum(-1)
    torch.testing.assert_close(vae.kl_divergence(PATTERNS), expected)


@pytest.mark.parametrize(
    "prior",
    [
        dist.Normal(torch.tensor([1.0, -1.0]), 2.0),
        dist.MultivariateNormal(torch.ones(2), torch.tensor([[2.0, 1.0], [1.0, 2.0]])),
    ],
)
def test_analytic_and_monte_carlo_kl_against_a_given_prior(prior):
    vae = VariationalAutoencoder(12, [5], 2, prior=prior)
    posterior = vae.encode(PATTERNS)
    z = posterior.sample([40_000])
    ratios = posterior.log_prob(z) - prior.log_prob(z).reshape(len(z), 2, -1).sum(-1)
    error = 4 * ratios.std(0) / 200
    assert ((vae.kl_divergence(PATTERNS) - ratios.mean(0)).abs() < error).all()
    assert ((vae.kl_divergence(PATTERNS, 40_000) - vae.kl_divergence(PATTERNS)).abs() < error).all()


def test_elbo_sums_pixels_and_codes():
    vae = VariationalAutoencoder(12, [5], 3)
    elbo = inference.ELBO(vae.model, vae.guide)
    elbo(BINARY)
    torch.manual_seed(1)
    loss = elbo(BINARY)
    torch.manual_seed(1)
    logits = vae.decoder(vae.encode(BINARY).rsample())
    errors = nn.functional.binary_cross_entropy_with_logits(logits, BINARY, reduction="sum")
    torch.testing.assert_close(loss, errors + vae.kl_divergence(BINARY).sum())


def test_log_likelihood_of_a_linear_gaussian_model_is_exact():
    vae = VariationalAutoencoder(3, [], 2, likelihood="normal")
    nn.init.zeros_(vae.encoder.layers[0].weight)
    weight, x = vae.decoder.layers[0].weight.detach().numpy(), torch.randn(5, 3)
    noise = vae.decode(torch.zeros(2)).variance.detach().numpy()
    exact = stats.multivariate_normal(np.zeros(3), weight @ weight.T + np.diag(noise)).logpdf(x)
    assert np.allclose(vae.log_likelihood(x, 50_000), exact, atol=0.04)  # weights' cv is under 2


def test_saturated_logits_are_scored_exactly():
    vae = VariationalAutoencoder(1, [], 1)
    nn.init.zeros_(vae.decoder.layers[0].weight)
    nn.init.constant_(vae.decoder.layers[0].bias, 20.0)
    with tape() as sites, condition(z=torch.zeros(1, 1)):
        vae.model(torch.zeros(1, 1))
    assert sites["x"].distribution.log_prob(sites["x"]).item() == pytest.approx(-20)


def test_bad_data_is_refused_by_entry():
    vae, data = VariationalAutoencoder(12, [], 2), BINARY.clone()
    data[3, 4] = 0.5
    for use in vae.fit, vae.model, vae.log_likelihood:
        with pytest.raises(ValueError, match=r"0.5 at index \(3, 4\).*binarize=True.*'normal'"):
            use(data)
    with pytest.raises(ValueError, match=r"255 at index \(0, 0\).*Scale"):
        vae.fit(BINARY * 255, binarize=True)
    data[3, 4] = torch.nan
    with pytest.raises(ValueError, match=r"nan at index \(3, 4\)"):
        VariationalAutoencoder(12, [], 2, likelihood="normal").fit(data)
    with pytest.raises(ValueError, match=r"\(rows, 12\).*\(40, 11\)"):
        vae.fit(BINARY[:, 1:])


@pytest.mark.parametrize("batch_size", [20, 40])
def test_dynamic_binarisation_learns_grey_levels(batch_size):
    grey = torch.tensor([0.1, 0.5, 0.8]).expand(40, 3)
    vae = VariationalAutoencoder(3, [], 1)
    vae.fit(grey, binarize=True, steps=300, lr=0.03, batch_size=batch_size, progress=False)
    assert torch.allclose(vae.sample(5000).mean(0), grey[0], atol=0.06)


@pytest.mark.parametrize(
    "data",
    [
        BINARY.bool(),
        BINARY.double(),
        BINARY.numpy().astype(np.uint8).reshape(-1, 3, 4),
        scipy.sparse.csr_array(BINARY.numpy()),
    ],
)
def test_any_form_of_data_gives_the_same_fit(data):
    vae = VariationalAutoencoder(12, [4], 2)
    fits = [copy.deepcopy(vae).fit(x, steps=3, seed=0, progress=False) for x in (BINARY, data)]
    assert np.array_equal(*(fit.losses for fit in fits))


def test_normal_likelihood_reports_in_the_units_of_the_data():
    z = torch.randn(400, 1)
    data = torch.cat([1000 + 50 * z, 0.01 * z + 0.001 * torch.randn(400, 1), z * 0 + 7], dim=1)
    vae = VariationalAutoencoder(3, [], 1, likelihood="normal")
    vae.fit(data, steps=400, lr=0.03, progress=False)
    drawn = vae.sample(4000)
    assert torch.allclose(drawn.std(0)[:2], data.std(0)[:2], rtol=0.15)
    assert torch.allclose(drawn.mean(0), data.mean(0), rtol=0.01, atol=0.002)


def test_fit_learns_and_leaves_other_models_and_the_store_alone():
    first, second = VariationalAutoencoder(12, [8], 2), VariationalAutoencoder(12, [8], 2)
    before = second.reconstruct(PATTERNS)
    first.fit(BINARY, steps=300, lr=0.02, batch_size=20, progress=False)
    assert torch.equal(first.reconstruct(PATTERNS).round(), PATTERNS)
    assert (first.log_likelihood(PATTERNS).exp() - 0.5).abs().max() < 0.25
    assert torch.equal(second.reconstruct(PATTERNS), before)
    assert not list(pyro.get_param_store())


@pytest.mark.parametrize("objective", [Trace_ELBO, TraceMeanField_ELBO])
@pytest.mark.parametrize("automatic", [False, True])
def test_trains_under_stock_svi(objective, automatic):
    earlier = VariationalAutoencoder(12, [8], 2)
    SVI(earlier.model, earlier.guide, pyro.optim.Adam({}), objective()).step(BINARY)
    vae = VariationalAutoencoder(12, [8], 2)
    guide = AutoNormal(vae.model) if automatic else vae.guide
    svi = SVI(vae.model, guide, pyro.optim.Adam({"lr": 0.03}), objective())
    losses = [svi.step(BINARY) / len(BINARY) for _ in range(150)]
    assert np.mean(losses[-20:]) < 0.5 * INDEPENDENT_PIXELS


@pytest.mark.parametrize("parallel", [False, True])
def test_generates_under_stock_predictive(parallel):
    vae = VariationalAutoencoder(12, [8], 2)
    assert Predictive(vae.model, num_samples=3, parallel=parallel)(rows=5)["x"].shape == (3, 5, 12)


def test_own_networks_are_trained_and_prediction_leaves_their_buffers():
    decoder = nn.Sequential(nn.Linear(2, 12), nn.BatchNorm1d(12), nn.Unflatten(1, (3, 4)))
    vae = VariationalAutoencoder(12, [], 2, decoder=decoder)
    start = decoder[0].weight.clone()
    vae.fit(BINARY, steps=5, batch_size=20, progress=False)
    state = copy.deepcopy(decoder.state_dict())
    vae.sample(4), vae.reconstruct(BINARY), vae.log_likelihood(BINARY, 3)
    torch.testing.assert_close(decoder.state_dict(), state)
    assert decoder.training and not torch.equal(decoder[0].weight, start)
    with pytest.raises(ValueError, match="mean and a log variance"):
        VariationalAutoencoder(12, [], 2, encoder=nn.Linear(12, 2)).encode(PATTERNS)


def test_a_saved_fit_loads_into_a_new_model(tmp_path):
    vae, fresh = (VariationalAutoencoder(12, [4], 2, likelihood="normal") for _ in range(2))
    vae.fit(BINARY * 9, steps=5, progress=False).save(tmp_path / "fit")
    inference.load(tmp_path / "fit", fresh.model, fresh.guide)
    assert torch.equal(fresh.sample(3, seed=1), vae.sample(3, seed=1))


@pytest.mark.parametrize("likelihood", ["bernoulli", "normal"])
def test_a_result_scores_with_its_own_weights(likelihood):
    vae, fresh = (VariationalAutoencoder(12, [], 2, likelihood=likelihood) for _ in range(2))
    post = vae.fit(BINARY, steps=5, progress=False).sample(draws=3)
    expected = vae.decode(post.posterior["z"].values).log_prob(BINARY).detach()
    vae.fit(BINARY, steps=10, lr=0.1, progress=False)
    for other in (vae, fresh):
        before = copy.deepcopy(other.state_dict())
        scores = inference.log_likelihood(other.model, post, BINARY).log_likelihood["x"]
        np.testing.assert_allclose(scores, expected, rtol=1e-5)
        torch.testing.assert_close(other.state_dict(), before)


@pytest.mark.parametrize("likelihood", ["bernoulli", "normal"])
def test_lazy_layers_train(likelihood):
    decoder = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(12))
    vae = VariationalAutoencoder(12, [], 2, decoder=decoder, likelihood=likelihood)
    before = decoder[0].weight.clone()
    SVI(vae.model, vae.guide, pyro.optim.Adam({}), Trace_ELBO()).step(BINARY)
    assert not torch.equal(decoder[0].weight, before)
    losses = vae.fit(BINARY, steps=60, lr=0.02, progress=False, seed=0).losses
    assert losses[-10:].mean() < losses[:10].mean()


def test_activation_serves_both_networks():
    vae = VariationalAutoencoder(12, [5, 4], 2, activation=nn.SiLU)
    assert sum(isinstance(layer, nn.SiLU) for layer in vae.modules()) == 4
    for wrong in ("silu", nn.SiLU(), torch.tanh):
        with pytest.raises(TypeError, match="activation must be a class"):
            VariationalAutoencoder(12, [5], 2, activation=wrong)
