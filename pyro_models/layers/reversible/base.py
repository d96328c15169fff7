"""What every reversible layer offers, and the layer that runs another backwards."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Transform, constraints

from pyro_models.arrays import as_float_tensor
from pyro_models.layers.reversible.distribution import FlowDistribution
from pyro_models.layers.reversible.transform import LayerTransform
from pyro_models.rv import RandomVariable


class Reversible(nn.Module):
    """A bijection: ``forward``, ``reverse`` and ``log_det_jacobian``.

    A tensor in gives a tensor out. A random variable in gives a random variable whose density is
    ``log p(y) = log p(x) - log |det dy/dx|``. Tran, Dusenberry, van der Wilk and Hafner (2019),
    Bayesian Layers. A subclass writes :meth:`forward_and_log_det` and :meth:`reverse_and_log_det`.

    Every method takes an optional ``context`` of shape ``(..., context_features)``, which
    conditional layers read and others ignore.

    Attributes:
        event_dim: The trailing axes of ``x`` that the log-determinant is summed over.
        added_axes: How many more axes ``y`` has than ``x``.
        domain, codomain: Where ``x`` and ``y`` lie. ``codomain`` is None if no constraint says so.
        discrete: Whether the layer rearranges one-hot values, so that no volume changes.
    """

    event_dim: int = 0
    added_axes: int = 0
    domain: constraints.Constraint | None = constraints.real
    codomain: constraints.Constraint | None = constraints.real
    discrete: bool = False

    def forward(self, x: Any, context: Tensor | None = None) -> Tensor:
        """``y`` for a tensor or random variable ``x``."""
        if isinstance(x, RandomVariable):
            return self._transformed_variable(x, context)
        return self.forward_value(as_float_tensor(x), context)

    def reverse(self, y: Any, context: Tensor | None = None) -> Tensor:
        """``x`` for a tensor or random variable ``y``."""
        if isinstance(y, RandomVariable):
            return Reversed(self)._transformed_variable(y, context)
        return self.reverse_value(as_float_tensor(y), context)

    def log_det_jacobian(self, x: Any, context: Tensor | None = None) -> Tensor:
        """``log |det d forward / dx|``, with the shape of ``x`` less ``event_dim`` axes."""
        value = x.value if isinstance(x, RandomVariable) else as_float_tensor(x)
        return self.forward_and_log_det(value, context)[1]

    def distribution(self, base: Any, context: Tensor | None = None) -> FlowDistribution:
        """The Pyro distribution of ``forward(x)`` for ``x ~ base``. It reads the live weights."""
        return FlowDistribution(self.prepare_base(base), self, context)

    def transform(self, context: Tensor | None = None) -> Transform:
        """This layer as a transform for torch, Pyro or zuko. It shares the layer's weights."""
        return LayerTransform(self, context)

    def forward_and_log_det(
        self, x: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """``y`` and ``log |det dy/dx|``, from one pass."""
        raise NotImplementedError(_INCOMPLETE.format(type(self).__name__))

    def reverse_and_log_det(
        self, y: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """``x`` and ``log |det dx/dy|``, from one pass."""
        raise NotImplementedError(_INCOMPLETE.format(type(self).__name__))

    def forward_value(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """``y`` alone. Override it where leaving out the log-determinant saves much."""
        return self.forward_and_log_det(x, context)[0]

    def reverse_value(self, y: Tensor, context: Tensor | None = None) -> Tensor:
        """``x`` alone."""
        return self.reverse_and_log_det(y, context)[0]

    def forward_shape(self, shape: torch.Size, context: Tensor | None = None) -> torch.Size:
        """The shape of ``y`` for an ``x`` of this shape."""
        return shape

    def reverse_shape(self, shape: torch.Size, context: Tensor | None = None) -> torch.Size:
        """The shape of ``x`` for a ``y`` of this shape."""
        return shape

    def prepare_base(self, base: Any) -> Any:
        """Check a distribution that is to be pushed through the layer, or replace it."""
        return base

    def _transformed_variable(self, x: RandomVariable, context: Tensor | None) -> RandomVariable:
        base = x.distribution
        # Independent draws along the sample axes may make up the event that the layer mixes.
        borrowed = self.event_dim - len(base.batch_shape) - len(base.event_shape)
        if borrowed > 0:
            base = base.expand(x.sample_shape[-borrowed:] + base.batch_shape)
        distribution = self.distribution(base, context)
        return RandomVariable.wrap(distribution.push(x.value), distribution)


_INCOMPLETE = (
    "{} must define forward_and_log_det and reverse_and_log_det. Or derive it from nn.Module, "
    "write forward, reverse and log_det_jacobian, and wrap it with layers.as_layer."
)


class Reversed(Reversible):
    """``layer`` with its directions swapped. ``Reverse`` also takes what ``as_layer`` does."""

    def __init__(self, layer: Reversible) -> None:
        super().__init__()
        self.layer = layer
        self.event_dim, self.added_axes = layer.event_dim + layer.added_axes, -layer.added_axes
        self.domain, self.codomain, self.discrete = layer.codomain, layer.domain, layer.discrete

    def forward_and_log_det(
        self, x: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self.layer.reverse_and_log_det(x, context)

    def reverse_and_log_det(
        self, y: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self.layer.forward_and_log_det(y, context)

    def forward_value(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        return self.layer.reverse_value(x, context)

    def reverse_value(self, y: Tensor, context: Tensor | None = None) -> Tensor:
        return self.layer.forward_value(y, context)

    def forward_shape(self, shape: torch.Size, context: Tensor | None = None) -> torch.Size:
        return self.layer.reverse_shape(shape, context)

    def reverse_shape(self, shape: torch.Size, context: Tensor | None = None) -> torch.Size:
        return self.layer.forward_shape(shape, context)

    def prepare_base(self, base: Any) -> Any:
        return self.layer.prepare_base(base)
