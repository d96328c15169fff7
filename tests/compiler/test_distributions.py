"""Every distribution as a likelihood with latent parameters, and as a prior on its support."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints

from inference.program import Potential
from tests.compiler.oracle import check, mixed


def matrix(r):
    return torch.outer(r, r) + torch.eye(len(r))


# Each takes a real vector r, a positive vector p and a vector u in (0, 1).
TORCH = {
    "Bernoulli": lambda r, p, u: dist.Bernoulli(u),
    "Beta": lambda r, p, u: dist.Beta(p, p.flip(0)),
    "Binomial": lambda r, p, u: dist.Binomial(7, logits=r),
    "Categorical": lambda r, p, u: dist.Categorical(u),
    "Cauchy": lambda r, p, u: dist.Cauchy(r, p),
    "Chi2": lambda r, p, u: dist.Chi2(p),
    "ContinuousBernoulli": lambda r, p, u: dist.ContinuousBernoulli(u),
    "Dirichlet": lambda r, p, u: dist.Dirichlet(p),
    "Exponential": lambda r, p, u: dist.Exponential(p),
    "FisherSnedecor": lambda r, p, u: dist.FisherSnedecor(p, p + 1),
    "Gamma": lambda r, p, u: dist.Gamma(p, u),
    "GeneralizedPareto": lambda r, p, u: dist.GeneralizedPareto(0.0, p, u),
    "Geometric": lambda r, p, u: dist.Geometric(u),
    "Gumbel": lambda r, p, u: dist.Gumbel(r, p),
    "HalfCauchy": lambda r, p, u: dist.HalfCauchy(p),
    "HalfNormal": lambda r, p, u: dist.HalfNormal(p),
    "Independent": lambda r, p, u: dist.Independent(dist.Bernoulli(logits=r), 1),
    "InverseGamma": lambda r, p, u: dist.InverseGamma(p, u),
    "Kumaraswamy": lambda r, p, u: dist.Kumaraswamy(p, p + 1),
    "LKJCholesky": lambda r, p, u: dist.LKJCholesky(len(r), p[0]),
    "Laplace": lambda r, p, u: dist.Laplace(r, p),
    "LogNormal": lambda r, p, u: dist.LogNormal(r, p),
    "LogisticNormal": lambda r, p, u: dist.LogisticNormal(r, p),
    "LowRankMultivariateNormal": lambda r, p, u: dist.LowRankMultivariateNormal(
        r, matrix(u)[:, :2], p
    ),
    "MixtureSameFamily": lambda r, p, u: dist.MixtureSameFamily(
        dist.Categorical(u), dist.Normal(r, p)
    ),
    "Multinomial": lambda r, p, u: dist.Multinomial(9, u),
    "MultivariateNormal": lambda r, p, u: dist.MultivariateNormal(r, matrix(p)),
    "NegativeBinomial": lambda r, p, u: dist.NegativeBinomial(p, logits=r),
    "Normal": lambda r, p, u: dist.Normal(r, p),
    "OneHotCategorical": lambda r, p, u: dist.OneHotCategorical(logits=r),
    "OneHotCategoricalStraightThrough": lambda r, p, u: dist.OneHotCategoricalStraightThrough(u),
    "Pareto": lambda r, p, u: dist.Pareto(0.5, p),
    "Poisson": lambda r, p, u: dist.Poisson(p),
    "RelaxedBernoulli": lambda r, p, u: dist.RelaxedBernoulli(p[0], u),
    "RelaxedOneHotCategorical": lambda r, p, u: dist.RelaxedOneHotCategorical(p[0], u),
    "StudentT": lambda r, p, u: dist.StudentT(p, r, u),
    "TransformedDistribution": lambda r, p, u: dist.TransformedDistribution(
        dist.Normal(r, u), [dist.transforms.AffineTransform(r, u), dist.transforms.TanhTransform()]
    ),
    "Uniform": lambda r, p, u: dist.Uniform(-9 - u, 9 + u * 0),
    "VonMises": lambda r, p, u: dist.VonMises(r, 3 * p),
    "Weibull": lambda r, p, u: dist.Weibull(p, u + 1),
    "Wishart": lambda r, p, u: dist.Wishart(p[0] + len(r) + 2, matrix(r)),
}
OTHERS = {
    "precision": lambda r, p, u: dist.MultivariateNormal(r, precision_matrix=matrix(p)),
    "AsymmetricLaplace": lambda r, p, u: dist.AsymmetricLaplace(r, p, u),
    "BetaBinomial": lambda r, p, u: dist.BetaBinomial(p, u, 8),
    "DirichletMultinomial": lambda r, p, u: dist.DirichletMultinomial(p, 8),
    "DiscreteHMM": lambda r, p, u: dist.DiscreteHMM(r, matrix(u), dist.Normal(r, p), duration=11),
    "Folded": lambda r, p, u: dist.FoldedDistribution(dist.StudentT(3.0, r, p)),
    "GammaPoisson": lambda r, p, u: dist.GammaPoisson(p, u),
    "GaussianHMM": lambda r, p, u: dist.GaussianHMM(
        dist.Normal(r, p).to_event(1),
        matrix(u) / 9,
        dist.Normal(r, u).to_event(1),
        matrix(r),
        dist.Normal(r, p).to_event(1),
        duration=5,
    ),
    "LKJ": lambda r, p, u: dist.LKJ(len(r), p[0]),
    "Logistic": lambda r, p, u: dist.Logistic(r, p),
    "MaskedMixture": lambda r, p, u: dist.MaskedMixture(
        torch.arange(len(r)) > 0, dist.Normal(r, p), dist.Cauchy(r, u)
    ),
    "MultivariateStudentT": lambda r, p, u: dist.MultivariateStudentT(p[0], r, matrix(u).tril()),
    "OrderedLogistic": lambda r, p, u: dist.OrderedLogistic(r, p.cumsum(0) - 2),
    "SkewLogistic": lambda r, p, u: dist.SkewLogistic(r, p, u),
    "SoftLaplace": lambda r, p, u: dist.SoftLaplace(r, p),
    "ZeroInflatedNegativeBinomial": lambda r, p, u: dist.ZeroInflatedNegativeBinomial(
        p, logits=r, gate_logits=r
    ),
    "ZeroInflatedPoisson": lambda r, p, u: dist.ZeroInflatedPoisson(p, gate=u),
}


def test_every_torch_distribution_is_listed():
    classes = {name: getattr(torch.distributions, name) for name in torch.distributions.__all__}
    base = torch.distributions.Distribution
    names = {n for n, c in classes.items() if isinstance(c, type) and issubclass(c, base)}
    assert names - {"Distribution", "ExponentialFamily"} == set(TORCH)


@pytest.mark.parametrize("size", [3, 6])
@pytest.mark.parametrize("name", TORCH | OTHERS)
def test_as_likelihood_and_prior(name, size):
    build = (TORCH | OTHERS)[name]
    example = build(torch.zeros(size), torch.full((size,), 2.0), torch.full((size,), 0.4))
    data = example.sample((40,))
    as_prior = not example.support.is_discrete and name != "DiscreteHMM"

    def model():
        r, p, u = pyro.sample("x", dist.Normal(0.0, 1.0).expand([3, size]).to_event(2))
        d = build(r, p.exp(), u.sigmoid())
        pyro.factor("y", d.log_prob(data).sum())
        if as_prior:
            pyro.sample("z", d.to_event())

    potential = Potential(model)
    check(potential.log_density, potential.size, tolerance=1e-9, spread=0.5)


@pytest.mark.parametrize("size", [3, 11])
@pytest.mark.parametrize(
    ("constraint", "rank"),
    [
        (constraints.greater_than_eq(2.0), 1),
        (constraints.less_than(2.0), 1),
        (constraints.half_open_interval(-1.0, 3.0), 1),
        (constraints.simplex, 1),
        (constraints.ordered_vector, 1),
        (constraints.positive_ordered_vector, 1),
        (constraints.softplus_positive, 1),
        (constraints.cat([constraints.positive, constraints.real], -1, [1, 2]), 0),
        (
            constraints.stack(
                [constraints.positive, constraints.real, constraints.unit_interval], -1
            ),
            0,
        ),
        (constraints.corr_cholesky, 2),
        (constraints.corr_matrix, 2),
        (constraints.lower_cholesky, 2),
        (constraints.positive_definite, 2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_constraints_with_a_flat_prior(constraint, rank, size):
    shape = (size,) * rank or (3,)

    def model():
        x = pyro.sample("x", dist.ImproperUniform(constraint, (), shape))
        pyro.factor("f", mixed(x))

    potential = Potential(model)
    check(potential.log_density, potential.size, tolerance=1e-8, spread=0.3)
