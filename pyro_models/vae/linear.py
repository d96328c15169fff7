"""A linear layer whose large float32 products run on oneDNN.

Torch gives them to MKL, which leaves AVX-512 unused on AMD processors and takes twice as long.
"""

from typing import Any

import torch
from torch import Tensor, nn

from inference.program.callers import is_watched

# Below this many multiplications, oneDNN's cost per call outweighs its speed.
_LEAST_MULTIPLICATIONS = 2**22
_HAS_ONEDNN = (
    hasattr(torch.ops.mkldnn, "_linear_pointwise")
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


class Linear(nn.Linear):
    """``nn.Linear``, with the same parameters and, up to rounding, the same results."""

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() * self.out_features >= _LEAST_MULTIPLICATIONS and _suits_onednn(x, self):
            return _Product.apply(x, self.weight, self.bias)
        return super().forward(x)


def _suits_onednn(x: Tensor, layer: nn.Linear) -> bool:
    return (
        _HAS_ONEDNN
        and bool(torch.backends.mkldnn.enabled)
        and x.shape[1:] == (layer.in_features,)
        and x.layout == torch.strided
        and all(t.is_cpu and t.dtype == torch.float32 for t in (x, layer.weight))
        and not torch.is_autocast_enabled("cpu")
        and not is_watched()
    )


class _Product(torch.autograd.Function):
    """``x @ weight.T + bias``. Its gradients are such products too, so they differentiate again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        # oneDNN has only a slow reference kernel for other strides, such as an expanded gradient's.
        if not weight.T.is_contiguous():
            weight = weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            _Product.apply(grad, weight.T, None) if needs_x else None,
            _Product.apply(grad.T, x.T, None) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
        )
