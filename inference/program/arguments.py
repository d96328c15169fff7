"""Turn a model's arguments into tensors of predictable dtypes."""

import copy
import dataclasses
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from inference.program.errors import ModelError, at_index, first_index


def prepare_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any] | None, dtype: torch.dtype
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Convert the arrays among a model's arguments, at any depth, to tensors.

    Floats become `dtype`, integers and pandas categories become int64 so that they can index,
    and booleans stay masks. Memory is shared when the dtype already fits. Anything else,
    SciPy's sparse matrices included, passes through.
    """
    return map_arguments(lambda value, label: as_tensor(value, dtype, label), args, kwargs)


def map_arguments(
    convert: Callable[[Any, str], Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Apply `convert(leaf, label)` inside lists, tuples, dicts and dataclasses."""

    def visit(value: Any, label: str) -> Any:
        if isinstance(value, dict):
            items = dict(value)
        elif isinstance(value, list | tuple):
            items = dict(enumerate(value))
        elif dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module):
            items = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        else:
            return convert(value, label)
        new = {key: visit(item, f"{label}[{key!r}]") for key, item in items.items()}
        if all(new[key] is item for key, item in items.items()):
            return value
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(new.values())
        rebuilt = copy.copy(value)
        for key, item in new.items():
            if isinstance(rebuilt, dict | list):
                rebuilt[key] = item
            else:
                object.__setattr__(rebuilt, key, item)
        return rebuilt

    return (
        tuple(visit(value, f"argument {i + 1}") for i, value in enumerate(args)),
        {name: visit(value, f"argument {name!r}") for name, value in (kwargs or {}).items()},
    )


def as_tensor(value: Any, dtype: torch.dtype, label: str) -> Any:
    """One array as a tensor, by the rules of `prepare_arguments`."""
    pandas = sys.modules.get("pandas")
    if pandas is not None:
        if isinstance(value, pandas.DataFrame):
            value = _frame_values(value, label)
        elif isinstance(value, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray):
            value = _column_values(pandas.Series(value, copy=False), label)
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if isinstance(value, np.ndarray):
        value = _from_numpy(value)
    if not isinstance(value, torch.Tensor) or value.dtype == torch.bool or value.is_complex():
        return value
    # Narrow integers overflow, and torch reads a uint8 index as a mask.
    return value.to(dtype if value.is_floating_point() else torch.int64)


def _from_numpy(array: np.ndarray) -> Any:
    if array.dtype == object and all(
        isinstance(item, int | float | np.number | np.bool_) for item in array.flat
    ):
        array = np.array(array.tolist())
    if array.dtype.kind not in "biufc":
        return array
    if isinstance(array, np.ma.MaskedArray):
        array = np.ma.filled(array.astype(float), np.nan) if np.ma.is_masked(array) else array.data
    if array.dtype == np.longdouble:
        array = array.astype(float)
    if not array.dtype.isnative or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        # pandas hands out read-only views; copying them would double the memory of big data.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def _column_values(column: Any, label: str) -> np.ndarray:
    if column.dtype.name == "category":
        codes = column.cat.codes.to_numpy()
        if (codes < 0).any():
            raise ModelError(
                f"The categories in {label} are missing at row {int(codes.argmin())} (code -1), "
                "which would index the last group. Drop those rows or give them a category."
            )
        return codes
    if column.dtype == object:
        column = column.convert_dtypes()
    if column.dtype.kind not in "biuf":
        raise ModelError(
            f"The values in {label} have dtype {column.dtype}, not numbers. Convert them; "
            "labels become integer codes with .astype('category')."
        )
    if isinstance(column.dtype, np.dtype) or not column.hasnans:
        return column.to_numpy()
    return column.to_numpy(dtype=float, na_value=np.nan)


def _frame_values(frame: Any, label: str) -> np.ndarray:
    dtypes = set(frame.dtypes)
    if len(dtypes) == 1 and all(isinstance(d, np.dtype) and d.kind in "biuf" for d in dtypes):
        return frame.to_numpy()
    return np.column_stack(
        [_column_values(column, f"{label}, column {name!r}") for name, column in frame.items()]
    )


def non_finite_entries(args: Any, kwargs: Any) -> str:
    """Sentences that name the first NaN or infinity in a few arguments; empty if there is none."""
    found = []

    def look(value: Any, label: str) -> Any:
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            bad = ~value.isfinite()
            if bad.any():
                index = first_index(bad)
                found.append(f"There is {value[index].item()} in {label}{at_index(index)}. ")
        return value

    map_arguments(look, args, kwargs)
    return "".join(found[:3])
