"""Candidate elimination orders, from SciPy's minimum degree and opt_einsum's greedy search.

Minimum degree comes first. It takes a millisecond or two, and on the public munin networks the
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

_MOST_TABLES_FOR_GREEDY = 200


def candidate_orders(plan: Plan, kept: int) -> Iterator[np.ndarray]:
    """Endless other orders for the plan's tables. The last ``kept`` variables stay last."""
    widths = plan.widths[1 : len(plan.tables) + 1]
    scopes = plan.scopes[1 : len(widths) + 1]
    members = scopes[np.arange(scopes.shape[1]) < widths[:, None]]
    summed, random = len(plan.order) - kept, np.random.default_rng(0)
    # The answer is a factor too, so that its variables count as neighbours.
    members = np.concatenate([members, np.arange(summed, len(plan.order))])
    bounds = np.cumsum([0, *widths, kept])
    incidence = scipy.sparse.csr_array(
        (np.ones(len(members)), members, bounds), (len(bounds) - 1, len(plan.order))
    )
    present = np.unique(members)
    # Minimum degree counts neighbours. To count states, a variable appears once for each bit.
    by_bits = present.repeat(np.log2(plan.sizes[present]).round().clip(1).astype(int))
    for attempt in itertools.count():
        if attempt == 2 and len(widths) <= _MOST_TABLES_FOR_GREEDY:
            found = _greedy(np.split(members, bounds[1:-1]), plan.sizes)
        else:
            nodes = by_bits if attempt % 2 else present
            found = _minimum_degree(incidence, random.permutation(nodes) if attempt > 1 else nodes)
        sequence = np.concatenate([found[found < summed], np.arange(len(plan.order))])
        yield plan.order[sequence[np.sort(np.unique(sequence, return_index=True)[1])]]


def _minimum_degree(incidence: scipy.sparse.csr_array, nodes: np.ndarray) -> np.ndarray:
    """SuperLU's order of the nodes (Liu 1985). An incomplete factorisation gives it cheaply."""
    if not len(nodes):
        return nodes
    chosen = incidence[:, nodes]
    graph = chosen.T @ chosen
    dominant = (graph + scipy.sparse.diags_array(graph.sum(1))).tocsc()
    factors = spilu(
        dominant,
        drop_tol=1,
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0,
        options={"SymmetricMode": True},
    )
    return nodes[np.argsort(factors.perm_c)]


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
