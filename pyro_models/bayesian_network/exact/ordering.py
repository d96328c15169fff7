"""Candidate elimination orders, from SciPy's minimum degree and opt_einsum's greedy search.

Minimum degree comes first. It is the quicker, and on the public munin networks the
greedy search alone gives plans thousands to billions of times as large.
"""

import itertools
from collections import Counter
from collections.abc import Iterator

import numpy as np
import scipy.sparse
from opt_einsum.paths import ssa_greedy_optimize
from scipy.sparse.linalg import spilu

from pyro_models.bayesian_network.exact.planning import Plan
from pyro_models.bayesian_network.exact.pruning import native

_MOST_TABLES_FOR_GREEDY = 200


def candidate_orders(plan: Plan, kept: int) -> Iterator[np.ndarray]:
    """Endless other orders for the plan's tables. The last ``kept`` variables stay last."""
    widths = plan.widths[1 : len(plan.tables) + 1]
    scopes = plan.scopes[1 : len(widths) + 1, : widths.max(initial=0)]
    summed = len(plan.order) - kept
    # The answer is a factor too, so that its variables count as neighbours.
    members = np.concatenate(
        [scopes[np.arange(scopes.shape[1]) < widths[:, None]], np.arange(summed, len(plan.order))]
    )
    bounds = np.concatenate([[0], widths, [kept]]).cumsum()
    present = np.flatnonzero(np.bincount(members))
    for attempt in itertools.count():
        if attempt == 3 and len(widths) <= _MOST_TABLES_FOR_GREEDY:
            found = _greedy(np.split(members, bounds[1:-1]), plan.sizes)
        else:
            nodes = present if attempt < 2 else np.random.default_rng(attempt).permutation(present)
            # Minimum degree counts neighbours. To count states, a variable gets a node a bit.
            bits = np.log2(plan.sizes[nodes]).round().clip(1) if attempt % 2 == 0 else 1
            found = _minimum_degree(members, bounds, nodes.repeat(np.asarray(bits, int)))
        yield _completed(found, summed, plan.order)


def _minimum_degree(members: np.ndarray, bounds: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """SuperLU's order of the nodes (Liu 1985). An incomplete factorisation gives it cheaply."""
    if not len(nodes):
        return nodes
    graph = scipy.sparse.csc_array(_moral_graph(members, bounds, nodes), (len(nodes),) * 2)
    factors = spilu(
        graph,
        drop_tol=1,
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0,
        options={"SymmetricMode": True},
    )
    return nodes[np.argsort(factors.perm_c)]


@native
def _moral_graph(members: np.ndarray, bounds: np.ndarray, nodes: np.ndarray) -> tuple:
    """A diagonally dominant matrix that links the nodes of each factor, by compressed columns."""
    first, copies = np.zeros(members.max() + 1, np.int64), np.zeros(members.max() + 1, np.int64)
    for node in range(len(nodes) - 1, -1, -1):
        first[nodes[node]], copies[nodes[node]] = node, copies[nodes[node]] + 1
    starts = np.zeros(len(nodes) + 2, np.int32)
    values, neighbours = np.empty(0), np.empty(0, np.int32)
    for is_filling in (False, True):  # the first round only counts
        for factor in range(len(bounds) - 1):
            for one in members[bounds[factor] : bounds[factor + 1]]:
                for other in members[bounds[factor] : bounds[factor + 1]]:
                    for column in range(first[one], first[one] + copies[one]):
                        for row in range(first[other], first[other] + copies[other]):
                            slot = column + 2 - is_filling
                            if is_filling:
                                neighbours[starts[slot]] = row
                                values[starts[slot]] = 1e9 if row == column else 1.0
                            starts[slot] += 1
        if not is_filling:
            for slot in range(1, len(starts)):
                starts[slot] += starts[slot - 1]
            values, neighbours = np.empty(starts[-1]), np.empty(starts[-1], np.int32)
    return values, neighbours, starts[:-1]


@native
def _completed(found: np.ndarray, summed: int, order: np.ndarray) -> np.ndarray:
    """``order``, with the summed positions that were ``found`` moved to the front."""
    result, placed, count = np.empty_like(order), np.zeros(len(order), np.bool_), 0
    for position in found:
        if position < summed and not placed[position]:
            result[count], placed[position], count = order[position], True, count + 1
    for position in range(len(order)):
        if not placed[position]:
            result[count], count = order[position], count + 1
    return result


def _greedy(scopes: list[np.ndarray], sizes: np.ndarray) -> np.ndarray:
    """The order in which opt_einsum's greedy path sums the variables out."""
    *inputs, output = (frozenset(scope.tolist()) for scope in scopes)
    holders = Counter(itertools.chain(*inputs, output))
    order: list[int] = []
    for step in ssa_greedy_optimize(inputs, output, dict(enumerate(sizes.tolist()))):
        members = [member for operand in step for member in inputs[operand]]
        holders.subtract(members)
        order += (member for member in members if not holders[member])
        inputs.append(frozenset(member for member in members if holders[member]))
        holders.update(inputs[-1])
    return np.array(order, np.int64)
