"""Pauses the garbage collector during work that makes many objects and frees few.

It would only walk all of torch's objects again and again: a third of the time that ArviZ takes
to load, and a sixth of the time to compile a long loop.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


@contextmanager
def paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def load(module: str) -> Any:
    """Import a heavy module."""
    with paused():
        return import_module(module)
