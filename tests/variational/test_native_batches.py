"""Minibatch mistakes of the plain stack, on the compiled path."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal

import inference

fit = partial(inference.fit, progress=False, seed=0, batch_size=50)
N = 1000
Y = 3 * torch.randn(N, generator=torch.Generator().manual_seed(0))


def sliced(y, rows=None):
    with pyro.plate("data", len(y) if rows is None else N, subsample=rows):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 3.0)), 0.2), obs=y)


@pytest.mark.parametrize("args", [(Y,), (Y, torch.arange(N))], ids=["sliced", "subsample"])
def test_every_row_has_its_own_latent(args):
    result = fit(sliced, AutoNormal(sliced), *args)
    assert result.backend == "native"
    z = result.sample(draws=100, seed=0).posterior["z"].values[0]
    assert np.sqrt(np.mean((z - 9 / 9.04 * Y.numpy()) ** 2)) == pytest.approx(0.2, abs=0.02)
    assert z.mean(0).std() == pytest.approx(9 / 9.04 * Y.std().item(), rel=0.01)


def test_a_global_prior_is_counted_once():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    result = fit(model, AutoNormal(model), Y / 3, steps=50_000)
    assert result.backend == "native"
    found = result.sample(draws=4000, seed=0).posterior["mean"]
    assert float(found.std()) == pytest.approx((N + 1) ** -0.5, rel=0.1)


def test_a_loss_that_turns_nan_keeps_the_last_finite_parameters():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0.0, 100.0))
        pyro.factor("edge", 0 * (15 - mean).sqrt())
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    with pytest.raises(inference.ModelError, match="'edge'") as caught:
        fit(model, None, Y + 20, lr=0.01)
    stopped = caught.value.fit
    assert stopped.backend == "native" and np.isfinite(stopped.losses).all()
    assert all(value.isfinite().all() for value in stopped.params.values())
