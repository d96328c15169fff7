"""The layers as plain modules: their twins' behaviour, their estimators, priors and KL terms."""

import copy
import math
import pickle

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate, stats
from torch import nn

from pyro_models import layers

TWINS = [
    ("Linear", (3, 2), {}, (4, 3)),
    ("Linear", (3, 2), {"bias": False}, (4, 5, 3)),
    ("Conv1d", (4, 6, 3), {"groups": 2, "padding": "same", "padding_mode": "circular"}, (3, 4, 7)),
    ("Conv2d", (2, 4, 2), {"dilation": 2, "padding": 1, "padding_mode": "reflect"}, (3, 2, 5, 6)),
    ("Conv3d", (1, 2, 2), {"stride": 2, "bias": False}, (2, 1, 4, 4, 4)),
    ("ConvTranspose2d", (4, 2, 2), {"stride": 2, "output_padding": 1, "groups": 2}, (2, 4, 3, 3)),
]
CASES = [
    (twin + estimator, twin, *rest)
    for twin, *rest in TWINS
    for estimator in ("Reparameterization", "Flipout", "LocalReparameterization")
    if twin + estimator in layers.__all__
]
every_layer = pytest.mark.parametrize("name, twin, args, options, shape", CASES)


def starting_at(scale):
    start = layers.TrainableNormal(scale=scale)
    return {"weight_initializer": start, "bias_initializer": start}


@every_layer
def test_a_narrow_posterior_gives_the_twin(name, twin, args, options, shape):
    plain = getattr(nn, twin)(*args, **options)
    layer = getattr(layers, name)(*args, **options, **starting_at(1e-9))
    assert not layer.load_state_dict(plain.state_dict(), strict=False).unexpected_keys
    x = torch.randn(shape)
    for copied in (layer, copy.deepcopy(layer).eval(), pickle.loads(pickle.dumps(layer))):
        for batch in (x, x[0], x[:0]):
            torch.testing.assert_close(copied(batch), plain(batch))
    torch.testing.assert_close(layer.double()(x.double()), plain.double()(x.double()))
    assert layers.kl_divergence(layer).dtype == torch.float64


@every_layer
def test_a_row_has_the_moments_that_random_weights_give(name, twin, args, options, shape):
    plain, draws = getattr(nn, twin)(*args, **options), 1000
    layer = getattr(layers, name)(*args, **options, **starting_at(0.5))
    layer.load_state_dict(plain.state_dict(), strict=False)
    x = torch.randn(shape)
    # A random projection of one row also tests the covariance between its positions.
    direction = torch.randn_like(plain(x)[0])
    mean = (plain(x)[0] * direction).sum()
    variance = sum((0.5 * g).square().sum() for g in torch.autograd.grad(mean, plain.parameters()))
    with torch.no_grad():
        values = torch.stack([(layer(x)[0] * direction).sum() for _ in range(draws)])
        assert abs(values.mean() - mean) < 4 * (variance / draws).sqrt()
        assert abs(values.var() / variance - 1) < 4 * math.sqrt(2 / draws)


@pytest.mark.parametrize(
    "kind, ratio",
    [
        (layers.LinearReparameterization, 1),
        (layers.LinearFlipout, 1 / 64),
        (layers.LinearLocalReparameterization, 1 / 64),
    ],
)
def test_gradient_variance_against_batch_size(kind, ratio):
    layer, row = kind(8, 8, **starting_at(0.5)), torch.randn(8)

    def variance(size):
        losses = (layer(row.expand(size, 8)).square().mean() for _ in range(300))
        return torch.stack([torch.autograd.grad(loss, layer.weight)[0] for loss in losses]).var(0)

    assert float(variance(64).mean() / variance(1).mean()) == pytest.approx(ratio, rel=0.2)


def test_transposed_convolution_takes_an_output_size():
    layer = layers.ConvTranspose2dFlipout(1, 1, 3, stride=2)
    assert layer(torch.ones(2, 1, 3, 3), output_size=(8, 8)).shape == (2, 1, 8, 8)


def test_local_reparameterization_of_zeros_is_finite():
    layer = layers.LinearLocalReparameterization(3, 2, bias=False)
    x = torch.zeros(4, 3, requires_grad=True)
    layer(x).sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in (x, *layer.parameters()))


def test_embedding_shares_a_draw_between_repeats_and_keeps_options():
    layer = layers.EmbeddingReparameterization(5, 400, padding_idx=0)
    indices = torch.tensor([[0, 3], [3, 4]])
    for network in (layer, layers.sample_posterior(layer)):
        output = network(indices)
        assert torch.equal(output[0, 1], output[1, 0]) and not output[0, 0].any()
        assert (output[1] - layer.weight[3:]).std().item() == pytest.approx(0.01, rel=0.1)
    plain = nn.Embedding(5, 4, max_norm=1.5, norm_type=1.0)
    bayesian = layers.bayesianize(plain, relative_scale=1e-9)
    torch.testing.assert_close(bayesian(indices), plain(indices))


def mixture_density(w):
    return np.log(0.3 * stats.norm.pdf(w, 0, 2) + 0.7 * stats.norm.pdf(w, 0, 0.2))


@pytest.mark.parametrize(
    "prior, log_density, analytic",
    [
        (None, stats.norm.logpdf, True),
        (layers.NormalPrior(0.2, torch.full((100,), 3.0)), stats.norm(0.2, 3).logpdf, True),
        (torch.distributions.Normal(0.2, 3.0), stats.norm(0.2, 3).logpdf, True),
        (torch.distributions.Laplace(0.0, 0.5), stats.laplace(0, 0.5).logpdf, True),
        (dist.StudentT(3.0), stats.t(3).logpdf, False),
        (dist.MultivariateNormal(torch.zeros(100), torch.eye(100)), stats.norm.logpdf, True),
        (layers.ScaleMixturePrior(2.0, 0.2, 0.3), mixture_density, False),
    ],
)
def test_kl_matches_quadrature(prior, log_density, analytic):
    start, posterior = layers.TrainableNormal(0.4, 0.3), stats.norm(0.4, 0.3)
    layer = layers.LinearFlipout(100, 50, False, weight_prior=prior, weight_initializer=start)
    truth = integrate.quad(
        lambda w: posterior.pdf(w) * (posterior.logpdf(w) - log_density(w)), -3, 4
    )[0]
    layer = copy.deepcopy(layer).double()
    values = torch.stack([layers.kl_divergence(layer).detach() / 5000 for _ in range(20)])
    assert values.dtype == torch.float64 and bool(values[0] == values[1]) == analytic
    assert abs(values.mean() - truth) < 4 * values.std() / math.sqrt(20) + 1e-6


def test_horseshoe_kl_matches_scipy():
    layer = layers.LinearFlipout(1, 1, bias=False, weight_prior=layers.HorseshoePrior(0.5))
    spread, count = math.exp(-2), 500
    parts = stats.lognorm(spread, scale=0.5), stats.lognorm(spread)
    parts += (stats.norm(layer.weight.item(), 0.01),)
    shared, local, weight = (part.rvs(100_000, i) for i, part in enumerate(parts))
    log_prior = stats.halfcauchy(scale=0.5).logpdf(shared) + stats.halfcauchy.logpdf(local)
    log_prior += stats.norm.logpdf(weight, 0, shared * local)
    truth = -sum(part.entropy() for part in parts) - log_prior.mean()
    values = torch.stack([layers.kl_divergence(layer).detach() for _ in range(count)])
    assert abs(values.mean() - truth) < 4 * values.std() / math.sqrt(count)


def test_a_bounded_prior_bounds_the_weights():
    layer = layers.LinearFlipout(3, 2, False, weight_prior=dist.HalfNormal(1.0), **starting_at(2))
    assert (layer(torch.eye(3).repeat(50, 1)) > 0).all() and layers.kl_divergence(layer).isfinite()


@pytest.mark.parametrize("kind", [layers.LinearFlipout, layers.LinearLocalReparameterization])
def test_a_point_mass_pays_the_log_prior(kind):
    point = layers.TrainableDeterministic(0.5)
    layer = kind(3, 2, weight_initializer=point, bias_initializer=point)
    assert layers.kl_divergence(layer).item() == pytest.approx(-8 * stats.norm.logpdf(0.5))
    torch.testing.assert_close(layer(torch.ones(4, 3)), torch.full((4, 2), 2.0))


@pytest.mark.parametrize(
    "start, variance", [(layers.TrainableHeNormal, 2 / 300), (layers.TrainableGlorotNormal, 0.005)]
)
def test_initializers_also_serve_a_reset(start, variance):
    layer = layers.LinearFlipout(300, 100, weight_initializer=start(scale=0.2))
    layer.weight.data.zero_(), layer.weight_log_scale.data.zero_()
    layer.reset_parameters()
    assert layer.weight.var().item() == pytest.approx(variance, rel=0.04)
    torch.testing.assert_close(layer.weight_log_scale.exp(), torch.full((100, 300), 0.2))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"weight_prior": 1.0}, "must be a distribution"),
        ({"weight_prior": dist.Poisson(1.0)}, "must be continuous"),
        ({"weight_prior": dist.Dirichlet(torch.ones(3))}, "each one alone"),
        ({"bias_prior": layers.NormalPrior(torch.zeros(3))}, "does not broadcast"),
        ({"weight_initializer": nn.init.zeros_}, "TrainableNormal"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layers.LinearFlipout(3, 2, **options)


def pretrained():
    net = nn.Sequential(
        nn.Conv2d(2, 4, 3, groups=2, dilation=2, padding=2, padding_mode="circular"),
        nn.BatchNorm2d(4),
        nn.Flatten(),
        nn.Sequential(nn.Linear(64, 3)),
    )
    net(torch.randn(8, 2, 4, 4) + 3)
    return net.eval()


def test_bayesianize_starts_at_the_weights_and_freezes_normalisation():
    net, x = pretrained(), torch.randn(5, 2, 4, 4)
    converted = layers.bayesianize(net, relative_scale=1e-8)
    for copied in (copy.deepcopy(converted), pickle.loads(pickle.dumps(converted)), converted):
        torch.testing.assert_close(copied.train()(x), net(x))
        assert torch.equal(copied[1].running_mean, net[1].running_mean)
    assert not converted[1].weight.requires_grad and net[1].weight.requires_grad
    assert type(net[0]) is nn.Conv2d and type(converted[0]) is layers.Conv2dFlipout


def test_bayesianize_by_name_and_prior():
    net = pretrained()
    centred, zero = (
        layers.bayesianize(net, "3", estimator="local", prior=prior, relative_scale=1.0)
        for prior in ("weights", "zero")
    )
    assert type(zero[0]) is nn.Conv2d and type(zero[3][0]) is layers.LinearLocalReparameterization
    assert layers.kl_divergence(centred).item() == pytest.approx(0, abs=1e-3)
    assert 192 / 2 - 1e-3 < layers.kl_divergence(zero) < 195 / 2 + 1e-3


def test_a_converted_transformer_stays_random_in_eval_mode():
    net = layers.bayesianize(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)).eval()
    x = torch.randn(2, 3, 4)
    with torch.no_grad():
        assert not torch.equal(net(x), net(x))


def test_bayesianize_refuses_what_it_cannot_convert():
    tied = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    tied[1].weight = tied[0].weight
    for arguments, message in [
        ((tied,), "shared"),
        ((pretrained(), ["3.1"]), "Did you mean '3.0'"),
        ((pretrained(), ["1"]), "holds no layer"),
        ((nn.LazyLinear(2),), "lazy"),
    ]:
        with pytest.raises(ValueError, match=message):
            layers.bayesianize(*arguments)
