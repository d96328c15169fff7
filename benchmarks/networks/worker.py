"""Time one library on the networks of a job file, and write its answers beside the times."""

import json
import resource
import statistics
import sys
import time
from pathlib import Path

import pandas as pd

from benchmarks.networks.engines import ENGINES

MEMORY_LIMIT = 12 * 2**30


def timed(work, *args):
    start = time.perf_counter()
    answer = work(*args)
    return time.perf_counter() - start, answer


def in_pieces(work, items, cap: float) -> tuple[float, list]:
    """Seconds for all items, scaled up from those that a slow library did within `cap`."""
    seconds, answers, done = 0.0, [], 0
    while done < len(items) and seconds < cap:
        piece = items[done : done + max(done, 2)]
        spent, answer = timed(work, piece)
        seconds, done = seconds + spent, done + len(piece)
        answers.append(answer)
    return seconds * len(items) / done, answers


def single(engine, case: dict, _: str, cap: float):
    runs: list = []
    for target, evidence in case["queries"]:
        if len(runs) < 3 or sum(seconds for seconds, _ in runs) < cap:
            runs.append(timed(engine.marginals, [target], evidence))
    marginals = [marginal for _, answer in runs for marginal in answer.values()]
    return statistics.fmean(seconds for seconds, _ in runs), marginals


def everything(engine, case: dict, name: str, cap: float):
    targets, evidence = case["unseen"], case["evidence"]
    if name in ("ours", "pyagrum-lazy"):  # these share the work between the targets
        seconds, answer = timed(engine.marginals, targets, evidence)
        return seconds, list(answer.values())
    seconds, answers = in_pieces(lambda part: engine.marginals(part, evidence), targets, cap)
    return seconds, [marginal for answer in answers for marginal in answer.values()]


def batch(engine, case: dict, name: str, cap: float):
    table, target = pd.DataFrame(case["rows"]), case["unseen"][0]
    if name == "ours":
        seconds, answer = timed(engine.batch, target, table)
        return seconds, answer.tolist()
    if timed(engine.batch, target, table[:4])[0] * len(table) / 4 < 4 * cap:
        return timed(engine.batch, target, table)
    seconds, answers = in_pieces(lambda part: engine.batch(target, part), table, cap)
    return seconds, [row for answer in answers for row in answer]


def measure(name: str, network: dict, cap: float) -> dict[str, list]:
    """For each task, the seconds and answers of each seed; None where the library failed."""
    seconds, engine = timed(ENGINES[name], network["path"])
    results: dict[str, list] = {"load": [(seconds, [])]}
    results["first"] = [(timed(engine.marginals, network["cases"][0]["unseen"][:1], {})[0], [])]
    for task in (single, everything, batch)[: 2 + hasattr(engine, "batch")]:
        for case in network["cases"]:
            try:
                result = task(engine, case, name, cap)
            except Exception as error:
                print(network["path"], task.__name__, repr(error), flush=True)
                result = None
            results.setdefault(task.__name__, []).append(result)
    return results


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    measure(job["engine"], job["warm-up"], job["cap"])
    results = {}
    for name, network in job["networks"].items():
        results[name] = measure(job["engine"], network, job["cap"])
        Path(job["output"]).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
