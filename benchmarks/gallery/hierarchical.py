"""Partial pooling, reparameterisation and spatial effects."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.reparam import LocScaleReparam

from .registry import example, floats


@example(lambda rng: (torch.full((18,), 45.0), floats(rng.binomial(45, 0.27, 18))))
def baseball(at_bats, hits):
    """After the partially pooled model of Pyro's baseball example."""
    m = pyro.sample("m", dist.Uniform(0.0, 1.0))
    kappa = pyro.sample("kappa", dist.Pareto(1.0, 1.5))
    with pyro.plate("players", len(hits)):
        phi = pyro.sample("phi", dist.Beta(m * kappa, (1 - m) * kappa))
        pyro.sample("hits", dist.Binomial(at_bats, phi), obs=hits)


@example(lambda rng: (10,))
def funnel(size):
    """After Pyro's example of Neal's funnel."""
    y = pyro.sample("y", dist.Normal(0, 3))
    with poutine.reparam(config={"x": LocScaleReparam(0.0)}), pyro.plate("x_plate", size - 1):
        pyro.sample("x", dist.Normal(0, torch.exp(y / 2)))


def poll(rng):
    groups = torch.tensor(rng.integers([4, 4, 16, 51, 5], size=(11566, 5)))
    x = floats(rng.random((11566, 2)) < [0.1, 0.55])
    return groups, x, floats(rng.logistic(0.3 - 1.5 * x[:, 0].numpy()) > 0)


@example(poll)
def election(groups, x, y):
    """After posteriordb's election88: logistic regression with five crossed effects."""
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([3]).to_event(1))
    logits = beta[0] + x @ beta[1:]
    for i, name in enumerate(["age", "education", "age_education", "state", "region"]):
        sigma = pyro.sample(f"sigma_{name}", dist.HalfNormal(1.0))
        with pyro.plate(f"{name}_plate", int(groups[:, i].max()) + 1):
            effect = pyro.sample(name, dist.Normal(0.0, sigma))
        logits += effect[groups[:, i]]
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def cafe_visits(rng):
    cafe, late = np.repeat(np.arange(20), 10), np.tile([0, 1], 100)
    wait = rng.normal(rng.normal(3.5, 1, 20)[cafe] - late, 0.5)
    return torch.tensor(cafe), floats(late), floats(wait)


@example(cafe_visits)
def correlated_slopes(cafe, afternoon, wait):
    """After McElreath's cafes, with the prior of Pyro's LKJ example."""
    mean = pyro.sample("mean", dist.Normal(torch.tensor([5.0, -1.0]), 2.0).to_event(1))
    scales = pyro.sample("scales", dist.Exponential(torch.ones(2)).to_event(1))
    corr = pyro.sample("corr", dist.LKJCholesky(2, torch.tensor(2.0)))
    sigma = pyro.sample("sigma", dist.Exponential(1.0))
    with pyro.plate("cafes", 20):
        ab = pyro.sample("ab", dist.MultivariateNormal(mean, scale_tril=torch.diag(scales) @ corr))
    with pyro.plate("data", len(wait)):
        pyro.sample("wait", dist.Normal(ab[cafe, 0] + ab[cafe, 1] * afternoon, sigma), obs=wait)


def districts(rng):
    cells = np.indices((7, 8)).reshape(2, -1).T
    adjacent = np.abs(cells[:, None] - cells).sum(-1) == 1
    expected = rng.gamma(3, 3, 56)
    return floats(adjacent), floats(expected), floats(rng.poisson(expected * rng.gamma(5, 0.2, 56)))


@example(districts)
def spatial_car(adjacent, expected, cases):
    """After the Stan case study of conditional autoregression on Scottish lip cancer."""
    b = pyro.sample("b", dist.Normal(0.0, 1.0))
    tau = pyro.sample("tau", dist.Gamma(2.0, 2.0))
    alpha = pyro.sample("alpha", dist.Uniform(0.0, 1.0))
    precision = tau * (torch.diag(adjacent.sum(1)) - alpha * adjacent)
    phi = pyro.sample("phi", dist.MultivariateNormal(torch.zeros(56), precision_matrix=precision))
    with pyro.plate("districts", 56):
        pyro.sample("cases", dist.Poisson(expected * torch.exp(b + phi)), obs=cases)


def shock_trials(rng):
    return (floats(rng.random((30, 25)) < 0.85 ** np.arange(25)),)


@example(shock_trials)
def dogs(shocked):
    """After posteriordb's dogs, as a down-weighted likelihood over nested plates."""
    beta = pyro.sample("beta", dist.Normal(0.0, 100.0).expand([3]).to_event(1))
    shocks = shocked.cumsum(-1) - shocked
    logits = beta[0] + beta[1] * (torch.arange(25) - shocks) + beta[2] * shocks
    with pyro.plate("dogs", 30, dim=-2), pyro.plate("trials", 25, dim=-1), poutine.scale(scale=0.5):
        pyro.sample("y", dist.Bernoulli(logits=logits), obs=shocked)


def matches(rng):
    home, away = np.nonzero(1 - np.eye(20))
    return home, away, floats(rng.poisson([1.5, 1.1], (380, 2)))


@example(matches)
def football(home, away, goals):
    """After Baio and Blangiardo's football model; teams are NumPy index arrays."""
    advantage = pyro.sample("advantage", dist.Normal(0.0, 1.0))
    intercept = pyro.sample("intercept", dist.Normal(0.0, 1.0).mask(False))
    sd = pyro.sample("sd", dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 2.5)))
    with pyro.plate("teams", 20):
        attack = pyro.sample("attack", dist.Normal(0.0, sd))
        defence = pyro.sample("defence", dist.Normal(0.0, sd))
    attack, defence = attack - attack.mean(), defence - defence.mean()
    rates = torch.stack(
        [advantage + attack[home] - defence[away], attack[away] - defence[home]], -1
    )
    with pyro.plate("matches", len(goals)):
        pyro.sample("goals", dist.Poisson((intercept + rates).exp()).to_event(1), obs=goals)
