"""Bayesian twins of ``nn.Linear``: (*, in_features) to (*, out_features)."""

from torch import Tensor, nn
from torch.nn import functional

from pyro_models.layers.bayesian.estimators import (
    Flipout,
    LocalReparameterization,
    Reparameterization,
)


class _Linear(nn.Linear):
    def _map(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(input, weight, bias)


class LinearReparameterization(Reparameterization, _Linear):
    """``nn.Linear`` with one draw of its weights for the whole batch."""


class LinearFlipout(Flipout, _Linear):
    """``nn.Linear`` whose rows get uncorrelated weights while it trains."""


class LinearLocalReparameterization(LocalReparameterization, _Linear):
    """``nn.Linear`` that draws each row's output, and not the weights, while it trains."""
