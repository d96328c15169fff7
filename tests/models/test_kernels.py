"""The fused loops against float64 formulas."""

import copy

import numba
import numpy as np
import pytest
import scipy.sparse
import torch
from scipy import stats
from torch import nn

import inference
from pyro_models import DeepExponentialFamily
from pyro_models.counts import as_counts
from pyro_models.deep_exponential_family.guide import GammaFactor
from pyro_models.distributions import FactorizedPoisson, Gamma
from pyro_models.distributions.kernels import maths
from pyro_models.vae.linear import Linear

SIZES = np.geomspace(1e-30, 1, 2000)


@pytest.mark.parametrize(
    "name, points",
    [
        ("log", [*np.geomspace(1e-44, 3e38, 5000), *np.linspace(0.5, 2, 999), 0, -1, np.inf]),
        ("log1p", [*SIZES, *(SIZES * -0.9999), *(1 / SIZES)]),
        ("exp", [*np.linspace(-87, 88, 5000), -200, 200, -np.inf, np.inf]),
        ("expm1", [*np.linspace(-87, 88, 5000), *SIZES, *-SIZES, -200]),
    ],
)
def test_elementary_functions(name, points):
    points, function = np.array([*points, np.nan], np.float32), getattr(maths, name)
    ours = numba.njit(lambda points: [function(x) for x in points])(points)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(points.astype(float)).astype(np.float32)
    np.testing.assert_allclose(ours, exact, rtol=5e-7)


def test_draws_follow_the_seed_and_are_independent():
    gamma, draws = Gamma(torch.full([50_000], 0.3), 1.0), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(gamma.sample().log())
    assert torch.equal(draws[0], draws[1])
    for other in (draws[2], gamma.sample().log(), draws[0].roll(1), draws[0].roll(2048)):
        assert abs(stats.spearmanr(draws[0], other).statistic) < 4.5 / 50_000**0.5


def test_each_draw_has_its_own_shape_and_rate():
    shape = torch.logspace(-2, 4, 60_000)[torch.randperm(60_000)].view(300, 200).T
    rate = torch.logspace(-3, 3, 300).requires_grad_()
    log_draws = Gamma(shape, rate).rsample().log()
    quantiles = stats.loggamma(shape).cdf((log_draws + rate.log()).detach())
    assert stats.kstest(quantiles.ravel(), "uniform").pvalue > 1e-3
    torch.testing.assert_close(torch.autograd.grad(log_draws.sum(), rate)[0], -200 / rate)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -0.5, -2.0])
def test_a_bad_shape_spoils_only_its_own_entry(bad):
    shape = torch.ones(5000).index_fill(0, torch.tensor(7), bad)
    gamma = Gamma(shape, 1.0, validate_args=False)
    divergence = torch.distributions.kl_divergence(gamma, Gamma(0.1, 0.3))
    assert (~divergence.isfinite()).nonzero().tolist() == [[7]]
    assert gamma.sample().log()[shape == 1].isfinite().all()


@pytest.mark.parametrize("prior_rate", [torch.tensor(0.3), torch.rand(5000).add(0.1)])
def test_divergence_from_a_prior_with_one_shape(prior_rate):
    shape = torch.logspace(-3, 6, 5000)
    results = []
    for dtype, family in ((torch.float32, Gamma), (torch.float64, torch.distributions.Gamma)):
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (shape, shape * 0.7)]
        rate = prior_rate.to(dtype, copy=True).requires_grad_(prior_rate.dim() > 0)
        kl = torch.distributions.kl_divergence(family(*inputs), family(0.1, rate))
        inputs += [rate] * rate.requires_grad
        results.append([kl, *torch.autograd.grad(kl.sum(), inputs)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5, check_dtype=False)


@pytest.mark.parametrize("layer", [0, 1])
def test_guide_parameters_match_float64(layer):
    factor = GammaFactor("w", layer, 50)
    factor.start((50, 100), 1.0)
    for parameter in factor.parameters():
        nn.init.uniform_(parameter, -8, 12)
    results = []
    for twin in (factor, copy.deepcopy(factor).double()):
        gamma = twin.distribution(2).base_dist
        total = gamma.concentration.log().sum() + gamma.rate.log().sum()
        gradients = torch.autograd.grad(total, list(twin.parameters()))
        results.append([gamma.concentration, gamma.rate, *gradients])
    torch.testing.assert_close(*results, rtol=2e-5, atol=0, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("factors", [1, 16, 37])
def test_large_sparse_likelihood_matches_the_dense_one(factors, dtype):
    counts = torch.poisson(torch.full((40, 5003), 0.05, dtype=dtype))
    counts[[0, 39]], counts[5, -1] = 0, 300
    loadings = torch.rand(factors, 40, dtype=dtype).T.requires_grad_()
    weights = torch.rand(factors, 5003, dtype=dtype, requires_grad=True)
    sparse = as_counts(scipy.sparse.csr_array(counts.numpy()), 5003, counts)
    ours = FactorizedPoisson(loadings, weights).log_prob(sparse)
    exact = torch.distributions.Poisson(loadings.double() @ weights.double()).log_prob(
        counts.double()
    )
    exact, mix = exact.sum(-1).to(dtype), torch.rand_like(ours)
    torch.testing.assert_close(ours, exact, rtol=1e-5, atol=0)
    gradients = (torch.autograd.grad(side, [loadings, weights], mix) for side in (ours, exact))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-2 if dtype == torch.float32 else 1e-8)
    with pytest.raises(RuntimeError):
        FactorizedPoisson(torch.rand(40, factors + 1, dtype=dtype), weights).log_prob(sparse)


def test_a_large_model_has_the_same_loss_in_float64():
    counts = scipy.sparse.csr_array(np.random.default_rng(0).poisson(0.3, (300, 400)))
    model = DeepExponentialFamily(400, [16, 4])
    model.fit(counts, steps=30, progress=False)
    losses = []
    for twin in (model, copy.deepcopy(model).double()):
        loss = inference.ELBO(twin.model, twin.guide)
        losses.append([loss(counts).item() for _ in range(30)])
    assert stats.ttest_ind(*losses).pvalue > 1e-3


def test_linear_matches_torchs_up_to_second_derivatives():
    ours, x = Linear(300, 200), torch.randn(300, 128).T.requires_grad_()
    plain = nn.Linear(300, 200).double()
    plain.load_state_dict(ours.state_dict())
    results = []
    for layer in (ours, plain):
        output, inputs = layer(x.to(layer.weight.dtype)), [x, layer.weight, layer.bias]
        first = torch.autograd.grad(output.tanh().sum(), inputs, create_graph=True)
        second = torch.autograd.grad(first[0].square().sum(), inputs, retain_graph=True)
        results.append([output, *first, *second, *torch.autograd.grad(output.sum(), inputs)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4, check_dtype=False)
    torch.testing.assert_close(torch.vmap(ours)(x.expand(2, -1, -1))[1], ours(x))
