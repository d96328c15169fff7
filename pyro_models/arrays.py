"""Users' arrays as tensors, their shapes, and the entries that a model cannot score."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.program.arguments import as_tensor
from inference.program.errors import first_index


def to_tensor(data: Any, dtype: torch.dtype) -> Tensor:
    """An array, data frame, list or number as a tensor: floats in ``dtype``, integers in int64."""
    is_pandas = hasattr(data, "iloc")
    tensor = as_tensor(data if is_pandas else np.asanyarray(data), dtype, "the data")
    if not isinstance(tensor, Tensor):
        raise ValueError(f"Expected an array of numbers; got {type(data).__name__} {data!r:.60}.")
    return tensor


def as_float_tensor(data: Any, like: Tensor | None = None) -> Tensor:
    """A dense tensor of floats from a tensor, array, data frame or nested list.

    It has the dtype and device of ``like``. Without that, a tensor of floats is left as it is and
    anything else takes torch's default dtype.
    """
    if not isinstance(data, Tensor):
        data = to_tensor(data, torch.get_default_dtype() if like is None else like.dtype)
    if like is not None:
        return data.to(like)
    return data if data.is_floating_point() else data.to(torch.get_default_dtype())


def broadcast(*shapes: tuple[int, ...]) -> torch.Size:
    """``torch.broadcast_shapes``, whose first call spends half a second on imports."""
    return torch.Size(np.broadcast_shapes(*shapes))


def refuse_entries(values: Tensor, invalid: Tensor, remedy: str) -> None:
    """Raise for the first entry of the observed site ``x`` that ``invalid`` marks."""
    if invalid.any():
        index = first_index(invalid)
        raise entry_error(values[index].item(), index, remedy)


def entry_error(value: float, index: tuple[int, ...], remedy: str) -> ValueError:
    """The error for one bad entry of the observed site ``x``."""
    return ValueError(f"Site 'x' has the value {value:g} at index {index}. {remedy}")


def check_width(shape: tuple[int, ...], width: int, argument: str) -> None:
    """Refuse data that is not a matrix with ``width`` columns and at least one row."""
    if len(shape) != 2 or shape[1] != width or shape[0] == 0:
        raise ValueError(
            f"Site 'x' needs data of shape (rows, {width}), as {argument}={width}, with at least "
            f"one row; got {tuple(shape)}."
        )
