"""Ten public posteriors from posteriordb, written for Pyro and for each peer.

Importing this package needs NumPy only, so the peers' environment can use it too.
"""

from benchmarks.posteriors.data import DIRECTORY, NAMES, available, load_inputs

__all__ = ["DIRECTORY", "NAMES", "available", "load_inputs"]
