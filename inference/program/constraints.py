"""Looking inside torch's constraints."""

import math
from typing import Any

from torch.distributions import constraints


def ungrouped(constraint: Any) -> Any:
    """`constraint` without the wrappers that group entries into events."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def entrywise(constraint: Any) -> Any:
    """As `ungrouped`, but a mixture also gives way to the constraint of its components."""
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint
    return constraint


def bounds(support: Any) -> tuple[Any, Any]:
    """The lower and upper ends, as numbers or tensors; infinite where it declares none."""
    low, high = (0, 1) if support is constraints.boolean else (-math.inf, math.inf)
    return getattr(support, "lower_bound", low), getattr(support, "upper_bound", high)
