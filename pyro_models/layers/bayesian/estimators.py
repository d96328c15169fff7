"""Ways to estimate the gradient through random weights, each written once for all layers."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from inference.program import ModelError
from pyro_models.layers.base import Draw
from pyro_models.layers.bayesian.normal import TensorNormal
from pyro_models.layers.bayesian.weights import RandomWeights


class Reparameterization(RandomWeights):
    """One draw W = mean + scale * noise serves the whole batch (Blundell et al. 2015)."""

    _map: Callable[..., Tensor]  # the twin's output for (input, weight, bias)

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._exact(self.draw(), input, *args, **kwargs)

    def _by_row(self, draw: Draw, input: Tensor) -> bool:
        """Whether each entry of the input's first axis may get weights of its own."""
        if draw.posteriors is None or draw.rows not in (None, input.shape[0]):
            return False
        return not self._bounded  # both estimators need a normal posterior

    def _exact(self, draw: Draw, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        bias = draw.values["bias"] if "bias" in self._initializers else None
        return self._map(input, draw.values["weight"], bias, *args, **kwargs)


class Flipout(Reparameterization):
    """Row n gets the weights mean + (W - mean) * r_n s_n^T, for random signs r and s.

    Each row's weights follow the posterior and are uncorrelated with other rows', so the variance
    of the gradient falls as 1 / batch size (Wen et al. 2018, "Flipout"). Rows lie along the first
    axis. All positions within a row share its weights, as do repeated calls within one Pyro run.
    """

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        draw, mean = self.draw(), self.weight
        spatial = mean.dim() - 2
        # A plain call cannot tell (rows, time, features) from (time, rows, features).
        ambiguous = input.dim() > spatial + 2 and draw.check is None
        if input.dim() < spatial + 2 or ambiguous or not self._by_row(draw, input):
            return self._exact(draw, input, *args, **kwargs)
        assert draw.posteriors is not None
        output, rows = self._map(input, mean, self.bias, *args, **kwargs), input.shape[0]
        if rows not in draw.memo:
            sizes = [input.shape[-1 - spatial], output.shape[-1 - spatial]]
            draw.memo[rows] = _signs(rows, sizes, output)
        before, after = draw.memo[rows]
        if input.dim() > 2:
            axes = *[1] * (input.dim() - spatial - 2), -1, *[1] * spatial
            before, after = before.unflatten(1, axes), after.unflatten(1, axes)
        weight, bias = (_deviation(draw.posteriors.get(name)) for name in ("weight", "bias"))
        change = self._map(input * before, weight, bias, *args, **kwargs)
        return draw.by_row(torch.addcmul(output, change, after), noise=rows)


class LocalReparameterization(Reparameterization):
    """Draws each row's output from N(x mean^T, x^2 (scale^2)^T) (Kingma et al. 2015).

    That is right only if a row meets the weights once. Input with more than two axes therefore
    gets one draw of the weights, and a second call within one Pyro run is refused.
    """

    def forward(self, input: Tensor) -> Tensor:
        draw = self.draw()
        if draw.posteriors is None or input.dim() > 2 or not self._by_row(draw, input):
            return self._exact(draw, input)
        if draw.memo:
            raise ModelError(
                f"{type(self).__name__} was called twice with one draw of its weights. Its noise "
                "would differ between the calls, which biases the ELBO. Use LinearFlipout."
            )
        draw.memo["called"] = True
        bias = None if self.bias is None else draw.posteriors["bias"].variance
        variance = functional.linear(input * input, draw.posteriors["weight"].variance, bias)
        # The square root has no derivative at the zero that an all-zero row gives.
        scale = variance.clamp(min=torch.finfo(variance.dtype).tiny).sqrt()
        mean = self._map(input, self.weight, self.bias)
        return draw.by_row(torch.addcmul(mean, scale, torch.randn_like(mean)))


def _deviation(posterior: Any) -> Tensor | None:
    if isinstance(posterior, TensorNormal):
        return posterior.deviation()
    return None if posterior is None else torch.zeros_like(posterior.mean)


def _signs(rows: int, sizes: list[int], like: Tensor) -> tuple[Tensor, ...]:
    """Eight signs from each random number, since drawing the numbers is what takes time."""
    spare = -sum(sizes) % 8
    codes = torch.randint(256, (rows * (sum(sizes) + spare) // 8,), device=like.device)
    signs = _sign_table(like.dtype, like.device).index_select(0, codes)
    return signs.view(rows, sum(sizes) + spare).split_with_sizes([*sizes, spare], 1)[:-1]


@functools.cache
def _sign_table(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(list(itertools.product((-1, 1), repeat=8)), dtype=dtype, device=device)
