"""The one loop over the joint states of two factors, and the operations that it can do."""

import math
from typing import Any

import numpy as np

from inference import jit
from pyro_models.bayesian_network.exact.planning import MAX_AXES, Plan
from pyro_models.bayesian_network.exact.pruning import native

# The first three make a factor from two. The next two share its belief out to those two.
# They are NumPy integers, as Numba compiles a function anew for each Python constant passed to it.
SUM, LOG_SUM, LOG_MAX, SHARE, LOG_SHARE, COPY = np.arange(6)
NOWHERE: Any = np.int64(0)  # the start of the operand that COPY lacks
# An axis is a row of: its size, its strides in the two operands and the result, and a counter.
SIZE, LEFT, RIGHT, RESULT, COUNTER = range(5)
_VECTOR, _SHORT, _LONG = 5, 16, 1024


@native
def loop_space(plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    """Room for the axes of a step, and for the offsets of its innermost block."""
    longest = _LONG
    for size in plan.sizes:
        longest = max(longest, _SHORT * size)
    return np.empty((2 * MAX_AXES, 5), np.int64), np.empty((4, longest), np.uint64)


@native
def step_axes(plan: Plan, result: int, axes: np.ndarray, positions: np.ndarray) -> int:
    """Fill in the axes of the step that makes ``result``, and their positions; give how many."""
    scopes, widths, none = plan.scopes, plan.widths, len(plan.sizes)
    left, right = plan.operands[result, 0], plan.operands[result, 1]
    i, j, k, count = 0, 0, 0, 0
    left_stride, right_stride, result_stride = 1, 1, 1
    while i < widths[left] or j < widths[right]:
        first = scopes[left, i] if i < widths[left] else none
        second = scopes[right, j] if j < widths[right] else none
        positions[count] = position = min(first, second)
        size = plan.sizes[position]
        axes[count, SIZE], axes[count, LEFT], axes[count, RIGHT], axes[count, RESULT] = (
            size,
            0,
            0,
            0,
        )
        if first == position:
            axes[count, LEFT], left_stride, i = left_stride, left_stride * size, i + 1
        if second == position:
            axes[count, RIGHT], right_stride, j = right_stride, right_stride * size, j + 1
        if k < widths[result] and scopes[result, k] == position:
            axes[count, RESULT], result_stride, k = result_stride, result_stride * size, k + 1
        count += 1
    return count


@jit.cached(nogil=True, error_model="numpy", fastmath={"contract", "reassoc"})
def sweep(
    operation: int,
    axes: np.ndarray,
    count: int,
    offsets: np.ndarray,
    source: np.ndarray,
    values: np.ndarray,
    beliefs: np.ndarray,
    left: int,
    right: int,
    result: int,
) -> None:
    """Visit every joint state. The operands start at ``source[left]`` and ``values[right]``.

    Most axes have too few states for a loop of their own, so the offsets of several are tabulated
    and run as one block. A long first axis, along which both operands are contiguous, becomes a
    vector ``run`` within the block. Unsigned indices skip Numba's test for negative ones.
    """
    total = 1
    for axis in range(count):
        total *= axes[axis, SIZE]
        axes[axis, COUNTER] = 0
    run, inner, block = np.uint64(1), 0, 1
    is_linear = operation in (SUM, SHARE)
    if is_linear and count and axes[0, SIZE] >= _VECTOR and axes[0, LEFT] == axes[0, RIGHT] == 1:
        run, inner, total = np.uint64(axes[0, SIZE]), 1, total // axes[0, SIZE]
    is_summed = axes[0, RESULT] == 0
    offsets[LEFT, 0] = offsets[RIGHT, 0] = offsets[RESULT, 0] = 0
    while inner < count and (
        block < _SHORT or (block * block < total and block * axes[inner, SIZE] <= _LONG)
    ):
        for column in (LEFT, RIGHT, RESULT):
            stride = np.uint64(axes[inner, column])
            for i in range(block * (axes[inner, SIZE] - 1)):
                offsets[column, np.uint64(i + block)] = offsets[column, i] + stride
        block, inner = block * axes[inner, SIZE], inner + 1

    for _ in range(total // block):
        a, b, c = np.uint64(left), np.uint64(right), np.uint64(result)
        if operation == COPY:
            for i in range(block):
                values[c + offsets[RESULT, i]] = source[a + offsets[LEFT, i]]
        elif operation == SUM and run == 1:
            for i in range(block):
                product = source[a + offsets[LEFT, i]] * values[b + offsets[RIGHT, i]]
                values[c + offsets[RESULT, i]] += product
        else:
            for i in range(block):
                x, y, z = a + offsets[LEFT, i], b + offsets[RIGHT, i], c + offsets[RESULT, i]
                if operation == SUM and is_summed:
                    dot = 0.0
                    for j in range(run):
                        dot += source[x + j] * values[y + j]
                    values[z] += dot
                elif operation == SUM:
                    for j in range(run):
                        values[z + j] += source[x + j] * values[y + j]
                elif operation == SHARE and run == 1:
                    share = source[x] * values[y] * beliefs[z]
                    beliefs[x] += share
                    beliefs[y] += share
                elif operation == SHARE:
                    for j in range(run):
                        share = source[x + j] * values[y + j] * beliefs[z if is_summed else z + j]
                        beliefs[x + j] += share
                        beliefs[y + j] += share
                elif operation == LOG_MAX:
                    values[z] = max(values[z], source[x] + values[y])
                elif source[x] + values[y] == -np.inf:
                    continue
                elif operation == LOG_SUM:
                    term = source[x] + values[y]
                    values[z] = max(values[z], term) + math.log1p(math.exp(-abs(values[z] - term)))
                else:
                    share = beliefs[z] * math.exp(source[x] + values[y] - values[z])
                    beliefs[x] += share
                    beliefs[y] += share
        for axis in range(inner, count):
            axes[axis, COUNTER] += 1
            carries = axes[axis, COUNTER] == axes[axis, SIZE]
            moves = 1 - axes[axis, SIZE] if carries else 1
            left += moves * axes[axis, LEFT]
            right += moves * axes[axis, RIGHT]
            result += moves * axes[axis, RESULT]
            if not carries:
                break
            axes[axis, COUNTER] = 0
