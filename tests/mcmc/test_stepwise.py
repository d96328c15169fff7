import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.distributions import constraints

import inference
from tests.mcmc.models import assert_mean


def standard_normal(x):
    return -0.5 * x.square().sum()


def test_steps_on_a_log_joint_match_the_conjugate_posterior():
    def model(counts):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        pyro.sample("shares", dist.Dirichlet(torch.tensor([2.0, 3.0, 5.0])))
        pyro.sample("counts", dist.Poisson(rate).expand([3]).to_event(1), obs=counts)

    log_joint, counts = inference.make_log_joint_fn(model), torch.tensor([1.0, 4.0, 3.0])
    kernel = inference.NUTS(
        lambda **values: log_joint(counts, **values),
        constraints={"rate": constraints.positive, "shares": constraints.simplex},
        warmup=80,
    )
    state, draws = kernel.init({"rate": 1.0, "shares": torch.ones(3) / 3}, seed=0), []
    for _ in range(kernel.warmup + 300):
        state, _info = kernel.step(state)
        draws.append([state.values["rate"].item(), state.values["shares"][2].item()])
    rate, share = np.array(draws[kernel.warmup :]).T
    assert_mean(rate[None], 10 / 4)
    assert_mean(share[None], 0.5)
    assert state.log_prob == pytest.approx(log_joint(counts, **state.values).item())


def test_with_a_fixed_step_size_a_step_is_a_function_of_the_state():
    kernel = inference.NUTS(standard_normal, step_size=0.4)
    start = kernel.init({"x": torch.zeros(2, 3)}, seed=1)
    (first, info), (again, _) = kernel.step(start), kernel.step(start)
    assert torch.equal(first.values["x"], again.values["x"])
    assert not torch.equal(first.values["x"], kernel.step(first)[0].values["x"])
    assert not start.values["x"].any()
    assert info.step_size == 0.4 and info.diverging is False and info.n_steps > 1


def test_the_target_may_change_between_steps():
    """A Gibbs sweep over a normal pair with correlation 0.6."""
    rng, other, products = np.random.default_rng(0), 0.0, []
    kernel = inference.NUTS(lambda x: standard_normal((x - 0.6 * other) / 0.8), step_size=0.6)
    state = kernel.init({"x": 0.0}, seed=0)
    for _ in range(800):
        other = rng.normal(0.6 * state.values["x"].item(), 0.8)
        state, _info = kernel.step(state)
        products.append(other * state.values["x"].item())
    assert_mean([products], 0.6)


def test_the_kernel_survives_an_error_in_the_target():
    failures = []

    def target(x):
        if failures:
            raise failures.pop()
        return standard_normal(x)

    kernel = inference.NUTS(target, step_size=0.5)
    state = kernel.init({"x": 1.0}, seed=0)
    expected = kernel.step(state)[1]
    failures.append(KeyError("broken"))
    with pytest.raises(KeyError, match="broken"):
        kernel.step(state)
    assert kernel.step(state)[1] == expected


@pytest.mark.parametrize(
    ("target", "supports", "message"),
    [
        (standard_normal, {"xx": constraints.positive}, "Did you mean 'x'"),
        (standard_normal, {"x": constraints.positive}, "not inside its constraint"),
        (lambda x: x.log().sum(), {}, "not finite at the starting values"),
        (lambda x: -x.square(), {}, "not a scalar"),
        (lambda x: standard_normal(x + torch.randn(2)), {}, "draws noise"),
        (lambda x: standard_normal(x).item(), {}, "no gradient"),
    ],
)
def test_bad_targets_are_refused(target, supports, message):
    with pytest.raises(inference.ModelError, match=message):
        inference.NUTS(target, 0.1, supports).init({"x": -torch.ones(2)})
