"""One output layer for each family of distributions. Shapes are given for ``dim=-1``."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import softplus

from inference.options import check_count
from pyro_models import distributions
from pyro_models.layers.stochastic.base import StochasticOutput


class Normal(StochasticOutput):
    """``Normal(loc, softplus(raw))`` of shape ``(..., units)`` from ``(..., 2 * units)``.

    The first half of the features is ``loc`` and the second ``raw``. Draws pass gradients.
    """

    parameters_per_unit = 2

    def build(self, parameters: Tensor) -> Any:
        loc, raw = self.in_input_order(parameters)
        return dist.Normal(loc, _positive(raw))


class Bernoulli(StochasticOutput):
    """Zeros and ones of shape ``(..., units)`` from logits of that shape."""

    def build(self, parameters: Tensor) -> Any:
        return dist.Bernoulli(logits=self.in_input_order(parameters)[0])


class Categorical(StochasticOutput):
    """Class numbers of shape ``(...)`` from logits ``(..., units)``: each unit is a class."""

    def build(self, parameters: Tensor) -> Any:
        return dist.Categorical(logits=parameters[0])


class Poisson(StochasticOutput):
    """Counts of shape ``(..., units)`` from the logarithms of their rates."""

    def build(self, parameters: Tensor) -> Any:
        return distributions.Poisson(self.in_input_order(parameters)[0].exp())


class MixtureLogistic(StochasticOutput):
    """``sum_k softmax(logits)_k Logistic(loc_k, softplus(raw_k))`` for each of ``(..., units)``.

    The features are ``(..., 3 * components * units)``: logits, then ``loc``, then ``raw``, each
    laid out as ``(components, units)``. Salimans et al. (2017), PixelCNN++, without the rounding.
    """

    def __init__(
        self,
        units: int | None = None,
        *,
        components: int = 5,
        in_features: int | None = None,
        dim: int = -1,
        name: str | None = None,
    ) -> None:
        self.parameters_per_unit = 3 * check_count("components", components)
        super().__init__(units, in_features=in_features, dim=dim, name=name)

    def build(self, parameters: Tensor) -> Any:
        logits, loc, raw = self.in_input_order(parameters).movedim(0, -1).chunk(3, -1)
        return dist.MixtureSameFamily(
            dist.Categorical(logits=logits), _Logistic(loc, _positive(raw))
        )


class _Logistic(dist.Logistic):
    """Pyro's draws minus infinity whenever its uniform noise is zero: once in 2**24 in float32."""

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        uniform = self.loc.new_empty(self._extended_shape(sample_shape)).uniform_()
        return self.icdf(uniform.clamp(min=torch.finfo(uniform.dtype).eps / 4))


def _positive(raw: Tensor) -> Tensor:
    # Softplus underflows to zero, which is no scale. This floor leaves room to square and divide.
    return softplus(raw) + torch.finfo(raw.dtype).tiny ** 0.25
