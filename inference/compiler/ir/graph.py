"""Graph nodes and their constructors.

A node is a dense float64 array. Shapes have no leading axes of size one, operands broadcast
as in NumPy, axes count from the right and reductions keep theirs. Besides the elementwise
operations of `primitives` there are:

====================  ==========================================================================
input, const          a placeholder; the array in `attr`
expand                the operand broadcast to the node's shape
take                  `operand.flat[attr]`, for a static `Index`
assemble              zeros, plus each operand added at its `Index` in `attr`
gather, scatter       the same pair, with flat positions that are computed at run time
sum, max, sum_log     reductions over the axes in `attr`; `sum_log` is the sum of logarithms
dot                   the sum of the product of two operands over the axes in `attr`
scan                  the states of a recurrence; see `loops`
cholesky, solve, ...  matrix routines; see `linalg`
unsupported           a value that cannot be computed, for the reason in `attr`
====================  ==========================================================================

Constructors never simplify, so that a Python loop leaves the same nodes in every iteration.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from inference.compiler.ir.index import Index, Shape, pad, positions, strip

REDUCTIONS = ("sum", "max", "sum_log", "dot")

_serials = itertools.count()


class Node:
    """One array-valued operation. Nodes compare by identity; operators build new ones."""

    __slots__ = ("args", "attr", "op", "origin", "serial", "shape", "size")
    __array_ufunc__ = None

    def __init__(self, op: str, args: Sequence[Node], shape: Shape, attr: Any = None) -> None:
        self.op = op
        self.args = tuple(args)
        self.shape = strip(shape)
        self.size = math.prod(shape)
        self.attr = attr
        # Operands are always older than their users, so this is a topological order.
        self.serial = next(_serials)
        # The place in the user's program that made the node; iterations of a loop share it.
        self.origin: Hashable = None

    def __repr__(self) -> str:
        operands = ", ".join(f"%{arg.serial}" for arg in self.args)
        return f"%{self.serial} = {self.op}({operands}): {self.shape}"

    def with_args(self, args: Sequence[Node]) -> Node:
        """The same operation on other operands of the same shapes."""
        return self if tuple(args) == self.args else Node(self.op, args, self.shape, self.attr)

    def __add__(self, other: Operand) -> Node:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Node:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Node:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Node:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Node:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return apply("div", other, self)

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __lt__(self, other: Node | float) -> Node:
        return apply("lt", self, other)

    def __le__(self, other: Node | float) -> Node:
        return apply("le", self, other)

    def __gt__(self, other: Node | float) -> Node:
        return apply("lt", other, self)

    def __ge__(self, other: Node | float) -> Node:
        return apply("le", other, self)

    def __and__(self, other: Operand) -> Node:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Node:
        return apply("or", self, other)

    def __invert__(self) -> Node:
        return apply("not", self)


Operand = Node | float | np.ndarray


def topological(outputs: Iterable[Node], known: Callable[[Node], bool] | None = None) -> list[Node]:
    """The nodes that `outputs` need, operands first, without entering those that are `known`."""
    found: set[Node] = set()
    pending = list(outputs)
    while pending:
        node = pending.pop()
        if node not in found and not (known and known(node)):
            found.add(node)
            pending.extend(node.args)
    return sorted(found, key=lambda node: node.serial)


def substitute(outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """`outputs` with some nodes replaced by others of the same shapes."""
    new = dict(replacements)
    for node in topological(outputs, replacements.__contains__):
        new[node] = node.with_args([new[arg] for arg in node.args])
    return [new[output] for output in outputs]


def placeholder(shape: Shape) -> Node:
    return Node("input", (), shape)


def const(value: Any) -> Node:
    array = np.asarray(value, dtype=np.float64)
    return Node("const", (), array.shape, array.reshape(strip(array.shape)))


def as_node(value: Operand) -> Node:
    return value if isinstance(value, Node) else const(value)


def scalar_value(node: Node) -> float | None:
    """The value of a scalar constant; None for any other node."""
    return float(node.attr) if node.op == "const" and not node.shape else None


def broadcast_shape(*nodes: Node) -> Shape:
    shapes = {node.shape for node in nodes} - {()}
    return np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())


def apply(op: str, *operands: Operand) -> Node:
    """An elementwise operation."""
    args = [as_node(operand) for operand in operands]
    return Node(op, args, broadcast_shape(*args))


def unary(op: str) -> Callable[[Operand], Node]:
    return lambda x: apply(op, x)


exp, log, log1p, sqrt, square = map(unary, ("exp", "log", "log1p", "sqrt", "square"))
absolute, reciprocal, sigmoid, softplus = map(unary, ("abs", "reciprocal", "sigmoid", "softplus"))
stop = unary("stop")


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Node:
    return apply("where", condition, if_true, if_false)


def equal(a: Operand, b: Operand) -> Node:
    return apply("eq", a, b)


def sign(x: Node) -> Node:
    return (x > 0.0) - (x < 0.0)


def expand(x: Operand, shape: Shape) -> Node:
    node = as_node(x)
    return node if node.shape == strip(shape) else Node("expand", (node,), shape)


def take(x: Node, index: Index | np.ndarray) -> Node:
    index = index if isinstance(index, Index) else Index.of(np.asarray(index))
    if index.shape == x.shape and index.is_dense:
        return x
    return Node("take", (x,), index.shape, index)


def reshape(x: Node, shape: Shape) -> Node:
    return take(x, Index.dense(shape))


def rearrange(x: Node, rank: int, move: Callable[[np.ndarray], np.ndarray]) -> Node:
    """Apply a NumPy view, such as a slice or a transpose, to `x` seen with `rank` axes."""
    return take(x, move(positions(pad(x.shape, rank))))


def select(x: Node, axis: int, start: int, length: int = 1) -> Node:
    """A slice along a negative axis, which is kept."""
    whole = Index.dense(x.shape)
    if -axis > len(x.shape):
        return x
    shape = list(x.shape)
    shape[axis] = length
    strides = [stride * (size > 1) for stride, size in zip(whole.strides, shape, strict=True)]
    kept = strip(tuple(shape))
    offset = start * whole.strides[axis]
    return take(x, Index(kept, offset, tuple(strides[len(shape) - len(kept) :])))


def assemble(shape: Shape, pieces: Sequence[tuple[Node, Index]]) -> Node:
    if not pieces:
        return expand(0.0, shape)
    values, indices = zip(*pieces, strict=True)
    return Node("assemble", values, shape, indices)


def concatenate(parts: Sequence[Node]) -> Node:
    """All elements of `parts` in one vector."""
    offsets = [0, *itertools.accumulate(part.size for part in parts)]
    pieces = [(part, Index.dense(part.shape, at)) for part, at in zip(parts, offsets, strict=False)]
    return assemble((offsets[-1],), pieces)


def join(parts: Sequence[Node], axis: int) -> Node:
    """Stack along a negative axis on which every part has size one."""
    shape = list(pad(broadcast_shape(*parts), -axis))
    slab = tuple(shape)
    shape[axis] = len(parts)
    slots = positions(tuple(shape))
    return assemble(
        tuple(shape),
        [(expand(part, slab), Index.of(slots.take([k], axis))) for k, part in enumerate(parts)],
    )


def collect(sources: Sequence[Node], owner: np.ndarray, position: np.ndarray) -> Node:
    """The array whose elements are `sources[owner].flat[position]`."""
    flat_owner, flat_position = owner.ravel(), position.ravel()
    if (flat_owner == flat_owner[0]).all():
        return take(sources[flat_owner[0]], position)
    order = np.argsort(flat_owner, kind="stable")
    pieces = []
    for slots in np.split(order, np.flatnonzero(np.diff(flat_owner[order])) + 1):
        source, wanted = sources[flat_owner[slots[0]]], flat_position[slots]
        if slots.size == source.size and (slots.size == 1 or np.bincount(wanted).max() == 1):
            # Placing a source whole keeps its axes, and with them its loops.
            pieces.append((source, Index.of(slots[np.argsort(wanted)].reshape(source.shape))))
        else:
            pieces.append((take(source, wanted), Index.of(slots)))
    return assemble(owner.shape, pieces)


def gather(x: Node, flat: Node) -> Node:
    return Node("gather", (x, flat), flat.shape)


def scatter(values: Node, flat: Node, shape: Shape) -> Node:
    common = broadcast_shape(values, flat)
    return Node("scatter", (expand(values, common), expand(flat, common)), shape)


def reduce(op: str, args: Sequence[Node], axes: Iterable[int] | None = None) -> Node:
    """One of `REDUCTIONS` over negative axes; all of them by default."""
    shape = list(broadcast_shape(*args))
    present = [axis for axis in range(-len(shape), 0) if shape[axis] > 1]
    reduced = tuple(present if axes is None else sorted(set(axes).intersection(present)))
    if not reduced:
        return args[0] * args[1] if op == "dot" else log(args[0]) if op == "sum_log" else args[0]
    for axis in reduced:
        shape[axis] = 1
    return Node(op, args, tuple(shape), reduced)


def total(x: Node, axes: Iterable[int] | None = None) -> Node:
    return reduce("sum", (x,), axes)


def axes_beyond(shape: Shape, smaller: Shape) -> list[int]:
    """The negative axes along which `smaller` is broadcast to reach `shape`."""
    padded = pad(smaller, len(shape))
    return [axis for axis in range(-len(shape), 0) if padded[axis] == 1 < shape[axis]]


def add_all(terms: Sequence[Node]) -> Node:
    """A balanced sum, whose additions do not wait for one another."""
    if len(terms) <= 1:
        return terms[0] if terms else const(0.0)
    middle = len(terms) // 2
    return add_all(terms[:middle]) + add_all(terms[middle:])
