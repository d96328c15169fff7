"""Runs that were saved with torch's own numerics, or with another plan for the guide, go on."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.distributions import constraints

import inference
from inference.program.corrections import uncorrected
from inference.variational import supports
from inference.variational.bound_sources import BoundSources

pytestmark = pytest.mark.filterwarnings("ignore::inference.ConvergenceWarning")


def outlier(x):
    """Failure at a logit of about `x`. The posterior mean of the slope is 1 - x / 10,000."""
    slope = pyro.sample("slope", dist.Normal(1.0, 0.01))
    pyro.sample("y", dist.Bernoulli(torch.sigmoid(slope * x)), obs=torch.tensor(0.0))


def sparse_guide(concentration):
    learned = pyro.param("a", torch.full((4,), 0.1), constraint=constraints.positive)
    pyro.sample("p", dist.Dirichlet(learned))
    pyro.sample("level", dist.Normal(0.0, 1.0))


def sparse(concentration):
    p = pyro.sample("p", dist.Dirichlet(torch.full((4,), concentration)))
    level = pyro.sample("level", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(level + p[0], 1.0), obs=torch.tensor(1.0))


@pytest.fixture
def fit(tmp_path):
    def run(*args, **options):
        return inference.fit(*args, checkpoint=tmp_path / "run", seed=0, progress=False, **options)

    return run


@pytest.mark.parametrize(
    ("model", "guide", "value"), [(outlier, None, 100.0), (sparse, sparse_guide, 0.1)]
)
def test_a_fit_begun_without_corrections_resumes_but_not_as_another_model(model, guide, value, fit):
    with uncorrected():
        first = fit(model, guide, value, steps=5, lr=0.01)
    corrected = inference.fit(model, guide, value, steps=1, seed=0, progress=False)
    assert corrected.losses[0] != pytest.approx(first.losses[0], rel=0.01)
    with pytest.raises(inference.ModelError, match="another loss"):
        fit(pyro.poutine.scale(model, scale=1.1), guide, value, steps=8, lr=0.01)
    longer = fit(model, guide, value, steps=8, lr=0.01)
    assert len(longer.losses) == 8 and np.array_equal(longer.losses[:5], first.losses)


def test_a_fit_that_settled_on_a_rounded_loss_goes_on_to_the_right_answer(fit):
    def mean():
        return fit(outlier, None, 100.0).params["JointNormal.loc"].item()

    with uncorrected():
        assert mean() == pytest.approx(1, abs=0.002)  # a fifth of the posterior sd
    assert mean() == pytest.approx(0.99, abs=0.002)


def bounded(y, high):
    level = pyro.sample("level", dist.Uniform(0.0, high))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(level, 1.0), obs=y)


def test_a_fit_keeps_the_automatic_guide_that_it_began_with(fit, monkeypatch):
    options = {"loader": [torch.ones(4)], "kwargs": {"high": torch.tensor(5.0)}, "lr": 0.01}
    with monkeypatch.context() as patch:
        patch.setattr(BoundSources, "can_change", lambda *_: False)
        first = fit(bounded, None, steps=5, **options)
    assert np.array_equal(fit(bounded, None, steps=8, **options).losses[:5], first.losses)


def angle(y):
    mean = pyro.sample("mean", dist.VonMises(0.0, 1.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def test_parameters_for_another_support_are_not_resumed(fit, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(supports, "overstates_support", lambda prior: False)
        fit(angle, None, loader=[torch.ones(4)], steps=5)
    with pytest.raises(inference.ModelError, match="not confined"):
        fit(angle, None, loader=[torch.ones(4)], steps=8)


def test_chains_go_on_unless_the_corrections_change_their_posterior(tmp_path):
    options = {"draws": 10, "warmup": 30, "chains": 1, "seed": 0, "progress": False}
    with uncorrected():
        first = inference.sample(outlier, 25.0, checkpoint=tmp_path / "near", **options)
        inference.sample(outlier, 100.0, checkpoint=tmp_path / "far", **options)
    longer = inference.sample(outlier, 25.0, resume=tmp_path / "near", **options)
    assert np.array_equal(longer.posterior["slope"][:, :10], first.posterior["slope"])
    with pytest.raises(inference.ModelError, match="has changed"):
        inference.sample(outlier, 25.0001, resume=tmp_path / "near", **options)
    with pytest.raises(inference.ModelError, match="wrong posterior"):
        inference.sample(outlier, 100.0, resume=tmp_path / "far", **options)
