"""Random variables under Pyro's vectorised draws, which put an axis of particles on the left."""

import sys
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

import pyro.distributions as dist
import torch
from pyro.poutine.runtime import get_plates
from torch import Tensor

from pyro_models.arrays import broadcast

_PLATE_NAMES = ("num_particles_vectorized", "_num_predictive_samples")
_NO_SHAPE = torch.Size()
# A shape cannot tell particles from a variable's own axis of equal size. Pyro runs a program once
# before it vectorises it, so each function's batch ranks are noted then, by site name.
_plain_ranks: WeakKeyDictionary[CodeType, dict[str, int]] = WeakKeyDictionary()


def particle_plate() -> Any:
    """The plate in which Pyro's ELBO or Predictive runs many draws at once, if there is one."""
    return next((plate for plate in get_plates() if plate.name in _PLATE_NAMES), None)


def note_plain_run(name: str, distribution: Any) -> None:
    """Remember how many batch axes the site has without particles."""
    _plain_ranks.setdefault(_calling_code(), {})[name] = len(distribution.batch_shape)


def own_batch_shape(name: str, distribution: Any, sample_shape: torch.Size) -> torch.Size:
    """The batch shape that ``distribution`` would have for a single draw."""
    particles, shape = particle_plate(), distribution.batch_shape
    if not shape or shape[0] != particles.size:
        return shape
    rank = _plain_ranks.get(_calling_code(), {}).get(name)
    if rank is None and not sample_shape:
        rank = _rank_from_plates(shape, particles)
    if rank is None or rank > len(shape) or any(n != 1 for n in shape[1 : len(shape) - rank]):
        raise ValueError(
            f"Site {name!r} has parameters of shape {tuple(shape)}, in which the {particles.size} "
            "particles cannot be told from its own axes. Leave out max_plate_nesting, and keep "
            "the particles on the first axis of whatever is computed from other sites."
        )
    return shape[len(shape) - rank :]


def _rank_from_plates(shape: torch.Size, particles: Any) -> int | None:
    """A variable's own first axis has the size of the outermost plate, so another is particles."""
    plates: list[Any] = [p for p in get_plates() if p.dim is not None and p != particles]
    outermost = min(plates, key=lambda plate: plate.dim, default=None)
    if outermost is None or outermost.size == particles.size or len(shape) < -particles.dim:
        return None
    return len(shape) + particles.dim - outermost.dim


def _calling_code() -> CodeType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame.f_code


def with_particles_first(
    distribution: Any, sample_shape: torch.Size, own_batch: torch.Size, shape: torch.Size
) -> Any:
    """``distribution``, whose first axis is particles, with the batch shape ``shape``."""
    drawn = sample_shape + own_batch
    layout = torch.Size([shape[0], *[1] * (len(shape) - 1 - len(drawn)), *drawn])
    if sample_shape or layout != distribution.batch_shape:
        distribution = _ParticlesFirst(distribution, sample_shape, len(own_batch), layout)
    return distribution.expand(shape)


class _ParticlesFirst(dist.TorchDistribution):
    """``repeats`` draws from ``base``, placed after its first axis and reshaped to ``layout``."""

    arg_constraints: dict = {}  # noqa: RUF012

    def __init__(self, base: Any, repeats: torch.Size, own_rank: int, layout: torch.Size) -> None:
        self.own_rank = own_rank
        self.base_dist, self.repeats, self.has_rsample = base, repeats, base.has_rsample
        super().__init__(layout, base.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        support = self.base_dist.support
        bounds = (field for field in vars(support).values() if isinstance(field, Tensor))
        # Bounds that differ by particle would not line up with the moved axes.
        return dist.constraints.dependent if any(b.dim() for b in bounds) else support

    def sample(self, sample_shape: Any = _NO_SHAPE) -> Tensor:
        with torch.no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Any = _NO_SHAPE) -> Tensor:
        outer = torch.Size(sample_shape)
        value = self.base_dist(outer + self.repeats)
        return value.movedim(len(outer + self.repeats), len(outer)).reshape(self.shape(outer))

    def log_prob(self, value: Tensor) -> Tensor:
        batch = value.shape[: value.dim() - self.event_dim]
        batch = broadcast(batch, self.batch_shape)
        # The base wants the repeats first, then particles, padding and its own axes.
        first, own = len(batch) - len(self.batch_shape), len(batch) - self.own_rank
        padding = [1] * (len(self.base_dist.batch_shape) - 1 - self.own_rank)
        value = value.expand(batch + self.event_shape).movedim(first, own - 1)
        value = value.reshape(*value.shape[:own], *padding, *value.shape[own:])
        scores = self.base_dist.log_prob(value)
        return scores.reshape(*value.shape[:own], *batch[own:]).movedim(own - 1, first)
