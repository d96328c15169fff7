"""Loads the heavy libraries at the moment that they are needed."""

import gc
from importlib import import_module
from typing import Any


def load(module: str) -> Any:
    """Import a module with the garbage collector paused.

    An import makes many objects and frees none, so the collector would only walk all of torch's
    again and again: a third of the time that ArviZ takes to load.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return import_module(module)
    finally:
        if was_enabled:
            gc.enable()
