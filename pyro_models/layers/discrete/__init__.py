"""Discrete flows: bijections of one-hot sequences (Tran et al. 2019, arXiv:1905.10347)."""

from pyro_models.layers.discrete.categorical import (
    DifferentiableOneHotCategorical,
    TrainableCategorical,
)
from pyro_models.layers.discrete.flows import DiscreteAutoregressiveFlow, DiscreteBipartiteFlow

__all__ = [
    "DifferentiableOneHotCategorical",
    "DiscreteAutoregressiveFlow",
    "DiscreteBipartiteFlow",
    "TrainableCategorical",
]
