import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from scipy import special, stats
from torch import nn

import inference
from inference.results import to_arviz
from pyro_models import BayesianNeuralNetwork, layers

POWER = Path(__file__).parents[3] / "shared" / "data" / "uci" / "power.npz"
QUIET = {"progress": False, "seed": 0}
SHORT_RUN = {"draws": 500, "warmup": 300, "chains": 2, **QUIET}


def perceptron(inputs, outputs, hidden=8):
    return nn.Sequential(
        layers.LinearLocalReparameterization(inputs, hidden),
        nn.Tanh(),
        layers.LinearLocalReparameterization(hidden, outputs),
    )


def line(rows=200):
    """Unscaled data with a constant column."""
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal([1000, 0], [50, 0.01], (rows, 2)), np.full(rows, 0.1)])
    return x, 400 + 0.2 * x[:, 0] - 500 * x[:, 1] + 3 * rng.normal(size=rows)


def linear_model():
    return BayesianNeuralNetwork(layers.LinearLocalReparameterization(3, 1))


def assert_matches_least_squares(bnn, posterior, tolerance):
    """With 200 rows the priors hardly matter, so the predictive is Student's t."""
    x, y = line()
    design = np.column_stack([x[:, :2], np.ones(len(x))])
    weights, (squares,), *_ = np.linalg.lstsq(design, y, rcond=None)
    noise = squares / (len(y) - 3)
    spread = noise * np.einsum("ni,ij,nj->n", design, np.linalg.inv(design.T @ design), design)
    predicted = bnn.predict(x, posterior, draws=500, seed=0)
    assert np.abs((predicted.mean.numpy() - design @ weights) / spread**0.5).max() < 2 * tolerance
    np.testing.assert_allclose(predicted.model_variance.sqrt(), spread**0.5, rtol=tolerance)
    np.testing.assert_allclose(predicted.noise_variance, noise, rtol=tolerance / 4)
    scores = stats.t.logpdf(y, len(y) - 3, design @ weights, (noise + spread) ** 0.5)
    got = bnn.log_predictive(x, y, posterior, draws=500, seed=0)
    assert got.shape == y.shape and np.abs(got.numpy() - scores).mean() < tolerance / 10


def test_a_minibatch_fit_matches_least_squares():
    bnn = linear_model()
    bnn.fit(*line(), steps=2000, batch_size=50, **QUIET)
    assert_matches_least_squares(bnn, None, 0.25)


def test_native_nuts_matches_least_squares():
    bnn = linear_model()
    bnn.standardize(*line())
    post = inference.sample(bnn.model, *line(), **SHORT_RUN)
    assert post.posterior.attrs["backend"] == "native"
    assert_matches_least_squares(bnn, post, 0.15)
    assert_matches_least_squares(linear_model(), post, 0.15)  # the result carries the scaling
    assert inference.predict(bnn.model, post, line()[0][:5]).posterior_predictive.y.shape[2:] == (
        5,
    )


def test_the_automatic_guide_matches_least_squares():
    bnn = linear_model()
    bnn.standardize(*line())
    fit = inference.fit(bnn.model, None, *line(), steps=800, **QUIET)
    assert_matches_least_squares(bnn, fit, 0.25)


def test_draws_by_site_give_the_mixture_over_them():
    bnn, x, y = linear_model().double(), torch.randn(6, 3).double(), torch.randn(6).double()
    draws = {
        "net.weight": torch.randn(7, 1, 3).double(),
        "net.bias": torch.randn(7, 1).double(),
        "noise": torch.rand(7).double() + 1,
    }
    means, noise = draws["net.weight"][:, 0] @ x.T + draws["net.bias"], draws["noise"] + 1e-4
    predicted = bnn.predict(x, draws)
    torch.testing.assert_close(predicted.mean, means.mean(0))
    torch.testing.assert_close(predicted.model_variance, means.var(0, correction=0))
    torch.testing.assert_close(predicted.noise_variance, noise.square().mean().expand(6))
    expected = special.logsumexp(stats.norm.logpdf(y, means, noise[:, None]), 0) - np.log(7)
    foreign = to_arviz({"posterior": {name: values[None] for name, values in draws.items()}})
    for posterior in (draws, foreign):
        np.testing.assert_allclose(bnn.log_predictive(x, y, posterior), expected)
    with pytest.raises(ValueError, match="no draws of the latent site 'noise'"):
        bnn.predict(x, {name: draws[name] for name in ("net.weight", "net.bias")})


def test_stock_pyro_engines_and_guides():
    x = torch.randn(40, 1)
    y = 2 * x[:, 0] + 0.3 * torch.randn(40)
    bnn = BayesianNeuralNetwork(layers.LinearFlipout(1, 1))
    mcmc = pyro.infer.MCMC(pyro.infer.NUTS(bnn.model), 30, 40, disable_progbar=True)
    mcmc.run(x, y)
    assert bnn.predict([1.0], mcmc).mean.item() == pytest.approx(2, abs=0.3)
    for guide in (bnn.guide, AutoNormal(bnn.model)):
        with pyro.get_param_store().scope():
            optimizer = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99})
            svi = pyro.infer.SVI(bnn.model, guide, optimizer, pyro.infer.Trace_ELBO())
            for _ in range(300):
                svi.step(x, y)
            assert bnn.predict([1.0], guide, draws=50).mean.item() == pytest.approx(2, abs=0.3)


def test_a_posterior_keeps_the_scaling_that_it_was_made_with():
    x = torch.randn(50, 3)
    y = x[:, 0] + 3
    bnn = linear_model()
    fit = bnn.fit(x, y, standardize=False, steps=5, **QUIET)
    posteriors = [fit, fit.sample(draws=20), inference.sample(bnn.model, x, y, **SHORT_RUN)]
    before = [bnn.predict(x, posterior, draws=20, seed=0) for posterior in posteriors]
    bnn.fit(10 * x, 10 * y, steps=5, **QUIET)
    after = [bnn.predict(x, posterior, draws=20, seed=0) for posterior in posteriors]
    torch.testing.assert_close(after, before)


LOAD = """
import numpy as np, inference
from inference.results import to_arviz
from pyro_models import BayesianNeuralNetwork, layers
bnn = BayesianNeuralNetwork(layers.LinearLocalReparameterization(3, 1))
inference.load("fit.safetensors", bnn.model, bnn.guide)
np.save("predicted.npy", np.stack(bnn.predict(np.load("x.npy"), seed=0)))
"""


def test_scaling_survives_saving_and_copying(tmp_path):
    (x, y), bnn = line(), copy.deepcopy(linear_model())
    bnn.fit(x, y, steps=5, **QUIET).save(tmp_path / "fit.safetensors")
    expected = bnn.predict(x, seed=0)
    assert abs(expected.mean.mean() - y.mean()) < 2 * y.std()
    np.save(tmp_path / "x.npy", x)
    subprocess.run([sys.executable, "-c", LOAD], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "predicted.npy"), np.stack(expected))
    fresh = linear_model()
    fresh.load_state_dict(bnn.state_dict())
    for other in (fresh, copy.deepcopy(bnn)):
        torch.testing.assert_close(other.predict(x, seed=0), expected)
    assert bnn.double().predict(x, draws=2).mean.dtype == torch.float64
    assert not pyro.get_param_store().keys()


def test_every_form_of_the_data_gives_the_same_fit():
    x, y = (array.round() for array in line())
    forms = [
        (x, y),
        (x, y[:, None]),
        (pd.DataFrame(x.astype(int)), pd.Series(y.astype(int))),
        (torch.tensor(x), y.tolist()),
    ]
    losses = [
        copy.deepcopy(bnn).fit(*form, steps=3, **QUIET).losses
        for bnn in [linear_model()]
        for form in forms
    ]
    for other in losses[1:]:
        np.testing.assert_array_equal(other, losses[0])


@pytest.mark.parametrize("ending", ["name", "layer", "mixture"])
def test_noise_that_depends_on_the_input(ending):
    x = torch.rand(1000, 1) * 2 - 1
    y = 500 + 40 * x[:, 0] + (6 + 4 * x[:, 0]) * torch.randn(1000)
    bnn = {
        "name": BayesianNeuralNetwork(perceptron(1, 2), "heteroscedastic"),
        "layer": BayesianNeuralNetwork(nn.Sequential(perceptron(1, 4), layers.Normal(1))),
        "mixture": BayesianNeuralNetwork(
            nn.Sequential(perceptron(1, 6), layers.MixtureLogistic(components=2))
        ),
    }[ending]
    fit = bnn.fit(x, y, steps=1000, lr=0.02, **QUIET)
    for posterior in (None, fit.sample(draws=100)):
        predicted = bnn.predict([-0.7, 0.7], posterior)
        np.testing.assert_allclose(predicted.mean, [472, 528], atol=3)
        narrow, wide = predicted.noise_variance.sqrt()
        assert wide > 1.5 * narrow  # truly 2.75 times, but a mixture's variance is heavy-tailed
        # The best constant noise falls 0.16 nats a row short of the true density.
        truth = stats.norm.logpdf(y, 500 + 40 * x[:, 0], 6 + 4 * x[:, 0]).mean()
        assert bnn.log_predictive(x, y, posterior, draws=100).mean() == pytest.approx(
            truth, abs=0.08
        )


def test_each_output_has_its_own_noise():
    x = torch.randn(500, 1)
    y = 10 * x + torch.tensor([1.0, 5.0]) * torch.randn(500, 2)
    bnn = BayesianNeuralNetwork(layers.LinearFlipout(1, 2), outputs=2)
    bnn.fit(x, y, steps=400, lr=0.02, **QUIET)
    np.testing.assert_allclose(bnn.predict([0.0]).noise_variance.sqrt(), [[1, 5]], rtol=0.2)
    assert bnn.log_predictive(x, y, draws=3).shape == (500,)


@pytest.mark.parametrize("likelihood, width", [("categorical", 2), ("bernoulli", 1)])
def test_classification(likelihood, width):
    x = torch.randn(400, 1)
    labels = torch.bernoulli(torch.sigmoid(3 * x)).bool()
    bnn = BayesianNeuralNetwork(layers.LinearFlipout(1, width), likelihood)
    fit = bnn.fit(x, labels, steps=300, lr=0.03, **QUIET)
    for posterior in (None, fit.sample(draws=100)):
        predicted = bnn.predict([-1.0, 0.0, 1.0], posterior, draws=100, seed=0)
        ones = predicted.probs.reshape(3, -1)[:, -1]
        np.testing.assert_allclose(ones, special.expit([-3, 0, 3]), atol=0.1)
        np.testing.assert_allclose(predicted.entropy, stats.bernoulli.entropy(ones), atol=1e-5)
        assert ((predicted.model_entropy > 0) & (predicted.model_entropy < 0.05)).all()
        scores = bnn.log_predictive([-1.0, 0.0, 1.0], [1, 1, 1], posterior, draws=100, seed=0)
        torch.testing.assert_close(scores.exp(), ones)
    with pytest.raises(ValueError, match="y holds 2"):
        bnn.log_predictive([0.0], [2])


def test_a_model_without_scaling_is_an_ordinary_module(tmp_path):
    bnn = BayesianNeuralNetwork(layers.LinearFlipout(2, 3), "categorical").requires_grad_(False)
    assert sum(parameter.numel() for parameter in bnn.parameters()) == 2 * 9 + 2
    torch.save(bnn.state_dict(), tmp_path / "state.pt")
    fresh = BayesianNeuralNetwork(layers.LinearFlipout(2, 3), "categorical")
    fresh.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    torch.testing.assert_close(*(model.predict([[1, 2]], seed=0) for model in (bnn, fresh)))


def test_a_sparse_gaussian_process_is_unsure_away_from_the_data():
    x = 6 * torch.rand(300)
    bnn = BayesianNeuralNetwork(layers.SparseGaussianProcess(1, 1, 16))
    fit = bnn.fit(x, 100 + 10 * x.sin() + torch.randn(300), steps=1000, lr=0.03, **QUIET)
    for posterior in (None, fit.sample(draws=100)):
        predicted = bnn.predict([np.pi / 2, 30.0], posterior)
        assert predicted.mean[0] == pytest.approx(110, abs=1)
        assert predicted.noise_variance[0].sqrt() == pytest.approx(1, abs=0.3)
        assert predicted.model_variance[1] > 20 * predicted.model_variance[0]


def test_counts_from_indices():
    group = torch.arange(600) % 2
    counts = torch.poisson(torch.tensor([2.0, 20.0])[group])
    net = nn.Sequential(nn.Embedding(2, 3), layers.LinearFlipout(3, 1))
    bnn = BayesianNeuralNetwork(net, "poisson")
    bnn.fit(group, counts, steps=300, lr=0.02, **QUIET)
    np.testing.assert_allclose(bnn.predict([0, 1]).mean, [2, 20], rtol=0.2)


def test_prediction_leaves_batch_norm_alone_and_treats_rows_apart():
    net = nn.Sequential(layers.LinearFlipout(3, 4), nn.BatchNorm1d(4), layers.LinearFlipout(4, 1))
    (x, y), bnn = line(), BayesianNeuralNetwork(net)
    fit = bnn.fit(x, y, steps=10, **QUIET)
    before = copy.deepcopy(net.state_dict())
    assert before["1.num_batches_tracked"] == 10
    for posterior in (None, fit, fit.sample(draws=5)):
        whole = bnn.predict(np.tile(x, (25, 1)), posterior, draws=5, seed=0)
        alone = bnn.predict(x[:1], posterior, draws=5, seed=0)
        assert whole.mean.shape == (5000,)
        torch.testing.assert_close(whole.mean[:1], alone.mean)
        bnn.log_predictive(x, y, posterior, draws=5)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert net.training and net[1].training


@pytest.mark.skipif(not POWER.exists(), reason="needs the UCI data")
def test_unscaled_power_data():
    data = np.load(POWER)
    x, y = data["X"][data["train_idx"][0]], data["y"][data["train_idx"][0]]
    bnn = BayesianNeuralNetwork(perceptron(4, 1, hidden=50))
    bnn.fit(x[1000:], y[1000:], steps=1500, **QUIET)
    assert np.sqrt(np.mean((bnn.predict(x[:1000]).mean.numpy() - y[:1000]) ** 2)) < 4.7


def test_mistakes_are_refused_and_leave_no_scaling():
    (x, y), bnn = line(), linear_model()
    missing = x.copy()
    missing[4, 1] = np.nan
    cases = {
        r"x has the value nan at index \(4, 1\)": (missing, y),
        r"y must have shape \(200,\)": (x, y[:-1]),
        "Column 0 of y .* cannot resolve": (x, y + 1e9),
        "at least one row": (x[:0], y[:0]),
    }
    for message, data in cases.items():
        with pytest.raises(ValueError, match=message):
            bnn.fit(*data, steps=1, **QUIET)
    with pytest.raises(RuntimeError):
        bnn.fit(x[:, :2], y, steps=1, **QUIET)
    assert bnn.x_scaling.current() is None and bnn.y_scaling.current() is None
    bnn.fit(x, y, steps=1, **QUIET)
    with pytest.raises(ValueError, match="x had 3 columns"):
        bnn.predict(x[:, :1])
    with pytest.raises(TypeError, match="posterior must be"):
        bnn.predict(x, 3)


def test_networks_that_do_not_suit_the_likelihood_are_refused():
    nested = nn.Sequential(nn.Sequential(perceptron(1, 2), layers.Normal()))
    cases = {
        "Pass outputs=2": (perceptron(1, 2), "normal"),
        "likelihood='bernoulli'": (perceptron(1, 1), "categorical"),
        "must be one of": (perceptron(1, 1), "gaussian"),
        "ends in a Normal layer": (nested[0], "poisson"),
        "stay at its prior": (layers.GaussianProcess(1, 1), None),
        "returns a random variable": (nested, None),
    }
    for message, arguments in cases.items():
        with pytest.raises(ValueError, match=message):
            BayesianNeuralNetwork(*arguments).predict([0.0])
