"""Mixtures whose components have different supports."""

import copy
import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Independent, MixtureSameFamily

from inference.program.transforms import base_support


def allow_partial_support(fn: Any) -> Any:
    """`fn`, except that a mixture accepts values that only some of its components can produce.

    Torch rejects those, which would cut the posterior off wherever one component misses a datum.
    """
    if isinstance(fn, Independent | dist.MaskedDistribution):
        base = allow_partial_support(fn.base_dist)
        return fn if base is fn.base_dist else _unvalidated(fn, base_dist=base)
    if not isinstance(fn, MixtureSameFamily):
        return fn
    bounds = getattr(base_support(fn.component_distribution), "__dict__", {}).values()
    if not any(isinstance(bound, Tensor) for bound in bounds):
        return fn
    return _unvalidated(fn, _component_distribution=_ZeroOutside(fn.component_distribution))


def _unvalidated(fn: Any, **attributes: Any) -> Any:
    """A copy of `fn`, and of the distributions beneath it, that scores any value."""
    fn = copy.copy(fn)
    if hasattr(fn, "base_dist") and "base_dist" not in attributes:
        fn.base_dist = _unvalidated(fn.base_dist)
    vars(fn).update(attributes, _validate_args=False)
    return fn


class _ZeroOutside:
    """Components whose density is zero outside their own support."""

    def __init__(self, components: Any) -> None:
        self.components = components

    def log_prob(self, value: Tensor) -> Tensor:
        inside = self.components.support.check(value)
        return torch.where(inside, _unvalidated(self.components).log_prob(value), -math.inf)
