"""Shapes and constraints that reversible layers share."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from inference.program.constraints import ungrouped
from pyro_models.arrays import broadcast


def widened(shape: tuple[int, ...], context: Tensor | None, event_dim: int) -> torch.Size:
    """``shape`` with the leading axes of the context among its batch axes."""
    return broadcast(shape, () if context is None else context.shape[:-1] + (1,) * event_dim)


def sum_last(values: Tensor, axes: int) -> Tensor:
    """The sum over the last ``axes`` axes, which may be none."""
    return values.sum(tuple(range(-axes, 0))) if axes else values


def with_event_dim(constraint: constraints.Constraint, event_dim: int) -> constraints.Constraint:
    """``constraint`` on events of ``event_dim`` axes."""
    missing = event_dim - constraint.event_dim
    return constraints.independent(constraint, missing) if missing > 0 else constraint


def is_real(constraint: constraints.Constraint | None) -> bool:
    """Whether ``constraint`` allows every real value."""
    constraint = ungrouped(constraint)
    if isinstance(constraint, constraints.cat | constraints.stack):
        return all(map(is_real, constraint.cseq))
    return isinstance(constraint, type(constraints.real))


def check_log_det(layer: Any, log_det: Any, x: Tensor, event_dim: int) -> Tensor:
    """The result of a user's ``log_det_jacobian``, which a wrong shape would silently broadcast."""
    shape = x.shape[: x.dim() - event_dim]
    if getattr(log_det, "shape", None) != shape:
        raise ValueError(
            f"{type(layer).__name__}.log_det_jacobian must give shape {tuple(shape)} for an input "
            f"of shape {tuple(x.shape)}; got {tuple(getattr(log_det, 'shape', ()))}. If it sums "
            "over the last axis, set event_dim = 1 on the module."
        )
    return log_det


def check_features(layer: object, values: Tensor, shape: tuple[int, ...]) -> None:
    """Refuse ``values`` unless its last axes have this shape."""
    if values.shape[-len(shape) :] != shape:
        raise ValueError(
            f"{type(layer).__name__} was built for inputs of shape "
            f"(..., {', '.join(map(str, shape))}); got {tuple(values.shape)}."
        )


def checked_context(layer: object, context: Tensor | None, features: int) -> Tensor | None:
    """The context that a layer with this many ``context_features`` reads."""
    if not features:
        return None
    if context is None or context.shape[-1:] != (features,):
        raise ValueError(
            f"{type(layer).__name__} has context_features={features}, so it needs a context of "
            f"shape (..., {features}); got {None if context is None else tuple(context.shape)}."
        )
    return context


def joined(context: Tensor | None, values: Tensor) -> Tensor:
    """``context`` and ``values`` side by side, with their leading axes broadcast."""
    if context is None:
        return values
    batch = broadcast(context.shape[:-1], values.shape[:-1])
    return torch.cat([context.expand(*batch, -1), values.expand(*batch, -1)], -1)
