"""Speed and calibration benchmarks; run each with ``python -m benchmarks.NAME``."""
