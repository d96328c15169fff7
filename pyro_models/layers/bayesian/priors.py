"""Priors for a tensor of weights."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_models.layers.bayesian.normal import TensorNormal


class Prior(nn.Module):
    """Its settings are buffers, so they are saved, moved and cast with the layer."""

    def prepare(self, like: Tensor) -> None:
        """Called once, on the layer's own copy, with a tensor shaped like the weights."""

    def sites(
        self, name: str, shape: torch.Size, values: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Distribution]]:
        """Any parent sites, and then the site ``name`` itself."""
        raise NotImplementedError

    def posteriors(self, name: str) -> dict[str, Distribution]:
        """The guide of the parent sites."""
        return {}


class NormalPrior(Prior):
    """N(loc, scale^2) for each weight. Both may be tensors that broadcast to the weights."""

    loc: Tensor
    log_scale: Tensor

    def __init__(self, loc: float | Tensor = 0.0, scale: float | Tensor = 1.0) -> None:
        super().__init__()
        self.register_buffer("loc", _setting(loc))
        self.register_buffer("log_scale", _positive("scale", scale).log())

    def prepare(self, like: Tensor) -> None:
        _check_broadcasts(self.loc.shape, like.shape)
        _check_broadcasts(self.log_scale.shape, like.shape)

    def sites(
        self, name: str, shape: torch.Size, values: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Distribution]]:
        yield name, TensorNormal(self.loc, self.log_scale, shape)


def _setting(value: Any) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float64).detach().clone()


def _positive(name: str, value: Any) -> Tensor:
    tensor = _setting(value)
    if not ((tensor > 0) & tensor.isfinite()).all():
        raise ValueError(f"The prior's {name} must be positive and finite; got {value!r}.")
    return tensor


def _check_broadcasts(given: torch.Size, shape: torch.Size) -> None:
    pairs = zip(reversed(given), reversed(shape), strict=False)
    if len(given) > len(shape) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(
            f"A prior of shape {tuple(given)} does not broadcast to weights of shape "
            f"{tuple(shape)}."
        )
