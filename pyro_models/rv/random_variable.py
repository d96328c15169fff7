"""A tensor that knows which distribution it came from."""

from copy import copy
from typing import Any

import torch
from torch import Tensor

from inference.program.log_space import LogSpaceTensor


class RandomVariable(Tensor):
    """A value with its distribution. It acts as the value; operations on it give plain tensors.

    Made by ``rv.Normal`` and its kin, and by :func:`tape`.

    Attributes:
        distribution: The distribution, before ``sample_shape`` is applied.
        value: The value, of shape ``sample_shape + batch_shape + event_shape``.
        name: The name of its Pyro site, or None.
    """

    distribution: Any
    value: Tensor
    name: str | None = None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def wrap(value: Tensor, distribution: Any, name: str | None = None) -> "RandomVariable":
        """Attach ``distribution`` to ``value``, sharing its memory and its gradient."""
        if isinstance(value, RandomVariable):
            value = value.value
        variable: RandomVariable
        if isinstance(value, LogSpaceTensor):
            variable = value.as_subclass(_LogSpaceVariable)
            variable.remember_log(value.log())
        elif value.layout == torch.strided:
            variable = value.as_subclass(RandomVariable)
        else:
            variable = Tensor._make_subclass(RandomVariable, value)  # sparse tensors have no views
        variable.distribution, variable.value, variable.name = distribution, value, name
        return variable

    @property
    def sample_shape(self) -> torch.Size:
        """The leading axes of the value, which hold independent draws."""
        drawn = len(self.distribution.batch_shape) + len(self.distribution.event_shape)
        return self.shape[: max(self.dim() - drawn, 0)]

    def __repr__(self) -> str:  # type: ignore[override]
        label = "" if self.name is None else f"{self.name!r}, "
        return f"RandomVariable({label}{type(self.distribution).__name__}, {self.value})"

    def __format__(self, format_spec: str) -> str:
        return format(self.value.as_subclass(Tensor), format_spec)

    def __deepcopy__(self, memo: dict) -> "RandomVariable":
        """Copy the value, detached. The distribution's tensors, often mid-graph, are shared."""
        value = self.value
        if isinstance(value, LogSpaceTensor):
            value = value.__deepcopy__(memo)
        else:
            value = value.detach().clone()
        value.requires_grad_(self.requires_grad)
        return RandomVariable.wrap(value, copy(self.distribution), self.name)


class _LogSpaceVariable(RandomVariable, LogSpaceTensor):
    __torch_function__ = LogSpaceTensor.__dict__["__torch_function__"]
