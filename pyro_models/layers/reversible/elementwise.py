"""Layers that move each entry on its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import transforms

from inference.options import check_count
from pyro_models.layers.reversible.adapters import TransformLayer
from pyro_models.layers.reversible.base import Reversible
from pyro_models.layers.reversible.inputs import IS_DATA, is_latent
from pyro_models.layers.reversible.shapes import sum_last


class Exp(TransformLayer):
    """``y = exp(x)``. A normal variable comes out log-normal."""

    def __init__(self) -> None:
        super().__init__(transforms.ExpTransform())


class Sigmoid(TransformLayer):
    """``y = 1 / (1 + exp(-x))``."""

    def __init__(self) -> None:
        super().__init__(transforms.SigmoidTransform())


class Softplus(TransformLayer):
    """``y = log(1 + exp(x))``."""

    def __init__(self) -> None:
        super().__init__(transforms.SoftplusTransform())


class Tanh(TransformLayer):
    """``y = tanh(x)``."""

    def __init__(self) -> None:
        super().__init__(_ClampedTanh())


class _ClampedTanh(transforms.TanhTransform):
    def _inverse(self, y: Tensor) -> Tensor:
        edge = (
            1 - torch.finfo(y.dtype).eps / 2
        )  # a draw that rounded to 1 must still have a density
        return y.clamp(-edge, edge).atanh()


class Affine(Reversible):
    """``y = loc + exp(log_scale) * x``, trainable and at first the identity.

    Args:
        features: The shape of the two parameters, which are broadcast against the last axes of
            ``x``: a width, or for instance ``(channels, 1, 1)`` for images.
    """

    reads_context = False

    def __init__(self, features: int | Sequence[int]) -> None:
        super().__init__()
        sizes = features if isinstance(features, Sequence) else [features]
        shape = [check_count("features", size) for size in sizes]
        self.event_dim = len(shape)
        self.loc = nn.Parameter(torch.zeros(shape))
        self.log_scale = nn.Parameter(torch.zeros(shape))

    def forward_and_log_det(
        self, x: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        log_det = self._log_det(x)
        return self.loc + self.log_scale.exp() * x, log_det

    def reverse_and_log_det(
        self, y: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        log_det = self._log_det(y)
        return (y - self.loc) * (-self.log_scale).exp(), -log_det

    def extra_repr(self) -> str:
        return f"features={tuple(self.loc.shape)}"

    def _log_det(self, values: Tensor) -> Tensor:
        cut = self._batch_axes(values)
        log_det = sum_last(self.log_scale.expand(values.shape[cut:]), self.event_dim)
        return log_det.expand(values.shape[:cut])

    def _batch_axes(self, values: Tensor) -> int:
        cut, own = values.dim() - self.event_dim, tuple(self.loc.shape)
        if cut < 0 or any(size not in (1, got) for size, got in zip(own, values.shape[cut:])):  # noqa: B905
            raise ValueError(
                f"{type(self).__name__} was built for features of shape {own}, which must match "
                f"the last axes; got {tuple(values.shape)}."
            )
        return cut


class ActNorm(Affine):
    """An ``Affine`` layer that starts out standardising its first batch.

    The first call on data in training mode, in either direction, sets the parameters so that the
    output has mean 0 and variance 1 in each feature. After that they are trained like any others.
    A distribution's draws, and latents that it scores, are not data.
    Kingma and Dhariwal (2018), Glow.
    """

    initialized: Tensor

    def __init__(self, features: int | Sequence[int]) -> None:
        super().__init__(features)
        self.register_buffer("initialized", torch.tensor(False))

    def forward_and_log_det(
        self, x: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if moments := self._first_moments(x):
            mean, spread = moments
            self._start_at(-mean / spread, -spread.log())
        return super().forward_and_log_det(x)

    def reverse_and_log_det(
        self, y: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if moments := self._first_moments(y):
            mean, spread = moments
            self._start_at(mean, spread.log())
        return super().reverse_and_log_det(y)

    def _first_moments(self, values: Tensor) -> Any:
        if not (self.training and IS_DATA.get() and values.numel()) or self.initialized:
            return None
        cut = self._batch_axes(values)
        if not values.isfinite().all():
            raise ValueError("ActNorm's first batch has values that are not finite. Remove them.")
        self.initialized.fill_(True)
        if is_latent(values):  # a prior must not depend on where a sampler happens to start
            return None
        # One row has no spread, and parameters that were set or trained must stay.
        if values.numel() <= self.loc.numel() or self.loc.any() or self.log_scale.any():
            return None
        shared = [cut + axis for axis, size in enumerate(self.loc.shape) if size == 1]
        axes, values = [*range(cut), *shared], values.detach()
        spread, mean = torch.std_mean(values, axes, correction=0)
        spread = spread.where(values.amax(axes) > values.amin(axes), 1.0)
        return mean.view_as(self.loc), spread.view_as(self.loc)

    @torch.no_grad()
    def _start_at(self, loc: Tensor, log_scale: Tensor) -> None:
        self.loc.copy_(loc)
        self.log_scale.copy_(log_scale)
