"""Drawing cases from a network, each variable after its parents."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from inference import jit
from inference.options import check_count
from pyro_models.bayesian_network.answers import state_table
from pyro_models.bayesian_network.evidence import MISSING, Evidence
from pyro_models.bayesian_network.layout import Arrays, Layout

BLOCK = 1024  # draws made together: one variable's states and its table then stay in cache


def sample(layout: Layout, n: int, forced: Evidence, seed: int | None) -> Any:
    """A pandas table of ``n`` independent cases under the interventions in ``forced``."""
    n = check_count("n", n, 0)
    arrays, rng = layout.arrays, np.random.default_rng(seed)
    fixed, limits = fixed_states(forced), thresholds(arrays, arrays.tables)
    dtype = np.min_scalar_type(-int(arrays.sizes.max(initial=1)))
    codes, block = np.empty((len(fixed), n), dtype), np.empty((len(fixed), BLOCK), np.int32)
    block[:] = fixed[:, None]
    for start, count in blocks(n):
        _draw_cases(arrays, limits, fixed, block, count, rng)
        codes[:, start : start + count] = block[:, :count]
    return state_table(layout, codes.T)


def blocks(n: int) -> Iterator[tuple[int, int]]:
    """The start and length of each block of ``n`` draws."""
    return ((start, min(BLOCK, n - start)) for start in range(0, n, BLOCK))


def fixed_states(case: Evidence) -> np.ndarray:
    """Every variable's state in a single case, or ``MISSING``."""
    fixed = np.full(len(case.cut), MISSING)
    fixed[case.columns] = case.codes[0]
    return fixed


@jit.cached()
def thresholds(arrays: Arrays, tables: np.ndarray) -> np.ndarray:
    """Each row's running sums. A uniform number's state is how many of them it has reached.

    They are infinite from the last possible state on, so rounding cannot reach one beyond it.
    """
    limits = np.empty_like(tables)
    for v, size in enumerate(arrays.sizes):
        for row in range(arrays.table_starts[v], arrays.table_starts[v + 1], size):
            total, last = 0.0, row
            for entry in range(row, row + size):
                total += tables[entry]
                limits[entry] = total
                if tables[entry] > 0:
                    last = entry
            limits[last : row + size] = np.inf
    return limits


@jit.cached()
def find_rows(arrays: Arrays, v: int, codes: np.ndarray, rows: np.ndarray) -> None:
    """Move ``rows`` on to where, in each draw, the row of ``v`` for its parents' states starts."""
    rows += arrays.table_starts[v]
    for member in range(arrays.family_starts[v], arrays.family_starts[v + 1] - 1):
        states, stride = codes[arrays.families[member]], arrays.strides[member]
        for draw in range(len(rows)):
            rows[draw] += stride * states[draw]


@jit.cached()
def draw_states(
    limits: np.ndarray, rows: np.ndarray, size: int, states: np.ndarray, rng: np.random.Generator
) -> None:
    for draw in range(len(rows)):
        uniform, state = rng.random(), 0
        for limit in limits[rows[draw] : rows[draw] + size - 1]:
            state += uniform >= limit
        states[draw] = state


@jit.cached()
def _draw_cases(
    arrays: Arrays,
    limits: np.ndarray,
    fixed: np.ndarray,
    codes: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> None:
    for v in np.flatnonzero(fixed == MISSING):
        rows = np.zeros(count, np.int64)
        find_rows(arrays, int(v), codes, rows)
        draw_states(limits, rows, arrays.sizes[v], codes[v], rng)
