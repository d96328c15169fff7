"""The flow that a ``FlowGuide`` uses unless it is given one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pyro_models.layers import (
    AffineAutoregressive,
    AffineCoupling,
    Reverse,
    Reversible,
    ReversibleSequential,
)

_HIDDEN, _STEERING_HIDDEN = 32, 8
_TAIL_START = 4.5


def default_flow(size: int, leading: int) -> Reversible:
    """Autoregressive in both directions among the ``leading`` numbers, which then steer the rest.

    Its cost is linear in ``size``.
    """

    def on_leading(*layers: Reversible) -> Reversible:
        together = ReversibleSequential(*layers)
        return together if leading == size else _OnLeading(together, leading)

    def mixing(order: str) -> Reversible:
        hidden = [max(_HIDDEN, leading)]
        return Reverse(AffineAutoregressive(leading, hidden, order=order, activation=nn.SiLU))

    layers = [on_leading(_WiderTails()), _SinhArcsinh(size)]
    if leading > 1:
        layers.append(on_leading(mixing("right-to-left"), mixing("left-to-right")))
    if leading < size:
        mask = torch.arange(size) < leading
        layers.append(AffineCoupling(size, [_STEERING_HIDDEN], mask=mask, activation=nn.SiLU))
    return ReversibleSequential(*layers)


class _WiderTails(Reversible):
    """``x (1 + (x / 4.5)^4)^(1/4)``, which leaves a normal's bulk and makes its tails exponential.

    Training sees too few draws from the tails to shape them. Too wide costs next to nothing, and
    too narrow gives importance weights without bound.
    """

    def forward_and_log_det(self, x: Tensor, context: Any = None) -> tuple[Tensor, Tensor]:
        power = (x / _TAIL_START).square().square()
        return x * (1 + power).sqrt().sqrt(), (2 * power).log1p() - 0.75 * power.log1p()

    def reverse_and_log_det(self, y: Tensor, context: Any = None) -> tuple[Tensor, Tensor]:
        x = y / (0.5 + (0.25 + (y / _TAIL_START) ** 4).sqrt()) ** 0.25
        return x, -self.forward_and_log_det(x)[1]


class _SinhArcsinh(Reversible):
    """``sinh(tail * asinh(x) + skew)`` (Jones and Pewsey 2009, Sinh-arcsinh distributions)."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.skew = nn.Parameter(torch.zeros(features))
        self.log_tail = nn.Parameter(torch.zeros(features))

    def forward_and_log_det(self, x: Tensor, context: Any = None) -> tuple[Tensor, Tensor]:
        y = (self.log_tail.exp() * x.asinh() + self.skew).sinh()
        return y, self._log_slope(x, y)

    def reverse_and_log_det(self, y: Tensor, context: Any = None) -> tuple[Tensor, Tensor]:
        x = ((y.asinh() - self.skew) / self.log_tail.exp()).sinh()
        return x, -self._log_slope(x, y)

    def _log_slope(self, x: Tensor, y: Tensor) -> Tensor:
        return self.log_tail + 0.5 * ((1 + y.square()) / (1 + x.square())).log()


class _OnLeading(Reversible):
    """A layer on the first ``count`` numbers, which leaves the others as they are."""

    event_dim = 1

    def __init__(self, layer: Reversible, count: int) -> None:
        super().__init__()
        self.layer, self.count = layer, count

    def forward_and_log_det(self, x: Tensor, context: Any = None) -> tuple[Tensor, Tensor]:
        return self._through(self.layer.forward_and_log_det, x)

    def reverse_and_log_det(self, y: Tensor, context: Any = None) -> tuple[Tensor, Tensor]:
        return self._through(self.layer.reverse_and_log_det, y)

    def _through(self, step: Callable, values: Tensor) -> tuple[Tensor, Tensor]:
        leading, log_det = step(values[..., : self.count])
        total = log_det if self.layer.event_dim else log_det.sum(-1)
        return torch.cat([leading, values[..., self.count :]], -1), total
