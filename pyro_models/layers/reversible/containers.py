"""Layers made of other layers, and of whatever can stand for one."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from pyro.distributions import ConditionalTransform, transforms
from torch import Tensor, nn
from torch.distributions import ComposeTransform, Transform, constraints
from torch.distributions.transforms import _InverseTransform

from pyro_models.layers.reversible.adapters import ModuleLayer, TransformLayer
from pyro_models.layers.reversible.base import Reversed, Reversible
from pyro_models.layers.reversible.permutation import Permute
from pyro_models.layers.reversible.shapes import is_real, sum_last
from pyro_models.layers.reversible.transform import LayerTransform


def as_layer(source: Any) -> Reversible:
    """``source`` as a reversible layer that shares its weights; ``layer.transform()`` goes back.

    It may be a transform of torch, Pyro or zuko, conditional and lazy ones included; a module with
    ``forward``, ``reverse`` and ``log_det_jacobian``; or a list or ``nn.Sequential`` of those.
    """
    if isinstance(source, Reversible):
        return source
    if isinstance(source, LayerTransform) and source.context is None:
        return source.layer
    if isinstance(source, _InverseTransform):
        return Reverse(source.inv)
    if type(source) is transforms.Permute and source.dim == -1:
        return Permute(source.permutation)  # Pyro leaves its random order out of a state_dict
    if isinstance(source, ComposeTransform):
        return ReversibleSequential(*source.parts)
    if isinstance(source, list | tuple | nn.Sequential | nn.ModuleList):
        return ReversibleSequential(*source)
    # zuko is recognised by name, since importing it switches off torch's argument checks.
    ancestors = {f"{kind.__module__}.{kind.__name__}" for kind in type(source).__mro__}
    if (
        isinstance(source, Transform | ConditionalTransform)
        or "zuko.lazy.LazyTransform" in ancestors
    ):
        return TransformLayer(source)
    if "zuko.lazy.Flow" in ancestors:
        raise TypeError(
            "A zuko Flow is a distribution, and its transform maps data to noise. Use "
            "Reverse(flow.transform) for the layer that draws from it."
        )
    if isinstance(source, nn.Module) and hasattr(source, "reverse"):
        return ModuleLayer(source)
    raise TypeError(
        f"{source.__name__ + ' (the class)' if isinstance(source, type) else type(source).__name__}"
        " is not reversible. Pass a reversible layer, a transform, or a module with forward, "
        "reverse and log_det_jacobian."
    )


class Reverse(Reversed):
    """``layer`` with its directions swapped: ``Reverse(Exp())`` is the logarithm."""

    def __init__(self, layer: Any) -> None:
        super().__init__(as_layer(layer))


class ReversibleSequential(Reversible):
    """Runs ``layers`` in order, and reverses as a whole. Each may be what ``as_layer`` takes."""

    def __init__(self, *layers: Any) -> None:
        super().__init__()
        members = [as_layer(layer) for layer in layers]
        self.layers = nn.ModuleList(members)
        self.discrete = any(member.discrete for member in members)
        if self.discrete and not all(member.discrete for member in members):
            raise ValueError("Discrete flows and continuous layers cannot share a sequence.")
        self.reads_context = any(member.reads_context for member in members)
        needed = []
        for member in members:
            needed.append(member.event_dim - self.added_axes)
            self.added_axes += member.added_axes
        self.event_dim = max(needed, default=0)
        self._unsummed = [self.event_dim - axes for axes in needed]
        ends = [(member.domain, member.codomain) for member in members]
        self.domain = _reached([end[::-1] for end in reversed(ends)])
        self.codomain = _reached(ends)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, index: int | slice) -> Any:
        part = self.layers[index]
        return ReversibleSequential(*part) if isinstance(part, nn.ModuleList) else part

    def forward_value(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        for layer in self:
            x = layer.forward_value(x, context)
        return x

    def reverse_value(self, y: Tensor, context: Tensor | None = None) -> Tensor:
        for layer in reversed(list(self)):
            y = layer.reverse_value(y, context)
        return y

    def forward_and_log_det(
        self, x: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._through([layer.forward_and_log_det for layer in self], 1, x, context)

    def reverse_and_log_det(
        self, y: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._through([layer.reverse_and_log_det for layer in self], -1, y, context)

    def forward_shape(self, shape: torch.Size, context: Tensor | None = None) -> torch.Size:
        for layer in self:
            shape = layer.forward_shape(shape, context)
        return shape

    def reverse_shape(self, shape: torch.Size, context: Tensor | None = None) -> torch.Size:
        for layer in reversed(list(self)):
            shape = layer.reverse_shape(shape, context)
        return shape

    def prepare_base(self, base: Any) -> Any:
        for layer in self:
            base = layer.prepare_base(base)
        return base

    def fills_reals(self) -> bool:
        return all(layer.fills_reals() for layer in self)

    def _through(
        self, steps: list, direction: int, value: Tensor, context: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        terms = []
        for step, axes in list(zip(steps, self._unsummed, strict=True))[::direction]:
            value, log_det = step(value, context)
            terms.append(sum_last(log_det, axes))
        return value, sum(terms[1:], terms[0]) if terms else torch.zeros_like(value)


def _reached(ends: list[tuple[Any, Any]]) -> constraints.Constraint | None:
    """The last codomain, if every layer's outputs fill the next one's domain."""
    for (_, outputs), (inputs, _) in pairwise(ends):
        if outputs is None or not (outputs is inputs or (is_real(outputs) and is_real(inputs))):
            return None
    return ends[-1][1] if ends else constraints.real
