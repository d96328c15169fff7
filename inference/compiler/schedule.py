"""Groups nodes into few loop nests, so that data is read once and temporaries stay in registers.

Each node loops over its long axes, the last of them in SIMD lanes, and is unrolled over its short
ones. Nodes with the same loops share a kernel unless one needs another's finished result.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

from inference.compiler.ir import graph as g
from inference.compiler.ir import linalg
from inference.compiler.ir.graph import Node
from inference.compiler.ir.index import Index, Shape, pad, row_major_strides

# The longest kernel without loops, in elements: LLVM is superlinear in the length of a block.
_LONGEST_STRAIGHT_LINE = 400
_FEWEST_BLAS_PRODUCTS = 4000

# A place along one axis: a number, or the name of a loop of the kernel ("0" is the outermost).
Coordinate = int | str
Coordinates = tuple[Coordinate, ...]


@dataclass(frozen=True)
class Nest:
    """How an array is traversed: the loops' lengths, and the loop of each axis or None."""

    shape: Shape
    loops: Shape
    axes: tuple[str | None, ...]

    def points(self) -> Iterator[Coordinates]:
        """One set of coordinates for each unrolled element."""
        choices = [
            [loop] if loop else range(n) for loop, n in zip(self.axes, self.shape, strict=True)
        ]
        return itertools.product(*choices)


@cache
def nest_for(shape: Shape, wide: bool = False) -> Nest:
    """`wide` unrolls far more, which suits the few instructions of a product with data."""
    by_size = sorted(range(len(shape)), key=lambda axis: shape[axis])
    longest = max(shape, default=1)
    each, together = (64, 128) if wide and longest >= 128 else (7, 12) if longest >= 32 else (4, 16)
    unrolled = 1
    while by_size and shape[by_size[0]] <= each and unrolled * shape[by_size[0]] <= together:
        unrolled *= shape[by_size.pop(0)]
    looped = sorted(by_size)
    if looped and shape[looped[-1]] < 8:
        looped.append(looped.pop(looped.index(by_size[-1])))
    axes = tuple(str(looped.index(axis)) if axis in looped else None for axis in range(len(shape)))
    return Nest(shape, tuple(shape[axis] for axis in looped), axes)


def narrowed(point: Coordinates, shape: Shape) -> Coordinates:
    """The coordinates of `point` in an operand that is broadcast to it."""
    own = point[len(point) - len(shape) :]
    return tuple(at if size > 1 else 0 for at, size in zip(own, shape, strict=True))


def source_point(take: Node, point: Coordinates) -> Coordinates | None:
    """The same element's coordinates in the operand of a `take`, if its loops carry over."""
    index, shape = take.attr, take.args[0].shape
    strides, rest, loops = row_major_strides(shape), index.offset, {}
    for axis, at in enumerate(point):
        if isinstance(at, int):
            rest += at * index.strides[axis]
            continue
        matches = [
            k
            for k, pair in enumerate(zip(shape, strides, strict=True))
            if pair == (index.shape[axis], index.strides[axis])
        ]
        if not matches or matches[0] in loops:
            return None
        loops[matches[0]] = at
    if index.table is not None:
        rest += int(
            index.table[
                tuple(
                    at if size > 1 else 0 for at, size in zip(point, index.table.shape, strict=True)
                )
            ]
        )
    fixed = [
        rest // stride % size if stride else 0 for size, stride in zip(shape, strides, strict=True)
    ]
    if any(fixed[axis] for axis in loops):
        return None
    return tuple(loops.get(axis, at) for axis, at in enumerate(fixed))


@dataclass(eq=False)
class Task:
    """Work for one node. With `slots`, the product of `operands` is accumulated at those places;
    otherwise the node's value is computed in registers. With no `nest` it is a library call."""

    node: Node
    nest: Nest | None
    operands: tuple[Node, ...]
    slots: Index | None = None
    # Tasks to run first, and whether each must have finished in an earlier kernel.
    needs: dict[Task, bool] = field(default_factory=dict)


@dataclass
class Schedule:
    """Kernels in order, the nodes that need memory, and the dense node for each one asked for."""

    kernels: list[list[Task]]
    stored: set[Node]
    dense: dict[Node, Node]
    outputs: list[Node]


def gemm_axes(node: Node) -> tuple[int, int, int] | None:
    """The row, column and summed axes of a `dot` that BLAS should do."""
    full = g.broadcast_shape(*node.args)
    left, right = (pad(arg.shape, len(full)) for arg in node.args)
    long = [axis for axis in range(-len(full), 0) if full[axis] > 1]
    rows, columns = ([axis for axis in long if other[axis] == 1] for other in (right, left))
    if not (len(rows) == len(columns) == len(node.attr) == 1) or node.attr[0] in rows + columns:
        return None
    axes = rows[0], columns[0], node.attr[0]
    sizes = [full[axis] for axis in axes]
    if min(sizes) <= 4 or math.prod(sizes) < _FEWEST_BLAS_PRODUCTS:
        return None
    # BLAS needs each matrix to be contiguous along one of its axes.
    shapes = (left, right, pad(node.shape, len(full)))
    contiguous = all(any(row_major_strides(s)[axis] == 1 for axis in axes) for s in shapes)
    return axes if contiguous else None


def _tasks(node: Node) -> list[Task]:
    if node.op in ("input", "const", "take", "expand"):
        return []
    if node.op in linalg.ROUTINES or node.op == "scan" or (node.op == "dot" and gemm_axes(node)):
        return [Task(node, None, node.args)]
    if node.op == "assemble":
        pieces = zip(node.args, node.attr, strict=True)
        return [Task(node, nest_for(piece.shape), (piece,), slots) for piece, slots in pieces]
    if node.op == "scatter":
        shape = node.args[0].shape
        return [Task(node, nest_for(shape), node.args, Index(shape, 0, (0,) * len(shape)))]
    if node.op not in g.REDUCTIONS:
        return [Task(node, nest_for(node.shape), node.args)]
    full = g.broadcast_shape(*node.args)
    small = max(full) * 4
    wide = node.op == "dot" and all(arg.op == "const" or arg.size <= small for arg in node.args)
    nest = nest_for(full, wide)
    if all(nest.axes[axis] is None for axis in node.attr):
        return [Task(node, nest, node.args)]
    return [
        Task(node, nest, node.args, Index(full, 0, row_major_strides(pad(node.shape, len(full)))))
    ]


class _Planner:
    def __init__(self) -> None:
        self.tasks: dict[Node, list[Task]] = {}
        self.dense: dict[Node, Node] = {}

    def add(self, node: Node) -> Node:
        self.tasks[node] = _tasks(node)
        for task in self.tasks[node]:
            for k, operand in enumerate(task.operands):
                if task.nest is None or (node.op == "gather" and k == 0):
                    self._need(task, self._in_memory(operand), None)
                else:
                    points = task.nest.points() if task.nest.loops else ()
                    self._need(task, operand, [narrowed(at, operand.shape) for at in points])
        return node

    def _in_memory(self, node: Node) -> Node:
        """A node with the same elements that lies in memory in row-major order."""
        if node not in self.dense:
            is_view = node.op == "expand" or (node.op == "take" and not node.attr.is_dense)
            self.dense[node] = self.add(g.apply("copy", node)) if is_view else node
        return self.dense[node]

    def _need(self, task: Task, node: Node, points: list[Coordinates] | None) -> None:
        """`task` reads `node` at `points`; None is anywhere."""
        while node.op in ("take", "expand"):
            if points is not None:
                moved = [
                    source_point(node, at)
                    if node.op == "take"
                    else narrowed(at, node.args[0].shape)
                    for at in points
                ]
                points = None if None in moved else moved  # type: ignore[assignment]
            node = node.args[0]
        for producer in self.tasks[node]:
            nest = producer.nest
            shared = (
                points is not None
                and nest is not None
                and task.nest is not None
                and producer.slots is None
                and nest.loops == task.nest.loops
                and all(_loops_of(at) == _own_loops(producer) for at in points)
            )
            task.needs[producer] = task.needs.get(producer, False) or not shared


def _loops_of(point: Coordinates) -> tuple[str | None, ...]:
    return tuple(at if isinstance(at, str) else None for at in point)


def _own_loops(task: Task) -> tuple[str | None, ...]:
    assert task.nest is not None
    return task.nest.axes[len(task.nest.axes) - len(task.node.shape) :]


def schedule(outputs: Sequence[Node]) -> Schedule:
    """Plan the computation of simplified `outputs`, each into a buffer of its own."""
    planner = _Planner()
    for node in g.topological(outputs):
        planner.add(node)
    results: list[Node] = []
    for output in outputs:
        reusable = planner.tasks[output] and output not in results
        results.append(output if reusable else planner.add(g.apply("copy", output)))
    tasks = [task for group in planner.tasks.values() for task in group]
    kernels = _kernels(tasks)
    home = {task: k for k, kernel in enumerate(kernels) for task in kernel}
    stored = {need.node for task in tasks for need in task.needs if home[need] != home[task]}
    return Schedule(kernels, stored | set(results), planner.dense, results)


def _kernels(tasks: list[Task]) -> list[list[Task]]:
    """List scheduling. Short loops go first, so that as much as possible waits for a long one."""
    rank = {task: k for k, task in enumerate(tasks)}
    waiting = {task: len(task.needs) for task in tasks}
    users = defaultdict(list)
    for task in tasks:
        for need, finished in task.needs.items():
            users[need, finished].append(task)
    ready: dict[Shape | None, list[tuple[int, Task]]] = defaultdict(list)

    def release(candidates: list[Task], step: int = 1) -> None:
        for task in candidates:
            waiting[task] -= step
            if not waiting[task]:
                heapq.heappush(ready[task.nest.loops if task.nest else None], (rank[task], task))

    release(tasks, 0)
    kernels = []
    while ready:
        loops = min(ready, key=lambda loops: math.prod(loops or ()))
        kernel: list[Task] = []
        length = 0
        while ready[loops] and length < _LONGEST_STRAIGHT_LINE:
            task = heapq.heappop(ready[loops])[1]
            kernel.append(task)
            release(users[task, False])
            if task.nest is None:
                break
            length += 1 if loops else math.prod(task.nest.shape)
        for task in kernel:
            release(users[task, True])
        if not ready[loops]:
            del ready[loops]
        kernels.append(kernel)
    return kernels
