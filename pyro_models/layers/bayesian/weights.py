"""What turns a ``torch.nn`` layer into one with random weights."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_models.layers.base import BayesianLayer
from pyro_models.layers.bayesian.initializers import (
    Initializer,
    TrainableDeterministic,
    TrainableNormal,
)
from pyro_models.layers.bayesian.normal import TensorNormal
from pyro_models.layers.bayesian.priors import Prior, own_prior


class RandomWeights(BayesianLayer):
    """A ``torch.nn`` layer, the twin, with random weights. It keeps its arguments and shapes.

    The twin's ``weight`` and ``bias`` are the means of a factorised normal posterior, and
    ``weight_log_scale`` and ``bias_log_scale`` are the logs of its standard deviations. Under
    a prior with bounds, that normal is mapped onto the prior's support.

    Args:
        weight_prior, bias_prior: A prior of this package or any distribution; N(0, 1) by default.
        weight_initializer, bias_initializer: Where the posterior starts; by default
            ``TrainableNormal()``.
    """

    # A subclass lists this class before the twin among its bases.

    weight: Tensor
    _bounded = False

    def __init__(
        self,
        *args: Any,
        weight_prior: Prior | Distribution | None = None,
        bias_prior: Prior | Distribution | None = None,
        weight_initializer: Initializer | None = None,
        bias_initializer: Initializer | None = None,
        **kwargs: Any,
    ) -> None:
        self._initializers: dict[str, Initializer] = {}
        super().__init__(*args, **kwargs)
        self._make_random("weight", weight_prior, weight_initializer)
        self._make_random("bias", bias_prior, bias_initializer)

    def _make_random(self, name: str, prior: Any, initializer: Initializer | None) -> None:
        if (loc := getattr(self, name, None)) is None:
            return
        if not isinstance(initializer, Initializer | None):
            raise TypeError(
                f"{name}_initializer must be one such as layers.TrainableNormal(loc, scale); "
                f"got {initializer!r}."
            )
        own = own_prior(prior, loc)
        self.add_module(f"{name}_prior", own)
        self._bounded |= own.bijection() is not None
        log_scale = None
        if not isinstance(initializer, TrainableDeterministic):
            log_scale = nn.Parameter(torch.empty_like(loc), loc.requires_grad)
        self.register_parameter(f"{name}_log_scale", log_scale)
        self._initializers[name] = initializer or TrainableNormal()
        self._initializers[name].fill(loc, log_scale)

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        for name, initializer in self._initializers.items():
            initializer.fill(getattr(self, name), getattr(self, f"{name}_log_scale"))

    def priors(self, values: Mapping[str, Tensor]) -> Iterator[tuple[str, Distribution]]:
        for name in self._initializers:
            yield from getattr(self, f"{name}_prior").sites(name, getattr(self, name).shape, values)

    def posteriors(self) -> dict[str, Distribution]:
        found = {}
        for name in self._initializers:
            prior, loc = getattr(self, f"{name}_prior"), getattr(self, name)
            log_scale, bijection = getattr(self, f"{name}_log_scale"), prior.bijection()
            found.update(prior.posteriors(name))
            if log_scale is None:
                value = loc if bijection is None else bijection(loc)
                found[name] = dist.Delta(value, event_dim=loc.dim())
                continue
            found[name] = TensorNormal(loc, log_scale, loc.shape)
            if bijection is not None:
                found[name] = dist.TransformedDistribution(found[name], [bijection.with_cache()])
        return found

    def variational_parameters(self) -> Iterator[nn.Parameter]:
        return self.parameters()
