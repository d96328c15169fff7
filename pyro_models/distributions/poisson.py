"""Poisson likelihoods for large counts and for sparse count matrices."""

from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributions import constraints
from torch.nn.functional import pad

from inference.program.callers import is_watched
from inference.program.corrections import LARGEST_FLOAT32_COUNT
from pyro_models.distributions.kernels import FUSED_FROM, as_array


class Poisson(dist.Poisson):
    """Poisson(rate), scored in float64 so that large counts keep their digits."""

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        rate, count = self.rate.double(), value.double()
        # A zero count must not see the rate inside the logarithm, whose slope is infinite at zero.
        log_rate = torch.where(count > 0, rate, 1.0).log()
        return (count * log_rate - rate - _log_factorials(count)).to(self.rate.dtype)


class FactorizedPoisson(dist.TorchDistribution):
    """Rows of independent counts with rates ``loadings @ weights``, scored without that product.

    ``log p(x) = sum over non-zero x of (x log(rate) - log(x!)) - loadings @ weights.sum(-1)``, so
    time and memory follow the non-zero counts (Gopalan, Hofman and Blei 2015).

    Args:
        loadings: Non-negative, shape ``(..., rows, factors)``.
        weights: Non-negative, shape ``(..., factors, features)``.

    The batch shape is ``(..., rows)`` and the event shape ``(features,)``. Draws are dense;
    ``log_prob`` takes dense counts or a sparse ``(rows, features)`` matrix.
    """

    arg_constraints: ClassVar[dict] = {}
    support = constraints.independent(constraints.nonnegative_integer, 1)

    def __init__(self, loadings: Tensor, weights: Tensor, validate_args: bool | None = None):
        self.loadings, self.weights = loadings, weights
        leading = torch.broadcast_tensors(loadings[..., 0], weights[..., :1, 0])[0].shape
        super().__init__(leading, weights.shape[-1:], validate_args=validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "FactorizedPoisson":
        loadings = self.loadings.expand(*batch_shape, -1)
        return FactorizedPoisson(loadings, self.weights, self._validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loadings @ self.weights

    @property
    def variance(self) -> Tensor:
        return self.mean

    def sample(self, sample_shape: Any = ()) -> Tensor:
        with torch.no_grad():
            return torch.poisson(self.mean.expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        if value.layout == torch.strided:
            return Poisson(self.mean, validate_args=self._validate_args).log_prob(value).sum(-1)
        if value.shape != (self.batch_shape[-1], *self.event_shape):
            raise ValueError(
                f"Expected sparse counts of shape {(self.batch_shape[-1], *self.event_shape)}, "
                f"got {tuple(value.shape)}."
            )
        counts = value.to_sparse_csr()
        if len(self.batch_shape) == 1:
            return _sparse_log_prob(self.loadings, self.weights, counts)
        leading = self.batch_shape[:-1]
        loadings = self.loadings.expand(*leading, -1, -1).flatten(end_dim=-3)
        weights = self.weights.expand(*leading, -1, -1).flatten(end_dim=-3)
        pairs = zip(loadings, weights, strict=True)
        return torch.stack([_sparse_log_prob(*pair, counts) for pair in pairs]).view(*leading, -1)


def rates_at_counts(loadings: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """``loadings @ weights`` at the stored entries of the CSR tensor ``counts``, in their order."""
    # The fused loops check no index, so torch is left to refuse shapes that do not match.
    matched = counts.shape == (len(loadings), weights.shape[1]) and len(weights) == len(loadings.T)
    if matched and loadings.dtype == weights.dtype and _worth_fusing(counts.values(), loadings):
        return _SampledProduct.apply(loadings, weights, counts)
    return torch.sparse.sampled_addmm(counts.to(loadings.dtype), loadings, weights, beta=0).values()


def _worth_fusing(counts: Tensor, like: Tensor) -> bool:
    floats = like.dtype in (torch.float32, torch.float64)
    return floats and like.is_cpu and not is_watched() and counts.numel() >= FUSED_FROM


def _log_factorials(counts: Tensor) -> Tensor:
    if counts.requires_grad or not _worth_fusing(counts, counts):
        return (counts + 1).lgamma()
    from pyro_models.distributions.kernels import sparse

    result = counts.new_empty(counts.shape)
    sparse.log_factorials(as_array(counts).ravel(), as_array(result).ravel())
    return result


def _sparse_log_prob(loadings: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    dtype, values = loadings.dtype, counts.values()
    if len(values) and values.max() > LARGEST_FLOAT32_COUNT:
        loadings, weights = loadings.double(), weights.double()
    values = values.to(loadings.dtype)
    # The floor keeps a stored zero, or a rate that has underflowed, from giving NaN.
    rates = rates_at_counts(loadings, weights, counts) + torch.finfo(loadings.dtype).tiny
    terms = values * rates.log() - _log_factorials(values)
    row_sums = torch.segment_reduce(terms, "sum", offsets=counts.crow_indices(), unsafe=True)
    return (row_sums - loadings @ weights.sum(-1)).to(dtype)


class _SampledProduct(torch.autograd.Function):
    """Torch's own backward pass for this product sorts the entries by column at every call."""

    @staticmethod
    def forward(ctx: Any, loadings: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        from pyro_models.distributions.kernels import sparse

        ctx.factors = len(weights)
        padded = pad(loadings, (0, -ctx.factors % sparse.LANES))
        by_feature = weights.new_zeros(weights.shape[1], padded.shape[1])
        sparse.transpose(as_array(weights), as_array(by_feature))
        offsets, columns = counts.crow_indices(), counts.col_indices()
        cuts = sparse.bands(*map(as_array, (offsets, columns, by_feature)))
        parts = torch.from_numpy(cuts), columns, padded, by_feature
        ctx.save_for_backward(*parts)
        rates = loadings.new_empty(len(counts.values()))
        sparse.products(*map(as_array, (*parts, rates)))
        return rates

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        from pyro_models.distributions.kernels import sparse

        parts = ctx.saved_tensors
        grad_loadings, by_feature = (part.new_zeros(part.shape) for part in parts[2:])
        sparse.add_gradients(*map(as_array, (*parts, grad, grad_loadings, by_feature)))
        grad_weights = grad.new_empty(ctx.factors, len(by_feature))
        sparse.transpose(as_array(by_feature), as_array(grad_weights))
        return grad_loadings[:, : ctx.factors], grad_weights, None
