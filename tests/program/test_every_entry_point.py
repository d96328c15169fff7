"""The checks and repairs of a model reach every function that takes one."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import inference
from inference.results import to_arviz

QUIET = {"seed": 0, "progress": False}
X, Y = np.array([0.0, 1, 1, 0]), np.array([1.0, 0, 1, 1])
POST = to_arviz({"posterior": {"slope": np.full((1, 3), 0.7)}})
ENTRY_POINTS = {
    "sample": lambda m, *a: inference.sample(m, *a, **QUIET).posterior["slope"].values[:, :1],
    "fit": lambda m, *a: inference.fit(m, None, *a, steps=3, **QUIET).losses,
    "ELBO": lambda m, *a: inference.ELBO(m, None)(*a, seed=0).item(),
    "IWAE": lambda m, *a: inference.IWAE(m, None)(*a, seed=0).item(),
    "log_joint": lambda m, *a: inference.make_log_joint_fn(m)(*a, slope=0.7).item(),
    "log_likelihood": lambda m, *a: inference.log_likelihood(m, POST, *a).log_likelihood["y"],
}
everywhere = pytest.mark.parametrize("run", ENTRY_POINTS.values(), ids=ENTRY_POINTS)


def model(x, y, mask=True):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(x)), poutine.mask(mask=mask):
        pyro.sample("y", dist.Poisson((slope * x).exp()), obs=y)
        pyro.sample("v", dist.Normal(x, 1.5), obs=y)


@everywhere
def test_bad_data_and_names_are_refused(run):
    for program, y, message in (
        (model, Y[:, None], r"'y'.*\(4, 1\).*\(4,\)"),
        (model, [1, np.nan, 1, 1], r"'y' observes nan at index \[1\]"),
        (model, [1, 1, np.inf, 1], r"'y' observes inf at index \[2\]"),
        (model, [1, 1.5, 1, 1], r"'y' observes 1.5 at index \[1\]"),
        (pyro.condition(model, {"slop": 1.0}), Y, "Did you mean 'slope'"),
    ):
        with pytest.raises(inference.ModelError, match=message):
            run(program, X, np.array(y))


@everywhere
def test_dtypes_and_masked_nan_change_nothing(run):
    seen = np.arange(4) != 2
    clean = run(model, X, Y, seen)
    for x, y in ((X.astype(int), Y.astype(bool)), np.where(seen, [X, Y], np.nan)):
        np.testing.assert_allclose(run(model, x, y, seen), clean, rtol=1e-4)


@everywhere
@pytest.mark.parametrize("validate", [False, True])
def test_global_settings_are_restored(run, validate):
    def settings():
        checks = torch.distributions.Distribution._validate_args, poutine.is_validation_enabled()
        return *checks, dist.util.is_validation_enabled(), torch.get_default_dtype()

    with pyro.validation_enabled(validate):
        before = settings()
        run(model, X, Y)
        assert settings() == before
