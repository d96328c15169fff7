"""Reverse-mode differentiation by a table of rules. At kinks it follows torch."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from inference.compiler.errors import Unsupported
from inference.compiler.ir import graph as g
from inference.compiler.ir import linalg
from inference.compiler.ir.graph import Node, apply, exp, reciprocal, sqrt, square, where
from inference.compiler.ir.index import Index, pad
from inference.compiler.ir.linalg import matmul, transpose
from inference.compiler.ir.loops import Stepped, scan, state_rows, vectorize
from inference.compiler.ir.primitives import PREDICATES
from inference.compiler.optimize.rules import gap

_FLAT = {*PREDICATES, "floor", "trunc", "rint"}
_LARGEST_EXPLICIT_JACOBIAN = 2
_ERF_SLOPE = 2 / math.sqrt(math.pi)
_LOG_ROOT_TAU = 0.5 * math.log(2 * math.pi)


def _share(wins: Node, ties: Node) -> Node:
    return where(ties, 0.5, ~wins)


def _gamma_density(a: Node, x: Node) -> Node:
    return exp((a - 1.0) * g.log(x) - x - apply("lgamma", a))


# For each elementwise operation, the derivative in each operand, given the result and operands.
_SLOPES: dict[str, Sequence[Callable[..., Node | float] | None]] = {
    "add": (lambda y, a, b: 1.0, lambda y, a, b: 1.0),
    "sub": (lambda y, a, b: 1.0, lambda y, a, b: -1.0),
    "mul": (lambda y, a, b: b, lambda y, a, b: a),
    "div": (lambda y, a, b: reciprocal(b), lambda y, a, b: -y * reciprocal(b)),
    "neg": (lambda y, x: -1.0,),
    "abs": (lambda y, x: g.sign(x),),
    "square": (lambda y, x: 2.0 * x,),
    "reciprocal": (lambda y, x: -square(y),),
    "sqrt": (lambda y, x: 0.5 * reciprocal(y),),
    "pow": (
        lambda y, a, b: where(g.equal(b, 0.0), 0.0, b * apply("pow", a, b - 1.0)),
        lambda y, a, b: where(g.equal(a, 0.0) & (b >= 0.0), 0.0, y * g.log(a)),
    ),
    "maximum": (
        lambda y, a, b: _share(a < b, g.equal(a, b)),
        lambda y, a, b: _share(b < a, g.equal(a, b)),
    ),
    "minimum": (
        lambda y, a, b: _share(a > b, g.equal(a, b)),
        lambda y, a, b: _share(b > a, g.equal(a, b)),
    ),
    "fmod": (lambda y, a, b: 1.0, lambda y, a, b: -apply("trunc", a / b)),
    "exp": (lambda y, x: y,),
    "expm1": (lambda y, x: y + 1.0,),
    "log": (lambda y, x: reciprocal(x),),
    "log1p": (lambda y, x: reciprocal(1.0 + x),),
    "logaddexp": (lambda y, a, b: g.sigmoid(gap(a, b)), lambda y, a, b: g.sigmoid(-gap(a, b))),
    "softplus": (lambda y, x: g.sigmoid(x),),
    "sigmoid": (lambda y, x: y * (1.0 - y),),
    "xlogy": (
        lambda y, a, b: where(g.equal(a, 0.0) & (b <= 0.0), 0.0, g.log(b)),
        lambda y, a, b: where(g.equal(a, 0.0), 0.0, a * reciprocal(b)),
    ),
    "sin": (lambda y, x: apply("cos", x),),
    "cos": (lambda y, x: -apply("sin", x),),
    "tan": (lambda y, x: 1.0 + square(y),),
    "asin": (lambda y, x: reciprocal(sqrt(1.0 - square(x))),),
    "acos": (lambda y, x: -reciprocal(sqrt(1.0 - square(x))),),
    "atan": (lambda y, x: reciprocal(1.0 + square(x)),),
    "atan2": (
        lambda y, a, b: b * reciprocal(square(a) + square(b)),
        lambda y, a, b: -a * reciprocal(square(a) + square(b)),
    ),
    "sinh": (lambda y, x: apply("cosh", x),),
    "cosh": (lambda y, x: apply("sinh", x),),
    "tanh": (lambda y, x: 1.0 - square(y),),
    "asinh": (lambda y, x: reciprocal(sqrt(square(x) + 1.0)),),
    "acosh": (lambda y, x: reciprocal(sqrt(square(x) - 1.0)),),
    "atanh": (lambda y, x: reciprocal(1.0 - square(x)),),
    "erf": (lambda y, x: _ERF_SLOPE * exp(-square(x)),),
    "erfc": (lambda y, x: -_ERF_SLOPE * exp(-square(x)),),
    "erfcx": (lambda y, x: 2.0 * x * y - _ERF_SLOPE,),
    "erfinv": (lambda y, x: exp(square(y)) / _ERF_SLOPE,),
    "ndtri": (lambda y, x: exp(0.5 * square(y) + _LOG_ROOT_TAU),),
    "log_ndtr": (lambda y, x: exp(-0.5 * square(x) - _LOG_ROOT_TAU - y),),
    "lgamma": (lambda y, x: apply("digamma", x),),
    "digamma": (lambda y, x: apply("trigamma", x),),
    "i0e": (lambda y, x: apply("i1e", x) - g.sign(x) * y,),
    "i1e": (
        lambda y, x: where(g.equal(x, 0.0), 0.5, apply("i0e", x) - y * (g.sign(x) + reciprocal(x))),
    ),
    "gammainc": (None, lambda y, a, x: _gamma_density(a, x)),
    "gammaincc": (None, lambda y, a, x: -_gamma_density(a, x)),
}


def _unbroadcast(adjoint: Node, full: tuple[int, ...], operand: Node) -> Node:
    return g.total(g.expand(adjoint, full), g.axes_beyond(full, operand.shape))


def _elementwise(node: Node, adjoint: Node, k: int) -> Node:
    if node.op == "where":
        part = where(node.args[0], *((adjoint, 0.0) if k == 1 else (0.0, adjoint)))
    elif node.op in ("expand", "with_gradient"):
        part = adjoint
    else:
        slope = _SLOPES[node.op][k] if node.op in _SLOPES else None
        if slope is None:
            raise Unsupported(node.attr if node.op == "stop" else f"the gradient of {node.op!r}")
        part = adjoint * slope(node, *node.args)
    return _unbroadcast(part, node.shape, node.args[k])


def _max(node: Node, adjoint: Node, k: int) -> Node:
    ties = g.equal(node.args[0], node)
    return ties * (adjoint / g.total(ties, node.attr))


def _dot(node: Node, adjoint: Node, k: int) -> Node:
    own, other = node.args[k], node.args[1 - k]
    full = g.broadcast_shape(own, other)
    present = pad(g.broadcast_shape(adjoint, other), len(full))
    axes = g.axes_beyond(full, own.shape)
    repeats = math.prod(full[axis] // present[axis] for axis in axes)
    return g.reduce("dot", (adjoint, other), axes) * float(repeats)


def _cholesky(node: Node, adjoint: Node, k: int) -> Node:
    """Murray, "Differentiation of the Cholesky decomposition" (2016), equation 10."""
    n = node.attr[0]
    half = matmul(transpose(node), linalg.lower_part(adjoint)) * (np.tri(n) - 0.5 * np.eye(n))
    left = linalg.solve_lower(node, half, transposed=True)
    both = linalg.solve_lower(node, transpose(left), transposed=True)
    return 0.5 * (both + transpose(both))


def _solve_lower(node: Node, adjoint: Node, k: int) -> Node:
    transposed = node.attr[1]
    back = linalg.solve_lower(node.args[0], adjoint, not transposed)
    if k == 1:
        return back
    left, right = (node, back) if transposed else (back, node)
    return -linalg.lower_part(matmul(left, transpose(right)))


def _solve_right(node: Node, adjoint: Node, k: int) -> Node:
    back = linalg.solve_right(transpose(node.args[0]), adjoint)
    return back if k == 1 else -matmul(transpose(node), back)


# For other operations, the adjoint of operand k given the node's own.
_ADJOINTS: dict[str, Callable[[Node, Node, int], Node]] = {
    "sum": lambda node, adjoint, k: adjoint,
    "max": _max,
    "dot": _dot,
    "assemble": lambda node, adjoint, k: g.take(adjoint, node.attr[k]),
    "gather": lambda node, adjoint, k: g.scatter(adjoint, node.args[1], node.args[0].shape),
    "scatter": lambda node, adjoint, k: g.gather(adjoint, node.args[1]),
    "cholesky": _cholesky,
    "solve_lower": _solve_lower,
    "solve_right": _solve_right,
}


def _scan(node: Node, adjoint: Node, wanted: list[int]) -> list[Node]:
    """A second scan runs the state's adjoint the other way; the inputs' need no loop."""
    loop = node.attr
    steps, state, start = loop.steps, loop.state, int(loop.reverse)
    last = 0 if loop.reverse else steps
    later, direct = g.placeholder(state.shape), g.placeholder(state.shape)
    inputs = [loop.inputs[k - 1] for k in wanted if k]
    to_state, *to_inputs = pullback(loop.update, later, [state, *inputs])
    if state.size <= _LARGEST_EXPLICIT_JACOBIAN:
        # The Jacobian does not depend on the adjoint, so it is found for all steps beforehand.
        units = [g.const(unit) for unit in np.eye(state.size)]
        rows = [pullback(loop.update, unit, [state])[0] for unit in units]
        to_state = g.add_all([g.select(later, -1, k) * row for k, row in enumerate(rows)])
    bound = {
        state: Stepped(state_rows(node, start, steps, state.shape), True),
        direct: Stepped(state_rows(adjoint, start, steps, state.shape), True),
        **dict(zip(loop.inputs, map(Stepped, node.args[1:], loop.varies), strict=True)),
    }
    first = g.select(adjoint, -2, last)
    totals = scan(first, later, to_state + direct, bound, steps, not loop.reverse)
    bound[later] = Stepped(state_rows(totals, 1 - start, steps, state.shape), True)
    results = [g.select(totals, -2, steps - last)] if 0 in wanted else []
    for inner, part in zip(inputs, vectorize(to_inputs, bound, steps), strict=True):
        full = (steps, *inner.shape)
        stacked = g.expand(part.node, full)
        results.append(stacked if bound[inner].varies else g.total(stacked, [-len(full)]))
    return results


def _differentiable_operands(node: Node) -> Sequence[int]:
    if node.op in _FLAT or (node.op == "stop" and node.attr is None):
        return ()
    if node.op in ("gather", "scatter"):
        return (0,)
    return range(node.op in ("where", "with_gradient"), len(node.args))


def pullback(output: Node, seed: Node, inputs: Sequence[Node]) -> list[Node]:
    """The gradient of `sum(seed * output)` in each of `inputs`, with `seed` held fixed."""
    active: dict[Node, list[int]] = {node: [] for node in inputs}
    nodes = g.topological([output])
    for node in nodes:
        wanted = [k for k in _differentiable_operands(node) if node.args[k] in active]
        if wanted:
            active[node] = wanted
    whole: dict[Node, list[Node]] = defaultdict(list, {output: [seed]})
    # All reads of a node share one assembly: a zero-filled array for each would be quadratic.
    parts: dict[Node, list[tuple[Node, Index]]] = defaultdict(list)

    def adjoint_of(node: Node) -> Node:
        assembled = [g.assemble(node.shape, parts[node])] if node in parts else []
        return g.expand(g.add_all(whole[node] + assembled), node.shape)

    for node in reversed(nodes):
        if not active.get(node) or not (node in whole or node in parts):
            continue
        adjoint, wanted = adjoint_of(node), active[node]
        if node.op == "take":
            parts[node.args[0]].append((adjoint, node.attr))
            continue
        if node.op == "scan":
            results = _scan(node, adjoint, wanted)
        else:
            results = [_ADJOINTS.get(node.op, _elementwise)(node, adjoint, k) for k in wanted]
        for k, result in zip(wanted, results, strict=True):
            whole[node.args[k]].append(result)
    return [adjoint_of(node) for node in inputs]
