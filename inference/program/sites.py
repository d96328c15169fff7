"""What a sample statement is, and how it is scored."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

import pyro.distributions as dist
import torch
from pyro.distributions.util import is_identically_one
from torch import Tensor
from torch.distributions import Categorical, Independent, constraints

from inference.program.transforms import base_support, bijection

Kind = Literal["latent", "observed", "deterministic", "factor"]
Message = Any
"""Pyro's mutable record of one primitive call."""


@dataclass(frozen=True)
class Site:
    """One checked sample statement.

    Attributes:
        shape: Shape of the value, batch axes then event axes. For a factor, of its log weight.
        dims: A name for each axis of `shape`: its plate's, or `"<site>_dim_<axis>"`.
        plates: Pyro's frames (`name`, `dim`, `size`, `full_size`) of the enclosing plates.
        batch_shape: Shape of the log-probability.
        value: The data of an observed site; otherwise the value in the inspection run.
        varies: Whether the value depends on a latent. False for ordinary data.
        follows_discrete: Whether the value depends on a discrete latent.
        pinned: Whether this is a root of the model that `condition` holds at a value.
        kept: Which entries of `batch_shape` a constant mask keeps; None for all.
    """

    name: str
    kind: Kind
    shape: tuple[int, ...]
    dims: tuple[str, ...]
    plates: tuple[Any, ...]
    batch_shape: tuple[int, ...]
    discrete: bool
    enumerable: bool
    value: Tensor
    varies: bool
    follows_discrete: bool
    pinned: bool
    kept: Tensor | None

    @property
    def pointwise_dims(self) -> tuple[str, ...]:
        """Axis names of the pointwise log-likelihood; a masked site is flattened."""
        if self.kept is not None:
            return (f"{self.name}_unmasked",)
        if self.shape[: len(self.batch_shape)] == self.batch_shape:
            return self.dims[: len(self.batch_shape)]
        return name_axes(self.name, self.batch_shape, self.plates, 0)

    @property
    def has_likelihood(self) -> bool:
        """Whether the site belongs in the pointwise log-likelihood."""
        if self.kind != "observed" or self.pinned:
            return False
        return self.kept is None or bool(self.kept.any())

    def pointwise(self, log_prob: Tensor) -> Tensor:
        """`log_prob` without its masked entries."""
        log_prob = log_prob.expand(self.batch_shape)
        if self.kept is None:
            return log_prob
        return log_prob.reshape(-1)[self.kept.reshape(-1).nonzero()[:, 0]]


def name_axes(
    name: str, shape: tuple[int, ...], plates: tuple[Any, ...], event_dim: int
) -> tuple[str, ...]:
    """Name each axis of a value after the plate that it runs along."""
    dims = [f"{name}_dim_{axis}" for axis in range(len(shape))]
    for plate in plates:
        axis = len(shape) - event_dim + plate.dim if plate.vectorized else -1
        if axis >= 0 and shape[axis] == plate.size:
            dims[axis] = plate.name
    return tuple(dims)


def is_plate(msg: Message) -> bool:
    """Whether a sample message is only a plate choosing its indices."""
    return type(msg["fn"]).__name__ == "_Subsample"


def unwrap(fn: Any) -> Any:
    """The distribution beneath `.mask()` and `.to_event()`."""
    while isinstance(fn, Independent | dist.MaskedDistribution):
        fn = fn.base_dist
    return fn


def replace_base(fn: Any, base: Any) -> Any:
    """`base` under the `.mask()` and `.to_event()` of `fn`."""
    if not isinstance(fn, Independent | dist.MaskedDistribution):
        return base
    wrapper: Any = copy.copy(fn)
    wrapper.base_dist = replace_base(fn.base_dist, base)
    return wrapper


def kind_of(msg: Message) -> Kind:
    """Classify a sample message before it is given a value."""
    fn = msg["fn"]
    base = unwrap(fn)
    if isinstance(base, dist.Unit):
        return "factor"
    if isinstance(base, dist.Delta) and (
        msg["value"] is None or getattr(fn, "_mask", None) is False
    ):
        return "deterministic"
    return "latent" if msg["value"] is None else "observed"


def value_shape(msg: Message) -> torch.Size:
    """Shape of a draw at this site."""
    sample_shape = msg["args"][0] if msg["args"] else msg["kwargs"].get("sample_shape", ())
    return torch.Size(sample_shape) + msg["fn"].batch_shape + msg["fn"].event_shape


def entry_mask(msg: Message) -> Tensor | bool:
    """All the masks on a site combined, with axes that line up with the site's value."""
    fn, mask = msg["fn"], msg["mask"]
    combined: Tensor | bool = True
    while True:
        if isinstance(mask, Tensor):
            mask = mask.reshape(mask.shape + (1,) * len(fn.event_shape))
            combined = mask if combined is True else combined & mask
        elif mask is False:
            return False
        if not isinstance(fn, Independent | dist.MaskedDistribution):
            return combined
        fn, mask = fn.base_dist, getattr(fn, "_mask", None)


def scorable_value(msg: Message, dtype: torch.dtype) -> Tensor:
    """An observed value that `log_prob` accepts: floats, with valid stand-ins where masked.

    Masking the log-probability is not enough, as zero times a NaN gradient is still NaN.
    """
    value, base = msg["value"], unwrap(msg["fn"])
    if not value.is_floating_point() and not isinstance(base, Categorical):
        value = value.to(dtype)
    mask = entry_mask(msg)
    if mask is True:
        return value
    stand_in = _point_of_support(base, value)
    return stand_in.expand_as(value) if mask is False else torch.where(mask, value, stand_in)


def _point_of_support(fn: Any, like: Tensor) -> Tensor:
    support = base_support(fn)
    if support is constraints.one_hot:
        return torch.eye(fn.event_shape[0], dtype=like.dtype, device=like.device)[0]
    if getattr(support, "is_discrete", False):
        return like.new_zeros(()) + getattr(support, "lower_bound", 0)
    try:
        transform = bijection(fn)
    except NotImplementedError:
        return like.new_ones(())
    return transform(like.new_zeros(transform.inverse_shape(fn.event_shape))).detach()


def weigh(msg: Message, log_prob: Tensor) -> Tensor:
    """Apply a site's scale and mask to its log-probability."""
    scale, mask = msg["scale"], msg["mask"]
    if mask is False:
        return torch.zeros_like(log_prob)
    if not is_identically_one(scale):
        log_prob = log_prob * scale
    return log_prob if mask is None or mask is True else torch.where(mask, log_prob, 0.0)


def masked(values: Tensor, msg: Message) -> Tensor:
    """`values` under the site's mask, without its scale."""
    return weigh({"scale": 1.0, "mask": msg["mask"]}, values)
