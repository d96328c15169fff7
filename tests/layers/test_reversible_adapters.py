"""Transforms of torch, Pyro and zuko as layers, and layers as transforms."""

import copy

import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import transforms as T
from torch import nn

from pyro_models import layers, rv

SOURCES = {
    "torch affine": lambda zuko: T.AffineTransform(torch.randn(4), nn.Parameter(torch.randn(4))),
    "torch inverse": lambda zuko: T.ComposeTransform([T.ExpTransform(), T.SoftplusTransform().inv]),
    "torch cat": lambda zuko: T.CatTransform(
        [T.ExpTransform(cache_size=1), T.TanhTransform()], -1, [1, 3]
    ),
    "pyro iaf": lambda zuko: T.affine_autoregressive(4),
    "pyro maf": lambda zuko: T.affine_autoregressive(4).inv,
    "pyro coupling": lambda zuko: T.affine_coupling(4),
    "pyro spline": lambda zuko: T.spline(4),
    "pyro spline coupling": lambda zuko: T.spline_coupling(4),
    "pyro spline autoregressive": lambda zuko: T.spline_autoregressive(4),
    "pyro householder": lambda zuko: T.householder(4),
    "pyro matrix exponential": lambda zuko: T.matrix_exponential(4),
    "pyro iterated": lambda zuko: T.iterated(2, T.affine_coupling, 4),
    "pyro permute": lambda zuko: T.permute(4),
    "pyro conditional": lambda zuko: T.conditional_affine_coupling(4, 2),
    "pyro conditional spline": lambda zuko: T.conditional_spline(4, 2),
    "pyro conditional inverse": lambda zuko: T.conditional_affine_autoregressive(4, 2).inv,
    "zuko maf": lambda zuko: zuko.flows.MAF(4).transform,
    "zuko conditional nsf": lambda zuko: zuko.flows.NSF(4, 2).transform,
    "zuko inverse": lambda zuko: zuko.flows.NICE(4).transform.inv,
    "zuko elementwise": lambda zuko: zuko.flows.ElementWiseTransform(4, 2),
    "zuko plain": lambda zuko: zuko.transforms.RotationTransform(torch.randn(4, 4)),
}


@pytest.mark.parametrize("name", SOURCES)
def test_any_transform_becomes_a_layer(name, zuko):
    torch.manual_seed(0)
    layer = layers.as_layer(SOURCES[name](zuko))
    conditional = "conditional" in name or "elementwise" in name
    x, context = torch.randn(3, 4), torch.randn(2) if conditional else None
    y = layer(rv.Normal(torch.zeros(4), 1.0, value=x, sample_shape=3), context)
    torch.testing.assert_close(layer.reverse(y.value.clone(), context), x, atol=1e-3, rtol=1e-3)
    jacobian = torch.autograd.functional.jacobian(lambda row: layer(row, context), x[0])
    expected = dist.Normal(0.0, 1.0).log_prob(x[0]).sum() - jacobian.slogdet()[1]
    for value in (y, y.value.clone()):
        score = y.distribution.log_prob(value)
        torch.testing.assert_close(score[0].sum(), expected, atol=1e-3, rtol=1e-3)
    twin = copy.deepcopy(layer)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(0.1)
    torch.testing.assert_close(twin(x, context), y.value)


def test_weights_inside_plain_transforms_are_found():
    inner, scale = T.spline(2), nn.Parameter(torch.ones(2))
    parts = T.CatTransform([inner, T.AffineTransform(0.0, scale)], -1, [2, 2])
    assert set(layers.as_layer(parts).parameters()) == {scale, *inner.parameters()}


def test_transforms_that_change_shape_match_torch():
    torch.manual_seed(0)
    base = dist.Normal(torch.randn(5, 3), 1.0)
    for last in (T.StickBreakingTransform(), T.CorrCholeskyTransform()):
        parts = [T.AffineTransform(0.0, 0.5), last]
        ours = layers.as_layer(parts).distribution(base)
        theirs = dist.TransformedDistribution(base, parts)
        assert (ours.batch_shape, ours.event_shape) == (theirs.batch_shape, theirs.event_shape)
        y = theirs.sample([2])
        torch.testing.assert_close(ours.log_prob(y), theirs.log_prob(y))
        back = layers.Reverse(parts).distribution(ours)
        torch.testing.assert_close(back.log_prob(base.loc), base.log_prob(base.loc).sum(-1))


def test_a_layer_serves_pyro_and_zuko(zuko):
    torch.manual_seed(0)
    layer = layers.as_layer([layers.SplineAutoregressive(3), layers.Exp()])
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.1)
    base = dist.Normal(torch.zeros(3), 1.0).to_event(1)
    transform = layer.transform()
    y = layer.distribution(base).sample([4])
    expected = layer.distribution(base).log_prob(y)
    pyros = dist.TransformedDistribution(base, [transform])
    zukos = zuko.distributions.NormalizingFlow(layers.Reverse(layer).transform(), base)
    for flow in (pyros, pyros, zukos):  # twice, as when gradients are accumulated
        score = flow.log_prob(y)
        torch.testing.assert_close(score, expected)
        score.sum().backward()
    assert layers.as_layer(transform) is layer
    assert set(transform.parameters()) == set(layer.parameters())


def test_a_transform_without_an_inverse_scores_its_own_draws():
    torch.manual_seed(0)
    layer = layers.as_layer(T.planar(2))
    flow = layer.distribution(dist.Normal(torch.zeros(2), 1.0))
    y = flow.rsample()
    assert flow.log_prob(y).isfinite()
    with pytest.raises(NotImplementedError, match="has no inverse"):
        flow.log_prob(y.clone())


class Cube(nn.Module):
    def forward(self, x):
        return x**3

    def reverse(self, y):
        return y.sign() * y.abs() ** (1 / 3)

    def log_det_jacobian(self, x):
        return (3 * x**2).log()


def test_a_plain_module_and_torchs_sequential_reverse():
    inverse = layers.Reverse(nn.Sequential(Cube(), layers.Exp()))
    y = torch.tensor([8.0, -1.0]).exp()
    torch.testing.assert_close(inverse(y), torch.tensor([2.0, -1.0]))
    expected = torch.autograd.functional.jacobian(inverse, y).diagonal().log()
    torch.testing.assert_close(inverse.log_det_jacobian(y), expected)


def test_what_cannot_be_a_layer_is_refused(zuko):
    with pytest.raises(TypeError, match="Linear is not reversible"):
        layers.ReversibleSequential(nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"Reverse\(flow.transform\)"):
        layers.as_layer(zuko.flows.MAF(2))
    with pytest.raises(ValueError, match="not a bijection"):
        layers.as_layer(T.AbsTransform())
    summed = Cube()
    summed.log_det_jacobian = lambda x: Cube.log_det_jacobian(summed, x).sum(-1)
    with pytest.raises(ValueError, match="set event_dim = 1"):
        layers.as_layer(summed).log_det_jacobian(torch.ones(3, 3))
