"""Reparameterised draws of the logarithm of a Gamma variable."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.program.log_space import log_standard_gamma
from pyro_models.distributions.kernels import elementwise, worth_fusing

# The table spans these values of log(G / shape), which hold all but 3e-9 of the draws.
_LOWEST, _HIGHEST = -20.0, 4.0


def log_gamma(concentration: Tensor, rate: Tensor) -> Tensor:
    """Draw ``log G`` with ``G ~ Gamma(concentration, rate)``, differentiably and elementwise.

    ``log G = log Gamma(a + 1) + log(U) / a - log(rate)`` for uniform ``U``, which cannot underflow.
    The gradient is the implicit one of Figurnov, Mohamed and Mnih (2018).
    """
    if worth_fusing(concentration, rate):
        from pyro_models.distributions.kernels.gamma import log_draws

        seed = int(torch.randint(2**63 - 1, (), device="cpu"))
        return elementwise(
            log_draws, [concentration, rate], seed, _slope_table(), _LOWEST, _HIGHEST
        )
    return log_standard_gamma(concentration) - rate.log()


@cache
def _slope_table() -> np.ndarray:
    """``shape * d log G / d shape``, a smooth function of ``1 / shape`` and ``log(G / shape)``."""
    options: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
    shape = 1 / torch.linspace(0, 1, 65, **options).clamp(min=1e-4)[:, None]
    ratio = torch.linspace(_LOWEST, _HIGHEST, 769, **options).exp()
    draw = shape * ratio
    table = torch._standard_gamma_grad(shape.expand_as(draw), draw) / ratio
    # Far below a large shape the density underflows; no draw lands there.
    return table.nan_to_num(0, 0, 0).float().numpy()
