"""Poisson likelihoods for large counts and for sparse count matrices."""

import warnings
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributions import constraints
from torch.nn.functional import embedding_bag

# A count k has terms of size k log(k) that nearly cancel; up to here float32 loses under 1e-3.
_LARGEST_FLOAT32_COUNT = 1000


class Poisson(dist.Poisson):
    """Poisson(rate), scored in float64 so that large counts keep their digits."""

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        rate, count = self.rate.double(), value.double()
        # A zero count must not see the rate inside the logarithm, whose slope is infinite at zero.
        log_rate = torch.where(count > 0, rate, 1.0).log()
        return (count * log_rate - rate - (count + 1).lgamma()).to(self.rate.dtype)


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


def csr_tensor(offsets: Tensor, columns: Tensor, values: Tensor, shape: Any) -> Tensor:
    """A CSR tensor from valid parts, without torch's notice that the layout is in beta."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        return torch.sparse_csr_tensor(offsets, columns, values, shape, check_invariants=False)


def rates_at_counts(loadings: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """``loadings @ weights`` at the stored entries of the CSR tensor ``counts``, in their order."""
    return _SampledProduct.apply(loadings, weights, counts.to(loadings.dtype))


def _sparse_log_prob(loadings: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    dtype, values = loadings.dtype, counts.values()
    if len(values) and values.max() > _LARGEST_FLOAT32_COUNT:
        loadings, weights = loadings.double(), weights.double()
    values = values.to(loadings.dtype)
    # The floor keeps a stored zero, or a rate that has underflowed, from giving NaN.
    rates = rates_at_counts(loadings, weights, counts) + torch.finfo(loadings.dtype).tiny
    terms = values * rates.log() - (values + 1).lgamma()
    row_sums = torch.segment_reduce(terms, "sum", offsets=counts.crow_indices(), unsafe=True)
    return (row_sums - loadings @ weights.sum(-1)).to(dtype)


class _SampledProduct(torch.autograd.Function):
    """Torch's own backward pass for this product transposes a CSR matrix, at thrice the cost."""

    @staticmethod
    def forward(ctx: Any, loadings: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        loadings, by_feature = loadings.contiguous(), weights.T.contiguous()
        ctx.save_for_backward(loadings, by_feature, counts.crow_indices(), counts.col_indices())
        return torch.sparse.sampled_addmm(counts, loadings, by_feature.T, beta=0).values()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        loadings, by_feature, offsets, columns = ctx.saved_tensors
        grad_loadings = grad_weights = None
        if ctx.needs_input_grad[0]:
            grad_loadings = _weighted_sums(by_feature, columns, offsets, grad)
        if ctx.needs_input_grad[1]:
            order = columns.argsort(stable=True)
            rows = torch.repeat_interleave(offsets.diff()).index_select(0, order)
            starts = (columns + 1).bincount(minlength=len(by_feature) + 1).cumsum(0)
            by_column = _weighted_sums(loadings, rows, starts, grad.index_select(0, order))
            grad_weights = by_column.T.contiguous()
        return grad_loadings, grad_weights, None


def _weighted_sums(table: Tensor, indices: Tensor, offsets: Tensor, scales: Tensor) -> Tensor:
    """A CSR matrix, given by its parts, times the dense ``table``."""
    return embedding_bag(
        indices,
        table.detach(),
        offsets.to(indices.dtype),
        mode="sum",
        per_sample_weights=scales.contiguous(),
        include_last_offset=True,
    )
