"""Bijections from unconstrained space onto a distribution's support."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import (
    Beta,
    ComposeTransform,
    ExpTransform,
    Independent,
    Transform,
    TransformedDistribution,
    Uniform,
    VonMises,
    biject_to,
    constraints,
)
from torch.distributions.transforms import identity_transform
from torch.nn.functional import logsigmoid

from inference.program.constraints import ungrouped

_EXP = ExpTransform()
_INTERVALS = constraints.interval, constraints.half_open_interval


def base_support(fn: Any) -> Any:
    """The support of one element or event of `fn`; None if it declares none."""
    try:
        support = ungrouped(fn.support)
    except (AttributeError, NotImplementedError):
        return None
    # A mixture wraps its components' support, which is its own only if they all share it.
    if type(support).__name__ == "MixtureSameFamilyConstraint":
        shared = base_support(_mixture(fn).component_distribution)
        if not any(isinstance(bound, Tensor) for bound in vars(shared).values()):
            return shared
    return support


def _mixture(fn: Any) -> Any:
    """The mixture beneath any wrappers."""
    while not hasattr(fn, "component_distribution"):
        fn = fn.base_dist
    return fn


def bijection(fn: Any) -> Transform:
    """A bijection onto the support that `fn` has now; NotImplementedError if there is none."""
    while isinstance(fn, Independent) or hasattr(fn, "_mask"):
        fn = fn.base_dist
    if isinstance(fn, VonMises):
        # Its declared support is the real line, on which the density has no finite integral.
        return biject_to(constraints.interval(-math.pi, math.pi))
    if getattr(type(fn), "support", None) is TransformedDistribution.support:
        # It declares the range of its last transform, even when the base fills only part of it.
        inner = bijection(fn.base_dist)
        if inner is not identity_transform and all(part.bijective for part in fn.transforms):
            return ComposeTransform([inner, *fn.transforms])
    support = base_support(fn)
    if support is constraints.real:
        return identity_transform
    if support is constraints.positive or support is constraints.nonnegative:
        return _EXP
    if support is constraints.lower_cholesky:
        return _TriangleTransform(square=False)
    if support is constraints.positive_definite or support is constraints.positive_semidefinite:
        return _TriangleTransform(square=True)
    if isinstance(fn, Uniform | Beta) or not isinstance(support, _INTERVALS):
        return biject_to(support)
    return _IntervalTransform(support.lower_bound, support.upper_bound)


def unconstrained_shape(transform: Transform, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Shape of the input that `transform` maps to `shape`."""
    # Elementwise transforms would work this out with torch.broadcast_shapes, which loads SymPy.
    return tuple(shape if transform.codomain.event_dim == 0 else transform.inverse_shape(shape))


class _IntervalTransform(Transform):
    """Onto an interval whose ends may be infinite, entry by entry, as in truncations and tails."""

    domain = constraints.real
    codomain = constraints.real
    bijective = True

    def __init__(self, lower: Tensor | float, upper: Tensor | float) -> None:
        super().__init__()
        lower, upper = torch.as_tensor(lower), torch.as_tensor(upper)
        self.below, self.above = lower > -math.inf, upper < math.inf
        # Finite stand-ins keep the gradients of the unused cases finite.
        self.lower, self.upper = lower.where(self.below, 0.0), upper.where(self.above, 0.0)
        self.width = (self.upper - self.lower).where(self.below & self.above, 1.0)

    def _choose(self, both: Tensor, lower: Tensor, upper: Tensor, neither: Tensor) -> Tensor:
        return both.where(self.above, lower).where(self.below, upper.where(self.above, neither))

    def _call(self, x: Tensor) -> Tensor:
        distance = x.where(self.below != self.above, 0.0).exp()
        inside = self.lower + self.width * x.sigmoid()
        return self._choose(inside, self.lower + distance, self.upper - distance, x)

    def _inverse(self, y: Tensor) -> Tensor:
        from_lower, from_upper = (y - self.lower).log(), (self.upper - y).log()
        return self._choose(from_lower - from_upper, from_lower, from_upper, y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        inside = self.width.log() + logsigmoid(x) + logsigmoid(-x)
        return self._choose(inside, x, x, torch.zeros_like(x))


class _TriangleTransform(Transform):
    """n(n+1)/2 reals to a Cholesky factor L with a log diagonal, or to L L^T if `square`.

    The log-determinant is sum_i log L_ii, plus n log 2 + sum_i (n - i) log L_ii for the square
    (i from 0; Stan Reference Manual, "Covariance matrices").
    """

    domain = constraints.real_vector
    codomain = constraints.lower_cholesky
    bijective = True

    def __init__(self, square: bool) -> None:
        super().__init__()
        self.square = square

    def _call(self, x: Tensor) -> Tensor:
        size = self.forward_shape(x.shape)[-1]
        rows, columns = torch.tril_indices(size, size, -1, device=x.device)
        source = torch.zeros(size, size, dtype=torch.long, device=x.device)
        source[rows, columns] = size + torch.arange(len(rows), device=x.device)
        factor = x[..., source].tril(-1) + x[..., :size].exp().diag_embed()
        return factor @ factor.mT if self.square else factor

    def _inverse(self, y: Tensor) -> Tensor:
        factor = torch.linalg.cholesky(y) if self.square else y
        rows, columns = torch.tril_indices(y.shape[-1], y.shape[-1], -1, device=y.device)
        return torch.cat([factor.diagonal(0, -2, -1).log(), factor[..., rows, columns]], -1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        size = y.shape[-1]
        if not self.square:
            return x[..., :size].sum(-1)
        powers = torch.arange(size + 1, 1, -1, device=x.device)
        return (powers * x[..., :size]).sum(-1) + size * math.log(2)

    def forward_shape(self, shape: Any) -> Any:
        size = math.isqrt(2 * shape[-1])
        return (*shape[:-1], size, size)

    def inverse_shape(self, shape: Any) -> Any:
        return (*shape[:-2], shape[-1] * (shape[-1] + 1) // 2)
