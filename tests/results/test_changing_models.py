import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch import nn

import inference
from inference.results import to_arviz

QUIET = {"seed": 0, "progress": False}
X = torch.linspace(-1, 3, 20)[:, None]
Y = 2 * X[:, 0]


def regress(mean, y):
    shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(mean)):
        pyro.sample("y", dist.Normal(pyro.deterministic("mean", mean + shift), 1.0), obs=y)


class Owner(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1))

    def forward(self, x, y):
        regress(self.net(x)[:, 0], y)


def owned():
    model = Owner()
    return model, model.net


def registered():
    net = Owner().net

    def model(x, y):
        regress(pyro.module("net", net)(x)[:, 0], y)

    return model, net


@pytest.mark.parametrize("make", [owned, registered])
def test_a_result_keeps_the_state_that_modules_had(make, tmp_path):
    model, net = make()
    post = inference.fit(model, None, X, Y, steps=15, **QUIET).sample(draws=5)
    mean = net.eval()(X)[:, 0].detach().numpy() + post.posterior["shift"].values[..., None]
    net.train()
    inference.fit(model, None, 10 * X + 5, -Y, steps=15, lr=0.3, **QUIET)
    later = {name: value.clone() for name, value in net.state_dict().items()}
    post.to_netcdf(tmp_path / "post.nc")
    fresh = make()[0]
    for program, result in (
        (model, post),
        (fresh, az.from_netcdf(tmp_path / "post.nc")),
        (lambda x, y: fresh(x, y), post),
        (fresh, inference.log_likelihood(model, post, X, Y)),
    ):
        found = inference.predict(program, result, X, Y).posterior_predictive["mean"]
        np.testing.assert_allclose(found, mean, atol=1e-5)
        found = inference.log_likelihood(program, result, X, Y).log_likelihood["y"]
        np.testing.assert_allclose(found, stats.norm.logpdf(Y, mean), atol=1e-4)
    torch.testing.assert_close(net.state_dict(), later)


@pytest.mark.parametrize("make", [owned, registered])
def test_so_does_a_result_of_mcmc(make):
    model, net = make()
    net.eval()
    post = inference.sample(model, X, Y, **QUIET)
    net[0].running_mean += 3
    net[1].bias.data += 50
    found = inference.predict(model, post, X, Y).posterior_predictive["mean"]
    np.testing.assert_allclose(found, post.posterior["mean"], atol=1e-5)


def test_covariates_in_a_buffer_are_those_of_the_model_given():
    class Holding(nn.Module):
        def __init__(self, x):
            super().__init__()
            self.register_buffer("x", x)

        def forward(self, y):
            regress(self.x, y)

    post = inference.fit(Holding(Y), None, Y, steps=5, **QUIET).sample(draws=3)
    found = inference.predict(Holding(-Y), post, None).posterior_predictive["mean"]
    expected = post.posterior["shift"].values[..., None] - Y.numpy()
    np.testing.assert_allclose(found, expected, atol=1e-5)


def two_sided(near=True, mixed=False):
    z = pyro.sample("z", dist.Normal(0.0, 2.0))
    if mixed:
        pyro.sample("k", dist.Bernoulli(0.5))
    if z > 1:
        pyro.sample("far", dist.Normal(z, 1.0).expand([2]), obs=torch.tensor([2.0, 1.5]))
    elif near:
        pyro.sample("near", dist.Normal(z, 3.0), obs=torch.tensor(0.0))


def check_two_sided(result, near):
    z, found = result.posterior["z"].values, result.log_likelihood
    assert 0 < (z > 1).mean() < 1
    far = stats.norm.logpdf([2.0, 1.5], z[..., None]) * (z > 1)[..., None]
    np.testing.assert_allclose(found["far"], far, atol=1e-6)
    if near:
        np.testing.assert_allclose(found["near"], stats.norm.logpdf(0, z, 3) * (z <= 1), atol=1e-6)
    assert result.observed_data["far"].values.tolist() == [2.0, 1.5]


@pytest.mark.parametrize("near", [True, False])
def test_the_log_likelihood_holds_the_sites_of_every_branch(near):
    post = to_arviz({"posterior": {"z": np.array([[0.0, 2.0, -1.0, 3.0]])}})
    check_two_sided(inference.log_likelihood(two_sided, post, near), near)


@pytest.mark.filterwarnings("ignore::inference.ConvergenceWarning")
@pytest.mark.parametrize(("near", "mixed"), [(True, False), (False, False), (True, True)])
def test_so_does_that_of_mcmc(near, mixed):
    post = inference.sample(two_sided, near, mixed, draws=300, warmup=100, chains=1, **QUIET)
    check_two_sided(post, near)
