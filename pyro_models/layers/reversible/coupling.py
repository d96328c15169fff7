"""Flows that move some features by a function of the others."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from inference.options import check_count
from pyro_models.layers.reversible.base import Reversible
from pyro_models.layers.reversible.curves import Curve, Line, Spline
from pyro_models.layers.reversible.inputs import PromotedLinear
from pyro_models.layers.reversible.shapes import check_features, checked_context, joined


class Coupling(Reversible):
    """Applies ``curve`` to the features outside ``mask``, in one pass in either direction."""

    event_dim = 1
    order: Tensor

    def __init__(
        self,
        curve: Curve,
        features: int,
        hidden_dims: Sequence[int],
        mask: Any,
        context_features: int,
        activation: type[nn.Module],
    ) -> None:
        super().__init__()
        self.curve, self.context_features = curve, context_features
        self.reads_context = context_features > 0
        kept = _checked_mask(mask, check_count("features", features), context_features)
        self.register_buffer("order", (~kept).int().argsort(stable=True))
        self._sizes = [int(kept.sum()), int((~kept).sum())]
        hidden = [check_count("hidden_dims", width) for width in hidden_dims]
        widths = [context_features + self._sizes[0], *hidden]
        output = PromotedLinear(widths[-1], curve.size * self._sizes[1])
        nn.init.zeros_(output.weight)
        nn.init.zeros_(output.bias)
        body = [part for pair in pairwise(widths) for part in (PromotedLinear(*pair), activation())]
        self.network = nn.Sequential(*body, output)

    def forward_and_log_det(
        self, x: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._moved(self.curve.forward, x, context)

    def reverse_and_log_det(
        self, y: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._moved(self.curve.reverse, y, context)

    def _moved(
        self, move: Callable, values: Tensor, context: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        check_features(self, values, self.order.shape)
        context = checked_context(self, context, self.context_features)
        kept, free = values.index_select(-1, self.order).split(self._sizes, -1)
        raw = self.network(joined(context, kept)).unflatten(-1, (self.curve.size, -1))
        moved, log_slopes = move(free, raw.movedim(-2, 0))
        together = torch.cat([kept.expand(*moved.shape[:-1], -1), moved], -1)
        return together.index_select(-1, self.order.argsort()), log_slopes.sum(-1)


class AffineCoupling(Coupling):
    """Shifts and scales some features by a network of the others. It starts as the identity.

    Dinh, Sohl-Dickstein and Bengio (2017), Density Estimation using Real NVP.

    Args:
        features: The width of the last axis.
        hidden_dims: The network's hidden sizes, maybe none.
        mask: True for each feature that stays as it is; by default the first half. Alternate
            masks in a stack, or put a ``Permute`` between the layers.
        context_features: The width of a context that the network also reads.
        activation: The class of the hidden layers' activation.
    """

    def __init__(
        self,
        features: int,
        hidden_dims: Sequence[int] = (64, 64),
        *,
        mask: Any = None,
        context_features: int = 0,
        activation: type[nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__(Line(), features, hidden_dims, mask, context_features, activation)


class SplineCoupling(Coupling):
    """``AffineCoupling`` with a spline of ``bins`` pieces in place of the shift and scale.

    Values beyond ``bound`` pass unchanged, so standardise first, as ``ActNorm`` does. Durkan,
    Bekasov, Murray and Papamakarios (2019), Neural Spline Flows.
    """

    def __init__(
        self,
        features: int,
        hidden_dims: Sequence[int] = (64, 64),
        *,
        mask: Any = None,
        bins: int = 8,
        bound: float = 5.0,
        context_features: int = 0,
        activation: type[nn.Module] = nn.ReLU,
    ) -> None:
        curve = Spline(bins, bound)
        super().__init__(curve, features, hidden_dims, mask, context_features, activation)


def _checked_mask(mask: Any, features: int, context_features: int) -> Tensor:
    given = torch.arange(features) < features // 2 if mask is None else torch.as_tensor(mask)
    kept = given.bool()
    if kept.shape != (features,) or not (given == kept).all():
        raise ValueError(f"mask must hold {features} booleans; got {mask!r:.80}.")
    if kept.all() or not (kept.any() or context_features):
        raise ValueError(
            "A coupling layer must keep some features and move others; the mask is "
            f"{kept.tolist()}. For one feature, use an autoregressive layer."
        )
    return kept
