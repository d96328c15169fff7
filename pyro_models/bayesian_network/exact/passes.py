"""Running a plan: up the tree for the evidence, and back down for marginals or states."""

from typing import NamedTuple

import numpy as np

from pyro_models.bayesian_network.exact.loops import (
    COPY,
    LEFT,
    LOG_SHARE,
    NOWHERE,
    RESULT,
    RIGHT,
    SHARE,
    SIZE,
    SUM,
    loop_space,
    step_axes,
    sweep,
)
from pyro_models.bayesian_network.exact.planning import Plan
from pyro_models.bayesian_network.exact.pruning import native
from pyro_models.bayesian_network.layout import Arrays

_UNDERFLOW = 1e-280
_RESCALED_OUTSIDE = 1e-20, 1e10


class Workspace(NamedTuple):
    """The factors' values, and what is known of each.

    Attributes:
        least: The smallest entry above zero, which tells whether a product could underflow.
        scales: What the factor was multiplied by, to keep it within range.
        slices: For a table, where the evidence put its slice; -1 before the first.
        changed: Whether the factor differs from that of the row before.
    """

    values: np.ndarray
    beliefs: np.ndarray
    least: np.ndarray
    scales: np.ndarray
    slices: np.ndarray
    changed: np.ndarray
    axes: np.ndarray
    positions: np.ndarray
    offsets: np.ndarray


@native
def make_workspace(plan: Plan, with_beliefs: bool) -> Workspace:
    factors, entries = len(plan.widths), plan.starts[-1]
    axes, offsets = loop_space(plan)
    return Workspace(
        np.empty(entries),
        np.empty(entries if with_beliefs else 0),
        np.ones(factors),
        np.ones(factors),
        np.full(factors, -1, np.int64),
        np.zeros(factors, np.bool_),
        axes,
        np.empty(len(axes), np.int64),
        offsets,
    )


@native
def upward(net: Arrays, plan: Plan, space: Workspace, states: np.ndarray, operation: int) -> bool:
    """Compute the factors that the seen ``states`` change. False if ``SUM`` could underflow."""
    values, starts, axes, changed = space.values, plan.starts, space.axes, space.changed
    for factor in range(1, len(plan.tables) + 1):
        start = _slice_axes(net, plan, factor, states, axes)
        changed[factor], space.slices[factor] = start != space.slices[factor], start
        if not changed[factor]:
            continue
        first, last, count = starts[factor], starts[factor + 1], plan.widths[factor]
        sweep(COPY, axes, count, space.offsets, net.tables, values, values, start, NOWHERE, first)
        if operation == SUM:
            space.least[factor], space.scales[factor] = _rescale(values, first, last)
        else:
            for entry in range(first, last):
                values[entry] = np.log(values[entry])

    values[0] = 1.0 if operation == SUM else 0.0
    for factor in range(len(plan.tables) + 1, len(plan.widths)):
        left, right = plan.operands[factor, 0], plan.operands[factor, 1]
        changed[factor] = changed[left] or changed[right]
        if not changed[factor]:
            continue
        if operation == SUM and space.least[left] * space.least[right] < _UNDERFLOW:
            return False
        first, last = starts[factor], starts[factor + 1]
        _fill(values, first, last, 0.0 if operation == SUM else -np.inf)
        count = step_axes(plan, factor, axes, space.positions)
        a, b = starts[left], starts[right]
        sweep(operation, axes, count, space.offsets, values, values, values, a, b, first)
        if operation == SUM:
            space.least[factor], space.scales[factor] = _rescale(values, first, last)
    return True


@native
def downward(plan: Plan, space: Workspace, wanted: np.ndarray, operation: int) -> None:
    """Give each ``wanted`` factor its belief: the posterior over its variables."""
    values, beliefs, starts = space.values, space.beliefs, plan.starts
    beliefs[-1] = 1.0
    for factor in range(len(plan.widths) - 1, len(plan.tables), -1):
        left, right = plan.operands[factor, 0], plan.operands[factor, 1]
        if not (wanted[left] or wanted[right]):
            continue
        first, last, a, b = starts[factor], starts[factor + 1], starts[left], starts[right]
        _fill(beliefs, a, starts[left + 1], 0.0)
        _fill(beliefs, b, starts[right + 1], 0.0)
        count = step_axes(plan, factor, space.axes, space.positions)
        if operation != SUM:
            sweep(LOG_SHARE, space.axes, count, space.offsets, values, values, beliefs, a, b, first)
            continue
        # Each term gets the belief in proportion to its part in the sum.
        scale = space.scales[factor]
        for entry in range(np.uint64(first), np.uint64(last)):
            beliefs[entry] *= scale / values[entry] if values[entry] > 0 else 0.0
        sweep(SHARE, space.axes, count, space.offsets, values, values, beliefs, a, b, first)
        for entry in range(np.uint64(first), np.uint64(last)):
            beliefs[entry] *= values[entry] * (1 / scale)


@native
def read_marginal(plan: Plan, space: Workspace, position: int, marginal: np.ndarray) -> None:
    """Add up the belief of the factor that is this position's home."""
    factor, stride = plan.homes[position], 1
    for slot in range(plan.widths[factor]):
        if plan.scopes[factor, slot] < position:
            stride *= plan.sizes[plan.scopes[factor, slot]]
    entry, total = plan.starts[factor], 0.0
    while entry < plan.starts[factor + 1]:
        for state in range(len(marginal)):
            for _ in range(stride):
                marginal[state] += space.beliefs[entry]
                entry += 1
    for state in range(len(marginal)):
        total += marginal[state]
    for state in range(len(marginal)):
        marginal[state] /= total


@native
def best_states(plan: Plan, space: Workspace, states: np.ndarray) -> None:
    """After ``LOG_MAX``, fill in the states of the summed variables that reach the maximum."""
    values, axes, starts = space.values, space.axes, plan.starts
    for factor in range(len(plan.widths) - 1, len(plan.tables), -1):
        left, right = starts[plan.operands[factor, 0]], starts[plan.operands[factor, 1]]
        free, choices = 0, 1
        for axis in range(step_axes(plan, factor, axes, space.positions)):
            variable = plan.order[space.positions[axis]]
            if axes[axis, RESULT]:
                left += states[variable] * axes[axis, LEFT]
                right += states[variable] * axes[axis, RIGHT]
                continue
            for column in (SIZE, LEFT, RIGHT):
                axes[free, column] = axes[axis, column]
            space.positions[free], free, choices = variable, free + 1, choices * axes[axis, SIZE]
        chosen, best = 0, -np.inf
        for choice in range(choices):
            a, b, rest = left, right, choice
            for axis in range(free):
                rest, state = divmod(rest, axes[axis, SIZE])
                a, b = a + state * axes[axis, LEFT], b + state * axes[axis, RIGHT]
            if values[a] + values[b] > best:
                chosen, best = choice, values[a] + values[b]
        for axis in range(free):
            chosen, states[space.positions[axis]] = divmod(chosen, axes[axis, SIZE])


@native
def _slice_axes(net: Arrays, plan: Plan, factor: int, states: np.ndarray, axes: np.ndarray) -> int:
    """Describe the copy of a table's slice into its factor, and give the slice's start."""
    variable, stride = plan.tables[factor - 1], 1
    start = net.table_starts[variable]
    for entry in range(net.family_starts[variable], net.family_starts[variable + 1]):
        start += max(states[net.families[entry]], 0) * net.strides[entry]
        for slot in range(plan.widths[factor]):
            if plan.scopes[factor, slot] == plan.positions[net.families[entry]]:
                axes[slot, LEFT] = net.strides[entry]
    for slot in range(plan.widths[factor]):
        size = plan.sizes[plan.scopes[factor, slot]]
        axes[slot, SIZE], axes[slot, RIGHT], axes[slot, RESULT] = size, 0, stride
        stride *= size
    return start


@native
def _fill(values: np.ndarray, first: int, last: int, value: float) -> None:
    for entry in range(np.uint64(first), np.uint64(last)):
        values[entry] = value


@native
def _rescale(values: np.ndarray, first: int, last: int) -> tuple[float, float]:
    """Bring a factor's largest entry near one; give its least above zero, and the multiplier."""
    # Such floats sort as their bits do, and integer comparisons vectorise.
    bits, one = values.view(np.uint64), np.uint64(1)
    high, low = np.uint64(0), ~np.uint64(0)
    for entry in range(np.uint64(first), np.uint64(last)):
        high, low = max(high, bits[entry]), min(low, bits[entry] - one)
    if high == 0:
        return 1.0, 1.0
    largest, least = np.uint64(high).view(np.float64), np.uint64(low + one).view(np.float64)
    if _RESCALED_OUTSIDE[0] < largest < _RESCALED_OUTSIDE[1] or largest < _UNDERFLOW:
        return least, 1.0
    for entry in range(np.uint64(first), np.uint64(last)):
        values[entry] *= 1 / largest
    return least / largest, 1 / largest
