"""A network's variables, and the rules that their tables and arcs must keep."""

import graphlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# Tables that passed through float32, or were printed with six digits, are off by this much.
_ALWAYS_ROUNDING = 1e-5
_NEVER_ROUNDING = 0.0201


class NetworkError(ValueError):
    """A network, its file or a question about it cannot give a right answer."""


class CycleError(NetworkError):
    """The arcs form a cycle. ``cycle`` lists its variables, with the first again at the end."""

    def __init__(self, cycle: Sequence[str]) -> None:
        super().__init__(cycle)
        self.cycle = list(cycle)

    def __str__(self) -> str:
        return f"The arcs form a cycle: {' -> '.join(map(repr, self.cycle))}. Remove one of them."


@dataclass(frozen=True, eq=False)
class Variable:
    """A variable with its conditional probability table.

    Attributes:
        table: ``P(state | parents)``, read-only, of shape ``(*parent sizes, len(states))``.
        properties: Free text that files carry along.
    """

    name: str
    states: tuple[str, ...]
    parents: tuple[str, ...]
    table: np.ndarray
    properties: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if hasattr(self.table, "items"):
            raise NetworkError(
                f"The table of {self.name!r} has labels, which Variable cannot place. Give it to "
                "BayesianNetwork.add, or give an array."
            )
        try:
            table = np.array(self.table, dtype=np.float64, order="C")
        except (TypeError, ValueError) as error:
            raise NetworkError(
                f"The table of {self.name!r} must be an array of numbers, with rows of one length."
            ) from error
        table.flags.writeable = False
        vars(self).update(
            name=str(self.name),
            states=ordered_names(self.states, f"states of {self.name!r}"),
            parents=ordered_names(self.parents, f"parents of {self.name!r}"),
            table=table,
            properties=tuple(self.properties),
        )
        if not self.states:
            raise NetworkError(f"{self.name!r} needs at least one state.")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Variable):
            return NotImplemented
        return all(
            np.array_equal(value, other.table) if key == "table" else value == vars(other)[key]
            for key, value in vars(self).items()
        )

    def __reduce__(self) -> tuple:
        return Variable, tuple(vars(self).values())  # a copy's table is read-only too


def ordered_names(names: Iterable[Any], what: str) -> tuple[str, ...]:
    """Distinct names whose order gives a table or an answer its meaning."""
    if isinstance(names, set | frozenset) and len(names) > 1:
        raise TypeError(f"The order of the {what} matters, and a set has none. Give a list.")
    return distinct_names(names, what)


def distinct_names(names: Iterable[Any], what: str) -> tuple[str, ...]:
    """``names`` as text. One string is one name."""
    if not isinstance(names, Iterable):
        raise TypeError(f"Give the {what} as a list of names; got {names!r}.")
    texts = (names,) if isinstance(names, str) else tuple(map(str, names))
    if len(set(texts)) < len(texts):
        repeated = next(name for name in texts if texts.count(name) > 1)
        raise NetworkError(f"{repeated!r} is listed twice among the {what}. List it once.")
    return texts


def check_table(variable: Variable, parents: Sequence[Variable]) -> None:
    """Refuse a table of the wrong shape, or with a row that is no distribution."""
    shape = tuple(len(member.states) for member in (*parents, variable))
    if variable.table.shape != shape:
        raise NetworkError(
            f"The table of {variable.name!r} has shape {variable.table.shape}, but needs {shape}: "
            "an axis for each parent, in order, and then one for its own states."
        )
    if bad := first_bad_row(variable.table.reshape(-1, shape[-1])):
        position = np.unravel_index(bad[0], shape[:-1])
        given = {parent.name: parent.states[i] for parent, i in zip(parents, position, strict=True)}
        place = f"row {given} of {variable.name!r}" if given else f"table of {variable.name!r}"
        raise NetworkError(f"The {place} {bad[1]}")


def first_bad_row(rows: np.ndarray) -> tuple[int, str] | None:
    """The first of the rows ``(n, states)`` that is no distribution, and what is wrong with it."""
    errors = np.abs(rows.sum(1) - 1)
    if errors.max() <= _ALWAYS_ROUNDING and rows.min() >= 0:
        return None
    # A row written with d decimals is off by less than half a unit of the last, for each entry.
    allowed = np.full(len(rows), _ALWAYS_ROUNDING)
    for decimals in range(8, 1, -1):
        is_short = (np.abs(rows - rows.round(decimals)) < 1e-12).all(1)
        bound = min(0.499 * rows.shape[1] * 10.0**-decimals, _NEVER_ROUNDING)
        allowed[is_short] = max(bound, _ALWAYS_ROUNDING)
    invalid = ~(np.isfinite(rows) & (rows >= 0)).all(1)
    if not (bad := np.flatnonzero(invalid | (errors > allowed))).size:
        return None
    row = int(bad[0])
    if invalid[row]:
        return row, "has a number that is negative or not finite. Give probabilities."
    return row, f"sums to {rows[row].sum():.8g}, not 1. Correct its probabilities."


def table_from_labels(
    name: str, states: Sequence[str], rows: Any, parents: Sequence[Variable]
) -> Any:
    """A dict or pandas object, with rows and entries in any order, as nested lists."""
    names = tuple(parent.name for parent in parents)
    if hasattr(rows, "columns"):
        rows = _frame_rows(name, rows, names)
    elif not parents and () not in rows.keys():  # noqa: SIM118
        return _row_from_labels(name, states, rows)
    labelled = {
        tuple(map(str, key if isinstance(key, tuple) else [key])): row for key, row in rows.items()
    }
    labels = dict.fromkeys(itertools.product(*(parent.states for parent in parents)))
    for label in labelled:
        if label not in labels:
            raise NetworkError(f"The row {label} of {name!r} is not a state of each of {names}.")
    if len(labelled) < len(rows):
        raise NetworkError(f"A row of {name!r} is given twice. Give it once.")
    for label in labels:
        if label not in labelled:
            raise NetworkError(f"The table of {name!r} has no row for {names} = {label}. Add it.")
    nested: list = [_row_from_labels(name, states, labelled[label]) for label in labels]
    for parent in reversed(parents):
        size = len(parent.states)
        nested = [nested[start : start + size] for start in range(0, len(nested), size)]
    return nested[0]


def _frame_rows(name: str, frame: Any, parents: tuple[str, ...]) -> dict[Any, Any]:
    """A pandas table's rows. Named levels of its index are put in the order of ``parents``."""
    levels = [str(level) for level in frame.index.names if level is not None]
    if not parents or (levels and sorted(levels) != sorted(parents)) or not frame.index.is_unique:
        raise NetworkError(
            f"The table of {name!r} needs its parents {parents} as its index, with each row once, "
            "and its states as columns. Without parents, give a series."
        )
    if len(levels) > 1:
        frame = frame.reorder_levels([levels.index(parent) for parent in parents])
    return dict(frame.iterrows())


def _row_from_labels(name: str, states: Sequence[str], row: Any) -> Any:
    if not hasattr(row, "items"):
        return row
    labels = [str(label) for label, _ in row.items()]
    if sorted(labels) != sorted(states):
        raise NetworkError(
            f"A row of {name!r} is labelled {labels!s:.200}, but its states are "
            f"{list(states)!s:.200}. Label each state once, or give an array."
        )
    by_state = {str(label): value for label, value in row.items()}
    return [by_state[state] for state in states]


def topological_order(parents: Mapping[str, Sequence[str]]) -> list[str]:
    """The names, each after its parents."""
    try:
        return list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError as error:
        raise CycleError(error.args[1]) from None
