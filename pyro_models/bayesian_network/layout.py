"""A network as flat arrays, which native loops can read."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pyro_models.bayesian_network.variables import Variable, topological_order


class Arrays(NamedTuple):
    """Variable ``v`` owns ``starts[v]:starts[v + 1]`` of the arrays that go with each ``starts``.

    Attributes:
        sizes: The number of states of each variable.
        families: Each variable's parents, and then itself.
        strides: Beside ``families``: the step in the table for one state of that member.
        tables: All tables, flattened, with the rounding error divided out of each row.
        positive: Whether a variable's table is free of zeros.
    """

    sizes: np.ndarray
    family_starts: np.ndarray
    families: np.ndarray
    strides: np.ndarray
    table_starts: np.ndarray
    tables: np.ndarray
    positive: np.ndarray


class Layout:
    """The variables, numbered so that parents come first."""

    def __init__(self, variables: Mapping[str, Variable]) -> None:
        self.names = topological_order({name: v.parents for name, v in variables.items()})
        self.index = {name: number for number, name in enumerate(self.names)}
        self.declared = [self.index[name] for name in variables]
        members = [variables[name] for name in self.names]
        self.states = [member.states for member in members]
        self.codes = [{state: code for code, state in enumerate(s)} for s in self.states]
        self._codes_by_number: dict[int, dict[float | str, list[int]]] = {}
        sizes = np.array([len(states) for states in self.states], np.int64)
        table_starts = np.cumsum([0, *(member.table.size for member in members)])
        tables = np.concatenate([np.empty(0), *(member.table.ravel() for member in members)])
        widths = np.repeat(sizes, np.diff(table_starts) // sizes)
        tables /= np.repeat(np.add.reduceat(tables, widths.cumsum() - widths), widths)
        self.arrays = Arrays(
            sizes,
            np.cumsum([0, *(member.table.ndim for member in members)]),
            np.array([self.index[n] for m in members for n in (*m.parents, m.name)], np.int64),
            np.array([s // 8 for member in members for s in member.table.strides], np.int64),
            table_starts,
            tables,
            np.minimum.reduceat(tables, table_starts[:-1]) > 0,
        )

    def codes_by_number(self, variable: int) -> dict[float | str, list[int]]:
        """The states that read as each number. Both '1.1' and '1.10' read as 1.1."""
        if variable not in self._codes_by_number:
            found: dict[float | str, list[int]] = {}
            for code, state in enumerate(self.states[variable]):
                found.setdefault(as_number(state), []).append(code)
            self._codes_by_number[variable] = found
        return self._codes_by_number[variable]


def as_number(text: str) -> float | str:
    """The number that ``text`` spells, with long integers exact; or else the text itself."""
    if "_" not in text:  # Python reads a range like 1_5 as 15.
        for kind in (int, float):
            with suppress(ValueError):
                return kind(text)
    return text
