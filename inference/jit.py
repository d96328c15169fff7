"""Numba functions that are kept on disk where that is possible, and run where it is not."""

import contextlib
import hashlib
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

_IMPORT = re.compile(rb"^from ([\w.]+) import", re.MULTILINE)


def cached(**options: Any) -> Callable[[Callable], Any]:
    """``numba.njit(cache=True, **options)``, which needs no writable folder and is never stale."""

    def decorate(function: Callable) -> Any:
        dispatcher: Any = numba.njit(**options)(function)
        # Numba raises when neither the package's folder nor the user's cache folder can be written.
        with contextlib.suppress(RuntimeError):
            dispatcher._cache = _Cache(function)
        return dispatcher

    return decorate


class _Cache(FunctionCache):
    def __init__(self, function: Callable) -> None:
        super().__init__(function)
        self._sources = _digest(function.__module__)

    def _index_key(self, *args: Any) -> tuple:
        # Numba watches only the function's own file, though it compiles in what that file imports.
        return *super()._index_key(*args), self._sources

    def save_overload(self, *args: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk, or a quota
            super().save_overload(*args)


@cache
def _digest(module: str) -> str:
    """Of a module's source, and of all that it reaches in its package by ``from ... import``."""
    package = module.partition(".")[0]
    root = Path(sys.modules[package].__path__[0]).parent
    sources: dict[Path, bytes] = {}
    waiting = _files(root, module)
    while waiting:
        if (file := waiting.pop()) not in sources:
            sources[file] = file.read_bytes()
            for name in map(bytes.decode, _IMPORT.findall(sources[file])):
                if name.partition(".")[0] == package:
                    waiting += _files(root, name)
    return hashlib.sha256(b"".join(sources[file] for file in sorted(sources))).hexdigest()


def _files(root: Path, module: str) -> list[Path]:
    path = root.joinpath(*module.split("."))
    return list(path.glob("*.py")) if path.is_dir() else [path.with_suffix(".py")]
