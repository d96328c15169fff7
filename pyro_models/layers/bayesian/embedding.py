"""The Bayesian twin of ``nn.Embedding``."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyro_models.layers.bayesian.estimators import Reparameterization
from pyro_models.layers.bayesian.normal import TensorNormal


class EmbeddingReparameterization(Reparameterization, nn.Embedding):
    """Indices (*) to vectors (*, embedding_dim), from one draw of the table for the whole batch.

    ``padding_idx`` gives its row's mean, without noise or gradient. ``max_norm`` rescales the
    output and not the table. Gradients are dense whatever ``sparse`` says, as the KL term's are.
    """

    def _make_random(self, name: str, prior: Any, initializer: Any) -> None:
        if self.scale_grad_by_freq:
            raise ValueError(
                "scale_grad_by_freq would weaken the data against the prior. Set it to False."
            )
        super()._make_random(name, prior, initializer)

    def forward(self, input: Tensor) -> Tensor:
        log_scale: Any = self.weight_log_scale
        if self._bound is not None or self._bounded or log_scale is None:
            output = functional.embedding(input, self.draw().values["weight"])
        else:  # a plain call needs only the rows that it reads
            self._check_plain_call()
            rows, positions = input.unique(return_inverse=True)
            loc, log_scale = (functional.embedding(rows, t) for t in (self.weight, log_scale))
            table = TensorNormal(loc, log_scale, loc.shape).rsample()
            output = functional.embedding(positions, table)
        if self.padding_idx is not None:
            padding = self.weight[self.padding_idx].detach()
            output = torch.where((input == self.padding_idx).unsqueeze(-1), padding, output)
        if self.max_norm is not None:
            norms = torch.linalg.vector_norm(output, self.norm_type, dim=-1, keepdim=True)
            output = output * (self.max_norm / norms.clamp(min=self.max_norm))
        return output
