"""A rough price for a graph, from sizes alone so that it is the same in every run."""

import math
from collections.abc import Sequence

from inference.compiler.ir import graph as g
from inference.compiler.ir import linalg
from inference.compiler.ir.graph import Node

_CHEAP = {"add", "sub", "mul", "neg", "abs", "square", "where", "lt", "le", "eq", "ne", "and", "or"}
_FREE = {"input", "const", "expand", "not"}


def estimated_cycles(outputs: Sequence[Node]) -> float:
    """Processor cycles for one evaluation, to within a small factor."""
    return sum(map(_cycles, g.topological(outputs)))


def _cycles(node: Node) -> float:
    if node.op in _FREE:
        return 0.0
    if node.op == "scan":
        return node.attr.steps * (10 + 2 * estimated_cycles([node.attr.update]))
    if node.op in linalg.ROUTINES:
        return 1000 + node.size * node.attr[0] / 4
    if node.op == "take":
        return 0.0 if node.attr.table is None else node.size
    if node.op in ("assemble", "gather", "scatter"):
        return node.size + sum(arg.size for arg in node.args)
    if node.op in g.REDUCTIONS:
        return 5 + math.prod(g.broadcast_shape(*node.args)) / 8
    return (1 + node.size / 8) * (1 if node.op in _CHEAP else 10)
