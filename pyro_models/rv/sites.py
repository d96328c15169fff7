"""Making random variables, and Pyro sites of the named ones."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor

from pyro_models.arrays import as_float_tensor, to_tensor
from pyro_models.rv.axes import check_value_shape, site_distribution
from pyro_models.rv.random_variable import RandomVariable

# Marks, in a site's `infer` dictionary, how many batch axes were turned into event axes.
WRAPPED_AXES = "_rv_event_axes"

_DOCSTRING = """A random variable with the distribution ``{name}``, whose arguments it takes.

It also takes ``sample_shape``, ``value``, ``name`` and ``infer``: see :func:`random_variable`.
"""


def constructor(family: type) -> Callable[..., RandomVariable]:
    """The function that makes random variables of the distribution class ``family``."""

    def make(
        *args: Any,
        sample_shape: int | Sequence[int] = (),
        value: Any = None,
        name: str | None = None,
        infer: dict | None = None,
        **kwargs: Any,
    ) -> RandomVariable:
        distribution = family(
            *map(_as_parameter, args), **{key: _as_parameter(arg) for key, arg in kwargs.items()}
        )
        return random_variable(distribution, sample_shape, value=value, name=name, infer=infer)

    make.__name__ = make.__qualname__ = family.__name__
    make.__module__ = "pyro_models.rv"
    make.__doc__ = _DOCSTRING.format(name=family.__name__)
    return make


def random_variable(
    distribution: Any,
    sample_shape: int | Sequence[int] = (),
    *,
    value: Any = None,
    name: str | None = None,
    infer: dict | None = None,
) -> RandomVariable:
    """A random variable with any Pyro distribution.

    Args:
        distribution: A Pyro distribution.
        sample_shape: Leading axes of independent draws.
        value: The value to take; nothing is drawn, and a named variable is observed.
        name: Makes it a Pyro site. Enclosing plates take the leading axes of
            ``sample_shape + batch_shape``, and the axes that remain become event axes.
        infer: Passed to ``pyro.sample``.
    """
    if isinstance(sample_shape, int | np.integer):
        sample_shape = [sample_shape]
    sample_shape = torch.Size(sample_shape)
    if value is not None:
        value = as_value(value, distribution)
    if name is not None and am_i_wrapped():
        site, event_axes = site_distribution(name, distribution, sample_shape, value)
        infer = {**(infer or {}), WRAPPED_AXES: event_axes}
        value = pyro.sample(name, site.to_event(event_axes), obs=value, infer=infer)  # type: ignore[arg-type]
    elif value is None:
        value = distribution(sample_shape)
    else:
        check_value_shape(name, sample_shape + distribution.shape(), value)
    return RandomVariable.wrap(value, distribution, name)


def as_value(value: Any, distribution: Any) -> Tensor:
    """``value`` as a tensor that ``distribution`` can score: floats, or indices for categories."""
    if isinstance(value, RandomVariable):
        value = value.value
    while not isinstance(distribution, dist.Categorical) and hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    if not isinstance(distribution, dist.Categorical):
        return as_float_tensor(value)
    codes = value if isinstance(value, Tensor) else to_tensor(value, torch.float64)
    # Fractions stay as they are, for the distribution's own check to refuse.
    return codes if codes.is_floating_point() and codes.frac().any() else codes.long()


def _as_parameter(argument: Any) -> Any:
    """Arrays become floats: beside an integer tensor, torch would cut a scale of 1.5 to 1."""
    if isinstance(argument, list | tuple) and any(isinstance(item, Tensor) for item in argument):
        return torch.stack([as_float_tensor(item) for item in argument])  # keeps their gradients
    is_numbers = isinstance(argument, list | tuple) and all(
        isinstance(item, int | float | list | tuple) for item in argument
    )
    is_array = hasattr(argument, "__array__") and not isinstance(argument, np.integer)
    return as_float_tensor(argument) if is_array or (is_numbers and argument) else argument
