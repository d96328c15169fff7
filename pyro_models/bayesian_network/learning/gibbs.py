"""Data augmentation: draw the missing cells given the tables, and the tables given the cells.

Tanner and Wong (1987), The calculation of posterior distributions by data augmentation.
"""

import numpy as np

from inference import jit
from pyro_models.bayesian_network.layout import Arrays
from pyro_models.bayesian_network.learning.gaps import MAX_BLOCK_STATES, NONE, Gaps

_FLOOR = 1e-30  # of a probability, so that a product of _FACTORS_AT_ONCE cannot underflow
_FACTORS_AT_ONCE = 10
_COOLING = (0.0, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8)


class Chain:
    """One Markov chain over the missing cells.

    Args:
        known: The flat prior plus the counts of the fully observed families.
        open_entries: The entries of the tables that missing cells can add counts to.
        widths: The lengths of those tables' rows.
    """

    def __init__(
        self,
        arrays: Arrays,
        gaps: Gaps,
        known: np.ndarray,
        open_entries: np.ndarray,
        widths: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.sizes, self.known, self.rng = arrays.sizes, known, rng
        self.open_entries, self.widths = open_entries, widths
        self.gaps = gaps._replace(entries=gaps.entries.copy())
        self.states = np.zeros(len(gaps.rows), np.int64)
        self.counts = np.zeros(len(known), np.int64)
        # Blocks that share a family start at random and settle as the tables sharpen.
        tables = np.ones(len(known))
        tables[open_entries] = np.maximum(dirichlet(known[open_entries], widths, rng), _FLOOR)
        for power in (*_COOLING, 1.0):
            _impute(self.sizes, self.gaps, tables**power, self.states, self.counts, rng)

    def run(self, draws: int, thinning: int) -> np.ndarray:
        """The missing cells' counts ``(draws, open entries)``, from every ``thinning``-th sweep."""
        kept = np.empty((draws, len(self.open_entries)), np.int32)
        fixed = self.sizes, self.gaps, self.known, self.open_entries, self.widths
        for draw in range(draws):  # in Python, so that Ctrl-C is heard
            _sweep(*fixed, self.states, self.counts, thinning, self.rng)
            kept[draw] = self.counts[self.open_entries]
        return kept


@jit.cached()
def dirichlet(alpha: np.ndarray, widths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A draw for each of the rows of these ``widths`` that lie end to end in ``alpha``."""
    draws, start = np.empty(len(alpha)), 0
    for width in widths:
        row, shapes = draws[start : start + width], alpha[start : start + width]
        if shapes.max() >= 1:
            for i, shape in enumerate(shapes):
                row[i] = rng.standard_gamma(shape)
        else:  # all could underflow, so take Gamma(a) = Gamma(a + 1) U^(1/a) in logarithms
            for i, shape in enumerate(shapes):
                row[i] = np.log(rng.standard_gamma(shape + 1)) - rng.standard_exponential() / shape
            row[:] = np.exp(row - row.max())
        row /= row.sum()
        start += width
    return draws


@jit.cached()
def _sweep(
    sizes: np.ndarray,
    gaps: Gaps,
    known: np.ndarray,
    open_entries: np.ndarray,
    widths: np.ndarray,
    states: np.ndarray,
    counts: np.ndarray,
    sweeps: int,
    rng: np.random.Generator,
) -> None:
    tables = np.empty(len(known))
    for _ in range(sweeps):
        alpha = known[open_entries] + counts[open_entries]
        tables[open_entries] = np.maximum(dirichlet(alpha, widths, rng), _FLOOR)
        _impute(sizes, gaps, tables, states, counts, rng)


@jit.cached(inline="always")
def _describe(
    sizes: np.ndarray, gaps: Gaps, block: int, families: np.ndarray, offsets: np.ndarray
) -> tuple[int, int]:
    """Fill in a block's families and each one's offset for each joint state; count both."""
    found, states = 0, 1
    for place in range(gaps.cells.shape[1]):
        v = gaps.cells[block, place]
        if v == NONE:
            break
        earlier, total = found, states * sizes[v]
        for f in range(earlier):
            for state in range(states, total):
                offsets[f, state] = offsets[f, state - states]
        for link in range(gaps.child_starts[v], gaps.child_starts[v + 1]):
            f = 0
            while f < earlier and families[f] != gaps.children[link]:
                f += 1
            if f == earlier:
                f, found = found, found + 1
                families[f] = gaps.children[link]
                offsets[f, :total] = 0
            for code in range(1, sizes[v]):
                for state in range(code * states, (code + 1) * states):
                    offsets[f, state] += code * gaps.child_strides[link]
        states = total
    return found, states


@jit.cached(error_model="numpy")
def _impute(
    sizes: np.ndarray,
    gaps: Gaps,
    tables: np.ndarray,
    current: np.ndarray,
    counts: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Draw every block given the rest of its row, and count the entries that they select."""
    entries, cells, rows, all_copies = gaps.entries, gaps.cells, gaps.rows, gaps.copies
    most = max(MAX_BLOCK_STATES, sizes.max())
    families, bases = np.empty(len(sizes), np.uint32), np.empty(len(sizes), np.int64)
    offsets = np.empty((len(sizes), most), np.uint32)
    weights, logs = np.empty(most), np.empty(most)
    counts[:] = 0
    found = states = 0
    for block in range(len(rows)):
        is_new = block == 0
        for place in range(cells.shape[1]):
            is_new |= cells[block, place] != cells[block - 1, place]
        if is_new:
            found, states = _describe(sizes, gaps, block, families, offsets)
        row, copies, is_long = rows[block], all_copies[block], found > _FACTORS_AT_ONCE
        for state in range(states):
            weights[state], logs[state] = 1.0, 0.0
        for f in range(found):
            bases[f] = entries[row, families[f]]
            if bases[f] != NONE:
                bases[f] -= offsets[f, current[block]]
                base = np.uint64(bases[f])
                for state in range(states):
                    weights[state] *= tables[base + offsets[f, state]]
            if is_long and ((f + 1) % _FACTORS_AT_ONCE == 0 or f + 1 == found):
                for state in range(states):
                    weights[state], logs[state] = 1.0, logs[state] + np.log(weights[state])
        if is_long:
            weights[:states] = np.exp(logs[:states] - logs[:states].max())
        total = 0.0
        for state in range(states):
            total += weights[state]
            weights[state] = total
        left, state = max(copies, 1), states
        one_by_one = left <= 8 * states
        while left:
            if one_by_one:
                uniform, state, taken = rng.random() * total, 0, 1
                for below in range(states - 1):
                    state += uniform >= weights[below]
            else:  # a multinomial, as binomials from the last state down
                state -= 1
                chance = 1 - weights[state - 1] / weights[state] if state else 1.0
                taken = rng.binomial(left, chance) if chance < 1 else left
            left -= taken
            for f in range(found):
                if bases[f] != NONE:
                    if copies:
                        counts[bases[f] + offsets[f, state]] += taken
                    else:
                        entries[row, families[f]] = bases[f] + offsets[f, state]
        if not copies:
            current[block] = state
    flat = entries.ravel()
    for position in gaps.shared:
        counts[flat[position]] += 1
