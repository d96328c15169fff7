"""Draw the README's chart from the stored results of `python -m benchmarks.nuts`."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import posteriors, processes
from benchmarks.nuts import report, store
from benchmarks.nuts.plans import MODULES, OURS

SERIES = {
    "pyro-models": ([OURS], "o", "#c2410c"),
    "NumPyro": (["numpyro"], "s", "#2563eb"),
    "nutpie": (["nutpie-diagonal", "nutpie-low-rank"], "^", "#059669"),
    "Stan": (["stan"], "D", "#6b7280"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("docs/images/nuts.png"))
    options = parser.parse_args()
    folder, scores = processes.OUTPUT / "nuts" / f"{options.cores}-cores", {}
    for model in posteriors.NAMES:
        results = {
            engine: found for engine in MODULES if (found := store.load(folder, engine, model))
        }
        scores[model] = report.score_model(results, options.cores)
    models = sorted(scores, key=lambda model: scores[model][OURS].ess_per_second)
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axis = figure.subplots()
    for label, (engines, marker, colour) in SERIES.items():
        rates = [max(scores[model][e].ess_per_second for e in engines) for model in models]
        axis.scatter(rates, models, label=label, marker=marker, color=colour, zorder=2)
    axis.set(xscale="log", xlabel="Effective draws a second (log scale; more is better)")
    axis.grid(color="0.9")
    axis.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(SERIES), frameon=False)
    figure.savefig(options.output, dpi=110)


if __name__ == "__main__":
    main()
