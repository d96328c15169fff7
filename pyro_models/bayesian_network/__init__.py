"""Directed graphs of discrete variables: files, exact answers, learning and a Pyro program."""

from pyro_models.bayesian_network.network import BayesianNetwork
from pyro_models.bayesian_network.variables import NetworkError, Variable

__all__ = ["BayesianNetwork", "NetworkError", "Variable"]
