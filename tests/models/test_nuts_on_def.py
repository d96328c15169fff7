"""NUTS on a small two-layer deep exponential family, against importance sampling."""

import arviz as az
import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import constraints

import inference
from pyro_models import DeepExponentialFamily

COUNTS = torch.tensor([[2.0, 0.0], [1.0, 1.0]])
SHAPES = {"w0": (2, 2), "w1": (1, 2), "z0": (2, 2), "z1": (2, 1)}


@pytest.fixture(scope="module")
def exact():
    """Posterior mean of the Poisson rates, and its error, from weighted prior draws."""
    rng, draws = np.random.default_rng(0), 1_000_000
    w0, w1 = (rng.gamma(0.1, 1 / 0.3, (draws, *SHAPES[name])) for name in ("w0", "w1"))
    z0 = rng.gamma(1.0, rng.gamma(0.1, 10, (draws, 2, 1)) @ w1)
    rates = z0 @ w0
    weights = stats.poisson.pmf(COUNTS.numpy(), rates).prod((1, 2))[:, None, None]
    weights /= weights.sum()
    mean = (weights * rates).sum(0)
    return mean, np.sqrt((weights**2 * (rates - mean) ** 2).sum(0))


def assert_matches(z0, w0, exact):
    rates = az.convert_to_dataset({"rates": np.asarray(z0) @ np.asarray(w0)})
    error = np.hypot(az.mcse(rates)["rates"].values, exact[1])
    assert error.max() < 0.15
    assert (np.abs(rates["rates"].mean(("chain", "draw")).values - exact[0]) < 4 * error).all()


def test_through_sample(exact):
    model = DeepExponentialFamily(2, [2, 1], shape=1.0)
    result = inference.sample(model.model, COUNTS, chains=2, seed=0, progress=False)
    assert result.posterior.attrs["backend"] == "native"
    assert_matches(result.posterior["z0"], result.posterior["w0"], exact)
    assert model.topics(result).shape == (2, 2)


def test_step_by_step(exact):
    model = DeepExponentialFamily(2, [2, 1], shape=1.0).double()
    log_joint = inference.make_log_joint_fn(model.model)
    kernel = inference.NUTS(
        lambda **values: log_joint(COUNTS, **values),
        step_size=0.2,
        constraints=dict.fromkeys(SHAPES, constraints.positive),
    )
    state = kernel.init({name: torch.ones(shape).double() for name, shape in SHAPES.items()})
    draws = []
    for _ in range(600):
        state, _ = kernel.step(state)
        draws.append(state.values)
    z0, w0 = (torch.stack([draw[name] for draw in draws[50:]])[None] for name in ("z0", "w0"))
    assert_matches(z0, w0, exact)
