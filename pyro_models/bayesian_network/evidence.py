"""Turning evidence and interventions, given by name, into state numbers."""

import warnings
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from pyro_models.bayesian_network.layout import Layout
from pyro_models.bayesian_network.variables import NetworkError, distinct_names, suggestion

MISSING = -1
# States that pandas' readers turn into missing cells unless they are told not to.
_READ_AS_MISSING = frozenset(["None", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null"])
_ROWS_TO_BE_SURE = 100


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
        number = _number(layout, name)
        positions, values = pd.factorize(cells.array)
        codes = np.full(len(values) + 1, MISSING)
        for position, value in enumerate(np.asarray(values).tolist()):
            try:
                if not _is_missing(layout, number, value):
                    codes[position] = _code(layout, number, value)
            except NetworkError as error:
                row = table.index[np.argmax(positions == position)]
                raise NetworkError(f"Row {row}: {error}") from None
        columns[number] = codes[positions]
        if len(values) and not hasattr(cells.dtype, "categories") and positions.min() < 0:
            _check_lost_state(layout, number, codes, len(cells))
    return columns


def _check_lost_state(layout: Layout, number: int, seen: np.ndarray, rows: int) -> None:
    for state in _READ_AS_MISSING.intersection(layout.states[number]):
        if layout.codes[number][state] in seen:
            continue
        message = (
            f"Column {layout.names[number]!r} has missing cells and never the state {state!r}, "
            "which pandas reads from a file as missing. Read it with keep_default_na=False or, if "
            "the cells are truly missing, mark them with .fillna('')."
        )
        if rows >= _ROWS_TO_BE_SURE:
            raise NetworkError(message)
        warnings.warn(message, stacklevel=6)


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
    if (code := layout.codes[number].get(str(value))) is not None:
        return code
    matches = [code for code, state in enumerate(states) if _stands_for(value, state)]
    if len(matches) != 1:
        raise NetworkError(
            f"{layout.names[number]!r} has no state {value!r}.{suggestion(value, states)}"
        )
    return matches[0]


def _stands_for(value: Any, state: str) -> bool:
    if isinstance(value, str):
        return value.strip() == state
    if isinstance(value, bool | np.bool_):
        return str(value).lower() == state.lower()
    try:
        return isinstance(value, Real) and float(state) == value
    except ValueError:
        return False
