"""Variables that are never observed: naming their states, and whether data can pin them down."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from scipy.optimize import linear_sum_assignment

from pyro_models.bayesian_network.layout import Layout
from pyro_models.bayesian_network.learning.posterior import Posterior

_ROUNDS = 3
_SWITCHING_ALLOWED = 0.05
_DISTINCT_SDS = 2


class Hidden:
    """A variable that is never observed, though a descendant is.

    Swapping its states in every table leaves the likelihood as it is. Under a prior that treats
    them alike, the posterior means would so make them all the same.

    Args:
        open_entries: The table entries that the columns of the chains' counts stand for.
    """

    def __init__(self, layout: Layout, v: int, open_entries: np.ndarray, prior: np.ndarray) -> None:
        self.name, self.v, self.arrays = layout.names[v], v, layout.arrays
        self.families = list(self._families(open_entries))
        entries = np.concatenate([self._entries_by_state(f) for f in self.families], axis=1)
        self.columns = np.searchsorted(open_entries, entries)  # (states, entries with that state)
        self.given = self.arrays.tables[entries]
        self.is_symmetric = bool((prior[entries] == prior[entries[0]]).all())

    def align(self, counts: np.ndarray) -> None:
        """Relabel the states in each draw ``(draws, open entries)`` to match the others, in place.

        Stephens (2000), Dealing with label switching in mixture models. The common order is the
        one that the network's own tables agree with best.
        """
        ours = counts[:, self.columns]
        ours = np.take_along_axis(ours, _matching_orders(ours)[..., None], axis=1)
        agreement = np.log(self.given + 1e-6) @ ours.mean(0).T
        counts[:, self.columns] = ours[:, linear_sum_assignment(agreement, maximize=True)[1]]

    def problems(self, counts: np.ndarray, posterior: Posterior) -> Iterator[str]:
        sizes = self.arrays.sizes.tolist()
        numbers = sum(
            math.prod(sizes[u] for u in family[:-1]) * (sizes[family[-1]] - 1)
            for family in self.families
        )
        children = {family[-1] for family in self.families} - {self.v}
        others = {u for family in self.families for u in family} - children - {self.v}
        room = (math.prod(sizes[u] for u in children) - 1) * math.prod(sizes[u] for u in others)
        if self.is_symmetric and numbers > room:
            yield (
                f"{self.name!r} is never observed and is not identified: its tables and its "
                f"children's have {numbers} free numbers, and data can fix {room} at most. They "
                "rest on the prior, so ask questions of the posterior's draws, not of its means."
            )
        elif self.is_symmetric and not self._has_distinct_states(posterior):
            yield (
                f"{self.name!r} is never observed and is not identified: in this data, two of its "
                "states have no clearly different effect on any child. Give it fewer states, more "
                "data or a prior that tells them apart."
            )
        elif not self.is_symmetric:
            orders = _matching_orders(counts[:, self.columns])
            commonest = np.unique(orders, axis=0, return_counts=True)[1].max()
            if commonest < (1 - _SWITCHING_ALLOWED) * len(orders):
                yield (
                    f"{self.name!r} is never observed and its states swap roles between draws, so "
                    "the posterior means blur them. Give a prior that tells them apart firmly."
                )

    def _has_distinct_states(self, posterior: Posterior) -> bool:
        network, parts = posterior.network, []
        for child in map(network.__getitem__, network):
            if self.name in child.parents:
                both = np.stack([child.table, posterior.sd[child.name]])
                both = np.moveaxis(both, 1 + child.parents.index(self.name), 0)
                parts.append(both.reshape(len(both), 2, -1))
        pairs = itertools.combinations(np.concatenate(parts, axis=2), 2)
        return all(
            (abs(mean - other) > _DISTINCT_SDS * np.hypot(sd, other_sd)).any()
            for (mean, sd), (other, other_sd) in pairs
        )

    def _families(self, open_entries: np.ndarray) -> Iterator[list[int]]:
        arrays = self.arrays
        links = np.flatnonzero(arrays.families == self.v)
        for child in np.searchsorted(arrays.family_starts, links, side="right") - 1:
            if arrays.table_starts[child] in open_entries:
                start, end = arrays.family_starts[child : child + 2]
                yield arrays.families[start:end].tolist()

    def _entries_by_state(self, family: list[int]) -> np.ndarray:
        start, end = self.arrays.table_starts[family[-1] : family[-1] + 2]
        entries = np.arange(start, end).reshape(self.arrays.sizes[family])
        return np.moveaxis(entries, family.index(self.v), 0).reshape(self.arrays.sizes[self.v], -1)


def _matching_orders(counts: np.ndarray) -> np.ndarray:
    """For each draw of ``(draws, states, entries)``, the order of states nearest the others'."""
    roots = np.sqrt(counts)  # a count's noise is then the same at every size
    centre = roots[-1]
    for _ in range(_ROUNDS):
        scores = centre @ roots.transpose(0, 2, 1)
        orders = np.array([linear_sum_assignment(score, maximize=True)[1] for score in scores])
        centre = np.take_along_axis(roots, orders[..., None], axis=1).mean(0)
    return orders
