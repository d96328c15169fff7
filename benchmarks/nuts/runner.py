"""Launch workers, shorten runs that pass the cap, and score every engine's draws alike."""

import json
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import processes
from benchmarks.engines import FULL_PLAN, Plan
from benchmarks.nuts.plans import MODULES, OURS, PYRO, plans_to_try
from benchmarks.nuts.store import Result
from benchmarks.posteriors import references

# These keep compiled pieces on disk that later models reuse.
CACHING_MODULES = (MODULES[OURS], MODULES["nutpie-diagonal"])


@dataclass(frozen=True)
class Runner:
    """``cap`` is in seconds, 0 for none; ``scratch`` is an empty folder for caches and draws."""

    seeds: int
    cores: int
    cap: int
    peers: Path
    logs: Path
    scratch: Path

    def run(self, engines: list[str], model: str) -> Iterator[tuple[str, Result]]:
        """Results on ``model`` for ``engines``, which share a module."""
        module = MODULES[engines[0]]
        cap = 0 if engines == [OURS] else self.cap
        pending = {engine: plans_to_try(engine, model, self.cores, cap > 0) for engine in engines}
        while pending:
            with tempfile.TemporaryDirectory(dir=self.scratch) as name:
                folder = Path(name)
                first_run_seconds = self._warm_cache(engines[0], model, folder / "cache")
                plans = {engine: ladder[0] for engine, ladder in pending.items()}
                status = self._launch(model, plans, folder, self.seeds, cap)
                running = folder / "running"
                last = running.read_text() if running.exists() else None
                for engine in plans:
                    if last not in (None, engine) and not any(folder.glob(f"{engine}.*.json")):
                        continue  # the worker ended before this engine's turn
                    runs, failure = _score(folder, engine, model), ""
                    if status == -signal.SIGALRM and not runs:
                        pending[engine].pop(0)
                        continue
                    if status not in (0, -signal.SIGALRM) and last in (None, engine):
                        failure = f"exit status {status}; see logs/{module}.{model}.log"
                    del pending[engine]
                    settings = {"seeds": self.seeds, "cap": cap}
                    outcome = {"runs": runs, "failure": failure}
                    yield engine, settings | outcome | {"first_run_seconds": first_run_seconds}

    def _warm_cache(self, engine: str, model: str, cache: Path) -> float | None:
        """Fill ``cache`` as if the library had run once, on another model; return that time."""
        if MODULES[engine] not in CACHING_MODULES:
            return None
        other = "ar_k" if model != "ar_k" else "eight_schools"
        primer = self.scratch / f"{MODULES[engine]}.{other}"
        if not primer.exists():
            (primer / "cache").mkdir(parents=True)
            self._launch(other, {engine: FULL_PLAN}, primer, seeds=1, cap=0)
        shutil.copytree(primer / "cache", cache)
        record = primer / f"{engine}.1.json"
        if not record.exists():
            return None
        times = json.loads(record.read_text())
        return times["setup_seconds"] + times["call_seconds"]

    def _launch(
        self, model: str, plans: dict[str, Plan], folder: Path, seeds: int, cap: int
    ) -> int:
        engine = next(iter(plans))
        module, cache = MODULES[engine], folder / "cache"
        python = sys.executable if engine in (OURS, PYRO) else processes.peers_python(self.peers)
        environment = {
            "CMDSTAN": str(self.peers / "stan" / "bin" / "cmdstan"),
            "NUMBA_CACHE_DIR": str(cache / "numba"),
            "PYTENSOR_FLAGS": f"base_compiledir={cache / 'pytensor'}",
            "TMPDIR": str(folder),
        }
        job = {"module": module, "model": model, "plans": plans, "seeds": seeds, "cap": cap}
        job |= {"cores": self.cores, "launched": time.time()}
        (folder / "job.json").write_text(json.dumps(job))
        log = self.logs / f"{module}.{model}.log"
        return processes.run_module(python, "benchmarks.nuts.worker", str(folder), environment, log)


def _score(folder: Path, engine: str, model: str) -> list[dict[str, Any]]:
    reference = references.load_reference(model)
    runs = []
    for path in folder.glob(f"{engine}.*.json"):
        table = np.load(path.with_suffix(".npy"))
        agreement = references.compare(table, reference)
        # ArviZ counts every draw of a parameter that never moves as effective.
        sizes = np.where(np.ptp(table, axis=(0, 1)) > 0, references.effective_sizes(table), 0)
        scores = {"ess": float(sizes.min()), "error": agreement.error, "worst": agreement.worst}
        runs.append(json.loads(path.read_text()) | scores)
    return sorted(runs, key=lambda run: run["seed"])
