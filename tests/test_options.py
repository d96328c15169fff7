"""Counts that a program computes, such as `labels.max() + 1`, are scalar arrays."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import inference
from inference.options import check_count
from pyro_models import VariationalAutoencoder, layers


def model():
    pyro.sample("z", dist.Normal(0.0, 1.0))


@pytest.mark.filterwarnings("ignore::inference.ConvergenceWarning")
@pytest.mark.parametrize("n", [np.int64(3), np.array(3), torch.tensor(3)], ids=repr)
def test_a_scalar_array_serves_as_a_count(n):
    x = torch.ones(5, 3)
    assert layers.GaussianProcess(n, n)(x).shape == (5, 3)
    assert layers.SparseGaussianProcess(n, n, n)(x).shape == (5, 3)
    vae = VariationalAutoencoder(3, [2], 1)
    assert torch.equal(vae.log_likelihood(x, n, seed=0), vae.log_likelihood(x, 3, seed=0))
    assert len(vae.fit(x, steps=n, batch_size=n, progress=False).losses) == 3
    counts = dict.fromkeys(["draws", "warmup", "chains", "max_depth", "seed"], n)
    assert inference.sample(model, progress=False, **counts).posterior["z"].shape == (3, 3)


@pytest.mark.parametrize("n", [3.0, True, torch.tensor(3.0), torch.tensor([3]), np.True_], ids=repr)
def test_other_numbers_are_no_counts(n):
    with pytest.raises(ValueError, match="n must be an integer"):
        check_count("n", n)
