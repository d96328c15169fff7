"""Where a layer's posterior starts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class TrainableNormal:
    """A factorised normal posterior, and its starting point.

    Args:
        loc: A number, a tensor, or a function that fills a tensor in place, like those of
            ``torch.nn.init``. None keeps the start of the ``torch.nn`` twin.
        scale: The starting standard deviation of each weight.
    """

    loc: float | Tensor | Callable[[Tensor], Any] | None = None
    scale: float = 0.01

    def __post_init__(self) -> None:
        if not 0 < self.scale < math.inf:
            raise ValueError(f"The starting scale must be positive and finite; got {self.scale}.")

    @torch.no_grad()
    def fill(self, loc: Tensor, log_scale: Tensor) -> None:
        log_scale.fill_(math.log(self.scale))
        if callable(self.loc):
            self.loc(loc)
        elif self.loc is not None:
            loc.copy_(torch.as_tensor(self.loc, dtype=loc.dtype))
