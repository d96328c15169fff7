"""Flows that move each feature by a function of the outputs before it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from inference.options import check_count
from pyro_models.arrays import broadcast
from pyro_models.layers.reversible.base import Reversible
from pyro_models.layers.reversible.curves import Curve, Line, Spline
from pyro_models.layers.reversible.made import MADE
from pyro_models.layers.reversible.shapes import check_features, checked_context


class Autoregressive(Reversible):
    """``y[i] = curve(x[i]; network(y[:i]))``: ``reverse`` is one pass, ``forward`` a loop."""

    event_dim = 1

    def __init__(
        self,
        curve: Curve,
        features: int,
        hidden_dims: Sequence[int],
        order: str | Sequence[int],
        context_features: int,
        activation: type[nn.Module],
    ) -> None:
        super().__init__()
        self.curve, self.reads_context = curve, context_features > 0
        self.network = MADE(
            check_count("features", features),
            1,
            curve.size,
            hidden_dims,
            order=order,
            activation=activation,
            context_features=context_features,
        )
        nn.init.zeros_(self.network.output.weight)
        nn.init.zeros_(self.network.output.bias)

    def forward_and_log_det(
        self, x: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        context = self._checked(x, context)
        batch = x.shape[:-1] if context is None else broadcast(x.shape[:-1], context.shape[:-1])
        columns = x.expand(*batch, -1).reshape(-1, x.shape[-1]).T.contiguous().unbind()
        log_slopes = []

        def choose(position: int, raw: Tensor) -> Tensor:
            value, log_slope = self.curve.forward(columns[position], raw.T)
            log_slopes.append(log_slope)
            return value[:, None]

        y = self.network.generate(choose, batch, context, x.dtype).squeeze(-1)
        return y, torch.stack(log_slopes).sum(0).reshape(batch)

    def reverse_and_log_det(
        self, y: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        context = self._checked(y, context)
        x, log_slopes = self.curve.reverse(y, self.network(y[..., None], context).movedim(-1, 0))
        return x, log_slopes.sum(-1)

    def _checked(self, values: Tensor, context: Tensor | None) -> Tensor | None:
        check_features(self, values, (self.network.length,))
        return checked_context(self, context, self.network.context_features)


class AffineAutoregressive(Autoregressive):
    """Shifts and scales each feature by a ``MADE`` of the outputs before it.

    It starts as the identity, and scores data in one pass (Papamakarios, Pavlakou and Murray 2017,
    Masked Autoregressive Flow). ``Reverse`` of it draws in one pass, as a guide should (Kingma et
    al. 2016, Inverse Autoregressive Flow).

    Args:
        features: The width of the last axis.
        hidden_dims, order, context_features, activation: As for ``MADE``.
    """

    def __init__(
        self,
        features: int,
        hidden_dims: Sequence[int] = (64, 64),
        *,
        order: str | Sequence[int] = "left-to-right",
        context_features: int = 0,
        activation: type[nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__(Line(), features, hidden_dims, order, context_features, activation)


class SplineAutoregressive(Autoregressive):
    """``AffineAutoregressive`` with a spline of ``bins`` pieces in place of the shift and scale.

    Values beyond ``bound`` pass unchanged, so standardise first, as ``ActNorm`` does. Durkan,
    Bekasov, Murray and Papamakarios (2019), Neural Spline Flows.
    """

    def __init__(
        self,
        features: int,
        hidden_dims: Sequence[int] = (64, 64),
        *,
        order: str | Sequence[int] = "left-to-right",
        bins: int = 8,
        bound: float = 5.0,
        context_features: int = 0,
        activation: type[nn.Module] = nn.ReLU,
    ) -> None:
        curve = Spline(bins, bound)
        super().__init__(curve, features, hidden_dims, order, context_features, activation)
