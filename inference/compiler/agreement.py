"""The start-up comparison of native results with torch's."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

# Reassociation moves results by far less than this; a wrong graph moves them by far more.
_TOLERANCE = 1e-8
# Each entry may also be off by the tolerance times this share of the largest in its array.
_SHARE_OF_LARGEST = 1e-2
_NUDGE = 1e-13


def agrees(
    found: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
    reference: Callable[..., Sequence[np.ndarray]],
    inputs: Sequence[Tensor],
) -> bool:
    """Whether `found` matches `expected`, which is `reference(*inputs)`, wherever that is finite.

    An ill-conditioned program is allowed as much error as rounding its inputs causes in torch.
    """

    def within(slacks: Sequence[np.ndarray | float]) -> bool:
        for ours, theirs, slack in zip(found, expected, slacks, strict=True):
            size = np.where(np.isfinite(theirs), np.abs(theirs), 0.0)
            allowed = _TOLERANCE * (1.0 + size + _SHARE_OF_LARGEST * size.max(initial=0.0)) + slack
            if not np.all((np.abs(ours - theirs) <= allowed) | ~np.isfinite(theirs)):
                return False
        return True

    with np.errstate(all="ignore"):
        if within([0.0] * len(found)):
            return True
        slacks = [0.0] * len(found)
        for step in (-_NUDGE, _NUDGE):
            nudged = reference(*(x * (1 + step) if x.is_floating_point() else x for x in inputs))
            moves = [np.abs(a - b) for a, b in zip(nudged, expected, strict=True)]
            slacks = [
                max(slack, 10 * np.max(move, where=np.isfinite(move), initial=0.0))
                for slack, move in zip(slacks, moves, strict=True)
            ]
        return within(slacks)
