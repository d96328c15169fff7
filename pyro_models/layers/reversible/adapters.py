"""Transforms of torch, Pyro and zuko, and plain modules, as reversible layers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pyro.distributions.transforms import BatchNorm, ELUTransform
from torch import Tensor, nn
from torch.distributions import Distribution, StackTransform, Transform, constraints
from torch.distributions.transforms import _InverseTransform

from pyro_models.layers.reversible.base import Reversible
from pyro_models.layers.reversible.shapes import check_log_det, is_real, sum_last, with_event_dim


class TransformLayer(Reversible):
    """A transform, or a module that builds one from a context, as a layer.

    Pyro's transforms cache their last result, which is stale after an optimiser's step, so here
    no cache outlives a call.
    """

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.source = source
        held = list(_held_by(source))
        if not isinstance(source, nn.Module):
            self.parts = nn.ModuleList(part for part in held if isinstance(part, nn.Module))
            self.weights = nn.ParameterList(part for part in held if isinstance(part, nn.Parameter))
        self.held_tensors = [part for part in held if isinstance(part, Tensor)]
        self._caching = [
            part
            for part in (*held, *self.modules())
            if isinstance(part, Transform) and part._cache_size
        ]
        described = source if hasattr(source, "domain") else self._described()
        if not getattr(described, "bijective", True):
            raise ValueError(f"{type(source).__name__} is not a bijection, so it has no reverse.")
        self.reads_context = not isinstance(source, Transform)
        least = int(hasattr(source, "condition"))  # a row of the context steers a whole vector
        self.domain = with_event_dim(described.domain, least)
        self.codomain = with_event_dim(_codomain(described), least)
        self.event_dim = self.domain.event_dim
        self.added_axes = self.codomain.event_dim - self.event_dim
        self._forget()

    def forward_value(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        with self._fresh(context) as transform:
            return transform(x)

    def reverse_value(self, y: Tensor, context: Tensor | None = None) -> Tensor:
        with self._fresh(context) as transform:
            x, codomain = self._inverted(transform, y), _codomain(transform)
            if is_real(codomain) or codomain.event_dim:
                return x
            return x.where(codomain.check(y) | x.isinf(), math.nan)  # not what a clamp left

    def forward_and_log_det(
        self, x: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        with self._fresh(context) as transform:
            if isinstance(transform, BatchNorm):
                y, log_det = transform(x), _batch_norm_log_det(transform)
            elif hasattr(transform, "call_and_ladj"):
                y, log_det = transform.call_and_ladj(x)
            else:
                y = transform(x)
                log_det = transform.log_abs_det_jacobian(x, y)
            return y, self._per_event(transform, log_det, y)

    def reverse_and_log_det(
        self, y: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        with self._fresh(context) as transform:
            x = self._inverted(transform, y)
            log_det = transform.log_abs_det_jacobian(x, y)
            codomain = _codomain(transform)
            if y.numel() and not is_real(codomain):  # some inverses clamp what they cannot reach
                log_det = log_det.where(codomain.check(y), math.nan)
            return x, -self._per_event(transform, log_det, y)

    def forward_shape(self, shape: torch.Size, context: Tensor | None = None) -> torch.Size:
        return torch.Size(self._built(context).forward_shape(shape))

    def reverse_shape(self, shape: torch.Size, context: Tensor | None = None) -> torch.Size:
        return torch.Size(self._built(context).inverse_shape(shape))

    def extra_repr(self) -> str:
        return "" if isinstance(self.source, nn.Module) else repr(self.source)

    def _built(self, context: Tensor | None) -> Any:
        if isinstance(self.source, Transform):
            return self.source
        if not hasattr(self.source, "condition"):
            return self.source(context)
        if context is None:
            raise ValueError(f"{type(self.source).__name__} is conditional: pass a context.")
        return self.source.condition(context)

    def _described(self) -> Any:
        try:
            return self._built(None)
        except (AttributeError, TypeError, ValueError):
            return _OnVectors  # it needs a context; the conditional ones all map real vectors

    @contextmanager
    def _fresh(self, context: Tensor | None) -> Iterator[Any]:
        self._forget()
        try:
            yield self._built(context)
        finally:
            self._forget()

    def _forget(self) -> None:
        for part in self._caching:
            state = vars(part)
            state.update(
                (name, None)
                for name, value in state.items()
                if name.startswith("_cache") and isinstance(value, Tensor)
            )
            state["_cached_x_y"] = None, None

    def _inverted(self, transform: Transform, y: Tensor) -> Tensor:
        try:
            return transform.inv(y)
        except KeyError as error:  # how Pyro says that only a cached value could be inverted
            raise NotImplementedError(
                f"{type(self.source).__name__} has no inverse, so it can score only the value "
                "that it has just drawn. To score data, use Reverse(layer)."
            ) from error

    def _per_event(self, transform: Transform, log_det: Tensor, y: Tensor) -> Tensor:
        axes = transform.codomain.event_dim
        if isinstance(transform, StackTransform):  # it does not sum over the axis that it stacks
            axes = y.dim() - log_det.dim()
        log_det = log_det.expand(y.shape[: y.dim() - axes])
        return sum_last(log_det, self.event_dim + self.added_axes - axes)


class _OnVectors:
    domain = codomain = constraints.real_vector


def _codomain(transform: Any) -> constraints.Constraint:
    """Pyro declares that an ELU is positive."""
    return _ABOVE_MINUS_ONE if isinstance(transform, ELUTransform) else transform.codomain


_ABOVE_MINUS_ONE = constraints.greater_than(-1.0)


def _batch_norm_log_det(transform: Any) -> Tensor:
    """In training, Pyro's uses the batch's variance, which only the reverse direction does."""
    spread = (transform.moving_variance + transform.epsilon).sqrt()
    return (spread / transform.constrained_gamma).log()


def _held_by(value: Any) -> Iterator[Any]:
    """The transforms, modules and tensors that make up a transform."""
    if isinstance(value, Transform | nn.Module | Tensor):
        yield value
    if isinstance(value, list | tuple):
        for part in value:
            yield from _held_by(part)
    elif isinstance(value, Transform | Distribution) and not isinstance(value, nn.Module):
        for name, part in vars(value).items():
            link_back = name == "_inv" and not isinstance(value, _InverseTransform)
            if not (link_back or name.startswith("_cache")):
                yield from _held_by(part)


class ModuleLayer(Reversible):
    """A module with ``forward``, ``reverse`` and ``log_det_jacobian`` on tensors, as a layer.

    The module acts on each entry, unless it has an ``event_dim``.
    """

    reads_context = False

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module
        self.event_dim = getattr(module, "event_dim", 0)
        self.domain = getattr(module, "domain", constraints.real)
        self.codomain = getattr(module, "codomain", None)

    def forward_value(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        return self.module(x)

    def reverse_value(self, y: Tensor, context: Tensor | None = None) -> Tensor:
        return self.module.reverse(y)

    def forward_and_log_det(
        self, x: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self.module(x), self._log_det(x)

    def reverse_and_log_det(
        self, y: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        x = self.module.reverse(y)
        return x, -self._log_det(x)

    def _log_det(self, x: Tensor) -> Tensor:
        if not hasattr(self.module, "log_det_jacobian"):
            name = type(self.module).__name__
            raise NotImplementedError(f"{name} needs a log_det_jacobian(x) to carry a density.")
        return check_log_det(self.module, self.module.log_det_jacobian(x), x, self.event_dim)
