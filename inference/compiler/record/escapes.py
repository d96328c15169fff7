"""Watches the ways out of torch that the dispatcher does not see, or sees too late."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from inference.compiler.record.call import Context

_EXPORTS = frozenset({"tolist", "numpy", "__array__", "__dlpack__", "apply_", "map_"})
_BUILDERS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "new"})


class EscapeWatch(TorchFunctionMode):
    """Refuses a program that copies tracked values out, and keeps `x[k]` inside torch."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        leaving: list[Any] = []
        if name == "__getitem__":
            args = self._without_scalar_tensors(*args)
        elif name in _BUILDERS:
            leaving = [item for item in (*args, *kwargs.values()) if isinstance(item, list | tuple)]
        elif name in _EXPORTS or (name == "__set__" and function.__self__.__name__ == "data"):
            leaving = list(args)
        if leaving and self._context.tracks(leaving):
            self._context.refuse(f"a latent value leaves torch through {name!r}")
        return function(*args, **kwargs)

    def _without_scalar_tensors(self, x: Tensor, index: Any) -> tuple[Tensor, Any]:
        """Torch reads a scalar index into Python, which would fix it at its present value."""
        items = list(index) if isinstance(index, tuple) else [index]
        for k in reversed(range(len(items))):
            item = items[k]
            if (
                isinstance(item, Tensor)
                and not item.dim()
                and _axes_used(item)
                and self._context.tracks(item)
            ):
                if any(other is Ellipsis for other in items[:k]):
                    axis = x.dim() - sum(map(_axes_used, items[k:]))
                else:
                    axis = sum(map(_axes_used, items[:k]))
                x = torch.ops.aten.index(x, [None] * axis + [items.pop(k)])
                index = tuple(items)
        return x, index


def _axes_used(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    if isinstance(item, slice):
        return 1
    values = torch.as_tensor(item)
    return values.dim() if values.dtype == torch.bool else 1
