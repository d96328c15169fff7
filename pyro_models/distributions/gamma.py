"""A Gamma distribution that is right for small shapes and cheap for large tensors."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions.kl import register_kl

from inference.program.log_space import LogSpaceTensor
from pyro_models.distributions.gamma_sampler import log_gamma
from pyro_models.distributions.kernels import elementwise, worth_fusing


class Gamma(dist.Gamma):
    """Gamma(concentration, rate), drawn in log space.

    A draw is an ordinary positive value whose ``log`` is exact even where the value is too small
    for its dtype, so densities and their gradients are right for any concentration.
    """

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        concentration = self.concentration.expand(self._extended_shape(sample_shape))
        return LogSpaceTensor.from_log(log_gamma(concentration, self.rate))


@register_kl(Gamma, torch.distributions.Gamma)
def _kl_gamma_gamma(q: Gamma, p: torch.distributions.Gamma) -> Tensor:
    """``(a - b) digamma(a) - lgamma(a) - a + lgamma(b) - b log(r) + a r``.

    ``a`` and ``b`` are the concentrations of ``q`` and ``p``, and ``r = p.rate / q.rate``.
    """
    shape, prior_shape = q.concentration, _unexpanded(p.concentration)
    if _is_constant(prior_shape) and worth_fusing(shape, q.rate, p.rate):
        from pyro_models.distributions.kernels.gamma import divergences

        if _is_constant(prior_rate := _unexpanded(p.rate)):
            inputs = [shape, torch.broadcast_tensors(q.rate, p.rate)[0]]
            return elementwise(divergences, inputs, prior_shape.item(), prior_rate.item())
        return elementwise(divergences, [shape, q.rate / p.rate], prior_shape.item(), 1.0)
    wide = shape.double()  # the terms grow as a log(a) and nearly cancel
    special = ((wide - prior_shape) * wide.digamma() - wide.lgamma() - wide).to(shape.dtype)
    ratio = p.rate / q.rate
    return (special + prior_shape.lgamma()).addcmul(shape, ratio) - prior_shape * ratio.log()


def _is_constant(tensor: Tensor) -> bool:
    return tensor.numel() == 1 and not tensor.requires_grad


def _unexpanded(tensor: Tensor) -> Tensor:
    """Undo ``expand``, so that a prior's one shape costs one ``lgamma``."""
    if tensor.requires_grad:
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
