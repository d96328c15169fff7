"""Words for refusing what a caller passed: a count out of range, or a name that is not known."""

import difflib
import math
from collections.abc import Collection
from itertools import islice
from typing import Any

_MOST_LISTED = 10


def check_count(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """`value` as a plain int, if it is an integer within the limits, or a scalar array of one."""
    count = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(count, int) and not isinstance(count, bool) and least <= count <= most:
        return count
    limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    raise ValueError(f"{name} must be an integer {limits}; got {value!r}.")


def suggestion(name: object, known: Collection[str]) -> str:
    """The sentence to add to an error about an unknown name: the nearest, or else the choices."""
    return did_you_mean(name, known) or (f" Choose from {listed(known)}." if known else "")


def did_you_mean(name: object, known: Collection[str]) -> str:
    """A sentence with the nearest name, whatever its case; empty if none is near."""
    folded = {str(choice).casefold(): choice for choice in known}
    nearest = difflib.get_close_matches(str(name).casefold(), folded, n=1, cutoff=0.5)
    return f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""


def listed(names: Collection[str]) -> str:
    """The first few names, quoted."""
    return ", ".join(map(repr, islice(names, _MOST_LISTED))) + ", ..." * (len(names) > _MOST_LISTED)
