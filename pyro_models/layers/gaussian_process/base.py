"""What exact and sparse layers share: a mean, a kernel, their priors, and checks on data."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from inference.collector import load
from inference.options import check_count
from pyro_models.arrays import to_tensor
from pyro_models.layers.base import BayesianLayer
from pyro_models.layers.gaussian_process.hyperparameters import (
    check_hyperparameters,
    find_hyperparameters,
)

# Rows predicted at once, which bounds the memory of a cross-covariance.
CHUNK_ROWS = 4096


def log_scale() -> Any:
    """GPyTorch's constraint for a positive value stored as its logarithm, so in any units."""
    return load("gpytorch").constraints.Positive(transform=torch.exp, inv_transform=torch.log)


class KernelLayer(BayesianLayer):
    """``units`` independent functions, each ``f ~ GP(mean, kernel)``."""

    _like: Tensor

    def __init__(
        self, in_features: int, units: int, mean: nn.Module | None, kernel: nn.Module | None
    ) -> None:
        super().__init__()
        gpytorch = load("gpytorch")
        in_features = check_count("in_features", in_features)
        units = check_count("units", units)
        self.in_features, self.units = in_features, units
        self.has_default_kernel = kernel is None
        if kernel is None:
            shape = gpytorch.kernels.RBFKernel(in_features, lengthscale_constraint=log_scale())
            kernel = gpytorch.kernels.ScaleKernel(shape, outputscale_constraint=log_scale())
            shape.lengthscale = math.sqrt(in_features)
        if not isinstance(kernel, gpytorch.kernels.Kernel):
            raise TypeError(f"kernel must be a GPyTorch kernel, such as RBFKernel(); got {kernel}.")
        if tuple(kernel.batch_shape) not in ((), (1,), (units,)):
            raise ValueError(
                f"The kernel has batch shape {tuple(kernel.batch_shape)}. Give it none, to share "
                f"it among the units, or ({units},) for one kernel a unit."
            )
        self.kernel: Any = kernel
        self.mean = gpytorch.means.ZeroMean() if mean is None else mean
        self.has_gpytorch_mean = isinstance(self.mean, gpytorch.means.Mean)
        # Follows `to` and `double`, and so has the dtype and device of the layer's outputs.
        self.register_buffer("_like", torch.empty(0), persistent=False)
        check_hyperparameters(self)

    def priors(self, values: Mapping[str, Tensor]) -> Iterator[tuple[str, Distribution]]:
        for item in find_hyperparameters(self):
            yield item.name, item.prior()

    def posteriors(self) -> dict[str, Distribution]:
        """A point estimate of each hyperparameter that has a prior."""
        values = {item.name: item.value() for item in find_hyperparameters(self)}
        return {name: dist.Delta(value, event_dim=value.dim()) for name, value in values.items()}

    def variational_parameters(self) -> Iterator[nn.Parameter]:
        return (getattr(item.module, item.raw_name) for item in find_hyperparameters(self))

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, units={self.units}"

    @contextmanager
    def _hyperparameters_at(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        """Lend the GPyTorch modules float64 parameters, with ``values`` for those with priors.

        GPyTorch's own setters would drop the gradient, and in float32 a kernel matrix is often
        too rough to factorise.
        """
        drawn = {
            (item.module, item.raw_name): item.to_raw(values[item.name])
            for item in find_hyperparameters(self)
        }
        roots = (child for child in self.children() if child is not self.mean)
        modules = {module for root in roots for module in root.modules()}
        modules.update(self.mean.modules() if self.has_gpytorch_mean else ())
        originals = [
            (module, table, name, tensor)
            for module in modules
            for table in (module._parameters, module._buffers)
            for name, tensor in table.items()
            if tensor is not None and tensor.is_floating_point()
        ]
        try:
            for module, table, name, tensor in originals:
                table[name] = drawn.get((module, name), tensor).double()  # type: ignore[assignment]
            yield
        finally:
            for _, table, name, tensor in originals:
                table[name] = tensor  # type: ignore[assignment]

    def _covariance(self, left: Tensor, right: Tensor) -> Tensor:
        """(1 or units, left rows, right rows)."""
        with load("gpytorch").settings.lazily_evaluate_kernels(False):
            matrix = self.kernel(left, right).to_dense()
        if matrix.shape[-2:] != (len(left), len(right)):
            raise ValueError("The kernel gives several outputs a row. Use `units` for that.")
        return matrix if matrix.dim() == 3 else matrix[None]

    def _variance(self, x: Tensor) -> Tensor:
        """(1 or units, rows)."""
        return torch.atleast_2d(self.kernel(x, diag=True))

    def _mean(self, x: Tensor) -> Tensor:
        """(units, rows)."""
        if self.has_gpytorch_mean:
            mean = torch.atleast_2d(self.mean(x))
        else:
            mean = self.mean(x.to(self._like)).double().transpose(0, -1)
        if mean.shape not in ((1, len(x)), (self.units, len(x))):
            raise ValueError(
                f"The mean must give {self.units} values a row, or one for all units; for "
                f"{len(x)} rows it gave {mean.numel()}."
            )
        return mean.expand(self.units, len(x))

    def _rows(self, x: Any) -> tuple[Tensor, tuple[int, ...]]:
        """Inputs as float64 (rows, in_features), and the shape of the matching outputs."""
        x = x if isinstance(x, Tensor) else to_tensor(x, torch.float64).to(self._like.device)
        if x.dim() == 1 and self.in_features == 1:
            x = x[:, None]
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"{type(self).__name__} needs inputs of shape (..., {self.in_features}); got "
                f"{tuple(x.shape)}."
            )
        return x.reshape(-1, self.in_features).double(), (*x.shape[:-1], self.units)

    def _targets(self, y: Any, rows: int) -> Tensor:
        """Targets as float64 (rows, units)."""
        y = y if isinstance(y, Tensor) else to_tensor(y, torch.float64).to(self._like.device)
        if y.shape != (rows, self.units) and (y.shape != (rows,) or self.units != 1):
            raise ValueError(
                f"y must have shape ({rows}, {self.units}), which is (rows of x, units); got "
                f"{tuple(y.shape)}."
            )
        return y.reshape(rows, self.units).double()

    def _data(self, x: Any, y: Any) -> tuple[Tensor, Tensor]:
        x = finite("x", self._rows(x)[0].detach())
        return x, finite("y", self._targets(y, len(x)).detach())


@torch.no_grad()
def replace_default(raw: Tensor, default: float, value: Tensor) -> None:
    """Start a log-scale parameter at a positive ``value``, unless it was set, fitted or frozen."""
    if raw.requires_grad and (raw - math.log(default)).abs().max() < 1e-6:
        raw.copy_(torch.where(value > 0, value.log(), raw))


def finite(name: str, values: Tensor) -> Tensor:
    """``values``, a matrix, unless it is empty or holds NaN or infinity."""
    if not len(values):
        raise ValueError(f"{name} has no rows.")
    if not values.isfinite().all():
        row, column = (~values.isfinite()).nonzero()[0].tolist()
        raise ValueError(
            f"{name} is {values[row, column].item()} in row {row}, column {column}. Remove the "
            "row or fill in the value."
        )
    return values
