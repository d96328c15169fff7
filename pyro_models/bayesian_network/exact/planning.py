"""Turning an elimination order into a tree of pairwise products (Dechter 1999, buckets)."""

from typing import NamedTuple

import numpy as np

from pyro_models.bayesian_network.exact.pruning import native
from pyro_models.bayesian_network.layout import Arrays

TOO_LARGE = 2.0**60  # planning stops at a factor of this many entries
MAX_AXES = 64
_SEARCHED = 8  # in a bucket of up to this many factors, the cheapest pair goes first


class Plan(NamedTuple):
    """Factor 0 is the number one, then come the ``tables``, then one for each step.

    A step multiplies two factors, and sums out the variables that no other factor has. Here a
    variable goes by its position in ``order``. A factor's first variable changes fastest.

    Attributes:
        sizes: The number of states at each position.
        operands: The two factors that each factor is made from.
        scopes, widths: Factor ``f`` has the positions ``scopes[f, :widths[f]]``, ascending.
        starts: Where each factor lies in the workspace; the last entry is the total.
        homes: For each summed position, a small factor to read its marginal from.
        work: The number of products. From ``TOO_LARGE`` on, the plan is unfinished.
    """

    tables: np.ndarray
    order: np.ndarray
    positions: np.ndarray
    sizes: np.ndarray
    operands: np.ndarray
    scopes: np.ndarray
    widths: np.ndarray
    starts: np.ndarray
    homes: np.ndarray
    work: float


@native
def make_plan(
    net: Arrays, tables: np.ndarray, seen: np.ndarray, order: np.ndarray, kept: int
) -> Plan:
    """Sum out the unseen variables in ``order``, except for the last ``kept`` of it."""
    count, capacity = len(order), 3 * len(tables) + 2
    summed = count - kept
    positions, sizes = np.empty(count, np.int64), np.empty(count, np.int64)
    for position in range(count):
        positions[order[position]], sizes[position] = position, net.sizes[order[position]]
    scopes = np.empty((capacity, 2 * MAX_AXES), np.int32)
    widths, starts = np.zeros(capacity, np.int64), np.zeros(capacity + 1, np.int64)
    operands, homes = np.zeros((capacity, 2), np.int64), np.zeros(count, np.int64)
    holders = np.zeros(count, np.int64)
    # Each bucket is a linked list of the factors whose first variable it sums out.
    heads, links = np.zeros(summed + 1, np.int64), np.zeros(capacity, np.int64)
    pool = np.empty(capacity, np.int64)
    starts[1], made, work = 1, 1, 0.0

    for variable in tables:
        width, size = 0, 1
        for entry in range(net.family_starts[variable], net.family_starts[variable + 1]):
            member = net.families[entry]
            if not seen[member] and net.sizes[member] > 1:
                slot = width
                while slot and scopes[made, slot - 1] > positions[member]:
                    scopes[made, slot] = scopes[made, slot - 1]
                    slot -= 1
                scopes[made, slot] = positions[member]
                holders[positions[member]] += 1
                width, size = width + 1, size * net.sizes[member]
        widths[made], starts[made + 1] = width, starts[made] + size
        bucket = min(scopes[made, 0], summed) if width else summed
        links[made], heads[bucket] = heads[bucket], made
        made, work = made + 1, work + size

    for bucket in range(summed + 1):
        waiting, factor = 0, heads[bucket]
        while factor:
            pool[waiting], factor, waiting = factor, links[factor], waiting + 1
        if waiting == 1 and bucket < summed:
            pool[1], waiting = 0, 2
        if waiting > _SEARCHED:
            _sort_largest_first(pool, waiting, starts)
        while waiting > 1 and work < TOO_LARGE:
            if 2 < waiting <= _SEARCHED:
                _cheapest_pair_last(pool, waiting, scopes, widths, sizes, made)
            left, right = pool[waiting - 2], pool[waiting - 1]
            products, merged = _merge(scopes, widths, sizes, left, right, made)
            work += products
            if work >= TOO_LARGE:
                break
            width, size = 0, 1
            for slot in range(merged):
                position = scopes[made, slot]
                in_left = _holds(scopes, widths, left, position)
                in_right = _holds(scopes, widths, right, position)
                holders[position] -= in_left + in_right
                if holders[position] or position >= summed:
                    holders[position] += 1
                    scopes[made, width] = position
                    width, size = width + 1, size * sizes[position]
                else:
                    smaller = starts[left + 1] - starts[left] < starts[right + 1] - starts[right]
                    homes[position] = left if in_left and (smaller or not in_right) else right
            operands[made, 0], operands[made, 1] = left, right
            widths[made], starts[made + 1] = width, starts[made] + size
            pool[waiting - 2], waiting, made = made, waiting - 1, made + 1
        if waiting == 1 and bucket < summed:
            factor = pool[0]
            later = min(scopes[factor, 0], summed) if widths[factor] else summed
            links[factor], heads[later] = heads[later], factor

    return Plan(
        tables,
        order,
        positions,
        sizes,
        operands[:made],
        scopes[:made],
        widths[:made],
        starts[: made + 1],
        homes,
        work,
    )


@native
def _merge(
    scopes: np.ndarray, widths: np.ndarray, sizes: np.ndarray, left: int, right: int, into: int
) -> tuple[float, int]:
    """Write the union of two scopes to row ``into``; give its number of entries and of axes."""
    i, j, width, entries = 0, 0, 0, 1.0
    while i < widths[left] or j < widths[right]:
        first = scopes[left, i] if i < widths[left] else len(sizes)
        second = scopes[right, j] if j < widths[right] else len(sizes)
        scopes[into, width] = position = min(first, second)
        i, j = i + (first == position), j + (second == position)
        width, entries = width + 1, entries * sizes[position]
    return entries, width


@native
def _holds(scopes: np.ndarray, widths: np.ndarray, factor: int, position: int) -> bool:
    for slot in range(widths[factor]):
        if scopes[factor, slot] >= position:
            return scopes[factor, slot] == position
    return False


@native
def _cheapest_pair_last(
    pool: np.ndarray,
    count: int,
    scopes: np.ndarray,
    widths: np.ndarray,
    sizes: np.ndarray,
    spare: int,
) -> None:
    least, first, second = np.inf, 0, 1
    for j in range(count):
        for i in range(j):
            entries = _merge(scopes, widths, sizes, pool[i], pool[j], spare)[0]
            if entries < least:
                least, first, second = entries, i, j
    pool[second], pool[count - 1] = pool[count - 1], pool[second]
    pool[first], pool[count - 2] = pool[count - 2], pool[first]


@native
def _sort_largest_first(pool: np.ndarray, count: int, starts: np.ndarray) -> None:
    """Shell's sort, which compiles in a fraction of the time that ``np.argsort`` takes."""
    gap = count
    while gap > 1:
        gap = max(gap // 3, 1)
        for i in range(gap, count):
            factor, slot = pool[i], i
            size = starts[factor + 1] - starts[factor]
            while slot >= gap and starts[pool[slot - gap] + 1] - starts[pool[slot - gap]] < size:
                pool[slot] = pool[slot - gap]
                slot -= gap
            pool[slot] = factor
