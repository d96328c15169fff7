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
from pyro_models.distributions.kernels import elementwise, worth_fusing
from pyro_models.modules import param

# Means must travel several orders of magnitude. This gain lets them do it in a few hundred steps
# at the learning rates that suit other guides.
_GAIN = 4.0
# Past this value the softplus turns exponential, or counts in the millions would be out of reach.
_KNEE = 5.0
# Far below any mean that matters, and far above where a rate's gradient overflows.
_LEAST_MEAN = 1e-10
_LEAST_CONCENTRATION = 0.01
_LEAST_TOTAL_CONCENTRATION = 2.0


class GammaFactor(nn.Module):
    """Independent Gammas whose concentrations and means are softplus functions above a floor.

    The KL of a lower layer holds ``1 / sum_k z[k] w[k, j]`` of the layer above. Its mean is finite
    only if the concentrations along ``k`` add up to more than one, and its variance if to more
    than two. Rare draws would otherwise wreck a fit, so in upper layers the floors add up to two.
    """

    def __init__(self, letter: str, layer: int, units: int) -> None:
        super().__init__()
        self.site, self.layer, self.units = f"{letter}{layer}", layer, units
        # Optimisers must pass over the parameters until they have a shape.
        self.raw_concentration: Any = nn.UninitializedParameter(requires_grad=False)
        self.raw_mean: Any = nn.UninitializedParameter(requires_grad=False)

    @torch.no_grad()
    def start(self, shape: tuple[int, int], mean: float) -> None:
        """Create the parameters: concentrations one above the floor, means around ``mean``."""
        self.raw_concentration.materialize(shape)
        self.raw_concentration.normal_(0, 0.1 / _GAIN).add_(_unconstrained(1.0))
        # Upper layers hear the data only faintly, and stay alike unless they start far apart.
        self.raw_mean.materialize(shape)
        self.raw_mean.normal_(0, (1.0 if self.layer else 0.1) / _GAIN).add_(_unconstrained(mean))
        self.requires_grad_()

    @property
    def mean(self) -> Tensor:
        return _above(_LEAST_MEAN, self.raw_mean)

    def distribution(self, event_dim: int) -> Any:
        raw_concentration, raw_mean = (
            param(f"def.{self.site}.{name}", parameter, event_dim)
            for name, parameter in self.named_parameters()
        )
        floor = _LEAST_CONCENTRATION
        if self.layer:
            shares = self._floor_shares(_above(_LEAST_MEAN, raw_mean))
            floor = floor + _LEAST_TOTAL_CONCENTRATION * shares
        concentration = _above(floor, raw_concentration)
        rate = _rate(concentration, raw_mean)
        return Gamma(concentration, rate, validate_args=False).to_event(event_dim)

    def _floor_shares(self, mean: Tensor) -> Any:
        return 1 / self.units


class DocumentFactor(LazyModuleMixin, GammaFactor):
    """A factor with one row a document, created when the number of documents is known."""

    def initialize_parameters(self, documents: int) -> None:
        if self.has_uninitialized_params():
            self.start((documents, self.units), 1 / self.units)
        self.requires_grad_()  # loading a state gives the parameters their shape too

    def _floor_shares(self, mean: Tensor) -> Any:
        # The active units make up the sum. An even floor would stop the others switching off.
        return mean / mean.sum(-1, keepdim=True)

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
            DocumentFactor("z", layer, size) for layer, size in enumerate(units)
        )

    @property
    def documents(self) -> int | None:
        """How many documents the parameters are for; None before the first call."""
        raw_mean = self.factors[0].raw_mean
        return None if nn.parameter.is_lazy(raw_mean) else len(raw_mean)

    @torch.no_grad()
    def start_from(self, means: Sequence[Tensor], concentrations: Tensor) -> None:
        """Start at each layer's ``means``, and at the lowest layer's ``concentrations``."""
        for factor, mean in zip(self.factors, means, strict=True):
            factor.start(mean.shape, 1.0)
            factor.raw_mean.copy_(_unconstrained(mean.clamp(min=_LEAST_MEAN)))
        self.factors[0].raw_concentration.copy_(_unconstrained(concentrations))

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
        factor = GammaFactor("w", layer, size)
        factor.start((size, below), 1 / below if layer else 0.01)
        factors.append(factor)
    return factors


def _above(floor: Tensor | float, raw: Tensor) -> Tensor:
    if worth_fusing(raw):
        from pyro_models.distributions.kernels.softplus import steep_softplus

        if isinstance(floor, Tensor):
            return elementwise(steep_softplus, [raw], _GAIN, _KNEE, 0.0) + floor
        return elementwise(steep_softplus, [raw], _GAIN, _KNEE, floor)
    return floor + _KNEE * torch.expm1(softplus(_GAIN * raw) / _KNEE)


def _rate(concentration: Tensor, raw_mean: Tensor) -> Tensor:
    if worth_fusing(concentration, raw_mean):
        from pyro_models.distributions.kernels.softplus import over_steep_softplus

        inputs = [concentration, raw_mean]
        return elementwise(over_steep_softplus, inputs, _GAIN, _KNEE, _LEAST_MEAN)
    return concentration / _above(_LEAST_MEAN, raw_mean)


def _unconstrained(value: Tensor | float) -> Tensor:
    value = _KNEE * torch.log1p(torch.as_tensor(value) / _KNEE)
    return (value + torch.log(-torch.expm1(-value))) / _GAIN
