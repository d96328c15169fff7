"""Refuse a result that cannot fit in memory before any work is spent on it."""

import math
from collections.abc import Mapping

from inference.memory import available_memory
from inference.program import ModelError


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
