"""Turning evidence and interventions, given by name, into state numbers."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from inference.options import suggestion
from pyro_models.bayesian_network.layout import Layout, as_number
from pyro_models.bayesian_network.variables import NetworkError, distinct_names

MISSING = -1
# States that pandas' readers turn into missing cells unless they are told not to.
_READ_AS_MISSING = frozenset(["None", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null"])


class Evidence(NamedTuple):
    """Rows of known states.

    Attributes:
        columns: The numbers of the variables that the rows speak of, ``(k,)``.
        codes: State numbers ``(rows, k)``, with ``MISSING`` for an unknown one.
        cut: For every variable, whether it is set by an intervention. Those are among the columns.
        labels: The table's index, or None for a single case.
    """

    columns: np.ndarray
    codes: np.ndarray
    cut: np.ndarray
    labels: Any

    def named(self, layout: Layout) -> dict[str, str]:
        """The known states of the first row, by name."""
        pairs = zip(self.columns, self.codes[0], strict=True)
        return {layout.names[v]: layout.states[v][code] for v, code in pairs if code != MISSING}


def encode(layout: Layout, evidence: Any, do: Mapping[str, Any] | None = None) -> Evidence:
    """A mapping from variables to states, or a pandas table of such rows, under interventions."""
    is_table = hasattr(evidence, "columns")
    columns = _table_codes(layout, evidence) if is_table else case_codes(layout, evidence)
    cut = np.zeros(len(layout.names), bool)
    for number, code in case_codes(layout, do).items():
        if not np.isin(columns.get(number, code), [code, MISSING]).all():
            raise NetworkError(
                f"{layout.names[number]!r} is set to {layout.states[number][code]!r} by do, but "
                "the evidence says otherwise. Leave it out of one of them."
            )
        cut[number], columns[number] = True, code
    numbers = np.fromiter(columns, np.int64, len(columns))
    if not is_table:
        return Evidence(numbers, np.array([list(columns.values())], np.int64), cut, None)
    codes = np.empty((len(evidence), len(columns)), np.int64)
    for position, column in enumerate(columns.values()):
        codes[:, position] = column
    return Evidence(numbers, codes, cut, evidence.index)


def variable_numbers(layout: Layout, names: Iterable[str] | str | None) -> list[int]:
    """The numbers of these variables; for None, of all in the order that they were declared."""
    if names is None:
        return layout.declared
    if isinstance(names, Mapping) or hasattr(names, "columns"):
        raise TypeError("The variables to ask about come first. Pass evidence as evidence=.")
    return [_number(layout, name) for name in distinct_names(names, "variables")]


def case_codes(layout: Layout, case: Any) -> dict[int, Any]:
    """One mapping from variables to states, by number. None and NaN mean unknown."""
    if case is None:
        return {}
    if not hasattr(case, "items") or hasattr(case, "columns"):
        raise TypeError(f"Expected a dict from variables to states; got {type(case).__name__}.")
    pairs = [(_number(layout, name), value) for name, value in case.items()]
    return {n: _code(layout, n, value) for n, value in pairs if not _is_missing(layout, n, value)}


def _table_codes(layout: Layout, table: Any) -> dict[int, Any]:
    import pandas as pd

    distinct_names(table.columns, "columns")
    columns = {}
    for name, cells in table.items():
        if (number := layout.index.get(str(name))) is None:
            raise NetworkError(
                f"There is no variable {name!r:.80}.{suggestion(name, layout.names)} Rename or "
                "drop that column; if it came from a file, check sep= and index_col=."
            )
        positions, values = pd.factorize(cells.array)
        codes = np.full(len(values) + 1, MISSING)
        distinct = np.asarray(values)
        if distinct.dtype in (np.float16, np.float32):  # so that 0.1 stays 0.1
            distinct = distinct.astype(str).astype(float)
        for position, value in enumerate(distinct.tolist()):
            try:
                if not _is_missing(layout, number, value):
                    codes[position] = _code(layout, number, value)
            except NetworkError as error:
                row = table.index[np.argmax(positions == position)]
                raise NetworkError(f"Row {row}: {error}") from None
        columns[number] = codes[positions]
        if positions.min(initial=0) < 0:
            kept = set(map(str, getattr(cells.dtype, "categories", distinct)))
            _check_lost_state(layout, number, kept)
    return columns


def _check_lost_state(layout: Layout, number: int, kept: set[str]) -> None:
    for state in _READ_AS_MISSING.intersection(layout.states[number]) - kept:
        raise NetworkError(
            f"Column {layout.names[number]!r} has missing cells and never the state {state!r}, "
            "which pandas reads from a file as missing. Read it with keep_default_na=False or, if "
            "the cells are truly missing, mark them with .astype(object).fillna('')."
        )


def _number(layout: Layout, name: Any) -> int:
    if (number := layout.index.get(str(name))) is None:
        raise NetworkError(f"There is no variable {name!r}.{suggestion(name, layout.names)}")
    return number


def _is_missing(layout: Layout, number: int, value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip() and value not in layout.codes[number]
    is_nan = isinstance(value, Real) and value != value
    return value is None or is_nan or type(value).__name__ == "NAType"


def _code(layout: Layout, number: int, value: Any) -> int:
    """A state is matched by its text, or by the number or truth value that pandas made of it."""
    states = layout.states[number]
    if isinstance(value, Real) and not isinstance(value, bool):
        # Its shortest text is what a float32 was made from.
        matches = layout.codes_by_number(number).get(as_number(str(value)), [])
    elif (code := layout.codes[number].get(str(value))) is not None:
        return code
    else:
        matches = [code for code, state in enumerate(states) if _stands_for(value, state)]
    if len(matches) > 1:
        raise NetworkError(
            f"{value!r} could be any of the states {[states[code] for code in matches]} of "
            f"{layout.names[number]!r}. Give it as text; read a file with dtype=str."
        )
    if not matches:
        raise NetworkError(
            f"{layout.names[number]!r} has no state {value!r}.{suggestion(value, states)}"
        )
    return matches[0]


def _stands_for(value: Any, state: str) -> bool:
    if isinstance(value, str):
        return value.strip() == state
    return isinstance(value, bool | np.bool_) and str(value).lower() == state.lower()
