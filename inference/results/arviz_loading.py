"""Importing ArviZ, also where the user has no writable home."""

import os
import tempfile
from typing import Any

from inference import collector

_CACHE_FOLDER = "XDG_CACHE_HOME"


def load_arviz() -> Any:
    """ArviZ 0.23 notes the date in the user's cache folder on import, and raises if it cannot.

    That also happens when two processes do it at once. It then gets a folder of its own.
    """
    try:
        return collector.load("arviz")
    except OSError:
        previous = os.environ.get(_CACHE_FOLDER)
    with tempfile.TemporaryDirectory() as folder:
        os.environ[_CACHE_FOLDER] = folder
        try:
            return collector.load("arviz")
        finally:
            if previous is None:
                del os.environ[_CACHE_FOLDER]
            else:
                os.environ[_CACHE_FOLDER] = previous
