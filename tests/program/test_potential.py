import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.reparam import HaarReparam, LocScaleReparam, TransformReparam
from pyro.nn import PyroModule, PyroParam, PyroSample
from scipy import stats
from torch.distributions import constraints

from inference.program import ModelError, Potential, make_log_joint_fn, seeded


def vector(*values):
    return torch.tensor(values, dtype=torch.float64)


def moving_support():
    a = pyro.sample("a", dist.Uniform(1, 5))
    pyro.sample("b", dist.Uniform(0, a))


def test_support_is_read_at_each_run():
    potential = Potential(moving_support)
    axis = torch.linspace(-14, 14, 57, dtype=torch.float64)
    grid = torch.cartesian_prod(axis, axis)
    weights = torch.vmap(potential.log_density)(grid).exp() * 0.25
    assert weights.sum().item() == pytest.approx(1, abs=1e-4)
    b = torch.vmap(potential.site_values)(grid)["b"]
    assert (weights * b).sum().item() == pytest.approx(1.5, abs=1e-4)


def test_density_matches_scipy_with_mask_scale_factor_and_nested_plates():
    y = np.arange(6.0).reshape(2, 3)

    def model(y):
        sigma = pyro.sample("sigma", dist.Gamma(2.0, 3.0))
        pyro.factor("penalty", -(sigma**3))
        with pyro.plate("column", 3):
            mu = pyro.sample("mu", dist.Normal(0.1, 1.0))
            pyro.deterministic("twice", 2 * mu)
            with pyro.plate("row", 2), poutine.scale(scale=0.3), poutine.mask(mask=y != 4):
                pyro.sample("y", dist.Normal(mu, sigma), obs=y)

    potential, position = Potential(model, (y,)), vector(0.3, 1, 2, 3)
    sigma, mu = math.exp(0.3), np.array([1, 2, 3])
    pointwise = stats.norm.logpdf(y, mu, sigma)[y != 4]
    expected = stats.gamma.logpdf(sigma, 2, scale=1 / 3) + 0.3 - sigma**3
    expected += stats.norm.logpdf(mu, 0.1).sum() + 0.3 * pointwise.sum()
    assert potential.log_density(position).item() == pytest.approx(expected, rel=1e-13)
    assert potential.site_values(position)["twice"].tolist() == [2, 4, 6]
    (name, found), *others = potential.pointwise_log_likelihood(position).items()
    assert (name, others) == ("y", [])
    np.testing.assert_allclose(found, pointwise)
    assert potential.sites["y"].dims == ("row", "column")
    assert potential.sites["twice"].dims == ("column",)


PRIORS = {
    "simplex": lambda: dist.Dirichlet(torch.ones(2, 3)),
    "correlation": lambda: dist.LKJCholesky(3, 2.0),
    "covariance": lambda: dist.Wishart(torch.tensor(5.0), torch.eye(3)),
    "pareto": lambda: dist.Pareto(2.0, 3.0),
    "angle": lambda: dist.VonMises(0.5, 2.0),
    "ordered": lambda: dist.ImproperUniform(dist.constraints.ordered_vector, (), (3,)),
    "flat": lambda: dist.ImproperUniform(constraints.positive, (2,), ()),
    "mixture": lambda: dist.MixtureSameFamily(
        dist.Categorical(torch.ones(2)), dist.Gamma(torch.tensor([1.0, 3.0]), 1.0)
    ),
    "shifted": lambda: dist.TransformedDistribution(
        dist.Beta(2.0, 2.0), dist.transforms.AffineTransform(3.0, 2.0)
    ),
}


@pytest.mark.parametrize("prior", PRIORS)
def test_every_position_is_in_the_support_and_round_trips(prior):
    potential = Potential(lambda: pyro.sample("x", PRIORS[prior]()))
    with seeded(0):
        for position in (potential.draw_prior(), *torch.randn(3, potential.size).double()):
            value, gradient = potential.value_and_gradient(position)
            assert value.isfinite() and gradient.isfinite().all()
            back = potential.position(potential.site_values(position))
            torch.testing.assert_close(back, position)


def test_covariance_jacobian_matches_autograd():
    potential = Potential(lambda: pyro.sample("x", PRIORS["covariance"]()))
    position = torch.linspace(-1, 1, 6, dtype=torch.float64)
    rows, columns = torch.tril_indices(3, 3)
    jacobian = torch.autograd.functional.jacobian(
        lambda q: potential.site_values(q)["x"][rows, columns], position
    )
    value = potential.site_values(position)["x"].numpy()
    expected = stats.wishart.logpdf(value, 5, np.eye(3)) + jacobian.slogdet()[1].item()
    assert potential.log_density(position).item() == pytest.approx(expected)


@pytest.mark.parametrize("reparam", [LocScaleReparam(0.0), TransformReparam()])
def test_reparameterised_site_is_deterministic(reparam):
    def model():
        fn = dist.Normal(3.0, 2.0)
        if isinstance(reparam, TransformReparam):
            affine = dist.transforms.AffineTransform(3.0, 2.0)
            fn = dist.TransformedDistribution(dist.Normal(0.0, 1.0), affine)
        with pyro.plate("n", 2):
            pyro.sample("x", fn)

    potential = Potential(poutine.reparam(model, {"x": reparam}))
    assert potential.sites["x"].kind == "deterministic"
    assert potential.sites["x"].dims == ("n",)
    assert potential.site_values(vector(1, -1))["x"].tolist() == [5, 1]
    assert potential.log_density(vector(1, -1)).item() == pytest.approx(2 * stats.norm.logpdf(1))


def test_float32_modules_and_parameters_compute_in_float64_and_leave_no_trace():
    fixed = torch.nn.Linear(2, 2)
    head = PyroModule[torch.nn.Linear](2, 1, bias=False)
    head.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 2]).to_event(2))
    head.spread = PyroParam(torch.tensor(2.0), constraints.positive)
    shift = torch.tensor([0.25])

    def model(x, y):
        pyro.module("fixed", fixed)
        offset = pyro.param("offset", torch.randn(()))
        mean = head(fixed(x.float()))[:, 0] + shift + offset
        pyro.sample("y", dist.Normal(mean, head.spread).to_event(1), obs=y)

    x, y = np.array([[0.1, 0.2], [0.3, 0.7]]), np.array([0.3, 0.9])
    before = set(pyro.get_param_store())
    state = torch.get_rng_state()
    potential = Potential(model, (x, y))
    assert torch.equal(state, torch.get_rng_state())
    hidden = x @ fixed.weight.detach().double().numpy().T + fixed.bias.detach().double().numpy()
    mean = hidden @ [0.1, 0.7] + 0.25 + potential.params["offset"].item()
    spread = head.spread_unconstrained.exp().item()
    expected = stats.norm.logpdf(y, mean, spread).sum() + stats.norm.logpdf([0.1, 0.7]).sum()
    assert potential.log_density(vector(0.1, 0.7)).item() == pytest.approx(expected, rel=1e-7)
    step = potential.log_density(vector(0.1 + 1e-10, 0.7)) - potential.log_density(vector(0.1, 0.7))
    gradient = potential.value_and_gradient(vector(0.1, 0.7))[1]
    assert step.item() / 1e-10 == pytest.approx(gradient[0].item(), abs=1e-4)
    assert torch.get_default_dtype() == fixed.weight.dtype == torch.float32
    assert set(pyro.get_param_store()) == before


def test_settings_are_restored_after_an_error():
    def model():
        with pyro.plate("n", 2):
            if pyro.sample("x", dist.Normal(0.0, 1.0)).sum() > 10:
                raise KeyError("a real bug")

    potential = Potential(model)
    with pytest.raises(KeyError, match="a real bug"):
        potential.value_and_gradient(vector(9, 9))
    assert torch.get_default_dtype() == torch.float32
    assert torch.distributions.Distribution._validate_args
    assert not poutine.runtime.am_i_wrapped()


def test_both_sides_of_a_branch_are_followed():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(x if x > 0 else 3 * x, 1.0), obs=torch.tensor(0.0))

    potential = Potential(model)
    assert potential.value_and_gradient(vector(1))[1].item() == pytest.approx(-2)
    assert potential.value_and_gradient(vector(-1))[1].item() == pytest.approx(10)


def test_invalid_points_have_zero_density_and_are_explained():
    def model(y):
        top = pyro.sample("top", dist.Normal(0.0, 1e5))
        rho = pyro.sample("rho", dist.Normal(0.0, 1.0))
        torch.linalg.cholesky(torch.tensor([[1.0, rho], [rho, 1.0]]))
        pyro.sample("y", dist.Uniform(-1.0, top), obs=y)

    potential = Potential(model, (torch.tensor(1e5),))
    assert potential.explain(vector(2e5, 0)) is None
    for position in (vector(1, 0), vector(-5, 0), vector(2e5, 3)):
        assert potential.value_and_gradient(position)[0] == -math.inf
        assert "'y'" in potential.explain(position)


def test_starting_values_are_on_the_natural_scale():
    potential = Potential(moving_support)
    values = potential.site_values(potential.position({"a": 2, "b": np.float32(1.5)}))
    assert [value.item() for value in values.values()] == pytest.approx([2, 1.5])
    assert potential.position({"a": 3.0}, vector(9, 7)).tolist() == pytest.approx([0, 7])
    with pytest.raises(ModelError, match="'b' is not inside its support"):
        potential.position({"a": 2, "b": 3})
    with pytest.raises(ModelError, match="Did you mean 'a'"):
        potential.position({"aa": 2})


def test_unread_masked_latents_get_a_proper_density():
    def model(y):
        with pyro.plate("n", 2):
            pyro.sample("y", dist.Exponential(2.0), obs=y, obs_mask=~y.isnan())

    potential = Potential(model, (vector(0.5, math.nan),))
    expected = stats.expon.logpdf([0.5, math.e], scale=0.5).sum() + 1 + stats.norm.logpdf(3)
    assert potential.log_density(vector(3, 1)).item() == pytest.approx(expected)
    assert potential.site_values(vector(3, 1))["y"].tolist() == pytest.approx([0.5, math.e])


def test_log_joint_function():
    def model(y, spread=1.0):
        rate = pyro.sample("rate", dist.Gamma(2.0, pyro.param("prior_rate", torch.tensor(spread))))
        with pyro.plate("n", len(y)):
            pyro.sample("y", dist.Poisson(rate), obs=y)

    log_joint, y = make_log_joint_fn(model), np.array([1, 4])
    rate = vector(2.0)[0].requires_grad_()
    value = log_joint(y, rate=rate)
    assert value.item() == pytest.approx(
        stats.gamma.logpdf(2, 2) + stats.poisson.logpmf(y, 2).sum()
    )
    assert torch.autograd.grad(value, rate)[0].item() == pytest.approx(6 / 2 - 3)
    expected = stats.gamma.logpdf(2, 2, scale=0.5) + 2 * stats.poisson.logpmf(0, 2)
    assert log_joint(y, kwargs={"spread": 2.0}, rate=2, y=[0, 0]).item() == pytest.approx(expected)
    with pytest.raises(ModelError, match="Did you mean 'rate'"):
        log_joint(y, rat=2.0)
    with pytest.raises(ModelError, match="'rate' is latent"):
        log_joint(y)
    with pytest.raises(ModelError, match=r"observes 1\.5"):
        log_joint(np.array([1, 1.5]), rate=2.0)


def test_site_rebuilt_from_a_cached_transform_is_not_data():
    def model():
        pyro.sample("x", dist.Normal(0.0, 1.0).expand([4]).to_event(1))

    potential = Potential(poutine.reparam(model, {"x": HaarReparam()}))
    assert potential.observed_data == {}
    assert potential.site_values(vector(1, 2, 2, 4))["x"].norm().item() == pytest.approx(5)
