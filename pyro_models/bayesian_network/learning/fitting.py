"""From data and a prior to the posterior: in closed form, or by chains that run until they mix."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from inference.options import check_count
from pyro_models.bayesian_network.evidence import MISSING, encode, variable_numbers
from pyro_models.bayesian_network.layout import Layout
from pyro_models.bayesian_network.learning.gaps import Gaps, split
from pyro_models.bayesian_network.learning.gibbs import Chain
from pyro_models.bayesian_network.learning.hidden import Hidden
from pyro_models.bayesian_network.learning.posterior import Posterior, mixture_draws, open_widths
from pyro_models.bayesian_network.variables import NetworkError

if TYPE_CHECKING:
    from pyro_models.bayesian_network.network import BayesianNetwork

CHAINS = 4
DRAWS = 250  # kept from each chain, however long it runs
WARMUP = 50
# The worst entry's mean is then known to about a tenth of its posterior sd.
MIXED_RHAT, MIXED_EFFECTIVE_DRAWS = 1.05, 100
REFUSED_RHAT = 1.2
MAX_OPEN_ENTRIES = 1_000_000  # 4 GB of kept counts


def fit(
    network: "BayesianNetwork", data: Any, prior: Any, max_sweeps: int | None, seed: int | None
) -> Posterior:
    if not hasattr(data, "columns"):
        raise TypeError(f"data must be a pandas table of cases; got {type(data).__name__}.")
    if max_sweeps is not None:
        max_sweeps = check_count("max_sweeps", max_sweeps, DRAWS)
    layout, arrays = network.layout, network.layout.arrays
    alpha, cases = _flat_prior(network, prior), encode(layout, data)
    seen = np.zeros(len(network), bool)
    seen[cases.columns] = (cases.codes != MISSING).any(0)
    if not seen.any():
        raise NetworkError("The data has no observed cell to learn from. Check how it was read.")
    counts, is_open, gaps = split(arrays, cases)
    known, entries = alpha + counts, np.flatnonzero(is_open.repeat(np.diff(arrays.table_starts)))
    if not len(entries):
        return Posterior(network, known, entries, np.zeros((1, 0), np.int32))
    if len(entries) > MAX_OPEN_ENTRIES:
        raise NetworkError(
            f"Missing cells touch {len(entries):,} table entries, and the limit is "
            f"{MAX_OPEN_ENTRIES:,}. Merge states, or remove arcs into the largest tables."
        )
    rng, widths = np.random.default_rng(seed), open_widths(arrays, entries)
    chains = [Chain(arrays, gaps, known, entries, widths, rng) for _ in range(CHAINS)]
    hidden = [Hidden(layout, int(v), entries, alpha) for v in np.flatnonzero(is_open & ~seen)]
    kept, rhat, effective, sweeps = _run(chains, hidden, max_sweeps or _patience(gaps, entries))
    posterior = Posterior(network, known, entries, kept, float(rhat.max()), float(effective.min()))
    problems = [problem for variable in hidden for problem in variable.problems(kept, posterior)]
    if not _has_mixed(rhat, effective):
        problems.insert(0, _mixing_problem(layout, entries, rhat, effective, sweeps))
        if rhat.max() > REFUSED_RHAT:
            raise NetworkError(" ".join(problems))
    for problem in problems:
        from inference import ConvergenceWarning

        warnings.warn(problem, ConvergenceWarning, stacklevel=3)
    posterior.problems = tuple(problems)
    return posterior


def _flat_prior(network: "BayesianNetwork", prior: Any) -> np.ndarray:
    layout, starts = network.layout, network.layout.arrays.table_starts
    by_name = prior if isinstance(prior, Mapping) else dict.fromkeys(network, prior)
    flat = np.ones(starts[-1])
    for v, value in zip(variable_numbers(layout, list(by_name)), by_name.values(), strict=True):
        name = layout.names[v]
        shape = network[name].table.shape
        if hasattr(value, "items"):
            raise NetworkError(
                f"The prior of {name!r} has labels, but counts go by position. Give a list or an "
                f"array, in the order of its states: {network[name].states!s:.200}."
            )
        try:
            values = np.broadcast_to(np.asarray(value, float), shape)
        except (TypeError, ValueError):
            raise NetworkError(
                f"The prior of {name!r} must be a number, or an array that broadcasts to its "
                f"table's shape, {shape}; got {value!r:.60}."
            ) from None
        if not (np.isfinite(values) & (values > 0)).all():
            raise NetworkError(
                f"The prior of {name!r} must be positive and finite. For next to no prior weight, "
                "give a small number such as 1e-6."
            )
        flat[starts[v] : starts[v + 1]] = values.ravel()
    return flat


def _patience(gaps: Gaps, entries: np.ndarray) -> int:
    """How many sweeps to allow: 8,000, or more if they are so cheap as to take only seconds."""
    numbers_drawn = np.clip(gaps.copies, 1, 16).sum() + len(entries)
    return int(np.clip(10**8 // numbers_drawn, 8000, 512_000))


def _run(
    chains: list[Chain], hidden: list[Hidden], max_sweeps: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Double the run until it mixes: counts ``(draws, entries)``, R-hat, ESS and its length."""
    for chain in chains:
        chain.run(1, WARMUP)
    thinning, sweeps = 1, DRAWS
    runs = np.stack([chain.run(DRAWS, thinning) for chain in chains])
    while True:
        counts = runs.reshape(CHAINS * DRAWS, -1)
        for variable in hidden * 2:  # the labels of one can obscure those of its neighbour
            if variable.is_symmetric:
                variable.align(counts)
        rhat, effective = _diagnose(chains[0], counts)
        if _has_mixed(rhat, effective) or 2 * sweeps > max_sweeps:
            return counts, rhat, effective, sweeps
        # The first fifth so far joins the warm-up.
        older = runs[:, DRAWS // 5 :: 2].copy()
        thinning, sweeps = 2 * thinning, 2 * sweeps
        for run, chain, old in zip(runs, chains, older, strict=True):
            run[:] = np.concatenate([old, chain.run(DRAWS - len(old), thinning)])


def _diagnose(chain: Chain, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """R-hat and ESS of each open entry, from a draw of the tables for each completion."""
    from inference.mcmc.convergence import rhat_and_ess

    parts = mixture_draws(chain.known[chain.open_entries], counts, chain.widths, 1, chain.rng)
    results = [rhat_and_ess(draws.reshape(CHAINS, DRAWS, -1)) for _, draws in parts]
    rhat, effective = np.concatenate(results, axis=1)
    return np.nan_to_num(rhat, nan=1.0), np.nan_to_num(effective, nan=len(counts))


def _has_mixed(rhat: np.ndarray, effective: np.ndarray) -> bool:
    return bool(rhat.max() <= MIXED_RHAT and effective.min() >= MIXED_EFFECTIVE_DRAWS)


def _mixing_problem(
    layout: Layout, entries: np.ndarray, rhat: np.ndarray, effective: np.ndarray, sweeps: int
) -> str:
    worst = entries[rhat.argmax() if rhat.max() > MIXED_RHAT else effective.argmin()]
    name = layout.names[np.searchsorted(layout.arrays.table_starts, worst, side="right") - 1]
    return (
        f"The chains have not mixed in {sweeps:,} sweeps, least of all for the table of {name!r} "
        f"(R-hat {rhat.max():.2f}, {effective.min():.0f} effective draws). Raise max_sweeps; if "
        "that does not help, the data allows several answers, so give a firmer prior."
    )
