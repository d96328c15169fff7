"""The layers inside Pyro programs, against the closed form of Bayesian linear regression."""

import subprocess
import sys

import arviz as az
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine
from pyro.infer.autoguide import AutoNormal
from torch import nn

import inference
from inference.program import elbo_scope
from pyro_models import layers

ESTIMATORS = [
    layers.LinearReparameterization,
    layers.LinearFlipout,
    layers.LinearLocalReparameterization,
]
ROWS, PRIOR_SCALE = 1000, 0.1  # a prior that moves the mean by three posterior sds
X = torch.randn(ROWS, 2, generator=torch.Generator().manual_seed(0))
Y = X @ torch.tensor([1.0, -0.5]) + torch.randn(ROWS, generator=torch.Generator().manual_seed(1))
DESIGN = torch.cat([X, torch.ones(ROWS, 1)], 1)
PRECISION = DESIGN.T @ DESIGN + torch.eye(3) / PRIOR_SCALE**2
MEAN, SD = torch.linalg.solve(PRECISION, DESIGN.T @ Y), PRECISION.inverse().diag().sqrt()


class Regression(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def model(self, x, y=None):
        with pyro.plate("data", len(x)):
            mean = layers.sample_prior(self.net)(x).squeeze(-1)
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    def guide(self, x, y=None):
        layers.sample_posterior(self.net)


def linear(kind=layers.LinearFlipout):
    prior = layers.NormalPrior(0.0, PRIOR_SCALE)
    return Regression(kind(2, 1, weight_prior=prior, bias_prior=prior))


def assert_closed_form(layer):
    # The columns are nearly orthogonal, so the best factorised posterior is the true one.
    mean = torch.cat([layer.weight[0], layer.bias])
    sd = torch.cat([layer.weight_log_scale[0], layer.bias_log_scale]).exp()
    assert ((mean - MEAN).abs() < 0.3 * SD).all()
    torch.testing.assert_close(sd, SD, rtol=0.15, atol=0)


@pytest.mark.parametrize("batch_size", [None, 50])
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_fit_matches_the_closed_form(kind, batch_size):
    r = linear(kind)
    options = {"lr": 0.03, "batch_size": batch_size, "progress": False}
    inference.fit(r.model, r.guide, X, Y, **options)
    assert_closed_form(r.net)
    assert not pyro.get_param_store().keys()


def test_native_nuts_matches_the_closed_form():
    r = linear()
    post = inference.sample(r.model, X, Y, chains=2, seed=0, progress=False)
    assert post.posterior.attrs["backend"] == "native"
    table = az.summary(post, var_names=["net.weight", "net.bias"], round_to="none")
    assert (abs(table["mean"] - MEAN.numpy()) < 4 * table["mcse_mean"]).all()
    assert (abs(table["sd"] - SD.numpy()) < 4 * table["mcse_sd"]).all()
    predicted = inference.predict(r.model, post, X[:3], seed=0).posterior_predictive["y"].values
    assert abs(predicted.mean((0, 1)) - (DESIGN[:3] @ MEAN).numpy()).max() < 4 / 2000**0.5


@pytest.mark.filterwarnings("ignore::inference.ConvergenceWarning")
@pytest.mark.parametrize(
    "prior", [layers.ScaleMixturePrior(1.0, 0.1), layers.HorseshoePrior(), dist.HalfNormal(1.0)]
)
def test_other_priors_run_under_both_engines(prior):
    r = Regression(layers.LinearFlipout(1, 1, bias=False, weight_prior=prior))
    x = X[:, :1]
    slope = float(x[:, 0] @ Y / x.square().sum())
    post = inference.sample(r.model, x, Y, draws=200, warmup=200, chains=1, seed=0, progress=False)
    assert post.posterior.attrs["backend"] == "native"
    fit = inference.fit(r.model, r.guide, x, Y, steps=300, lr=0.03, progress=False)
    for result in (post, fit.sample(draws=200)):
        assert float(result.posterior["net.weight"].mean()) == pytest.approx(slope, abs=0.04)


def test_stock_svi_and_predictive():
    r = linear()

    def model(x, y=None):
        with pyro.plate("data", ROWS, subsample_size=200) as rows:
            mean = layers.sample_prior(r.net)(x[rows]).squeeze(-1)
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y[rows])

    optimizer = pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.995, "clip_norm": 1e9})
    svi = infer.SVI(model, r.guide, optimizer, infer.Trace_ELBO())
    for _ in range(800):
        svi.step(X, Y)
    assert_closed_form(r.net)
    draws = infer.Predictive(r.model, guide=r.guide, num_samples=300)(X[:3])["y"]
    assert (draws.mean(0) - DESIGN[:3] @ MEAN).abs().max() < 4 / 300**0.5
    with pytest.raises(inference.ModelError, match="parallel=False"):
        infer.Predictive(r.model, num_samples=3, parallel=True)(X[:3])


def test_stock_mcmc():
    r = linear()
    kernel = infer.NUTS(r.model, max_tree_depth=4)
    mcmc = infer.MCMC(kernel, num_samples=100, warmup_steps=60, disable_progbar=True)
    mcmc.run(X, Y)
    weights = mcmc.get_samples()["net.weight"][:, 0]
    assert ((weights.mean(0) - MEAN[:2]).abs() < 4 * SD[:2] / 30**0.5).all()
    assert infer.Predictive(r.model, mcmc.get_samples())(X[:3])["y"].shape == (100, 3)


def test_an_automatic_guide_matches_the_closed_form():
    fit = inference.fit(linear().model, None, X, Y, steps=600, batch_size=200, progress=False)
    weights = torch.tensor(fit.sample(X, Y).posterior["net.weight"].values).reshape(-1, 2)
    assert ((weights.mean(0) - MEAN[:2]).abs() < 0.4 * SD[:2]).all()
    torch.testing.assert_close(weights.std(0), SD[:2], rtol=0.2, atol=0)


class Spy:
    """Notes, at each run of its model, whether the output came from exactly the traced weights."""

    def __init__(self, kind):
        self.layer = kind(2, 1, bias=False, weight_initializer=layers.TrainableNormal(scale=1.0))
        self.exact = []

    def model(self, x, y):
        with poutine.trace() as tracer:
            output = layers.sample_prior(self.layer)(x)
        weight = tracer.trace.nodes["net.weight"]["value"]
        self.exact.append(torch.allclose(output, x @ weight.T, atol=1e-5))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(output.squeeze(-1), 1.0), obs=y)

    def guide(self, x, y):
        layers.sample_posterior(self.layer)


@pytest.mark.parametrize("kind", ESTIMATORS[1:])
def test_rows_get_their_own_noise_only_in_a_plain_elbo_with_the_own_guide(kind):
    spy = Spy(kind)

    def exact(run):
        with pyro.get_param_store().scope():
            run(X, Y)
        return spy.exact[-1]

    def stock(objective, model=spy.model, guide=spy.guide):
        return lambda *args: objective.loss(model, guide, *args)

    assert not exact(inference.ELBO(spy.model, spy.guide))
    assert not exact(stock(infer.Trace_ELBO()))
    assert not exact(stock(infer.TraceMeanField_ELBO()))
    assert exact(stock(infer.RenyiELBO()))
    assert exact(infer.Importance(spy.model, spy.guide, num_samples=2).run)
    assert exact(inference.ELBO(spy.model, AutoNormal(spy.model)))
    assert exact(spy.model)
    with elbo_scope(False):
        assert exact(stock(infer.Trace_ELBO()))
    given = {"net.weight": torch.ones(1, 2)}
    with elbo_scope():
        poutine.condition(spy.guide, given)(X, Y)
        assert exact(poutine.condition(spy.model, given))
    spy.layer.eval()
    assert exact(stock(infer.Trace_ELBO()))


def under_own_guide(net):
    with elbo_scope():
        trace = poutine.trace(layers.sample_posterior).get_trace(net)
        return poutine.replay(layers.sample_prior, trace)(net)


def test_a_row_keeps_its_weights_within_a_run():
    network = under_own_guide(layers.LinearFlipout(2, 8))
    assert torch.equal(network(X), network(X))
    network = under_own_guide(layers.LinearLocalReparameterization(2, 8))
    network(X)
    with pytest.raises(inference.ModelError, match="Use LinearFlipout"):
        network(X)
    # Positions that are folded into the first axis are not rows.
    network = under_own_guide(nn.Sequential(nn.Flatten(0, 1), layers.LinearFlipout(2, 8)))
    output = network(torch.ones(3, 4, 2))
    torch.testing.assert_close(output, output[:1].expand(12, 8))


def test_sites_are_named_by_path_and_escape_plates_masks_and_scales():
    net = nn.Sequential(layers.LinearFlipout(2, 3), nn.Linear(3, 3), layers.LinearFlipout(3, 1))

    def model():
        rows = pyro.plate("data", 100, subsample_size=5)
        with poutine.mask(mask=torch.arange(5) > 1), rows, poutine.scale(scale=7.0):
            layers.sample_prior(net, "f")

    nodes = poutine.trace(poutine.scale(model, 0.5)).get_trace().nodes
    for name in ("f.0.weight", "f.0.bias", "f.2.weight", "f.2.bias"):
        site = nodes[name]
        assert (site["scale"], site["mask"], site["cond_indep_stack"]) == (0.5, None, ())
    learned = {name for name, site in nodes.items() if site["type"] == "param"}
    assert learned == {"f$$$1.weight", "f$$$1.bias"}


def test_a_layer_without_its_sites_is_refused_in_a_model():
    layer = layers.LinearFlipout(2, 1)

    def model(x, y):
        pyro.module("layer", layer)
        pyro.sample("y", dist.Normal(layer(x)[:, 0], 1.0).to_event(1), obs=y)

    with pytest.raises(inference.ModelError, match="sample_prior"):
        inference.fit(model, None, X, Y, steps=1)


def test_annealing_weights_the_kl_and_ends_at_the_posterior():
    r = linear()
    loss, divergence = inference.ELBO(r.model, r.guide), layers.kl_divergence(r.net)
    whole = loss(X, Y, seed=0)
    r.net.kl_weight = 0.25
    torch.testing.assert_close(layers.kl_divergence(r.net), divergence / 4)
    torch.testing.assert_close(whole - loss(X, Y, seed=0), 0.75 * divergence, atol=0.01, rtol=0)
    options = {"lr": 0.03, "progress": False}
    with pytest.warns(UserWarning, match="before its annealing"):
        inference.fit(r.model, r.guide, X, Y, steps=3, callbacks=[layers.KLAnnealing(r.net, 9)])
    inference.fit(r.model, r.guide, X, Y, callbacks=[layers.KLAnnealing(r.net, 1500)], **options)
    assert_closed_form(r.net)


PROGRAM = """
import pyro, pyro.distributions as dist, torch, inference
from torch import nn
from pyro_models import layers

def build():
    convolution = nn.Conv1d(2, 4, 2, groups=2, dilation=2, padding=1, padding_mode="circular")
    head = layers.LinearFlipout(20, 1, weight_prior=layers.HorseshoePrior())
    body = layers.bayesianize(nn.Sequential(convolution, nn.BatchNorm1d(4), nn.Flatten()))
    return nn.Sequential(body, nn.BatchNorm1d(20), head)

net, x, y = build(), torch.arange(60.0).sin().reshape(6, 2, 5), torch.arange(6.0)

def model(x, y=None):
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(layers.sample_prior(net)(x)[:, 0], 1.0), obs=y)

def guide(x, y=None):
    layers.sample_posterior(net)

def fingerprint(net):
    torch.manual_seed(0)
    return torch.cat([net.eval()(x)[:, 0], layers.kl_divergence(net)[None]]).detach()
"""
LOADING = """
expected, other = torch.load("expected.pt"), build()
other.load_state_dict(torch.load("state.pt"))
torch.testing.assert_close(fingerprint(other), expected)
with inference.load("fit.safetensors", model, guide).scope():
    torch.testing.assert_close(fingerprint(net), expected)
"""


def test_saving_and_loading_in_a_fresh_process(tmp_path):
    names = {"__name__": "saved"}
    exec(PROGRAM, names)
    net, model, x = names["net"], names["model"], names["x"]
    fit = inference.fit(model, names["guide"], x, names["y"], steps=20, lr=0.05)
    buffers = [buffer.clone() for buffer in net.buffers()]
    inference.predict(model, fit.sample(draws=5), x + 3)
    assert all(map(torch.equal, buffers, net.buffers()))
    fit.save(tmp_path / "fit.safetensors")
    torch.save(net.state_dict(), tmp_path / "state.pt")
    torch.save(names["fingerprint"](net), tmp_path / "expected.pt")
    command = [sys.executable, "-c", PROGRAM + LOADING]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
