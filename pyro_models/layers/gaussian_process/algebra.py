"""Gaussian algebra on Cholesky factors.

Matrices have a leading axis of length 1, when the units share a kernel, or of length ``units``.
Function values are (..., units, rows). A shared factor is never copied for each unit.
"""

import math
from typing import ClassVar

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor

# Added to a diagonal, relative to its mean. Without noise, a kernel matrix is singular to rounding.
NOISE_FREE_JITTER = 1e-8
NOISY_JITTER = 1e-10


def add_diagonal(matrix: Tensor, amount: Tensor) -> Tensor:
    """``matrix + amount * I``, with one ``amount`` for each matrix."""
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return matrix + amount[..., None, None] * identity


def mean_diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1).mean(-1)


def add_jitter(matrix: Tensor) -> Tensor:
    return add_diagonal(matrix, NOISE_FREE_JITTER * mean_diagonal(matrix))


def whiten(factor: Tensor, values: Tensor) -> Tensor:
    """``L^-1 v`` for the values of each unit."""
    if len(factor) == 1:
        columns = values.reshape(-1, values.shape[-1]).mT
        return torch.linalg.solve_triangular(factor[0], columns, upper=False).mT.reshape_as(values)
    return torch.linalg.solve_triangular(factor, values[..., None], upper=False)[..., 0]


def project(values: Tensor, matrix: Tensor) -> Tensor:
    """``v^T A`` for the values of each unit."""
    if len(matrix) == 1:
        return values @ matrix[0]
    return torch.einsum("...um,umn->...un", values, matrix)


def standard_deviation(variance: Tensor) -> Tensor:
    """A square root whose gradient stays finite where rounding leaves no variance."""
    return variance.clamp_min(1e-30).sqrt()


class JointOutputs(TorchDistribution):
    """A normal over (rows, units) whose units are independent and whose rows are correlated.

    ``loc`` is (rows, units). ``factor`` is (1 or units, rows, rows), the lower Cholesky factor of
    the covariance between rows; the density is computed in its dtype.
    """

    arg_constraints: ClassVar[dict] = {}
    support = constraints.independent(constraints.real, 2)
    has_rsample = True

    def __init__(self, loc: Tensor, factor: Tensor, dtype: torch.dtype) -> None:
        self.loc, self.factor, self.dtype = loc, factor, dtype
        super().__init__(event_shape=loc.shape)

    @property
    def mean(self) -> Tensor:
        return self.loc.to(self.dtype)

    @property
    def variance(self) -> Tensor:
        return self.factor.square().sum(-1).mT.expand_as(self.loc).to(self.dtype)

    def colour(self, white: Tensor) -> Tensor:
        """Turn standard normal values of shape (..., rows, units) into a draw."""
        deviation = project(white.mT.to(self.factor), self.factor.mT).mT
        return (self.loc + deviation).to(self.dtype)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        shape = (*sample_shape, *self.event_shape)
        return self.colour(torch.randn(shape, dtype=self.loc.dtype, device=self.loc.device))

    def log_prob(self, value: Tensor) -> Tensor:
        if value.shape[-2:] != self.event_shape:
            raise ValueError(
                f"The Gaussian process has outputs of shape {tuple(self.event_shape)}, which is "
                f"(rows, units); got {tuple(value.shape)}. For one unit, pass y[:, None]."
            )
        rows, units = self.event_shape
        squares = whiten(self.factor, (value - self.loc).mT).square().sum((-2, -1))
        half_log_det = self.factor.diagonal(dim1=-2, dim2=-1).log().sum(-1).mean()
        constant = rows * math.log(2 * math.pi) / 2
        return (-squares / 2 - units * (half_log_det + constant)).to(self.dtype)
