"""Ways of writing a model that plain Pyro rejects or gets wrong."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import constraints
from scipy import integrate

from inference.compiler import compile_density
from inference.program import Potential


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
