"""Distributions that torch lacks or gets numerically wrong. All are Pyro distributions."""

from pyro_models.distributions.dirichlet import Beta, Dirichlet
from pyro_models.distributions.gamma import Gamma
from pyro_models.distributions.poisson import FactorizedPoisson, Poisson

__all__ = ["Beta", "Dirichlet", "FactorizedPoisson", "Gamma", "Poisson"]
