"""What turns a ``torch.nn`` layer into one with random weights."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_models.layers.base import BayesianLayer
from pyro_models.layers.bayesian.initializers import TrainableNormal
from pyro_models.layers.bayesian.normal import TensorNormal
from pyro_models.layers.bayesian.priors import NormalPrior, Prior


class RandomWeights(BayesianLayer):
    """Comes before a ``torch.nn`` layer among a class's bases, and takes that layer's arguments.

    The twin's ``weight`` and ``bias`` are the means of a factorised normal posterior, and
    ``weight_log_scale`` and ``bias_log_scale`` are the logs of its standard deviations.

    Args:
        weight_prior, bias_prior: A prior of this package or any distribution; N(0, 1) by default.
        weight_initializer, bias_initializer: Where the posterior starts.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        *args: Any,
        weight_prior: Prior | Distribution | None = None,
        bias_prior: Prior | Distribution | None = None,
        weight_initializer: TrainableNormal | None = None,
        bias_initializer: TrainableNormal | None = None,
        **kwargs: Any,
    ) -> None:
        self._initializers: dict[str, TrainableNormal] = {}
        super().__init__(*args, **kwargs)
        self._make_random("weight", weight_prior, weight_initializer)
        self._make_random("bias", bias_prior, bias_initializer)

    def _make_random(self, name: str, prior: Any, initializer: TrainableNormal | None) -> None:
        if (loc := getattr(self, name, None)) is None:
            return
        own = copy.deepcopy(prior or NormalPrior()).to(loc)
        own.prepare(loc)
        self.add_module(f"{name}_prior", own)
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
            found.update(getattr(self, f"{name}_prior").posteriors(name))
            loc = getattr(self, name)
            found[name] = TensorNormal(loc, getattr(self, f"{name}_log_scale"), loc.shape)
        return found

    def variational_parameters(self) -> Iterator[nn.Parameter]:
        return self.parameters()
