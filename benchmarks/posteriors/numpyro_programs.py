"""The ten posteriors for NumPyro. Each takes the arrays of ``load_inputs`` by name."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints


def eight_schools(sigma: Array, y: Array) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    offset = numpyro.sample("offset", dist.Normal().expand(y.shape))
    theta = numpyro.deterministic("theta", mu + tau * offset)
    numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def diamonds(x: Array, y: Array) -> None:
    b = numpyro.sample("b", dist.Normal().expand(x.shape[1:]))
    intercept = numpyro.sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    numpyro.sample("y", dist.Normal(intercept + jnp.dot(x, b), sigma), obs=y)


def gauss_mix(y: Array) -> None:
    mu = numpyro.sample("mu", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
    numpyro.factor("mu_prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma = numpyro.sample("sigma", dist.HalfNormal(2).expand([2]))
    theta = numpyro.sample("theta", dist.Beta(5, 5))
    first = jnp.log(theta) + dist.Normal(mu[0], sigma[0]).log_prob(y)
    second = jnp.log1p(-theta) + dist.Normal(mu[1], sigma[1]).log_prob(y)
    numpyro.factor("y", jnp.logaddexp(first, second).sum())


def garch(sigma1: Array, y: Array) -> None:
    mu = numpyro.sample("mu", dist.ImproperUniform(constraints.real, (), ()))
    alpha0 = numpyro.sample("alpha0", dist.ImproperUniform(constraints.positive, (), ()))
    alpha1 = numpyro.sample("alpha1", dist.Uniform(0, 1))
    beta1 = numpyro.sample("beta1", dist.Uniform(0, 1 - alpha1))
    numpyro.factor("flat_prior", jnp.log1p(-alpha1))

    def step(variance: Array, shock: Array) -> tuple[Array, Array]:
        return shock + beta1 * variance, variance

    _, variances = jax.lax.scan(step, sigma1**2, alpha0 + alpha1 * (y - mu) ** 2)
    numpyro.sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=y)


def ar_k(lagged: Array, y: Array) -> None:
    alpha = numpyro.sample("alpha", dist.Normal(0, 10))
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand(lagged.shape[1:]))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    numpyro.sample("y", dist.Normal(alpha + jnp.dot(lagged, beta), sigma), obs=y)


def gp_poisson(x: Array, y: Array) -> None:
    rho = numpyro.sample("rho", dist.Gamma(25, 4))
    alpha = numpyro.sample("alpha", dist.HalfNormal(2))
    covariance = alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))
    cholesky = jnp.linalg.cholesky(covariance + 1e-10 * jnp.eye(len(x)))
    u = numpyro.sample("u", dist.Normal().expand(x.shape))
    f = numpyro.deterministic("f", cholesky @ u)
    numpyro.sample("y", dist.Poisson(jnp.exp(f)), obs=y)


def hmm(y: Array) -> None:
    theta1 = numpyro.sample("theta1", dist.Dirichlet(jnp.ones(2)))
    theta2 = numpyro.sample("theta2", dist.Dirichlet(jnp.ones(2)))
    mu = numpyro.sample("mu", dist.ImproperUniform(constraints.positive_ordered_vector, (), (2,)))
    numpyro.factor("mu_prior", dist.Normal(jnp.array([3.0, 10.0]), 1).log_prob(mu).sum())
    from_first, from_second = jnp.log(theta1), jnp.log(theta2)
    emissions = dist.Normal(mu, 1).log_prob(y[:, None])

    def step(forward: Array, emission: Array) -> tuple[Array, None]:
        return jnp.logaddexp(forward[0] + from_first, forward[1] + from_second) + emission, None

    forward, _ = jax.lax.scan(step, emissions[0], emissions[1:])
    numpyro.factor("y", jnp.logaddexp(forward[0], forward[1]))


def radon(county: Array, floor: Array, y: Array) -> None:
    counties = int(county.max()) + 1
    mu_a = numpyro.sample("mu_a", dist.Normal(0, 10))
    mu_b = numpyro.sample("mu_b", dist.Normal(0, 10))
    sigma_a = numpyro.sample("sigma_a", dist.HalfNormal(1))
    sigma_b = numpyro.sample("sigma_b", dist.HalfNormal(1))
    sigma_y = numpyro.sample("sigma_y", dist.HalfNormal(1))
    a_offset = numpyro.sample("a_offset", dist.Normal().expand([counties]))
    b_offset = numpyro.sample("b_offset", dist.Normal().expand([counties]))
    a = numpyro.deterministic("a", mu_a + sigma_a * a_offset)
    b = numpyro.deterministic("b", mu_b + sigma_b * b_offset)
    numpyro.sample("y", dist.Normal(a[county] + floor * b[county], sigma_y), obs=y)


def wells(x: Array, y: Array) -> None:
    alpha = numpyro.sample("alpha", dist.Normal(0, 100))
    beta = numpyro.sample("beta", dist.Normal(0, 100).expand(x.shape[1:]))
    numpyro.sample("y", dist.Bernoulli(logits=alpha + jnp.dot(x, beta)), obs=y)


def irt(y: Array) -> None:
    items, people = y.shape
    sigma_theta = numpyro.sample("sigma_theta", dist.HalfCauchy(2))
    sigma_a = numpyro.sample("sigma_a", dist.HalfCauchy(2))
    sigma_b = numpyro.sample("sigma_b", dist.HalfCauchy(2))
    mu_b = numpyro.sample("mu_b", dist.Normal(0, 5))
    theta = numpyro.sample("theta", dist.Normal(0, sigma_theta).expand([people]))
    a = numpyro.sample("a", dist.LogNormal(0, sigma_a).expand([items]))
    b = numpyro.sample("b", dist.Normal(mu_b, sigma_b).expand([items]))
    numpyro.sample("y", dist.Bernoulli(logits=a[:, None] * (theta - b[:, None])), obs=y)


MODELS = {
    model.__name__: model
    for model in (
        eight_schools, diamonds, gauss_mix, garch, ar_k, gp_poisson, hmm, radon, wells, irt
    )
}  # fmt: skip
