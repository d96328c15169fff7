"""Turning users' arrays into tensors, and refusing entries that a model cannot score."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_float_tensor(data: Any, like: Tensor | None = None) -> Tensor:
    """A dense tensor of floats from a tensor, array, data frame or nested list.

    It has the dtype and device of ``like``. Without that, a tensor of floats is left as it is and
    anything else takes torch's default dtype.
    """
    if not isinstance(data, Tensor):
        data = torch.tensor(np.ascontiguousarray(data, dtype=float).reshape(np.shape(data)))
        return data.to(torch.get_default_dtype()) if like is None else data.to(like)
    if like is not None:
        return data.to(like)
    return data if data.is_floating_point() else data.to(torch.get_default_dtype())


def refuse_entries(values: Tensor, invalid: Tensor, remedy: str) -> None:
    """Raise for the first entry of the observed site ``x`` that ``invalid`` marks."""
    if invalid.any():
        index = tuple(invalid.nonzero()[0].tolist())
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
