"""Time every public entry point that has no benchmark of its own, beside its nearest peer."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks import processes
from benchmarks.entry_points import (
    gaussian_processes,
    layers,
    models,
    networks,
    outside,
    programs,
    variables,
)
from benchmarks.entry_points.case import SCALES
from benchmarks.tables import row
from benchmarks.timing import milliseconds

MODULES = programs, variables, layers, gaussian_processes, models, networks
GROUPS = {group.__name__: group for module in MODULES for group in module.GROUPS}
IMPORTS = (
    "import inference",
    "from inference import fit",
    "from inference import sample",
    "import pyro_models",
)


def run(*command: object) -> str:
    environment = os.environ | processes.ONE_THREAD
    words = [str(word) for word in command]
    return subprocess.check_output(words, cwd=processes.ROOT, env=environment, text=True)


def children_time() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"


def cells(size: str, times: dict[str, float]) -> list[str]:
    ours = times["ours"]
    ratios = (f"{peer} {rounded(time / ours)}" for peer, time in times.items() if peer != "ours")
    return [size, rounded(ours), ", ".join(ratios)]


def import_rows() -> Iterator[str]:
    jobs = {line: partial(run, sys.executable, "-c", line) for line in (*IMPORTS, "import pyro")}
    times = milliseconds(jobs, clock=children_time)
    for line in IMPORTS:
        rivals = {"ours": times[line], "Pyro": times["import pyro"]}
        yield row(f"`{line}`", *cells("a fresh process", rivals), "", "", "")


def outside_times(group: str, peers: Path) -> list[tuple[str, int, str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        if GROUPS[group] in networks.GROUPS:
            for scale in SCALES:
                networks.export(Path(folder), scale)
        python = processes.peers_python(peers)
        return json.loads(run(python, "-W", "ignore", "-m", outside.__name__, group, folder))


def group_rows(group: Callable, seconds: float, others: list) -> Iterator[str]:
    table: dict[str, list[str]] = {}
    for scale in SCALES:
        torch.manual_seed(0)
        for case in group(scale):
            rivals = {"ours": case.ours} | ({case.peer: case.theirs} if case.theirs else {})
            times = milliseconds(rivals, seconds=seconds)
            times |= {peer: time for *job, peer, time in others if job == [case.name, scale]}
            table.setdefault(case.name, []).extend(cells(case.size, times))
    return (row(name, *values) for name, values in table.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["imports", *GROUPS]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--seconds", type=float, default=0.3, help="spent on each comparison")
    parser.add_argument("--no-outside", action="store_true", help="skip the peers in --peers")
    processes.add_peers_option(parser)
    options = parser.parse_args()
    if not options.no_outside and outside.GROUPS.keys() & options.only:
        processes.peers_python(options.peers)  # stop now if they are missing
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # the fits are too short to converge
    print("Milliseconds of CPU for ours, and how many times as long each peer takes.\n")
    print(row("Entry point", "Small", "Ours", "Peers", "Large", "Ours", "Peers"))
    print(row("---", *["---", "---:", "---"] * 2))
    for name in options.only:
        if name == "imports":
            rows = import_rows()
        else:
            has_outside = name in outside.GROUPS and not options.no_outside
            others = outside_times(name, options.peers) if has_outside else []
            rows = group_rows(GROUPS[name], options.seconds, others)
        print(*rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()
