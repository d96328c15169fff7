"""Priors whose support is misdeclared, moves, or exists in one branch only."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions.transforms import AffineTransform, PowerTransform
from pyro.infer import Trace_ELBO
from pyro.infer import autoguide as auto

import inference
from inference import ModelError
from pyro_models import FlowGuide

QUIET = {"seed": 0, "progress": False}


def automatic(model):
    return None


def fitted(model, make, *args, steps=1500, **options):
    return inference.fit(model, make(model), *args, steps=steps, **options, **QUIET)


def draws(fit, *args):
    result = fit.sample(*args, draws=2000, seed=0).posterior
    return {name: array.values[0] for name, array in result.items()}


def elbo(fit):
    return -fit.losses[-500:].mean()


class Shifted(dist.TransformedDistribution):
    def __init__(self, shift):
        super().__init__(dist.Exponential(1.0), [AffineTransform(shift, 1.0)])


# A prior, its bounds and its mean.
MISDECLARED = {
    "subclass": (lambda: Shifted(2.0), 2, math.inf, 3),
    "mirrored": (
        lambda: dist.TransformedDistribution(
            dist.Exponential(torch.ones(2)), [AffineTransform(1.0, -1.0)]
        ).to_event(1),
        -math.inf,
        1,
        0,
    ),
    "root": (
        lambda: dist.TransformedDistribution(dist.Beta(2.0, 1.0), PowerTransform(torch.tensor(2))),
        0,
        1,
        0.5,
    ),
    "angle": (lambda: dist.VonMises(0.0, 0.5), -math.pi, math.pi, 0),
}


@pytest.mark.parametrize("name", MISDECLARED)
@pytest.mark.parametrize(
    "make",
    [automatic, auto.AutoNormal, auto.AutoMultivariateNormal, auto.AutoNormalMessenger, FlowGuide],
)
def test_autoguides_keep_to_the_true_support(name, make, tmp_path):
    prior, low, high, mean = MISDECLARED[name]

    def model():
        pyro.sample("z", prior())

    fit = fitted(model, make)
    z = draws(fit)["z"]
    # The evidence is one, and a log-normal lies 0.081 nats from an exponential.
    assert -0.3 < elbo(fit) < 0.05
    assert low - 1e-6 <= z.min() and z.max() <= high + 1e-6
    assert z.mean() == pytest.approx(mean, abs=0.2)
    fit.save(tmp_path / "fit")
    np.testing.assert_allclose(
        draws(inference.load(tmp_path / "fit", model, make(model)))["z"], z, atol=1e-5
    )


def test_a_point_estimate_keeps_to_the_true_support(tmp_path):
    def model():
        pyro.sample("z", Shifted(2.0))

    fitted(model, auto.AutoDelta).save(tmp_path / "fit")
    z = draws(inference.load(tmp_path / "fit", model, auto.AutoDelta(model)))["z"]
    assert z == pytest.approx(2, abs=0.02)


def test_a_file_from_before_true_supports_keeps_its_meaning(tmp_path):
    def model(kind=dist.VonMises):
        pyro.sample("z", kind(2.0, 100.0 if kind is dist.VonMises else 0.1))

    fitted(model, automatic, dist.Normal).save(tmp_path / "fit")  # on the real line, as then
    z = draws(inference.load(tmp_path / "fit", model), dist.VonMises)["z"]
    assert (z.mean(), z.std()) == pytest.approx((2, 0.1), abs=0.03)


def test_other_guides_that_leave_the_true_support_are_refused():
    def model():
        pyro.sample("z", Shifted(2.0))

    def guide(shift):
        free = dist.LogNormal(pyro.param("loc", torch.tensor(0.0)), 1.0)
        pyro.sample("z", dist.TransformedDistribution(free, [AffineTransform(shift, 1.0)]))

    assert elbo(fitted(model, lambda _: lambda: guide(2.0))) == pytest.approx(-0.081, abs=0.06)
    with pytest.raises(ModelError, match=r"'z' values outside \(2, inf\)"):
        fitted(model, lambda _: lambda: guide(0.0))
    with inference.program.isolated_params():
        (used := auto.AutoNormal(model))()
    with pytest.raises(ModelError, match="has already run"):
        inference.fit(model, used, **QUIET)


def compared():
    a = pyro.sample("a", dist.Normal(0.5, 1.0))
    pyro.sample("b", dist.Uniform(0.0, torch.where(a > 0, 1.0, 5.0)))


def branched():
    a = pyro.sample("a", dist.Normal(0.5, 1.0))
    pyro.sample("b", dist.Uniform(0.0, 1.0 if a > 0 else 5.0))


@pytest.mark.parametrize("model", [compared, branched])
def test_bounds_that_no_gradient_reveals(model):
    found = draws(fitted(model, automatic, steps=600))
    fraction = found["b"] / np.where(found["a"] > 0, 1, 5)
    assert fraction.max() <= 1
    assert fraction[found["a"] < 0].mean() == pytest.approx(0.5, abs=0.1)
    with pytest.raises(ModelError, match="bounds of site 'b'"):
        fitted(model, auto.AutoNormal)


def test_a_shift_by_a_latent_is_followed():
    def model():
        pyro.sample("b", Shifted(pyro.sample("a", dist.Normal(0.0, 1.0))))

    fit = fitted(model, automatic)
    assert (draws(fit)["b"] >= draws(fit)["a"]).all()
    assert elbo(fit) == pytest.approx(-0.081, abs=0.08)


@pytest.mark.parametrize("make", [automatic, auto.AutoNormal, auto.AutoNormalMessenger])
def test_bounds_from_a_discrete_latent_are_refused(make):
    def model():
        pyro.sample("b", dist.Uniform(0.0, 1 + 4 * pyro.sample("k", dist.Bernoulli(0.5))))

    with pytest.raises(ModelError, match="bounds of site 'b' depend on a discrete"):
        fitted(model, make)


def by_row(high):
    with pyro.plate("data", len(high)):
        pyro.sample("b", dist.Uniform(0.0, high))


def test_bounds_that_differ_by_row_are_followed_through_batches():
    high = torch.arange(1.0, 21.0)
    fraction = draws(fitted(by_row, automatic, high, batch_size=5))["b"] / high.numpy()
    assert fraction.max() <= 1
    assert fraction.mean(0) == pytest.approx(0.5, abs=0.1)
    with pytest.raises(ModelError, match="differ from row to row"):
        fitted(by_row, auto.AutoNormal, high, batch_size=5)


@pytest.mark.parametrize("make", [automatic, auto.AutoNormal])
def test_constant_bounds_suit_any_batch(make):
    def model(x):
        with pyro.plate("data", len(x)):
            pyro.sample("b", dist.Uniform(0.0, 2.0))
            pyro.sample("c", MISDECLARED["root"][0]())

    found = draws(fitted(model, make, torch.zeros(20), batch_size=5))
    assert found["b"].mean(0) == pytest.approx(1, abs=0.2)


def up_to(high):
    pyro.sample("b", dist.Uniform(0.0, high))


@pytest.mark.parametrize("number", [float, torch.tensor])
def test_a_guide_is_not_used_with_other_bounds_than_its_own(number, tmp_path):
    guide, (first, second) = auto.AutoNormal(up_to), map(number, (5.0, 20.0))
    fit = inference.fit(up_to, guide, first, steps=5, **QUIET)
    fit.save(tmp_path / "fit")
    (loss := inference.ELBO(up_to, auto.AutoNormal(up_to)))(first)
    for use in (
        lambda high: inference.fit(up_to, guide, high, steps=5, **QUIET),
        inference.load(tmp_path / "fit", up_to, auto.AutoNormal(up_to)).sample,
        fit.sample,
        loss,
    ):
        with pytest.raises(ModelError, match=r"now \(0, 20\), but the guide was built for \(0, 5"):
            use(second)


def test_the_automatic_guide_follows_arguments_that_change_between_calls():
    loss = inference.ELBO(up_to, None)
    first, second = (loss(torch.tensor(high), seed=0).item() for high in (5.0, 20.0))
    assert first == pytest.approx(second, abs=1e-5)  # the KL does not depend on the units


def extra_above(threshold):
    if pyro.sample("a", dist.Normal(0.0, 1.0)) > threshold:
        pyro.sample("b", dist.Normal(0.0, 1.0))


@pytest.mark.parametrize("threshold", [-1.5, 0.0, 1.5])
@pytest.mark.parametrize("objective", [None, "iwae", Trace_ELBO()])
@pytest.mark.parametrize("make", [automatic, auto.AutoNormal, FlowGuide])
def test_a_latent_in_one_branch_is_refused(make, objective, threshold):
    with pytest.raises(ModelError, match="latent 'b'"):
        fitted(extra_above, make, threshold, objective=objective)


def test_a_guide_must_take_the_branch_of_its_model():
    def guide(threshold):
        a = pyro.sample("a", dist.Normal(pyro.param("loc", torch.tensor(0.3)), 1.0))
        if a > threshold:
            pyro.sample("b", dist.Normal(0.0, 1.0))

    fit = inference.fit(extra_above, guide, 0.0, steps=200, **QUIET)
    assert fit.losses[-1] == pytest.approx(0, abs=0.01)
    assert fit.sample(keep=["a"]).posterior["a"].std() == pytest.approx(1, abs=0.1)
    for seed in range(4):
        with pytest.raises(ModelError, match="'b' exists in some draws only"):
            fit.sample(draws=50, keep=None, seed=seed)
    with pytest.raises(ModelError, match="latent 'b'"):
        inference.fit(extra_above, lambda _: guide(1.0), 0.0, steps=200, **QUIET)


def test_a_model_that_cannot_be_split_is_told_so():
    x = torch.zeros(40)

    def model(y):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(slope * x + y, 1.0), obs=y)

    with pytest.raises(ModelError, match="fit without batch_size"):
        fitted(model, automatic, x, batch_size=10)
