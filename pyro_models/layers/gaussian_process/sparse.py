"""The sparse variational Gaussian process layer."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

import pyro.distributions as dist
import torch
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor, nn
from torch.distributions import Distribution

from inference.options import check_count
from inference.program import ModelError
from inference.program.run import Run
from pyro_models.layers.gaussian_process import algebra
from pyro_models.layers.gaussian_process.base import (
    CHUNK_ROWS,
    KernelLayer,
    finite,
    replace_default,
)
from pyro_models.layers.gaussian_process.inducing import WhitenedPosterior, WhitenedPrior

SITE = "inducing_values"
# Past this many entries in all, full covariances dominate the cost of a step.
MAX_FULL_ENTRIES = 2**20
STARTING_SCALE = 0.1


class SparseGaussianProcess(KernelLayer):
    """A Gaussian process summarised by its values at inducing points ``Z`` (Hensman et al. 2015).

    With ``L L^T = K(Z, Z)`` and ``A = L^-1 K(Z, x)``, the site ``inducing_values`` is
    ``v ~ N(0, I)`` of shape (units, num_inducing), and each row of the output is drawn from
    ``f(x) | v ~ N(mean(x) + A^T v, k(x, x) - A^T A)``. A call maps (..., in_features) to
    (..., units). When training with the layer's own guide, ``v`` is integrated out row by row
    (Salimbeni and Deisenroth 2017).

    Args:
        mean: A GPyTorch mean, or a module from (rows, in_features) to (rows, units). Default zero.
        kernel: A GPyTorch kernel, with batch shape () or (units,). The default is a scaled squared
            exponential with one lengthscale an input.
        inducing_points: (num_inducing, in_features). By default they are taken from the first
            inputs seen in training mode, which also set the lengthscale of a default kernel.
        learn_inducing: Whether the inducing points are trained.
        covariance: Of ``v`` under the guide. By default full, or diagonal for a wide layer.
        residual: Whether outputs include the variance that ``v`` leaves unexplained.
    """

    inducing_points: Tensor
    placed: Tensor

    def __init__(
        self,
        in_features: int,
        units: int,
        num_inducing: int,
        mean: nn.Module | None = None,
        kernel: nn.Module | None = None,
        inducing_points: Any = None,
        learn_inducing: bool = True,
        covariance: Literal["full", "shared", "diagonal"] | None = None,
        residual: bool = True,
    ) -> None:
        super().__init__(in_features, units, mean, kernel)
        num_inducing = check_count("num_inducing", num_inducing)
        if covariance is None:
            is_small = units == 1 or units * num_inducing**2 <= MAX_FULL_ENTRIES
            covariance = "full" if is_small else "diagonal"
        if covariance not in ("full", "shared", "diagonal"):
            raise ValueError(f"covariance is 'full', 'shared' or 'diagonal'; got {covariance!r}.")
        self.num_inducing, self.covariance, self.residual = num_inducing, covariance, residual

        points = torch.randn(num_inducing, in_features)
        if inducing_points is not None:
            points = finite("inducing_points", self._rows(inducing_points)[0].detach().clone())
            if len(points) != num_inducing:
                raise ValueError(f"Got {len(points)} inducing_points; {num_inducing=}.")
        if learn_inducing:
            self.inducing_points = nn.Parameter(points.to(self._like))
        else:
            self.register_buffer("inducing_points", points)
        self.register_buffer("placed", torch.tensor(inducing_points is not None))

        # A draw from the prior, since a layer that starts at zero passes nothing to the next.
        self.loc = nn.Parameter(torch.randn(units, num_inducing))
        shape = 1 if covariance == "shared" else units, num_inducing
        self.log_scale = nn.Parameter(torch.full(shape, math.log(STARTING_SCALE)))
        self.mixing = (
            None if covariance == "diagonal" else nn.Parameter(torch.zeros(*shape, num_inducing))
        )

    def priors(self, values: Mapping[str, Tensor]) -> Iterator[tuple[str, Distribution]]:
        yield from super().priors(values)
        standard = dist.Normal(self.loc.new_zeros(()), 1.0).expand(self.loc.shape)
        yield SITE, WhitenedPrior(standard, 2)

    def posteriors(self) -> dict[str, Distribution]:
        mixing: Tensor | None = self.mixing
        if mixing is not None:
            mixing = algebra.add_diagonal(mixing.tril(-1) * self._step, mixing.new_ones(()))
        own = WhitenedPosterior(self.loc, self.log_scale.exp(), mixing)
        return {**super().posteriors(), SITE: own}

    def variational_parameters(self) -> Iterator[nn.Parameter]:
        yield from super().variational_parameters()
        yield from (p for p in (self.loc, self.log_scale, self.mixing) if p is not None)

    def forward(self, x: Any) -> Tensor:
        x, shape = self._rows(x)
        if not self.placed:
            self._place_if_training(x)
        draw = self.draw()
        # A plain call cannot tell whether positions along further axes belong together.
        posteriors = draw.posteriors if len(shape) <= 2 or draw.check is not None else None
        values = draw.values[SITE] if posteriors is None else posteriors[SITE]
        with self._hyperparameters_at(draw.values):
            output, variance = self._moments(x, values)
        if variance is not None:
            output = output + algebra.standard_deviation(variance) * torch.randn_like(output)
        output = output.mT if posteriors is None else draw.by_row(output.mT.clone())
        return output.reshape(shape)

    def predict(self, x: Any) -> dist.Normal:
        """The distribution of each output under the layer's guide, (..., units)."""
        (x, shape), posterior = self._rows(x), self.posteriors()[SITE]
        with self._hyperparameters_at(self.draw().values):
            mean, variance = self._moments(finite("x", x), posterior)
        assert variance is not None
        scale = algebra.standard_deviation(variance).expand_as(mean)
        return dist.Normal(mean.mT.reshape(shape), scale.mT.reshape(shape))

    @torch.no_grad()
    def place_inducing_points(self, x: Any) -> Self:
        """Spread the inducing points over the distinct rows of ``x``, and scale a default kernel.

        With too few rows, the remaining points are scattered round them.
        """
        rows = finite("x", self._rows(x)[0].detach())
        distinct, count = rows.unique(dim=0), self.num_inducing
        spread = rows.std(0, correction=0)
        if len(distinct) >= count:
            points = distinct[torch.linspace(0, len(distinct) - 1, count).round().long()]
        else:
            points = distinct[torch.arange(count) % len(distinct)]
            scatter = torch.randn(points.shape, generator=torch.Generator().manual_seed(0))
            width = spread / 2 if len(distinct) > 1 else 1
            points[len(distinct) :] += (width * scatter.to(points))[len(distinct) :]
        self.inducing_points.copy_(points)
        if self.has_default_kernel and len(distinct) > 1:
            raw = self.kernel.base_kernel.raw_lengthscale
            replace_default(raw, math.sqrt(self.in_features), spread.norm())
        self.placed.fill_(True)
        return self

    @torch.no_grad()
    def condition(self, x: Any, y: Any, noise: float) -> Self:
        """Set the guide to its optimum for ``y ~ N(f(x), noise)``, a variance (Titsias 2009)."""
        x, y = self._data(x, y)
        if not 0 < noise < math.inf:
            raise ValueError(f"noise is a variance and must be positive; got {noise}.")
        if self.covariance == "shared" and self.kernel.batch_shape.numel() > 1:
            raise ValueError("Units with their own kernels need covariance='full' or 'diagonal'.")
        if not self.placed:
            self.place_inducing_points(x)
        with self._hyperparameters_at(self.draw().values):
            factor = self._factor()
            precision = algebra.add_diagonal(torch.zeros_like(factor), factor.new_ones(()))
            shift = factor.new_zeros(self.loc.shape)
            for rows, targets in zip(x.split(CHUNK_ROWS), y.split(CHUNK_ROWS), strict=True):
                cross = self._cross(factor, rows)
                precision += cross @ cross.mT / noise
                shift += algebra.project(targets.mT - self._mean(rows), cross.mT) / noise
        covariance = torch.cholesky_inverse(torch.linalg.cholesky(precision))
        self.loc.copy_(algebra.project(shift, covariance))
        if self.mixing is None:
            self.log_scale.copy_(-precision.diagonal(dim1=-2, dim2=-1).log() / 2)
        else:
            root = torch.linalg.cholesky(covariance)
            scale = root.diagonal(dim1=-2, dim2=-1)
            self.log_scale.copy_(scale.log())
            self.mixing.copy_(root / scale[..., None] / self._step)
        return self

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, num_inducing={self.num_inducing}, {self.covariance}"

    @property
    def _step(self) -> float:
        """Scales the mixing entries, so that Adam's noise in a row does not grow with its size."""
        return self.num_inducing**-0.5

    def _place_if_training(self, x: Tensor) -> None:
        # Samplers and predictions only lend the layer its parameters, so a change would be lost.
        if self.training and not any(isinstance(handler, Run) for handler in _PYRO_STACK):
            self.place_inducing_points(x)
        elif not self.residual:
            raise ModelError(
                "With residual=False the inducing points decide which functions are possible. "
                "Pass inducing_points, or call layer.place_inducing_points(x) first."
            )

    def _factor(self) -> Tensor:
        points = self.inducing_points.double()
        return torch.linalg.cholesky(algebra.add_jitter(self._covariance(points, points)))

    def _cross(self, factor: Tensor, x: Tensor) -> Tensor:
        # Transposed, it has the column order that the solver would otherwise copy it into.
        covariance = self._covariance(x, self.inducing_points.double()).mT
        return torch.linalg.solve_triangular(factor, covariance, upper=False)

    def _find_among_inducing_points(self, x: Tensor) -> Tensor | None:
        """Each row's index if all are fixed inducing points, where nothing is left unexplained."""
        if not self.residual or x.requires_grad or "inducing_points" not in self._buffers:
            return None
        distance, index = torch.cdist(x, self.inducing_points.double(), p=math.inf).min(-1)
        return None if distance.any() else index

    def _moments(self, x: Tensor, values: Any) -> tuple[Tensor, Tensor | None]:
        """The mean and any variance, (units, rows), given ``v`` or a distribution over it."""
        factor, is_drawn = self._factor(), isinstance(values, Tensor)
        means, variances = [], []
        found = self._find_among_inducing_points(x)
        for rows in x.split(CHUNK_ROWS) if found is None else (x,):
            cross = self._cross(factor, rows) if found is None else factor[:, found].mT
            narrow, terms = cross.to(self._like), []
            centre = values.to(self._like) if is_drawn else values.loc
            means.append(self._mean(rows).to(self._like) + algebra.project(centre, narrow))
            if self.residual and found is None:
                unexplained = self._variance(rows) - cross.square().sum(-2)
                terms.append(unexplained.clamp_min(0).to(self._like))
            if not is_drawn:
                terms.append(values.projected_variance(narrow))
            if terms:
                variances.append(sum(terms[1:], terms[0]))
        return torch.cat(means, -1), torch.cat(variances, -1) if variances else None
