"""The order in which to sum out discrete variables."""

import heapq
import math
from functools import lru_cache
from typing import NamedTuple

Scopes = tuple[tuple[str, ...], ...]

# A regular sweep compiles to one loop, which is worth somewhat larger tables.
_SWEEP_ALLOWANCE = 2


class Variable(NamedTuple):
    """A discrete site: its number of states and its batch shape, padded to a common length."""

    name: str
    states: int
    batch_shape: tuple[int, ...]


@lru_cache(maxsize=8)
def elimination_order(variables: tuple[Variable, ...], scopes: Scopes) -> tuple[str, ...]:
    """An order for factors over `scopes`, with the variables in the most plates first.

    Among equals, the one whose last use comes first goes first, so a chain is eliminated in time
    order. Where that makes large tables, as in a branching graph, the smallest table goes first.
    """
    sweep, sweep_cost = _greedy(variables, scopes, by_size=False)
    smallest, cost = _greedy(variables, scopes, by_size=True)
    return sweep if sweep_cost <= _SWEEP_ALLOWANCE * cost else smallest


def _greedy(
    variables: tuple[Variable, ...], scopes: Scopes, by_size: bool
) -> tuple[tuple[str, ...], int]:
    """An order, and the number of entries in all its tables."""
    by_name = {variable.name: variable for variable in variables}
    position = {name: i for i, name in enumerate(by_name)}
    last_use = {name: i for i, scope in enumerate(scopes) for name in scope}
    joined = {name: {name} for name in by_name}
    for scope in scopes:
        for name in scope:
            joined[name].update(scope)

    def size(name: str) -> int:
        # Any table this wide is out of reach, and a hub's exact size would cost quadratic time.
        wide = len(joined[name]) > 64
        return 2**64 if wide else math.prod(by_name[other].states for other in joined[name])

    def priority(name: str) -> tuple[int, int, int, int, str]:
        plates = sum(n > 1 for n in by_name[name].batch_shape)
        return -plates, size(name) if by_size else 0, last_use[name], position[name], name

    queue, order, cost = sorted(map(priority, by_name)), [], 0
    while queue:
        entry = heapq.heappop(queue)
        name = entry[-1]
        if name not in joined or entry != priority(name):
            continue
        order.append(name)
        cost += size(name) * math.prod(by_name[name].batch_shape)
        others = joined.pop(name) - {name}
        for other in others:
            joined[other].discard(name)
            if len(others) <= 64:
                joined[other] |= others
            heapq.heappush(queue, priority(other))
    return tuple(order), cost
