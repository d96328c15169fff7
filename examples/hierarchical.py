"""Estimate group means with partial pooling, by NUTS, and summarise them with ArviZ."""

from pathlib import Path

import arviz as az
import files
import matplotlib.pyplot as plt
import pandas as pd
import pyro
import pyro.distributions as dist
import report

import inference

# Coaching effects on test scores, from Rubin (1981), Estimation in Parallel Randomized Experiments.
EIGHT_SCHOOLS = Path(__file__).parent / "data" / "eight_schools.csv"


def model(group, groups, centre, spread, error, y):
    """``y ~ Normal(mean[group], error)``, with priors as wide as the data's ``spread``."""
    overall = pyro.sample("overall", dist.Normal(centre, 2.5 * spread))
    between = pyro.sample("between", dist.HalfNormal(spread))
    if error is None:
        error = pyro.sample("within", dist.HalfNormal(spread))
    with pyro.plate("group", groups):
        offset = pyro.sample("offset", dist.Normal(0.0, 1.0))
        mean = pyro.deterministic("mean", overall + between * offset, event_dim=0)
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(mean[group], error), obs=y)


def save_traces(posterior, names: list[str], path: Path) -> None:
    figure, axes = plt.subplots(len(names), 2, figsize=(10, 2.2 * len(names)), layout="constrained")
    for (density, trace), name in zip(axes, names, strict=True):
        draws = posterior[name].values.T
        density.hist(draws, bins=40, histtype="step", density=True)
        density.set(title=name, yticks=[])
        trace.plot(draws, linewidth=0.3)
        trace.set(title=f"{name}, by chain", xlabel="draw")
    report.save(figure, path)


def main(arguments: list[str] | None = None) -> None:
    parser = report.parser(__doc__, "a CSV file, one measurement a row (default: eight schools)")
    parser.add_argument("--group", default="group", help="column that names the group")
    parser.add_argument("--value", default="value", help="column of measurements")
    parser.add_argument("--error", help="column of known standard errors (default: estimated)")
    parser.add_argument("--draws", type=int, default=1000)
    options = parser.parse_args(arguments)
    if options.data is None:
        options.data = EIGHT_SCHOOLS
        options.group, options.value, options.error = "school", "effect", "error"

    table = files.read_table(options.data)
    labels, y = files.labels(table, options.group), files.numbers(table, options.value)
    group, names = pd.factorize(labels, sort=True)
    if len(names) < 2 or y.std() == 0:
        raise ValueError(f"{options.data} needs at least two groups, and values that differ.")
    error, spread = None, y.std()
    if options.error:
        error = files.numbers(table, options.error)
        files.refuse_cells(files.column(table, options.error), error <= 0, "is not above zero")
        spread = max(spread, error.mean())

    data = group, len(names), float(y.mean()), float(spread), error, y
    result = inference.sample(
        model,
        *data,
        draws=options.draws,
        target_accept=0.95,
        coords={"group": list(names)},
        seed=options.seed,
    )
    shared = [name for name in ("overall", "between", "within") if name in result.posterior]
    print(az.summary(result, var_names=[*shared, "mean"]).to_string())
    about = result.posterior.attrs
    print(f"Sampled in {about['sampling_time']:.2g} s on the {about['backend']} back end")
    save_traces(result.posterior, shared, options.output / "traces.png")


if __name__ == "__main__":
    report.run(main)
