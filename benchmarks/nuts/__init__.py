"""NUTS beside Pyro, NumPyro, nutpie and Stan on ten posteriors: ``python -m benchmarks.nuts``."""
