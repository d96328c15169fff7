"""Programs and data that plain SVI gets wrong without a word."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoNormal, AutoNormalMessenger

import inference
from inference import ModelError

fit = partial(inference.fit, progress=False, seed=0, steps=10)

X = torch.arange(8.0)
Y = 2 * X + 1


def model(x, y):
    slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)


def draws(name, distribution):
    def guide(*args):
        pyro.sample(name, distribution(pyro.param("loc", torch.tensor(1.0))))

    return guide


def counts(y):
    rate = pyro.sample("rate", dist.Exponential(1.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Poisson(rate), obs=y)


normal = partial(dist.Normal, scale=1.0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((model, None, X, Y[:, None]), r"'y'.*\(8, 1\).*\(8,\)"),
        ((model, draws("slop", normal), X, Y), "Did you mean 'slope'"),
        ((pyro.condition(model, {"slop": X[0]}), None, X, Y), "Did you mean 'slope'"),
        ((model, draws("y", normal), X, Y), "which the model observes"),
        ((model, lambda x, y: None, X, Y), "does not draw the latent 'slope'"),
        ((model, draws("slope", lambda loc: normal(loc.expand(8))), X, Y), r"shape \(8,\)"),
        ((model, None, X, Y.where(X != 3, torch.inf)), r"'y' observes inf at index \[3\]"),
        ((counts, None, torch.tensor([1.0, 1.5])), r"'y' observes 1.5 at index \[1\]"),
        ((counts, draws("rate", normal), X), "rules out"),
    ],
)
def test_refusals_name_the_site(arguments, message):
    with pytest.raises(ModelError, match=message):
        fit(*arguments)


def test_misspelt_keep_and_oversized_results_are_refused():
    result = fit(model, None, X, Y)
    with pytest.raises(ModelError, match="Did you mean 'slope'"):
        result.sample(keep=["slop"])
    with pytest.raises(ModelError, match="GB"):
        result.sample(draws=10**14)


@pytest.mark.parametrize(
    "make", [AutoNormal, AutoNormalMessenger, lambda _: draws("slope", normal)]
)
def test_masked_nan_has_no_effect(make):
    seen = X != 3

    def masked(x, y):
        slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
        with pyro.plate("data", len(x)), poutine.mask(mask=seen):
            pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)

    holed = fit(masked, make(masked), X.where(seen, torch.nan), Y.where(seen, torch.nan))
    clean = fit(masked, make(masked), X, Y)
    np.testing.assert_allclose(holed.losses, clean.losses, rtol=1e-5)


def test_obs_mask_imputes_and_the_loss_is_bounded():
    y = torch.tensor([1.0, torch.nan, 3.0])

    def partly_seen(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 10.0))
        with pyro.plate("data", 3):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y, obs_mask=~y.isnan())

    result = fit(partly_seen, None, y, steps=400)
    marginal = dist.MultivariateNormal(torch.zeros(2), torch.eye(2) + 100)
    assert result.losses[-100:].mean() > -marginal.log_prob(y[::2]) - 0.3
    imputed = result.sample(draws=200, seed=0).posterior["y"].values[0]
    assert (imputed[:, 0] == 1).all() and imputed[:, 1].mean() == pytest.approx(2.0, abs=0.4)


@pytest.mark.parametrize("convert", [torch.Tensor.long, torch.Tensor.double, torch.Tensor.numpy])
def test_any_dtype_gives_the_result_of_clean_floats(convert):
    def linear(x, y):
        w = pyro.sample("w", dist.Normal(torch.zeros(1), 1.0).to_event(1))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(x[:, None] @ w, 1.0), obs=y)
            pyro.sample("v", dist.Normal(x, 1.5), obs=y)

    for options in ({}, {"batch_size": 4}):
        clean = fit(linear, None, X, Y, **options).losses
        other = fit(linear, None, convert(X), convert(Y), **options).losses
        np.testing.assert_allclose(other, clean, rtol=1e-5)


def test_the_fit_computes_in_the_dtype_of_the_parameters():
    def precise(x, y):
        w = pyro.param("w", torch.zeros(1, dtype=torch.float64))
        pyro.sample("y", dist.Normal(x[:, None] @ w, 1.0).to_event(1), obs=y)

    y = np.full(8, 1e4 + 1e-5)
    first = fit(precise, None, X, y).losses[0]
    assert first == pytest.approx((y @ y + 8 * np.log(2 * np.pi)) / 2, rel=1e-13)
    assert torch.get_default_dtype() == torch.float32


def test_torch_tensor_of_latents_keeps_its_gradient():
    def line(build, x, y):
        weights = build([pyro.sample(name, dist.Normal(0.0, 10.0)) for name in "ab"])
        pyro.sample("y", dist.Normal(weights[0] + weights[1] * x, 1.0).to_event(1), obs=y)

    cut = fit(partial(line, lambda parts: torch.tensor(parts)), None, X, Y)
    np.testing.assert_allclose(cut.losses, fit(partial(line, torch.stack), None, X, Y).losses)


def test_prediction_uses_the_learned_parameters():
    def learned(x, y=None):
        with pyro.plate("data", len(x)):
            mean = pyro.param("slope", torch.tensor(0.0)) * x + pyro.sample(
                "e", dist.Normal(0, 0.01)
            )
            pyro.sample("y", dist.Normal(mean, 0.1), obs=y)

    posterior = fit(learned, None, X, 2 * X, steps=200).sample(draws=50)
    predicted = inference.predict(learned, posterior, X, 2 * X, seed=0)
    y = getattr(predicted, "posterior_predictive", predicted)["y"]
    assert np.sqrt(np.mean((np.asarray(y) - 2 * X.numpy()) ** 2)) == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize(
    ("weight", "cause"),
    [
        (lambda p: -p.sqrt(), "log-probability of nan"),
        (lambda p: torch.where(p > 0, -p.sqrt(), -p), "gradient that is not finite"),
    ],
)
def test_nan_stops_names_the_site_and_keeps_finite_parameters(weight, cause):
    def slides():
        pyro.factor("slide", weight(pyro.param("p", torch.tensor(1.0))))

    with pytest.raises(ModelError, match=f"site 'slide' of the model has a {cause}") as caught:
        fit(slides, None, steps=100, lr=0.1)
    kept = caught.value.fit
    assert 0 < kept.params["p"] < 0.2
    assert kept.losses[-1] == pytest.approx(kept.params["p"].sqrt().item())
