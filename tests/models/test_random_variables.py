import copy
import pickle

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceEnum_ELBO, config_enumerate
from pyro.infer.autoguide import AutoNormal
from scipy import stats

import inference
from pyro_models import RandomVariable, condition, rv, tape


@pytest.mark.parametrize("family", [rv.Normal, rv.Gamma])
def test_acts_as_its_sample(family):
    first = torch.ones(3, requires_grad=True)
    x = family(first, 2.0, sample_shape=[4])
    value, layer = x.value, torch.nn.Linear(3, 2)
    assert isinstance(x, RandomVariable) and x.shape == (4, 3) and x.sample_shape == (4,)
    uses = [
        lambda t: 1 - t * 2,
        lambda t: t @ t.T,
        lambda t: t[1:, 0],
        lambda t: torch.cat([t, t]),
        torch.exp,
        layer,
        dist.Normal(0.0, 1.0).log_prob,
    ]
    for use in uses:
        assert type(use(x)) is torch.Tensor
        assert torch.equal(use(x), use(value))
    x.sum().backward()
    assert (first.grad != 0).all()


@pytest.mark.parametrize("family", [rv.Normal, rv.Gamma])
def test_copies_prints_and_pickles(family):
    x = family(torch.ones((), requires_grad=True) * 2, 1.0, name="x")
    twin = copy.deepcopy(x)
    assert twin == x and twin.name == "x" and twin.data_ptr() != x.data_ptr()
    assert f"{x:.2f}" == f"{x.item():.2f}" and family.__name__ in repr(x)
    x = family(1.0, 1.0, sample_shape=2)
    assert torch.equal(pickle.loads(pickle.dumps(x)), x)


def test_covers_pyros_distributions():
    assert {"Bernoulli", "LKJCholesky", "MixtureSameFamily", "ZeroInflatedPoisson"} <= set(dir(rv))
    assert rv.LKJCholesky(3, 1.0).shape == (3, 3)
    assert torch.arange(5)[rv.Categorical([0, 0, 1])] == 2
    shift = [dist.transforms.AffineTransform(100.0, 1.0)]
    assert rv.TransformedDistribution(dist.Normal(0.0, 1.0), shift) > 90
    with pytest.raises(AttributeError):
        rv.Gausian  # noqa: B018


def test_a_value_draws_nothing_and_is_observed():
    state = torch.get_rng_state()
    trace = poutine.trace(lambda: rv.Normal(0.0, 1.0, value=[1, 2], name="y")).get_trace()
    assert torch.equal(state, torch.get_rng_state()) and trace.nodes["y"]["is_observed"]
    assert trace.log_prob_sum().item() == pytest.approx(stats.norm.logpdf([1, 2]).sum())


@pytest.mark.parametrize("convert", [torch.tensor, np.array, pd.Series, list])
def test_integer_parameters_and_values_act_as_floats(convert):
    x = rv.Normal(convert([1, 2]), 1.5, value=convert([3, 3]))
    assert np.allclose(x.distribution.log_prob(x), stats.norm([1, 2], 1.5).logpdf(3))
    flips = rv.Bernoulli(0.25, value=convert([True, False]))
    assert np.allclose(flips.distribution.log_prob(flips).exp(), [0.25, 0.75])
    assert rv.Categorical([0.5, 0.5], value=convert([1, 0])).dtype == torch.long


def test_plates_take_leading_axes_and_the_rest_are_event_axes():
    def model():
        w = rv.Normal(0.0, 1.0, sample_shape=[2, 3], name="w")
        with pyro.plate("data", 5):
            rv.Normal(0.0, 1.0, name="b")
            z = rv.Normal(0.0, 1.0, sample_shape=[1, 2], name="z")
            rv.Normal(z @ w, 1.0, name="x")
            rv.Dirichlet(torch.ones(5, 4), name="p")

    nodes = poutine.trace(model).get_trace().nodes
    shapes = {
        name: (nodes[name]["fn"].batch_shape, nodes[name]["fn"].event_shape) for name in "wbzxp"
    }
    assert shapes == {
        "w": ((), (2, 3)),
        "b": ((5,), ()),
        "z": ((5,), (2,)),
        "x": ((5,), (3,)),
        "p": ((5,), (4,)),
    }
    with pyro.plate("data", 5), pytest.raises(ValueError, match=r"'z' has shape \(2,\)"):
        rv.Normal(0.0, 1.0, sample_shape=[2], name="z")


@pytest.mark.parametrize("mean, data", [((5,), (5, 1)), ((5, 1), (5,)), ((5,), (4,))])
def test_refuses_observations_that_would_be_crossed(mean, data):
    with pytest.raises(ValueError, match=r"'y' has a value of shape .* distribution of shape"):
        rv.Normal(torch.zeros(mean), 1.0, value=torch.zeros(data), name="y")
    with pytest.raises(ValueError, match="'y'"), condition(y=torch.zeros(data)):
        rv.Normal(torch.zeros(mean), 1.0, name="y")


def chain():
    a = rv.Normal(0.0, 1.0, sample_shape=[2], name="a")
    b = pyro.sample("b", dist.Normal(a.sum(), 1.0))
    return rv.Normal(b, 1.0, name="c")


def test_tapes_and_conditions_nest_and_mix_with_pyro():
    with tape() as outer:
        rv.Normal(0.0, 1.0, name="first")
        rv.Normal(0.0, 1.0)
        with condition(a=np.array([1, 2])), tape() as inner, condition(b=7):
            c = chain()
    assert list(outer) == ["first", "a", "b", "c"] and list(inner) == ["a", "b", "c"]
    assert inner["a"].distribution.batch_shape == (2,)
    assert inner["b"].distribution.loc == 3 and c.distribution.loc == 7 and outer["c"] == c
    assert [inner.trace.nodes[name]["is_observed"] for name in "abc"] == [True, True, False]
    assert poutine.condition(chain, {"b": torch.tensor(4.0)})().distribution.loc == 4
    assert condition(b=5.0)(chain)().distribution.loc == 5


def test_a_tape_refuses_a_repeated_name_and_unwinds():
    with pytest.raises(ValueError, match="'a' appears twice"), tape():
        chain(), chain()
    assert not poutine.runtime.am_i_wrapped()


def test_condition_refuses_a_misspelt_name():
    with pytest.raises(ValueError, match="Did you mean 'slope'"), condition(slop=1.0):
        rv.Normal(0.0, 1.0, name="intercept"), rv.Normal(0.0, 1.0, name="slope")


def test_runs_under_stock_svi_and_predictive():
    y = torch.randn(20, 2) + torch.tensor([1.0, -2.0])

    def model(y):
        mean = rv.Normal(0.0, 1.0, sample_shape=[2], name="mean")
        rv.Normal(mean, 1.0, sample_shape=[20], value=y, name="y")

    guide = AutoNormal(model)
    svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99}), Trace_ELBO())
    for _ in range(400):
        svi.step(y)
    assert torch.allclose(guide.median()["mean"], y.sum(0) / 21, atol=0.11)  # half a posterior sd
    assert Predictive(model, guide=guide, num_samples=3)(None)["y"].shape == (3, 20, 2)


@pytest.mark.parametrize("width", [(), (2,)])
def test_enumeration_axes_are_not_taken_for_event_axes(width):
    means, y = torch.randn(2, *width), torch.randn(2, *width)

    def model():
        with pyro.plate("data", 2):
            k = rv.Categorical([0.3, 0.7], name="k")
            rv.Normal(means[k], 1.0, value=y, name="y")

    loss = TraceEnum_ELBO(max_plate_nesting=1).loss(config_enumerate(model), lambda: None)
    densities = dist.Normal(means, 1.0).log_prob(y[:, None]).reshape(2, 2, -1).sum(-1).exp()
    assert loss == pytest.approx(-(densities @ torch.tensor([0.3, 0.7])).log().sum().item())


def test_refuses_a_latent_whose_axes_enumeration_makes_ambiguous():
    def model():
        rv.Normal(rv.Bernoulli(0.5, name="k"), 1.0, name="z")

    with pytest.raises(ValueError, match="'z' may depend on an enumerated latent"):
        poutine.enum(config_enumerate(model), first_available_dim=-1)()


def test_sample_sums_out_a_discrete_variable():
    y = np.array([0.5, 1.5, 1.0])

    def model(y):
        shift = rv.Bernoulli(0.3, name="shift")
        mean = rv.Normal(2 * shift, 1.0, name="mean")
        rv.Normal(mean[..., None], 1.0, value=y, name="y")

    result = inference.sample(model, y + 0.5, chains=2, seed=0, progress=False)
    odds = [stats.multivariate_normal([m] * 3, np.eye(3) + 1).pdf(y + 0.5) for m in (0, 2)]
    expected = 0.3 * odds[1] / (0.7 * odds[0] + 0.3 * odds[1])
    assert result.posterior["shift"].mean() == pytest.approx(expected, abs=0.06)  # four errors


def test_data_outside_a_plate_has_a_log_likelihood_for_each_row():
    def model(y=None):
        rv.Normal(rv.Normal(0.0, 1.0, name="mu"), 2.0, sample_shape=[4], value=y, name="y")

    y = np.arange(4.0)
    post = inference.fit(model, None, y, steps=2, progress=False).sample(draws=5)
    expected = stats.norm(post.posterior["mu"].values[..., None], 2).logpdf(y)
    for scores in (
        inference.log_likelihood(model, post, y),
        inference.log_likelihood(condition(y=y)(model), post),
    ):
        np.testing.assert_allclose(scores.log_likelihood["y"], expected, rtol=1e-5)


def test_a_list_of_variables_is_a_parameter_that_keeps_their_gradients():
    loc = torch.zeros((), requires_grad=True)
    first = rv.Normal(loc, 1.0)
    rv.Normal([first, 2 * first, 0.5], 1.0).sum().backward()
    assert loc.grad == 3
