"""Matrix operations on the last two axes, broadcast over the others.

Small triangular work is spelt out element by element, so that it fuses with its neighbours.
The rest becomes a node that calls LAPACK, with the order of the matrix first in `attr`.
"""

import numpy as np

from inference.compiler.ir import graph as g
from inference.compiler.ir.graph import Node
from inference.compiler.ir.index import Shape, pad

ROUTINES = ("cholesky", "solve_lower", "solve_right", "lu_diagonal")

_LARGEST_SPELT_OUT = 4


def dims(x: Node) -> Shape:
    return pad(x.shape, 2)


def transpose(x: Node) -> Node:
    return g.rearrange(x, 2, lambda at: at.swapaxes(-1, -2))


def diagonal(x: Node) -> Node:
    """Shape (..., n, n) -> (..., 1, n)."""
    return g.rearrange(x, 2, lambda at: at.diagonal(0, -2, -1)[..., None, :])


def lower_part(x: Node) -> Node:
    return g.where(np.tri(dims(x)[-1]), x, 0.0)


def matmul(a: Node, b: Node) -> Node:
    left = g.reshape(a, (*dims(a), 1))
    right = g.reshape(b, (*dims(b)[:-2], 1, *dims(b)[-2:]))
    product = g.reduce("dot", (left, right), [-2])
    *batch, rows, _, columns = pad(product.shape, 3)
    return g.reshape(product, (*batch, rows, columns))


def routine(op: str, args: list[Node], attr: tuple[int, ...]) -> Node:
    """A LAPACK node, with operands expanded to a common batch shape."""
    batch = np.broadcast_shapes(*(dims(arg)[:-2] for arg in args))
    args = [g.expand(arg, batch + dims(arg)[-2:]) for arg in args]
    matrix = (1, attr[0]) if op == "lu_diagonal" else dims(args[-1])[-2:]
    return Node(op, args, batch + matrix, attr)


def _entry(x: Node, row: int, column: int) -> Node:
    return g.select(g.select(x, -2, row), -1, column)


def cholesky(a: Node) -> Node:
    """The lower factor; its last diagonal entry is not positive when there is none."""
    n = dims(a)[-1]
    if n > _LARGEST_SPELT_OUT:
        return routine("cholesky", [a], (n,))
    factor = [[g.const(0.0)] * n for _ in range(n)]
    for i in range(n):
        for j in range(i + 1):
            rest = _entry(a, i, j) - g.add_all([factor[i][k] * factor[j][k] for k in range(j)])
            factor[i][j] = g.sqrt(rest) if i == j else rest / factor[j][j]
    return g.join([g.join(row, -1) for row in factor], -2)


def solve_lower(lower: Node, b: Node, transposed: bool = False) -> Node:
    """Solve `lower @ x = b`, or `lower.T @ x = b`, reading only the lower triangle."""
    n = dims(lower)[-1]
    if n > _LARGEST_SPELT_OUT:
        return routine("solve_lower", [lower, b], (n, transposed))
    rows: dict[int, Node] = {}
    for i in reversed(range(n)) if transposed else range(n):
        known = [_entry(lower, max(i, k), min(i, k)) * row for k, row in rows.items()]
        rows[i] = (g.select(b, -2, i) - g.add_all(known)) / _entry(lower, i, i)
    return g.join([rows[i] for i in range(n)], -2)


def solve_right(a: Node, b: Node) -> Node:
    """Solve `x @ a = b`; NaN when `a` is singular."""
    return routine("solve_right", [a, b], (dims(a)[-1],))


def inverse(a: Node) -> Node:
    return solve_right(a, g.const(np.eye(dims(a)[-1])))


def slogdet(a: Node) -> tuple[Node, Node]:
    """Sign and log absolute value of the determinant, each of shape (..., 1, 1)."""
    fixed = g.stop(a)
    # Pivots with the row swaps' signs folded in: their product is the determinant.
    pivots = routine("lu_diagonal", [fixed], (dims(a)[-1],))
    magnitude = g.total(g.log(g.absolute(pivots)), [-1])
    flips = g.apply("fmod", g.total(pivots < 0.0, [-1]), 2.0)
    surrogate = g.total(transpose(inverse(fixed)) * a, [-2, -1])
    return (1.0 - 2.0 * flips) * (magnitude > -np.inf), g.apply(
        "with_gradient", magnitude, surrogate
    )
