"""One row of the table."""

from collections.abc import Callable
from typing import NamedTuple

SCALES = (1, 100)  # a small job, and ten times a usual one


class Case(NamedTuple):
    """Our job, and the same job done by a peer if there is one in this process."""

    name: str
    size: str
    ours: Callable[[], object]
    peer: str = ""
    theirs: Callable[[], object] | None = None
