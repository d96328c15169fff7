"""Priors for a tensor of weights."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Normal, Transform, biject_to, constraints

from inference.variational.supports import support_of
from pyro_models.layers.bayesian.normal import ScaleMixture, TensorNormal


class Prior(nn.Module):
    """Its settings are buffers, so they are saved, moved and cast with the layer."""

    def prepare(self, like: Tensor) -> None:
        """Called once, on the layer's own copy, with a tensor shaped like the weights."""

    def sites(
        self, name: str, shape: torch.Size, values: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Distribution]]:
        """Any parent sites, and then the site ``name`` itself."""
        raise NotImplementedError

    def posteriors(self, name: str) -> dict[str, Distribution]:
        """The guide of the parent sites."""
        return {}

    def bijection(self) -> Transform | None:
        """The map from real numbers to the weights' support, unless that is all of them."""
        return None


class NormalPrior(Prior):
    """N(loc, scale^2) for each weight. Both may be tensors that broadcast to the weights."""

    loc: Tensor
    log_scale: Tensor

    def __init__(self, loc: float | Tensor = 0.0, scale: float | Tensor = 1.0) -> None:
        super().__init__()
        self.register_buffer("loc", _setting(loc))
        self.register_buffer("log_scale", _positive("scale", scale).log())

    def prepare(self, like: Tensor) -> None:
        _check_broadcasts(self.loc.shape, like.shape)
        _check_broadcasts(self.log_scale.shape, like.shape)

    def sites(
        self, name: str, shape: torch.Size, values: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Distribution]]:
        yield name, TensorNormal(self.loc, self.log_scale, shape)


class ScaleMixturePrior(Prior):
    """``probability`` N(0, wide^2) + (1 - ``probability``) N(0, narrow^2) for each weight.

    From Blundell et al. 2015, "Weight uncertainty in neural networks".
    """

    scales: Tensor
    probabilities: Tensor

    def __init__(self, wide: float = 1.0, narrow: float = 0.0025, probability: float = 0.5) -> None:
        super().__init__()
        if not 0 < probability < 1:
            raise ValueError(f"probability must lie between 0 and 1; got {probability!r}.")
        self.register_buffer("scales", _positive("scales", [wide, narrow]))
        self.register_buffer("probabilities", _setting([probability, 1 - probability]))

    def sites(
        self, name: str, shape: torch.Size, values: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Distribution]]:
        yield name, ScaleMixture(self.probabilities, self.scales, shape)


class HorseshoePrior(Prior):
    """w ~ N(0, (g l)^2), with g ~ HalfCauchy(scale) for the tensor and l ~ HalfCauchy(1) a weight.

    From Carvalho et al. 2009, "Handling sparsity via the horseshoe". The sites of g and l end in
    ``_global`` and ``_local``, and have log-normal posteriors.
    """

    scale: Tensor

    def __init__(self, scale: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("scale", _positive("scale", float(scale)))

    def prepare(self, like: Tensor) -> None:
        self.global_loc = nn.Parameter(self.scale.log())
        self.global_log_scale = nn.Parameter(like.new_full((), -2.0))
        self.local_loc = nn.Parameter(torch.zeros_like(like))
        self.local_log_scale = nn.Parameter(torch.full_like(like, -2.0))

    def sites(
        self, name: str, shape: torch.Size, values: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Distribution]]:
        yield f"{name}_global", dist.HalfCauchy(self.scale)
        yield f"{name}_local", dist.HalfCauchy(self.scale.new_ones(shape)).to_event()
        log_scale = values[f"{name}_global"].log() + values[f"{name}_local"].log()
        yield name, TensorNormal(log_scale.new_zeros(()), log_scale, shape)

    def posteriors(self, name: str) -> dict[str, Distribution]:
        return {
            f"{name}_global": dist.LogNormal(self.global_loc, self.global_log_scale.exp()),
            f"{name}_local": dist.LogNormal(self.local_loc, self.local_log_scale.exp()).to_event(),
        }


class DistributionPrior(Prior):
    """Any continuous distribution, repeated over the axes of the weights that it lacks."""

    def __init__(self, distribution: Distribution) -> None:
        super().__init__()
        support = support_of(distribution)
        if support.is_discrete or support.event_dim > 0:
            raise ValueError(
                f"A prior on weights must be continuous, and may only bound each one alone; "
                f"{type(distribution).__name__} has support {distribution.support}."
            )
        self.distribution = _mapped(distribution, lambda tensor: tensor.detach().clone())

    def prepare(self, like: Tensor) -> None:
        event = self.distribution.event_shape
        _check_broadcasts(self.distribution.batch_shape + event, like.shape)
        if event != like.shape[like.dim() - len(event) :]:
            raise ValueError(
                f"The prior's event shape {tuple(event)} must end the weights' {tuple(like.shape)}."
            )

    def sites(
        self, name: str, shape: torch.Size, values: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Distribution]]:
        batch = shape[: len(shape) - len(self.distribution.event_shape)]
        yield name, dist.Independent(self.distribution.expand(batch), len(batch))

    def bijection(self) -> Transform | None:
        support = support_of(self.distribution)
        return None if isinstance(support, type(constraints.real)) else biject_to(support)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "DistributionPrior":
        self.distribution = _mapped(self.distribution, fn)
        return self


def own_prior(prior: Prior | Distribution | None, like: Tensor) -> Prior:
    """A layer's private copy of ``prior``, for weights like ``like``."""
    if prior is None:
        prior = NormalPrior()
    elif type(prior) in (Normal, dist.Normal):
        prior = NormalPrior(prior.loc, prior.scale)  # type: ignore[union-attr, arg-type]
    elif isinstance(prior, Distribution):
        prior = DistributionPrior(prior)
    elif not isinstance(prior, Prior):
        raise TypeError(
            f"A prior must be a distribution or one such as layers.NormalPrior(); got {prior!r}."
        )
    own = copy.deepcopy(prior).to(like)
    own.prepare(like)
    return own


def _mapped(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a distribution with ``function`` applied to every tensor within it."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, function) for item in value)
    if isinstance(value, Distribution | Transform):
        value = copy.copy(value)
        vars(value).update({key: _mapped(field, function) for key, field in vars(value).items()})
    return value


def _setting(value: Any) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float64).detach().clone()


def _positive(name: str, value: Any) -> Tensor:
    tensor = _setting(value)
    if not ((tensor > 0) & tensor.isfinite()).all():
        raise ValueError(f"The prior's {name} must be positive and finite; got {value!r}.")
    return tensor


def _check_broadcasts(given: torch.Size, shape: torch.Size) -> None:
    pairs = zip(reversed(given), reversed(shape), strict=False)
    if len(given) > len(shape) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(
            f"A prior of shape {tuple(given)} does not broadcast to weights of shape "
            f"{tuple(shape)}."
        )
