"""How much memory is free."""

from pathlib import Path

import psutil

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def available_memory() -> int:
    """Bytes that this process can still allocate, within its container's limit if any."""
    available = psutil.virtual_memory().available
    try:
        limit = int(_CONTAINER_LIMIT.read_text())
    except (OSError, ValueError):
        return available
    return min(available, limit - psutil.Process().memory_info().rss)
