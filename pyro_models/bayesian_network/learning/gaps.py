"""Splitting data into counts that are known and blocks of missing cells that must be drawn."""

from typing import NamedTuple

import numpy as np

from inference import jit
from pyro_models.bayesian_network.evidence import MISSING, Evidence
from pyro_models.bayesian_network.layout import Arrays

MAX_BLOCK_STATES = 128
_MAX_BLOCK_CELLS = 7  # each has two states or more
NONE = -1


class Gaps(NamedTuple):
    """The missing cells that matter, in blocks that are drawn jointly. Alike blocks are adjacent.

    Attributes:
        entries: ``(rows, variables)``: the table entry that each family selects when its missing
            cells are in their first state; ``NONE`` if it has no observed member or descendant.
        cells: ``(blocks, most cells)``: each block's variables, padded with ``NONE``.
        rows: Each block's row of the data.
        copies: For a block that shares no family with another, in how many rows it stands with
            the same neighbours. Zero for one that does share.
        shared: The flat positions in ``entries`` of the families of those that share.
        child_starts, children: Variable ``v`` belongs to the families
            ``children[child_starts[v]:child_starts[v + 1]]``, its own included.
        child_strides: Beside ``children``: its stride in that table.
    """

    entries: np.ndarray
    cells: np.ndarray
    rows: np.ndarray
    copies: np.ndarray
    shared: np.ndarray
    child_starts: np.ndarray
    children: np.ndarray
    child_strides: np.ndarray


def split(arrays: Arrays, data: Evidence) -> tuple[np.ndarray, np.ndarray, Gaps]:
    """The fully observed families' counts, which tables have other families too, and the gaps."""
    count = len(arrays.sizes)
    codes = np.full((len(data.codes), count), MISSING, np.int32)
    codes[:, data.columns] = data.codes
    codes[:, arrays.sizes == 1] = 0
    informative = _drop_barren(arrays, codes)
    entries, is_open, counts = _count(arrays, codes, informative)
    hidden = informative & (codes == MISSING)
    cells, rows, is_alone, is_shared = _find_blocks(arrays, hidden, is_open)
    by_member = np.argsort(arrays.families, kind="stable")
    gaps = Gaps(
        entries,
        cells,
        rows,
        is_alone.astype(np.int64),
        np.flatnonzero(is_shared),
        np.searchsorted(arrays.families[by_member], np.arange(count + 1)),
        np.repeat(np.arange(count), np.diff(arrays.family_starts))[by_member],
        arrays.strides[by_member],
    )
    gaps = _select(gaps, np.lexsort((_fingerprints(gaps), *cells.T)))
    return counts, np.asarray(is_open.any(0)), _select(gaps, _merge_repeats(gaps))


def _select(gaps: Gaps, chosen: np.ndarray) -> Gaps:
    return gaps._replace(
        cells=gaps.cells[chosen], rows=gaps.rows[chosen], copies=gaps.copies[chosen]
    )


@jit.cached()
def _drop_barren(arrays: Arrays, codes: np.ndarray) -> np.ndarray:
    """Which cells are observed or have an observed descendant. The others sum out to one."""
    informative = (codes != MISSING) & (arrays.sizes > 1)
    for row in informative:
        for v in range(len(row) - 1, -1, -1):
            if row[v] and arrays.sizes[v] > 1:
                for member in range(arrays.family_starts[v], arrays.family_starts[v + 1] - 1):
                    row[arrays.families[member]] = True
    return informative & (arrays.sizes > 1)


@jit.cached()
def _count(
    arrays: Arrays, codes: np.ndarray, informative: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    entries, is_open = np.full(codes.shape, NONE, np.int32), np.zeros(codes.shape, np.bool_)
    counts = np.zeros(len(arrays.tables))
    for row in range(len(codes)):
        for v in range(codes.shape[1]):
            if informative[row, v]:
                entry = arrays.table_starts[v]
                for member in range(arrays.family_starts[v], arrays.family_starts[v + 1]):
                    code = codes[row, arrays.families[member]]
                    is_open[row, v] |= code == MISSING
                    entry += max(code, 0) * arrays.strides[member]
                entries[row, v] = entry
                counts[entry] += not is_open[row, v]
    return entries, is_open, counts


@jit.cached()
def _root(leaders: np.ndarray, v: int) -> int:
    while leaders[v] != v:
        v = leaders[v]
    return v


@jit.cached()
def _find_blocks(
    arrays: Arrays, hidden: np.ndarray, is_open: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Join the missing cells of each family for as long as the blocks stay small."""
    cells = np.full((hidden.sum(), _MAX_BLOCK_CELLS), NONE, np.int32)
    rows, is_alone = np.empty(len(cells), np.int64), np.ones(len(cells), np.bool_)
    is_shared, block_of = np.zeros_like(is_open), np.empty(hidden.shape[1], np.int64)
    found = 0
    for row in range(len(hidden)):
        if not is_open[row].any():
            continue
        leaders, states = np.arange(hidden.shape[1]), arrays.sizes.copy()
        borders = np.zeros(hidden.shape[1], np.bool_)
        for v in np.flatnonzero(is_open[row]):
            joined = NONE
            for u in arrays.families[arrays.family_starts[v] : arrays.family_starts[v + 1]][::-1]:
                if hidden[row, u]:
                    root = _root(leaders, u)
                    if joined in (NONE, root):
                        joined = root
                    elif states[joined] * states[root] <= MAX_BLOCK_STATES:
                        leaders[root] = joined
                        states[joined] *= states[root]
                    else:
                        borders[root] = borders[joined] = True
                        joined = root
        missing = np.flatnonzero(hidden[row])
        for v in missing[leaders[missing] == missing]:
            block_of[v], rows[found] = found, row
            found += 1
        for v in missing:
            block = block_of[v] = block_of[_root(leaders, int(v))]
            cells[block, cells[block].argmin()] = v
            is_alone[block] &= not borders[v]
        for v in np.flatnonzero(is_open[row]):
            for u in arrays.families[arrays.family_starts[v] : arrays.family_starts[v + 1]]:
                is_shared[row, v] |= hidden[row, u] and not is_alone[block_of[u]]
    return cells[:found], rows[:found], is_alone[:found], is_shared


@jit.cached()
def _fingerprints(gaps: Gaps) -> np.ndarray:
    """A hash of each block's neighbours, to sort by."""
    hashes = gaps.copies.copy()
    for block, row in enumerate(gaps.rows):
        for v in gaps.cells[block]:
            if v != NONE:
                for child in gaps.children[gaps.child_starts[v] : gaps.child_starts[v + 1]]:
                    hashes[block] = hashes[block] * 1_000_000_007 + gaps.entries[row, child]
    return hashes


@jit.cached()
def _merge_repeats(gaps: Gaps) -> np.ndarray:
    """Add each run of equal blocks to the copies of its first, and mark those to keep."""
    keep, first = np.ones(len(gaps.rows), np.bool_), 0
    for block in range(1, len(keep)):
        same = gaps.copies[first] > 0 and gaps.copies[block] > 0
        ours, theirs = gaps.entries[gaps.rows[block]], gaps.entries[gaps.rows[first]]
        for place, v in enumerate(gaps.cells[block]):
            same &= v == gaps.cells[first, place]
            if same and v != NONE:
                for child in gaps.children[gaps.child_starts[v] : gaps.child_starts[v + 1]]:
                    same &= ours[child] == theirs[child]
        if same:
            gaps.copies[first] += 1
            keep[block] = False
        else:
            first = block
    return keep
