"""A reversible layer as a transform."""

from typing import TYPE_CHECKING, Any

import torch
from pyro.distributions.torch_transform import TransformModule
from torch import Tensor
from torch.distributions import constraints

from pyro_models.layers.reversible.inputs import context_for, marked
from pyro_models.layers.reversible.passes import Pass
from pyro_models.layers.reversible.shapes import widened, with_event_dim

if TYPE_CHECKING:
    from pyro_models.layers.reversible.base import Reversible


class LayerTransform(TransformModule):
    """Made by ``layer.transform(context)``. Unlike torch's cache, its memory never goes stale."""

    bijective = True

    def __init__(self, layer: "Reversible", context: Tensor | None) -> None:
        super().__init__(cache_size=0)
        self.layer = layer
        self.context = context_for(layer, context) if layer.reads_context else None
        axes = layer.event_dim
        self.domain = with_event_dim(layer.domain or constraints.real, axes)
        self.codomain = with_event_dim(layer.codomain or constraints.real, axes + layer.added_axes)
        self._last_forward: Pass | None = None
        self._last_reverse: Pass | None = None

    def call_and_ladj(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """``y`` and its log-determinant from one pass, as zuko asks for them."""
        return self.layer.forward_and_log_det(x, self.context)

    def _call(self, x: Tensor) -> Tensor:
        with marked(is_data=not x.requires_grad):
            y, log_det = self.call_and_ladj(x)
        if not self.layer.discrete:
            self._last_forward = Pass(self.layer, self.context, x, y, log_det)
        return y

    def _inverse(self, y: Tensor) -> Tensor:
        last = self._last_forward
        if last is not None and last.y is y and last.still_holds():
            return last.x
        with marked(is_data=not y.requires_grad):
            x, log_det = self.layer.reverse_and_log_det(y, self.context)
        self._last_reverse = Pass(self.layer, self.context, x, y, -log_det)
        return x

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        for last in (self._last_reverse, self._last_forward):
            if last is not None and last.x is x and last.y is y and last.still_holds():
                return last.log_det
        return self.call_and_ladj(x)[1]

    def forward_shape(self, shape: Any) -> torch.Size:
        shape = widened(shape, self.context, self.domain.event_dim)
        return self.layer.forward_shape(shape, self.context)

    def inverse_shape(self, shape: Any) -> torch.Size:
        shape = widened(shape, self.context, self.codomain.event_dim)
        return self.layer.reverse_shape(shape, self.context)

    def with_cache(self, cache_size: int = 1) -> "LayerTransform":
        return self

    def __getstate__(self) -> dict:
        return {**super().__getstate__(), "_last_forward": None, "_last_reverse": None}
