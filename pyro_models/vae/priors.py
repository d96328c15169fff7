"""What an autoencoder accepts as a prior, and as a flow over its codes."""

from typing import Any

import torch
from pyro.nn import DenseNN
from torch import Tensor, nn
from torch.distributions import (
    Independent,
    MultivariateNormal,
    Normal,
    Transform,
    TransformedDistribution,
)

from pyro_models.layers.reversible.base import Reversible, maps_real_vectors
from pyro_models.layers.reversible.containers import Reverse, as_layer
from pyro_models.layers.reversible.distribution import FlowDistribution
from pyro_models.layers.reversible.shapes import is_real


def split_prior(prior: Any) -> tuple[Any, Reversible | None]:
    """The base of a prior, or None for the standard normal, and the flow that it goes through."""
    if isinstance(prior, FlowDistribution) and prior.context is None:
        base, layer = prior.base, prior.layer
    elif isinstance(prior, TransformedDistribution) and is_real(prior.support):
        base, layer = prior.base_dist, as_layer(prior.transforms)
    elif isinstance(prior, nn.Module) and hasattr(prior, "base") and hasattr(prior, "transform"):
        flow: Any = prior  # zuko's, whose transform maps data to noise
        base, layer = flow.base(None), Reverse(flow.transform)
    elif isinstance(prior, nn.Module | Transform):
        base, layer = None, as_layer(prior)
    else:
        return prior, None
    base, inner = split_prior(base)
    return base, layer if inner is None else as_layer([inner, layer])


def normal_parameters(prior: Any, latent_dim: int) -> tuple[Tensor, Tensor]:
    """The location and the scale: a vector, or a Cholesky factor for a correlated prior."""
    if prior is None:
        return torch.zeros(latent_dim), torch.ones(latent_dim)
    base = prior.base_dist if isinstance(prior, Independent) else prior
    if isinstance(base, Normal) and base.loc.shape in [(), (latent_dim,)]:
        parts = base.loc.expand(latent_dim), base.scale.expand(latent_dim)
    elif isinstance(base, MultivariateNormal) and base.loc.shape == (latent_dim,):
        parts = base.loc, base.scale_tril
    else:
        raise ValueError(
            f"prior must be a Normal or MultivariateNormal over {latent_dim} values, or a flow of "
            f"one; got {prior}."
        )
    loc, scale = (part.detach().to(torch.get_default_dtype(), copy=True) for part in parts)
    return loc, scale


def code_flow(flow: Any, role: str) -> Reversible | None:
    """``flow`` as a layer. Were some codes out of its reach, the KL term could be infinite."""
    if flow is None:
        return None
    layer = as_layer(flow)
    if not maps_real_vectors(layer):
        raise ValueError(
            f"{role} must map real vectors onto all real vectors. Leave out layers such as Exp "
            "and Sigmoid, or put them in the decoder."
        )
    return layer


def context_features(flow: Reversible | None) -> int:
    """The width of the context that ``flow`` reads."""
    parts = () if flow is None else flow.modules()
    return max(map(_context_width, parts), default=0)


def _context_width(part: Any) -> int:
    """Pyro's networks call it ``context_dim``, or ``input_dim`` if they read nothing else."""
    if hasattr(part, "condition") and isinstance(getattr(part, "nn", None), DenseNN):
        return part.nn.input_dim
    return max(getattr(part, name, 0) for name in ("context_features", "context_dim"))
