"""What a layer is given: its dtype, and whether it is data."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import _get_current_function_mode_stack

from inference.program.dependence import LATENT
from pyro_models.arrays import as_float_tensor
from pyro_models.rv import RandomVariable

IS_DATA = ContextVar("is_data", default=True)


@contextmanager
def marked(is_data: bool) -> Iterator[None]:
    """Draws and latents are not data, so a layer must not take its starting values from them."""
    token = IS_DATA.set(is_data and IS_DATA.get())
    try:
        yield
    finally:
        IS_DATA.reset(token)


def is_latent(values: Tensor) -> bool:
    """Whether ``inference`` is inspecting a model, in which ``values`` come from a latent."""
    modes = [mode for mode in _get_current_function_mode_stack() if hasattr(mode, "dependence")]
    return any(mode.dependence.of(values) & LATENT for mode in modes)


def floats_for(layer: nn.Module, values: Any) -> Tensor:
    """A tensor of floats as it is, and anything else in the dtype of the layer's weights."""
    if isinstance(values, RandomVariable):
        values = values.value
    if isinstance(values, Tensor) and values.is_floating_point():
        return values
    return as_float_tensor(values, next(layer.parameters(), None))


def context_for(layer: nn.Module, context: Any) -> Tensor | None:
    """``context`` as a tensor. One of integers stays so, for a layer that embeds it."""
    return context if context is None or isinstance(context, Tensor) else floats_for(layer, context)


def promoted_linear(values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """``functional.linear`` in the wider of the two dtypes, as arithmetic would be."""
    if values.dtype != weight.dtype:
        dtype = torch.promote_types(values.dtype, weight.dtype)
        values, weight, bias = values.to(dtype), weight.to(dtype), bias.to(dtype)
    return functional.linear(values, weight, bias)


class PromotedLinear(nn.Linear):
    """``nn.Linear`` for inputs of any float dtype."""

    def forward(self, input: Tensor) -> Tensor:
        return promoted_linear(input, self.weight, self.bias)
