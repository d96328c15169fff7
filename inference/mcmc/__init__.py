"""The No-U-Turn sampler: whole runs on a Pyro program, or single steps on any density."""

from inference.mcmc.convergence import ConvergenceWarning
from inference.mcmc.density import FallbackWarning
from inference.mcmc.sampling import sample
from inference.mcmc.stepwise import NUTS

__all__ = ["NUTS", "ConvergenceWarning", "FallbackWarning", "sample"]
