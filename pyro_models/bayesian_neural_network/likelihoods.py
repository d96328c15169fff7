"""From a network's output to the distribution of each row's target."""

import math
from collections import OrderedDict
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyro_models.layers import stochastic
from pyro_models.modules import register_parameters
from pyro_models.rv import RandomVariable

_OUTPUT_LAYERS = {
    "heteroscedastic": stochastic.Normal,
    "categorical": stochastic.Categorical,
    "bernoulli": stochastic.Bernoulli,
    "poisson": stochastic.Poisson,
}
# Without a floor, a target that the network fits exactly drives the likelihood to infinity.
_LEAST_NOISE = 1e-4


class ConstantNoise(stochastic.StochasticOutput):
    """Normal noise whose scale is the site ``noise`` ~ LogNormal(-1, 2), one for each output."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        shape = () if outputs == 1 else (outputs,)
        self.loc = nn.Parameter(torch.full(shape, -1.0))
        self.log_scale = nn.Parameter(torch.full(shape, math.log(0.05)))

    def sample_prior(self) -> Tensor:
        prior = dist.LogNormal(torch.full_like(self.loc, -1.0), 2.0)
        return pyro.sample("noise", prior.to_event())

    def sample_posterior(self) -> Tensor:
        register_parameters(self, "noise")
        return pyro.sample("noise", dist.LogNormal(self.loc, self.log_scale.exp()).to_event())

    def around(self, parameters: Tensor, noise: Tensor) -> Any:
        return dist.Normal(parameters[0], noise + _LEAST_NOISE)


def split_head(
    net: nn.Module, likelihood: str | None, outputs: int
) -> tuple[nn.Module, stochastic.StochasticOutput]:
    """The network without any output layer at its end, and the layer that gives the likelihood."""
    names = ["normal", *_OUTPUT_LAYERS]
    if likelihood is not None and likelihood not in names:
        raise ValueError(f"likelihood must be one of {names}; got {likelihood!r}.")
    head = _last_output_layer(net)
    if head is None:
        if likelihood is None or likelihood == "normal":
            return net, ConstantNoise(outputs)
        return net, _OUTPUT_LAYERS[likelihood]()
    if likelihood and not isinstance(head, _OUTPUT_LAYERS.get(likelihood, stochastic.Normal)):
        raise ValueError(
            f"The network ends in a {type(head).__name__} layer, which is its likelihood. Leave "
            f"out likelihood={likelihood!r}, or remove that layer."
        )
    if head.dim != -1:
        raise ValueError(f"The output layer must read the last axis; got dim={head.dim}.")
    return nn.Sequential(OrderedDict(list(net._modules.items())[:-1])), head  # type: ignore[arg-type]


def _last_output_layer(net: nn.Module) -> stochastic.StochasticOutput | None:
    """The stochastic output layer that ends a ``Sequential``, if there is one."""
    if not isinstance(net, nn.Sequential) or type(net).forward is not nn.Sequential.forward:
        return None
    return net[-1] if len(net) and isinstance(net[-1], stochastic.StochasticOutput) else None


def parameters_of(
    head: stochastic.StochasticOutput, output: Any, rows: int, outputs: int
) -> Tensor:
    """The network's ``output`` as the parameters of ``head``, for ``outputs`` targets a row."""
    if isinstance(output, RandomVariable):
        raise ValueError(
            "The network returns a random variable, whose draw is no parameter of a "
            "likelihood. Make the output layer the last of an outer nn.Sequential."
        )
    if not isinstance(output, Tensor) or output.dim() not in (1, 2) or len(output) != rows:
        got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(f"The network must return shape ({rows}, features); got {got}.")
    parameters = head.split(output.reshape(rows, -1))
    units = parameters.shape[-1]
    if isinstance(head, stochastic.Categorical):
        if units < 2:
            raise ValueError(
                "A categorical likelihood needs a logit for each class. For one logit, use "
                "likelihood='bernoulli'."
            )
        return parameters
    if units != outputs:
        raise ValueError(
            f"The network gives parameters for {units} targets a row, but outputs="
            f"{outputs}. Pass outputs={units}, resize the last layer, or choose the "
            "likelihood that it was built for, such as 'categorical' for a classifier."
        )
    return parameters.squeeze(-1)


def rescaled(distribution: Any, loc: Tensor, scale: Tensor) -> Any:
    """The distribution of ``loc + scale * draw``, in the same family."""
    if isinstance(distribution, dist.MixtureSameFamily):
        parts = rescaled(distribution.component_distribution, loc[..., None], scale[..., None])
        return dist.MixtureSameFamily(distribution.mixture_distribution, parts)
    return type(distribution)(loc + scale * distribution.loc, scale * distribution.scale)
