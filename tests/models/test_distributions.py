import numpy as np
import pyro.distributions as dist
import pytest
import scipy.sparse
import torch
from scipy import special, stats
from torch.distributions import kl_divergence

from pyro_models import rv
from pyro_models.counts import as_counts
from pyro_models.distributions import FactorizedPoisson, Gamma, Poisson

DTYPES = [torch.float32, torch.float64]  # large float32 tensors take the vectorised path


def assert_mean(draws, expected, slack=0.0):
    draws = draws.detach().double().numpy()
    assert abs(draws.mean() - expected) < 4.5 * draws.std() / len(draws) ** 0.5 + slack


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [0.001, 0.01, 0.1, 1.0, 7.0, 300.0, 1e5])
def test_gamma_log_draws_and_gradients(shape, dtype):
    concentration = torch.full([50_000], shape, dtype=dtype, requires_grad=True)
    log_draws = Gamma(concentration, 2.0).rsample().log() + np.log(2)
    log_draws.sum().backward()
    assert stats.kstest(log_draws.detach(), stats.loggamma(shape).cdf).pvalue > 1e-3
    assert_mean(log_draws, special.digamma(shape))
    trigamma = special.polygamma(1, shape)
    assert_mean(concentration.grad, trigamma, slack=5e-4 * trigamma)  # torch's own accuracy


@pytest.mark.parametrize("shape", [0.1, 1.0, 5.0, 200.0])
def test_gamma_gradient_of_a_second_moment(shape):
    concentration = torch.full([100_000], shape, requires_grad=True)
    Gamma(concentration, 1.0).rsample().square().sum().backward()
    assert_mean(concentration.grad, 2 * shape + 1, slack=1e-3 * shape)


def test_small_gamma_draws_keep_their_logarithm_under_any_density():
    z = rv.Gamma(0.01, 1.0, sample_shape=[100_000])
    assert z.dtype == torch.float32 and (z > 0).all()
    assert_mean(torch.log(z), -100.5609)
    assert_mean(-z.distribution.log_prob(z), stats.gamma(0.01).entropy())
    assert_mean(-dist.Gamma(0.01, 1.0).to_event(0).log_prob(z.value), stats.gamma(0.01).entropy())


def test_a_gamma_draw_changed_in_place_forgets_its_logarithm():
    z = Gamma(1.0, 1.0).sample([3])
    z.fill_(2.0)
    assert torch.allclose(z.log(), torch.tensor(2.0).log())


@pytest.mark.parametrize("size", [50, 5000])
def test_gamma_kl_and_its_gradients_match_torch_in_float64(size):
    shape = torch.logspace(-3, 6, size)
    inputs = [shape, shape * (torch.rand(size) + 0.5), torch.rand(size) + 0.05, torch.tensor(0.3)]
    narrow = [tensor.clone().requires_grad_() for tensor in inputs]
    wide = [tensor.double().requires_grad_() for tensor in inputs]
    ours = kl_divergence(Gamma(*narrow[:2]), dist.Gamma(*narrow[2:]))
    exact = kl_divergence(dist.Gamma(*wide[:2]), dist.Gamma(*wide[2:]))
    torch.testing.assert_close(ours.double(), exact, rtol=1e-5, atol=2e-5)
    gradients = torch.autograd.grad(ours.sum(), narrow), torch.autograd.grad(exact.sum(), wide)
    for got, expected in zip(*gradients, strict=True):
        torch.testing.assert_close(got.double(), expected, rtol=1e-4, atol=2e-5)


def test_gamma_kl_broadcasts_against_an_expanded_prior():
    prior = Gamma(0.1, 0.3).expand([3, 5000])
    kl = kl_divergence(Gamma(torch.full([5000], 2.0), 1.0), prior)
    assert kl.shape == (3, 5000)
    assert torch.allclose(kl, kl_divergence(dist.Gamma(2.0, 1.0), dist.Gamma(0.1, 0.3)))


def test_small_beta_and_dirichlet_draws_lie_in_the_corners():
    draws = rv.Beta(0.001, 0.001, sample_shape=[200_000])
    central = np.diff(stats.beta(0.001, 0.001).cdf([0.4, 0.6]))[0]
    assert_mean((draws > 0.4) & (draws < 0.6), central)
    assert (rv.Dirichlet([0.001] * 3, sample_shape=[20_000]).amax(-1) < 0.6).float().mean() < 0.005
    assert_mean(rv.Beta(2.0, 6.0, sample_shape=[20_000]), 0.25)


@pytest.mark.parametrize("count", [0, 3, 900, 1e4, 1e7])
def test_poisson_density_of_large_counts_in_float32(count):
    value, expected = torch.tensor([[float(count)]]), stats.poisson(count).logpmf(count)
    assert Poisson(value).log_prob(value).item() == pytest.approx(expected, abs=1e-5)
    sparse = as_counts(scipy.sparse.csr_array(value.numpy()), 1, value)
    density = FactorizedPoisson(value, torch.ones(1, 1)).log_prob(sparse)
    assert density.dtype == torch.float32
    assert density.item() == pytest.approx(expected, abs=1e-3)


def test_poisson_density_of_many_counts():
    counts = torch.arange(6000.0).reshape(3, 2000).T  # not contiguous, and past the table
    expected = stats.poisson(40.0).logpmf(counts)
    density = Poisson(torch.tensor(40.0, dtype=torch.float64)).log_prob(counts)
    np.testing.assert_allclose(density, expected, rtol=1e-12)


@pytest.mark.parametrize("leading", [(), (2,), (2, 3)])
@pytest.mark.parametrize("rate", [0.0, 0.3, 5.0])
def test_sparse_likelihood_matches_the_dense_one(leading, rate):
    counts = torch.poisson(torch.full((7, 9), rate, dtype=torch.float64))
    counts[[0, 6]] = counts[:, [2, 8]] = 0
    loadings = torch.rand(*leading, 7, 4, dtype=torch.float64, requires_grad=True)
    weights = torch.rand(*leading, 4, 9, dtype=torch.float64, requires_grad=True)
    sparse = as_counts(scipy.sparse.coo_array(counts.numpy()), 9, counts)
    ours = FactorizedPoisson(loadings, weights).log_prob(sparse)
    exact = dist.Poisson(loadings @ weights).log_prob(counts).sum(-1)
    torch.testing.assert_close(ours, exact)
    mix = torch.randn_like(ours)
    torch.testing.assert_close(
        *(torch.autograd.grad(density, [loadings, weights], mix) for density in (ours, exact))
    )
