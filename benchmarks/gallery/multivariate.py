"""Gaussian processes, factor models and densities on other spaces."""

import pyro
import pyro.contrib.gp as gp
import pyro.distributions as dist
import torch
from pyro.nn import PyroSample

from .registry import example, floats


def curve(rng):
    x = torch.linspace(-1, 1, 25)
    return x, x + 0.5 * torch.sin(4 * x) + floats(rng.normal(0, 0.15, 25))


@example(curve)
def gaussian_process(x, y):
    """After NumPyro's Gaussian process example."""
    variance = pyro.sample("variance", dist.LogNormal(0.0, 2.0))
    length = pyro.sample("length", dist.LogNormal(0.0, 2.0))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 2.0))
    k = variance * torch.exp(-0.5 * torch.pow((x[:, None] - x) / length, 2.0))
    k = k + (noise + 1e-6) * torch.eye(len(x))
    pyro.sample("y", dist.MultivariateNormal(torch.zeros(len(x)), covariance_matrix=k), obs=y)


def regressor(rng):
    x = floats(rng.uniform(0, 5, 20))
    y = 0.5 * torch.sin(3 * x) + floats(rng.normal(0, 0.2, 20))
    process = gp.models.GPRegression(x, y, gp.kernels.Matern52(input_dim=1))
    process.kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0))
    process.kernel.variance = PyroSample(dist.LogNormal(0.0, 1.0))
    process.noise = PyroSample(dist.LogNormal(-2.0, 1.0))
    return (process,)


@example(regressor)
def contrib_gp(process):
    """After Pyro's Gaussian process tutorial."""
    process.model()


def measurements(rng):
    return (floats(rng.normal(rng.normal(size=(300, 3)) @ rng.normal(size=(3, 10)), 0.5)),)


@example(measurements)
def factor_analysis(y):
    """After Tipping and Bishop's probabilistic PCA, with the factors integrated out."""
    loadings = pyro.sample("loadings", dist.Normal(0.0, 1.0).expand([10, 3]).to_event(2))
    noise = pyro.sample("noise", dist.InverseGamma(2.0, 1.0).expand([10]).to_event(1))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.LowRankMultivariateNormal(torch.zeros(10), loadings, noise), obs=y)


@example(lambda rng: (floats(rng.normal(size=(200, 5)) + rng.normal(size=(200, 1))),))
def lkj_covariance(y):
    """After Pyro's LKJ example."""
    d = y.shape[1]
    theta = pyro.sample("theta", dist.HalfCauchy(y.new_ones(d)).to_event(1))
    omega = pyro.sample("omega", dist.LKJCholesky(d, y.new_ones(())))
    tril = torch.mm(torch.diag(theta.sqrt()), omega)
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.MultivariateNormal(y.new_zeros(d), scale_tril=tril), obs=y)


@example(lambda rng: (floats(rng.vonmises(rng.choice([-1.5, 1.0], 500), 6)),))
def angle_mixture(angles):
    """After NumPyro's mixture of protein torsion angles, in one dimension."""
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(2)))
    with pyro.plate("components", 2):
        loc = pyro.sample("loc", dist.Uniform(-torch.pi, torch.pi))
        concentration = pyro.sample("concentration", dist.Gamma(2.0, 0.5))
    mixture = dist.MixtureSameFamily(dist.Categorical(weights), dist.VonMises(loc, concentration))
    with pyro.plate("data", len(angles)):
        pyro.sample("angles", mixture, obs=angles)


@example(lambda rng: (floats(rng.multinomial(50, rng.dirichlet([3, 2, 1, 1, 0.5], 10))),))
def dirichlet_multinomial(counts):
    """After PyMC's example of tree species in forests."""
    share = pyro.sample("share", dist.Dirichlet(torch.ones(5)))
    strength = pyro.sample("strength", dist.LogNormal(1.0, 1.0))
    with pyro.plate("forests", len(counts)):
        pyro.sample("counts", dist.DirichletMultinomial(share * strength, 50), obs=counts)
