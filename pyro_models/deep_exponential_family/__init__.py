"""The sparse Gamma deep exponential family, a topic model with topics of topics."""

from pyro_models.deep_exponential_family.model import DeepExponentialFamily

__all__ = ["DeepExponentialFamily"]
