"""Learning a network's tables, with their uncertainty, from data with missing cells."""

from pyro_models.bayesian_network.learning.fitting import fit
from pyro_models.bayesian_network.learning.posterior import Posterior

__all__ = ["Posterior", "fit"]
