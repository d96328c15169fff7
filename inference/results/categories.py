"""A model sees only the codes of a pandas category, so results remember what the codes meant."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from inference.program import ModelError
from inference.program.arguments import map_arguments

Categories = dict[str, list[Any]]


def categorical_arguments(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Each `pandas.Categorical` among the arguments, by a label that names its place."""
    pandas, found = sys.modules.get("pandas"), {}
    if pandas is None:
        return {}

    def note(value: Any, label: str) -> Any:
        if isinstance(value, pandas.DataFrame):
            for position, (name, dtype) in enumerate(value.dtypes.items()):
                if isinstance(dtype, pandas.CategoricalDtype):
                    note(value.iloc[:, position], f"{label}, column {name!r}")
        elif isinstance(getattr(value, "dtype", None), pandas.CategoricalDtype):
            found[label] = pandas.Categorical(value)
        return value

    # By name, an argument is the same one whether it came by position or as a keyword.
    with contextlib.suppress(TypeError, ValueError):
        signature = inspect.signature(getattr(model, "forward", model))
        args, kwargs = (), signature.bind_partial(*args, **(kwargs or {})).arguments
    map_arguments(note, args, kwargs)
    return found


def categories_of(columns: Mapping[str, Any]) -> Categories:
    """The labels of each column in the order of their codes, as JSON can hold them."""
    return {place: _plain(column.categories) for place, column in columns.items()}


def check_codes(columns: Mapping[str, Any], trained: Categories) -> None:
    """Refuse a column in which a code that it uses stands for another label than in training."""
    absent = [old for place, old in trained.items() if place not in columns]
    for place, labels in categories_of(columns).items():
        # Another function may take the same column under another name.
        renamed = [old for old in absent if set(labels) <= set(old)]
        old = trained.get(place, renamed[0] if renamed and labels not in renamed else labels)
        if old == labels:
            continue
        known = set(old)
        for code in np.unique(columns[place].codes[columns[place].codes >= 0]).tolist():
            label = labels[code]
            if label != old[code] if code < len(old) else label in known:
                meant = f"stood for {old[code]!r}" if code < len(old) else "was not its code"
                raise ModelError(
                    f"In {place}, {label!r} has code {code}, which {meant} in training. Give the "
                    "column the training categories, with .astype(training_column.dtype). For "
                    "groups that were not in the training data, name their effects in resample."
                )


def check_label_order(categories: Categories, coords: Mapping[str, Any] | None) -> None:
    """Refuse labels that are a column's categories in another order, as from `unique()`."""
    for dim, given in (coords or {}).items():
        # A column labels rows, and with one row a category it is such a list by chance.
        if hasattr(given, "iloc"):
            continue
        alike = [place for place, known in categories.items() if len(known) == len(given)]
        labels = _plain(given) if alike else []
        alike = [place for place in alike if set(categories[place]) == set(labels)]
        if alike and all(categories[place] != labels for place in alike):
            raise ModelError(
                f"coords lists the categories of {alike[0]} for {dim!r} in another order than "
                "their codes, which would mislabel them. Pass column.cat.categories or, if the "
                "axis runs along the rows, the column itself."
            )


def _plain(labels: Any) -> list[Any]:
    values = np.asarray(labels, dtype=object).tolist()
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    return [value if isinstance(value, str | int | float) else str(value) for value in values]
