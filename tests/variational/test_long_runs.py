"""Checkpoints, schedulers and several processes."""

import itertools
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import inference
from inference.files import replacing
from inference.variational import checkpoint
from pyro_models import BayesianNeuralNetwork, layers

ROOT = Path(__file__).parents[2]
Y = 3 + 2 * torch.randn(61, generator=torch.Generator().manual_seed(0))


def shared_mean(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(mean, 2.0), obs=y)


def local_means(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
    with pyro.plate("data", len(y)):
        z = pyro.sample("z", dist.Normal(mean, 1.0))
        pyro.sample("y", dist.Normal(z, 1.0), obs=y)


def coin(y):
    pyro.sample("y", dist.Normal(3 * pyro.sample("z", dist.Bernoulli(0.5)), 2.0), obs=y[0])


def coin_guide(y):
    pyro.sample("z", dist.Bernoulli(logits=pyro.param("logit", torch.zeros(()))))


class Tempered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, y):
        self.calls += 1
        shared_mean(y * (self.calls / 100).clamp(max=1))


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("edge", torch.tensor(3.1))

    def forward(self):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        if z > self.edge:
            pyro.factor("wall", self.edge - z)


def normalised_network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        parts = layers.LinearFlipout(1, 3), torch.nn.BatchNorm1d(3), layers.LinearFlipout(3, 1)
        net = BayesianNeuralNetwork(torch.nn.Sequential(*parts))
    options = {"steps": 30, "batch_size": 8, "callbacks": [layers.KLAnnealing(net, 20)]}
    return net.model, net.guide, (Y[:, None], Y), options


def loader():
    return DataLoader(TensorDataset(Y), 7, shuffle=True, generator=torch.Generator().manual_seed(1))


def scheduled():
    return {"lr": 0.1, "scheduler": partial(lr_scheduler.MultiStepLR, milestones=[5, 25])}


def pyro_scheduled():
    options = {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.1}, "gamma": 0.95}
    return {"optimizer": pyro.optim.ExponentialLR(options)}


RUNS = {
    "native": lambda: (local_means, None, (Y,), {"steps": 7000, "batch_size": 8}),
    "self_stopping": lambda: (shared_mean, None, (Y,), {"validation": (Y[:20],)}),
    "torch": lambda: (local_means, None, (Y,), {"steps": 18, "batch_size": 8}),
    "loader": lambda: (shared_mean, None, (), {"steps": 40, "loader": loader()}),
    "scheduler": lambda: (shared_mean, None, (Y,), {"steps": 40, "batch_size": 8, **scheduled()}),
    "pyro_scheduler": lambda: (shared_mean, None, (Y,), {"steps": 40, **pyro_scheduled()}),
    "counter": lambda: (Tempered(), None, (Y,), {"steps": 40}),
    "native_branch": lambda: (Branching(), None, (), {"steps": 9000}),
    "batch_norm": normalised_network,
    "score_function": lambda: (coin, coin_guide, (Y,), {"steps": 40}),
}


def run(name, **changes):
    model, guide, args, options = RUNS[name]()
    return inference.fit(
        model, guide, *args, **{"seed": 0, "progress": False, **options, **changes}
    )


def assert_same(found, expected):
    np.testing.assert_array_equal(found.losses, expected.losses)
    np.testing.assert_array_equal(found.validation_losses, expected.validation_losses)
    torch.testing.assert_close(found.params, expected.params, rtol=0, atol=0)
    assert found.backend == expected.backend


@pytest.mark.parametrize("name", RUNS)
def test_a_run_broken_again_and_again_ends_as_an_unbroken_one(name, tmp_path, monkeypatch):
    expected, path = run(name), tmp_path / "run.safetensors"
    chances, write = itertools.count(1), checkpoint.write_with_state
    period = 3 if name.startswith("native") else 11

    def save(self, fit, state):
        write(fit, self.path, {**state, "settings": self._settings})
        if next(chances) % period == 0 or len(fit.losses) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint.Checkpoint, "save", save)
    for breaks in itertools.count():
        try:
            found = run(name, checkpoint=path)
        except KeyboardInterrupt:
            continue
        assert breaks >= 2
        assert_same(found, expected)
        break
    monkeypatch.undo()
    assert_same(run(name, checkpoint=path), expected)


KILLED = """
import sys
from inference.variational import checkpoint
from tests.variational.test_long_runs import run
checkpoint.SECONDS_BETWEEN_SAVES, checkpoint.MOST_TIME_SAVING = 0, 1e9
run("native", steps=400_000, checkpoint=sys.argv[1])
"""


def test_a_killed_process_resumes_in_another(tmp_path):
    path = tmp_path / "run.safetensors"
    process = subprocess.Popen([sys.executable, "-c", KILLED, path], cwd=ROOT)
    while process.poll() is None and not (path.exists() and path.stat().st_size > 200_000):
        time.sleep(0.002)
    process.kill()
    process.wait()
    assert 1 < len(inference.load(path, local_means).losses) < 400_000
    assert_same(run("native", steps=400_000, checkpoint=path), run("native", steps=400_000))


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[:-9],
        lambda b: b[:-9] + b"\x55" * 9,
        lambda b: b"",
        lambda b: b.replace(b'"F32"', b'"I32"', 1),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_left_alone(damage, tmp_path):
    path = tmp_path / "run.safetensors"
    run("torch", checkpoint=path)
    damaged = damage(path.read_bytes())
    path.write_bytes(damaged)
    with pytest.raises(ValueError, match=r"run\.safetensors is damaged"):
        run("torch", checkpoint=path)
    assert path.read_bytes() == damaged


def wider(y):
    shared_mean(y)
    pyro.factor("more", torch.tensor(-5.0))


@pytest.mark.parametrize(
    ("model", "y", "options", "reason"),
    [
        (shared_mean, Y + 1, {}, "data differs"),
        (shared_mean, Y, {"lr": 0.5}, "lr differs"),
        (shared_mean, Y, {"seed": 5}, "seed differs"),
        (shared_mean, Y, {"steps": 3}, "5 steps already"),
        (shared_mean, Y, {"validation": (Y[:9],)}, "validation differs"),
        (local_means, Y, {}, "has no"),
        (wider, Y, {}, "another loss"),
    ],
)
def test_another_runs_checkpoint_is_refused(model, y, options, reason, tmp_path):
    common = {"steps": 5, "checkpoint": tmp_path / "run.safetensors", "progress": False}
    inference.fit(shared_mean, None, Y, **common)
    with pytest.raises(inference.ModelError, match=reason):
        inference.fit(model, None, y, **{**common, **options})


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda: torch.optim.Adam, lambda: torch.optim.AdamW),
        (lambda: partial(torch.optim.Adam, lr=0.1), lambda: partial(torch.optim.Adam, lr=0.2)),
        (lambda: pyro.optim.Adam({"lr": 0.1}), lambda: pyro.optim.Adam({"lr": 0.2})),
    ],
)
def test_another_optimisers_checkpoint_is_refused(first, second, tmp_path):
    run("torch", optimizer=first(), checkpoint=tmp_path / "run")
    with pytest.raises(inference.ModelError, match="optimizer or scheduler differs"):
        run("torch", optimizer=second(), checkpoint=tmp_path / "run")


def test_what_killed_saves_leave_behind_is_removed(tmp_path):
    path, notes = tmp_path / "run[1]", tmp_path / ".run[1].settings" / "notes"
    notes.parent.mkdir()
    notes.touch()
    unfinished = [replacing(path) for _ in range(3)]
    for save in unfinished:
        save.__enter__().write_bytes(b"half")
    run("torch", checkpoint=path)
    assert set(tmp_path.rglob("*")) == {path, notes, notes.parent}


def slope():
    pyro.factor("slope", -pyro.param("x", torch.zeros(())))


def test_a_scheduler_sets_the_rate_of_each_step():
    halving = partial(lr_scheduler.ExponentialLR, gamma=0.5)
    options = {"optimizer": torch.optim.SGD, "lr": 1.0, "scheduler": halving, "progress": False}
    fit = inference.fit(slope, lambda: None, steps=4, **options)
    assert fit.params["x"] == -(1 + 1 / 2 + 1 / 4 + 1 / 8)


def test_a_plateau_scheduler_hears_each_window():
    # Asked for a rising loss, it halves the rate after the second window of 100 steps.
    plateau = partial(lr_scheduler.ReduceLROnPlateau, mode="max", factor=0.5, patience=0)
    options = {"optimizer": torch.optim.SGD, "lr": 1.0, "scheduler": plateau, "progress": False}
    assert inference.fit(slope, lambda: None, steps=300, **options).params["x"] == -250


def test_an_optimiser_that_needs_a_closure():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.param("x", torch.zeros(())), 1.0), obs=y.mean())

    fit = inference.fit(model, lambda y: None, Y, steps=2, optimizer=torch.optim.LBFGS)
    assert fit.params["x"] == pytest.approx(Y.mean().item(), abs=1e-4)


def descents():
    """Plain gradient steps, so that equal parameters mean equal gradients."""
    options = {"steps": 12, "optimizer": torch.optim.SGD, "lr": 0.003, "seed": 0, "progress": False}
    fits = [
        inference.fit(model, AutoNormal(model), Y, batch_size=size, **options)
        for model in (shared_mean, local_means)
        for size in (None, 15)
    ]
    return np.concatenate(
        [[*fit.losses, *torch.cat([p.ravel() for p in fit.params.values()])] for fit in fits]
    )


WORKER = """
import os, sys, numpy, pytest, inference
from tests.variational.test_long_runs import Y, assert_same, descents, run, shared_mean
numpy.save(f"{sys.argv[1]}/{os.environ['RANK']}.npy", descents())
path = f"{sys.argv[1]}/run"
run("torch", checkpoint=path, callbacks=[lambda fit: len(fit.losses) == 11])
assert_same(run("torch", checkpoint=path), run("torch"))
with pytest.raises(ValueError, match="Only some processes"):
    run("torch", checkpoint=path + "-unseen" * int(os.environ["RANK"]))
with pytest.raises(inference.ModelError, match="different data"):
    inference.fit(shared_mean, None, Y + int(os.environ["RANK"]), steps=1)
"""


def test_two_processes_take_the_steps_of_one(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    command = [*torchrun, *loopback, tmp_path / "worker.py", tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    first, second = (np.load(tmp_path / f"{rank}.npy") for rank in range(2))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, descents(), rtol=1e-5, atol=1e-6)
