"""Regressions: links, shrinkage, censoring, missing values and a network."""

import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule, PyroSample
from torch import nn

from .registry import example, floats


def countries(rng):
    africa, rugged = rng.random(170) < 0.3, rng.gamma(1.5, 1, 170)
    gdp = rng.normal(9 - 2 * africa - 0.2 * rugged + 0.4 * africa * rugged)
    return floats(africa), floats(rugged), floats(gdp)


@example(countries)
def ruggedness(africa, rugged, log_gdp):
    """After Pyro's Bayesian regression tutorial."""
    a = pyro.sample("a", dist.Normal(0.0, 10.0))
    b = [pyro.sample(f"b_{name}", dist.Normal(0.0, 1.0)) for name in ("a", "r", "ar")]
    sigma = pyro.sample("sigma", dist.Uniform(0.0, 10.0))
    mean = pyro.deterministic("mean", a + b[0] * africa + b[1] * rugged + b[2] * africa * rugged)
    with pyro.plate("data", len(rugged)):
        pyro.sample("obs", dist.Normal(mean, sigma), obs=log_gdp)


def sparse_signal(rng):
    x = rng.normal(size=(100, 20))
    return floats(x), floats(rng.normal(x[:, :3] @ [2, -1, 0.5], 0.05))


@example(sparse_signal)
def horseshoe(x, y):
    """After NumPyro's horseshoe regression example."""
    local = pyro.sample("local", dist.HalfCauchy(torch.ones(x.size(1))).to_event(1))
    tau = pyro.sample("tau", dist.HalfCauchy(torch.ones(1)).to_event(1))
    raw = pyro.sample("raw", dist.Normal(0.0, 1.0).expand([x.size(1)]).to_event(1))
    beta = pyro.deterministic("beta", tau * local * raw)
    precision = pyro.sample("precision", dist.Gamma(3.0, 1.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(x @ beta, 1 / torch.sqrt(precision)), obs=y)


def votes(rng):
    x = rng.normal(size=(1179, 4))
    return floats(x), floats(rng.normal(x @ [0.5, -0.4, 0.2, 0]) > 0)


@example(votes)
def probit(x, y):
    """After posteriordb's election studies regression, with a probit link."""
    w = pyro.sample("w", dist.Normal(x.new_zeros(4), 1.0).to_event(1))
    b = pyro.sample("b", dist.StudentT(3.0, 0.0, 2.5))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Bernoulli(dist.Normal(0.0, 1.0).cdf(x.mv(w) + b)), obs=y)


def flowers(rng):
    x = rng.normal(size=(150, 4))
    return floats(x), torch.tensor((x[:, :3] + rng.gumbel(size=(150, 3))).argmax(1))


@example(flowers)
def softmax_regression(x, y):
    """After the multi-logit regression of Stan's user guide, with a pinned last class."""
    w = pyro.sample("w", dist.Normal(0, 5).expand([4, 2]).to_event(2))
    w = torch.cat([w, torch.zeros(4, 1)], dim=-1)
    probs = torch.softmax(torch.einsum("nd,dk->nk", x, w), dim=-1)
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Categorical(probs), obs=y)


def ratings(rng):
    y = rng.integers(3, size=50)
    return floats(rng.normal(y)), torch.tensor(y)


@example(ratings)
def ordinal(x, y):
    """After NumPyro's ordinal regression tutorial."""
    slope = pyro.sample("slope", dist.Normal(0.0, 5.0))
    ordered = dist.transforms.OrderedTransform()
    base = dist.Normal(0.0, 1.0).expand([2]).to_event(1)
    cuts = pyro.sample("cuts", dist.TransformedDistribution(base, [ordered]))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.OrderedLogistic(slope * x, cuts), obs=y)


def catches(rng):
    x = rng.normal(size=(250, 4))
    return floats(x), floats(rng.poisson(2.0 ** (1 + x[:, 0])) * (rng.random(250) < 0.6))


@example(catches)
def zero_inflated(x, y):
    """After NumPyro's zero-inflated Poisson example."""
    with pyro.plate("features", 4):
        gate = pyro.sample("gate", dist.Normal(0.0, 1.0))
        rate = pyro.sample("rate", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(y)):
        counts = dist.ZeroInflatedPoisson(torch.exp(x @ rate), gate=torch.sigmoid(x @ gate))
        pyro.sample("y", counts, obs=y)


def roach_counts(rng):
    x, days = rng.normal(size=(262, 3)), rng.uniform(0.5, 2, 262)
    return x, days, rng.poisson(days * rng.gamma(2, 2.0 ** x[:, 0]))


@example(roach_counts)
def negative_binomial(x, exposure, y):
    """After Gelman and Hill's roaches; the arguments are NumPy arrays."""
    x, exposure, y = (torch.as_tensor(a, dtype=torch.float) for a in (x, exposure, y))
    a = pyro.sample("a", dist.Normal(0.0, 5.0))
    b = pyro.sample("b", dist.Normal(torch.zeros(3), 2.5).to_event(1))
    phi = pyro.sample("phi", dist.Exponential(1.0))
    mean = exposure * torch.exp(a + (x * b).sum(-1))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.GammaPoisson(phi, phi / mean), obs=y)


def waiting_times(rng):
    x = rng.normal(0, 0.34, 500)
    y = rng.exponential(1 + 2.0**x)
    return floats(x), floats(y.clip(max=3)), floats(y > 3)


@example(waiting_times)
def censored(x, y, cut_short):
    """After Pyro's tutorial on censored time-to-event data."""
    a = pyro.sample("a", dist.Normal(0.0, 10.0))
    b = pyro.sample("b", dist.Normal(0.0, 10.0))
    wait = dist.Exponential(1 / nn.functional.softplus(a * x + b))
    with pyro.plate("data", len(x)):
        with pyro.poutine.mask(mask=cut_short == 0):
            pyro.sample("y", wait, obs=y)
        with pyro.poutine.mask(mask=cut_short == 1):
            pyro.sample("label", dist.Bernoulli(1 - wait.cdf(y)), obs=cut_short)


def survival_times(rng):
    group, time = rng.integers(4, size=80), 10 * rng.weibull(1.5, 80)
    return torch.tensor(group), floats(time.clip(max=15)), torch.tensor(time < 15)


@example(survival_times)
def weibull_survival(group, time, died):
    """After the BUGS mice example."""
    shape = pyro.sample("shape", dist.Gamma(2.0, 1.0))
    with pyro.plate("groups", 4):
        scale = pyro.sample("scale", dist.LogNormal(2.0, 1.0))
    pyro.sample("deaths", dist.Weibull(scale[group[died]], shape).to_event(1), obs=time[died])
    pyro.factor("alive", -((time[~died] / scale[group[~died]]) ** shape).sum())


def passengers(rng):
    age, known = rng.normal(size=891), rng.random(891) < 0.8
    return floats(age * known), torch.tensor(known), floats(rng.logistic(-age) > 0)


@example(passengers)
def imputation(age, known, survived):
    """After NumPyro's Bayesian imputation tutorial."""
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    b = pyro.sample("b", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    with pyro.plate("data", len(age)):
        age = pyro.sample("age", dist.Normal(mu, sigma), obs=age, obs_mask=known)
        pyro.sample("survived", dist.Bernoulli(logits=b[0] + b[1] * age), obs=survived)


class Network(PyroModule):
    def __init__(self, sizes):
        super().__init__()
        self.layers = PyroModule[nn.ModuleList]([])
        for i in range(len(sizes) - 1):
            layer = PyroModule[nn.Linear](sizes[i], sizes[i + 1])
            layer.weight = PyroSample(dist.Normal(0.0, 1.0).expand(layer.weight.shape).to_event(2))
            layer.bias = PyroSample(dist.Normal(0.0, 1.0).expand(layer.bias.shape).to_event(1))
            self.layers.append(layer)

    def forward(self, x):
        for layer in list(self.layers)[:-1]:
            x = torch.tanh(layer(x))
        return self.layers[-1](x).squeeze(-1)


def wiggle(rng):
    x = torch.linspace(-1, 1, 100).unsqueeze(-1) ** torch.arange(3)
    return Network([3, 5, 5, 1]), x, torch.sin(4 * x[:, 1]) + floats(rng.normal(0, 0.1, 100))


@example(wiggle)
def neural_network(net, x, y):
    """After NumPyro's Bayesian neural network, with Pyro's modules."""
    precision = pyro.sample("precision", dist.Gamma(3.0, 1.0))
    mean = net(x)
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(mean, precision.rsqrt()), obs=y)
