"""Start benchmark processes alike: the same cores, one BLAS thread, and the right Python."""

import argparse
import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.posteriors.data import ROOT

OUTPUT = ROOT / "output"
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def add_peers_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peers",
        type=lambda text: Path(text).absolute(),
        default=os.environ.get("PEERS_DIR", str(ROOT / ".venv-peers")),
        help="folder that `make -C benchmarks` filled (default: $PEERS_DIR or .venv-peers)",
    )


def peers_python(peers: Path) -> Path:
    python = peers / "py" / "bin" / "python"
    if not python.exists():
        sys.exit(f"No peers in {peers}: run `make -C benchmarks`, or give --peers or PEERS_DIR")
    return python


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def limit_cores(cores: int) -> None:
    """Hold this process and its children to ``cores`` cores; only Linux can."""
    if not 1 <= cores <= usable_cores():
        sys.exit(f"--cores is {cores}, but must be from 1 to {usable_cores()}")
    if sys.platform == "linux":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])


def run_module(
    python: Path | str, module: str, argument: str, environment: Mapping[str, str], log: Path
) -> int:
    """Run ``python -m module argument`` to its end, and return its exit status."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as output:
        process = subprocess.Popen(
            [python, "-m", module, argument],
            cwd=ROOT,
            env={**os.environ, **ONE_THREAD, **environment},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            return process.wait()
        finally:
            # CmdStan's chains would outlive a stopped worker and slow the next one.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def measure_apart(module: str, engine: str, arguments: list, peers: Path, log: Path) -> Any:
    """``module.measure(engine, *arguments)`` in a new process, with the Python of that engine."""
    python = sys.executable if engine == "ours" else peers_python(peers)
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job.json")
        job.write_text(json.dumps([module, engine, *arguments]))
        if run_module(python, "benchmarks.processes", str(job), {}, log):
            sys.exit(f"{engine} failed: see {log}")
        return json.loads(job.read_text())


def _work(job: Path) -> None:
    module, *arguments = json.loads(job.read_text())
    job.write_text(json.dumps(importlib.import_module(module).measure(*arguments)))


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
