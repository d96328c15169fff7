"""The passes that a recorded scalar goes through before it is differentiated."""

from collections.abc import Sequence

from inference.compiler.ir.graph import Node
from inference.compiler.optimize.collapse import collapse
from inference.compiler.optimize.roll import roll
from inference.compiler.optimize.rules import DIFFERENTIABLE
from inference.compiler.optimize.simplify import simplify


def prepare(scalars: Sequence[Node]) -> list[Node]:
    """Roll loops, simplify and collapse data."""
    simple = simplify(roll(scalars), DIFFERENTIABLE)
    return simplify(list(map(collapse, simple)), DIFFERENTIABLE)
