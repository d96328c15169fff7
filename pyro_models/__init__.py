"""What to model: random variables, layers and ready models, all of them plain Pyro programs."""

from pyro_models import distributions, layers, rv
from pyro_models.bayesian_network import BayesianNetwork
from pyro_models.bayesian_neural_network import BayesianNeuralNetwork
from pyro_models.deep_exponential_family import DeepExponentialFamily
from pyro_models.flow_guide import FlowGuide
from pyro_models.rv import RandomVariable, condition, tape
from pyro_models.vae import VariationalAutoencoder

__all__ = [
    "BayesianNetwork",
    "BayesianNeuralNetwork",
    "DeepExponentialFamily",
    "FlowGuide",
    "RandomVariable",
    "VariationalAutoencoder",
    "condition",
    "distributions",
    "layers",
    "rv",
    "tape",
]
