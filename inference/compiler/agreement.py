"""The start-up comparison of native results with torch's."""

from collections.abc import Sequence

import numpy as np

# Reassociation moves results by far less than this; a wrong graph moves them by far more.
TOLERANCE = 1e-8
# Each entry may also be off by the tolerance times this share of the largest in its array.
_SHARE_OF_LARGEST = 1e-2


def agrees(
    found: Sequence[np.ndarray | float],
    expected: Sequence[np.ndarray],
    tolerance: float = TOLERANCE,
    slacks: Sequence[float] | None = None,
) -> bool:
    """Whether each array matches the expected one, give or take its slack, where that is finite."""
    for k, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        finite = np.isfinite(theirs)
        size = np.abs(theirs[finite])
        allowed = tolerance * (1.0 + size + _SHARE_OF_LARGEST * size.max(initial=0.0))
        errors = np.abs(np.asarray(ours)[finite] - theirs[finite])
        if not np.all(errors <= allowed + (slacks[k] if slacks else 0.0)):
            return False
    return True
