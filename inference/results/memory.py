"""Refuse a result that cannot fit in memory before any work is spent on it."""

import math
from collections.abc import Mapping
from pathlib import Path

import psutil

from inference.program import ModelError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def available_memory() -> int:
    """Bytes that this process can still allocate, within its container's limit if any."""
    available = psutil.virtual_memory().available
    try:
        limit = int(_CONTAINER_LIMIT.read_text())
    except (OSError, ValueError):
        return available
    return min(available, limit - psutil.Process().memory_info().rss)


def check_memory(
    shapes: Mapping[str, tuple[int, ...]],
    draws: int,
    remedy: str = "Ask for fewer draws, or name the sites that you need with keep=[...].",
    itemsize: int = 8,
) -> int:
    """Return the bytes that `draws` draws (of all chains) of these sites need, or refuse."""
    sizes = {name: math.prod(shape) * draws * itemsize for name, shape in shapes.items()}
    needed, available = sum(sizes.values()), available_memory()
    if needed > available:
        largest = max(sizes, key=sizes.__getitem__)
        raise ModelError(
            f"The result would take {needed / 1e9:,.1f} GB, but {available / 1e9:,.1f} GB of "
            f"memory is free. The largest site is {largest!r}, at {sizes[largest] / 1e9:,.1f} GB. "
            f"{remedy}"
        )
    return needed
