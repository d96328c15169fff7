"""Branches, invalid arguments and everything that must be declined."""

import math

import numpy as np
import pytest
import torch
from torch.distributions import Normal, Uniform

from inference.compiler import Unsupported, compile_density, compile_function
from inference.compiler.optimize import differentiate
from tests.compiler.oracle import assert_matches, check, points


def branching(q):
    return q.sum() ** 2 if q[0] > 0 else q.exp().sum()


def test_a_branch_not_taken_is_reported():
    compiled = compile_density(branching, [torch.ones(2)])
    assert_matches(compiled, branching, torch.tensor([2.0, -3.0]))
    assert compiled.value_and_gradient(np.array([-1.0, 1.0])) is None


def test_every_branch_that_a_point_takes_is_compiled():
    compiled = compile_density(branching, [torch.ones(2), -torch.ones(2)])
    for point in points(2, 8):
        assert_matches(compiled, branching, point)


def test_a_mask_that_sets_a_shape_is_guarded():
    compiled = compile_density(lambda q: q[q > 0].square().mean(), [torch.tensor([1.0, -1.0])])
    assert compiled.value_and_gradient(np.array([3.0, -2.0]))[0] == 9
    assert compiled.value_and_gradient(np.array([3.0, 2.0])) is None


def test_an_index_out_of_range_is_left_to_torch():
    compiled = compile_density(lambda q: q[q[:1].long()].sum(), [torch.tensor([1.5, 7.0])])
    assert compiled.value_and_gradient(np.array([-1.5, 4.0]))[0] == 4
    for bad in (2.0, -3.0, 1e300, np.nan):
        assert compiled.value_and_gradient(np.array([bad, 4.0])) is None


@pytest.mark.parametrize(
    "density",
    [
        lambda q: Normal(0.0, q[0]).log_prob(torch.tensor(1.0)).nan_to_num(),
        lambda q: Uniform(-9.0, q[0]).log_prob(torch.tensor(0.0)).clamp(min=-5),
        lambda q: torch.linalg.cholesky(q[0] * torch.eye(2)).nan_to_num().sum(),
        lambda q: torch.linalg.cholesky(q[0] * torch.eye(7)).nan_to_num().sum(),
    ],
)
def test_where_torch_raises_the_density_is_zero(density):
    compiled = compile_density(density, [torch.ones(1)])
    with pytest.raises((ValueError, torch.linalg.LinAlgError)):
        density(-torch.ones(1))
    assert compiled.value_and_gradient(-np.ones(1))[0] == -math.inf


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def swallowed(q):
    try:
        return q.sum() * float(q[0].detach())
    except Exception:
        return q.sum()


def data_replaced(q):
    x = torch.zeros(3)
    x.data = q * 2
    return x.sum()


@pytest.mark.parametrize(
    ("density", "reason"),
    [
        (lambda q: torch.special.bessel_j0(q).sum(), "bessel_j0"),
        (lambda q: Reversed.apply(q).sum(), "Reversed"),
        (lambda q: q.sum() * q[0].item(), "Python number"),
        (lambda q: q.sum() * q.tolist()[0], "tolist"),
        (lambda q: q.sum() * np.sum(q.detach().numpy()), "numpy"),
        (lambda q: torch.tensor([q[0], q[1]]).sum(), "tensor"),
        (lambda q: (q + torch.randn(3)).sum(), "randn"),
        (swallowed, "Python number"),
        (data_replaced, "leaves torch"),
    ],
)
def test_declined_with_the_operation_and_the_line(density, reason):
    with pytest.raises(Unsupported, match=rf"{reason}.* at .*test_safety.py:\d+"):
        compile_density(density, points(3, 1))


def test_an_unknown_operation_matters_only_if_it_is_used():
    check(lambda q: (torch.special.bessel_j0(q), q.square().sum())[1], 3)


def test_a_wrong_graph_is_caught(monkeypatch):
    monkeypatch.setitem(differentiate._SLOPES, "sin", (lambda y, x: 1.0001 * (1.0 - y * y),))
    with pytest.raises(Unsupported, match="differs"):
        compile_density(lambda q: q.sin().sum(), points(3, 2))


@pytest.mark.parametrize("size", [5, 100_000])
def test_data_is_read_as_it_was_when_used(size):
    def density(q):
        data = torch.linspace(0, 1, size)
        first = (q[0] + data).sin().sum()
        data += 1
        return first + (q[1] * data).cos().sum()

    check(density, 2)


def test_the_code_owns_its_data():
    data = torch.randn(100_000)
    compiled = compile_density(lambda q: (q * data).cos().sum(), [torch.ones(1)])
    before = compiled.value_and_gradient(np.ones(1))[0]
    data.zero_()
    assert compiled.value_and_gradient(np.ones(1))[0] == before


def test_a_function_keeps_types_and_shapes_and_follows_branches():
    def function(x, k):
        return {"value": branching(x), "sign": x > 0, "picked": k[x.argmax()], "none": x[:0]}

    xs, ks = torch.stack(points(2, 20)), torch.randint(9, (20, 2, 3))
    found = compile_function(function, xs[0], ks[0]).map(xs, ks)
    for name, values in found.items():
        expected = torch.stack([function(x, k)[name] for x, k in zip(xs, ks, strict=True)]).numpy()
        assert values.dtype == expected.dtype
        np.testing.assert_allclose(values, expected)


@pytest.mark.parametrize("link", [torch.sigmoid, Normal(0.0, 1.0).cdf], ids=["logit", "probit"])
@pytest.mark.parametrize("scale", [3, 10, 30, 1000])
def test_saturated_probabilities_are_no_reason_to_decline(link, scale):
    x, y = scale * torch.randn(500, 3), torch.randint(2, (500,)).double()

    def density(q):
        return torch.distributions.Bernoulli(link(x @ q)).log_prob(y).sum()

    compiled = compile_density(density, points(3, 6))
    assert_matches(compiled, density, points(3, 1, seed=1, spread=0.3 / scale)[0])
