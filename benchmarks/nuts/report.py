"""Turn stored results into Markdown tables, with ratios and targets."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from benchmarks.engines import DENSE_METRIC_MODELS, FULL_PLAN, TARGET_ACCEPT, Plan
from benchmarks.nuts.plans import MODULES, OURS, PEERS, PYRO, PYRO_MODELS, time_scale
from benchmarks.nuts.store import Result
from benchmarks.posteriors import NAMES

FULL_DRAWS = FULL_PLAN.chains * FULL_PLAN.iterations

METHOD = f"""\
Each run is {FULL_PLAN.chains} chains of {FULL_PLAN.iterations:,} warm-up iterations and as many \
draws, in float64, at target acceptance {TARGET_ACCEPT}, on {{cores}} cores. All engines use the \
same parameterisation, and no model's data is collapsed by hand. NumPyro and Stan use a dense \
metric on {", ".join(DENSE_METRIC_MODELS)}. ESS is ArviZ's, over the \
reference's parameters. Sampling time includes warm-up and leaves out compilation. The \
fresh-process time is that of the first seed, from launch to an ArviZ result, with disk caches as \
a run on one other model left them.

A run marked * was shortened and has one seed. Its time is scaled to the full run as if chains \
shared the cores perfectly. \
Chains with fewer iterations adapt badly, so they are credited with the best ESS per \
draw of any full-length peer on that model, where that beats their own. A run marked ! missed the \
reference."""


class Score(NamedTuple):
    """One engine on one model, scaled to the full plan."""

    ess_per_second: float
    fresh_seconds: float
    marks: str


Scores = dict[str, Score]


def score_model(results: dict[str, Result], cores: int) -> Scores:
    """Each engine's median rate over its seeds, and its fresh-process time."""
    runs_by_engine = {engine: r["runs"] for engine, r in results.items() if r["runs"]}
    credit = max(
        (
            statistics.median(run["ess"] for run in runs)
            for engine, runs in runs_by_engine.items()
            if engine in PEERS and Plan(*runs[0]["plan"]) == FULL_PLAN
        ),
        default=0.0,
    )
    scores = {}
    for engine, runs in runs_by_engine.items():
        first, plan = runs[0], Plan(*runs[0]["plan"])
        scale, shortened = time_scale(plan, cores), plan != FULL_PLAN
        sizes = [run["ess"] * FULL_DRAWS / (plan.chains * plan.iterations) for run in runs]
        floor = credit if plan.iterations < FULL_PLAN.iterations else 0.0
        rates = [
            max(size, floor) / (run["sampling_seconds"] * scale)
            for size, run in zip(sizes, runs, strict=True)
        ]
        fresh = first["setup_seconds"] + first["call_seconds"]
        fresh += first["sampling_seconds"] * (scale - 1)
        marks = "*" * shortened + "!" * any(run["error"] > 1 for run in runs)
        scores[engine] = Score(statistics.median(rates), fresh, marks)
    return scores


def speed_ratio(scores: Scores, rivals: Sequence[str]) -> float | None:
    """Our ESS per second over that of the best of ``rivals``."""
    best = max((scores[r].ess_per_second for r in rivals if r in scores), default=0.0)
    return scores[OURS].ess_per_second / best if best and OURS in scores else None


def fresh_ratio(scores: Scores) -> float | None:
    """The quickest peer's fresh-process time over ours."""
    times = [scores[peer].fresh_seconds for peer in PEERS if peer in scores]
    return min(times) / scores[OURS].fresh_seconds if times and OURS in scores else None


def render(results: dict[str, dict[str, Result]], cores: int) -> str:
    """The report on ``results[model][engine]``."""
    scores = {model: score_model(by_engine, cores) for model, by_engine in results.items()}
    over_peers = {model: speed_ratio(row, PEERS) for model, row in scores.items()}
    over_pyro = {model: speed_ratio(row, [PYRO]) for model, row in scores.items()}
    fresh = {model: fresh_ratio(row) for model, row in scores.items()}

    def cells(model: str, engines: Iterable[str], field: str) -> list[str]:
        row = scores[model]
        return [
            _number(getattr(row[e], field)) + row[e].marks if e in row else "-" for e in engines
        ]

    speed_rows = [
        [m, *cells(m, MODULES, "ess_per_second"), _number(over_peers[m]), _number(over_pyro[m])]
        for m in scores
    ]
    fresh_rows = [
        [m, *cells(m, (OURS, *PEERS), "fresh_seconds"), _number(fresh[m])] for m in scores
    ]

    def target(
        label: str,
        ratios: dict[str, float | None],
        summary: Callable[[list[float]], float],
        least: float,
        models: Sequence[str] = NAMES,
        rivals: Sequence[str] = PEERS,
    ) -> list[str]:
        values = [ratio for model in models if (ratio := ratios.get(model)) is not None]
        value = (summary(values) if all(values) else 0.0) if values else None
        verdict = "met" if value is not None and value >= least else "missed"
        if not all(e in scores.get(model, {}) for model in models for e in (OURS, *rivals)):
            verdict = "incomplete"
        elif any("!" in scores[model][OURS].marks for model in models):
            verdict += ", but ours missed a reference"
        return [label, _number(value), f"{len(values)} of {len(models)}", f"≥ {least}", verdict]

    mean = statistics.geometric_mean
    targets = [
        target("ESS/s over the best peer, geometric mean", over_peers, mean, 4),
        target("ESS/s over the best peer, least", over_peers, min, 1.2),
        target("Fresh process, speed-up over the best peer, geometric mean", fresh, mean, 2),
        target("ESS/s over Pyro, geometric mean", over_pyro, mean, 100, PYRO_MODELS, [PYRO]),
        *_first_run(results),
    ]
    sections = [
        "# NUTS benchmark",
        METHOD.format(cores=cores),
        "## Least bulk ESS per second of sampling, median over seeds",
        _table(["Model", *MODULES, "Over best peer", "Over Pyro"], speed_rows),
        "## Seconds from a fresh process to the draws in ArviZ",
        _table(["Model", OURS, *PEERS, "Speed-up over best peer"], fresh_rows),
        "## Targets",
        _table(["Measure", "Value", "Models", "Target", "Verdict"], targets),
        "## Shortened runs, misses and failures",
        "\n".join(_notes(results)) or "None.",
        f"Versions: {_versions(results)}.",
    ]
    return "\n\n".join(sections) + "\n"


def _first_run(results: dict[str, dict[str, Result]]) -> list[list[str]]:
    times = [row[OURS]["first_run_seconds"] for row in results.values() if OURS in row]
    slowest = max(filter(None, times), default=None)
    if slowest is None:
        return []
    label = "Seconds for the first run after install (empty Numba cache)"
    return [[label, _number(slowest), "-", "< 20", "met" if slowest < 20 else "missed"]]


def _notes(results: dict[str, dict[str, Result]]) -> Iterable[str]:
    for model, row in results.items():
        for engine, result in row.items():
            runs = result["runs"]
            notes = [result["failure"], *dict.fromkeys(run["remark"] for run in runs)]
            if runs and (plan := Plan(*runs[0]["plan"])) != FULL_PLAN:
                notes.append(f"{plan.chains} x ({plan.iterations} + {plan.iterations}) iterations")
            if runs and len(runs) < result["seeds"]:
                notes.append(f"{len(runs)} of {result['seeds']} seeds (cap {result['cap']} s)")
            notes += [f"seed {run['seed']}: {run['worst']}" for run in runs if run["error"] > 1]
            if any(notes):
                yield f"- {model}, {engine}: " + "; ".join(filter(None, notes))


def _versions(results: dict[str, dict[str, Result]]) -> str:
    runs = [run for row in results.values() for result in row.values() for run in result["runs"]]
    return ", ".join(sorted({" ".join(pair) for run in runs for pair in run["versions"].items()}))


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)
