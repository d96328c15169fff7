"""Normal distributions over a whole tensor, which make few passes over its entries."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Independent, Normal, constraints, kl_divergence, register_kl
from torch.nn.functional import mse_loss

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_NO_SHAPE = torch.Size()


class TensorNormal(dist.TorchDistribution):
    """``Normal(loc, exp(log_scale))`` over one event of ``shape``, to which both broadcast."""

    arg_constraints: dict = {}  # noqa: RUF012
    has_rsample = True
    _noise: Tensor | None = None

    def __init__(self, loc: Tensor, log_scale: Tensor, shape: torch.Size) -> None:
        self.loc, self.log_scale, self.scale = loc, log_scale, log_scale.exp()
        super().__init__(_NO_SHAPE, shape, validate_args=False)

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.real, self.event_dim)

    @property
    def mean(self) -> Tensor:
        return self.loc.expand(self.event_shape)

    @property
    def variance(self) -> Tensor:
        return (self.scale * self.scale).expand(self.event_shape)

    def rsample(self, sample_shape: Any = _NO_SHAPE) -> Tensor:
        return torch.addcmul(self.loc, self.scale, self._draw_noise(sample_shape))

    def deviation(self) -> Tensor:
        """The latest draw less the mean. If there has been no draw, one is made."""
        return self.scale * (self._draw_noise(_NO_SHAPE) if self._noise is None else self._noise)

    def _draw_noise(self, sample_shape: Any) -> Tensor:
        shape = (*sample_shape, *self._event_shape)
        self._noise = torch.randn(shape, dtype=self.loc.dtype, device=self.loc.device)
        return self._noise

    def log_prob(self, value: Tensor) -> Tensor:
        squares = ((value - self.loc) / self.scale).square().flatten(-self.event_dim).sum(-1)
        constant = self.event_shape.numel() * _LOG_ROOT_TWO_PI
        return -0.5 * squares - self.total_log_scale() - constant

    def total_log_scale(self) -> Tensor:
        """The sum of log scales over the event."""
        return self.log_scale.sum() * (self.event_shape.numel() // max(self.log_scale.numel(), 1))


class ScaleMixture(dist.TorchDistribution):
    """Each entry of one event of ``shape`` is N(0, scales[k]^2) with probabilities[k], k = 0, 1."""

    arg_constraints: dict = {}  # noqa: RUF012

    def __init__(self, probabilities: Tensor, scales: Tensor, shape: torch.Size) -> None:
        self.probabilities, self.scales = probabilities, scales
        super().__init__(_NO_SHAPE, shape, validate_args=False)

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.real, self.event_dim)

    @property
    def mean(self) -> Tensor:
        return self.scales.new_zeros(self.event_shape)

    def sample(self, sample_shape: Any = _NO_SHAPE) -> Tensor:
        noise = self.scales.new_empty(self.shape(torch.Size(sample_shape))).normal_()
        first = torch.rand_like(noise) < self.probabilities[0]
        return noise * torch.where(first, self.scales[0], self.scales[1])

    def log_prob(self, value: Tensor) -> Tensor:
        heights = (self.probabilities / self.scales).log() - _LOG_ROOT_TWO_PI
        curvatures, squares = -0.5 / self.scales.square(), value.square()
        first, second = (torch.addcmul(heights[k], squares, curvatures[k]) for k in range(2))
        return torch.logaddexp(first, second).flatten(-self.event_dim).sum(-1)


@register_kl(TensorNormal, TensorNormal)
def _kl(posterior: TensorNormal, prior: TensorNormal) -> Tensor:
    # A small layer's time goes by the number of operations, so each sum is a single one.
    shape, loc, scale = posterior.event_shape, posterior.loc, posterior.scale
    if prior.log_scale.dim() or not loc.shape == scale.shape == shape:
        squares = ((posterior.mean - prior.loc).square() + scale.square()) / prior.variance
        return 0.5 * (squares - 1).sum() + prior.total_log_scale() - posterior.total_log_scale()
    squares = mse_loss(loc, prior.mean, reduction="sum")
    squares = squares + mse_loss(scale, scale.new_zeros(()).expand(shape), reduction="sum")
    logs = (prior.log_scale - 0.5) * shape.numel() - posterior.log_scale.sum()
    return torch.addcdiv(logs, squares, prior.scale.square(), value=0.5)


@register_kl(TensorNormal, Independent)
def _kl_to_any(posterior: TensorNormal, prior: Independent) -> Tensor:
    entries = Normal(posterior.mean, posterior.scale, validate_args=False)
    return kl_divergence(Independent(entries, posterior.event_dim), prior)
