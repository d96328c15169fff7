"""Finding the tables that a question needs."""

import numpy as np

from inference import jit
from pyro_models.bayesian_network.layout import Arrays

native = jit.cached(nogil=True, error_model="numpy")


@native
def with_ancestors(net: Arrays, marked: np.ndarray, cut: np.ndarray) -> np.ndarray:
    """The mask of the marked variables and their ancestors, stopping short of those ``cut``."""
    marked = marked.copy()
    for child in range(len(marked) - 1, -1, -1):
        if cut[child]:
            marked[child] = False
        elif marked[child]:
            for entry in range(net.family_starts[child], net.family_starts[child + 1]):
                marked[net.families[entry]] = True
    return marked


@native
def needed_tables(
    net: Arrays, seen: np.ndarray, cut: np.ndarray, targets: np.ndarray, conditional: bool
) -> np.ndarray:
    """The variables whose tables matter, given the masks of those ``seen`` and those ``cut``.

    A variable with no target or evidence below it sums to one. For a ``conditional`` answer, parts
    that the evidence separates from the targets cancel, unless a zero could make them impossible.
    """
    needed = seen.copy()
    for target in targets:
        needed[target] = True
    needed = with_ancestors(net, needed, cut)
    tables = np.flatnonzero(needed)
    if not conditional:
        return tables

    # Each table joins the part of its own variable to those of its unseen members. A seen
    # variable is nobody else's member, so it stands for its table alone.
    part = np.arange(len(needed))
    for variable in tables:
        for entry in range(net.family_starts[variable], net.family_starts[variable + 1]):
            if not seen[net.families[entry]]:
                part[_leader(part, net.families[entry])] = _leader(part, variable)
    matters = np.zeros(len(needed), np.bool_)
    for target in targets:
        if not seen[target]:
            matters[_leader(part, target)] = True
    for variable in tables:
        if not net.positive[variable]:
            matters[_leader(part, variable)] = True
    for variable in tables:
        needed[variable] = matters[_leader(part, variable)]
    return np.flatnonzero(needed)


@native
def _leader(part: np.ndarray, member: int | np.integer) -> int | np.integer:
    while part[member] != member:
        part[member] = part[part[member]]
        member = part[member]
    return member
