import copy
import math
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import TraceEnum_ELBO, config_enumerate
from pyro.infer.autoguide import AutoNormal
from scipy import stats
from torch import nn

import inference
from inference import ModelError


def gradients(loss, *args, count):
    """Gradient draws, one row a draw and one column a parameter entry."""
    loss(*args)
    torch.manual_seed(0)
    parameters = list(loss.parameters())
    draws = (torch.autograd.grad(loss(*args), parameters) for _ in range(count))
    return torch.stack([torch.cat([g.reshape(-1) for g in draw]) for draw in draws])


def assert_mean(draws, expected):
    error = draws.std(0) / math.sqrt(len(draws))
    assert ((draws.mean(0) - expected).abs() <= 4 * error + 1e-5).all()


def test_kl_is_analytic_with_the_right_sign_and_is_summed():
    mu, log_var = torch.tensor([[0.5, -1.0], [2.0, 0.0]]), torch.tensor([[0.3, -2.0], [1.0, 0.0]])
    x = torch.tensor([[1.0, 0.0, 1.0], [0.0, 0.0, 1.0]])

    def model(x):
        with pyro.plate("data", 2):
            pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
            pyro.sample("x", dist.Bernoulli(torch.full((3,), 0.3)).to_event(1), obs=x)

    def guide(x):
        with pyro.plate("data", 2):
            pyro.sample("z", dist.Normal(mu, (log_var / 2).exp()).to_event(1))

    kl = -0.5 * (1 + log_var - mu**2 - log_var.exp()).sum()
    expected = kl - stats.bernoulli.logpmf(x, 0.3).sum()
    assert inference.ELBO(model, guide)(x).item() == pytest.approx(expected.item(), rel=1e-6)


def chain_model():
    a = pyro.sample("a", dist.Normal(0.0, 1.0))
    pyro.sample("b", dist.Normal(a, 1.0))


@pytest.mark.parametrize("read", [lambda b: b, lambda b: b.detach(), lambda b: b.view(())[...]])
def test_kl_is_not_analytic_when_the_guide_reverses_the_model(read):
    def guide():
        b = pyro.sample("b", dist.Normal(0.0, 2.0))
        pyro.sample("a", dist.Normal(read(b), 0.5))

    q = dist.MultivariateNormal(torch.zeros(2), torch.tensor([[4.25, 4.0], [4.0, 4.0]]))
    p = dist.MultivariateNormal(torch.zeros(2), torch.tensor([[1.0, 1.0], [1.0, 2.0]]))
    loss = inference.ELBO(chain_model, guide)
    torch.manual_seed(0)
    draws = torch.stack([loss() for _ in range(400)])
    assert_mean(draws, torch.distributions.kl_divergence(q, p))


def test_mean_field_kl_is_analytic_in_any_order():
    drawn = {}

    def guide():
        pyro.sample("b", dist.Normal(1.0, 2.0))
        drawn["a"] = pyro.sample("a", dist.Normal(0.0, 1.0))

    value = inference.ELBO(chain_model, guide)()
    expected = -math.log(2) + (4 + (1 - drawn["a"]) ** 2) / 2 - 0.5
    assert value.item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("enumerate_guide", [False, True])
def test_discrete_guide_has_an_unbiased_gradient(enumerate_guide):
    y = torch.tensor([1.5, -0.5, 0.4])

    def model(y):
        with pyro.plate("data", 3):
            z = pyro.sample("z", dist.Bernoulli(0.3))
            pyro.sample("y", dist.Normal(2 * z, 1.0), obs=y)

    def guide(y):
        with pyro.plate("data", 3):
            pyro.sample("z", dist.Bernoulli(logits=pyro.param("logits", torch.zeros(3))))

    # d/dlogit of -ELBO at q = 1/2 is -(log p(y, z=1) - log p(y, z=0)) / 4.
    expected = -(math.log(0.3 / 0.7) + 2 * y - 2) / 4
    loss = inference.ELBO(model, config_enumerate(guide) if enumerate_guide else guide)
    assert_mean(gradients(loss, y, count=3 if enumerate_guide else 400), expected)


def test_score_function_counts_terms_outside_the_plate():
    def model():
        with pyro.plate("data", 2):
            z = pyro.sample("z", dist.Poisson(1.0))
        pyro.sample("total", dist.Normal(z.sum(), 1.0), obs=torch.tensor(6.0))

    def guide():
        with pyro.plate("data", 2):
            pyro.sample("z", dist.Poisson(pyro.param("rate", torch.ones(2))))

    # E[(6 - s)^2] / 2 = ((6 - m)^2 + m) / 2 with m the summed rate; the KL is flat at the prior.
    assert_mean(gradients(inference.ELBO(model, guide), count=600), torch.full((2,), -3.5))


def test_continuous_site_without_rsample_has_an_unbiased_gradient():
    def model():
        pyro.factor("f", -((pyro.sample("z", dist.Laplace(0.0, 1e3)) - 2) ** 2) / 2)

    def guide():
        loc = pyro.param("loc", torch.tensor(0.0))
        pyro.sample("z", dist.Normal(loc, 1.0).has_rsample_(False))

    assert_mean(gradients(inference.ELBO(model, guide), count=600), -2.0)


def test_latents_that_the_guide_lacks_are_summed_out():
    y = torch.tensor([1.5, -0.5, 0.4])

    def model(y):
        with pyro.plate("data", 3):
            z = pyro.sample("z", dist.Bernoulli(0.3))
            pyro.sample("y", dist.Normal(pyro.param("m", torch.tensor(2.0)) * z, 1.0), obs=y)

    expected = -sum(math.log(0.3 * stats.norm.pdf(v, 2) + 0.7 * stats.norm.pdf(v)) for v in y)
    assert inference.ELBO(model, lambda y: None)(y).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("how", ["sampled", "parallel", "sequential", "stock"])
def test_a_rare_state_keeps_its_gradient_beside_a_discrete_guide(how):
    y = torch.tensor([21.0, 19.5, 0.5])

    def model():
        shift = pyro.param("shift", torch.tensor(0.0))
        coin = pyro.sample("coin", dist.Bernoulli(0.5))
        with pyro.plate("data", 3), poutine.scale(scale=2.0):
            rare = pyro.sample("rare", dist.Bernoulli(logits=0 * coin - 30))
            pyro.sample("y", dist.Normal(20 * rare + shift, 1.0), obs=y)

    def guide():
        infer = {"enumerate": how} if how in ("parallel", "sequential") else {}
        pyro.sample("coin", dist.Bernoulli(0.5), infer=infer)

    options = {"optimizer": partial(torch.optim.SGD, lr=1.0), "steps": 1, "progress": False}
    objective = TraceEnum_ELBO(max_plate_nesting=1) if how == "stock" else None
    fit = inference.fit(model, guide, objective=objective, **options)
    residuals = [1.0, -0.5, 0.5]
    assert fit.params["shift"].item() == pytest.approx(2 * sum(residuals), rel=1e-4)
    assert fit.losses[0] == pytest.approx(2 * (60 - stats.norm.logpdf(residuals).sum()), rel=1e-5)


def test_a_model_that_mixes_up_enumerated_values_is_refused():
    def model(y):
        with pyro.plate("data", 3):
            z = pyro.sample("z", dist.Bernoulli(0.3))
            pyro.sample("y", dist.Normal(z - z.mean(), 1.0), obs=y)

    with pytest.raises(ModelError, match="changes under enumeration"):
        inference.ELBO(model, lambda y: None)(torch.tensor([1.5, -0.5, 0.4]))


def test_particles_divide_the_variance():
    def guide():
        pyro.sample("a", dist.Normal(0.0, 1.0))
        pyro.sample("b", dist.Normal(0.0, 1.0))

    torch.manual_seed(0)
    loss = inference.ELBO(chain_model, guide, particles=8)
    draws = torch.stack([loss() for _ in range(100)])  # each particle is a^2 / 2
    assert_mean(draws, 0.5)
    assert draws.var().item() == pytest.approx(0.5 / 8, rel=0.6)


def mean_model(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def test_a_loop_of_ones_own_trains_and_leaves_the_store_empty():
    y, guide = torch.tensor([1.0, 2.0, 3.0]), AutoNormal(mean_model)
    loss = inference.ELBO(mean_model, guide)
    pyro.clear_param_store()
    torch.manual_seed(0)
    loss(y)
    for step in range(400):
        loss.zero_grad()
        loss(y).backward()
        with torch.no_grad():
            for parameter in loss.parameters():
                parameter -= parameter.grad / (4 * step + 10)
    assert guide.median()["mu"].item() == pytest.approx(1.5, abs=0.1)
    assert not pyro.get_param_store()


def test_parameters_read_too_early_are_refused():
    loss = inference.ELBO(mean_model, None)
    list(loss.parameters())
    with pytest.raises(ModelError, match="before the first call"):
        loss(torch.zeros(3))


def test_slicing_by_hand_under_an_autoguide_with_local_latents_is_refused():
    def model(y):
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 3.0)), 1.0), obs=y)

    y, loss = torch.arange(100.0), inference.ELBO(model, AutoNormal(model))
    loss(y[:50])
    with pytest.raises(ModelError, match="batch_size"):
        loss(y[50:])


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1, 1)

    def model(self, x, y):
        pyro.module("linear", self.linear)
        pyro.sample("y", dist.Normal(self.linear(x), 1.0).to_event(2), obs=y)

    def guide(self, x, y):
        pass


def test_deepcopy_is_independent_and_double_works():
    net, x = Regression(), torch.ones(4, 1)
    loss = inference.ELBO(net.model, net.guide)
    before = loss(x, x)
    twin = copy.deepcopy(loss).double()
    value = twin(x, x)
    value.backward()
    assert value.dtype == torch.float64 and value.item() == pytest.approx(before.item(), rel=1e-5)
    assert net.linear.weight.grad is None
    assert all(parameter.grad is not None for parameter in twin.parameters())


def test_outer_handlers_apply():
    def guide(y):
        pyro.sample("mu", dist.Normal(0.3, 1.0))

    loss, y = inference.ELBO(mean_model, guide), torch.ones(3)
    plain = loss(y, seed=1)
    with poutine.scale(scale=0.5):
        assert loss(y, seed=1).item() == pytest.approx(plain.item() / 2)
