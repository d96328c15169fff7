"""Compare NUTS with Pyro, NumPyro, nutpie and Stan, and print a Markdown report.

Results are kept, so a peer runs on a model only once; ours runs every time it is chosen.
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

from benchmarks import posteriors, processes
from benchmarks.engines import FULL_PLAN
from benchmarks.nuts import report, store
from benchmarks.nuts.plans import MODULES, OURS, PYRO, PYRO_MODELS
from benchmarks.nuts.runner import Runner


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nuts", description=__doc__)
    add = parser.add_argument
    add("--engines", nargs="*", choices=MODULES, default=list(MODULES), help="none: report only")
    add("--models", nargs="+", choices=posteriors.NAMES, default=list(posteriors.NAMES))
    add("--seeds", type=int, default=5, help="number of seeds (default: 5)")
    add("--cores", type=int, default=min(processes.usable_cores(), FULL_PLAN.chains))
    add(
        "--cap",
        type=int,
        default=120,
        help="a rival's run is shortened if it takes more seconds than this, and no new seed "
        "starts once its runs on a model add up to half; 0 lifts the cap (default: 120)",
    )
    add("--rerun", action="store_true", help="replace the rivals' stored results too")
    add("--output", type=Path, default=processes.OUTPUT / "nuts")
    processes.add_peers_option(parser)
    options = parser.parse_args()
    if options.seeds < 1 or options.cap < 0:
        parser.error("--seeds must be at least 1, and --cap at least 0")
    if not posteriors.available():
        parser.error(f"no posteriors in {posteriors.DIRECTORY}; set POSTERIORS_DIR to their folder")
    return options


def is_due(engine: str, model: str, folder: Path, options: argparse.Namespace) -> bool:
    if engine not in options.engines or (engine == PYRO and model not in PYRO_MODELS):
        return False
    stored = store.load(folder, engine, model)
    if engine == OURS or options.rerun or stored is None or stored["failure"]:
        return True
    cap_is_raised = stored["cap"] > 0 and (options.cap == 0 or options.cap > stored["cap"])
    return stored["seeds"] < options.seeds or cap_is_raised


def main() -> None:
    options = parse_options()
    processes.limit_cores(options.cores)
    folder = options.output / f"{options.cores}-cores"
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        runner = Runner(
            options.seeds, options.cores, options.cap, options.peers, folder / "logs", Path(scratch)
        )
        for model in options.models:
            due = [engine for engine in MODULES if is_due(engine, model, folder, options)]
            for _, engines in itertools.groupby(due, key=MODULES.get):
                for engine, result in runner.run(list(engines), model):
                    store.save(folder, engine, model, result)
                    failed |= bool(result["failure"])
                    seconds = ", ".join(
                        f"{run['sampling_seconds']:.3g} s" for run in result["runs"]
                    )
                    print(f"{model}, {engine}: {result['failure'] or seconds}", file=sys.stderr)

    results = {
        model: {e: stored for e in MODULES if (stored := store.load(folder, e, model))}
        for model in posteriors.NAMES
    }
    text = report.render({model: row for model, row in results.items() if row}, options.cores)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "report.md").write_text(text, encoding="utf-8")
    print(text)
    sys.exit(failed)


if __name__ == "__main__":
    main()
