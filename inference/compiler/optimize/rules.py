"""The two rule tables: one for before differentiation and one for after."""

from inference.compiler.ir import graph as g
from inference.compiler.ir.graph import Node, where
from inference.compiler.optimize.algebra import ALGEBRA
from inference.compiler.optimize.simplify import Rule, Rules
from inference.compiler.optimize.structure import STRUCTURE

_SHORTEST_LOG_PRODUCT = 64


def gap(a: Node, b: Node) -> Node:
    """`a - b`, but zero between equal infinities."""
    return where(g.equal(a, b), 0.0, a - b)


def _decay(x: Node) -> Node:
    """exp(-|x|), which a softplus shares with its derivative."""
    return g.exp(-g.absolute(x))


def _softplus(node: Node) -> Node:
    (x,) = node.args
    return where(x < 0.0, 0.0, x) + g.log1p(_decay(x))


def _sigmoid(node: Node) -> Node:
    (x,) = node.args
    return where(x < 0.0, _decay(x), 1.0) * g.reciprocal(1.0 + _decay(x))


def _logaddexp(node: Node) -> Node:
    a, b = node.args
    decay = _decay(gap(a, b))
    # A logsumexp of two rounds 1 + decay, as torch's does; that logarithm is the quicker one.
    return where(a < b, b, a) + (g.log(1.0 + decay) if node.attr else g.log1p(decay))


def _xlogy(node: Node) -> Node:
    x, y = node.args
    return x * where(g.equal(x, 0.0) & g.equal(y, y), 0.0, g.log(y))


def _logarithm_of(x: Node) -> Node | None:
    # Rounding 1 + u is harmless when u is not being scaled up to matter, as in a softplus.
    if x.op == "log1p" and x.args[0].op == "exp":
        return 1.0 + x.args[0]
    return x.args[0] if x.op == "log" else None


def _sum_of_logs(node: Node) -> Node | None:
    """One logarithm of a running product replaces one for each row."""
    (x,) = node.args
    if node.shape or x.size < _SHORTEST_LOG_PRODUCT:
        return None
    if x.op == "add" and any(map(_logarithm_of, x.args)):
        return g.add_all([g.total(g.expand(arg, x.shape)) for arg in x.args])
    factors = _logarithm_of(x)
    return g.reduce("sum_log", [factors]) if factors else None


def _first_operand(node: Node) -> Node:
    return node.args[0]


_SPELL_OUT: dict[str, list[Rule]] = {
    "stop": [_first_operand],
    "with_gradient": [_first_operand],
    "softplus": [_softplus],
    "sigmoid": [_sigmoid],
    "logaddexp": [_logaddexp],
    "xlogy": [_xlogy],
    "sum": [_sum_of_logs],
}


def _merged(*tables: Rules) -> Rules:
    ops = {op for table in tables for op in table}
    return {op: [rule for table in tables for rule in table.get(op, ())] for op in ops}


DIFFERENTIABLE = _merged(STRUCTURE, ALGEBRA)
FINAL = _merged(STRUCTURE, ALGEBRA, _SPELL_OUT)
