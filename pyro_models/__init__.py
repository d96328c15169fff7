"""What to model: random variables and ready models, all of them plain Pyro programs."""

from pyro_models import distributions, layers, rv
from pyro_models.deep_exponential_family import DeepExponentialFamily
from pyro_models.rv import RandomVariable, condition, tape
from pyro_models.vae import VariationalAutoencoder

__all__ = [
    "DeepExponentialFamily",
    "RandomVariable",
    "VariationalAutoencoder",
    "condition",
    "distributions",
    "layers",
    "rv",
    "tape",
]
