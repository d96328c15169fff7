"""Interrupting, saving, continuing and distributing a run."""

import _thread
import itertools
import json
import multiprocessing
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import inference
from inference.mcmc import ConvergenceWarning, checkpoint
from inference.mcmc.chain import Chain
from inference.program import isolated_params
from tests.mcmc.models import (
    SIGMA,
    Y,
    assert_mean,
    assert_same_draws,
    correlated,
    normal_mean,
    sample,
    schools,
    uncompilable,
)

pytestmark = pytest.mark.filterwarnings("ignore::inference.mcmc.FallbackWarning")


def chain_threads():
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("chain")]
    for thread in threads:
        thread.join(timeout=5)
    return [thread for thread in threads if thread.is_alive()]


def raise_on_call(number, error):
    calls = itertools.count()

    def on_call():
        if next(calls) == number:
            raise error

    return on_call


def test_ctrl_c_stops_native_chains_and_returns_their_draws(monkeypatch):
    run = Chain.run

    def press_after_some_draws(chain):
        while chain.iteration < 1100:
            time.sleep(0.001)
        _thread.interrupt_main()

    def watched_run(chain):
        threading.Thread(target=press_after_some_draws, args=[chain]).start()
        run(chain)

    monkeypatch.setattr(Chain, "run", watched_run)
    with pytest.warns(ConvergenceWarning, match="interrupted; the result is partial"):
        post = inference.sample(
            correlated, chains=1, draws=3_000_000, target_accept=0.99999, seed=0, progress=False
        )
    assert post.posterior.attrs["partial"]
    assert 100 <= post.posterior.sizes["draw"] < 3_000_000
    assert np.isfinite(post.posterior["x"]).all()
    assert not chain_threads()


def test_an_interrupted_run_continues_as_if_nothing_had_happened(tmp_path):
    options = {"warmup": 20, "chains": 3}
    whole = sample(uncompilable, draws=60, **options)
    on_call = raise_on_call(300, KeyboardInterrupt)
    part = sample(uncompilable, on_call, draws=60, checkpoint=tmp_path / "run", **options)
    assert part.posterior.attrs["partial"]
    assert part.posterior.sizes["chain"] < 3
    assert_same_draws(whole, sample(uncompilable, draws=60, resume=tmp_path / "run"))


def test_ctrl_c_in_the_final_checks_keeps_the_draws(monkeypatch):
    def press(draws):
        raise KeyboardInterrupt

    options = {"seed": 0, "progress": False}
    whole = inference.sample(correlated, **options)
    monkeypatch.setattr("inference.mcmc.convergence.rhat_and_ess", press)
    with pytest.warns(ConvergenceWarning, match="checks were interrupted"):
        assert_same_draws(whole, inference.sample(correlated, **options))


def test_ctrl_c_before_the_first_draw_is_raised():
    with pytest.raises(KeyboardInterrupt):
        sample(uncompilable, raise_on_call(60, KeyboardInterrupt))


def test_an_error_in_the_model_surfaces_and_ends_the_chains():
    with pytest.raises(ZeroDivisionError):
        sample(uncompilable, raise_on_call(60, ZeroDivisionError))
    assert not chain_threads()


def test_runs_may_start_from_several_threads_at_once():
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: sample(schools, SIGMA, Y), range(2)))
    assert_same_draws(*results)


def test_a_run_continues_in_a_new_process(tmp_path):
    path = tmp_path / "run"
    code = (
        "import sys; from tests.mcmc.models import *;"
        "sample(correlated, draws=300, seed=5, checkpoint=sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True, cwd=Path(__file__).parents[2])
    sample(correlated, draws=200, seed=None, resume=path, checkpoint=path)
    continued = sample(correlated, draws=500, seed=None, resume=path)
    assert_same_draws(sample(correlated, seed=5), continued)


@pytest.fixture
def saved(tmp_path):
    sample(normal_mean, Y, draws=20, warmup=50, checkpoint=tmp_path / "run")
    return tmp_path / "run"


def test_resuming_refuses_another_model_data_or_settings(saved):
    with pytest.raises(inference.ModelError, match="has changed"):
        sample(normal_mean, Y + 0.01, resume=saved)
    with pytest.raises(inference.ModelError, match="sites and shapes"):
        sample(schools, SIGMA, Y, resume=saved)
    with pytest.raises(ValueError, match="chains=4"):
        sample(normal_mean, Y, resume=saved, chains=2)
    with pytest.raises(ValueError, match="Leave out init"):
        sample(normal_mean, Y, resume=saved, init={"mu": 0})


def test_damaged_foreign_and_newer_files_are_refused(saved):
    arrays, content = load_file(saved), saved.read_bytes()
    with safe_open(saved, "numpy") as file:
        header = file.metadata()
    for write, message in [
        (lambda: saved.write_bytes(content[:-9]), "damaged"),
        (lambda: torch.save({}, saved), "damaged"),
        (lambda: save_file(arrays, saved), "was not written by"),
        (lambda: save_file(arrays, saved, {**header, "version": "2"}), "format version 2"),
        (lambda: save_file(arrays, saved, {**header, "run": json.dumps({})}), "damaged"),
        (lambda: save_file({**arrays, "0.scale": np.ones(9)}, saved, header), "do not fit"),
    ]:
        write()
        with pytest.raises(ValueError, match=message):
            sample(normal_mean, Y, resume=saved)


def test_a_failed_save_keeps_the_old_file_and_returns_the_draws(saved, monkeypatch):
    def fill_the_disk(arrays, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError("No space left on device")

    content = saved.read_bytes()
    monkeypatch.setattr(checkpoint, "save_file", fill_the_disk)
    with pytest.warns(RuntimeWarning, match="No space left"):
        post = sample(normal_mean, Y, draws=10, resume=saved, checkpoint=saved)
    assert post.posterior.sizes["draw"] == 30
    assert saved.read_bytes() == content
    assert list(saved.parent.iterdir()) == [saved]


def with_a_parameter():
    pyro.sample("x", dist.Normal(pyro.param("centre", torch.tensor(0.0)), 1.0))


def depends_on_the_process():
    pyro.sample("x", dist.Normal(float(multiprocessing.parent_process() is None), 1.0))


def test_chains_on_a_process_pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same_draws(sample(schools, SIGMA, Y), sample(schools, SIGMA, Y, executor=pool))
        with isolated_params():
            pyro.param("centre", torch.tensor(7.0))
            assert_mean(sample(with_a_parameter, executor=pool).posterior["x"], 7.0)
        with pytest.raises(inference.ModelError, match="another density on a worker"):
            sample(depends_on_the_process, executor=pool)


def test_chains_on_dask():
    distributed = pytest.importorskip("distributed")

    def local_model(y):
        normal_mean(y)

    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        post = sample(local_model, Y, executor=client.get_executor())
    assert post.posterior.attrs["backend"] == "native"
    assert_same_draws(post, sample(local_model, Y))
