"""One ATen call as a lowering sees it, and the table of lowerings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from torch import Tensor

from inference.compiler.ir.graph import Node


class Context(Protocol):
    """What the recorder offers to a lowering."""

    def tracks(self, value: Any) -> bool:
        """Whether `value` is a tensor that depends on the graph's inputs."""

    def node(self, value: Tensor | float) -> Node:
        """The node for a tensor or a number."""

    def require(self, condition: Node) -> None:
        """Torch would raise unless all of `condition` holds: the density is zero elsewhere."""

    def guard(self, condition: Node) -> None:
        """The graph describes the program only where all of `condition` holds."""

    def freeze(self, tensor: Tensor) -> None:
        """Guard on an integer or boolean tensor keeping its present value."""

    def refuse(self, reason: str) -> None:
        """The program cannot be compiled, whatever becomes of the present value."""


@dataclass(frozen=True)
class Call:
    """`function` is the out-of-place form, and `arguments` are by name, defaults included."""

    context: Context
    function: Any
    arguments: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    def node(self, name: str) -> Node:
        return self.context.node(self.arguments[name])

    @property
    def subject(self) -> Tensor:
        """The first argument."""
        return next(iter(self.arguments.values()))

    def axes(self) -> list[int]:
        """The `dim` of the first argument as negative axes; none means all."""
        rank, dims = max(self.subject.dim(), 1), self["dim"]
        dims = [dims] if isinstance(dims, int) else dims or range(rank)
        return [dim % rank - rank for dim in dims]


# A result needs the right elements in the right order: the recorder gives it torch's shape.
# None stands for a result that does not depend on the inputs.
Lowering = Callable[[Call], Node | Sequence[Node | None] | None]
LOWERINGS: dict[str, Lowering] = {}

_L = TypeVar("_L", bound=Lowering)


def lowers(*names: str) -> Callable[[_L], _L]:
    """Register a lowering for every overload of the named ATen operations."""

    def register(lowering: _L) -> _L:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register
