"""Collapsed sums are exact, and cost the same whatever the number of rows."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import distributions as D

from inference.compiler import compile_density
from tests.compiler.oracle import check


def likelihoods(n):
    x, y, weights = torch.randn(n, 3), torch.randn(n), torch.rand(n)
    group, flag = torch.randint(5, (n,)), torch.randint(2, (n,))
    counts, table = torch.poisson(torch.full((n,), 3.0)), torch.randn(n, 3)
    dummies = torch.nn.functional.one_hot(group, 5).double()
    return {
        "regression": lambda q: D.Normal(x @ q[:3] + q[3], q[4].exp()).log_prob(y),
        "by_hand": lambda q: -0.5 * ((y - q[0] - q[1] * x[:, 0]) / q[2].exp()) ** 2 - q[2],
        "known_scales": lambda q: D.Normal(x @ q[:3], weights + 0.1).log_prob(y),
        "weighted": lambda q: weights * D.Normal(x @ q[:3], q[4].exp()).log_prob(y),
        "masked": lambda q: torch.where(flag > 0, D.Normal(x @ q[:3], 2.0).log_prob(y), 0.0),
        "groups": lambda q: D.Normal(q[5] + q[6] * q[:5][group] + flag * q[7], 1.0).log_prob(y),
        "group_scales": lambda q: D.Normal(x @ q[:3], q[3:8].exp()[group]).log_prob(y),
        "products": lambda q: D.Normal(q[:5][group] * q[5:7][flag], q[7].exp()).log_prob(y),
        "columns": lambda q: D.Normal(q[:3], q[3:6].exp()).log_prob(table).sum(-1),
        "outputs": lambda q: D.Normal(x[:, :2] @ q[:6].reshape(2, 3), q[6].exp()).log_prob(table),
        "log_normal": lambda q: D.LogNormal(x @ q[:3], q[3].exp()).log_prob(y.exp()),
        "bernoulli": lambda q: D.Bernoulli(logits=dummies @ q[:5]).log_prob(flag.double()),
        "poisson": lambda q: D.Poisson((q[:5][group] + q[5] * flag).exp()).log_prob(counts),
        "gamma": lambda q: D.Gamma(q[0].exp(), q[1:6].exp()[group]).log_prob(weights),
        "beta": lambda q: D.Beta(q[0].exp(), q[1].exp()).log_prob(weights),
        "categorical": lambda q: D.Categorical(logits=q[:5]).log_prob(group),
        "negative_binomial": lambda q: D.NegativeBinomial(q[0].exp(), logits=q[1]).log_prob(counts),
        "mixture_of_counts": lambda q: (
            D.Poisson(q[:3].exp()).log_prob(counts[:, None]).add(q[3:6]).logsumexp(-1)
        ),
    }


@pytest.mark.parametrize("name", likelihoods(1))
def test_exact_and_independent_of_the_number_of_rows(name):
    def cost(n):
        likelihood = likelihoods(n)[name]
        return check(lambda q: likelihood(q).sum(), 8).cost

    assert cost(20_000) < 1.5 * cost(2000)


@pytest.mark.parametrize("grouped", [False, True])
def test_data_far_from_zero_keeps_its_precision(grouped):
    x = torch.randint(4, (500,)).double() if grouped else torch.randn(500)
    y = 1e8 + 2 * x + torch.randn(500)
    point = torch.tensor([1e8 + 0.1, 2.05])
    compiled = compile_density(lambda q: (y - q[0] - q[1] * x).square().sum(), [point])
    a, b = map(Fraction, point.tolist())
    exact = sum(
        (Fraction(v) - a - b * Fraction(u)) ** 2
        for u, v in zip(x.tolist(), y.tolist(), strict=True)
    )
    # Each residual is rounded at 1e-8. The normal equations would be wrong by about 500.
    assert math.isclose(compiled.value_and_gradient(point.numpy())[0], exact, abs_tol=1e-5)


def test_collinear_columns():
    x = torch.randn(300, 2)
    x, y = torch.cat([x, x, torch.zeros(300, 1)], 1), torch.randn(300)
    check(lambda q: (x @ q - y).square().sum(), 5)


def test_a_masked_row_may_hold_nan():
    y = torch.randn(100)
    y[::7] = np.nan
    compiled = compile_density(
        lambda q: torch.where(y.isnan(), 0.0, (y - q[0]) ** 2).sum(), [torch.ones(1)]
    )
    value, gradient = compiled.value_and_gradient(np.array([0.5]))
    assert value == pytest.approx((y - 0.5).square().nansum().item())
    assert gradient[0] == pytest.approx(-2 * (y - 0.5).nansum().item())


def test_a_total_kept_in_a_python_loop():
    def cost(n):
        y = torch.randn(n)

        def density(q):
            total = q[0].sin()
            for value in y:
                total = total - (value - q[0]) ** 2 + q[1]
            return total

        return check(density, 2).cost

    assert cost(400) < 1.5 * cost(100)
