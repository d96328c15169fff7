import asyncio
import subprocess
import sys
import warnings

import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import inference
from inference.mcmc import FallbackWarning
from inference.program import isolated_params
from tests.mcmc.models import (
    SIGMA,
    Y,
    assert_mean,
    assert_same_draws,
    normal_mean,
    sample,
    schools,
    uncompilable,
)


@pytest.fixture(scope="module")
def post():
    return sample(schools, SIGMA, Y, coords={"school": list("ABCDEFGH")})


def test_eight_schools_matches_quadrature(post):
    mu, tau = np.meshgrid(np.linspace(-25, 35, 400), np.linspace(0.02, 80, 2000))
    weights = stats.norm.pdf(mu, 0, 5) * stats.cauchy.pdf(tau, 0, 5)
    weights *= stats.norm.pdf(Y, mu[..., None], np.hypot(SIGMA, tau[..., None])).prod(-1)
    assert_mean(post.posterior["mu"], np.average(mu, weights=weights))
    assert_mean(post.posterior["tau"], np.average(tau, weights=weights))


def test_the_result_is_complete_for_arviz(post, tmp_path):
    assert post.posterior["theta"].dims == ("chain", "draw", "school")
    assert post.posterior["theta"].sel(school="C").shape == (4, 1000)
    assert post.posterior.attrs["backend"] == "native"
    assert not post.posterior.attrs["partial"]
    np.testing.assert_array_equal(post.observed_data["y"], Y)
    expected = stats.norm.logpdf(Y, post.posterior["theta"], SIGMA)
    np.testing.assert_allclose(post.log_likelihood["y"], expected)
    statistics = post.sample_stats
    assert statistics["diverging"].dtype == bool
    assert (statistics["n_steps"] >= 2 ** statistics["tree_depth"] - 1).all()
    assert (statistics["energy"] > -statistics["lp"]).all()
    assert (az.bfmi(post) > 0.5).all()
    post.to_netcdf(tmp_path / "post.nc")
    assert_same_draws(post, az.from_netcdf(tmp_path / "post.nc"))


def test_draws_depend_on_the_seed_and_not_on_the_cores(post):
    assert_same_draws(post, sample(schools, SIGMA, Y, cores=1))
    assert_same_draws(post, sample(schools, SIGMA, Y, cores=4))
    other = sample(schools, SIGMA, Y, seed=1)
    assert not np.isin(other.posterior["mu"], post.posterior["mu"]).any()
    assert not np.isin(post.posterior["mu"][0], post.posterior["mu"][1:]).any()


def test_without_a_seed_torchs_generator_decides():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        first, second = (sample(normal_mean, Y, seed=None) for _ in range(2))
        torch.manual_seed(0)
        assert_same_draws(first, sample(normal_mean, Y, seed=None))
    assert first.posterior.attrs["seed"] != second.posterior.attrs["seed"]


def test_chains_run_a_model_from_a_notebook_cell():
    """A cell runs inside an event loop, and what it defines has no source file or importer."""
    cell = {"__name__": "__main__", "pyro": pyro}
    exec("def model(): pyro.sample('z', pyro.distributions.Normal(3.0, 1.0))", cell)

    async def run_cell():
        return sample(cell["model"], cores=2)

    assert_mean(asyncio.run(run_cell()).posterior["z"], 3.0)


def test_global_state_is_left_alone():
    before = torch.get_rng_state(), torch.get_default_dtype(), set(pyro.get_param_store())
    sample(schools, SIGMA, Y)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (torch.get_default_dtype(), set(pyro.get_param_store()))


def test_keep_and_log_likelihood_choose_what_is_stored(post):
    small = sample(schools, SIGMA, Y, keep=["theta"], log_likelihood=False)
    assert list(small.posterior.data_vars) == ["theta"]
    assert not hasattr(small, "log_likelihood")
    np.testing.assert_array_equal(small.posterior["theta"], post.posterior["theta"])


def test_a_large_log_likelihood_is_stored_only_on_request():
    y = np.random.default_rng(0).normal(size=2600)
    assert not hasattr(sample(normal_mean, y), "log_likelihood")
    post = sample(normal_mean, y, log_likelihood=True)
    expected = stats.norm.logpdf(y, post.posterior["mu"].values[:, ::100, None])
    np.testing.assert_allclose(post.log_likelihood["y"][:, ::100], expected)


def test_keywords_reach_the_model_and_the_bar_completes(capsys):
    post = sample(normal_mean, kwargs={"y": Y}, progress=True)
    assert_mean(post.posterior["mu"], Y.sum() / 9)
    assert "8000/8000" in capsys.readouterr().err


def test_an_uncompilable_model_runs_on_torch_after_one_warning():
    # Holding Pyro's lock, as `fit.scope()` does, must not block the chains.
    with warnings.catch_warnings(record=True) as caught, isolated_params():
        warnings.simplefilter("always")
        post = sample(uncompilable, draws=200, warmup=60, chains=2)
    (warning,) = [w for w in caught if w.category is FallbackWarning]
    assert "models.py" in str(warning.message)
    assert warning.filename.endswith("models.py")
    assert post.posterior.attrs["backend"] == "torch"
    assert_mean(post.posterior["mu"], 1.0)
    assert_mean((post.posterior["mu"] - 1) ** 2, 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draws": 0}, "draws must be an integer"),
        ({"draws": 1e3}, "draws must be an integer"),
        ({"warmup": -1}, "warmup must be an integer"),
        ({"chains": 0}, "chains must be an integer"),
        ({"cores": 0}, "cores must be an integer"),
        ({"seed": -1}, "seed must be an integer"),
        ({"max_depth": 31}, "max_depth must be an integer from 1 to 30"),
        ({"target_accept": 80}, "between 0 and 1"),
        ({"log_likelihood": "yes"}, "log_likelihood must be"),
        ({"keep": ["thetta"]}, "Did you mean 'theta'"),
        ({"keep": []}, "keep is empty"),
        ({"init": {"tua": 1.0}}, "Did you mean 'tau'"),
        ({"init": {"tau": -1.0}}, "'tau' is not inside its support"),
        ({"init": [{"tau": 1.0}]}, "1 dicts, but there are 4 chains"),
        ({"init": 0.5}, "init must be a dict"),
        ({"coords": {"school": [1, 2]}}, "2 labels"),
        ({"draws": 10**11}, "GB"),
        ({"checkpoint": "no/such/folder/run"}, "Cannot write"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        sample(schools, SIGMA, Y, **options)


def test_a_model_without_latents_is_refused():
    with pytest.raises(inference.ModelError, match="no latent site"):
        sample(lambda: pyro.sample("y", dist.Normal(0.0, 1.0), obs=torch.tensor(1.0)))


def test_importing_sample_loads_neither_numba_nor_arviz():
    code = "import sys; from inference import sample; print({'numba', 'arviz'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_no_data_gives_the_prior():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(3.0, 1.0))
        pyro.sample("y", dist.Normal(mean, 1.0).expand(y.shape).to_event(1), obs=y)

    post = inference.sample(model, torch.zeros(0), seed=0, progress=False)
    assert post.posterior["mean"].mean() == pytest.approx(3.0, abs=5 / 1000**0.5)
