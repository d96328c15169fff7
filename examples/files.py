"""Reading users' tables, texts and arrays. A bad file raises ValueError with its name and line."""

import csv
import io
import re
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd

DELIMITERS = "\t;,"
TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def read_array(path: Path) -> np.ndarray:
    """The finite numbers of a .npy file, with one example along the first axis."""
    with path.open("rb") as file:
        try:
            array = np.lib.format.read_array(file, allow_pickle=False)
        except ValueError as error:
            raise ValueError(
                f"{path} holds no array of numbers. Write one with numpy.save."
            ) from error
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise ValueError(f"{path} must hold rows of numbers, not {array.dtype} {array.shape}.")
    if not np.isfinite(array).all():
        row = np.argwhere(~np.isfinite(array))[0, 0]
        raise ValueError(f"{path} has a missing or infinite value in row {row}. Remove the row.")
    return array


def read_table(path: Path) -> pd.DataFrame:
    """A comma, semicolon or tab separated file with a header, as text indexed by line number."""
    lines = list(io.StringIO(unicodedata.normalize("NFC", read_text(path))))
    # Looking past a line without a delimiter lets a title be told from a header of one column.
    start = [line for line in lines if line.strip()][:10]
    first = next((line for line in start if any(mark in line for mark in DELIMITERS)), "")
    reader = csv.reader(lines, delimiter=max(DELIMITERS, key=first.count), skipinitialspace=True)
    rows = {}
    for row in reader:
        if any(cells := [" ".join(cell.split()) for cell in row]):
            rows[reader.line_num] = cells
    if len(rows) < 2:
        raise ValueError(f"{path} needs a header and at least one row of data.")
    header_line = min(rows)
    header = rows.pop(header_line)
    for line, row in rows.items():
        if len(row) != len(header):
            raise ValueError(
                f"{path}, line {line}: {len(row)} cells, but the header on line {header_line} has "
                f"{len(header)}. Keep one header and its rows, with no titles or notes."
            )
    table = pd.DataFrame(list(rows.values()), index=list(rows), columns=header)
    unnamed = (table.columns == "") & ((table != "").mean().to_numpy() > 0.5)
    if unnamed[1:].any():
        raise ValueError(
            f"{path}, line {header_line}: column {unnamed[1:].argmax() + 2} has data but no name. "
            "The first row must name every column, with no titles or notes above it."
        )
    label, *rest = filter(None, rows[max(rows)])
    if TOTAL.fullmatch(label) and any(re.search(r"\d", cell) for cell in rest):
        raise ValueError(
            f"{path}, line {max(rows)}: {label!r} looks like a summary. Remove the row."
        )
    table = table.loc[:, table.columns != ""]  # row numbers and padding have no name
    if table.columns.has_duplicates or table.columns.empty:
        raise ValueError(f"{path}, line {header_line}: expected a header of distinct column names.")
    table.attrs["path"] = path
    return table


def heading(table: pd.DataFrame, name: str) -> str:
    """The header's spelling of ``name``, which may differ in letter case."""
    matches = [label for label in table if label.casefold() == name.casefold()]
    if name not in table and len(matches) != 1:
        raise ValueError(
            f"{table.attrs['path']} has no column {name!r}, only {list(table)}. The header must "
            "be the first row, with no title above it; --help shows how to name other columns."
        )
    return name if name in table else matches[0]


def column(table: pd.DataFrame, name: str) -> pd.Series:
    """The column called ``name``, with no cell left empty."""
    cells = table[heading(table, name)]
    refuse_cells(cells, cells == "", "is empty. Fill it in or remove the row")
    return cells


def labels(table: pd.DataFrame, name: str) -> pd.Series:
    """A column that names groups, each of them in one spelling."""
    cells = column(table, name)
    totals = cells.str.fullmatch(TOTAL)
    refuse_cells(cells, totals, "looks like a summary. Remove the row or rename the group")
    plain = cells.str.normalize("NFKC").str.casefold().str.rstrip(".")
    first = cells.groupby(plain).transform("first")
    if (differs := cells != first).any():
        problem = f"is nearly {first[differs].iloc[0]!r}. Spell them alike, or rename one group"
        refuse_cells(cells, differs, problem)
    return cells


def numbers(table: pd.DataFrame, name: str, remedy: str = "Correct it") -> np.ndarray:
    cells = column(table, name)
    values = pd.to_numeric(cells.str.replace("\N{MINUS SIGN}", "-"), errors="coerce").to_numpy(
        float
    )
    refuse_cells(cells, ~np.isfinite(values), f"is not a plain number such as -1234.5. {remedy}")
    return values


def refuse_cells(cells: pd.Series, invalid: np.ndarray, problem: str) -> None:
    if invalid.any():
        line = cells[invalid].index[0]
        place = f"{cells.attrs['path']}, line {line}"
        raise ValueError(f"{place}: {cells[line]!r} in column {cells.name!r} {problem}.")
