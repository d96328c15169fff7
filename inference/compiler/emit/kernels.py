"""Emits one loop nest: its values stay in registers, and its sums in per-lane accumulators."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from inference.compiler.emit import maths
from inference.compiler.emit.access import Position
from inference.compiler.emit.buffers import Buffers
from inference.compiler.emit.builder import INTEGER, REAL, Function, Value
from inference.compiler.ir import graph as g
from inference.compiler.ir.graph import Node
from inference.compiler.ir.index import Index
from inference.compiler.schedule import Coordinates, Schedule, Task, narrowed, source_point

_Combine = Callable[[Value, Value], Value]

# A running product is moved into the sum of logarithms before it leaves this range.
_PRODUCT_RANGE = 1e-290, 1e290
_LONGEST_PAIRED_BODY = 80
_MOST_WRITTEN_OUT = 8
_FEWEST_PACKED = 4


def _combiner(node: Node) -> tuple[_Combine, float]:
    return (maths.maximum, -math.inf) if node.op == "max" else (Value.__add__, 0.0)


def _tree(combine: _Combine, values: Sequence[Value]) -> Value:
    """Combine in four chains: short enough to overlap, long enough to fuse with products."""
    chains = list(values[:4])
    for k, value in enumerate(values[4:]):
        chains[k % 4] = combine(chains[k % 4], value)
    while len(chains) > 1:
        chains = [*chains[2:], combine(chains[0], chains[1])]
    return chains[0]


def _across_lanes(node: Node, value: Value) -> Value:
    if node.op != "max" or value.width == 1:
        return value.sum()
    return value.code.call(f"llvm.vector.reduce.fmaximum.{value.mangled}", [value], REAL, 1)


def _log(x: Value) -> Value:
    return maths.elementwise("log", [x], compact=True)


def _destinations(task: Task) -> dict[Coordinates, list[Coordinates]]:
    """The task's points, grouped by the place that they accumulate into."""
    assert task.nest is not None
    groups = defaultdict(list)
    for point in task.nest.points():
        key = list(point)
        for axis in task.node.attr if task.node.op in g.REDUCTIONS else ():
            key[axis] = 0 if isinstance(point[axis], int) else point[axis]
        groups[tuple(key)].append(point)
    return groups


def _varies(task: Task, loop: int) -> bool:
    assert task.nest is not None
    assert task.slots is not None
    return task.node.op == "scatter" or task.slots.varies(task.nest.axes.index(str(loop)))


@dataclass
class _Accumulator:
    """Lanes of a total; for a sum of logarithms, also of the product still to be added."""

    total: str
    product: str | None


class Kernels:
    """Emits the kernels of one schedule, in order."""

    def __init__(self, plan: Schedule, buffers: Buffers, lanes: int) -> None:
        self._plan, self._buffers, self._lanes = plan, buffers, lanes
        # For each node that accumulates: whether its buffer is combined with, not just written.
        self._combines: dict[Node, bool] = {}

    def emit(self, code: Function, tasks: list[Task]) -> None:
        assert tasks[0].nest is not None
        *outer, length = tasks[0].nest.loops or (1,)
        # Two registers at a time hide latency, but a long body would run out of them.
        work = (
            sum(math.prod(task.nest.shape) for task in tasks if task.nest)
            / math.prod(outer)
            / length
        )
        paired = length >= 12 * self._lanes and work <= _LONGEST_PAIRED_BODY
        block = min(length, self._lanes * (2 if paired else 1))
        writes = [task for task in tasks if task.slots is not None]
        for task in writes:
            self._prepare(code, task)
        in_lanes = [t for t in writes if length > 1 and not _varies(t, len(outer))]
        to_the_end = [t for t in in_lanes if not any(_varies(t, k) for k in range(len(outer)))]
        each_pass = [task for task in in_lanes if task not in to_the_end]
        zero = code.constant(0, 1, INTEGER)
        origin = Position(code, self._buffers, (zero,) * (len(outer) + 1), block, block)
        accumulators = self._open(origin, to_the_end)
        with ExitStack() as loops:
            counters = [loops.enter_context(code.loop(size)) for size in outer]
            start = replace(origin, counters=(*counters, zero))
            inner = self._open(start, each_pass)
            whole = length - length % block
            with code.loop(whole, block) as first:
                here = replace(origin, counters=(*counters, first))
                self._body(here, tasks, accumulators | inner)
            if whole < length:
                here = replace(origin, counters=(*counters, zero.like(whole)), width=length - whole)
                self._body(here, tasks, accumulators | inner)
            self._close(start, inner)
        self._close(origin, accumulators)

    def _prepare(self, code: Function, task: Task) -> None:
        """Clear a buffer before its first use, unless every element is written exactly once."""
        node = task.node
        if node in self._combines:
            return
        if node.op == "assemble":
            slots = np.concatenate([index.array.ravel() for index in node.attr])
            counts = np.bincount(slots, minlength=node.size)
            self._combines[node], clear = bool(counts.max() > 1), not (counts == 1).all()
        else:
            assert task.nest is not None
            varying = [_varies(task, k) for k in range(len(task.nest.loops))]
            once = node.op != "scatter" and not varying[-1] and len(set(varying[:-1])) <= 1
            self._combines[node] = clear = not once
        if clear:
            pointer, width = self._buffers.pointer(code, node), min(node.size, self._lanes)
            filler = code.constant(_combiner(node)[1], width)
            with code.loop(node.size - node.size % width, width) as first:
                code.store(filler, code.pointer(pointer, first))
            code.store(filler, code.pointer(pointer, node.size - width))

    def _open(
        self, at: Position, tasks: list[Task]
    ) -> dict[tuple[Task, Coordinates], _Accumulator]:
        def variable(first: float) -> str:
            return at.code.variable(at.code.constant(first, at.block))

        return {
            (task, key): _Accumulator(
                variable(_combiner(task.node)[1]),
                variable(1.0) if task.node.op == "sum_log" else None,
            )
            for task in tasks
            for key in _destinations(task)
        }

    def _close(
        self, at: Position, accumulators: dict[tuple[Task, Coordinates], _Accumulator]
    ) -> None:
        for (task, key), accumulator in accumulators.items():
            total = at.code.load(accumulator.total, at.block)
            if accumulator.product:
                total = total + _log(at.code.load(accumulator.product, at.block))
            self._write(at, task, key, _across_lanes(task.node, total))

    def _write(self, at: Position, task: Task, point: Coordinates, value: Value) -> None:
        assert task.slots is not None
        combine = _combiner(task.node)[0] if self._combines[task.node] else None
        at.store(value, at.address(task.node, task.slots, point), combine)

    def _body(
        self,
        at: Position,
        tasks: list[Task],
        accumulators: dict[tuple[Task, Coordinates], _Accumulator],
    ) -> None:
        values = _Values(at, {task.node for task in tasks if task.slots is None})
        long = sum(len(_destinations(task)) for task in tasks if task.node.op in maths.LONG)
        compact = long > (_MOST_WRITTEN_OUT if at.width == at.block else 2)
        products = []
        for task in tasks:
            node = task.node
            combine, neutral = _combiner(node)
            packed = _packed(values, task) if at.width == 1 else {}
            for key, points in _destinations(task).items():
                if node.op == "scatter":
                    value, flat = (values.get(operand, key).real() for operand in task.operands)
                    at.store(value, at.computed_address(node, flat), combine)
                    continue
                if node.op == "gather":
                    flat = values.get(node.args[1], key).real()
                    value = at.load(at.computed_address(self._plan.dense[node.args[0]], flat))
                elif task.slots is None and node.op not in g.REDUCTIONS:
                    args = [values.get(arg, key) for arg in node.args]
                    value = packed.get(key) or maths.elementwise(node.op, args, compact)
                else:
                    terms = [values.product(task.operands, point) for point in points]
                    if node.op == "sum_log" and (task, key) in accumulators:
                        products += [
                            (accumulators[task, key], _widened(t, at.block, 1.0)) for t in terms
                        ]
                        continue
                    value = _tree(
                        combine, list(map(_log, terms)) if node.op == "sum_log" else terms
                    )
                if task.slots is None:
                    own = narrowed(key, node.shape)
                    values.known[node, own] = value
                    if node in self._plan.stored:
                        at.store(value.real(), at.address(node, Index.dense(node.shape), own))
                elif (task, key) in accumulators:
                    total = accumulators[task, key].total
                    value = _widened(value, at.block, neutral)
                    at.code.store(combine(at.code.load(total, at.block), value), total)
                else:
                    self._write(at, task, key, value)
        for accumulator, factor in products:
            _multiply(accumulator, factor)


def _packed(values: "_Values", task: Task) -> dict[Coordinates, Value]:
    """Several scalar calls of one long function, done at once in the lanes of a vector."""
    points = list(_destinations(task)) if task.node.op in maths.LONG else []
    if len(points) < _FEWEST_PACKED:
        return {}
    lanes = [values.get(task.node.args[0], point).real() for point in points]
    result = maths.elementwise(task.node.op, [lanes[0].code.vector(lanes)], compact=True)
    return {point: result.lane(k) for k, point in enumerate(points)}


def _widened(value: Value, width: int, neutral: float) -> Value:
    if value.width == width:
        return value
    return value.shuffled([min(k, value.width) for k in range(width)], neutral)


def _multiply(accumulator: _Accumulator, factor: Value) -> None:
    """Zeros, negatives, NaN and near overflow all take the slow path, which is exact."""
    code, width, (low, high) = factor.code, factor.width, _PRODUCT_RANGE
    assert accumulator.product is not None
    before = code.load(accumulator.product, width)
    after = before * factor
    code.store(after, accumulator.product)
    with code.rarely((~((after > low) & (after < high))).any()):
        code.store(
            code.load(accumulator.total, width) + _log(before) + _log(factor), accumulator.total
        )
        code.store(before.like(1.0), accumulator.product)


class _Values:
    """The values of one pass through a kernel's body: computed there, or else loaded."""

    def __init__(self, at: Position, computed: set[Node]) -> None:
        self._at, self._computed = at, computed
        self.known: dict[tuple[Node, Coordinates], Value] = {}

    def product(self, operands: Sequence[Node], point: Coordinates) -> Value:
        if len(operands) == 1:
            return self.get(operands[0], point).real()
        # A row of a data matrix is cheaper to load again than to spill between its two uses.
        a, b = (
            self._at.constant(x, narrowed(point, x.shape), afresh=True)
            if x.op == "const"
            else self.get(x, point).real()
            for x in operands
        )
        return a * b

    def get(self, node: Node, point: Coordinates) -> Value:
        point = narrowed(point, node.shape)
        if (node, point) not in self.known:
            self.known[node, point] = self._read(node, point)
        return self.known[node, point]

    def _read(self, node: Node, point: Coordinates) -> Value:
        at = self._at
        if node.op == "const":
            return at.constant(node, point)
        if node.op == "expand":
            return self.get(node.args[0], point)
        if node.op != "take":
            return at.load(at.address(node, Index.dense(node.shape), point))
        if node.args[0] in self._computed:
            source = source_point(node, point)
            assert source is not None
            return self.get(node.args[0], source)
        return at.load(at.address(node.args[0], node.attr, point))
