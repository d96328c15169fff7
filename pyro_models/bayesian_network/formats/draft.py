"""What a reader has found so far, with the checks that both formats share."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from inference.options import suggestion
from pyro_models.bayesian_network.variables import (
    CycleError,
    NetworkError,
    Variable,
    first_bad_row,
    topological_order,
)

MAX_NUMBERS = 50_000_000
MAX_PARENTS = 31  # NumPy 1 has 32 axes.
CUT_OFF = "If the file was cut off, get a complete copy."
ONLY_CHANCE = "Only discrete chance variables are read: remove it, or make it one."


def file_error(file: str, line: int, message: str) -> NetworkError:
    return NetworkError(f"{file}, line {line}: {message}")


def excerpt(text: str) -> str:
    text = text.strip()
    return repr(text if len(text) <= 60 else text[:60] + "...")


class Contents(NamedTuple):
    """What a file holds: the arguments of ``BayesianNetwork``."""

    variables: list[Variable]
    name: str
    properties: tuple[str, ...]


@dataclass
class _Entry:
    states: tuple[str, ...]
    properties: list[str]
    place: int
    parents: tuple[str, ...] = ()
    table: np.ndarray | None = None
    table_place: int = 0


class Draft:
    """Declare every variable, then give each its family and table, then take the network.

    A *place* is any number that ``line_of`` turns into a line, so that lines are counted only
    for an error.
    """

    def __init__(self, file: str, line_of: Callable[[int], int]) -> None:
        self.file = file
        self.line_of = line_of
        self.entries: dict[str, _Entry] = {}
        self.numbers = 0

    def error(self, place: int, message: str) -> NetworkError:
        return file_error(self.file, self.line_of(place), message)

    def declare(self, name: str, states: Sequence[str], properties: list[str], place: int) -> None:
        if name in self.entries:
            first = self.line_of(self.entries[name].place)
            raise self.error(
                place, f"{name!r} is already declared on line {first}. Rename or remove one."
            )
        if not name or not states or "" in states:
            raise self.error(
                place, f"the variable {name!r} lacks a name, states or a state's name. Add it."
            )
        if len(set(states)) < len(states):
            raise self.error(
                place, f"{name!r} has the state {_commonest(states)!r} twice. Rename one."
            )
        self.entries[name] = _Entry(tuple(states), properties, place)

    def states(self, name: str, place: int) -> tuple[str, ...]:
        if name not in self.entries:
            hint = suggestion(name, list(self.entries)) if self.entries else ""
            raise self.error(
                place, f"the variable {name!r} is not declared.{hint} Declare it. {CUT_OFF}"
            )
        return self.entries[name].states

    def family(self, name: str, parents: Sequence[str], place: int) -> tuple[int, ...]:
        """Records the parents, and returns the table's shape: (*parent sizes, states)."""
        shape = tuple([len(self.states(member, place)) for member in (*parents, name)])
        entry = self.entries[name]
        if entry.table is not None:
            first = self.line_of(entry.table_place)
            raise self.error(place, f"{name!r} already has a table, on line {first}. Remove one.")
        if name in parents:
            raise self.error(place, f"{name!r} is its own parent, a cycle. Remove that parent.")
        if len(set(parents)) < len(parents):
            raise self.error(
                place, f"{name!r} has the parent {_commonest(parents)!r} twice. Remove one."
            )
        if len(parents) > MAX_PARENTS or self.numbers + math.prod(shape) > MAX_NUMBERS:
            raise self.error(
                place,
                f"the table of {name!r} goes over the limit of {MAX_NUMBERS:,} probabilities a "
                f"file and {MAX_PARENTS} parents a variable. Use fewer parents or states.",
            )
        self.numbers += math.prod(shape)
        entry.parents, entry.table_place = tuple(parents), place
        return shape

    def label(self, name: str, row: int) -> str:
        """Words for a row of a table, counted with the last parent changing fastest."""
        given: list[str] = []
        for parent in reversed(self.entries[name].parents):
            states = self.entries[parent].states
            row, state = divmod(row, len(states))
            given.insert(0, f"{parent} = {states[state]}")
        return f"the row of {name!r}" + (f" for ({', '.join(given)})" if given else "")

    def parse(
        self, name: str, texts: list[str], width: int, place_of: Callable[[int, int], int]
    ) -> np.ndarray:
        """``width`` numbers from each text, which is one line with spaces between the numbers.

        ``place_of(text, number)`` says where a number stands.
        """
        if texts[0].strip():  # NumPy warns when it finds no numbers at all.
            try:
                numbers = np.loadtxt(texts, comments=None, ndmin=2)
                if numbers.shape == (len(texts), width):
                    return numbers
            except ValueError:
                pass
        for index, text in enumerate(texts):
            words = text.split()
            for position, word in enumerate(words):
                if not _is_number(word):
                    raise self.error(
                        place_of(index, position),
                        f"{excerpt(word)} in the table of {name!r} is not a number. Write "
                        "probabilities like 0.25, and look for a missing separator.",
                    )
            if len(words) != width:
                break
        raise self.error(
            place_of(index, 0),
            f"{name!r} needs {width} probabilities here, not {len(words)}. Give one for each "
            "state in each row, with a point as the decimal mark.",
        )

    def check_rows(self, rows: np.ndarray, describe: Callable[[int], tuple[int, str]]) -> None:
        """Refuses a row that is no distribution; ``describe`` gives its place and label."""
        if bad := first_bad_row(rows):
            place, label = describe(bad[0])
            raise self.error(place, f"{label} {bad[1]}")

    def define(self, name: str, table: np.ndarray, properties: list[str]) -> None:
        self.entries[name].table = table
        self.entries[name].properties += properties

    def finish(self, title: str, properties: Sequence[str], end: int) -> Contents:
        if not self.entries:
            raise self.error(end, f"the file declares no variables. {CUT_OFF}")
        variables = []
        for name, entry in self.entries.items():
            if entry.table is None:
                raise self.error(entry.place, f"{name!r} has no table. Add one. {CUT_OFF}")
            variables.append(
                Variable(name, entry.states, entry.parents, entry.table, tuple(entry.properties))
            )
        try:
            topological_order({variable.name: variable.parents for variable in variables})
        except CycleError as error:
            place = max(self.entries[name].table_place for name in error.cycle)
            raise self.error(place, str(error)) from None
        return Contents(variables, title, tuple(properties))


def _commonest(names: Sequence[str]) -> str:
    return Counter(names).most_common(1)[0][0]


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return word.isascii() and "_" not in word  # Python reads more than NumPy does.
