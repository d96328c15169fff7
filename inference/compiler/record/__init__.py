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
from inference.compiler.record.recorder import Recording, record

__all__ = ["Recording", "record"]
