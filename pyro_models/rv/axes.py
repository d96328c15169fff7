"""Which axes of a random variable belong to plates and which are event axes."""

from itertools import islice, zip_longest
from typing import Any

import numpy as np
import torch
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.runtime import _ENUM_ALLOCATOR, _PYRO_STACK, get_plates
from torch import Tensor

from inference.program.density import EnumeratedRun


def site_shape(
    name: str | None, distribution: Any, sample_shape: torch.Size, value: Tensor | None
) -> torch.Size:
    """``sample_shape + batch_shape``, widened to cover ``value`` if there is one."""
    shape = sample_shape + distribution.batch_shape
    if value is None:
        return shape
    event_shape = distribution.event_shape
    check_value_shape(name, shape + event_shape, value)
    return torch.Size(np.broadcast_shapes(shape, value.shape[: value.dim() - len(event_shape)]))


def check_value_shape(name: str | None, shape: torch.Size, value: Tensor) -> None:
    """Refuse a value that would be scored more than once against a distribution of ``shape``."""
    # Axes for enumeration and for vectorised draws lie on the left, and data rightly lacks them.
    pairs = zip_longest(reversed(shape), reversed(value.shape), fillvalue=1)
    shared = value.dim() if _enumerating() or _vectorising() else None
    if any(size not in (1, given) for size, given in islice(pairs, shared)):
        label = "A random variable" if name is None else f"Site {name!r}"
        raise ValueError(
            f"{label} has a value of shape {tuple(value.shape)} but a distribution of shape "
            f"{tuple(shape)}. Reshape one of them so that the two agree."
        )


def count_event_axes(name: str, distribution: Any, shape: torch.Size, value: Tensor | None) -> int:
    """How many trailing axes of the batch shape ``shape`` no plate takes."""
    plates = [plate for plate in get_plates() if plate.dim is not None]
    depth = max((-plate.dim for plate in plates if plate.dim is not None), default=0)
    if _enumerating() and len(distribution.batch_shape) >= -_first_enumeration_axis():
        rank = _value_rank(name, value) - len(distribution.event_shape)
    else:
        rank = len(shape)
    event_axes = max(rank - depth, 0)

    plated = shape[: len(shape) - event_axes]
    for plate in plates:
        assert plate.dim is not None
        if len(plated) >= -plate.dim and plated[plate.dim] not in (1, plate.size):
            raise ValueError(
                f"Site {name!r} has shape {tuple(shape)} inside plate {plate.name!r} of size "
                f"{plate.size}. Plates take a random variable's leading axes: start its shape "
                f"with {plate.size} or 1, or use pyro.sample with .to_event to place the axes."
            )
    return event_axes


def _enumerating() -> bool:
    """Whether an engine has laid a discrete latent's values along an axis in this run."""
    active = any(isinstance(handler, EnumMessenger | EnumeratedRun) for handler in _PYRO_STACK)
    return active and _ENUM_ALLOCATOR.next_available_id > 0


def _first_enumeration_axis() -> int:
    return max(_ENUM_ALLOCATOR.dim_to_id, default=_ENUM_ALLOCATOR.next_available_dim)


def _vectorising() -> bool:
    """Whether Pyro's ELBO or Predictive is running many draws at once."""
    names = ("num_particles_vectorized", "_num_predictive_samples")
    return any(plate.name in names for plate in get_plates())


def _value_rank(name: str, value: Tensor | None) -> int:
    """The rank of the site's value, which has no enumeration axes to confuse with event axes."""
    for handler in _PYRO_STACK:
        if isinstance(handler, EnumeratedRun) and name in handler.sites:
            return len(handler.sites[name].shape)
        if isinstance(handler, ConditionMessenger) and isinstance(handler.data, dict):
            value = handler.data.get(name, value)
    if value is None:
        raise ValueError(
            f"Site {name!r} may depend on an enumerated latent, so its event axes cannot be told "
            f"from its shape. Write it as pyro.sample({name!r}, distribution.to_event(n))."
        )
    return np.ndim(value)
