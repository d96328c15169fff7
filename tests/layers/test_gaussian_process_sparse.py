import copy
import subprocess
import sys

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels, priors
from torch import nn
from torch.testing import assert_close

import inference
from pyro_models import layers

NOISE = 0.09


def data(rows=12, units=1):
    x = torch.linspace(-4, 4, rows, dtype=torch.float64)[:, None]
    return x, (x + torch.arange(units)).sin() + NOISE**0.5 * torch.randn(rows, units)


def programs(net):
    def model(x, y=None):
        with pyro.plate("data", len(x)):
            mean = layers.sample_prior(net)(x)
            pyro.sample("y", dist.Normal(mean, NOISE**0.5).to_event(1), obs=y)

    return model, lambda x, y=None: layers.sample_posterior(net)


def at_the_data(x, y, kernel=None, **options):
    """A sparse layer with fixed hyperparameters, and the exact posterior that it should find."""
    kernel, units = (kernel or kernels.RBFKernel()).requires_grad_(False), y.shape[1]
    sparse = layers.SparseGaussianProcess(
        1, units, len(x), kernel=kernel, inducing_points=x, learn_inducing=False, **options
    )
    exact = layers.GaussianProcess(1, units, kernel=kernel, noise=NOISE)
    return sparse.double(), exact.double().condition(x, y)


@pytest.mark.parametrize(("covariance", "batch"), [("full", ()), ("shared", ()), ("full", (2,))])
def test_equals_the_exact_process_when_the_inducing_points_are_the_data(covariance, batch):
    (x, y), new = data(units=2), torch.linspace(-6, 6, 9)
    kernel = kernels.RBFKernel(batch_shape=torch.Size(batch))
    nn.init.normal_(kernel.raw_lengthscale)
    sparse, exact = at_the_data(x, y, kernel, covariance=covariance)
    sparse.condition(x, y, NOISE)
    tolerance = {"atol": 1e-4, "rtol": 1e-4}  # jitter over noise, times a few rows
    assert_close(sparse.predict(new).mean, exact.predict(new).mean, **tolerance)
    assert_close(sparse.predict(new).stddev, exact.predict(new).stddev, **tolerance)
    f = sparse.predict(x)
    expected = dist.Normal(f.mean, NOISE**0.5).log_prob(y) - f.variance / (2 * NOISE)
    bound = expected.sum() - layers.kl_divergence(sparse)
    assert_close(bound, exact.log_marginal_likelihood(x, y), **tolerance)


@pytest.mark.parametrize("batch_size", [None, 6])
def test_a_variational_fit_finds_the_exact_posterior(batch_size):
    x, y = data()
    sparse, exact = at_the_data(x, y)
    options = {"steps": 1500, "batch_size": batch_size, "seed": 0, "progress": False}
    inference.fit(*programs(sparse), x, y, **options)
    found, truth = sparse.predict(x), exact.predict(x)
    assert ((found.mean - truth.mean) / truth.stddev).abs().max() < 0.3
    assert (found.stddev / truth.stddev - 1).abs().max() < 0.2


def test_nuts_finds_the_exact_posterior_and_predicts_new_rows():
    (x, y), new = data(), torch.linspace(-6, 5, 12).double()[:, None]
    sparse, exact = at_the_data(x, y)
    model = programs(sparse)[0]
    result = inference.sample(model, x, y, chains=2, seed=0, progress=False)
    assert result.posterior.attrs["backend"] == "native"
    draws = inference.predict(model, result, new, seed=0).posterior_predictive["y"].values
    draws, truth = torch.tensor(draws).flatten(0, 1), exact.predict(new, noise=True)
    assert ((draws.mean(0) - truth.mean) / truth.stddev).abs().max() < 4 / 1000**0.5
    assert (draws.std(0) / truth.stddev - 1).abs().max() < 4 / 2000**0.5


def test_nuts_samples_hyperparameters_once_the_inducing_points_are_placed():
    x, y = data()
    kernel = kernels.RBFKernel(lengthscale_prior=priors.LogNormalPrior(0.0, 0.3))
    layer = layers.SparseGaussianProcess(1, 1, 6, kernel=kernel, residual=False)
    model = programs(layer)[0]
    with pytest.raises(inference.ModelError, match="place_inducing_points"):
        inference.sample(model, x, y)
    layer.place_inducing_points(x)
    posterior = inference.sample(model, x, y, chains=2, seed=0, progress=False).posterior
    assert posterior.attrs["backend"] == "native"
    assert set(posterior) == {"net.kernel.lengthscale", "net.inducing_values"}


@pytest.mark.parametrize("covariance", ["full", "shared", "diagonal"])
def test_the_guide_is_the_normal_that_it_claims_to_be(covariance):
    layer = layers.SparseGaussianProcess(1, 2, 3, covariance=covariance).double()
    for parameter in layer.variational_parameters():
        nn.init.normal_(parameter, std=0.5)
    own = layer.posteriors()["inducing_values"]
    root = own.scale[..., None] * (torch.eye(3) if own.mixing is None else own.mixing)
    twin = dist.MultivariateNormal(own.loc, scale_tril=root)
    standard = dist.MultivariateNormal(torch.zeros(3).double(), torch.eye(3).double())
    draws = own.rsample((20_000,))
    assert_close(own.log_prob(draws), twin.log_prob(draws).sum(-1))
    assert_close(layer.kl_divergence(), torch.distributions.kl_divergence(twin, standard).sum())
    assert_close(-twin.log_prob(draws).mean(0), twin.entropy(), atol=4 * (1.5 / 2e4) ** 0.5, rtol=0)


@pytest.mark.parametrize("training", [True, False])
def test_draws_follow_the_predicted_distribution(training):
    layer = layers.SparseGaussianProcess(1, 4000, 3, inducing_points=[-1, 0, 1]).train(training)
    nn.init.constant_(layer.log_scale, -0.5)
    x = torch.tensor([[0.0], [2.5]])
    white = (layer(x) - layer.predict(x).mean) / layer.predict(x).stddev
    assert white.mean(1).abs().max() < 4 / 4000**0.5
    assert (white.std(1) - 1).abs().max() < 4 / 8000**0.5


@pytest.mark.parametrize(("rows", "scale"), [(64, 1.0), (64, 255.0), (8, 1.0)])
def test_a_wide_layer_starts_with_useful_gradients(rows, scale):
    layer, x = layers.SparseGaussianProcess(256, 4, 32), scale * (5 + torch.randn(rows, 256))
    layer(x).square().mean().backward()
    assert layer.kernel.base_kernel.lengthscale.mean().item() == pytest.approx(16 * scale, rel=0.2)
    assert layer.loc.grad.norm() > 0.01 and layer.inducing_points.grad.norm() > 1e-3 / scale


def test_a_fit_places_the_inducing_points_even_after_a_prior_check():
    x, y = data(40)
    layer = layers.SparseGaussianProcess(1, 1, 8)
    model, guide = programs(layer)
    inference.prior_predictive(model, 1000 + 50 * x, draws=3)
    inference.fit(model, guide, 1000 + 50 * x, y, steps=2, batch_size=20, progress=False)
    assert (layer.inducing_points - 1000).abs().max() < 201
    assert layer.kernel.base_kernel.lengthscale > 50


def test_no_cache_outlives_a_change():
    (x, y), new = data(), torch.linspace(-6, 6, 9)
    layer = layers.SparseGaussianProcess(1, 1, len(x), inducing_points=x).eval()
    layer.condition(x, y, NOISE)
    before = layer.predict(new).mean
    layer.kernel.outputscale = 4 * layer.kernel.outputscale.detach()
    # The inducing values are whitened, so the mean follows the kernel's standard deviation.
    assert_close(layer.predict(new).mean, 2 * before, atol=1e-3, rtol=1e-3)


def test_a_lengthscale_that_was_set_is_kept():
    layer = layers.SparseGaussianProcess(1, 1, 4)
    layer.kernel.base_kernel.lengthscale = 3.0
    layer(torch.randn(9, 1))
    assert layer.kernel.base_kernel.lengthscale.item() == pytest.approx(3)


def test_wide_layers_default_to_a_diagonal_covariance():
    layer = layers.SparseGaussianProcess(256, 256, 512)
    assert sum(parameter.numel() for parameter in layer.parameters()) < 500_000


def stack():
    return nn.Sequential(
        nn.Linear(1, 2),
        layers.SparseGaussianProcess(2, 2, 8, mean=nn.Identity()),
        layers.SparseGaussianProcess(2, 3, 8),
        layers.LinearFlipout(3, 2),
        nn.Linear(2, 1),
    )


def test_a_stack_with_ordinary_and_bayesian_layers_learns():
    (x, y), net = data(200), stack()
    inference.fit(*programs(net), x, y, steps=600, lr=0.03, seed=0, progress=False)
    mean = torch.stack([net(x.float()) for _ in range(20)]).mean(0)
    assert (mean - x.sin()).square().mean().sqrt() < NOISE**0.5
    assert not pyro.get_param_store().keys()


def test_the_elbo_of_stock_pyro_is_tight_at_the_exact_posterior():
    x, y = data()
    sparse, exact = at_the_data(x, y)
    model, guide = programs(sparse.condition(x, y, NOISE))
    bounds = -np.array([pyro.infer.Trace_ELBO().loss(model, guide, x, y) for _ in range(200)])
    truth = exact.log_marginal_likelihood(x, y).item()
    assert bounds.mean() == pytest.approx(truth, abs=4 * bounds.std() / 200**0.5 + 1e-4)


def test_copies_are_independent_and_convert_to_double():
    kernel = kernels.RBFKernel(lengthscale_prior=priors.LogNormalPrior(0.0, 1.0))
    net = stack().append(layers.GaussianProcess(1, 2, kernel=kernel)).append(nn.Linear(2, 4))
    x = torch.randn(5, 3, 1)
    net(x).sum().backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in net[:5].parameters())
    twin, points = copy.deepcopy(net).double(), torch.randn(6, 2)
    assert twin(x.double()).shape == (5, 3, 4) and twin(x.double()).dtype == torch.float64
    before = net[2].predict(points).mean
    assert_close(twin[2].predict(points).mean.float(), before)
    twin[2].kernel.outputscale = 9.0
    assert_close(net[2].predict(points).mean, before)
    assert net(x).dtype == torch.float32 and layers.kl_divergence(twin).dtype == torch.float64


LOADER = """
import numpy as np, pyro, torch, inference
from pyro_models import layers

sparse, exact = layers.SparseGaussianProcess(1, 1, 5), layers.GaussianProcess(1)

def wrap(net):
    def model(x, y=None):
        layers.sample_prior(net)(x)
    return model, lambda x, y=None: layers.sample_posterior(net)

inference.load("sparse.safetensors", *wrap(sparse))
exact.load_state_dict(torch.load("exact.pt", weights_only=True))
sparse(torch.randn(9, 1))  # must not place the inducing points again
new = torch.linspace(-3, 3, 4)
np.save("means.npy", [layer.predict(new).mean.detach().numpy() for layer in (sparse, exact)])
"""


def test_saved_layers_load_in_a_fresh_process(tmp_path):
    x, y = data()
    sparse, exact = layers.SparseGaussianProcess(1, 1, 5), layers.GaussianProcess(1).fit(x, y)
    fit = inference.fit(*programs(sparse), x, y, steps=20, progress=False)
    fit.save(tmp_path / "sparse.safetensors")
    torch.save(exact.state_dict(), tmp_path / "exact.pt")
    run = subprocess.run([sys.executable, "-c", LOADER], cwd=tmp_path, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    expected = [layer.predict(torch.linspace(-3, 3, 4)).mean.detach() for layer in (sparse, exact)]
    np.testing.assert_allclose(np.load(tmp_path / "means.npy"), torch.stack(expected), atol=1e-6)
