import math

import numpy as np
import pyro
import pytest
import torch
from gpytorch import constraints, kernels, means, priors
from scipy import stats
from scipy.special import softmax
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as reference
from torch import nn

import inference
from pyro_models import layers


def data(rows=40, columns=2, units=1):
    rng = np.random.default_rng(rows)
    x = rng.uniform(-3, 3, (rows, columns))
    return x, np.sin(x[:, :1] + np.arange(units)) + 0.2 * rng.normal(size=(rows, units))


def close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual.detach(), expected, rtol=tolerance, atol=tolerance)


KERNELS = {  # GPyTorch starts every positive value at log 2
    "default": lambda: (None, reference.RBF(2**0.5)),
    "matern": lambda: (kernels.MaternKernel(1.5), reference.Matern(math.log(2), nu=1.5)),
    "composite": lambda: (
        kernels.RQKernel() * kernels.LinearKernel() + kernels.RBFKernel(),
        reference.RationalQuadratic(math.log(2), math.log(2))
        * reference.DotProduct(0)
        * math.log(2)
        + reference.RBF(math.log(2)),
    ),
}


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", KERNELS)
def test_matches_scikit_learn(name, dtype):
    (x, y), new, (kernel, twin) = data(units=2), data(7)[0], KERNELS[name]()
    gp = layers.GaussianProcess(2, 2, kernel=kernel, noise=0.04).to(dtype).condition(x, y)
    peer = GaussianProcessRegressor(twin, alpha=0.04, optimizer=None).fit(x, y)
    mean, deviation = peer.predict(new, return_std=True)
    close(gp.predict(new).mean, mean)
    close(gp.predict(new).stddev, deviation)
    close(gp.predict(new, noise=True).variance, deviation**2 + 0.04)
    close(gp.log_marginal_likelihood(x, y), peer.log_marginal_likelihood_value_)
    covariance = peer.predict(new, return_cov=True)[1][..., 0] + 0.04 * np.eye(7)
    expected = sum(stats.multivariate_normal(m, covariance).logpdf(np.ones(7)) for m in mean.T)
    close(gp(new, marginal=True).log_prob(torch.ones(7, 2)), expected)
    assert gp(new).dtype == dtype


def test_draws_are_correlated_between_rows_and_independent_between_units():
    x, units = torch.linspace(0, 2, 4)[:, None], 20_000
    draws = layers.GaussianProcess(1, units)(x)
    close(draws.cov(), reference.RBF(1.0)(x.numpy()), 4 * (2 / units) ** 0.5)


def test_a_kernel_for_each_unit_is_separate_processes():
    (x, y), lengths = data(units=2), torch.tensor([0.7, 2.0])
    kernel = kernels.RBFKernel(batch_shape=torch.Size([2])).initialize(
        lengthscale=lengths[:, None, None]
    )
    gp = layers.GaussianProcess(2, 2, kernel=kernel).condition(x, y)
    peers = [
        GaussianProcessRegressor(reference.RBF(length), alpha=0.1, optimizer=None).fit(x, column)
        for length, column in zip(lengths.tolist(), y.T, strict=True)
    ]
    close(gp.predict(x).mean.T, [peer.predict(x) for peer in peers])
    close(gp.log_marginal_likelihood(x, y), sum(p.log_marginal_likelihood_value_ for p in peers))


def test_both_fits_reach_the_optimum_of_scikit_learn():
    x, y = data(columns=1)
    twin = 1.0 * reference.RBF() + reference.WhiteKernel(0.1)
    best = GaussianProcessRegressor(twin).fit(x, y).log_marginal_likelihood_value_
    close(layers.GaussianProcess(1).fit(x, y).log_marginal_likelihood(x, y), best, 1e-4)
    gp = layers.GaussianProcess(1)
    inference.fit(gp.model, gp.guide, x, y[:, 0], steps=200, progress=False)
    close(gp.log_marginal_likelihood(x, y), best, 1e-3)
    assert not pyro.get_param_store().keys()


def test_a_fit_does_not_depend_on_units_or_constant_columns():
    x, y = data()
    plain = layers.GaussianProcess(2).double().fit(x, y).predict(x).mean
    wide = np.c_[x * [1e4, 1e-3] + [1e9, 0], np.full(len(x), 0.1)]
    scaled = layers.GaussianProcess(3).double().fit(wide, 1e5 * y).predict(wide).mean
    close(scaled / 1e5, plain.detach(), 2e-3)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_fit_ends_where_autograd_sees_no_slope(batch):
    x, y = data(columns=1, units=2)
    prior = priors.GammaPrior(3.0, 2.0)
    kernel = kernels.RBFKernel(batch_shape=torch.Size(batch), lengthscale_prior=prior)
    gp = layers.GaussianProcess(1, 2, means.ConstantMean(), kernel).double().fit(x, y)
    (gp.log_marginal_likelihood(x, y) + prior.log_prob(kernel.lengthscale).sum()).backward()
    assert max(parameter.grad.abs().max() for parameter in gp.parameters()) < 0.02


def test_noise_free_data_is_interpolated():
    x = np.linspace(0, 6, 30)
    gp = layers.GaussianProcess(1).fit(x, np.sin(x))
    close(gp.predict(x + 0.1).mean[:, 0], np.sin(x + 0.1), 1e-3)
    close(gp(x)[:, 0], np.sin(x), 1e-3)


@pytest.mark.parametrize("family", [kernels.RBFKernel, kernels.MaternKernel])
def test_hyperparameters_are_sampled_natively_and_match_quadrature(family):
    x, y = data(12, 1)
    kernel = family(lengthscale_prior=priors.LogNormalPrior(0.0, 0.5))
    gp = layers.GaussianProcess(1, kernel=kernel, noise_prior=priors.GammaPrior(4.0, 20.0))
    result = inference.sample(gp.model, x, y, chains=2, seed=0, progress=False)
    assert result.posterior.attrs["backend"] == "native"

    twin = reference.RBF if family is kernels.RBFKernel else lambda s: reference.Matern(s, nu=2.5)
    grid = np.stack(np.meshgrid(np.geomspace(0.1, 8, 30), np.geomspace(0.005, 1.5, 30)))
    lengths, noises = grid.reshape(2, -1)
    weights = softmax(
        [
            stats.multivariate_normal(cov=twin(length)(x) + noise * np.eye(12)).logpdf(y[:, 0])
            for length, noise in zip(lengths, noises, strict=True)
        ]
        + stats.lognorm(0.5).logpdf(lengths)
        + stats.gamma(4, scale=1 / 20).logpdf(noises)
        + np.log(lengths * noises)
    )
    for site, values in ("gp.kernel.lengthscale", lengths), ("gp.likelihood.noise", noises):
        draws = result.posterior[site].values
        assert draws.mean() == pytest.approx(weights @ values, abs=4 * draws.std() / 800**0.5)

    gp.condition(x, y)
    drawn = inference.predict(gp.model, result, x[:1], seed=0).posterior_predictive["y"].values
    expected = sum(
        weight * (twin(length)(x) @ np.linalg.solve(twin(length)(x) + noise * np.eye(12), y))[0]
        for weight, length, noise in zip(weights, lengths, noises, strict=True)
    )
    assert drawn.mean() == pytest.approx(expected[0], abs=4 * drawn.std() / 800**0.5)


def test_the_model_does_not_count_the_data_that_the_layer_holds_twice():
    x, y = data()
    gp = layers.GaussianProcess(2).condition(x, y)
    score = pyro.poutine.trace(gp.model).get_trace(x, y).log_prob_sum()
    close(score, gp.log_marginal_likelihood(x, y).item())


def test_the_marginal_likelihood_is_exact_above_800_rows():
    x, y = data(900)
    peer = GaussianProcessRegressor(reference.RBF(2**0.5), alpha=0.1, optimizer=None).fit(x, y)
    gp = layers.GaussianProcess(2).double()
    close(gp.log_marginal_likelihood(x, y), peer.log_marginal_likelihood_value_, 1e-6)


def test_two_processes_under_one_name_share_nothing():
    x, y = data()
    first, second, alone = (layers.GaussianProcess(2) for _ in range(3))
    losses = [
        inference.fit(gp.model, gp.guide, x, scale * y, steps=5, progress=False).losses
        for gp, scale in ((alone, 1), (first, 9), (second, 1))
    ]
    assert (losses[0] == losses[2]).all()
    assert first.noise > second.noise == alone.noise


def test_no_cache_outlives_a_change():
    x, y = data()
    gp = layers.GaussianProcess(2).condition(x, y).eval()
    gp.predict(x)
    gp.kernel.base_kernel.lengthscale = 0.5
    peer = GaussianProcessRegressor(reference.RBF(0.5), alpha=0.1, optimizer=None).fit(x, y)
    close(gp.predict(x).mean[:, 0], peer.predict(x))


def test_features_are_learned_through_the_marginal_likelihood():
    x, y = data(80, 3)
    features, gp = nn.Linear(3, 1), layers.GaussianProcess(1)
    features.weight.data = torch.tensor([[0.3, 0.2, -0.2]])

    def model(x, y):
        gp.model(pyro.module("features", features)(x), y)

    inference.fit(model, gp.guide, x, y, steps=200, lr=0.05, progress=False)
    weights = features.weight[0].abs()
    assert weights[0] > 10 * weights[1:].max()


def test_a_parameter_starts_inside_its_uniform_prior():
    gp = with_prior(priors.UniformPrior(1.0, 9.0))
    assert gp.kernel.lengthscale.item() == pytest.approx(5)
    assert 1 <= gp.fit(*data()).kernel.lengthscale < 4


def with_prior(prior, **options):
    return layers.GaussianProcess(2, kernel=kernels.RBFKernel(lengthscale_prior=prior, **options))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda gp, x, y: gp(x[:, :1]), r"\(\.\.\., 2\)"),
        (lambda gp, x, y: gp.condition(x, y[:5]), r"\(40, 1\)"),
        (lambda gp, x, y: gp.fit(x, np.where(y == y[3], np.nan, y)), "nan in row 3"),
        (lambda gp, x, y: gp(torch.zeros(30_000, 2)), "SparseGaussianProcess"),
        (lambda gp, x, y: gp(x, marginal=True).log_prob(torch.zeros(40)), "rows, units"),
        (lambda *_: layers.GaussianProcess(2, noise=0.0), "positive"),
        (lambda gp, x, y: layers.GaussianProcess(2, 3, nn.Identity())(x), "3 values a row"),
        (lambda *_: with_prior(priors.NormalPrior(0.0, 1.0)), "forbids"),
        (lambda *_: with_prior(priors.SmoothedBoxPrior(0.1, 2.0)), "Cannot make"),
        (
            lambda *_: with_prior(
                priors.GammaPrior(2.0, 1.0), lengthscale_constraint=constraints.Interval(1, 2)
            ),
            "forbids",
        ),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(layers.GaussianProcess(2), *data())
