"""Networks inside a model, and draws from guides of several kinds."""

import copy
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import autoguide as auto
from torch import nn

import inference

fit = partial(inference.fit, progress=False, seed=0)
X = torch.linspace(-1, 1, 20)[:, None]
Y = 2 * X[:, 0]


def regression(net):
    def model(x, y):
        pyro.sample("spare", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(net(x)[:, 0], 1.0), obs=y)

    return model


def test_a_lazy_layer_that_never_runs_is_passed_over(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = nn.LazyLinear(1), nn.LazyLinear(3)

        def forward(self, x, y):
            regression(self.used)(x, y)

    model, fresh = Model(), Model()
    fit(model, None, X, Y, steps=150, lr=0.1).save(tmp_path / "fit")
    inference.load(tmp_path / "fit", fresh)
    assert fresh.used.weight.item() == pytest.approx(2, abs=0.02)


def test_a_module_that_nothing_trains_is_named():
    with pytest.warns(UserWarning, match="'net' affects the loss but is not trained"):
        fit(regression(nn.Linear(1, 1)), None, X, Y, steps=2)


def test_an_optimiser_steps_its_unregistered_module_as_in_plain_torch():
    net = nn.Linear(1, 1)
    twin = copy.deepcopy(net)
    fit(regression(net), None, X, Y, steps=5, optimizer=torch.optim.SGD(net.parameters(), 0.01))
    optimizer = torch.optim.SGD(twin.parameters(), 0.01)
    for _ in range(5):
        optimizer.zero_grad()
        ((twin(X)[:, 0] - Y).square().sum() / 2).backward()
        optimizer.step()
    torch.testing.assert_close(net.weight, twin.weight)


def test_a_later_call_of_the_elbo_with_a_column_of_data_is_refused():
    loss = inference.ELBO(regression(nn.Identity()), None)
    loss(X, Y)
    with pytest.raises(inference.ModelError, match=r"'y'.*\(20, 1\)"):
        loss(X, Y[:, None])


def standard_normal():
    pyro.sample("z", dist.Normal(0.0, 1.0).expand([3]).to_event(1))


@pytest.mark.parametrize(
    "kind", [auto.AutoNormal, auto.AutoLowRankMultivariateNormal, auto.AutoIAFNormal]
)
def test_many_draws_take_few_runs_and_all_differ(kind):
    guide, runs = kind(standard_normal), []
    result = fit(standard_normal, guide, steps=2)
    with guide.register_forward_hook(lambda *_: runs.append(1)):
        draws = result.sample(draws=500, seed=0).posterior["z"].values[0]
    assert len(np.unique(draws, axis=0)) == 500
    assert len(runs) < 20


def test_noise_from_numpy_is_fresh_in_every_draw():
    generator = np.random.default_rng(0)

    def guide():
        loc = pyro.param("loc", torch.zeros(3))
        pyro.sample("z", dist.Delta(loc + generator.normal(), event_dim=1))

    draws = fit(standard_normal, guide, steps=2).sample(draws=50).posterior["z"].values[0]
    assert len(np.unique(draws, axis=0)) == 50


def test_a_fit_without_its_data_asks_for_it():
    result = fit(regression(nn.Identity()), None, X, Y, steps=1, batch_fn=lambda x, y: (x, y))
    with pytest.raises(TypeError, match="does not hold its data"):
        result.sample()
