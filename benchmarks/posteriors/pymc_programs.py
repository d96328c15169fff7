"""The ten posteriors for PyMC. Call each inside a ``pm.Model`` with ``load_inputs``' arrays."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions import transforms


def eight_schools(sigma: np.ndarray, y: np.ndarray) -> None:
    mu = pm.Normal("mu", 0, 5)
    tau = pm.HalfCauchy("tau", 5)
    theta = pm.Deterministic("theta", mu + tau * pm.Normal("offset", shape=len(y)))
    pm.Normal("y", theta, sigma, observed=y)


def diamonds(x: np.ndarray, y: np.ndarray) -> None:
    b = pm.Normal("b", shape=x.shape[1])
    intercept = pm.StudentT("Intercept", nu=3, mu=8, sigma=10)
    sigma = pm.HalfStudentT("sigma", nu=3, sigma=10)
    pm.Normal("y", intercept + pt.dot(x, b), sigma, observed=y)


def gauss_mix(y: np.ndarray) -> None:
    mu = pm.Normal("mu", 0, 2, shape=2, transform=transforms.ordered, initval=[-1.0, 1.0])
    sigma = pm.HalfNormal("sigma", 2, shape=2)
    theta = pm.Beta("theta", 5, 5)
    first = pt.log(theta) + pm.logp(pm.Normal.dist(mu[0], sigma[0]), y)
    second = pt.log1p(-theta) + pm.logp(pm.Normal.dist(mu[1], sigma[1]), y)
    pm.Potential("y", pt.logaddexp(first, second).sum())


def garch(sigma1: np.ndarray, y: np.ndarray) -> None:
    mu = pm.Flat("mu")
    alpha0 = pm.HalfFlat("alpha0")
    alpha1 = pm.Uniform("alpha1", 0, 1)
    beta1 = pm.Uniform("beta1", 0, 1 - alpha1)
    pm.Potential("flat_prior", pt.log1p(-alpha1))
    first = pt.as_tensor(sigma1**2).astype("float64")
    later = pytensor.scan(
        lambda shock, variance, decay: shock + decay * variance,
        sequences=alpha0 + alpha1 * (y[:-1] - mu) ** 2,
        outputs_info=first,
        non_sequences=beta1,
        return_updates=False,
    )
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([first[None], later])), observed=y)


def ar_k(lagged: np.ndarray, y: np.ndarray) -> None:
    alpha = pm.Normal("alpha", 0, 10)
    beta = pm.Normal("beta", 0, 10, shape=lagged.shape[1])
    sigma = pm.HalfCauchy("sigma", 2.5)
    pm.Normal("y", alpha + pt.dot(lagged, beta), sigma, observed=y)


def gp_poisson(x: np.ndarray, y: np.ndarray) -> None:
    rho = pm.Gamma("rho", 25, 4)
    alpha = pm.HalfNormal("alpha", 2)
    covariance = alpha**2 * pt.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))
    cholesky = pt.linalg.cholesky(covariance + 1e-10 * np.eye(len(x)))
    f = pm.Deterministic("f", cholesky @ pm.Normal("u", shape=len(x)))
    pm.Poisson("y", pt.exp(f), observed=y)


def hmm(y: np.ndarray) -> None:
    theta1 = pm.Dirichlet("theta1", np.ones(2))
    theta2 = pm.Dirichlet("theta2", np.ones(2))
    positive_ordered = transforms.Ordered(positive=True)
    mu = pm.Normal("mu", [3.0, 10.0], 1, transform=positive_ordered)
    emissions = pm.logp(pm.Normal.dist(mu, 1), y[:, None])

    # Scalar states spare the loop an array allocation at each step.
    def step(*scalars: pt.TensorVariable) -> tuple[pt.TensorVariable, pt.TensorVariable]:
        emission1, emission2, forward1, forward2, stay1, leave1, leave2, stay2 = scalars
        return (
            pt.logaddexp(forward1 + stay1, forward2 + leave2) + emission1,
            pt.logaddexp(forward1 + leave1, forward2 + stay2) + emission2,
        )

    forward1, forward2 = pytensor.scan(
        step,
        sequences=[emissions[1:, 0], emissions[1:, 1]],
        outputs_info=[emissions[0, 0], emissions[0, 1]],
        non_sequences=[pt.log(row[state]) for row in (theta1, theta2) for state in (0, 1)],
        return_updates=False,
    )
    pm.Potential("y", pt.logaddexp(forward1[-1], forward2[-1]))


def radon(county: np.ndarray, floor: np.ndarray, y: np.ndarray) -> None:
    counties = int(county.max()) + 1
    mu_a = pm.Normal("mu_a", 0, 10)
    mu_b = pm.Normal("mu_b", 0, 10)
    sigma_a = pm.HalfNormal("sigma_a", 1)
    sigma_b = pm.HalfNormal("sigma_b", 1)
    sigma_y = pm.HalfNormal("sigma_y", 1)
    a = pm.Deterministic("a", mu_a + sigma_a * pm.Normal("a_offset", shape=counties))
    b = pm.Deterministic("b", mu_b + sigma_b * pm.Normal("b_offset", shape=counties))
    pm.Normal("y", a[county] + floor * b[county], sigma_y, observed=y)


def wells(x: np.ndarray, y: np.ndarray) -> None:
    alpha = pm.Normal("alpha", 0, 100)
    beta = pm.Normal("beta", 0, 100, shape=x.shape[1])
    pm.Bernoulli("y", logit_p=alpha + pt.dot(x, beta), observed=y)


def irt(y: np.ndarray) -> None:
    items, people = y.shape
    sigma_theta = pm.HalfCauchy("sigma_theta", 2)
    sigma_a = pm.HalfCauchy("sigma_a", 2)
    sigma_b = pm.HalfCauchy("sigma_b", 2)
    mu_b = pm.Normal("mu_b", 0, 5)
    theta = pm.Normal("theta", 0, sigma_theta, shape=people)
    a = pm.LogNormal("a", 0, sigma_a, shape=items)
    b = pm.Normal("b", mu_b, sigma_b, shape=items)
    pm.Bernoulli("y", logit_p=a[:, None] * (theta - b[:, None]), observed=y)


MODELS = {
    model.__name__: model
    for model in (
        eight_schools, diamonds, gauss_mix, garch, ar_k, gp_poisson, hmm, radon, wells, irt
    )
}  # fmt: skip
