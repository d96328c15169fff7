"""Tables that lean towards the evidence, for likelihood weighting to draw from.

``q(x | parents)`` is proportional to ``P(x | parents) P(evidence below | x)``, with the last factor
from loopy belief propagation: Yuan and Druzdzel (2003), An importance sampling algorithm based on
evidence pre-propagation. Errors in it cost draws, as the weights correct for them.
"""

import numpy as np

from inference import jit
from pyro_models.bayesian_network.evidence import MISSING
from pyro_models.bayesian_network.layout import Arrays

_ROUNDS = 4
_FLOOR = 1e-250  # keeps the messages' logarithms finite, so that one can be subtracted again


@jit.cached()
def leaning_tables(arrays: Arrays, order: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    """Flat tables like ``arrays.tables``. ``order`` lists the evidence and its ancestors."""
    shape = len(arrays.sizes), arrays.sizes.max()
    above, below = np.zeros(shape), np.zeros(shape)  # log P(x | evidence above), log P(below | x)
    upward = np.zeros((len(arrays.families), shape[1]))  # what each family tells each parent
    for _ in range(_ROUNDS):
        for v in order:
            _update(arrays, v, fixed, above, below, upward, False)
        for v in order[::-1]:
            _update(arrays, v, fixed, above, below, upward, True)
    tables = arrays.tables.copy()
    # Loops make the messages overconfident, so each row keeps a share of the original: so small
    # a share that all rows together cost a factor of e at most.
    share = 1 / max(len(order), 10)
    for v in order:
        size = arrays.sizes[v]
        lean = np.exp(below[v, :size] - below[v, :size].max()) + _FLOOR
        for start in range(arrays.table_starts[v], arrays.table_starts[v + 1], size):
            row, total = tables[start : start + size], 0.0
            for state in range(size):
                total += row[state] * lean[state]
            for state in range(size):
                row[state] *= share + (1 - share) * lean[state] / total
    return tables


@jit.cached()
def _update(
    arrays: Arrays,
    v: int,
    fixed: np.ndarray,
    above: np.ndarray,
    below: np.ndarray,
    upward: np.ndarray,
    to_parents: bool,
) -> None:
    """Send the messages of ``v``'s family to the parents, or else to ``v``."""
    first, last = arrays.family_starts[v], arrays.family_starts[v + 1] - 1
    family = arrays.families[first : last + 1]
    incoming = np.zeros((len(family), above.shape[1]))
    for place, member in enumerate(family):
        if fixed[member] != MISSING:
            incoming[place, fixed[member]] = 1
            continue
        logs = below[member, : arrays.sizes[member]].copy()
        if member != v:
            logs += above[member, : len(logs)] - upward[first + place, : len(logs)]
        incoming[place, : len(logs)] = np.exp(logs - logs.max())
    table = arrays.tables[arrays.table_starts[v] : arrays.table_starts[v + 1]]
    for place, member in enumerate(family):
        if fixed[member] == MISSING and (member != v) == to_parents:
            message = _sum_out_others(table, arrays.sizes[family], incoming, place)
            logs = np.log(message / max(message.max(), _FLOOR) + _FLOOR)
            if to_parents:
                below[member, : len(logs)] += logs - upward[first + place, : len(logs)]
                upward[first + place, : len(logs)] = logs
            else:
                above[v, : len(logs)] = logs


@jit.cached()
def _sum_out_others(
    table: np.ndarray, sizes: np.ndarray, weights: np.ndarray, kept: int
) -> np.ndarray:
    """Contract every axis of a flat table but ``kept`` with its row of ``weights``."""
    for axis in range(len(sizes)):
        if axis != kept:
            outer = sizes[kept] if axis > kept else 1
            cube = table.reshape(outer, sizes[axis], -1)
            result = np.zeros((outer, cube.shape[2]))
            for i in range(outer):
                for state in range(sizes[axis]):
                    for j in range(cube.shape[2]):
                        result[i, j] += weights[axis, state] * cube[i, state, j]
            table = result.ravel()
    return table
