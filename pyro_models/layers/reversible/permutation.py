"""Reordering features."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyro_models.layers.reversible.base import Reversible
from pyro_models.layers.reversible.shapes import check_features


class Permute(Reversible):
    """``y[..., i] = x[..., order[i]]``. The order is saved with the weights."""

    event_dim = 1
    reads_context = False
    order: Tensor

    def __init__(self, order: Sequence[int] | Tensor) -> None:
        super().__init__()
        self.register_buffer("order", torch.tensor(checked_permutation(order)))

    def forward_and_log_det(
        self, x: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        check_features(self, x, self.order.shape)
        return x.index_select(-1, self.order), x.new_zeros(x.shape[:-1])

    def reverse_and_log_det(
        self, y: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        check_features(self, y, self.order.shape)
        return y.index_select(-1, self.order.argsort()), y.new_zeros(y.shape[:-1])


def checked_permutation(order: Any, length: int | None = None) -> list[int]:
    """``order`` as a list that holds each of ``0 .. length - 1`` once."""
    positions = order.tolist() if hasattr(order, "tolist") else order
    if isinstance(positions, Sequence) and not isinstance(positions, str):
        length = len(positions) if length is None else length
        if length and sorted(positions) == list(range(length)):
            return [int(position) for position in positions]
    last = "n - 1" if not length else length - 1
    raise ValueError(f"order must hold each position from 0 to {last} once; got {order!r:.80}.")
