"""Where a prior's draws really lie."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import (
    Transform,
    TransformedDistribution,
    VonMises,
    biject_to,
    constraints,
    transform_to,
)
from torch.distributions.transforms import IndependentTransform

from inference.program.constraints import bounds, entrywise
from inference.program.sites import unwrap
from inference.program.transforms import base_support, bijection, unconstrained_shape
from inference.variational.sites import Site, base_of

_CONSTANT_SETS = [c for c in vars(constraints).values() if isinstance(c, constraints.Constraint)]


def support_of(distribution: Any) -> constraints.Constraint:
    """The constraint on each entry, however the entries are grouped into events."""
    return entrywise(base_of(distribution).support)


def has_moving_support(site: Site) -> bool:
    """Whether the bounds of the site are computed from latents or parameters that need gradient."""
    ends = bounds(support_of(site["fn"]))
    return any(isinstance(end, Tensor) and end.requires_grad for end in ends)


def has_own_bounds(distribution: Any) -> bool:
    """Whether its support is built from its parameters, unlike the real or the positive numbers."""
    try:
        support = support_of(distribution)
        return not (support.is_discrete or any(support is known for known in _CONSTANT_SETS))
    except NotImplementedError:  # it declares none
        return False


def summarise_bounds(distribution: Any) -> list[float]:
    """A few numbers that change when the bounds do, but not when the site is broadcast."""
    ends = (torch.as_tensor(end).detach().double() for end in bounds(support_of(distribution)))
    return [float(part) for end in ends for part in (end.min(), end.mean(), end.max())]


def same_bounds(first: list[float], second: list[float]) -> bool:
    """Whether two summaries agree, up to the rounding of float32."""
    return np.allclose(first, second, rtol=1e-5, atol=0, equal_nan=True)


class Reached(constraints.Constraint):
    """The range of ``onto``, whose input has shape ``shape``.

    Saved fits name this class by its module, so it must stay here.
    """

    def __init__(self, onto: Transform, shape: tuple[int, ...]) -> None:
        self.onto, self.shape, self.event_dim = onto, shape, onto.codomain.event_dim

    def check(self, value: Tensor) -> Tensor:
        again = self.onto(self.onto.inv(value).clone())
        inside = torch.isclose(again, value, rtol=1e-3, atol=1e-5)
        return inside.flatten(-self.event_dim).all(-1) if self.event_dim else inside

    @property
    def lower_bound(self) -> Tensor:
        return torch.minimum(*self._ends())

    @property
    def upper_bound(self) -> Tensor:
        return torch.maximum(*self._ends())

    def _ends(self) -> list[Tensor]:
        """Exact for a map that acts entry by entry. Another may give NaN."""
        return [self.onto(torch.tensor(end).expand(self.shape)) for end in (-math.inf, math.inf)]


@biject_to.register(Reached)
@transform_to.register(Reached)
def _onto(support: Reached) -> Transform:
    return support.onto


def true_support(prior: Any) -> constraints.Constraint:
    """The support that MCMC uses, as a constraint."""
    onto = bijection(prior)
    if extra := prior.event_dim - onto.codomain.event_dim:
        onto = IndependentTransform(onto, extra)
    return Reached(onto, unconstrained_shape(onto, prior.event_shape))


def overstates_support(prior: Any) -> bool:
    """Whether torch declares more than the density may be integrated over.

    An angle is declared on the whole real line, and a transformed distribution on the whole range
    of its last transform, even if only a part of that is reached.
    """
    prior = unwrap(prior)
    if isinstance(prior, VonMises):
        return True
    if getattr(type(prior), "support", None) is not TransformedDistribution.support:
        return False
    if not all(step.bijective for step in prior.transforms):
        return False
    if base_support(prior.base_dist) in (None, constraints.dependent):
        return False
    reached = [prior.base_dist.support, *(step.codomain for step in prior.transforms)]
    return overstates_support(prior.base_dist) or not all(
        _fills(entrywise(given), entrywise(step.domain))
        for given, step in zip(reached, prior.transforms, strict=False)
    )


def _fills(given: Any, domain: Any) -> bool:
    if given is domain or given.is_discrete:
        return True
    ends = bounds(given)
    return not (given.event_dim or any(map(torch.is_tensor, ends))) and ends == bounds(domain)


class _Confined(TorchDistribution):
    """``prior``, declaring its true support."""

    arg_constraints: dict = {}  # noqa: RUF012

    def __init__(self, prior: Any) -> None:
        self.prior, self.has_rsample = prior, prior.has_rsample
        super().__init__(prior.batch_shape, prior.event_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return true_support(self.prior)

    @property
    def mean(self) -> Tensor:
        return self.prior.mean

    def expand(self, batch_shape: Any, _instance: Any = None) -> "_Confined":
        return _Confined(self.prior.expand(batch_shape))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.prior.sample(torch.Size(sample_shape))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.prior.rsample(torch.Size(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.prior.log_prob(value)


def confined(prior: Any) -> Any:
    return _Confined(prior) if overstates_support(prior) else prior


class TrueSupports(Messenger):
    """Makes each prior declare its true support, which is all that an autoguide asks of it."""

    def _pyro_sample(self, msg: Site) -> None:
        if not msg["is_observed"]:
            msg["fn"] = confined(msg["fn"])


def with_true_supports(model: Callable) -> Callable:
    return TrueSupports()(model)
