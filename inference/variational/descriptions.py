"""Nested values, constraints and transforms as JSON that refers to tensors, without pickle."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Transform, constraints
from torch.distributions.transforms import _InverseTransform


def describe(value: Any, key_of: Any) -> Any:
    if isinstance(value, constraints.Constraint):
        fields = {name: describe(field, key_of) for name, field in vars(value).items()}
        return {"constraint": _class_name(type(value)), "fields": fields}
    if isinstance(value, Transform):  # within a constraint
        state = {**vars(value), "_cached_x_y": (None, None)}
        if not isinstance(value, _InverseTransform):
            state["_inv"] = None  # only a cache
        return {"transform": _class_name(type(value)), "fields": describe(state, key_of)}
    if isinstance(value, Tensor):
        return {"tensor": key_of(value)}
    if isinstance(value, np.ndarray):
        return {
            "array": key_of(
                torch.from_numpy(value.astype(np.int64) if value.dtype.kind == "u" else value)
            )
        }
    if isinstance(value, dict):
        return {"dict": describe(list(map(list, value.items())), key_of)}
    if isinstance(value, tuple):
        return {"tuple": describe(list(value), key_of)}
    if isinstance(value, list):
        return [describe(item, key_of) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"Cannot save {value!r}: a state may hold only tensors and plain values.")
    return value


def rebuild(description: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(description, list):
        return [rebuild(item, tensors) for item in description]
    if not isinstance(description, dict):
        return description
    if "tensor" in description:
        return tensors[description["tensor"]]
    if "array" in description:
        return tensors[description["array"]].numpy()
    for container in (dict, tuple):
        if container.__name__ in description:
            return container(rebuild(description[container.__name__], tensors))
    # Only classes that are already defined can be named: nothing is imported or run.
    if "transform" in description:
        known = {_class_name(kind): kind for kind in _subclasses(Transform)}
        if description["transform"] not in known:
            raise ValueError(f"Import the transform {description['transform']} before loading.")
        transform: Any = object.__new__(known[description["transform"]])
        vars(transform).update(rebuild(description["fields"], tensors))
        return transform
    kinds = {_class_name(kind): kind for kind in _subclasses(constraints.Constraint)}
    if (kind := kinds.get(description["constraint"])) is None:
        raise ValueError(f"Import the constraint {description['constraint']} before loading.")
    if kind is type(constraints.real):
        return constraints.real
    constraint: Any = object.__new__(kind)
    vars(constraint).update(
        {name: rebuild(field, tensors) for name, field in description["fields"].items()}
    )
    return constraint


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
