"""Variational inference for any Pyro model and guide."""

from inference.variational.elbo import ELBO
from inference.variational.fitted import Fit, load
from inference.variational.fitting import fit
from inference.variational.guides import combine_guides

__all__ = ["ELBO", "Fit", "combine_guides", "fit", "load"]
