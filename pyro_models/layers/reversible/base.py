"""What every reversible layer offers, and the layer that runs another backwards."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Transform, constraints

from pyro_models.arrays import broadcast
from pyro_models.layers.reversible.distribution import FlowDistribution
from pyro_models.layers.reversible.inputs import context_for, floats_for
from pyro_models.layers.reversible.shapes import check_log_det, is_real
from pyro_models.layers.reversible.transform import LayerTransform
from pyro_models.rv import RandomVariable


class Reversible(nn.Module):
    """A bijection: ``forward``, ``reverse`` and ``log_det_jacobian``.

    A tensor in gives a tensor out. A random variable in gives a random variable whose density is
    ``log p(y) = log p(x) - log |det dy/dx|``. Tran, Dusenberry, van der Wilk and Hafner (2019),
    Bayesian Layers. A subclass writes :meth:`forward_and_log_det` and :meth:`reverse_and_log_det`,
    or else ``forward(x)``, ``reverse(y)`` and ``log_det_jacobian(x)`` on tensors.

    Every method takes an optional ``context`` of shape ``(..., context_features)``, which
    conditional layers read and others ignore.

    Attributes:
        event_dim: The trailing axes of ``x`` that the log-determinant is summed over.
        added_axes: How many more axes ``y`` has than ``x``.
        domain, codomain: Where ``x`` and ``y`` lie. ``codomain`` is None if no constraint says so.
        discrete: Whether the layer rearranges one-hot values, so that no volume changes.
        reads_context: False if a context changes neither the values nor the shape.
    """

    event_dim: int = 0
    added_axes: int = 0
    domain: constraints.Constraint | None = constraints.real
    codomain: constraints.Constraint | None = constraints.real
    discrete: bool = False
    reads_context: bool = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        written = [name for name in _PUBLIC if name in vars(cls)]
        if written and "forward_and_log_det" not in vars(cls):
            _adopt(cls, written)

    def forward(self, x: Any, context: Tensor | None = None) -> Tensor:
        """``y`` for a tensor or random variable ``x``."""
        if isinstance(x, RandomVariable):
            return self._transformed_variable(x, context)
        return self.forward_value(floats_for(self, x), context_for(self, context))

    def reverse(self, y: Any, context: Tensor | None = None) -> Tensor:
        """``x`` for a tensor or random variable ``y``."""
        if isinstance(y, RandomVariable):
            return Reversed(self)._transformed_variable(y, context)
        return self.reverse_value(floats_for(self, y), context_for(self, context))

    def log_det_jacobian(self, x: Any, context: Tensor | None = None) -> Tensor:
        """``log |det d forward / dx|``, with the shape of ``x`` less ``event_dim`` axes."""
        return self.forward_and_log_det(floats_for(self, x), context_for(self, context))[1]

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

    def fills_reals(self) -> bool:
        """Whether all real values come out when all go in. Refuses if some may not go in."""
        if self.domain is not None and not is_real(self.domain):
            raise ValueError(
                f"{type(self).__name__} is defined on {self.domain}, but its input takes any real "
                "value. Choose a distribution within that domain."
            )
        return self.domain is not None and is_real(self.codomain)

    def _transformed_variable(self, x: RandomVariable, context: Tensor | None) -> RandomVariable:
        base = x.distribution
        # Independent draws along the sample axes may make up the event that the layer mixes.
        borrowed = self.event_dim - len(base.batch_shape) - len(base.event_shape)
        if borrowed > 0:
            base = base.expand(x.sample_shape[-borrowed:] + base.batch_shape)
        distribution = self.distribution(base, context)
        needed = distribution.base.batch_shape + distribution.base.event_shape
        if (
            distribution.base.batch_shape != base.batch_shape
            and broadcast(x.shape, needed) != x.shape
        ):
            raise ValueError(
                f"{type(self).__name__} or its context needs draws of shape {tuple(needed)}, but "
                f"the random variable has shape {tuple(x.shape)}, so one draw would be repeated. "
                "Give it that shape, or use layer.distribution(base, context)."
            )
        return RandomVariable.wrap(distribution.push(x.value), distribution)


_INCOMPLETE = (
    "{} must define forward_and_log_det and reverse_and_log_det, or derive straight from "
    "Reversible and define forward, reverse and log_det_jacobian."
)
_PUBLIC = ["forward", "reverse", "log_det_jacobian"]


def _adopt(cls: Any, written: list[str]) -> None:
    """Put a subclass's own three methods where densities and containers will run them."""
    if written[:2] != _PUBLIC[:2] or cls.forward_and_log_det is not Reversible.forward_and_log_det:
        raise TypeError(_INCOMPLETE.format(cls.__name__))
    forward, reverse, log_det_jacobian = (vars(cls).get(name) for name in _PUBLIC)
    for name in written:
        delattr(cls, name)

    def log_det(self: Reversible, x: Tensor) -> Tensor:
        if log_det_jacobian is None:
            raise NotImplementedError(f"{cls.__name__} needs log_det_jacobian(x) for a density.")
        return check_log_det(self, log_det_jacobian(self, x), x, self.event_dim)

    def reverse_and_log_det(self: Reversible, y: Tensor, context: Any = None) -> tuple:
        x = self.reverse_value(y)
        return x, -log_det(self, x)

    cls.forward_value = lambda self, x, context=None: forward(self, x)
    cls.reverse_value = lambda self, y, context=None: reverse(self, y)
    cls.forward_and_log_det = lambda self, x, context=None: (
        self.forward_value(x),
        log_det(self, x),
    )
    cls.reverse_and_log_det = reverse_and_log_det
    cls.reads_context, cls.codomain = False, vars(cls).get("codomain")


class Reversed(Reversible):
    """``layer`` with its directions swapped. ``Reverse`` also takes what ``as_layer`` does."""

    def __init__(self, layer: Reversible) -> None:
        super().__init__()
        self.layer = layer
        self.event_dim, self.added_axes = layer.event_dim + layer.added_axes, -layer.added_axes
        self.domain, self.codomain, self.discrete = layer.codomain, layer.domain, layer.discrete
        self.reads_context = layer.reads_context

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


def maps_real_vectors(flow: Reversible) -> bool:
    """Whether it is a bijection of all real vectors. A plain module need not name its range."""
    declared = [part.codomain for part in flow.modules() if isinstance(part, Reversible)]
    if flow.codomain is not None and flow.domain is not None:
        declared = [flow.domain, flow.codomain]
    is_onto = all(end is None or is_real(end) for end in declared)
    return is_onto and not (flow.discrete or flow.added_axes or flow.event_dim > 1)
