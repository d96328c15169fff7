"""Rules of arithmetic.

They may reassociate and cancel `log(exp(x))`, but never discard an operand that could be a NaN or
an infinity.
"""

from collections.abc import Callable

import numpy as np

from inference.compiler.ir import graph as g
from inference.compiler.ir.graph import Node, scalar_value, where
from inference.compiler.ir.primitives import PREDICATES
from inference.compiler.optimize.simplify import Rule

_POWERS: dict[float | None, Callable[[Node], Node]] = {
    0.0: lambda x: g.const(1.0),
    1.0: lambda x: x,
    2.0: g.square,
    3.0: lambda x: g.square(x) * x,
    4.0: lambda x: g.square(g.square(x)),
    0.5: g.sqrt,
    -0.5: lambda x: g.reciprocal(g.sqrt(x)),
    -1.0: g.reciprocal,
    -2.0: lambda x: g.reciprocal(g.square(x)),
}


def _order(node: Node) -> tuple[bool, int, int]:
    return node.op != "const", node.size, node.serial


def _commute(node: Node) -> Node | None:
    """Constants and small operands first, so that other rules look in one place."""
    a, b = node.args
    return g.apply(node.op, b, a) if _order(b) < _order(a) else None


def _add(node: Node) -> Node | None:
    a, b = node.args
    if scalar_value(a) == 0:
        return b
    if b.op == "neg":
        return a - b.args[0]
    return b - a.args[0] if a.op == "neg" else None


def _sub(node: Node) -> Node | None:
    a, b = node.args
    if scalar_value(b) == 0:
        return a
    if scalar_value(a) == 0:
        return -b
    return a + b.args[0] if b.op == "neg" else None


def _mul(node: Node) -> Node | None:
    a, b = node.args
    if scalar_value(a) in (1, -1):
        return b if scalar_value(a) == 1 else -b
    if a is b:
        return g.square(a)
    if b.op == "neg":
        return -a * b.args[0] if a.op == "const" else -(a * b.args[0])
    if a.op == "neg":
        return -(a.args[0] * b)
    if b.op == "mul":
        inner, rest = b.args
        joint = int(np.prod(g.broadcast_shape(a, inner)))
        if joint < rest.size or (a.op == inner.op == "const" and joint <= max(a.size, inner.size)):
            return (a * inner) * rest
    return None


def _div(node: Node) -> Node | None:
    a, b = node.args
    if b.op == "const":
        with np.errstate(all="ignore"):
            return a * (1.0 / b.attr) if np.isfinite(1.0 / b.attr).all() else None
    if a.op == "neg":
        return -(a.args[0] / b)
    return a * g.reciprocal(b) if a.op == "const" or b.size < node.size else None


def _neg(node: Node) -> Node | None:
    (x,) = node.args
    if x.op == "neg":
        return x.args[0]
    return -x.args[0] * x.args[1] if x.op == "mul" and x.args[0].op == "const" else None


def _even(node: Node) -> Node | None:
    (x,) = node.args
    return g.apply(node.op, x.args[0]) if x.op in ("neg", "abs") else None


def _square(node: Node) -> Node | None:
    (x,) = node.args
    return where(x.args[0] < 0.0, np.nan, x.args[0]) if x.op == "sqrt" else None


def _pow(node: Node) -> Node | None:
    power = _POWERS.get(scalar_value(node.args[1]))
    return power(node.args[0]) if power else None


def _exponent(x: Node) -> Node | None:
    """`u` if `x` is `exp(u)`, or some of its elements."""
    if x.op == "take" and x.args[0].op == "exp":
        return g.take(x.args[0].args[0], x.attr)
    return x.args[0] if x.op == "exp" else None


def _log(node: Node) -> Node | None:
    return _exponent(node.args[0])


def _xlogy(node: Node) -> Node | None:
    x, y = node.args
    if x.op != "const":
        return (
            x * g.log(y) if y.op == "const" and np.all((y.attr > 0) & (y.attr < np.inf)) else None
        )
    exponent = _exponent(y)
    if exponent is not None:
        return x * where(x, exponent, 0.0)
    return x * g.log(y) if x.attr.all() else None


def _where(node: Node) -> Node | None:
    condition, a, b = node.args
    if condition.op == "const" and (condition.attr.all() or not condition.attr.any()):
        return a if condition.attr.all() else b
    if condition.op == "not":
        return where(condition.args[0], b, a)
    return a if a is b else None


def _not(node: Node) -> Node | None:
    (x,) = node.args
    return x.args[0] if x.op == "not" and x.args[0].op in PREDICATES else None


def _invariant_factor(x: Node, axes: tuple[int, ...], depth: int = 8) -> tuple[Node, Node] | None:
    """Split a product into a factor that is constant along `axes`, and the rest."""
    if all(-axis > len(x.shape) or x.shape[axis] == 1 for axis in axes):
        return x, g.const(1.0)
    if depth == 0 or x.op not in ("mul", "div", "neg"):
        return None
    if x.op == "neg":
        factor, rest = _invariant_factor(x.args[0], axes, depth - 1) or (g.const(1.0), x.args[0])
        return -factor, rest
    parts = [_invariant_factor(arg, axes, depth - 1) for arg in x.args]
    if not any(parts):
        return None
    filled = [part or (g.const(1.0), arg) for part, arg in zip(parts, x.args, strict=True)]
    factor, rest = (g.apply(x.op, *pair) for pair in zip(*filled, strict=True))
    return factor, rest


def _hoist(node: Node) -> Node | None:
    """sum(c * x) = c * sum(x), and likewise in a dot product."""
    for k, arg in enumerate(node.args):
        parts = _invariant_factor(arg, node.attr) if arg.op in ("mul", "div", "neg") else None
        # A factor as large as the result would save nothing in a matrix product.
        if parts and (node.op == "sum" or (parts[0].size == 1 and arg.size > 1)):
            args = [*node.args[:k], parts[1], *node.args[k + 1 :]]
            return parts[0] * g.reduce(node.op, args, node.attr)
    return None


ALGEBRA: dict[str, list[Rule]] = {
    "add": [_commute, _add],
    "sub": [_sub],
    "mul": [_commute, _mul],
    "div": [_div],
    "neg": [_neg],
    "abs": [_even],
    "square": [_even, _square],
    "pow": [_pow],
    "log": [_log],
    "xlogy": [_xlogy],
    "where": [_where],
    "not": [_not],
    "sum": [_hoist],
    "dot": [_hoist],
}
