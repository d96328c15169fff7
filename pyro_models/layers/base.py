"""The base of every layer whose weights are random."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor, nn
from torch.distributions import Distribution

from inference.program import ModelError
from inference.variational.parameters import Parameters
from pyro_models.layers.row_noise import RowCheck


@dataclass
class Draw:
    """The values of a layer's sites for one run of a network.

    Attributes:
        values: The value of each site, by its name within the layer.
        posteriors: The distributions that the values came from, if the layer may give each row its
            own draw from them or integrate them out. Otherwise None, and ``forward`` must use
            exactly ``values``.
        rows: The length of the network's first argument, if known. An input of another length
            does not have one entry a row along its first axis.
        memo: Whatever the layer keeps between calls within this run.
        check: In a Pyro model, finds out whether the likelihood mixes the layer's rows.
    """

    values: dict[str, Tensor]
    posteriors: Mapping[str, Any] | None = None
    rows: int | None = None
    memo: dict[Any, Any] = field(default_factory=dict)
    check: RowCheck | None = None

    def by_row(self, output: Tensor, noise: Hashable = None) -> Tensor:
        """Declare that each entry of ``output``'s first axis had its own draw, and return it.

        Calls that reuse their rows' draws pass the same ``noise``.
        """
        if self.check is None:
            return output
        return self.check.follow(output, object() if noise is None else noise)


class BayesianLayer(nn.Module):
    """A module with latent sites, a prior for each, and a guide of its own.

    A new layer implements four things, and never calls ``pyro.sample`` itself:

    * :meth:`priors` yields ``(name, distribution)`` for each site;
    * :meth:`posteriors` returns the guide's reparameterised distribution for the same names;
    * :meth:`variational_parameters` lists the parameters that only the guide needs. All others,
      such as inducing points, are registered by the model;
    * ``forward`` calls :meth:`draw` once, and computes its output from the :class:`Draw`.

    Distributions are Pyro's, with every axis an event axis. ``sample_prior``, ``sample_posterior``
    and ``kl_divergence`` then find the layer anywhere in a network, children of layers included.

    Attributes:
        kl_weight: Multiplies this layer's KL term in an ELBO that uses its own guide.
    """

    kl_weight: float = 1.0
    _bound: Draw | None = None
    _version_at_last_call: int | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = super().__call__(*args, **kwargs)
        if self._bound is None and self.training and getattr(output, "grad_fn", None) is not None:
            self._refuse_feedback(output, (*args, *kwargs.values()))
        return output

    def priors(self, values: Mapping[str, Tensor]) -> Iterator[tuple[str, Distribution]]:
        """Each site's prior, parents first. ``values`` holds the sites yielded so far."""
        raise NotImplementedError

    def posteriors(self) -> dict[str, Distribution]:
        """Each site's distribution under the layer's guide, in the order of :meth:`priors`."""
        raise NotImplementedError

    def variational_parameters(self) -> Iterator[nn.Parameter]:
        """The parameters of :meth:`posteriors` that the model does not read."""
        raise NotImplementedError

    def draw(self) -> Draw:
        """The values that Pyro chose for this run or, in a plain call, a fresh posterior draw.

        ``posteriors`` is set only in training mode: in a plain call, or when an ELBO is being
        estimated with the layer's own guide.
        """
        if self._bound is not None:
            return self._bound
        self._check_plain_call()
        posteriors = self.posteriors()
        return Draw(_Fresh(posteriors), posteriors if self.training else None)

    def kl_divergence(self) -> Tensor:
        """KL(posterior || prior), a scalar: analytic where torch has the formula, else one draw."""
        posteriors = self.posteriors()
        values, terms = _Fresh(posteriors), []
        for name, prior in self.priors(values):
            try:
                terms.append(torch.distributions.kl_divergence(posteriors[name], prior))
            except NotImplementedError:
                terms.append(posteriors[name].log_prob(values[name]) - prior.log_prob(values[name]))
        return sum(terms[1:], terms[0]) if terms else torch.zeros(())

    def _refuse_feedback(self, output: Tensor, inputs: tuple) -> None:
        """Plain calls draw afresh, so a recurrence would train weights that change at each step."""
        parameter = next((p for p in self._parameters.values() if p is not None), None)
        if parameter is None:
            return
        # The graph is searched only if no optimiser has stepped since the last call.
        if parameter._version == self._version_at_last_call and _descends_from(inputs, id(self)):
            raise ModelError(
                f"{type(self).__name__} was given its own earlier output, and would meet it with "
                "different weights, which biases training. Call layers.sample_posterior(net)(x) "
                "in place of net(x), for one draw that serves every use of the layer."
            )
        vars(self)["_version_at_last_call"] = parameter._version
        output.grad_fn.metadata[id(self)] = True  # type: ignore[union-attr, index]

    def _check_plain_call(self) -> None:
        # A fit's scope only holds parameters; any other handler means that a program is running.
        if any(not isinstance(handler, Parameters) for handler in _PYRO_STACK):
            raise ModelError(
                f"{type(self).__name__} was called in a Pyro program without declaring its sites, "
                "so its prior would be ignored. Call layers.sample_prior(net)(x) in the model, "
                "and layers.sample_posterior(net) in the guide."
            )


def _descends_from(inputs: tuple, mark: int) -> bool:
    """Whether the autograd graph behind ``inputs`` has a node with ``mark`` in its metadata."""
    waiting, seen = [getattr(value, "grad_fn", None) for value in inputs], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if mark in node.metadata:
                return True
            seen.add(node)
            waiting.extend(parent for parent, _ in node.next_functions)
    return False


class _Fresh(dict):
    """Draws each value when it is first read, so that nothing is drawn in vain."""

    def __init__(self, posteriors: Mapping[str, Distribution]) -> None:
        self.posteriors = posteriors

    def __missing__(self, name: str) -> Tensor:
        return self.setdefault(name, self.posteriors[name].rsample())
