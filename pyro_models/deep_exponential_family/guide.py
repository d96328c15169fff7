"""Gamma mean-field factors for weights and for documents."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import pyro
import torch
from pyro.poutine.runtime import get_plates
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.nn.modules.lazy import LazyModuleMixin

from pyro_models.distributions import Gamma
from pyro_models.modules import param

# Means must travel several orders of magnitude. This gain lets them do it in a few hundred steps
# at the learning rates that suit other guides.
_GAIN = 4.0


class GammaFactor(nn.Module):
    """Independent Gammas with ``concentration = softplus(.)`` and ``mean = softplus(.)``."""

    def __init__(self, letter: str, layer: int) -> None:
        super().__init__()
        self.site, self.layer = f"{letter}{layer}", layer
        self.raw_concentration: Any = nn.UninitializedParameter()
        self.raw_mean: Any = nn.UninitializedParameter()

    @torch.no_grad()
    def start(self, shape: tuple[int, int], mean: Tensor | float) -> None:
        """Create the parameters: concentrations near one, and means scattered around ``mean``."""
        self.raw_concentration.materialize(shape)
        self.raw_concentration.normal_(0, 0.1 / _GAIN).add_(_unconstrained(1.0))
        # Upper layers hear the data only faintly, and stay alike unless they start far apart.
        self.raw_mean.materialize(shape)
        self.raw_mean.normal_(0, (1.0 if self.layer else 0.1) / _GAIN).add_(_unconstrained(mean))

    @property
    def mean(self) -> Tensor:
        return _positive(self.raw_mean)

    def distribution(self, event_dim: int) -> Any:
        concentration, mean = (
            _positive(param(f"def.{self.site}.{name}", parameter, event_dim))
            for name, parameter in self.named_parameters()
        )
        return Gamma(concentration, concentration / mean, validate_args=False).to_event(event_dim)


class DocumentFactor(LazyModuleMixin, GammaFactor):
    """A factor with one row a document, created when the number of documents is known."""

    def __init__(self, layer: int, units: int) -> None:
        super().__init__("z", layer)
        self.units = units

    def initialize_parameters(self, documents: int) -> None:
        if self.has_uninitialized_params():
            self.start((documents, self.units), 1 / self.units)

    def forward(self, documents: int) -> Tensor:
        if documents != len(self.raw_mean):
            raise ValueError(
                f"The guide holds site {self.site!r} for {len(self.raw_mean)} documents, but got "
                f"{documents}. Use .transform or .perplexity for new documents, or .fit to train "
                "on them."
            )
        return pyro.sample(self.site, self.distribution(event_dim=1))


class DocumentGuide(nn.Module):
    """The guide of ``z0``, ``z1``, ... for one set of documents, drawn from the top layer down."""

    def __init__(self, units: Sequence[int]) -> None:
        super().__init__()
        self.factors: Any = nn.ModuleList(
            DocumentFactor(layer, size) for layer, size in enumerate(units)
        )

    @property
    def documents(self) -> int | None:
        """How many documents the parameters are for; None before the first call."""
        raw_mean = self.factors[0].raw_mean
        return None if nn.parameter.is_lazy(raw_mean) else len(raw_mean)

    def start_from(self, lengths: Tensor, weights: Sequence[Tensor]) -> None:
        """Start each document with even activations that explain its number of words."""
        total = lengths[:, None] + 1
        for factor, layer_weights in zip(self.factors, weights, strict=True):
            mean = total / layer_weights.sum()
            factor.start((len(lengths), factor.units), mean)
            total = mean * factor.units

    def forward(self, x: Any) -> None:
        with pyro.plate("data", x.shape[0] if hasattr(x, "shape") else len(x), dim=-1):
            # Under minibatches the plate knows the size of the whole data set.
            plate = next(frame for frame in get_plates() if frame.name == "data")
            for factor in reversed(self.factors):
                factor(plate.full_size or plate.size)


def weight_factors(feature_size: int, units: Sequence[int]) -> nn.ModuleList:
    """The factors of ``w0``, ``w1``, ... Term weights start small, as most terms are rare."""
    factors = nn.ModuleList()
    for layer, (below, size) in enumerate(pairwise([feature_size, *units])):
        factor = GammaFactor("w", layer)
        factor.start((size, below), 1 / below if layer else 0.01)
        factors.append(factor)
    return factors


def _positive(raw: Tensor) -> Tensor:
    return softplus(_GAIN * raw)


def _unconstrained(value: Tensor | float) -> Tensor:
    value = torch.as_tensor(value)
    return (value + torch.log(-torch.expm1(-value))) / _GAIN
