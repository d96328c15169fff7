"""Output layers that take a tensor and return a random variable."""

from pyro_models.layers.stochastic.base import StochasticOutput
from pyro_models.layers.stochastic.families import (
    Bernoulli,
    Categorical,
    MixtureLogistic,
    Normal,
    Poisson,
)

__all__ = ["Bernoulli", "Categorical", "MixtureLogistic", "Normal", "Poisson", "StochasticOutput"]
