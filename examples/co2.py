"""Forecast a seasonal series, by default CO2 at Mauna Loa, with an exact Gaussian process."""

from pathlib import Path

import files
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import report
import torch
from gpytorch import kernels, means

from pyro_models import layers

# Monthly means by Pieter Tans (NOAA) and Ralph Keeling (Scripps), from datasets/co2-ppm.
MAUNA_LOA = Path(__file__).resolve().parents[2] / "shared" / "data" / "co2" / "co2-mm-mlo.csv"
MIN_ROWS, MAX_ROWS = 20, 3000


def read_mauna_loa() -> tuple[np.ndarray, np.ndarray]:
    if not MAUNA_LOA.exists():
        raise ValueError(
            "../shared/data/co2/co2-mm-mlo.csv is absent. Pass a CSV file with a header, a column "
            "of times (numbers, or dates such as 2024-03-31) and a column of values: "
            "python examples/co2.py series.csv --time date --value sales"
        )
    # Its header names fewer columns than its rows have, so they are read by position.
    return np.loadtxt(MAUNA_LOA, delimiter=",", skiprows=1, usecols=(1, 2), unpack=True)


def read_times(table: pd.DataFrame, name: str) -> np.ndarray:
    """Numbers as they are, and ISO dates as decimal years."""
    cells = files.column(table, name)
    if not cells.str.match(r"\d{4}-\d").any():
        return files.numbers(table, name, "Write dates as 2024-03-31")
    dates = pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True)
    files.refuse_cells(cells, dates.isna(), "is not a date such as 2024-03-31")
    return 1970 + ((dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=365.2425)).to_numpy()


def build(span: float, period: float) -> layers.GaussianProcess:
    """Trend, irregularities and a drifting season (Rasmussen and Williams 2006, section 5.4.3).

    Times are in units of ``span``, and values are standardised.
    """

    def scaled(kernel: kernels.Kernel, variance: float) -> kernels.Kernel:
        return kernels.ScaleKernel(kernel).initialize(outputscale=variance)

    kernel = scaled(kernels.RBFKernel().initialize(lengthscale=1.0), 1.0)
    kernel += scaled(kernels.MaternKernel(1.5).initialize(lengthscale=0.03), 0.01)
    if period:
        season = kernels.PeriodicKernel().initialize(period_length=period / span, lengthscale=1.0)
        season.raw_period_length.requires_grad_(False)
        kernel += scaled(season * kernels.RBFKernel().initialize(lengthscale=1.0), 0.05)
    return layers.GaussianProcess(1, mean=means.ConstantMean(), kernel=kernel, noise=0.01).double()


def main(arguments: list[str] | None = None) -> None:
    parser = report.parser(__doc__, "a CSV file, one time a row (default: Mauna Loa in ../shared)")
    parser.add_argument("--time", default="time", help="column of numbers or ISO dates")
    parser.add_argument("--value", default="value", help="column of measurements")
    parser.add_argument(
        "--period", type=float, default=1.0, help="of the season, in years for dates; 0 for none"
    )
    parser.add_argument("--horizon", type=float, help="time to forecast (default: a quarter more)")
    parser.add_argument("--steps", type=int, default=40, help="most iterations of L-BFGS")
    options = parser.parse_args(arguments)
    if options.data is None or options.data.resolve() == MAUNA_LOA:
        (time, value), options.time, options.value = read_mauna_loa(), "year", "CO2 (ppm)"
    else:
        table = files.read_table(options.data)
        time, value = read_times(table, options.time), files.numbers(table, options.value)
    order = time.argsort()
    time, value = time[order], value[order]
    seen = len(time) - len(time) // 10
    if not MIN_ROWS <= len(time) <= MAX_ROWS or np.ptp(time[:seen]) * np.ptp(value[:seen]) == 0:
        raise ValueError(
            f"The series needs {MIN_ROWS} to {MAX_ROWS:,} rows, with times and values that vary; "
            f"it has {len(time):,}. Average a longer one over wider intervals."
        )
    span, centre, spread = np.ptp(time), value[:seen].mean(), value[:seen].std()
    horizon = span / 4 if options.horizon is None else options.horizon
    if not horizon > 0 or not options.period >= 0:
        raise ValueError("--horizon must be above zero, and --period zero or more.")
    spacing = np.median(np.diff(np.unique(time)))
    if 0 < options.period < 2 * spacing:
        raise ValueError(
            f"Rows {spacing:g} apart cannot show a season of length {options.period:g}. Pass "
            "--period with its length in the units of the time column, or --period 0 for none."
        )

    x, y = (time - time[0]) / span, (value - centre) / spread
    gp = build(span, options.period).fit(x[:seen], y[:seen], options.steps)

    @torch.no_grad()
    def forecast(times: np.ndarray) -> pd.DataFrame:
        normal = gp.predict((times - time[0]) / span, noise=True)
        mean = centre + spread * normal.mean[:, 0].numpy()
        margin = 1.96 * spread * normal.stddev[:, 0].numpy()
        return pd.DataFrame(
            {"time": times, "mean": mean, "low": mean - margin, "high": mean + margin}
        )

    check, held = forecast(time[seen:]), value[seen:]
    error = np.sqrt(np.mean((check["mean"] - held) ** 2))
    inside = np.mean((check.low <= held) & (held <= check.high))
    print(f"Last {len(held)} rows, held out: RMSE {error:.3g}, {inside:.0%} in the 95% interval")
    gp.condition(x, y)
    future = forecast(time[-1] + np.linspace(0, horizon, 401)[1:])

    figure, axes = plt.subplots(1, 2, figsize=(12, 4), layout="constrained")
    panels = (future, 0, "Forecast"), (check, 2 * seen - len(time), "Check on held-out rows")
    for axis, (frame, first, title) in zip(axes, panels, strict=True):
        axis.plot(time[first:], value[first:], "k.", markersize=2, label="data")
        axis.plot(frame.time, frame["mean"], linewidth=0.8, label="mean")
        axis.fill_between(frame.time, frame.low, frame.high, alpha=0.3, label="95% interval")
        axis.set(title=title, xlabel=options.time, ylabel=options.value)
    axes[0].legend()
    report.save(figure, options.output / "forecast.png")
    future.to_csv(options.output / "forecast.csv", index=False)
    print(f"Saved {options.output / 'forecast.csv'}")


if __name__ == "__main__":
    report.run(main)
