"""Variational inference for any Pyro model and guide."""

from inference.variational.diagnosis import Diagnosis
from inference.variational.elbo import ELBO
from inference.variational.fitted import Fit, load
from inference.variational.fitting import fit
from inference.variational.guides import combine_guides
from inference.variational.iwae import IWAE

__all__ = ["ELBO", "IWAE", "Diagnosis", "Fit", "combine_guides", "fit", "load"]
