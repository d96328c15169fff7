"""The posterior of a network's tables."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import betaincinv

from inference.options import check_count
from pyro_models.bayesian_network.layout import Arrays
from pyro_models.bayesian_network.learning.gibbs import dirichlet

if TYPE_CHECKING:
    from pyro_models.bayesian_network.network import BayesianNetwork

_DRAWS_FOR_QUANTILES = 4000
_ROWS_AT_ONCE = 64


class Posterior:
    """An equal mixture of Dirichlet distributions, one for each completion of the data.

    Every array has the shape of its variable's table.

    Attributes:
        network: The network with the posterior means as its tables.
        sd: ``{variable: posterior standard deviations}``.
        exact: Whether the posterior is a single Dirichlet for each row, with no Monte Carlo error.
        rhat, effective_draws: The worst over all table entries; None if ``exact``.
        problems: A sentence for each reason for doubt. Each was also given as a warning.
    """

    def __init__(
        self,
        network: "BayesianNetwork",
        known: np.ndarray,
        open_entries: np.ndarray,
        counts: np.ndarray,
        rhat: float | None = None,
        effective_draws: float | None = None,
    ) -> None:
        """``counts`` are ``(completions, open entries)``, to add to the flat ``known``."""
        self.rhat, self.effective_draws = rhat, effective_draws
        self.problems: tuple[str, ...] = ()
        self.exact = not len(open_entries)
        self._known, self._open, self._counts = known, open_entries, counts
        self._layout, self._widths = network.layout, row_widths(network.layout.arrays)
        mean, variance = _moments(known, self._widths)
        if not self.exact:
            mean[open_entries], variance[open_entries] = self._mixture_moments()
        self.network = _with_tables(network, self._by_variable(mean))
        self.sd = self._by_variable(np.sqrt(variance))

    def interval(self, mass: float = 0.95) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """``{variable: (lower, upper)}``: each entry's central credible interval."""
        if not 0 < mass < 1:
            raise ValueError(f"mass must lie between 0 and 1, such as 0.95; got {mass!r}.")
        levels = np.array([1 - mass, 1 + mass]) / 2
        rest = _row_totals(self._known, self._widths) - self._known
        bounds = np.where(rest > 0, betaincinv(self._known, rest, levels[:, None]), 1.0)
        rng, widths = np.random.default_rng(0), open_widths(self._layout.arrays, self._open)
        repeats = -(-_DRAWS_FOR_QUANTILES // len(self._counts))
        for part, draws in mixture_draws(
            self._known[self._open], self._counts, widths, repeats, rng
        ):
            bounds[:, self._open[part]] = np.quantile(draws, levels, axis=0)
        return {name: (both[0], both[1]) for name, both in self._by_variable(bounds).items()}

    def tables(self, n: int, seed: int | None = None) -> dict[str, np.ndarray]:
        """``n`` joint posterior draws of all tables, ``{variable: (n, *table shape)}``."""
        n = check_count("n", n)
        rng = np.random.default_rng(seed)
        draws, alpha = np.empty((n, len(self._known))), self._known.copy()
        for draw, completion in enumerate(np.resize(rng.permutation(len(self._counts)), n)):
            alpha[self._open] = self._known[self._open] + self._counts[completion]
            draws[draw] = dirichlet(alpha, self._widths, rng)
        return self._by_variable(draws)

    def networks(self, n: int, seed: int | None = None) -> list["BayesianNetwork"]:
        """``n`` networks drawn from the posterior. Ask each the same query for its uncertainty."""
        tables = self.tables(n, seed)
        return [
            _with_tables(self.network, {name: draws[i] for name, draws in tables.items()})
            for i in range(n)
        ]

    def _mixture_moments(self) -> tuple[np.ndarray, np.ndarray]:
        widths, known = open_widths(self._layout.arrays, self._open), self._known[self._open]
        origin = _moments(known + self._counts[0], widths)[0]  # keeps the squares small
        sums = np.zeros((2, len(known)))
        for counts in self._counts:
            mean, variance = _moments(known + counts, widths)
            sums += mean - origin, variance + (mean - origin) ** 2
        shift, square = sums / len(self._counts)
        return origin + shift, square - shift**2

    def _by_variable(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        arrays, tables = self._layout.arrays, {}
        for v in self._layout.declared:
            family = arrays.families[arrays.family_starts[v] : arrays.family_starts[v + 1]]
            table = flat[..., arrays.table_starts[v] : arrays.table_starts[v + 1]]
            tables[self._layout.names[v]] = table.reshape(*flat.shape[:-1], *arrays.sizes[family])
        return tables

    def __repr__(self) -> str:
        method = "exact" if self.exact else f"{self.effective_draws:.0f} effective draws"
        return f"Posterior({self.network!r}, {method})"


def mixture_draws(
    known: np.ndarray,
    counts: np.ndarray,
    widths: np.ndarray,
    repeats: int,
    rng: np.random.Generator,
) -> Iterator[tuple[slice, np.ndarray]]:
    """A few rows' entries at a time, with ``repeats`` draws of them for each completion."""
    starts = np.cumsum([0, *widths])
    for row in range(0, len(widths), _ROWS_AT_ONCE):
        some = widths[row : row + _ROWS_AT_ONCE]
        part = slice(starts[row], starts[row + len(some)])
        alpha = np.tile(known[part] + counts[:, part], (repeats, 1))
        yield part, dirichlet(alpha.ravel(), np.tile(some, len(alpha)), rng).reshape(alpha.shape)


def row_widths(arrays: Arrays) -> np.ndarray:
    """The length of every row of the flat tables."""
    return np.repeat(arrays.sizes, np.diff(arrays.table_starts) // arrays.sizes)


def open_widths(arrays: Arrays, open_entries: np.ndarray) -> np.ndarray:
    """The lengths of the rows that ``open_entries`` make up."""
    widths = row_widths(arrays)
    return widths[np.isin(widths.cumsum() - widths, open_entries)]


def _row_totals(alpha: np.ndarray, widths: np.ndarray) -> np.ndarray:
    return np.repeat(np.add.reduceat(alpha, widths.cumsum() - widths), widths)


def _moments(alpha: np.ndarray, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    totals = _row_totals(alpha, widths)
    mean = alpha / totals
    return mean, mean * (1 - mean) / (totals + 1)


def _with_tables(network: "BayesianNetwork", tables: dict[str, np.ndarray]) -> "BayesianNetwork":
    variables = [replace(network[name], table=tables[name]) for name in network]
    return type(network)(variables, network.name, network.properties)
