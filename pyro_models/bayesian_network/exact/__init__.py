"""Exact answers by variable elimination: prune, order, plan, then run the plan natively."""

from pyro_models.bayesian_network.exact.engine import Exact

__all__ = ["Exact"]
