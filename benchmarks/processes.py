"""Start benchmark processes alike: the same cores, one BLAS thread, and the right Python."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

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
