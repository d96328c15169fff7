"""Gaussian process layers. GPyTorch is loaded when the first one is built."""

from pyro_models.layers.gaussian_process.exact import GaussianProcess
from pyro_models.layers.gaussian_process.sparse import SparseGaussianProcess

__all__ = ["GaussianProcess", "SparseGaussianProcess"]
