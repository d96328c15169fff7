"""The ten posteriors as ordinary Pyro models, and ``PROGRAMS``, their registry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor

from benchmarks.posteriors.data import Arrays, load_inputs


def eight_schools(sigma: Tensor, y: Tensor) -> None:
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", len(y)):
        offset = pyro.sample("offset", dist.Normal(0.0, 1.0))
        theta = pyro.deterministic("theta", mu + tau * offset, event_dim=0)
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def diamonds(x: Tensor, y: Tensor) -> None:
    b = pyro.sample("b", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    intercept = pyro.sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
    sigma = pyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 10.0)))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(intercept + x @ b, sigma), obs=y)


def _mixture_priors() -> tuple[Tensor, Tensor, Tensor]:
    mu = pyro.sample("mu", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
    pyro.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum(-1))
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0).expand([2]).to_event(1))
    theta = pyro.sample("theta", dist.Beta(5.0, 5.0))
    return mu, sigma, theta


def gauss_mix(y: Tensor) -> None:
    mu, sigma, theta = _mixture_priors()
    weights = dist.Categorical(torch.stack([theta, 1 - theta], -1))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=y)


def gauss_mix_enumerated(y: Tensor) -> None:
    mu, sigma, theta = _mixture_priors()
    with pyro.plate("data", len(y)):
        z = pyro.sample("z", dist.Bernoulli(1 - theta), infer={"enumerate": "parallel"}).long()
        pyro.sample("y", dist.Normal(mu[z], sigma[z]), obs=y)


def garch(sigma1: Tensor, y: Tensor) -> None:
    mu = pyro.sample("mu", dist.ImproperUniform(constraints.real, (), ()))
    alpha0 = pyro.sample("alpha0", dist.ImproperUniform(constraints.positive, (), ()))
    alpha1 = pyro.sample("alpha1", dist.Uniform(0.0, 1.0))
    beta1 = pyro.sample("beta1", dist.Uniform(0.0, 1 - alpha1))
    # Cancels beta1's density, so that the prior is flat on the triangle.
    pyro.factor("flat_prior", torch.log(1 - alpha1))
    scales = [sigma1]
    for previous in y[:-1]:
        scales.append(torch.sqrt(alpha0 + alpha1 * (previous - mu) ** 2 + beta1 * scales[-1] ** 2))
    with pyro.plate("time", len(y)):
        pyro.sample("y", dist.Normal(mu, torch.stack(scales)), obs=y)


def ar_k(lagged: Tensor, y: Tensor) -> None:
    alpha = pyro.sample("alpha", dist.Normal(0.0, 10.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([lagged.shape[1]]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    with pyro.plate("time", len(y)):
        pyro.sample("y", dist.Normal(alpha + lagged @ beta, sigma), obs=y)


def gp_poisson(x: Tensor, y: Tensor) -> None:
    rho = pyro.sample("rho", dist.Gamma(25.0, 4.0))
    alpha = pyro.sample("alpha", dist.HalfNormal(2.0))
    covariance = alpha**2 * torch.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))
    covariance = covariance + 1e-10 * torch.eye(len(x), dtype=x.dtype)
    u = pyro.sample("u", dist.Normal(0.0, 1.0).expand([len(x)]).to_event(1))
    f = pyro.deterministic("f", torch.linalg.cholesky(covariance) @ u)
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Poisson(f.exp()), obs=y)


def _hmm_priors() -> tuple[Tensor, Tensor]:
    transition = pyro.sample("transition", dist.Dirichlet(torch.ones(2, 2)).to_event(1))
    mu = pyro.sample("mu", dist.ImproperUniform(constraints.positive_ordered_vector, (), (2,)))
    pyro.factor("mu_prior", dist.Normal(torch.tensor([3.0, 10.0]), 1.0).log_prob(mu).sum(-1))
    return transition, mu


def hmm(y: Tensor) -> None:
    transition, mu = _hmm_priors()
    log_transition = transition.log()
    emissions = dist.Normal(mu, 1.0).log_prob(y[:, None])
    forward = emissions[0]
    for emission in emissions[1:]:
        forward = torch.logsumexp(forward[:, None] + log_transition, dim=0) + emission
    pyro.factor("y", torch.logsumexp(forward, dim=0))


def hmm_enumerated(y: Tensor) -> None:
    transition, mu = _hmm_priors()
    probs = torch.tensor([0.5, 0.5])
    for t in pyro.markov(range(len(y))):
        state = pyro.sample(f"state_{t}", dist.Categorical(probs), infer={"enumerate": "parallel"})
        pyro.sample(f"y_{t}", dist.Normal(mu[state], 1.0), obs=y[t])
        probs = transition[state]


def radon(county: Tensor, floor: Tensor, y: Tensor) -> None:
    mu_a = pyro.sample("mu_a", dist.Normal(0.0, 10.0))
    mu_b = pyro.sample("mu_b", dist.Normal(0.0, 10.0))
    sigma_a = pyro.sample("sigma_a", dist.HalfNormal(1.0))
    sigma_b = pyro.sample("sigma_b", dist.HalfNormal(1.0))
    sigma_y = pyro.sample("sigma_y", dist.HalfNormal(1.0))
    with pyro.plate("county", int(county.max()) + 1):
        a_offset = pyro.sample("a_offset", dist.Normal(0.0, 1.0))
        b_offset = pyro.sample("b_offset", dist.Normal(0.0, 1.0))
        a = pyro.deterministic("a", mu_a + sigma_a * a_offset, event_dim=0)
        b = pyro.deterministic("b", mu_b + sigma_b * b_offset, event_dim=0)
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(a[county] + floor * b[county], sigma_y), obs=y)


def wells(x: Tensor, y: Tensor) -> None:
    alpha = pyro.sample("alpha", dist.Normal(0.0, 100.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 100.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=alpha + x @ beta), obs=y)


def irt(y: Tensor) -> None:
    items = pyro.plate("item", y.shape[0], dim=-2)
    people = pyro.plate("person", y.shape[1], dim=-1)
    sigma_theta = pyro.sample("sigma_theta", dist.HalfCauchy(2.0))
    sigma_a = pyro.sample("sigma_a", dist.HalfCauchy(2.0))
    sigma_b = pyro.sample("sigma_b", dist.HalfCauchy(2.0))
    mu_b = pyro.sample("mu_b", dist.Normal(0.0, 5.0))
    with people:
        theta = pyro.sample("theta", dist.Normal(0.0, sigma_theta))
    with items:
        a = pyro.sample("a", dist.LogNormal(0.0, sigma_a))
        b = pyro.sample("b", dist.Normal(mu_b, sigma_b))
    with items, people:
        pyro.sample("y", dist.Bernoulli(logits=a * (theta - b)), obs=y)


def _transition_rows(draws: Mapping[str, np.ndarray]) -> Arrays:
    transition = np.asarray(draws["transition"])
    return {**draws, "theta1": transition[:, :, 0], "theta2": transition[:, :, 1]}


@dataclass(frozen=True)
class Program:
    """A Pyro model of the posterior named ``posterior``.

    ``to_reference`` maps draws by site, each (chain, draw, ...), to the reference's names.
    """

    posterior: str
    model: Callable[..., None]
    to_reference: Callable[[Mapping[str, np.ndarray]], Arrays] = dict

    def arguments(self) -> tuple[Tensor, ...]:
        """The model's positional arguments: float64 tensors, and int64 for indices."""
        inputs = load_inputs(self.posterior)
        inputs["y"] = inputs["y"].astype(float)
        return tuple(torch.as_tensor(values) for values in inputs.values())


PROGRAMS = {
    "eight_schools": Program("eight_schools", eight_schools),
    "diamonds": Program("diamonds", diamonds),
    "gauss_mix": Program("gauss_mix", gauss_mix),
    "gauss_mix_enumerated": Program("gauss_mix", gauss_mix_enumerated),
    "garch": Program("garch", garch),
    "ar_k": Program("ar_k", ar_k),
    "gp_poisson": Program("gp_poisson", gp_poisson),
    "hmm": Program("hmm", hmm, _transition_rows),
    "hmm_enumerated": Program("hmm", hmm_enumerated, _transition_rows),
    "radon": Program("radon", radon),
    "wells": Program("wells", wells),
    "irt": Program("irt", irt),
}
