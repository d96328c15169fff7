"""From one run of a torch function to a graph."""

# Importing a module of lowerings registers them.
from inference.compiler.record import (  # noqa: F401
    fourier,
    layers,
    matrices,
    movement,
    pointwise,
    reductions,
)
from inference.compiler.record.noise import ReplayNoise
from inference.compiler.record.recorder import Recording, record, record_in_place

__all__ = ["Recording", "ReplayNoise", "record", "record_in_place"]
