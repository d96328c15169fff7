"""NumPy values of nodes whose operands are constants."""

import numpy as np

from inference.compiler.ir.graph import Node
from inference.compiler.ir.index import Index
from inference.compiler.ir.primitives import ELEMENTWISE


def _take(source: np.ndarray, index: Index) -> np.ndarray:
    if index.is_dense:  # A view, since reshaping large data must not copy it.
        if index.size == source.size:
            return source.reshape(index.shape)
        return source.reshape(-1)[index.offset : index.offset + index.size].reshape(index.shape)
    return source.reshape(-1)[index.array]


def fold(node: Node) -> np.ndarray | None:
    """The node's value, or None if it is not known at compile time."""
    if not node.args or any(arg.op != "const" for arg in node.args):
        return None
    values = [arg.attr for arg in node.args]
    with np.errstate(all="ignore"):
        if node.op in ELEMENTWISE:
            return np.asarray(ELEMENTWISE[node.op](*values))
        if node.op == "take":
            return _take(values[0], node.attr)
        if node.op == "assemble":
            slots = np.concatenate([index.array.ravel() for index in node.attr])
            elements = np.concatenate([value.ravel() for value in values])
            return np.bincount(slots, elements, node.size).reshape(node.shape)
        if node.op in ("sum", "max"):
            return np.asarray(getattr(np, node.op)(values[0], node.attr, keepdims=True))
    return None
