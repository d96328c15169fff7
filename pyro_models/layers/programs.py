"""Run a network of Bayesian layers as a Pyro model, as its guide, or as a plain module."""

import sys
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import pyro
import torch
from pyro.poutine.indep_messenger import IndepMessenger
from pyro.poutine.mask_messenger import MaskMessenger
from pyro.poutine.messenger import Messenger, block_messengers
from pyro.poutine.runtime import _PYRO_STACK, am_i_wrapped
from pyro.poutine.scale_messenger import ScaleMessenger
from torch import Tensor, nn

from inference.program import ModelError, estimating_elbo
from pyro_models.layers.base import BayesianLayer, Draw
from pyro_models.layers.row_noise import RowCheck
from pyro_models.modules import register_parameter
from pyro_models.rv.particles import particle_plate


class SampledNetwork:
    """A network at one draw of its weights. Call it, as often as needed, like the network."""

    def __init__(self, net: nn.Module, draws: dict[BayesianLayer, Draw]) -> None:
        self.net, self.draws = net, draws

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        earlier = {layer: layer._bound for layer in self.draws}
        first = next(iter((*args, *kwargs.values())), None)
        rows = first.shape[0] if isinstance(first, Tensor) and first.dim() else None
        try:
            for layer, draw in self.draws.items():
                draw.rows = rows
                vars(layer)["_bound"] = draw
            return self.net(*args, **kwargs)
        finally:
            for layer, bound in earlier.items():
                vars(layer)["_bound"] = bound


def sample_prior(net: nn.Module, name: str = "net") -> SampledNetwork:
    """In a model: declare the sites of every Bayesian layer, and return the network at them.

    Sites are named by path, as in ``net.0.weight``, and lie outside any plate that is open. The
    network's ordinary parameters are registered with Pyro, and stay out of its global store.

    Example::

        def model(x, y=None):
            with pyro.plate("data", len(x)):
                pyro.sample("y", dist.Categorical(logits=layers.sample_prior(net)(x)), obs=y)

        def guide(x, y=None):
            layers.sample_posterior(net)
    """
    found, draws = list(bayesian_layers(net, name)), {}
    caller = sys._getframe(1)
    place = caller.f_code, caller.f_lasti
    with _outside_plates(name):
        _register(net, name, found, variational=False)
        for path, layer in found:
            values: dict[str, Tensor] = {}
            for site, prior in layer.priors(values):
                value = values[site] = pyro.sample(f"{path}.{site}", prior)  # type: ignore[arg-type]
                if value.shape != prior.event_shape:
                    values[site] = _without_padding(f"{path}.{site}", value, prior.event_shape)
            draws[layer] = _model_draw(layer, values, place)
    return SampledNetwork(net, draws)


def sample_posterior(net: nn.Module, name: str = "net") -> SampledNetwork:
    """In a guide: draw the sites of :func:`sample_prior` from each layer's own posterior.

    Outside Pyro, the result is one function drawn from the posterior.
    """
    found, draws, for_elbo = list(bayesian_layers(net, name)), {}, estimating_elbo()
    with _outside_plates(name), _Observations() if for_elbo else nullcontext() as observations:
        _register(net, name, found, variational=True)
        for path, layer in found:
            posteriors: dict[str, Any] = layer.posteriors()
            values = {site: pyro.sample(f"{path}.{site}", fn) for site, fn in posteriors.items()}
            draws[layer] = Draw(values)
            if observations is None or any(f"{path}.{s}" in observations.names for s in values):
                continue
            for value in values.values():
                # Replay hands the model this very tensor; any other value lacks the mark.
                vars(value)["drawn_by"] = layer, posteriors
            if layer.kl_weight != 1:
                excess = (layer.kl_weight - 1) * layer.kl_divergence()
                pyro.factor(f"{path}.annealing", excess, has_rsample=True)
    return SampledNetwork(net, draws)


def kl_divergence(net: nn.Module) -> Tensor:
    """The sum of ``kl_weight`` * KL(posterior || prior) over a network's layers, a scalar.

    It belongs to the whole data set: add ``kl_divergence(net) / N`` to a mean loss over rows.
    """
    terms = [
        layer.kl_divergence() if layer.kl_weight == 1 else layer.kl_weight * layer.kl_divergence()
        for _, layer in bayesian_layers(net)
    ]
    return sum(terms[1:], terms[0]) if terms else torch.zeros(())


def bayesian_layers(net: nn.Module, name: str = "net") -> Iterator[tuple[str, BayesianLayer]]:
    """Each Bayesian layer once, with the prefix of its sites' names."""
    for path, module in net.named_modules(prefix=name):
        if isinstance(module, BayesianLayer):
            yield path, module


class _Observations(Messenger):
    """Notes the sites to which ``condition`` gave a value."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def _postprocess_message(self, msg: Any) -> None:
        if msg["is_observed"]:
            self.names.add(msg["name"])


def _register(
    net: nn.Module, name: str, found: list[tuple[str, BayesianLayer]], variational: bool
) -> None:
    if not am_i_wrapped():
        return
    of_guide = {parameter for _, layer in found for parameter in layer.variational_parameters()}
    for path, parameter in net.named_parameters():
        trainable = parameter.requires_grad and not nn.parameter.is_lazy(parameter)
        if trainable and (parameter in of_guide) == variational:
            register_parameter(parameter, name, path)


def _model_draw(layer: BayesianLayer, values: dict[str, Tensor], place: Hashable) -> Draw:
    if (posteriors := _own_posteriors(layer, values)) is None:
        return Draw(values)
    check = RowCheck(layer, place)
    return Draw(values, posteriors, check=check) if check.allowed else Draw(values)


def _own_posteriors(layer: BayesianLayer, values: dict[str, Tensor]) -> Any:
    marks = [getattr(value, "drawn_by", (None, None)) for value in values.values()]
    own = marks and layer.training and all(drawer is layer for drawer, _ in marks)
    return marks[0][1] if own and estimating_elbo() else None


def _without_padding(site: str, value: Tensor, shape: torch.Size) -> Tensor:
    """Pyro's Predictive puts axes of size one before a value."""
    if value.numel() != shape.numel() or value.shape[value.dim() - len(shape) :] != shape:
        raise ModelError(
            f"Site {site!r} was given a value of shape {tuple(value.shape)}, but the layer needs "
            f"one draw of shape {tuple(shape)}."
        )
    return value.reshape(shape)


def _outside_plates(name: str) -> AbstractContextManager:
    """Mute the open plates, and the masks and scales that apply to rows."""
    muted: list[Any] = []
    for handler in _PYRO_STACK:
        if isinstance(handler, IndepMessenger):
            muted.append(handler)
        elif isinstance(handler, ScaleMessenger | MaskMessenger):
            factor = handler.scale if isinstance(handler, ScaleMessenger) else handler.mask
            if muted or (isinstance(factor, Tensor) and factor.dim()):
                muted.append(handler)
    if not muted:
        return nullcontext()
    if particle_plate() is not None:
        raise ModelError(
            f"Network {name!r} takes one draw of its weights at a time. Pass "
            "vectorize_particles=False to the ELBO, or parallel=False to Predictive."
        )
    return block_messengers(muted.__contains__)
