"""Ways of writing a model that plain Pyro rejects or gets wrong."""

import copy
import math

import gpytorch
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints
from scipy import integrate

from inference.compiler import compile_density
from inference.program import ModelError, Potential, map_draws


def recurrence(in_place):
    rate = pyro.sample("rate", dist.Normal(0.0, 1.0))
    levels = torch.ones(12) if in_place else [torch.ones(())] * 12
    for t in range(1, 12):
        levels[t] = (rate * levels[t - 1]).cos()
    mean = levels if in_place else torch.stack(levels)
    pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=torch.linspace(0, 1, 12))


def test_a_recurrence_written_in_place_has_a_gradient():
    point = torch.tensor([0.7], dtype=torch.float64)
    value, gradient = Potential(recurrence, (False,)).value_and_gradient(point)
    potential = Potential(recurrence, (True,))
    torch.testing.assert_close(potential.value_and_gradient(point), (value, gradient))
    native = compile_density(potential.log_density, [-point]).value_and_gradient(point.numpy())
    np.testing.assert_allclose([native[0], *native[1]], [value, *gradient])


@pytest.mark.parametrize(
    ("lower", "upper"), [(-1.0, 2.0), (-1.0, math.inf), (-math.inf, 2.0), (-math.inf, math.inf)]
)
def test_an_interval_may_have_infinite_ends(lower, upper):
    def model():
        x = pyro.sample("x", dist.ImproperUniform(constraints.interval(lower, upper), (), ()))
        pyro.factor("prior", dist.Normal(0.0, 1.0).log_prob(x))

    potential = Potential(model)
    mass, _ = integrate.quad(lambda u: potential.log_density(torch.tensor([u])).exp(), -20, 20)
    assert mass == pytest.approx((math.erf(upper / 2**0.5) - math.erf(lower / 2**0.5)) / 2, 1e-5)
    assert potential.site_values(potential.position({"x": 0.3}))["x"] == pytest.approx(0.3)


def standard(name, *shape):
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape)))


def at(*values):
    return torch.tensor(values, dtype=torch.float64)


def test_a_site_keeps_its_value_when_the_model_writes_to_it_later():
    def model():
        level = standard("start")
        for t in range(3):
            level += 1
            pyro.deterministic(f"level{t}", level)
        pyro.sample("y", dist.Normal(level, 1.0), obs=torch.tensor(5.0))

    potential = Potential(model)
    values = {name: value.item() for name, value in potential.site_values(at(0.5)).items()}
    assert values == {"start": 0.5, "level0": 1.5, "level1": 2.5, "level2": 3.5}
    assert potential.value_and_gradient(at(0.5))[1].item() == pytest.approx(1.0)


def test_sites_in_a_branch_not_taken_are_filled_in():
    def model():
        x = standard("x")
        if x < 1:
            pyro.deterministic("twice", 2 * x)
            pyro.sample("y", dist.Normal(x, 1.0), obs=torch.tensor(0.0))

    potential = Potential(model)
    assert potential.site_values(at(2.0))["twice"].isnan()
    assert potential.pointwise_log_likelihood(at(2.0))["y"] == 0


def test_an_integer_in_one_draw_does_not_round_the_others():
    rows = np.array([-1.0, 0.5])
    found = map_draws(lambda x: {"x": x if x > 0 else torch.tensor(0)}, [rows])
    assert found["x"].tolist() == [0, 0.5]


def test_a_tensor_built_by_keyword_keeps_the_gradient():
    potential = Potential(lambda: pyro.factor("f", torch.tensor(data=[standard("x")]).sum()))
    assert potential.value_and_gradient(at(0.0))[1].item() == 1


@pytest.mark.parametrize("rate", [0.01, 0.02, 0.03])
def test_light_dropout_is_refused(rate):
    def model():
        pyro.factor("f", torch.nn.functional.dropout(standard("x", 4), rate).sum())

    with pytest.raises(ModelError, match="noise outside any site"):
        Potential(model)


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU, torch.nn.Linear])
def test_a_captured_float32_module_acts_as_float64_and_is_unchanged(layer):
    narrow = layer(2, 2)
    weights = copy.deepcopy(narrow.state_dict())

    def model(module):
        pyro.factor("f", module(standard("x", 1, 2))[0].sum())

    expected = Potential(model, (copy.deepcopy(narrow).double(),)).value_and_gradient(at(0.3, 1))
    found = Potential(model, (narrow,)).value_and_gradient(at(0.3, 1))
    torch.testing.assert_close(found, expected, rtol=1e-13, atol=0)
    torch.testing.assert_close(narrow.state_dict(), weights, rtol=0, atol=0)


def test_captured_float32_data_needs_no_interception_and_survives_an_error():
    data, modes = torch.tensor([1e5, 0.1]), []

    def model():
        modes.append(torch.overrides._get_current_function_mode())
        pyro.factor("f", standard("x") * data[1] + data.sum())
        if len(modes) > 100:
            raise KeyError

    potential = Potential(model)
    value, _ = potential.value_and_gradient(at(0.7))
    assert modes[-1] is None
    assert value == potential.log_density(at(0.7))
    modes *= 100
    with pytest.raises(KeyError):
        potential.value_and_gradient(at(0.7))
    assert data.dtype == torch.float32


def test_a_discrete_latent_may_mask_a_factor():
    def model():
        with pyro.poutine.mask(mask=pyro.sample("z", dist.Bernoulli(0.3)).bool()):
            pyro.factor("f", torch.tensor(-1.0))

    assert Potential(model).log_density(at()).exp() == pytest.approx(0.7 + 0.3 / math.e)


def test_an_empty_plate_is_refused():
    with pytest.raises(ModelError, match="size zero"):
        Potential(lambda: pyro.plate("data", 0))


def test_a_gpytorch_kernel_compiles_and_cannot_be_assigned_a_latent():
    kernel = gpytorch.kernels.RBFKernel().double()

    def model(assign):
        length = standard("length").exp()
        if assign:
            kernel.lengthscale = length
        pyro.factor("f", kernel(at(0, 1) / length).to_dense().sum())

    potential = Potential(model, (False,))
    native = compile_density(potential.log_density, [at(0.1)]).value_and_gradient(np.ones(1))
    assert native[1] == pytest.approx(potential.value_and_gradient(at(1))[1].item())
    with pytest.raises(ModelError, match="pyro_sample_from_prior"):
        Potential(model, (True,))


@pytest.mark.parametrize("upper", [0.5, 2.0])
def test_a_mixture_scores_data_that_only_some_components_can_produce(upper):
    def model():
        uppers = torch.stack([standard("x").exp(), torch.tensor(10.0)])
        mixture = dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), dist.Uniform(0.0, uppers))
        pyro.sample("y", mixture.expand([2]).to_event(1), obs=torch.ones(2))

    potential, point = Potential(model), at(math.log(upper))
    expected = 2 * math.log(0.5 * (upper > 1) / upper + 0.05)
    assert potential.pointwise_log_likelihood(point)["y"] == pytest.approx(expected)
    value, gradient = potential.value_and_gradient(point)
    native = compile_density(potential.log_density, [at(1.0)]).value_and_gradient(point.numpy())
    np.testing.assert_allclose([native[0], *native[1]], [value, *gradient])


@pytest.mark.parametrize("make", [dist.Poisson, dist.HalfNormal])
def test_a_masked_entry_may_not_cut_off_the_posterior(make):
    def model(link):
        rates = torch.stack([torch.tensor(1.0), link(standard("x"))])
        pyro.sample("y", make(rates).mask(torch.tensor([True, False])), obs=torch.ones(2))

    assert Potential(model, (torch.exp,)).log_density(at(-1.0)).isfinite()
    with pytest.raises(ModelError, match="in masked entries"):
        Potential(model, (torch.positive,))


def test_a_masked_entry_on_an_interval_is_flat():
    def model():
        pyro.sample("x", dist.Beta(torch.ones(2), 1.0).mask(torch.tensor([True, False])))

    potential = Potential(model)
    assert potential.log_density(at(0, 2)) == pytest.approx(potential.log_density(at(2, 0)))


def test_a_deterministic_site_follows_a_branch_on_a_discrete_latent():
    def model():
        z = pyro.sample("z", dist.Bernoulli(0.5))
        pyro.deterministic("any", torch.tensor(1.0 if z.any() else 0.0))

    draws = Potential(model).draw_discrete(np.zeros((20, 0)), seed=0)
    np.testing.assert_array_equal(draws["any"], draws["z"])


def test_a_continuous_latent_with_a_point_mass_is_refused():
    spike = dist.ZeroInflatedDistribution(dist.Exponential(1.0), gate=torch.tensor(0.5))
    with pytest.raises(ModelError, match="point mass"):
        Potential(lambda: pyro.sample("x", spike))


def test_a_gaussian_hidden_markov_model_is_accepted():
    def model():
        noise, eye = dist.Normal(torch.zeros(2), standard("x").exp()).to_event(1), torch.eye(2)
        series = dist.GaussianHMM(noise, eye, noise, eye, noise, duration=5)
        pyro.sample("y", series, obs=torch.ones(5, 2))

    assert Potential(model).log_density(at(0.0)).isfinite()


def test_two_modules_of_one_name_are_refused():
    layers = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)

    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        for layer in layers:
            x = pyro.module("layer", layer)(x.reshape(1))

    with pytest.raises(ValueError, match="Two different modules are named 'layer'"):
        Potential(model)


def piecewise(validate):
    x = pyro.sample("x", dist.Normal(0.0, 1.0))
    right = dist.Exponential(1.0, validate_args=validate).log_prob(x)
    pyro.factor("right", torch.where(x > 0, right, 0.0))


def test_a_check_in_the_unused_half_of_a_where_is_refused():
    with pytest.raises(ValueError, match=r"after site 'x'.*validate_args=False"):
        Potential(piecewise, (None,))
    assert Potential(piecewise, (False,)).log_density(-torch.ones(1)).isfinite()


def test_an_invalid_parameter_of_a_site_is_only_a_zero_density():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Bernoulli(torch.where(x > 0, x, -x)), obs=torch.tensor(1.0))

    assert Potential(model).value_and_gradient(torch.tensor([1.5]))[0] == -math.inf
