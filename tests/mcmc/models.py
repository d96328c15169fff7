"""Small models and checks shared by the sampler's tests."""

import warnings

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import torch

import inference
from inference.mcmc import ConvergenceWarning

SIGMA = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
Y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])


def schools(sigma, y):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", len(y)):
        offset = pyro.sample("offset", dist.Normal(0.0, 1.0))
        theta = pyro.deterministic("theta", mu + tau * offset, event_dim=0)
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def normal_mean(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def correlated(size=6):
    covariance = 0.99 + 0.01 * torch.eye(size)
    pyro.sample("x", dist.MultivariateNormal(torch.zeros(size), covariance))


class Opaque(torch.autograd.Function):
    """The identity, with a backward pass that the compiler cannot see into."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def uncompilable(on_call=lambda: None):
    on_call()
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(Opaque.apply(mu), 1.0), obs=torch.tensor(2.0))


def sample(model, *args, **options):
    """A seeded run with neither a progress bar nor a convergence warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return inference.sample(model, *args, **{"seed": 0, "progress": False, **options})


def assert_mean(draws, expected):
    """(chain, draw) values have this mean, within 4.5 Monte Carlo standard errors."""
    draws = np.asarray(draws, float)
    assert az.ess(draws) > 40
    assert abs(draws.mean() - expected) < 4.5 * az.mcse(draws)


def assert_same_draws(one, other):
    for group in ("posterior", "sample_stats"):
        for name, values in one[group].data_vars.items():
            np.testing.assert_array_equal(values, other[group][name], err_msg=name)
