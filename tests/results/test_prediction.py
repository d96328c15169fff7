import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from scipy import stats

import inference
from inference.program import ModelError, Potential
from inference.results import (
    check_memory,
    log_likelihood,
    predict,
    prior_predictive,
    stored_params,
    to_arviz,
)

X = np.array([0.0, 1.0, 2.0, 3.0])
GROUP = np.array([0, 1, 2, 2])
RNG = np.random.default_rng(0)
DRAWS = {
    "slope": RNG.normal(2.0, 0.1, (2, 500)),
    "effect": RNG.normal([10.0, 20.0, 30.0], 0.1, (2, 500, 3)),
}
MEAN = DRAWS["slope"][..., None] * X + DRAWS["effect"][..., GROUP]


def model(x, group, y=None, mask=True):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    pyro.factor("penalty", -slope.abs())
    with pyro.plate("group", int(group.max()) + 1):
        effect = pyro.sample("effect", dist.Normal(0.0, 5.0))
    with pyro.plate("data", len(x)), poutine.mask(mask=mask):
        mean = pyro.deterministic("mean", slope * x + effect[group])
        pyro.sample("y", dist.Normal(mean, 0.5), obs=y)


@pytest.fixture(scope="module")
def post():
    sites = Potential(model, (X, GROUP, X)).sites
    groups = {"posterior": DRAWS | {"mean": 0 * MEAN}, "observed_data": {"y": X}}
    return to_arviz(groups, sites, coords={"group": list("abc"), "data": list("wxyz")})


def assert_standard_normal(values):
    assert stats.kstest(np.ravel(values), "norm").pvalue > 1e-3


@pytest.mark.parametrize("y", [None, X, np.full(4, np.nan), np.zeros(7)])
def test_observed_sites_are_redrawn_and_deterministic_ones_recomputed(post, y):
    predicted = predict(model, post, X, GROUP, y, seed=0).posterior_predictive
    assert predicted["y"].dims == predicted["mean"].dims == ("chain", "draw", "data")
    np.testing.assert_allclose(predicted["mean"], MEAN)
    assert_standard_normal((predicted["y"] - MEAN) / 0.5)


def test_seed_repeats_and_labels_carry_over(post):
    first, second = (predict(model, post, X, GROUP, X, seed=3, keep=["y"]) for _ in range(2))
    assert first.posterior_predictive.equals(second.posterior_predictive)
    assert list(first.posterior_predictive.data_vars) == ["y"]
    assert first.posterior_predictive["data"].values.tolist() == list("wxyz")


def test_new_groups_get_fresh_effects(post):
    predicted = predict(model, post, X, GROUP, resample=["effect"], seed=0).posterior_predictive
    assert_standard_normal(predicted["effect"] / 5)
    with pytest.raises(ModelError, match=r"\(4,\) with these arguments.*resample=\['effect'\]"):
        predict(model, post, X, np.arange(4))
    with pytest.raises(ModelError, match="Did you mean 'effect'"):
        predict(model, post, X, GROUP, resample=["efect"])
    with pytest.raises(ModelError, match="Did you mean 'mean'"):
        predict(model, post, X, GROUP, keep=["maen"])


def test_missing_latent_and_bad_input_are_refused(post):
    partial = to_arviz({"posterior": {"effect": DRAWS["effect"]}})
    with pytest.raises(ModelError, match="no draws of the latent site 'slope'"):
        predict(model, partial, X, GROUP, X)
    with pytest.raises(ModelError, match="must be an ArviZ result"):
        predict(model, DRAWS, X, GROUP)
    with pytest.raises(ModelError, match=r"shape \(4, 1\)"):
        predict(model, post, X, GROUP, X[:, None])
    with pytest.raises(ModelError, match=r"nan in argument 1 at index \[1\]"):
        predict(model, post, np.where(X == 1, np.nan, X), GROUP)
    with pytest.raises(ModelError, match="no data to score"):
        log_likelihood(model, post, X, GROUP)


def test_conditioned_latent_stays_fixed(post):
    fixed = pyro.condition(model, {"slope": 0.0})
    predicted = predict(fixed, post, X, GROUP).posterior_predictive
    np.testing.assert_allclose(predicted["mean"], DRAWS["effect"][..., GROUP])
    prior = prior_predictive(fixed, X, GROUP, draws=5).prior
    np.testing.assert_allclose(prior["mean"], prior["effect"].values[..., GROUP])


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_log_likelihood_leaves_out_factors_and_masked_entries(post):
    y, keep = MEAN.mean((0, 1)), X != 1
    result = log_likelihood(model, post, X, GROUP, y)
    assert list(result.log_likelihood.data_vars) == ["y"]
    expected = stats.norm.logpdf(y, MEAN, 0.5)
    np.testing.assert_allclose(result.log_likelihood["y"], expected)
    assert az.loo(result).n_data_points == 4
    args = np.where(keep, X, np.nan), GROUP, np.where(keep, y, np.nan), keep
    masked = log_likelihood(model, post, *args)
    np.testing.assert_allclose(masked.log_likelihood["y"], expected[..., keep])
    predicted = predict(model, post, *args).posterior_predictive
    for name in ("y", "mean"):
        assert (np.isnan(predicted[name].values) == ~keep).all()


def test_keywords_reach_the_model(post):
    keywords = {"group": GROUP[::-1].copy(), "x": X + 1}
    predicted = predict(model, post, kwargs=keywords).posterior_predictive
    prior = prior_predictive(model, kwargs=keywords, draws=5).prior
    for found, draws in ((predicted, post.posterior), (prior, prior)):
        slope, effect = draws["slope"].values, draws["effect"].values
        expected = slope[..., None] * (X + 1) + effect[..., GROUP[::-1]]
        np.testing.assert_allclose(found["mean"], expected)


def test_log_likelihood_averages_to_the_marginal_over_resampled_effects(post):
    y = 2 * X + [0, 3, -3, 6]
    result = log_likelihood(model, post, X, GROUP, y, resample=["effect"], seed=0)
    assert "effect" not in result.posterior
    marginal = stats.norm.pdf(y, DRAWS["slope"][..., None] * X, np.hypot(5, 0.5))
    errors = (np.exp(result.log_likelihood["y"].values) - marginal).reshape(-1, len(X))
    assert (abs(errors.mean(0)) < 4.5 * stats.sem(errors)).all()


def test_log_likelihood_keeps_the_named_sites(post):
    def twice(x, group, y):
        model(x, group, y)
        pyro.sample("other", dist.Normal(0.0, 1.0), obs=y[0])

    kept = log_likelihood(twice, post, X, GROUP, X, keep=["y"]).log_likelihood
    assert list(kept.data_vars) == ["y"]
    np.testing.assert_allclose(kept["y"], stats.norm.logpdf(X, MEAN, 0.5))
    with pytest.raises(ModelError, match="Did you mean 'other'"):
        log_likelihood(twice, post, X, GROUP, X, keep=["othre"])


def test_learned_parameters_travel_with_a_saved_result(tmp_path):
    net = torch.nn.Linear(1, 1, bias=False)
    weight = net.weight.detach().clone()

    def learned(x, y=None):
        pyro.module("net", net)
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        mean = pyro.param("a/b", torch.tensor(0.0)) + net(x[:, None])[:, 0]
        pyro.sample("y", dist.Normal(mean, noise).to_event(1), obs=y)

    groups = {"posterior": {"noise": np.full((1, 9), 1e-6)}, "observed_data": {"y": X}}
    params = {"a/b": torch.tensor(5.0), "net$$$weight": torch.tensor([[2.0]])}
    to_arviz(groups, params=params, attrs={"partial": False}).to_netcdf(str(tmp_path / "fit.nc"))
    loaded = az.from_netcdf(str(tmp_path / "fit.nc"))
    torch.testing.assert_close(stored_params(loaded), params)
    predicted = predict(learned, loaded, X).posterior_predictive["y"]
    np.testing.assert_allclose(predicted[0, 3], 5 + 2 * X, atol=1e-4)
    assert torch.equal(net.weight, weight)
    assert "a/b" not in pyro.get_param_store()
    with pytest.raises(ModelError, match="learned parameter 'a/b'"):
        predict(learned, to_arviz(groups), X)


def test_prediction_uses_eval_mode_and_changes_no_buffer():
    net = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Dropout(0.5))

    def network(x):
        pyro.deterministic("out", pyro.sample("a", dist.Normal(0.0, 1.0)) * net(x[:, None])[:, 0])

    post = to_arviz({"posterior": {"a": np.ones((1, 3), np.float32)}})
    predicted = predict(network, post, X).posterior_predictive["out"]
    np.testing.assert_allclose(predicted[0], np.tile(X, (3, 1)), atol=1e-4)
    assert net[0].running_mean == 0
    assert all(module.training for module in net.modules())


PRIORS = {
    "normal": (lambda: dist.Normal(1.0, 2.0), stats.norm(1, 2)),
    "half Cauchy": (lambda: dist.HalfCauchy(2.0), stats.halfcauchy(0, 2)),
    "log-normal": (lambda: dist.LogNormal(0.0, 1.0), stats.lognorm(1)),
    "exponential": (lambda: dist.Exponential(2.0), stats.expon(0, 0.5)),
    "gamma": (lambda: dist.Gamma(2.0, 1.0), stats.gamma(2)),
    "beta": (lambda: dist.Beta(2.0, 5.0), stats.beta(2, 5)),
    "uniform": (lambda: dist.Uniform(0.0, 2.0), stats.uniform(0, 2)),
    "Student": (lambda: dist.StudentT(4.0), stats.t(4)),
    "Laplace": (lambda: dist.Laplace(0.0, 1.0), stats.laplace()),
}


@pytest.mark.parametrize("prior", PRIORS)
def test_prior_draws_are_independent_and_need_few_runs(prior):
    make, reference = PRIORS[prior]
    runs = []

    def counted(y):
        runs.append(1)
        pyro.sample("x", make())
        pyro.sample("y", make(), obs=y)

    result = prior_predictive(counted, np.ones(2), draws=2000, seed=0)
    y = result.prior_predictive["y"].values
    assert y.shape == (1, 2000, 2)
    assert len(np.unique(y)) == y.size
    assert stats.kstest(np.append(result.prior["x"], y), reference.cdf).pvalue > 1e-3
    assert len(runs) < 10


def test_discrete_draws_feed_later_sites():
    runs = []

    def mixture(labels):
        runs.append(1)
        weights = pyro.sample("weights", dist.Dirichlet(torch.tensor([1.0, 3.0])))
        with pyro.plate("data", len(labels)):
            z = pyro.sample("z", dist.Categorical(weights), obs=labels)
            count = pyro.sample("count", dist.Poisson(torch.tensor([1.0, 9.0])[z]))
            pyro.sample("hits", dist.Binomial(count, 0.5))
            pyro.sample("flag", dist.Bernoulli(0.25))

    prior = prior_predictive(mixture, np.zeros(1, int), draws=4000, seed=0).prior
    for name, mean in {"count": 7.0, "hits": 3.5, "flag": 0.25}.items():
        error = prior[name].std().item() / np.sqrt(4000)
        assert prior[name].mean().item() == pytest.approx(mean, abs=4 * error)
    assert len(runs) < 10


def test_branches_and_outside_noise_fall_back_to_a_loop():
    def branching():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.deterministic("size", x if x > 0 else -x)

    prior = prior_predictive(branching, draws=30).prior
    np.testing.assert_array_equal(prior["size"], abs(prior["x"]))

    def noisy():
        pyro.sample("x", dist.Normal(np.random.normal(), 1e-9))

    assert_standard_normal(prior_predictive(noisy, draws=200, seed=0).prior["x"])


def test_improper_prior_and_random_subsample_are_refused():
    flat = dist.ImproperUniform(dist.constraints.real, (), ())
    with pytest.raises(ModelError, match="'x' cannot be drawn"):
        prior_predictive(lambda: pyro.sample("x", flat))

    def subsampled():
        with pyro.plate("data", 10, subsample_size=3):
            pyro.sample("z", dist.Normal(0.0, 1.0))

    with pytest.raises(ModelError, match="3 of its 10 rows"):
        prior_predictive(subsampled)


def test_result_too_large_is_refused_at_once():
    with pytest.raises(ModelError, match=r"would take 80,000\.0 GB.*'big'.*keep"):
        check_memory({"big": (10**7,), "small": ()}, 10**6)
    with pytest.raises(ModelError, match="would take"):
        prior_predictive(model, X, GROUP, draws=10**13)


def test_axes_are_named_and_labels_checked(post):
    assert post.posterior["effect"].sel(group="b").shape == (2, 500)
    sites = Potential(model, (X, GROUP, X)).sites
    renamed = to_arviz({"posterior": DRAWS}, sites, dims={"effect": ["county"]})
    assert renamed.posterior["effect"].dims == ("chain", "draw", "county")
    with pytest.raises(ModelError, match="Did you mean 'group'"):
        to_arviz({"posterior": DRAWS}, sites, coords={"groups": list("abc")})
    with pytest.raises(ModelError, match="2 labels for 'group'"):
        to_arviz({"posterior": DRAWS}, sites, coords={"group": list("ab")})
    clash = to_arviz({"posterior": DRAWS}, sites, dims={"effect": ["slope"]})
    assert set(clash.posterior.data_vars) == {"slope", "effect"}


def test_hidden_markov_distribution_is_redrawn_at_the_length_of_its_data():
    def walk(y):
        step, one = dist.Normal(torch.zeros(1), 1.0).to_event(1), torch.eye(1)
        pyro.sample("y", dist.GaussianHMM(step, one, step, one, step), obs=y)

    y = prior_predictive(walk, np.zeros((4, 1)), draws=200, seed=0).prior_predictive["y"]
    assert y.shape == (1, 200, 4, 1)
    assert_standard_normal(y[0, :, -1] / np.sqrt(1 + 4 + 1))


def test_an_mcmc_result_carries_the_weights_it_was_drawn_with():
    layer = torch.nn.Linear(1, 1)

    def model(x, y=None):
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(pyro.module("layer", layer)(x)[:, 0], noise), obs=y)

    data = torch.linspace(-1, 1, 9)[:, None], torch.linspace(0, 1, 9)
    post = inference.sample(model, *data, seed=0, progress=False)
    with torch.no_grad():
        layer.bias += 50
    scores = inference.log_likelihood(model, post, *data).log_likelihood["y"]
    np.testing.assert_allclose(scores, post.log_likelihood["y"], rtol=1e-5, atol=1e-5)
