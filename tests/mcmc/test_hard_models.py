"""Models on which a sampler can be silently wrong, fail to start, or mix badly."""

import gc
import warnings

import numpy as np
import psutil
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import inference
from inference.mcmc import ConvergenceWarning
from tests.mcmc.models import SIGMA, Y, assert_mean, correlated, normal_mean, sample, schools


def the_warning(model, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        post = inference.sample(model, *args, seed=0, progress=False, **options)
    (warning,) = [w for w in caught if w.category is ConvergenceWarning]
    assert warning.filename == __file__
    return post, str(warning.message)


def test_a_poisson_regression_on_huge_covariates_starts():
    x = np.linspace(-5e4, 5e4, 200)
    y = np.random.default_rng(0).poisson(np.exp(x / 5e4))

    def model(x, y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Poisson((w * x).exp()), obs=y)

    grid = np.linspace(0, 2, 2001)
    weights = np.exp(stats.poisson.logpmf(y, np.exp(grid[:, None] * x / 5e4)).sum(1))
    assert_mean(sample(model, x, y).posterior["w"].values * 5e4, np.average(grid, weights=weights))


def test_a_support_that_depends_on_another_latent():
    def model():
        a = pyro.sample("a", dist.Uniform(1.0, 5.0))
        pyro.sample("b", dist.Uniform(0.0, a))

    assert_mean(sample(model).posterior["b"], 1.5)


@pytest.mark.parametrize("threshold", [0.0, 2.1], ids=["both compiled", "one left to torch"])
def test_a_python_branch_on_a_latent(threshold):
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("bonus", x - threshold if x > threshold else 0 * x)

    post = sample(model)
    above = np.exp(0.5 - threshold) * stats.norm.sf(threshold - 1)
    assert post.posterior.attrs["backend"] == "native"
    assert_mean(post.posterior["x"] > threshold, above / (above + stats.norm.cdf(threshold)))


def test_noise_outside_any_site_is_refused():
    def model():
        w = pyro.sample("w", dist.Normal(torch.zeros(20), 1.0).to_event(1))
        mean = torch.nn.functional.dropout(w, 0.5).sum()
        pyro.sample("y", dist.Normal(mean, 1.0), obs=torch.tensor(1.0))

    with pytest.raises(inference.ModelError, match="noise"):
        sample(model)


def test_a_failed_cholesky_factorisation_is_a_counted_divergence():
    def model():
        rho = pyro.sample("rho", dist.Normal(0.0, 1.0))
        covariance = torch.eye(2) + rho * (1 - torch.eye(2))
        pyro.factor("unit", 0 * torch.linalg.cholesky(covariance).sum())

    post, message = the_warning(model)
    assert f"{int(post.sample_stats['diverging'].sum())} of 4000 transitions diverged" in message
    assert abs(post.posterior["rho"]).max() < 1
    assert_mean(post.posterior["rho"] ** 2, stats.truncnorm.var(-1, 1))


def two_modes():
    pyro.sample("calm", dist.Normal(0.0, 1.0))
    x = pyro.sample("x", dist.Normal(torch.zeros(3), 10.0).to_event(1))
    pyro.sample("y", dist.Normal(x[1] ** 2, 0.1), obs=torch.tensor(25.0))


@pytest.mark.parametrize("keep", [None, ["calm"]])
def test_chains_in_different_modes_give_one_warning_naming_the_site(keep):
    init = [{"x": sign * 5.0} for sign in (1, -1, 1, -1)]
    _, message = the_warning(two_modes, init=init, keep=keep)
    assert "R-hat is above 1.01 for x[1]" in message
    assert "effective sample size is below 400 for x[1]" in message
    assert "calm" not in message


def test_a_funnel_reports_divergences():
    def funnel():
        v = pyro.sample("v", dist.Normal(0.0, 3.0))
        pyro.sample("x", dist.Normal(torch.zeros(9), (v / 2).exp()).to_event(1))

    post, message = the_warning(funnel)
    assert post.sample_stats["diverging"].any()
    assert "diverged" in message and "non-centred" in message


def test_the_depth_limit_is_reported():
    post, message = the_warning(schools, SIGMA, Y, max_depth=1)
    assert post.sample_stats["n_steps"].max() == 1
    assert "Raise max_depth" in message


def test_a_well_behaved_model_gives_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", ConvergenceWarning)
        post = inference.sample(correlated, seed=0, progress=False)
    assert set(post.posterior.attrs["metric"].split(", ")) <= {"dense", "low-rank"}
    assert post.sample_stats["n_steps"].mean() < 8


def test_starting_values_are_on_the_natural_scale_and_per_chain():
    def model():
        # So narrow that no untuned step is accepted, and each chain stays where it started.
        pyro.sample("scale", dist.LogNormal(0.0, 1.0))
        pyro.sample("pin", dist.Normal(0.0, 1e-9))

    options = {"warmup": 0, "draws": 1, "chains": 2}
    shared = sample(model, init={"scale": 2, "pin": 0}, **options)
    np.testing.assert_allclose(shared.posterior["scale"], [[2], [2]])
    each = sample(model, init=[{"scale": 2, "pin": 0}, {"scale": 3, "pin": 0}], **options)
    np.testing.assert_allclose(each.posterior["scale"], [[2], [3]])


def test_data_far_from_zero_starts_from_the_prior():
    def model():
        centre = pyro.sample("centre", dist.Normal(1e5, 10.0))
        pyro.sample("y", dist.Uniform(centre - 50, centre + 50), obs=torch.tensor(1e5))

    assert_mean(sample(model).posterior["centre"], 1e5)


def test_when_no_start_is_found_the_site_is_named():
    def model():
        centre = pyro.sample("centre", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Uniform(centre - 1, centre + 1), obs=torch.tensor(1e5))

    with pytest.raises(inference.ModelError, match="'y'"):
        sample(model)


@pytest.mark.parametrize("rows", [300, 30_000])
def test_a_regression_on_unscaled_data_finds_least_squares(rows):
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(rows), rng.normal(size=(rows, 3)) * [1, 1e3, 1e-2] + [0, 5e3, 0]]
    y = x @ [1e5, 3, 2, 1] + 50 * rng.normal(size=rows)

    def model(x, y):
        w = pyro.sample("w", dist.Normal(torch.zeros(4), 1e8).to_event(1))
        scale = pyro.sample("scale", dist.HalfCauchy(10.0))
        pyro.sample("y", dist.Normal(x @ w, scale).to_event(1), obs=y)

    post = sample(model, x, y)
    for index, expected in enumerate(np.linalg.lstsq(x, y)[0]):
        assert_mean(post.posterior["w"][..., index], expected)


def test_a_start_that_overflows_is_passed_over():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 200, 100)
    y = rng.poisson(np.exp(0.02 * x))

    def model(x, y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Poisson((w * x).exp()).to_event(1), obs=y)

    grid = np.linspace(0.019, 0.021, 1000)
    weights = stats.poisson.pmf(y, np.exp(grid[:, None] * x)).prod(axis=1)
    assert_mean(sample(model, x, y, chains=8).posterior["w"], np.average(grid, weights=weights))


def test_discrete_latents_are_summed_out_and_drawn_again():
    def model(y):
        weight = pyro.sample("weight", dist.Beta(1.0, 1.0))
        with pyro.plate("data", len(y)):
            z = pyro.sample("z", dist.Bernoulli(weight))
            pyro.sample("y", dist.Normal(2 * z, 1.0), obs=y)

    y = np.array([-1.0, 0.8, 3.0])
    post = sample(model, y)
    grid = np.linspace(0, 1, 2001)[:, None]
    on, off = grid * stats.norm.pdf(y, 2), (1 - grid) * stats.norm.pdf(y)
    expected = np.average(on / (on + off), axis=0, weights=(on + off).prod(axis=1))
    assert post.posterior["z"].dims == ("chain", "draw", "data")
    for index in range(3):
        assert_mean(post.posterior["z"][..., index], expected[index])


def test_a_model_of_discrete_latents_alone():
    def model():
        ill = pyro.sample("ill", dist.Bernoulli(0.1))
        pyro.sample("test", dist.Bernoulli(0.2 + 0.7 * ill), obs=torch.tensor(1.0))

    assert_mean(sample(model).posterior["ill"], 0.09 / (0.09 + 0.18))


def test_edited_data_and_closures_are_never_stale():
    y, prior = torch.zeros(3), {"mean": 0.0}

    def model():
        mu = pyro.sample("mu", dist.Normal(prior["mean"], 1.0))
        pyro.sample("y", dist.Normal(mu, 1.0).expand([3]).to_event(1), obs=y)

    assert_mean(sample(model).posterior["mu"], 0.0)
    y += 4
    assert_mean(sample(model).posterior["mu"], 3.0)
    prior["mean"] = 8.0
    assert_mean(sample(model).posterior["mu"], 5.0)


def test_memory_is_flat_over_refits():
    def resident_after(refits):
        for seed in range(refits):
            sample(normal_mean, np.random.default_rng(seed).normal(size=20_000), seed=seed)
        gc.collect()
        return psutil.Process().memory_info().rss

    before = resident_after(10)
    # Keeping each refit's data alone would take 6.4 MB.
    assert resident_after(40) - before < 5e6
