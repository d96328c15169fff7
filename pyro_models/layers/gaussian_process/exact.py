"""The exact Gaussian process layer."""

import math
from collections.abc import Callable
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from inference.collector import load
from pyro_models.layers.gaussian_process import algebra
from pyro_models.layers.gaussian_process.algebra import JointOutputs
from pyro_models.layers.gaussian_process.base import (
    CHUNK_ROWS,
    KernelLayer,
    finite,
    log_scale,
    replace_default,
)
from pyro_models.layers.gaussian_process.evidence import maximise_evidence
from pyro_models.layers.gaussian_process.hyperparameters import check_hyperparameters
from pyro_models.layers.programs import sample_posterior, sample_prior

# One float64 matrix of this many rows takes 3.2 GB, and a gradient needs several.
MAX_ROWS = 20_000
DEFAULT_NOISE = 0.1


class GaussianProcess(KernelLayer):
    """``f ~ GP(mean, kernel)``, observed as ``y ~ N(f(x), noise)``.

    A call maps (..., in_features) to (..., units): one joint draw of ``f`` at all the rows, from
    the prior or, after :meth:`condition`, the posterior (Rasmussen and Williams 2006, section 2.2).
    Nothing is cached or approximated, so each call costs O(rows^3).

    Args:
        mean: A GPyTorch mean, or a module from (rows, in_features) to (rows, units). Default zero.
        kernel: A GPyTorch kernel, with batch shape () or (units,). The default is a scaled squared
            exponential with one lengthscale an input.
        noise: The starting noise variance.
        noise_prior: A GPyTorch prior on that variance.
    """

    inputs: Tensor
    targets: Tensor

    def __init__(
        self,
        in_features: int,
        units: int = 1,
        mean: nn.Module | None = None,
        kernel: nn.Module | None = None,
        noise: float = DEFAULT_NOISE,
        noise_prior: Any = None,
    ) -> None:
        super().__init__(in_features, units, mean, kernel)
        if not 0 < noise < torch.inf:
            raise ValueError(f"noise is a variance and must be positive, if tiny; got {noise}.")
        self.likelihood = load("gpytorch").likelihoods.noise_models.HomoskedasticNoise(
            noise_prior, log_scale()
        )
        nn.init.constant_(self.likelihood.raw_noise, math.log(noise))
        self.register_buffer("inputs", torch.empty(0, in_features, dtype=torch.float64))
        self.register_buffer("targets", torch.empty(0, units, dtype=torch.float64))
        check_hyperparameters(self)

    @property
    def noise(self) -> Tensor:
        """The variance of the observation noise, a scalar."""
        return self.likelihood.noise[0]

    def forward(self, x: Any, marginal: bool = False) -> Any:
        """A draw of ``f(x)``; with ``marginal``, the distribution of ``y`` over (rows, units)."""
        x, shape = self._rows(x)
        with self._hyperparameters_at(self.draw().values):
            joint = self._joint(x, noisy=marginal, given_data=True)
        return joint if marginal else joint.rsample().reshape(shape)

    def model(self, x: Any, y: Any = None, name: str = "gp") -> Tensor:
        """A Pyro program for regression with ``f`` integrated out. Its site ``y`` is (rows, units).

        On a conditioned layer this is the posterior predictive. The very data that the layer
        holds is scored under the prior, so that fitting it again does not count it twice.
        """
        values = sample_prior(self, name).draws[self].values
        x = self._rows(x)[0]
        y = None if y is None else self._targets(y, len(x))
        with self._hyperparameters_at(values):
            joint = self._joint(x, noisy=True, given_data=not self._holds(x, y))
        return pyro.sample("y", joint, obs=y)

    def guide(self, x: Any = None, y: Any = None, name: str = "gp") -> None:
        """Point estimates of the hyperparameters that have priors."""
        sample_posterior(self, name)

    def condition(self, x: Any, y: Any) -> Self:
        """Make the layer the posterior given ``y`` at ``x``, in place of any earlier data."""
        x, y = self._data(x, y)
        _check_size(x)
        self.inputs, self.targets = x.clone(), y.clone()
        return self

    def fit(self, x: Any, y: Any, steps: int = 200) -> Self:
        """Maximise the marginal likelihood times any priors, then :meth:`condition` on the data.

        Takes at most ``steps`` iterations of L-BFGS. A kernel and noise that are still at their
        defaults start at the scales of the data.
        """
        self.condition(x, y)
        self._start_at_data_scales()

        def problem() -> tuple[Tensor, Tensor, Tensor]:
            with self._hyperparameters_at(self.draw().values):
                covariance = self._noisy(self._covariance(self.inputs, self.inputs))
                residual = self.targets.mT - self._mean(self.inputs)
            return covariance, residual, self.kl_divergence()

        maximise_evidence(problem, [p for p in self.parameters() if p.requires_grad], steps)
        return self

    def log_marginal_likelihood(self, x: Any, y: Any) -> Tensor:
        """``log N(y | mean(x), kernel(x, x) + noise I)``, summed over units, under the prior."""
        x = self._rows(x)[0]
        with self._hyperparameters_at(self.draw().values):
            return self._joint(x, noisy=True, given_data=False).log_prob(self._targets(y, len(x)))

    def predict(self, x: Any, noise: bool = False) -> dist.Normal:
        """Each output's own distribution, (..., units): of ``f(x)``, or with ``noise`` of ``y``."""
        x, shape = self._rows(x)
        means, variances = [], []
        with self._hyperparameters_at(self.draw().values):
            update = self._update() if len(self.inputs) else None
            for rows in finite("x", x).split(CHUNK_ROWS):
                mean, variance = self._mean(rows), self._variance(rows)
                if update is not None:
                    shift, cross = update(rows)
                    mean, variance = mean + shift, variance - cross.square().sum(-2)
                means.append(mean)
                variances.append(variance.clamp_min(0).expand_as(mean) + noise * self.noise)
        mean, variance = (torch.cat(parts, -1).mT.reshape(shape) for parts in (means, variances))
        return dist.Normal(mean.to(self._like), algebra.standard_deviation(variance).to(self._like))

    def _holds(self, x: Tensor, y: Tensor | None) -> bool:
        # A float32 fit rounds its arguments.
        return (
            y is not None
            and y.shape == self.targets.shape
            and torch.allclose(y, self.targets.double(), rtol=1e-7, atol=0)
            and torch.allclose(x, self.inputs.double(), rtol=1e-7, atol=0)
        )

    def _noisy(self, covariance: Tensor) -> Tensor:
        jitter = algebra.NOISY_JITTER * algebra.mean_diagonal(covariance)
        return algebra.add_diagonal(covariance, self.noise + jitter)

    def _update(self) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        """A function from rows to the data's shift of their mean, and ``L^-1 K(data, rows)``."""
        inputs = self.inputs.double()
        factor = torch.linalg.cholesky(self._noisy(self._covariance(inputs, inputs)))
        white = algebra.whiten(factor, self.targets.mT - self._mean(inputs))

        def update(x: Tensor) -> tuple[Tensor, Tensor]:
            cross = torch.linalg.solve_triangular(factor, self._covariance(inputs, x), upper=False)
            return algebra.project(white, cross), cross

        return update

    def _joint(self, x: Tensor, noisy: bool, given_data: bool) -> JointOutputs:
        _check_size(x)
        mean, prior = self._mean(x), self._covariance(x, x)
        covariance = self._noisy(prior) if noisy else algebra.add_jitter(prior)
        if given_data and len(self.inputs):
            shift, cross = self._update()(x)
            mean, covariance = mean + shift, covariance - cross.mT @ cross
        return JointOutputs(mean.mT, torch.linalg.cholesky(covariance), self._like.dtype)

    @torch.no_grad()
    def _start_at_data_scales(self) -> None:
        with self._hyperparameters_at(self.draw().values):
            residual = self.targets.mT - self._mean(self.inputs)
        replace_default(self.likelihood.raw_noise, DEFAULT_NOISE, residual.var(correction=0) / 10)
        if self.has_default_kernel:
            # The spread of a constant column is rounding error.
            spread = self.inputs.std(0, correction=0) * (self.inputs != self.inputs[0]).any(0)
            root = math.sqrt(self.in_features)
            replace_default(self.kernel.base_kernel.raw_lengthscale, root, root * spread)
            replace_default(self.kernel.raw_outputscale, 1, residual.square().mean())

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name in ("inputs", "targets"):
            if (saved := state_dict.get(prefix + name)) is not None:
                own = getattr(self, name)
                setattr(self, name, own.new_zeros(len(saved), own.shape[1]))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _check_size(x: Tensor) -> None:
    if len(x) > MAX_ROWS:
        raise ValueError(
            f"An exact Gaussian process takes at most {MAX_ROWS:,} rows at once; got {len(x):,}. "
            "Use SparseGaussianProcess, or `predict` for each row's own distribution."
        )
