"""A run that stops by itself must have reached the optimum."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import inference


def test_a_location_on_a_ridge_reaches_its_exact_mean():
    # Mean-field means are exact for a Gaussian posterior, so any error is the optimiser's.
    generator = torch.Generator().manual_seed(0)
    noise = torch.logspace(-0.9, 0.3, 100)
    y = 3 + (1 + noise**2).sqrt() * torch.randn(100, generator=generator)

    def model():
        mu = pyro.sample("mu", dist.Normal(0.0, 10.0))
        with pyro.plate("group", 100):
            offset = pyro.sample("offset", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(mu + offset, noise), obs=y)

    weights = 1 / (1 + noise**2)
    precision = weights.sum() + 1 / 10**2
    draws = inference.fit(model, None, seed=0, progress=False).sample(seed=0).posterior["mu"]
    error = draws.mean().item() - (weights * y).sum() / precision
    assert abs(error) * precision.sqrt() < 0.3


@pytest.mark.parametrize("constrained", [True, False])
def test_a_scale_does_not_run_away_between_rare_large_gradients(constrained):
    def model():
        pyro.sample("z", dist.Gamma(0.3, 1.0).expand([50]).to_event(1))

    def guide():
        if constrained:
            scale = pyro.param("scale", torch.ones(50), constraint=dist.constraints.positive)
        else:
            scale = pyro.param("log_scale", torch.zeros(50)).exp()
        pyro.sample("z", dist.LogNormal(pyro.param("loc", torch.zeros(50)), scale).to_event(1))

    found = inference.fit(model, guide, steps=20_000, seed=1, progress=False).params
    scale = found["scale"] if constrained else found["log_scale"].exp()
    # The log-normal nearest to Gamma(a, 1) has variance 1 / a in log space.
    assert scale.mean() == pytest.approx(0.3**-0.5, rel=0.1)
