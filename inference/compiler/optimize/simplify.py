"""Applies a table of local rules until none fires, sharing equal nodes on the way."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from inference.compiler.ir import graph as g
from inference.compiler.ir.graph import Node
from inference.compiler.optimize.fold import fold

# A rule sees a node with simplified operands. Its result may be smaller, and is then broadcast.
Rule = Callable[[Node], Node | None]
Rules = Mapping[str, Sequence[Rule]]

_LARGEST_COMPARED = 1 << 20


def simplify(outputs: Sequence[Node], rules: Rules) -> list[Node]:
    """Equivalent outputs of the same shapes."""
    return _Simplifier(rules).run(outputs)


def _identity(node: Node) -> Hashable:
    if node.op == "input":
        return node
    if node.op != "const":
        return node.op, node.args, node.shape, node.attr
    if node.size > _LARGEST_COMPARED:
        return node.shape, node.attr.ctypes.data, node.attr.strides
    return node.shape, node.attr.tobytes()


class _Simplifier:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._simplified: dict[Node, Node] = {}
        self._shared: dict[Hashable, Node] = {}

    def run(self, outputs: Sequence[Node]) -> list[Node]:
        done = self._simplified
        for node in g.topological(outputs, done.__contains__):
            if node not in done:
                done[node] = self._rewrite(node.with_args([done[arg] for arg in node.args]))
        return [done[output] for output in outputs]

    def _rewrite(self, node: Node) -> Node:
        key = _identity(node)
        if key not in self._shared:
            replacement = self._replacement(node)
            if replacement is not None:
                (node,) = self.run([g.expand(replacement, node.shape)])
            elif node.op == "scan":
                loop = replace(node.attr, update=simplify([node.attr.update], self._rules)[0])
                node = Node("scan", node.args, node.shape, loop)
            self._shared[key] = self._simplified[node] = node
        return self._shared[key]

    def _replacement(self, node: Node) -> Node | None:
        value = fold(node)
        if value is not None:
            return g.const(value)
        for rule in self._rules.get(node.op, ()):
            replacement = rule(node)
            if replacement is not None:
                return replacement
        return None
