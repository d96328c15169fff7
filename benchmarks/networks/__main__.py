"""Loading, single queries, all marginals and batches on the bnlearn networks, beside the peers."""

import argparse
import json
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import processes
from benchmarks.datasets import DIRECTORY
from benchmarks.networks.engines import ENGINES
from benchmarks.tables import row
from pyro_models import BayesianNetwork

FOLDER = processes.OUTPUT / "networks"
TASKS = {
    "load": "Loading",
    "first": "First query",
    "single": "Single query",
    "everything": "All marginals",
    "batch": "1,000 rows",
}
QUERIES, ROWS, SEEN = 20, 1000, 5


def prepare(source: Path, seeds: list[int]) -> dict:
    """Write the network with plain state names, which pyAgrum needs, and draw its questions."""
    given = BayesianNetwork.read(source)
    network = BayesianNetwork(
        replace(given[name], states=[f"s{i}" for i in range(len(given[name].states))])
        for name in given
    )
    network.write(path := FOLDER / source.stem)
    seen, cases = min(SEEN, len(network) // 2), []
    for seed in seeds:
        rng, table = np.random.default_rng(seed), network.sample(ROWS, seed=seed).astype(str)
        names = [rng.permutation(network.variables).tolist() for _ in range(QUERIES + 1)]
        rows = table[:QUERIES].to_dict("records")
        cases.append(
            {
                "queries": [
                    (order[seen], {name: case[name] for name in order[:seen]})
                    for order, case in zip(names, rows, strict=False)
                ],
                "evidence": {name: rows[0][name] for name in names[-1][:seen]},
                "unseen": names[-1][seen:],
                "rows": table[names[-1][:seen]].to_dict("list"),
            }
        )
    return {"path": str(path), "cases": cases}


def seconds(results: dict, peer: str, network: str, task: str) -> float | None:
    """The geometric mean over seeds, for the fastest of a library's engines that finished."""
    runs = [results[e].get(network, {}).get(task) for e in results if e.startswith(peer)]
    times = [statistics.geometric_mean(r[0] for r in run) for run in runs if run and all(run)]
    return min(times, default=None)


def largest_difference(ours: dict, theirs: dict) -> float:
    return max(
        np.abs(np.subtract(mine, other)).max()
        for network, tasks in theirs.items()
        for task, runs in tasks.items()
        for our_run, run in zip(ours[network][task], runs, strict=True)
        for mine, other in zip(our_run[1], run[1] if run else (), strict=False)
    )


def report(results: dict) -> list[str]:
    lines = [
        "Our milliseconds and, in brackets, how many times as long pgmpy and pyAgrum take.\n",
        row("Network", *TASKS.values()),
        row(*["---"] * (len(TASKS) + 1)),
    ]
    ratios: dict[tuple, list] = {}
    for network in results["ours"]:
        cells = []
        for task in TASKS:
            ours, shown = seconds(results, "ours", network, task), []
            for peer in ("pgmpy", "pyagrum"):
                theirs = seconds(results, peer, network, task)
                shown.append(f"{theirs / ours:.3g}" if theirs and ours else "-")
                if theirs and ours:
                    ratios.setdefault((peer, task), []).append(theirs / ours)
            cells.append(f"{1e3 * ours:.3g} ({', '.join(shown)})" if ours else "failed")
        lines.append(row(network, *cells))
    for peer in ("pgmpy", "pyagrum"):
        found = [ratios.get((peer, task)) for task in TASKS]
        means = (
            f"{statistics.geometric_mean(r):.3g} ({len(r)} networks)" if r else "" for r in found
        )
        lines.append(row(f"Geometric mean, {peer}", *means))
    for engine in results.keys() - {"ours"}:
        difference = largest_difference(results["ours"], results[engine])
        lines.append(f"\nLargest difference from {engine}: {difference:.1e}")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    processes.add_peers_option(parser)
    parser.add_argument("--engines", nargs="*", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--networks", nargs="+", help="by default all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--cap", type=float, default=0.2, help="seconds before extrapolating")
    options = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    sources = {path.name.split(".")[0]: path for path in (DIRECTORY / "bif").glob("*.bif.gz")}
    chosen = options.networks or sorted(sources)
    networks = {name: prepare(sources[name], options.seeds) for name in chosen}
    for engine in options.engines:
        job = {
            "engine": engine,
            "networks": networks,
            "warm-up": prepare(sources["alarm"], [99]),
            "cap": options.cap,
            "output": str(FOLDER / f"{engine}.json"),
        }
        (FOLDER / "job.json").write_text(json.dumps(job))
        python = sys.executable if engine == "ours" else processes.peers_python(options.peers)
        log = FOLDER / f"{engine}.log"
        if processes.run_module(python, f"{__package__}.worker", str(FOLDER / "job.json"), {}, log):
            print(f"{engine} stopped early; see {log}", file=sys.stderr)
    stored = {engine: FOLDER / f"{engine}.json" for engine in ENGINES}
    results = {e: json.loads(path.read_text()) for e, path in stored.items() if path.exists()}
    print("\n".join(report(results)))


if __name__ == "__main__":
    main()
