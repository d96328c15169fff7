"""Bayesian twins of torch's convolutions, with all of their options and shapes.

There is no local reparameterisation here: positions share weights, so it would bias the ELBO.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from pyro_models.layers.bayesian.estimators import Flipout, Reparameterization


class _Convolution:
    def _map(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._conv_forward(input, weight, bias)


class _Transposed:
    def _map(
        self: Any, input: Tensor, weight: Tensor, bias: Tensor | None, output_size: Any = None
    ) -> Tensor:
        padding = self._output_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, 2, self.dilation
        )
        return functional.conv_transpose2d(
            input, weight, bias, self.stride, self.padding, padding, self.groups, self.dilation
        )


class Conv1dReparameterization(_Convolution, Reparameterization, nn.Conv1d):
    """``nn.Conv1d`` with one draw of its weights for the whole batch."""


class Conv1dFlipout(_Convolution, Flipout, nn.Conv1d):
    """``nn.Conv1d`` whose rows get uncorrelated weights while it trains."""


class Conv2dReparameterization(_Convolution, Reparameterization, nn.Conv2d):
    """``nn.Conv2d`` with one draw of its weights for the whole batch."""


class Conv2dFlipout(_Convolution, Flipout, nn.Conv2d):
    """``nn.Conv2d`` whose rows get uncorrelated weights while it trains."""


class Conv3dReparameterization(_Convolution, Reparameterization, nn.Conv3d):
    """``nn.Conv3d`` with one draw of its weights for the whole batch."""


class Conv3dFlipout(_Convolution, Flipout, nn.Conv3d):
    """``nn.Conv3d`` whose rows get uncorrelated weights while it trains."""


class ConvTranspose2dReparameterization(_Transposed, Reparameterization, nn.ConvTranspose2d):
    """``nn.ConvTranspose2d`` with one draw of its weights for the whole batch."""


class ConvTranspose2dFlipout(_Transposed, Flipout, nn.ConvTranspose2d):
    """``nn.ConvTranspose2d`` whose rows get uncorrelated weights while it trains."""
