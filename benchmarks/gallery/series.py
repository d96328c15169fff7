"""Time series and differential equations, mostly as Python loops."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch

from .registry import example, floats


@example(lambda rng: (floats(0.01 * rng.standard_t(5, 2517)),))
def stochastic_volatility(returns):
    """After NumPyro's stochastic volatility example."""
    step = pyro.sample("step", dist.Exponential(50.0))
    nu = pyro.sample("nu", dist.Exponential(0.1))
    noise = pyro.sample("noise", dist.Normal(0.0, 1.0).expand([len(returns)]).to_event(1))
    log_scale = -4.5 + step * noise.cumsum(-1)
    with pyro.plate("days", len(returns)):
        pyro.sample("returns", dist.StudentT(nu, 0.0, log_scale.exp()), obs=returns)


@example(lambda rng: (floats(np.convolve(rng.normal(size=202), [1, 0.6, 0.3], "valid")),))
def arma(y):
    """After posteriordb's arma11; the errors are written in place."""
    mu = pyro.sample("mu", dist.Normal(0.0, 10.0))
    phi = pyro.sample("phi", dist.Uniform(-1.0, 1.0))
    theta = pyro.sample("theta", dist.Uniform(-1.0, 1.0))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    errors = torch.zeros(len(y))
    errors[0] = y[0] - mu - phi * mu
    for t in range(1, len(y)):
        errors[t] = y[t] - (mu + phi * y[t - 1] + theta * errors[t - 1].clone())
    pyro.factor("errors", dist.Normal(0.0, sigma).log_prob(errors).sum())


@example(lambda rng: (floats(np.convolve(rng.normal(size=144), [1, 0.7, 0.4], "valid")),))
def ar2(y):
    """After NumPyro's AR(2) example, with one statement a step."""
    a1 = pyro.sample("a1", dist.Normal(0, 1))
    a2 = pyro.sample("a2", dist.Normal(0, 1))
    const = pyro.sample("const", dist.Normal(0, 1))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    for t in range(2, len(y)):
        pyro.sample(f"y_{t}", dist.Normal(const + a1 * y[t - 1] + a2 * y[t - 2], sigma), obs=y[t])


@example(lambda rng: (floats(rng.normal(0.3 * rng.normal(size=100).cumsum())),))
def local_level(y):
    """After the Nile flow model of Durbin and Koopman, with one latent site a step."""
    drift = pyro.sample("drift", dist.HalfNormal(1.0))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    level = torch.tensor(0.0)
    for t in pyro.markov(range(len(y))):
        level = pyro.sample(f"level_{t}", dist.Normal(level, drift))
        pyro.sample(f"y_{t}", dist.Normal(level, noise), obs=y[t])


@example(lambda rng: (floats(rng.normal(0.3 * rng.normal(size=(200, 1)).cumsum(0))),))
def kalman(y):
    """After Pyro's forecasting tutorial on state space models."""
    drift = pyro.sample("drift", dist.LogNormal(-1.0, 1.0).expand([1]).to_event(1))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0).expand([1]).to_event(1))
    start, move, see = (dist.Normal(torch.zeros(1), s).to_event(1) for s in (10.0, drift, noise))
    states = dist.GaussianHMM(start, torch.eye(1), move, torch.eye(1), see, duration=len(y))
    pyro.sample("y", states, obs=y)


def seasonal(rng):
    t = np.arange(150)
    return floats(rng.normal(np.sin(2 * np.pi * t / 12) + 0.02 * t, 0.2)), 12


@example(seasonal)
def holt_winters(y, period):
    """After NumPyro's Holt-Winters example."""
    alpha, beta, gamma = pyro.sample("smoothing", dist.Beta(1.0, 1.0).expand([3]).to_event(1))
    level = pyro.sample("level", dist.Normal(0.0, 1.0))
    trend = pyro.sample("trend", dist.Normal(0.0, 1.0))
    season = pyro.sample("season", dist.Normal(0.0, 1.0).expand([period]).to_event(1))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    means = []
    for value in y:
        means.append(level + trend + season[0])
        new_level = alpha * (value - season[0]) + (1 - alpha) * (level + trend)
        newest = gamma * (1 - alpha) * (value - means[-1]) + season[0]
        trend = beta * (new_level - level) + (1 - beta) * trend
        level, season = new_level, torch.cat([season[1:], newest[None]])
    pyro.sample("y", dist.Normal(torch.stack(means), noise).to_event(1), obs=y)


def pelts(rng):
    phase = 0.65 * np.arange(21)[:, None] - [0, 1.5]
    return (floats(rng.lognormal(3 + 0.8 * np.cos(phase), 0.25)),)


@example(pelts)
def predator_prey(y):
    """After posteriordb's Lotka-Volterra model, with two Runge-Kutta steps a year."""
    typical = torch.tensor([0.7, 0.03, 0.7, 0.03])
    theta = pyro.sample("theta", dist.LogNormal(typical.log(), 0.3).to_event(1))
    z = pyro.sample("start", dist.LogNormal(3.0, 0.5).expand([2]).to_event(1))
    sigma = pyro.sample("sigma", dist.LogNormal(-1.0, 1.0).expand([2]).to_event(1))

    def slope(z):
        u, v = z.unbind(-1)
        return torch.stack([(theta[0] - theta[1] * v) * u, (theta[3] * u - theta[2]) * v])

    path, h = [z], 0.5
    for _ in range(2 * (len(y) - 1)):
        k1 = slope(z)
        k2 = slope(z + h / 2 * k1)
        k3 = slope(z + h / 2 * k2)
        z = z + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(z + h * k3))
        path.append(z)
    yearly = torch.stack(path[::2]).clamp(min=1e-3)
    pyro.sample("y", dist.LogNormal(yearly.log(), sigma).to_event(2), obs=y)


@example(lambda rng: (floats(rng.poisson(np.where(np.arange(74) < 45, 18, 23))),))
def change_point(counts):
    """After the text messages of Bayesian Methods for Hackers."""
    before = pyro.sample("before", dist.Exponential(1 / counts.mean()))
    after = pyro.sample("after", dist.Exponential(1 / counts.mean()))
    tau = pyro.sample("tau", dist.Uniform(0, 1))
    rate = torch.where(torch.arange(len(counts)) < tau * len(counts), before, after)
    with pyro.plate("days", len(counts)):
        pyro.sample("counts", dist.Poisson(rate), obs=counts)
