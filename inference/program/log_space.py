"""Draws of Gamma variables in log space, and tensors that remember their logarithm."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Beta, Dirichlet, Gamma


def log_standard_gamma(concentration: Tensor) -> Tensor:
    """``log Gamma(a + 1) + log(U) / a`` for uniform ``U``: a draw that cannot underflow."""
    log_uniform = torch.log1p(-torch.rand_like(concentration))
    return torch._standard_gamma(concentration + 1).log() + log_uniform / concentration


def simplex_draw(log_gammas: Tensor) -> Tensor:
    """A Dirichlet draw. Torch's moves corners to the centre when all its Gammas underflow."""
    limits = torch.finfo(log_gammas.dtype)
    return log_gammas.softmax(-1).clamp(limits.tiny, 1 - limits.eps / 2)


class LogSpaceTensor(Tensor):
    """``exp(log_value)``, floored at the smallest normal float, whose logarithm stays exact.

    Four in ten draws of Gamma(0.01, 1) are too small for float32. Sites hold values on their
    natural scale, so the draw carries its logarithm along, and ``log`` and ``xlogy``, through
    which densities read it, return that. ``unsqueeze``, by which mixtures meet their components,
    keeps it. Every other operation gives a plain tensor.
    """

    _log_value: Tensor
    _log_version: int

    @classmethod
    def from_log(cls, log_value: Tensor) -> "LogSpaceTensor":
        """Exponentiate ``log_value`` and keep it."""
        value = (log_value.exp() + torch.finfo(log_value.dtype).tiny).as_subclass(cls)
        value.remember_log(log_value)
        return value

    def remember_log(self, log_value: Tensor) -> None:
        """Use ``log_value`` as the logarithm until this tensor is changed in place."""
        if not self.is_inference():  # such tensors do not count their changes
            self._log_value, self._log_version = log_value, self._version

    def _knows_log(self) -> bool:
        return hasattr(self, "_log_value") and self._log_version == self._version

    @classmethod
    def __torch_function__(
        cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            last = args[-1] if args and not kwargs else None
            if isinstance(last, LogSpaceTensor) and last._knows_log():
                if func is torch.log or func is Tensor.log:
                    return last._log_value.clone()
                if func is torch.xlogy:
                    return args[0] * last._log_value
            result = func(*args, **(kwargs or {}))
            if func is Tensor.unsqueeze and args[0]._knows_log():
                result = result.as_subclass(LogSpaceTensor)
                result.remember_log(func(args[0]._log_value, *args[1:], **(kwargs or {})))
            return result

    def __deepcopy__(self, memo: dict) -> Tensor:
        value = self.detach().clone().as_subclass(LogSpaceTensor)
        if self._knows_log():
            value.remember_log(self._log_value.detach().clone())
        return value


def _gamma(fn: Gamma, sample_shape: Any = ()) -> Tensor:
    concentration = fn.concentration.expand(fn._extended_shape(sample_shape))
    return LogSpaceTensor.from_log(log_standard_gamma(concentration) - fn.rate.log())


def _dirichlet(fn: Dirichlet, sample_shape: Any = ()) -> Tensor:
    concentration = fn.concentration.expand(fn._extended_shape(sample_shape))
    return simplex_draw(log_standard_gamma(concentration))


def _beta(fn: Beta, sample_shape: Any = ()) -> Tensor:
    return _dirichlet(fn._dirichlet, sample_shape)[..., 0]


# By the `rsample` of torch's that each stands in for.
SAMPLERS: dict[Any, Callable[..., Tensor]] = {
    Gamma.rsample: _gamma,
    Dirichlet.rsample: _dirichlet,
    Beta.rsample: _beta,
}
