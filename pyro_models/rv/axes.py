"""Which axes of a random variable belong to plates and which are event axes."""

from itertools import islice, zip_longest
from typing import Any

import numpy as np
import torch
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.mask_messenger import MaskMessenger
from pyro.poutine.runtime import _ENUM_ALLOCATOR, _PYRO_STACK, get_plates
from torch import Tensor

from inference.program.enumerated import EnumeratedRun
from inference.program.run import Run
from pyro_models.arrays import broadcast
from pyro_models.rv.particles import (
    note_plain_run,
    own_batch_shape,
    particle_plate,
    with_particles_first,
)


def site_distribution(
    name: str, distribution: Any, sample_shape: torch.Size, value: Tensor | None
) -> tuple[Any, int]:
    """The distribution expanded over the site, and how many of its batch axes no plate takes."""
    own_batch, particles = distribution.batch_shape, None
    if not _has_enumeration_axes(distribution):
        particles = particle_plate()
        if particles is None:
            note_plain_run(name, distribution)
        else:
            own_batch = own_batch_shape(name, distribution, sample_shape)
    shape = _site_shape(name, sample_shape + own_batch, distribution.event_shape, value)
    event_axes = _count_event_axes(name, distribution, shape, value, particles)
    if particles is not None and own_batch != distribution.batch_shape:
        padding = [1] * (-particles.dim - 1 + event_axes - len(shape))
        shape = torch.Size([particles.size, *padding, *shape])
        return with_particles_first(distribution, sample_shape, own_batch, shape), event_axes
    if shape != distribution.batch_shape:
        distribution = distribution.expand(shape)
    return distribution, event_axes


def _site_shape(
    name: str, shape: torch.Size, event_shape: torch.Size, value: Tensor | None
) -> torch.Size:
    """The batch shape ``shape``, widened to cover ``value`` if there is one."""
    if value is None:
        return shape
    check_value_shape(name, shape + event_shape, value)
    return broadcast(shape, value.shape[: value.dim() - len(event_shape)])


def check_value_shape(name: str | None, shape: torch.Size, value: Tensor) -> None:
    """Refuse a value that would be scored more than once against a distribution of ``shape``."""
    # Axes for enumeration and for vectorised draws lie on the left, and data rightly lacks them.
    pairs = zip_longest(reversed(shape), reversed(value.shape), fillvalue=1)
    shared = value.dim() if _enumerating() or particle_plate() else None
    if any(size not in (1, given) for size, given in islice(pairs, shared)):
        label = "A random variable" if name is None else f"Site {name!r}"
        raise ValueError(
            f"{label} has a value of shape {tuple(value.shape)} but a distribution of shape "
            f"{tuple(shape)}. Reshape one of them so that the two agree."
        )


def _count_event_axes(
    name: str, distribution: Any, shape: torch.Size, value: Tensor | None, particles: Any
) -> int:
    """How many trailing axes of the batch shape ``shape`` no plate takes."""
    plates = [plate for plate in get_plates() if plate.dim is not None and plate != particles]
    depth = max((-plate.dim for plate in plates if plate.dim is not None), default=0)
    # A mask applies to batch axes only, so those that it spans stay batch axes.
    masks = (handler.mask for handler in _PYRO_STACK if isinstance(handler, MaskMessenger))
    if particles is None:
        depth = max([depth, *(mask.dim() for mask in masks if isinstance(mask, Tensor))])
    if not depth and _is_scored_by_row(name, value):
        depth = 1
    if _has_enumeration_axes(distribution):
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


def _is_scored_by_row(name: str, value: Tensor | None) -> bool:
    """Whether the site is data under an engine that needs no plate to score its rows apart."""
    if not any(isinstance(handler, Run) for handler in _PYRO_STACK):
        return False
    return _observed_value(name, value) is not None


def _observed_value(name: str, value: Tensor | None) -> Any:
    for handler in _PYRO_STACK:
        if isinstance(handler, ConditionMessenger) and isinstance(handler.data, dict):
            value = handler.data.get(name, value)
    return value


def _enumerating() -> bool:
    """Whether an engine has laid a discrete latent's values along an axis in this run."""
    active = any(isinstance(handler, EnumMessenger | EnumeratedRun) for handler in _PYRO_STACK)
    return active and _ENUM_ALLOCATOR.next_available_id > 0


def _has_enumeration_axes(distribution: Any) -> bool:
    if not _enumerating():
        return False
    first = max(_ENUM_ALLOCATOR.dim_to_id, default=_ENUM_ALLOCATOR.next_available_dim)
    return len(distribution.batch_shape) >= -first


def _value_rank(name: str, value: Tensor | None) -> int:
    """The rank of the site's value, which has no enumeration axes to confuse with event axes."""
    for handler in _PYRO_STACK:
        if isinstance(handler, EnumeratedRun) and name in handler.sites:
            return len(handler.sites[name].shape)
    value = _observed_value(name, value)
    if value is None:
        raise ValueError(
            f"Site {name!r} may depend on an enumerated latent, so its event axes cannot be told "
            f"from its shape. Write it as pyro.sample({name!r}, distribution.to_event(n))."
        )
    return np.ndim(value)
