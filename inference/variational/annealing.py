"""The weight of the KL term while it is annealed."""

from typing import Any

import numpy as np


def kl_weight(step: Any, steps: int) -> Any:
    """A straight line from 0 to 1 at step number ``steps`` (Bowman et al. 2016); takes arrays."""
    return np.minimum(step / max(steps, 1), 1.0)
