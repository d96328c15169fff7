"""The prior and the variational posterior of whitened inducing values, (units, points)."""

import math
from typing import ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import register_kl

from pyro_models.layers.gaussian_process import algebra


class WhitenedPrior(dist.Independent):
    """Marks a standard normal, against which the KL needs no solve."""


class WhitenedPosterior(dist.TorchDistribution):
    """``N(loc, S S^T)`` for each unit, with ``S = diag(scale) @ mixing``.

    ``loc`` and ``scale`` are (units, points). ``mixing`` is (1 or units, points, points), lower
    triangular with a unit diagonal, or None for the identity. With one mixing matrix for several
    units, ``scale`` is (1, points).
    """

    arg_constraints: ClassVar[dict] = {}
    support = dist.constraints.independent(dist.constraints.real, 2)
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, mixing: Tensor | None) -> None:
        self.loc, self.scale, self.mixing = loc, scale, mixing
        super().__init__(event_shape=loc.shape)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        spread = 1 if self.mixing is None else self.mixing.square().sum(-1)
        return (self.scale.square() * spread).expand_as(self.loc)

    def projected_variance(self, matrix: Tensor) -> Tensor:
        """The variance of each entry of ``v^T A``."""
        if self.mixing is None:
            return algebra.project(self.scale.square(), matrix.square())
        return ((self.scale[..., None] * self.mixing).mT @ matrix).square().sum(-2)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        shape = (*sample_shape, *self.event_shape)
        noise = torch.randn(shape, dtype=self.loc.dtype, device=self.loc.device)
        if self.mixing is not None:
            noise = algebra.project(noise, self.mixing.mT)
        return self.loc + self.scale * noise

    def log_prob(self, value: Tensor) -> Tensor:
        white = (value - self.loc) / self.scale
        if self.mixing is not None:
            white = algebra.whiten(self.mixing, white)
        return -(white.square() / 2 + self.scale.log() + math.log(2 * math.pi) / 2).sum((-2, -1))


@register_kl(WhitenedPosterior, WhitenedPrior)
def _kl_to_standard_normal(posterior: WhitenedPosterior, _: WhitenedPrior) -> Tensor:
    return ((posterior.variance + posterior.loc.square() - 1) / 2 - posterior.scale.log()).sum()
