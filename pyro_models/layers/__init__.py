"""Layers that stand where those of ``torch.nn`` would, and that run inside Pyro programs."""

from pyro_models.layers.base import BayesianLayer, Draw
from pyro_models.layers.bayesian.initializers import TrainableNormal
from pyro_models.layers.bayesian.linear import (
    LinearFlipout,
    LinearLocalReparameterization,
    LinearReparameterization,
)
from pyro_models.layers.bayesian.priors import NormalPrior
from pyro_models.layers.programs import kl_divergence, sample_posterior, sample_prior

__all__ = [
    "BayesianLayer",
    "Draw",
    "LinearFlipout",
    "LinearLocalReparameterization",
    "LinearReparameterization",
    "NormalPrior",
    "TrainableNormal",
    "kl_divergence",
    "sample_posterior",
    "sample_prior",
]
