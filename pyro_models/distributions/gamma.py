"""A Gamma distribution that is right for small shapes and cheap for large tensors."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributions.kl import register_kl

from pyro_models.distributions.gamma_sampler import VECTORISED_FROM, log_standard_gamma
from pyro_models.distributions.log_space import LogSpaceTensor


class Gamma(dist.Gamma):
    """Gamma(concentration, rate), drawn in log space.

    A draw is an ordinary positive value whose ``log`` is exact even where the value is too small
    for its dtype, so densities and their gradients are right for any concentration.
    """

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        concentration = self.concentration.expand(self._extended_shape(sample_shape))
        return LogSpaceTensor.from_log(log_standard_gamma(concentration) - self.rate.log())


@register_kl(Gamma, torch.distributions.Gamma)
def _kl_gamma_gamma(q: Gamma, p: torch.distributions.Gamma) -> Tensor:
    """``(a - b) digamma(a) - lgamma(a) - a + lgamma(b) - b log(r) + a r``.

    ``a`` and ``b`` are the concentrations of ``q`` and ``p``, and ``r = p.rate / q.rate``.
    """
    shape, prior_shape = q.concentration, _unexpanded(p.concentration)
    if shape.dtype == torch.float32 and shape.numel() >= VECTORISED_FROM:
        special = _StirlingTerms.apply(shape, prior_shape)
    else:
        wide = shape.double()  # the terms grow as a log(a) and nearly cancel
        special = ((wide - prior_shape) * wide.digamma() - wide.lgamma() - wide).to(shape.dtype)
    ratio = p.rate / q.rate
    return (special + prior_shape.lgamma()).addcmul(shape, ratio) - prior_shape * ratio.log()


def _unexpanded(tensor: Tensor) -> Tensor:
    """Undo ``expand``, so that a prior's one shape costs one ``lgamma``."""
    if tensor.requires_grad:
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


class _StirlingTerms(torch.autograd.Function):
    """``(a - b) digamma(a) - lgamma(a) - a`` from Stirling's series at ``a + 3``.

    Torch's digamma and trigamma are scalar loops. Here the large terms also cancel on paper,
    which keeps the error near float32 rounding for any ``a``.
    """

    @staticmethod
    def forward(ctx: Any, shape: Tensor, prior_shape: Tensor) -> Tensor:
        shifted = shape + 3
        inverse = shifted.reciprocal()
        square = inverse * inverse
        log_shifted = shifted.log_()
        first, second, third = shape.reciprocal(), (shape + 1).reciprocal_(), (shape + 2)
        third.reciprocal_()

        # log(a + 3) - digamma(a), trigamma(a), and the remainder of Stirling's formula.
        gap = _horner(square, 1 / 252, -1 / 120, 1 / 12).mul_(square).add_(inverse, alpha=0.5)
        gap.add_(first).add_(second).add_(third)
        trigamma = _horner(square, 1 / 42, -1 / 30, 1 / 6).mul_(inverse).add_(0.5)
        trigamma.mul_(square).add_(inverse)
        trigamma.addcmul_(first, first).addcmul_(second, second).addcmul_(third, third)
        remainder = _horner(square, 1 / 1260, -1 / 360, 1 / 12).mul_(inverse)

        excess = shape - prior_shape
        ctx.save_for_backward((excess * trigamma).sub_(1), gap, log_shifted)
        negated = remainder.add_(first.mul_(second).mul_(third).log_())
        negated = excess.mul_(gap).add_(negated).addcmul_(log_shifted, prior_shape + 2.5)
        return negated.neg_().add_(3 - 0.5 * math.log(2 * math.pi))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        slope, gap, log_shifted = ctx.saved_tensors
        return grad * slope, grad * (gap - log_shifted) if ctx.needs_input_grad[1] else None


def _horner(x: Tensor, quadratic: float, linear: float, constant: float) -> Tensor:
    return (x * quadratic).add_(linear).mul_(x).add_(constant)
