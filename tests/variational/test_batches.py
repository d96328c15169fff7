from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.sparse
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal, AutoNormalMessenger
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset, WeightedRandomSampler

import inference
from inference import ModelError

fit = partial(inference.fit, progress=False, seed=0)

N = 200
Y = 3 * torch.randn(N, generator=torch.Generator().manual_seed(0))
SHRINKAGE = 9 / 9.04  # z ~ N(0, 3), y ~ N(z, 0.2)


def local_sites(y):
    pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 3.0)), 0.2), obs=y)


def follows_batch(y):
    with pyro.plate("data", len(y)):
        local_sites(y)


def fixed_size(y):
    with pyro.plate("data", N):
        local_sites(y)


def indexes_itself(y):
    with pyro.plate("data", N) as rows:
        local_sites(y[rows])


def own_batches(y):
    with pyro.plate("data", len(y), subsample_size=50) as rows:
        local_sites(y[rows])


def declares_batch(y):
    with pyro.plate("data", N, subsample_size=len(y)):
        local_sites(y)


def given_rows(y, rows):
    with pyro.plate("data", N, subsample=rows):
        local_sites(y)


def assert_local_posterior(result, *args):
    z = result.sample(*args, draws=40, seed=0).posterior["z"]
    assert z.dims == ("chain", "draw", "data") and z.shape == (1, 40, N)
    errors = z.values[0] - SHRINKAGE * Y.numpy()
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(0.2, abs=0.04)


@pytest.mark.parametrize(
    "model", [follows_batch, fixed_size, indexes_itself, own_batches, declares_batch, given_rows]
)
def test_each_row_keeps_its_own_latent(model):
    args = (Y, torch.arange(N)) if model is given_rows else (Y,)
    result = fit(model, AutoNormal(model), *args, batch_size=50, steps=700)
    assert_local_posterior(result, *args)
    evidence = dist.Normal(0.0, 9.04**0.5).log_prob(Y).sum().item()
    assert -evidence < result.losses[-40:].mean() < -1.1 * evidence


def by_event_dim(y):
    with pyro.plate("data", len(y)):
        pyro.sample("z", dist.Normal(pyro.param("loc", torch.zeros(N), event_dim=0), 0.2))


def by_length(y):
    loc = pyro.param("loc", torch.zeros(len(y)))
    with pyro.plate("data", len(y)):
        pyro.sample("z", dist.Normal(loc, 0.2))


def by_row_number(y):
    with pyro.plate("data", N) as rows:
        pyro.sample("z", dist.Normal(pyro.param("loc", torch.zeros(N))[rows], 0.2))


def amortised(y):
    with pyro.plate("data", len(y)):
        pyro.sample("z", dist.Normal(pyro.param("gain", torch.tensor(0.0)) * y, 0.2))


@pytest.mark.parametrize(
    "guide", [by_event_dim, by_length, by_row_number, amortised, AutoNormalMessenger(follows_batch)]
)
def test_local_guides_with_an_uneven_last_batch(guide):
    result = fit(follows_batch, guide, Y, batch_size=70, steps=700)
    assert_local_posterior(result, Y)
    if guide is amortised:
        assert result.sample(Y[:7], draws=2).posterior["z"].shape == (1, 2, 7)
    else:
        with pytest.raises(ModelError, match="rows differ"):
            result.sample(Y.flip(0))


def test_loader_with_row_numbers_feeds_an_autoguide():
    loader = DataLoader(TensorDataset(Y, torch.arange(N)), batch_size=70, shuffle=True)
    result = fit(given_rows, AutoNormal(given_rows), loader=loader, steps=700)
    assert_local_posterior(result, Y, torch.arange(N))


@pytest.mark.parametrize("guide", [by_event_dim, by_length, by_row_number, None])
def test_loader_without_row_numbers_refuses_local_parameters(guide):
    with pytest.raises(ModelError, match="one entry a row"):
        fit(follows_batch, guide, loader=list(Y.split(50)), steps=1)


def mean_model(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def test_global_kl_is_counted_once():
    y = torch.randn(1000, generator=torch.Generator().manual_seed(1))

    def guide(y):
        scale = pyro.param("log_scale", torch.tensor(-1.0)).exp()
        pyro.sample("mu", dist.Normal(pyro.param("loc", torch.tensor(0.0)), scale))

    params = fit(mean_model, guide, y, batch_size=50).params
    assert params["log_scale"].exp().item() == pytest.approx(1001**-0.5, rel=0.3)
    assert params["loc"].item() == pytest.approx(y.sum().item() / 1001, abs=0.015)


def point_model(y, shift=0.0, size=None):
    with pyro.plate("data", len(y) if size is None else size or None):
        pyro.sample("y", dist.Normal(pyro.param("m", torch.tensor(0.0)) + shift, 1.0), obs=y)


@pytest.mark.parametrize(
    ("args", "options"),
    [
        ((Y,), {"batch_size": 50}),
        ((Y.double().numpy(),), {"batch_size": 50, "batched": ["y"]}),
        ((Y, 0.0, 0), {"batch_size": 50}),
        ((), {"batch_size": 50, "kwargs": {"y": Y, "shift": torch.zeros(N)}}),
        ((Y - 1,), {"batch_size": 50, "batch_fn": lambda y: y + 1}),
        ((), {"loader": DataLoader(Y, batch_size=50, shuffle=True)}),
        ((), {"loader": [{"y": part} for part in Y.split(50)], "kwargs": {"size": N}}),
    ],
)
def test_an_epoch_averages_to_the_full_loss(args, options):
    losses = fit(point_model, None, *args, epochs=1, lr=1e-12, **options).losses
    assert len(losses) == 4
    assert losses.mean() == pytest.approx(-dist.Normal(0.0, 1.0).log_prob(Y).sum().item(), rel=1e-5)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"sampler": RandomSampler(range(60), True, 600)}, 60),
        ({"sampler": RandomSampler(range(60), False, 25)}, 60),
        ({"sampler": WeightedRandomSampler([1] * 40 + [0] * 20, 600)}, 40),
        ({"sampler": range(30)}, 30),
        ({"drop_last": True}, 50),
        ({"drop_last": True, "shuffle": True}, 60),
    ],
)
def test_each_row_that_a_loader_can_yield_counts_once(options, rows):
    loader = DataLoader(torch.zeros(60), 25, **options)
    losses = fit(point_model, None, loader=loader, steps=1).losses
    assert losses[0] == pytest.approx(rows * np.log(2 * np.pi) / 2)


@pytest.mark.parametrize("sparse", [scipy.sparse.coo_matrix, lambda x: x.to_sparse()])
def test_sparse_rows_give_the_dense_result(sparse):
    counts = torch.poisson(torch.ones(30, 4), torch.Generator().manual_seed(0))

    def model(x):
        x = torch.tensor(x.toarray()) if scipy.sparse.issparse(x) else x.to_dense()
        with pyro.plate("data", len(x)):
            rate = pyro.param("log_rate", torch.zeros(4)).exp()
            pyro.sample("x", dist.Poisson(rate).to_event(1), obs=x)

    runs = [fit(model, None, x, batch_size=7, steps=8).losses for x in (counts, sparse(counts))]
    np.testing.assert_allclose(*runs, rtol=1e-6)


def test_a_random_batch_fn_is_applied_afresh_at_each_step():
    def pixels(x):
        with pyro.plate("data", len(x)):
            pyro.sample("x", dist.Bernoulli(logits=pyro.param("logit", torch.zeros(()))), obs=x)

    grey = torch.full((N,), 0.8)
    with pytest.raises(ModelError, match="binarise"):
        fit(pixels, None, grey, steps=1)
    for source in ({"loader": list(grey.split(100))}, {"batch_size": 100}):
        args = () if "loader" in source else (grey,)
        result = fit(pixels, None, *args, batch_fn=torch.bernoulli, steps=300, **source)
        assert result.params["logit"].sigmoid().item() == pytest.approx(0.8, abs=0.015)


def lagged(y):
    rho = pyro.sample("rho", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(rho * y.roll(1), 1.0), obs=y)


def lagged_and_shorter(y):
    rho = pyro.sample("rho", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(y) - 1):
        pyro.sample("y", dist.Normal(rho * y[:-1], 1.0), obs=y[1:])


def outside_plate(y):
    mean_model(y)
    pyro.sample("again", dist.Normal(0.0, 1.0).expand([len(y)]).to_event(1), obs=y)


def scaled_by_hand(y):
    with poutine.scale(scale=N / len(y)):
        mean_model(y)


@pytest.mark.parametrize(
    "model",
    [lagged, lagged_and_shorter, outside_plate, scaled_by_hand, lambda y: mean_model(y - y.mean())],
)
def test_batches_that_do_not_average_to_the_whole_are_refused(model):
    with pytest.raises(ModelError, match=r"do not average|lags included"):
        fit(model, None, Y, batch_size=50, steps=1)


def by_position(y):
    with pyro.plate("data", len(y)) as positions:
        pyro.sample("z", dist.Normal(pyro.param("loc", torch.zeros(N))[positions], 0.2))


def without_plate(y):
    pyro.sample("z", dist.Normal(pyro.param("gain", torch.tensor(0.0)) * y, 0.2))


@pytest.mark.parametrize(
    ("guide", "message"),
    [
        (by_position, "every batch reads its first 50"),
        (without_plate, "Declare that plate"),
        (AutoMultivariateNormal(follows_batch), "cannot draw site 'z' for a batch"),
    ],
)
def test_guides_that_cannot_follow_batches_are_refused(guide, message):
    with pytest.raises(ModelError, match=message):
        fit(follows_batch, guide, Y, batch_size=50, steps=1)


def test_wrong_plate_and_argument_names_are_refused():
    with pytest.raises(ModelError, match=r"plates are \['data'\]"):
        fit(mean_model, None, Y, batch_size=50, plate="rows")
    with pytest.raises(ValueError, match=r"arguments are \['y'\]"):
        fit(mean_model, None, Y, batch_size=50, batched=["x"])


def test_bad_data_in_a_late_batch_is_found_before_training():
    y = torch.zeros(4096)
    y[3000] = torch.nan
    with pytest.raises(ModelError, match=r"row 2048.*'y' observes nan at index \[952\]"):
        fit(mean_model, None, y, batch_size=10, steps=1)


def test_batch_norm_and_dropout_train_and_are_untouched_by_checks_and_draws():
    net = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))

    def model(y):
        mean = pyro.module("net", net)(y[:, None])[:, 0] + pyro.sample("b", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    fit(model, None, Y, batch_size=50, steps=3).sample(draws=2)
    assert net[1].num_batches_tracked == 3 and net.training
