"""Each gallery model compiles to the density that torch and plain Pyro give it."""

import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import TraceEnum_ELBO, config_enumerate
from torch.distributions import biject_to

from benchmarks.gallery import EXAMPLES
from inference.compiler import compile_density
from inference.program.potential import Potential


def in_double(argument):
    is_float = torch.is_tensor(argument) and argument.is_floating_point()
    return argument.double() if is_float or isinstance(argument, torch.nn.Module) else argument


def pyro_log_density(example, potential, position):
    """Plain Pyro's log joint, discrete sites summed out, plus torch's log-Jacobians."""
    natural = potential.site_values(position)
    values = {name: natural[name] for name in potential.slices}
    model = poutine.condition(example.model, values)
    arguments = [in_double(argument) for argument in example.arguments()]
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with pyro.get_param_store().scope():
            trace = poutine.trace(model).get_trace(*arguments)
            if potential.discrete_sites:
                elbo = TraceEnum_ELBO(max_plate_nesting=2)
                total = -elbo.loss(config_enumerate(model), lambda *_: None, *arguments)
            else:
                total = trace.log_prob_sum().item()
    finally:
        torch.set_default_dtype(default)
    for name, value in values.items():
        if name.endswith("_unobserved"):
            # Entries that obs_mask leaves unused get a standard normal, so that they stay proper.
            unused = value[~trace.nodes[name]["mask"]]
            total += torch.distributions.Normal(0.0, 1.0).log_prob(unused).sum().item()
        transform = biject_to(trace.nodes[name]["fn"].support)
        total += transform.log_abs_det_jacobian(transform.inv(value), value).sum().item()
    return total


@pytest.mark.parametrize("name", EXAMPLES)
def test_compiled_density_matches_torch_and_pyro(name):
    example = EXAMPLES[name]
    potential = Potential(example.model, example.arguments())
    generator = torch.Generator().manual_seed(1)
    recorded, *fresh = torch.rand(3, potential.size, generator=generator).double() * 2 - 1
    compiled = compile_density(potential.log_density, [recorded])

    for position in fresh:
        value, gradient = compiled.value_and_gradient(position.numpy())
        expected_value, expected_gradient = potential.value_and_gradient(position)
        assert np.isfinite(value)
        assert value == pytest.approx(expected_value.item(), rel=1e-9)
        scale = expected_gradient.abs().max().item()
        np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-7, atol=1e-10 * scale)
    # Plain Pyro rounds where a model asks for single precision.
    assert value == pytest.approx(pyro_log_density(example, potential, position), rel=1e-6)
