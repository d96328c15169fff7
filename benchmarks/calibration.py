"""Simulation-based calibration of ``inference.sample`` (Talts and others, arXiv 1804.06788).

Draw parameters from the prior and data from them, then sample the posterior. If the sampler is
right, the true value's rank among the draws is uniform. The log-likelihood is ranked too: the
parameters alone would pass with a sampler that ignored the data.
"""

import argparse
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from matplotlib.figure import Figure
from scipy import stats
from torch import Tensor
from tqdm import trange

import inference
from benchmarks import processes
from benchmarks.posteriors.references import columns

RANKED_DRAWS = 99  # so ranks run from 0 to 99
THINNING = 10
BINS = 10
FALSE_ALARM_RATE = 0.01

Ranks = dict[str, list[int]]


def logistic_regression(y: Tensor | None = None) -> None:
    """Correlated weights: the covariates are powers of one variable."""
    x = torch.linspace(0, 2, 60)[:, None] ** torch.arange(3)
    weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=y)


def hierarchical(y: Tensor | None = None) -> None:
    """Non-centred group effects, a gather and two positive scales."""
    group = torch.arange(12) % 3
    mean = pyro.sample("mean", dist.Normal(0.0, 2.0))
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    noise = pyro.sample("noise", dist.LogNormal(0.5, 0.3))
    with pyro.plate("group", 3):
        offset = pyro.sample("offset", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(group)):
        pyro.sample("y", dist.Normal(mean + spread * offset[group], noise), obs=y)


def constrained_counts(y: Tensor | None = None) -> None:
    """A simplex, and a bound that another latent sets."""
    limit = pyro.sample("limit", dist.Uniform(5.0, 40.0))
    rate = pyro.sample("rate", dist.Uniform(1.0, limit))
    shares = pyro.sample("shares", dist.Dirichlet(torch.full([3], 2.0)))
    with pyro.plate("data", 3):
        pyro.sample("y", dist.Poisson(rate * shares), obs=y)


MODELS = {m.__name__: m for m in (logistic_regression, hierarchical, constrained_counts)}


def simulate_ranks(model: Callable[..., None], seed: int) -> tuple[dict[str, int], int]:
    """One simulation's rank for each quantity, and its number of divergences."""
    pyro.set_rng_seed(seed)
    trace: Any = pyro.poutine.util.prune_subsample_sites(pyro.poutine.trace(model).get_trace())
    truth = {name: trace.nodes[name]["value"] for name in trace.stochastic_nodes}
    y = truth.pop("y")
    truth["log-likelihood"] = trace.nodes["y"]["fn"].log_prob(y).sum()
    with warnings.catch_warnings():
        # Dropping or repeating the runs that warn would bias the ranks.
        warnings.simplefilter("ignore")
        result = inference.sample(
            model, y, draws=RANKED_DRAWS * THINNING, chains=1, seed=seed, progress=False
        )
    log_likelihood = result.log_likelihood["y"].to_numpy().sum(-1)
    draws = columns({**result.posterior.data_vars, "log-likelihood": log_likelihood}, list(truth))
    values = columns({name: value[None, None].numpy() for name, value in truth.items()}, [*truth])
    ranks = {label: int((draws[label][:, ::THINNING] < values[label]).sum()) for label in draws}
    return ranks, int(result.sample_stats["diverging"].sum())


def bin_counts(ranks: list[int]) -> np.ndarray:
    return np.histogram(ranks, BINS, range=(0, RANKED_DRAWS + 1))[0]


def uniformity(ranks: list[int]) -> float:
    """The p-value of Pearson's chi-squared test that the ranks are uniform."""
    return float(stats.chisquare(bin_counts(ranks)).pvalue)


def plot_ranks(ranks: dict[str, Ranks], simulations: int) -> Figure:
    """A row of histograms for each model, over the band that holds 99% of uniform counts."""
    width = max(map(len, ranks.values()))
    figure = Figure(figsize=(2 * width, 2.3 * len(ranks)), layout="constrained")
    grid = figure.subplots(len(ranks), width, sharey=True, squeeze=False)
    edges = np.linspace(0, RANKED_DRAWS + 1, BINS + 1)
    for row, (model, by_label) in zip(grid, ranks.items(), strict=True):
        row[0].set_ylabel(model)
        for axes, (label, values) in zip(row, by_label.items(), strict=False):
            axes.axhspan(*stats.binom.interval(0.99, simulations, 1 / BINS), color="0.88")
            axes.stairs(bin_counts(values), edges, fill=True, alpha=0.7)
            axes.set_title(f"{label}\np = {uniformity(values):.2g}", fontsize=10)
            axes.margins(x=0)
        for axes in row[len(by_label) :]:
            axes.set_axis_off()
    figure.supxlabel(f"Rank of the true value among {RANKED_DRAWS} draws (grey: 99% band)")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--simulations", type=int, default=300)
    parser.add_argument("--output", type=Path, default=processes.OUTPUT / "calibration")
    options = parser.parse_args()
    if options.simulations < 5 * BINS:
        parser.error(f"the chi-squared test needs at least {5 * BINS} simulations")
    torch.set_default_dtype(torch.float64)

    ranks: dict[str, Ranks] = {name: defaultdict(list) for name in options.models}
    diverged = dict.fromkeys(options.models, 0)
    for name in options.models:
        for seed in trange(options.simulations, desc=name, disable=None):
            found, divergences = simulate_ranks(MODELS[name], seed)
            diverged[name] += divergences > 0
            for label, rank in found.items():
                ranks[name][label].append(rank)

    threshold = FALSE_ALARM_RATE / sum(map(len, ranks.values()))
    least = {name: min(map(uniformity, by_label.values())) for name, by_label in ranks.items()}
    lines = [
        f"{options.simulations} simulations a model. A model fails if a chi-squared test on "
        f"{BINS} bins of ranks gives p < {threshold:.1e} ({FALSE_ALARM_RATE} over all quantities).",
        "",
        "| Model | Quantities | Runs with divergences | Least p | Verdict |",
        "| --- | ---: | ---: | ---: | --- |",
        *(
            f"| {name} | {len(ranks[name])} | {diverged[name]} | {p:.2g} "
            f"| {'pass' if p >= threshold else 'fail'} |"
            for name, p in least.items()
        ),
    ]
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "report.md").write_text("\n".join(lines) + "\n")
    plot_ranks(ranks, options.simulations).savefig(options.output / "ranks.png", dpi=110)
    print(*lines, f"\nRank plot: {options.output / 'ranks.png'}", sep="\n")
    sys.exit(min(least.values()) < threshold)


if __name__ == "__main__":
    main()
