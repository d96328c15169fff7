"""A full-covariance normal guide whose factor the optimiser can step in."""

from typing import Any

import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoContinuous
from torch import Tensor, nn

INITIAL_SCALE = 0.1


class JointNormal(AutoContinuous):
    """N(loc, L L^T) in unconstrained space. ``factor`` is L with its diagonal in log space."""

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        loc = self._init_loc()
        self.loc = nn.Parameter(loc)
        self.factor = nn.Parameter(torch.full_like(loc, INITIAL_SCALE).log().diag())

    def get_posterior(self, *args: Any, **kwargs: Any) -> Any:
        return dist.MultivariateNormal(self.loc, scale_tril=to_cholesky(self.factor))

    def _loc_scale(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self.loc, to_cholesky(self.factor).norm(dim=-1)


def to_cholesky(factor: Tensor) -> Tensor:
    return factor.tril(-1) + factor.diagonal().exp().diag()
