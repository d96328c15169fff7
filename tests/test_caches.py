"""Caches on disk are never stale and never needed. A file in a folder's place stops even root."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from numba.core.caching import IndexDataCacheFile

ROOT = Path(__file__).parents[1]
LOOP = """
from inference import jit
from toy.middle import STEP

@jit.cached()
def advance(x):
    return x + STEP
"""
PROGRAM = "from toy.loop import advance; print(advance(1), len(advance.stats.cache_hits))"


@pytest.fixture
def toy(tmp_path):
    package = tmp_path / "toy"
    package.mkdir()
    (package / "loop.py").write_text(LOOP)
    (package / "middle.py").write_text("from toy.constants import STEP")
    (package / "constants.py").write_text("STEP = 1")
    return package


def run(program, folder):
    """What a fresh process prints, with `folder / "cache"` as the user's cache folder."""
    environment = {**os.environ, "XDG_CACHE_HOME": str(folder / "cache"), "PYTHONPATH": str(ROOT)}
    environment.pop("NUMBA_CACHE_DIR", None)
    command = [sys.executable, "-B", "-c", program]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_a_read_only_install_caches_elsewhere_until_an_imported_file_changes(toy):
    (toy / "__pycache__").touch()
    assert run(PROGRAM, toy.parent) == ["2", "0"]
    assert run(PROGRAM, toy.parent) == ["2", "1"]
    (toy / "constants.py").write_text("STEP = 5")
    assert run(PROGRAM, toy.parent) == ["6", "0"]


def test_loops_run_with_nowhere_to_cache(toy):
    (toy / "__pycache__").touch()
    (toy.parent / "cache").touch()
    assert run(PROGRAM, toy.parent) == ["2", "0"]


def test_loops_run_on_a_full_disk(toy, monkeypatch):
    def refuse(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "save", refuse)
    monkeypatch.syspath_prepend(toy.parent)
    assert importlib.import_module("toy.loop").advance(1) == 2


def test_no_loop_uses_numbas_own_cache():
    files = [*ROOT.glob("inference/*/**/*.py"), *ROOT.glob("pyro_models/**/*.py")]
    assert [file for file in files if b"cache=True" in file.read_bytes()] == []


def test_results_need_no_cache_folder(tmp_path):
    (tmp_path / "cache").touch()
    program = """
import os, inference, pyro, pyro.distributions as dist
before = os.environ["XDG_CACHE_HOME"]
result = inference.prior_predictive(lambda: pyro.sample("x", dist.Normal(0.0, 1.0)), draws=7)
print(result.prior["x"].size, os.environ["XDG_CACHE_HOME"] == before)
"""
    assert run(program, tmp_path) == ["7", "True"]
