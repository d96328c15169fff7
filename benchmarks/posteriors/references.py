"""Reference moments of the posteriors, and the check of a sampler's draws against them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.posteriors.data import read_file

COMPUTED_DIRECTORY = Path(__file__).parent / "computed_references"
FORMAT_VERSION = 1
# posteriordb thins its 10,000 reference draws until they are close to independent.
POSTERIORDB_DRAWS = 10_000
# The chance that a correct sampler fails the check of one whole posterior.
FALSE_ALARM_RATE = 1e-3

Reference = dict[str, dict[str, float]]


class Moments(NamedTuple):
    """Estimates with their Monte Carlo errors, one entry a parameter."""

    mean: np.ndarray
    sd: np.ndarray
    mcse_mean: np.ndarray
    mcse_sd: np.ndarray


class Agreement(NamedTuple):
    """The worst moment's error as a multiple of its tolerance, and that moment in words."""

    error: float
    worst: str

    @property
    def matches(self) -> bool:
        return self.error <= 1


def load_reference(name: str) -> Reference:
    """Moments by parameter, named as in posteriordb: ``sigma``, ``beta[1]``, ``beta[2]``."""
    computed = COMPUTED_DIRECTORY / f"{name}.json"
    if not computed.exists():
        return read_file(name)["reference"]
    stored = json.loads(computed.read_text())
    if stored["format"] != FORMAT_VERSION:
        raise ValueError(f"{computed} has another format; rerun benchmarks.make_references")
    return stored["reference"]


def variables(reference: Reference) -> list[str]:
    """The names of the reference's variables, without indices."""
    return list(dict.fromkeys(label.partition("[")[0] for label in reference))


def columns(draws: Mapping[str, np.ndarray], names: list[str]) -> dict[str, np.ndarray]:
    """Split the named variables, each (chain, draw, ...), into labelled (chain, draw) arrays."""
    split = {}
    for name in names:
        values = np.asarray(draws[name])
        if values.ndim == 2:
            split[name] = values
        else:
            entries = np.moveaxis(values.reshape(*values.shape[:2], -1), -1, 0)
            split.update({f"{name}[{i}]": entry for i, entry in enumerate(entries, start=1)})
    return split


def tabulate(draws: Mapping[str, np.ndarray], reference: Reference) -> np.ndarray:
    """Draws of the reference's parameters in its order: (chain, draw, parameter)."""
    split = columns(draws, variables(reference))
    return np.stack([split[label] for label in reference], axis=-1)


def effective_sizes(table: np.ndarray, method: str = "bulk") -> np.ndarray:
    """ArviZ's effective sample size for each parameter of a (chain, draw, parameter) table."""
    import arviz
    import xarray

    dataset = xarray.Dataset({"table": (("chain", "draw", "parameter"), table)})
    return arviz.ess(dataset, method=method)["table"].to_numpy()


def moments(table: np.ndarray) -> Moments:
    """Means and sds of a (chain, draw, parameter) table; the sd's error is by the delta method."""
    mean, sd = table.mean(axis=(0, 1)), table.std(axis=(0, 1))
    squares = (table - mean) ** 2
    mcse_variance = squares.std(axis=(0, 1)) / np.sqrt(effective_sizes(squares, "mean"))
    return Moments(mean, sd, sd / np.sqrt(effective_sizes(table, "mean")), mcse_variance / (2 * sd))


def compare(table: np.ndarray, reference: Reference) -> Agreement:
    """Check every mean and sd against the reference, within both sides' Monte Carlo error.

    The tolerance is a Bonferroni-corrected quantile of Student's t, since a Monte Carlo error
    is itself an estimate, worth about one batch mean for every five effective draws.
    """
    from scipy import stats

    found, expected = moments(table), _reference_moments(reference, table)
    degrees = np.maximum((found.sd / found.mcse_mean) ** 2 / 5, 10)
    quantile = stats.t.isf(FALSE_ALARM_RATE / (4 * len(reference)), degrees)
    errors = np.stack(
        [
            abs(found.mean - expected.mean) / np.hypot(found.mcse_mean, expected.mcse_mean),
            abs(found.sd - expected.sd) / np.hypot(found.mcse_sd, expected.mcse_sd),
        ]
    )
    errors = np.nan_to_num(errors / quantile, nan=np.inf, posinf=np.inf)
    moment, index = np.unravel_index(errors.argmax(), errors.shape)
    return Agreement(
        float(errors.max()),
        f"{Moments._fields[moment]} of {list(reference)[index]} is {found[moment][index]:.4g}, "
        f"reference {expected[moment][index]:.4g}",
    )


def _reference_moments(reference: Reference, table: np.ndarray) -> Moments:
    from scipy import stats

    def field(name: str) -> np.ndarray:
        return np.array([entry[name] for entry in reference.values()])

    mean, sd = field("mean"), field("sd")
    if "mcse_mean" in next(iter(reference.values())):
        return Moments(mean, sd, field("mcse_mean"), field("mcse_sd"))
    # posteriordb gives no fourth moments, so the error of its sd borrows those of the draws.
    kurtosis = stats.kurtosis(table.reshape(-1, len(reference)), fisher=False)
    mcse_mean = sd / np.sqrt(POSTERIORDB_DRAWS)
    return Moments(mean, sd, mcse_mean, mcse_mean * np.sqrt(kurtosis - 1) / 2)
