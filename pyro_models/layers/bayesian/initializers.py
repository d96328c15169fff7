"""The form of a layer's posterior, and where it starts."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Start = float | Tensor | Callable[[Tensor], Any] | None


class Initializer:
    """Fills the means of a posterior.

    Args:
        loc: A number, a tensor, or a function that fills a tensor in place, like those of
            ``torch.nn.init``. None keeps the start of the ``torch.nn`` twin.
    """

    def __init__(self, loc: Start = None) -> None:
        self.loc = loc.detach().clone() if isinstance(loc, Tensor) else loc

    @torch.no_grad()
    def fill(self, loc: Tensor, log_scale: Tensor | None) -> None:
        if callable(self.loc):
            self.loc(loc)
        elif self.loc is not None:
            loc.copy_(torch.as_tensor(self.loc, dtype=loc.dtype))


class TrainableDeterministic(Initializer):
    """A point mass, so the fit is a MAP estimate. The KL term is minus the log prior.

    ``loc`` is its start, as for :class:`TrainableNormal`.
    """


class TrainableNormal(Initializer):
    """A factorised normal whose standard deviations all start at ``scale``.

    Args:
        loc: Where the means start: a number, a tensor or a function of ``torch.nn.init``. By
            default, where the weights of the ``torch.nn`` layer would.
    """

    def __init__(self, loc: Start = None, scale: float = 0.01) -> None:
        if not 0 < scale < math.inf:
            raise ValueError(f"The starting scale must be positive and finite; got {scale!r}.")
        super().__init__(loc)
        self.scale = scale

    @torch.no_grad()
    def fill(self, loc: Tensor, log_scale: Tensor | None) -> None:
        assert log_scale is not None
        super().fill(loc, log_scale)
        log_scale.fill_(math.log(self.scale))


class TrainableHeNormal(TrainableNormal):
    """Means start as draws from N(0, 2 / fan in) (He et al. 2015). For weights, not biases."""

    def __init__(self, scale: float = 0.01) -> None:
        super().__init__(partial(nn.init.kaiming_normal_, nonlinearity="relu"), scale)


class TrainableGlorotNormal(TrainableNormal):
    """Means start as draws from N(0, 2 / (fan in + fan out)) (Glorot and Bengio 2010)."""

    def __init__(self, scale: float = 0.01) -> None:
        super().__init__(nn.init.xavier_normal_, scale)
