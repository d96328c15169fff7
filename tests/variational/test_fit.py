import subprocess
import sys
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, RenyiELBO, Trace_ELBO
from pyro.infer import autoguide as auto
from torch import nn
from torch.distributions import constraints

import inference
from inference import ModelError

fit = partial(inference.fit, progress=False, seed=0)

generator = torch.Generator().manual_seed(0)
X = torch.randn(100, generator=generator)
Y = 2 * X + torch.randn(100, generator=generator)
PRECISION = 1 + (X @ X).item()
MEAN, SD = (X @ Y).item() / PRECISION, PRECISION**-0.5


def model(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0))
    pyro.deterministic("double", 2 * w)
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(w * x, 1.0), obs=y)


def guide(x, y=None):
    scale = pyro.param("scale", torch.tensor(0.2), constraint=constraints.positive)
    pyro.sample("w", dist.Normal(pyro.param("loc", torch.tensor(0.0)), scale))


def test_stops_by_itself_at_the_exact_posterior():
    result = fit(model, guide, X, Y)
    assert len(result.losses) < 5000
    assert result.params["loc"].item() == pytest.approx(MEAN, abs=0.2 * SD)
    assert result.params["scale"].item() == pytest.approx(SD, rel=0.15)
    evidence = dist.MultivariateNormal(torch.zeros(100), torch.eye(100) + torch.outer(X, X))
    assert result.losses[-300:].mean() == pytest.approx(-evidence.log_prob(Y).item(), abs=0.2)
    posterior = result.sample(X, Y, draws=50, seed=0).posterior
    assert posterior["w"].shape == (1, 50)
    np.testing.assert_allclose(posterior["double"], 2 * posterior["w"])
    with result.scope():
        assert pyro.param("loc").item() == result.params["loc"].item()
        assert Predictive(model, guide=guide, num_samples=2)(X)["y"].shape == (2, 100)


def test_automatic_guide_learns_correlation_far_from_the_start():
    x = 1 + 0.5 * X
    y = 1e4 + x + Y - 2 * X

    def line(x, y):
        a, b = (pyro.sample(name, dist.Normal(0.0, 1e5)) for name in "ab")
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(a + b * x, 1.0), obs=y)

    design = np.c_[np.ones(100), x]
    covariance = np.linalg.inv(design.T @ design)
    mean, sd = covariance @ design.T @ y.numpy(), np.sqrt(np.diag(covariance))
    posterior = fit(line, None, x, y).sample(draws=300, seed=0).posterior
    draws = np.r_[posterior["a"], posterior["b"]].astype(float)
    assert (abs(draws.mean(1) - mean) < 0.4 * sd).all()
    np.testing.assert_allclose(draws.std(1), sd, rtol=0.25)


def test_automatic_guide_follows_a_narrow_ridge():
    x = 50 + 5 * X

    def line(x, y):
        a, b = (pyro.sample(name, dist.Normal(0.0, 1e3)) for name in "ab")
        pyro.sample("y", dist.Normal(a + b * x, 1.0).to_event(1), obs=y)

    design = np.c_[np.ones(100), x]
    covariance = np.linalg.inv(design.T @ design)
    a = fit(line, None, x, Y, steps=1200).sample(draws=300, seed=0).posterior["a"]
    sd = np.sqrt(covariance[0, 0])
    assert float(a.mean()) == pytest.approx((covariance @ design.T @ Y.numpy())[0], abs=0.4 * sd)
    assert float(a.std()) == pytest.approx(sd, rel=0.25)


def guide_list(model):
    guides = auto.AutoGuideList(model)
    guides.append(auto.AutoNormal(poutine.block(model, expose=["w"])))
    guides.append(auto.AutoDelta(poutine.block(model, hide=["w"])))
    return guides


def combined(model):
    blocked = (poutine.block(model, expose=[name]) for name in ("w", "sigma"))
    return inference.combine_guides(*map(auto.AutoDiagonalNormal, blocked))


def noisy_model(x, y):
    w = pyro.sample("w", dist.Normal(0.0, 1.0))
    sigma = pyro.sample("sigma", dist.LogNormal(0.0, 0.1))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(w * x, sigma), obs=y)


@pytest.mark.parametrize(
    "make",
    [
        auto.AutoNormal,
        auto.AutoDelta,
        auto.AutoDiagonalNormal,
        auto.AutoMultivariateNormal,
        auto.AutoLowRankMultivariateNormal,
        auto.AutoLaplaceApproximation,
        partial(auto.AutoIAFNormal, hidden_dim=[4]),
        auto.AutoStructured,
        auto.AutoGaussian,
        auto.AutoNormalMessenger,
        auto.AutoHierarchicalNormalMessenger,
        auto.AutoRegressiveMessenger,
        guide_list,
        combined,
        lambda model: None,
    ],
)
def test_every_autoguide_trains_in_batches_and_loads_unprimed(make, tmp_path):
    result = fit(noisy_model, make(noisy_model), X, Y, steps=1500, batch_size=50)
    draws = result.sample(X, Y, draws=20, seed=1).posterior
    assert float(draws["w"].mean()) == pytest.approx(MEAN, abs=0.3)
    result.save(tmp_path / "fit")
    loaded = inference.load(tmp_path / "fit", noisy_model, make(noisy_model))
    np.testing.assert_array_equal(loaded.losses, result.losses)
    again = loaded.sample(X, Y, draws=20, seed=1).posterior
    np.testing.assert_allclose(again["w"], draws["w"], rtol=1e-5)


def test_mixture_is_summed_out_and_its_labels_are_drawn():
    labels = torch.arange(40) % 2
    y = 6.0 * labels + 0.5 * X[:40]

    def mixture(y):
        gap = pyro.sample("gap", dist.Normal(4.0, 3.0))
        with pyro.plate("data", len(y)):
            z = pyro.sample("z", dist.Bernoulli(0.5))
            pyro.sample("y", dist.Normal(gap * z, 0.5), obs=y)

    posterior = fit(mixture, None, y, batch_size=20).sample(draws=20).posterior
    assert float(posterior["gap"].mean()) == pytest.approx(y[1::2].mean().item(), abs=0.2)
    assert (posterior["z"].values == labels.numpy()).all()


def test_bounds_that_depend_on_a_latent():
    def nested():
        pyro.sample("b", dist.Uniform(0.0, pyro.sample("a", dist.Uniform(1.0, 5.0))))

    with pytest.raises(ModelError, match="bounds of site 'b'"):
        fit(nested, auto.AutoNormal(nested), steps=1)
    posterior = fit(nested, None, steps=300).sample(draws=300, seed=0).posterior
    assert (posterior["b"] < posterior["a"]).all()
    assert float(posterior["b"].mean()) == pytest.approx(1.5, abs=0.3)


def test_seeds_reproduce_and_global_state_is_untouched():
    pyro.clear_param_store()
    pyro.param("loc", torch.tensor(100.0))
    random_state = torch.get_rng_state()
    runs = [fit(model, guide, X, Y, steps=5, batch_size=10, seed=seed) for seed in (1, 1, 2)]
    np.testing.assert_array_equal(runs[0].losses, runs[1].losses)
    assert (runs[0].losses != runs[2].losses).all()
    assert abs(runs[0].params["loc"]) < 1
    assert dict(pyro.get_param_store().items()) == {"loc": 100.0}
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.distributions.Distribution._validate_args and poutine.is_validation_enabled()
    pyro.clear_param_store()


def test_a_later_fit_of_the_same_guide_leaves_the_first_alone():
    shared = auto.AutoNormal(model)
    first = fit(model, shared, X, Y, steps=30)
    before = first.sample(draws=3, seed=0).posterior["w"]
    second = fit(model, shared, X, -Y, steps=100)
    np.testing.assert_array_equal(first.sample(draws=3, seed=0).posterior["w"], before)
    assert shared.median()["w"] == second.params["AutoNormal.locs.w"] < 0


def test_initial_tensors_are_neither_changed_nor_shared():
    start = torch.zeros(())

    def two(y):
        pyro.sample("y", dist.Normal(pyro.param("a", start), 1.0), obs=y)
        pyro.sample("v", dist.Normal(pyro.param("b", start), 1.0), obs=-y)

    params = fit(two, None, torch.tensor(1.0), steps=150).params
    assert start == 0
    assert [params["a"].item(), params["b"].item()] == pytest.approx([1, -1], abs=0.01)


def test_two_modules_under_one_name_are_refused():
    first, second = nn.Linear(1, 1), nn.Linear(1, 1)

    def clash(x):
        mean = pyro.module("net", first)(x) + pyro.module("net", second)(x)
        pyro.sample("x", dist.Normal(mean, 1.0).to_event(2), obs=x)

    with pytest.raises(ModelError, match="Two different modules"):
        fit(clash, None, X[:, None], steps=1)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": torch.optim.Adam, "lr": 0.1},
        {"optimizer": lambda parameters: torch.optim.SGD(parameters, lr=0.002)},
        {"optimizer": pyro.optim.ClippedAdam({"lr": 0.1})},
        {"objective": Trace_ELBO(num_particles=2)},
        {"objective": RenyiELBO(num_particles=2)},
        {"objective": inference.ELBO(model, guide, particles=2)},
    ],
)
def test_other_optimizers_and_objectives(options):
    result = fit(model, guide, X, Y, steps=150, **options)
    assert result.params["loc"].item() == pytest.approx(MEAN, abs=0.25)


def test_built_in_adam_matches_torch():
    options = {"steps": 20, "lr": 0.1}
    reference = fit(
        model, guide, X, Y, optimizer=partial(torch.optim.Adam, betas=(0.9, 0.99)), **options
    )
    np.testing.assert_allclose(
        fit(model, guide, X, Y, **options).losses, reference.losses, rtol=1e-5
    )


def test_callbacks_can_look_and_stop():
    seen = []

    def watch(current):
        seen.append(current.params["loc"].item())
        assert current.sample(draws=1).posterior["w"].shape == (1, 1)
        return len(current.losses) == 4

    result = fit(model, guide, X, Y, callbacks=[watch])
    assert len(result.losses) == 4 and seen == sorted(set(seen))
    assert result.params["loc"].item() == seen[-1]


def test_validation_keeps_the_best_parameters():
    def point(y):
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(pyro.param("m", torch.tensor(0.0)), 1.0), obs=y)

    result = fit(point, None, torch.full((10,), 5.0), lr=0.002, validation=torch.ones(4))
    best = result.params["m"]
    assert best.item() == pytest.approx(1.0, abs=0.11)
    expected = -10 * dist.Normal(best, 1.0).log_prob(torch.tensor(1.0))
    assert result.validation_losses.min() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [{"steps": 0}, {"steps": 1.5}, {"lr": -1}, {"steps": 1, "epochs": 1}, {"batch_size": 0}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fit(model, guide, X, Y, **options)


def test_a_fit_imports_no_compiler_stack():
    script = """
import sys, torch, pyro, pyro.distributions as dist, inference
def model():
    pyro.sample("z", dist.Normal(0.0, 1.0))
inference.fit(model, None, steps=2)
assert not {"torch._dynamo", "numba", "arviz"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
