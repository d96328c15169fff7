"""Dirichlet and Beta distributions whose draws are right for small concentrations."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from inference.program.log_space import simplex_draw
from pyro_models.distributions.gamma_sampler import log_gamma


class Dirichlet(dist.Dirichlet):
    """Dirichlet(concentration), drawn as a softmax of log-Gamma variables.

    Torch normalises Gamma draws that have underflowed, which moves corners to the centre.
    """

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return _draw(self.concentration.expand(self._extended_shape(sample_shape)))


class Beta(dist.Beta):
    """Beta(concentration1, concentration0), drawn like :class:`Dirichlet`."""

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        pair = torch.stack([self.concentration1, self.concentration0], dim=-1)
        return _draw(pair.expand(*self._extended_shape(sample_shape), 2))[..., 0]


def _draw(concentration: Tensor) -> Tensor:
    return simplex_draw(log_gamma(concentration, concentration.new_ones(())))
