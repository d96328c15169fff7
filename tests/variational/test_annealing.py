"""KL annealing weights the gradient of the KL term, and leaves the reported loss alone."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints

import inference

Y = torch.tensor([1.0, 3.0])


def model(y):
    z = pyro.sample("z", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(z, 1.0), obs=y)


def with_a_sum(y):
    pyro.sample("unused", dist.Bernoulli(0.5))
    model(y)


def point(y):
    pyro.sample("z", dist.Delta(pyro.param("loc", torch.tensor(0.5))))


def normal(y):
    scale = pyro.param("scale", torch.tensor(0.5), constraint=constraints.positive)
    pyro.sample("z", dist.Normal(pyro.param("loc", torch.tensor(0.5)), scale))


@pytest.mark.parametrize("program", [model, with_a_sum])
def test_the_weight_rises_with_each_training_call(program):
    loss, plain = inference.ELBO(program, point, kl_steps=4), inference.ELBO(program, point)(Y)
    for weight in [0.25, 0.5, 0.75, 1, 1]:
        with torch.no_grad():
            loss(Y)
        assert loss.kl_weight == weight
        value = loss(Y)
        torch.testing.assert_close(value, plain)
        (gradient,) = torch.autograd.grad(value, list(loss.parameters()))
        assert gradient.item() == pytest.approx(weight * 0.5 + (0.5 - Y).sum().item())


def test_a_score_function_is_annealed_too():
    rows = 100_000

    def switch():
        with pyro.plate("data", rows):
            pyro.factor("reward", 2 * pyro.sample("z", dist.Bernoulli(logits=-3.0)))

    def guide():
        with pyro.plate("data", rows):
            pyro.sample("z", dist.Bernoulli(logits=pyro.param("logit", torch.zeros(rows))))

    loss = inference.ELBO(switch, guide, kl_steps=2)
    loss(seed=0).backward()
    found = next(loss.parameters()).grad
    assert abs(found.mean() - (0.5 * 3 - 2) / 4) < 4 * found.std() / rows**0.5


@pytest.mark.parametrize("program", [model, with_a_sum])
def test_a_compiled_fit_follows_the_tempered_optimum_and_ends_at_the_posterior(program):
    objective = inference.ELBO(program, point, kl_steps=4000)
    result = inference.fit(program, point, Y, objective=objective, seed=0, progress=False)
    assert result.backend == "native" and len(result.losses) > 4000
    assert result.params["loc"].item() == pytest.approx(4 / 3, abs=0.01)
    halfway = torch.tensor(4 / 2.5)
    expected = dist.Normal(0.0, 1.0).log_prob(halfway) + dist.Normal(halfway, 1.0).log_prob(Y).sum()
    assert np.median(result.losses[1950:2050]) == pytest.approx(-expected.item(), abs=0.01)


def test_particles_and_annealing_stay_native():
    objective = inference.ELBO(model, normal, particles=4, kl_steps=200)
    result = inference.fit(model, None, Y, objective=objective, seed=0, progress=False)
    assert result.backend == "native"
    assert result.params["scale"].item() == pytest.approx(3**-0.5, rel=0.06)


def test_a_fit_that_ends_too_soon_warns():
    objective = inference.ELBO(model, normal, kl_steps=50)
    with pytest.warns(UserWarning, match="annealing"):
        inference.fit(model, normal, Y, objective=objective, steps=5, progress=False)
