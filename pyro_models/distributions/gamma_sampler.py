"""Reparameterised draws of the logarithm of a standard Gamma variable."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import grid_sample

# Below this many elements, torch's scalar kernels beat a few dozen vectorised operations.
VECTORISED_FROM = 4096


def log_standard_gamma(concentration: Tensor) -> Tensor:
    """Draw ``log G`` with ``G ~ Gamma(concentration, 1)``, differentiably and elementwise.

    ``log G = log Gamma(a + 1) + log(U) / a`` for uniform ``U``, which cannot underflow.
    """
    if concentration.dtype == torch.float32 and concentration.numel() >= VECTORISED_FROM:
        return _VectorisedLogGamma.apply(concentration)
    log_uniform = torch.log1p(-torch.rand_like(concentration))
    return torch._standard_gamma(concentration + 1).log() + log_uniform / concentration


class _VectorisedLogGamma(torch.autograd.Function):
    """One round of Marsaglia and Tsang (2000) on the whole tensor; torch redraws the rejects.

    The gradient is the implicit one of Figurnov, Mohamed and Mnih (2018).
    """

    @staticmethod
    def forward(ctx: Any, concentration: Tensor) -> Tensor:
        small = concentration.reshape(-1)
        centre = small + 2 / 3
        normal = torch.randn_like(small)
        step = centre.rsqrt().mul_(normal).div_(3).clamp_(min=-1)
        log_cube = step.log1p().mul_(3)
        # log(acceptance) = 3 centre (log1p(s) - s + s^2 / 2 - s^3 / 3) for the step s.
        series = (step - 1.5).mul_(step).add_(3).mul_(step)
        log_acceptance = series.neg_().add_(log_cube).mul_(centre)
        # Given acceptance, uniform / acceptance is a fresh uniform, which saves drawing one.
        log_uniform = torch.rand_like(small).neg_().log1p_().sub_(log_acceptance)
        log_boosted = log_cube.add_(centre.log_())

        rejected = (log_uniform > 0).nonzero().squeeze(1)
        redrawn = torch._standard_gamma(small[rejected] + 1)
        log_boosted[rejected] = redrawn.log()
        log_uniform[rejected] = torch.rand_like(redrawn).neg_().log1p_()

        log_shrinkage = log_uniform.div_(small)
        ctx.save_for_backward(concentration, log_boosted, log_shrinkage)
        return (log_boosted + log_shrinkage).view(concentration.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        concentration, log_boosted, log_shrinkage = ctx.saved_tensors
        small = concentration.reshape(-1)
        slope = _log_gamma_slope(small + 1, log_boosted).addcdiv_(log_shrinkage, small, value=-1)
        return slope.view(grad.shape).mul_(grad)


def _log_gamma_slope(shape: Tensor, log_draw: Tensor) -> Tensor:
    """``d log G / d shape`` at a fixed quantile, for ``shape >= 1``, read from a table."""
    inverse = shape.reciprocal()
    point = shape.new_empty(1, 1, len(shape), 2)
    point[..., 0] = (log_draw - shape.log()).sub_(_TABLE_CENTRE).div_(_TABLE_RADIUS)
    point[..., 1] = inverse.mul(2).sub_(1)
    table = _slope_table(shape.device)
    scaled = grid_sample(table, point, padding_mode="border", align_corners=True)
    return scaled.view(-1).mul_(inverse)


# The table spans log(G / shape) from -20 to 4, which holds all but 3e-9 of the draws.
_TABLE_CENTRE, _TABLE_RADIUS = -8.0, 12.0


@cache
def _slope_table(device: torch.device) -> Tensor:
    """``shape * d log G / d shape``, a smooth function of ``1 / shape`` and ``log(G / shape)``."""
    options: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
    shape = 1 / torch.linspace(0, 1, 65, **options).clamp(min=1e-4)[:, None]
    ratio = (_TABLE_CENTRE + _TABLE_RADIUS * torch.linspace(-1, 1, 769, **options)).exp()
    draw = shape * ratio
    table = torch._standard_gamma_grad(shape.expand_as(draw), draw) / ratio
    # Far below a large shape the density underflows; no draw lands there.
    return table.nan_to_num(0, 0, 0)[None, None].to(device, torch.float32)
