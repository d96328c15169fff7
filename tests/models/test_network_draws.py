"""A network's draws are independent and all counted, however they are grouped."""

import numpy as np
import pytest
import torch

from pyro_models.bayesian_neural_network.draws import in_groups

DRAWS = {
    "small": lambda: torch.randn(3, dtype=torch.float64),
    "several groups": lambda: torch.randn(2**17, dtype=torch.float64)[:3],
    "large": lambda: torch.zeros(2**20)[:3] + torch.randn(3, dtype=torch.float64),
    "branching": lambda: torch.randn(3, dtype=torch.float64) + (1 if torch.rand(()) < 0.5 else 2),
    "NumPy's noise": lambda: torch.from_numpy(np.random.randn(3)),
}


@pytest.mark.parametrize("count", [1, 2, 9, 40])
@pytest.mark.parametrize("kind", DRAWS)
def test_every_draw_is_its_own(kind, count):
    groups = list(in_groups(lambda: {"z": DRAWS[kind]()}, count))
    draws = torch.cat([group["z"] for group in groups])
    assert draws.shape == (count, 3)
    assert len(draws.unique()) == 3 * count
    if count == 40:
        assert (len(groups) == count) == (kind in ("large", "NumPy's noise"))
