"""A fresh process that compiles one model for one library and samples it for each seed.

It takes a folder that holds ``job.json``, and leaves each run's draws and times there.
"""

import importlib
import importlib.metadata
import json
import signal
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.engines import FULL_PLAN, Plan
from benchmarks.nuts.plans import SHORT_ITERATIONS
from benchmarks.posteriors import references


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    module = importlib.import_module(f"benchmarks.engines.{job['module']}")
    sample = module.prepare(job["model"], job["cores"])
    setup_seconds = time.time() - job["launched"]

    reference = references.load_reference(job["model"])
    versions = {package: importlib.metadata.version(package) for package in module.PACKAGES}
    for engine, (chains, iterations) in job["plans"].items():
        plan, spent = Plan(chains, iterations), 0.0
        (folder / "running").write_text(engine)
        for seed in range(1, job["seeds"] + 1):
            # SIGALRM's default action ends the process even inside native code.
            signal.alarm(job["cap"] if iterations > SHORT_ITERATIONS[-1] else 0)
            start = time.perf_counter()
            run = sample(engine, plan, seed)
            call_seconds = time.perf_counter() - start
            signal.alarm(0)
            np.save(folder / f"{engine}.{seed}.npy", references.tabulate(run.draws, reference))
            record = {
                "seed": seed,
                "plan": plan,
                "setup_seconds": setup_seconds,
                "call_seconds": call_seconds,
                "sampling_seconds": run.sampling_seconds,
                "divergences": run.divergences,
                "remark": run.remark,
                "versions": versions,
            }
            (folder / f"{engine}.{seed}.json").write_text(json.dumps(record))
            spent += run.sampling_seconds
            if job["cap"] and (plan != FULL_PLAN or spent > job["cap"] / 2):
                break


if __name__ == "__main__":
    main(Path(sys.argv[1]))
