"""The tensors within the nested arguments of a torch call.

These run for every intercepted call, where torch's general pytree functions would be too slow.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor


def tensors_in(values: Any) -> Iterator[Tensor]:
    """The tensors among `values`, and in the lists and tuples nested in them."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def map_tensors(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of nested lists, tuples and dicts, with each tensor converted."""
    if isinstance(value, Tensor):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(convert, item) for item in value])
    if type(value) is dict:
        return {key: map_tensors(convert, item) for key, item in value.items()}
    return value
