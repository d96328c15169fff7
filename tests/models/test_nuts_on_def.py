"""NUTS on a small two-layer deep exponential family, against importance sampling."""

from functools import partial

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


def assert_matches_importance_sampling(z0, w0, fixed):
    """Compare the posterior mean of the Poisson rates with that of weighted prior draws."""
    rng, draws = np.random.default_rng(0), 1_000_000
    prior = {name: rng.gamma(0.1, 1 / 0.3, (draws, *SHAPES[name])) for name in ("w0", "w1")}
    prior |= {name: value.numpy() for name, value in fixed.items()}
    rates = rng.gamma(1.0, rng.gamma(0.1, 10, (draws, 2, 1)) @ prior["w1"]) @ prior["w0"]
    weights = stats.poisson.pmf(COUNTS.numpy(), rates).prod((1, 2))[:, None, None]
    weights /= weights.sum()
    mean = (weights * rates).sum(0)
    variance = (weights**2 * (rates - mean) ** 2).sum(0)

    sampled = np.asarray(z0) @ np.asarray(w0)
    error = np.sqrt(variance + az.mcse(az.convert_to_dataset(sampled))["x"].values ** 2)
    assert error.max() < 0.15
    assert (np.abs(sampled.mean((0, 1)) - mean) < 4 * error).all()


def walk(fixed, steps, **options):
    """The values of a chain over the sites that are not ``fixed``."""
    model = DeepExponentialFamily(2, [2, 1], shape=1.0).double()
    log_joint = partial(inference.make_log_joint_fn(model.model), COUNTS, **fixed)
    start = {name: torch.ones(SHAPES[name]).double() for name in SHAPES if name not in fixed}
    positive = dict.fromkeys(start, constraints.positive)
    kernel = inference.NUTS(log_joint, constraints=positive, **options)
    state, draws = kernel.init(start), []
    for _ in range(steps):
        state, _ = kernel.step(state)
        draws.append(state.values)
    assert state.log_prob == pytest.approx(log_joint(**state.values).item())
    return {name: torch.stack([draw[name] for draw in draws]) for name in start}


@pytest.mark.filterwarnings("ignore:R-hat is above")  # the two topics swap places only slowly
def test_through_sample():
    model = DeepExponentialFamily(2, [2, 1], shape=1.0)
    result = inference.sample(model.model, COUNTS, chains=2, seed=0, progress=False)
    assert result.posterior.attrs["backend"] == "native"
    assert_matches_importance_sampling(result.posterior["z0"], result.posterior["w0"], {})
    assert model.topics(result).shape == (2, 2)


def test_step_by_step_moves_every_site():
    for draws in walk({}, 8, step_size=0.2, max_depth=4).values():
        assert (draws > 0).all() and (draws.std(0) > 0).all()


def test_step_by_step_finds_the_posterior_given_the_weights():
    fixed = {"w0": torch.tensor([[1.0, 0.2], [0.1, 2.0]]), "w1": torch.tensor([[1.0, 0.5]])}
    fixed = {name: value.double() for name, value in fixed.items()}
    z0 = walk(fixed, 250, step_size=0.5)["z0"]
    assert_matches_importance_sampling(z0[None, 20:], fixed["w0"], fixed)
