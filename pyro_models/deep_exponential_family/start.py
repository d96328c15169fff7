"""Where the guide of new documents starts: near its optimum, for the cost of a few steps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from inference.program.sparse import csr_tensor
from pyro_models.distributions.poisson import rates_at_counts

_SWEEPS = 30


@torch.no_grad()
def rough_posterior(
    counts: Tensor, weights: Sequence[Tensor], shape: float, top_prior: tuple[float, float]
) -> tuple[list[Tensor], Tensor]:
    """Each layer's means ``(documents, units)``, and the concentrations of the lowest.

    Multiplicative updates seek the mode of ``log z``, where a Gamma takes its mean. At that point
    ``z = (prior shape + gain) / (prior rate + cost)``; in the lowest layer, the gain is the number
    of words that a topic explains. ``counts`` is a CSR tensor.
    """
    floor = torch.finfo(counts.dtype).tiny ** 0.5
    means, total = [], counts @ counts.values().new_ones(counts.shape[1], 1) + 1
    for layer_weights in weights:  # even activations that explain each document's length
        means.append((total / layer_weights.sum()).expand(-1, len(layer_weights)).contiguous())
        total = means[-1].sum(-1, keepdim=True)
    pattern, concentrations = (counts.crow_indices(), counts.col_indices()), means[0]
    for _ in range(_SWEEPS):
        for layer, (z, below) in enumerate(zip(means, weights, strict=True)):
            if layer == 0:
                ratios = counts.values() / (rates_at_counts(z, below, counts) + floor)
                gain, cost = csr_tensor(*pattern, ratios, counts.shape) @ below.T, below.sum(-1)
            else:
                rate = shape / (z @ below + floor)
                gain, cost = (means[layer - 1] * rate / shape * rate) @ below.T, rate @ below.T
            prior: tuple = top_prior
            if layer + 1 < len(means):
                prior = shape, shape / (means[layer + 1] @ weights[layer + 1] + floor)
            concentration = prior[0] + z * gain
            means[layer] = concentration / (prior[1] + cost)
            concentrations = concentration if layer == 0 else concentrations
    return means, concentrations
