"""From one run of a torch function to a graph."""

from inference.compiler.record.recorder import Recording, record

__all__ = ["Recording", "record"]
