"""Numba loops for large CPU tensors, and their bridge to autograd.

A chain of torch operations reads and writes every element once a link; these loops do it once.
The modules that hold them load Numba, so they are imported only where they are called.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from inference.program.callers import is_watched

# Below this many elements, the time saved would not repay loading Numba.
FUSED_FROM = 4096


def worth_fusing(*tensors: Tensor) -> bool:
    """Whether :func:`elementwise` takes these tensors, and the first is large enough to gain."""
    return (
        tensors[0].numel() >= FUSED_FROM
        and not is_watched()
        and all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors)
    )


def elementwise(kernel: Callable, inputs: list[Tensor], *constants: Any) -> Tensor:
    """Apply ``kernel(*constants, *inputs, value, *slopes)``, differentiably.

    It gets flat arrays, and fills in the value and its derivative by each input.
    """
    return _Elementwise.apply(kernel, constants, *torch.broadcast_tensors(*inputs))


def as_array(tensor: Tensor) -> np.ndarray:
    """A C-ordered array, which shares the memory of a contiguous tensor."""
    return tensor.detach().contiguous().numpy()


class _Elementwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Callable, constants: tuple, *inputs: Tensor) -> Tensor:
        value, *slopes = (inputs[0].new_empty(inputs[0].shape) for _ in range(len(inputs) + 1))
        kernel(*constants, *(as_array(tensor).ravel() for tensor in (*inputs, value, *slopes)))
        ctx.save_for_backward(*slopes)
        return value

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(grad * slope if needed else None for slope, needed in pairs)
