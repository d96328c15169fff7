"""Views a large node as rows: picks some of them, and says which are equal or linear."""

import math

import numpy as np

from inference.compiler.ir import graph as g
from inference.compiler.ir.graph import Node
from inference.compiler.ir.index import Index, Shape, broadcast_positions, pad, positions, unravel
from inference.compiler.ir.primitives import ELEMENTWISE

CHUNK = 4096
_DEEPEST = 100
# Elements that may be visited for each row. Nested reductions would otherwise multiply up.
_BUDGET = 2048


def restrict(node: Node, rows: np.ndarray, small: int) -> Node:
    """`node.flat[rows]`, computed from only what those rows need.

    Nodes of at most `small` elements are computed whole. In the result, every `take` reads one of
    those, and every other node has the rows on its last axis.
    """
    return _Restriction(small).visit(node, rows, 0)


class _Restriction:
    """Positions are keyed by identity, so each array of them is made once and kept."""

    def __init__(self, small: int) -> None:
        self._small, self._budget = small, _BUDGET
        self._made: dict[tuple[Node, int], Node] = {}
        self._moved: dict[tuple[object, int], np.ndarray] = {}

    def visit(self, x: Node, flat: np.ndarray, depth: int) -> Node:
        if (x, id(flat)) not in self._made:
            self._budget -= math.prod(flat.shape[:-1])
            self._made[x, id(flat)] = self._build(x, flat, depth + 1)
        return self._made[x, id(flat)]

    def _operands(self, x: Node, shape: Shape, flat: np.ndarray, depth: int) -> list[Node]:
        operands = []
        for arg in x.args:
            key = (shape, arg.shape), id(flat)
            if key not in self._moved:
                self._moved[key] = broadcast_positions(flat, shape, arg.shape)
            operands.append(self.visit(arg, self._moved[key], depth))
        return operands

    def _build(self, x: Node, flat: np.ndarray, depth: int) -> Node:
        if x.op == "const":
            return g.const(np.broadcast_to(x.attr[unravel(flat, x.shape)], flat.shape))
        if x.op == "expand":
            return self._operands(x, x.shape, flat, depth)[0]
        if x.size > self._small and depth < _DEEPEST and self._budget > 0:
            if x.op in ELEMENTWISE:
                return Node(x.op, self._operands(x, x.shape, flat, depth), flat.shape, x.attr)
            if x.op == "take":
                self._moved[x, id(flat)] = source = x.attr.at(flat)
                return self.visit(x.args[0], source, depth)
            full = g.broadcast_shape(*x.args) if x.op in g.REDUCTIONS else None
            if full and 2 * math.prod(full + flat.shape[:-1]) <= self._budget * x.size:
                self._moved[x, id(flat)] = terms = _terms(x, full, flat)
                return g.reduce(x.op, self._operands(x, full, terms, depth), [-terms.ndim])
        index = Index.of(flat)
        return Node("take", (x,), index.shape, index)


def _terms(reduction: Node, full: tuple[int, ...], flat: np.ndarray) -> np.ndarray:
    """Positions of the terms of the chosen results, along a new first axis."""
    dense, kept = Index.dense(full), pad(reduction.shape, len(full))
    starts = Index(kept, 0, dense.strides).at(flat)
    spans = tuple(size // keep for size, keep in zip(full, kept, strict=True))
    return Index(spans, 0, dense.strides).array.reshape((-1,) + (1,) * flat.ndim) + starts


def _mix(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def _fingerprint(restricted: Node) -> np.ndarray:
    """A 64-bit hash of each row's formula: the same hash means the same value for every input."""
    hashes: dict[Node, np.ndarray] = {}
    for x in _own_nodes(restricted):
        if x.op == "const":
            bits = np.ascontiguousarray(x.attr).view(np.uint64)
        elif x.op == "take":
            bits = np.atleast_1d(x.attr.array).astype(np.uint64)
        else:
            bits = np.zeros(1, np.uint64)
            for arg in x.args:
                bits = _mix(bits) + hashes[arg]
            if x.op in g.REDUCTIONS:
                # Terms are numbered, so that hashes in another order do not cancel.
                bits = _mix(
                    _mix(bits)
                    + positions(bits.shape[:1] + (1,) * (bits.ndim - 1)).astype(np.uint64)
                ).sum(0)
        hashes[x] = _mix(bits + np.uint64(0x9E3779B97F4A7C15))
    return hashes[restricted]


def _own_nodes(restricted: Node) -> list[Node]:
    """The nodes that `restrict` made, operands first."""
    inner = g.topological([restricted], lambda x: x.op == "take")
    reads = {x for user in inner for x in user.args if x.op == "take"}
    return sorted(reads, key=lambda x: x.serial) + inner if inner else [restricted]


def equal_rows(node: Node, rows: np.ndarray, small: int) -> tuple[np.ndarray, np.ndarray]:
    """The place in `rows` of the first row of each kind, and the kind of every row."""
    chunks = np.array_split(rows, math.ceil(len(rows) / CHUNK))
    hashes = np.concatenate([_fingerprint(restrict(node, chunk, small)) for chunk in chunks])
    _, first, kind = np.unique(hashes, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return first[order], np.argsort(order)[kind]


def has_repeats(node: Node, rows: np.ndarray, small: int) -> bool:
    """Whether many rows may be equal. Were half of them, this sample would hold about 32 pairs."""
    size = min(len(rows), 8 * math.isqrt(len(rows)))
    sample = np.sort(np.random.default_rng(0).choice(rows, size, replace=False))
    return len(equal_rows(node, sample, small)[0]) < size


def linear_form(restricted: Node, widest: int) -> tuple[list[Node], np.ndarray] | None:
    """`(sources, A)` such that the rows are `A @ [*elements of sources, 1]`, if they are linear."""
    nodes, count = _own_nodes(restricted), restricted.size
    sources = sorted({x.args[0] for x in nodes if x.op == "take"}, key=lambda x: x.serial)
    starts = np.cumsum([0, *(source.size for source in sources)])
    width = int(starts[-1]) + 1
    if width > widest:
        return None
    matrix, rows = np.zeros(count * width), np.arange(count) * width
    weights: dict[Node, np.ndarray] = {restricted: np.ones(count)}

    def send(arg: Node, weight: np.ndarray) -> None:
        weights[arg] = weights.get(arg, 0.0) + np.broadcast_to(weight, pad(arg.shape, weight.ndim))

    for x in reversed(nodes):
        if x not in weights:
            continue
        weight = weights.pop(x)
        if x.op in ("const", "take"):
            column = (
                width - 1 if x.op == "const" else starts[sources.index(x.args[0])] + x.attr.array
            )
            slots, values = np.broadcast_arrays(
                rows + column, weight * x.attr if x.op == "const" else weight
            )
            matrix += np.bincount(slots.ravel(), values.ravel(), matrix.size)
        elif x.op in ("add", "sub", "neg", "sum"):
            for k, arg in enumerate(x.args):
                send(arg, -weight if (x.op, k) in (("neg", 0), ("sub", 1)) else weight)
        elif x.op in ("mul", "dot") and any(arg.op == "const" for arg in x.args):
            known, other = sorted(x.args, key=lambda arg: arg.op != "const")
            send(other, weight * known.attr)
        else:
            return None
    return sources, matrix.reshape(count, width)
