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
    """``nn.Linear`` with one draw of its weights for the whole batch (Blundell et al. 2015)."""


class LinearFlipout(Flipout, _Linear):
    """``nn.Linear`` whose rows get uncorrelated weights while it trains (Wen et al. 2018)."""


class LinearLocalReparameterization(LocalReparameterization, _Linear):
    """``nn.Linear`` that trains by drawing each row's output, not weights (Kingma et al. 2015)."""
