"""The increasing curves that coupling and autoregressive flows apply to each feature.

A curve takes values of any shape and raw parameters with one more, leading, axis. It returns the
moved values and the logarithm of its slope at each. Parameters of zero give the identity.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from inference.options import check_count

# These keep each layer's condition number within what float32 can invert.
_MAX_LOG_SCALE = 7.0
_LEAST_BIN_SHARE = 0.01
_LEAST_SLOPE = 1e-3
_UNIT_SLOPE = math.log(math.expm1(1 - _LEAST_SLOPE))


@dataclass(frozen=True)
class Line:
    """``y = loc + exp(log_scale) * x``."""

    size: int = 2

    def forward(self, x: Tensor, raw: Tensor) -> tuple[Tensor, Tensor]:
        loc, log_scale = self._parameters(raw)
        return loc + log_scale.exp() * x, log_scale

    def reverse(self, y: Tensor, raw: Tensor) -> tuple[Tensor, Tensor]:
        loc, log_scale = self._parameters(raw)
        log_slope = -log_scale
        return (y - loc) * log_slope.exp(), log_slope

    def _parameters(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        loc, free = raw.unbind()
        return loc, free.clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE)


@dataclass(frozen=True)
class Spline:
    """A rational-quadratic spline on ``[-bound, bound]``, and the identity outside it.

    Durkan, Bekasov, Murray and Papamakarios (2019), Neural Spline Flows.
    """

    bins: int
    bound: float

    def __post_init__(self) -> None:
        if check_count("bins", self.bins) < 2 or not 0 < self.bound < math.inf:
            raise ValueError(
                f"A spline needs at least 2 bins and a positive bound; got bins={self.bins}, "
                f"bound={self.bound}."
            )

    @property
    def size(self) -> int:
        """Widths, heights and the slopes at the inner knots."""
        return 3 * self.bins - 1

    def forward(self, x: Tensor, raw: Tensor) -> tuple[Tensor, Tensor]:
        clamped = x.clamp(-self.bound, self.bound)
        (left, bottom), (width, height), slopes = self._bin(clamped, raw, 0)
        across = ((clamped - left) / width).clamp(0, 1)
        rise, log_slope = _rational(across, height / width, *slopes)
        return _within(clamped == x, x, bottom + height * rise, log_slope)

    def reverse(self, y: Tensor, raw: Tensor) -> tuple[Tensor, Tensor]:
        clamped = y.clamp(-self.bound, self.bound)
        (left, bottom), (width, height), (start, end) = self._bin(clamped, raw, 1)
        rise, mean = ((clamped - bottom) / height).clamp(0, 1), height / width
        # The odds t / (1 - t) solve a quadratic. Each sign of its middle term has a form of the
        # root in which nothing cancels.
        middle = start * (1 - rise) - end * rise
        total = middle.abs() + (middle.square() + 4 * mean.square() * rise * (1 - rise)).sqrt()
        ahead = torch.where(middle >= 0, 2 * mean * rise, total)
        behind = torch.where(middle >= 0, total, 2 * mean * (1 - rise))
        across = ahead / (ahead + behind)
        log_slope = _rational(across, mean, start, end)[1]
        return _within(clamped == y, y, left + width * across, -log_slope)

    def _bin(self, values: Tensor, raw: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
        """The lower corner, size and end slopes of the bin that holds each value along ``axis``."""
        bins, span = self.bins, 2 * self.bound
        # With the bins along a leading axis, softmax and sums run over long contiguous rows.
        free_sizes, free_slopes = raw.contiguous().split([2 * bins, bins - 1])
        shares = free_sizes.unflatten(0, (2, bins)).softmax(1)
        sizes = shares * (span * (1 - _LEAST_BIN_SHARE)) + span * _LEAST_BIN_SHARE / bins
        ends = sizes.cumsum(1)
        index = (values + self.bound >= ends[axis, :-1]).sum(0, keepdim=True)
        pair = index.expand(2, *index.shape)
        size = sizes.gather(1, pair).squeeze(1)
        corner = ends.gather(1, pair).squeeze(1) - size - self.bound
        edge = free_slopes.new_zeros(index.shape)
        free = torch.cat([edge, free_slopes, edge]).gather(0, torch.cat([index, index + 1]))
        return corner, size, _LEAST_SLOPE + functional.softplus(free + _UNIT_SLOPE)


def _rational(across: Tensor, mean: Tensor, start: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
    """The share of a bin's height reached at a share of its width, and the log slope there."""
    rest = 1 - across
    ahead, middle, behind = across.square(), across * rest, rest.square()
    below = mean * ahead + start * middle
    whole = below + mean * behind + end * middle
    slope = (end * ahead + 2 * mean * middle + start * behind) * (mean / whole).square()
    return below / whole, slope.log()


def _within(
    inside: Tensor, values: Tensor, moved: Tensor, log_slope: Tensor
) -> tuple[Tensor, Tensor]:
    return moved.where(inside, values), log_slope.where(inside, 0.0)


Curve = Line | Spline
