"""The map ``y = location + scale * x (mod vocab_size)`` on one-hot rows, and its gradient.

On one-hot rows, modular addition is a circular convolution, and multiplication is its like. Both
are linear in each operand, and the other operands are one-hot, so the derivative with respect to
any one of them is a permutation. Values and gradients are thus gathers, linear in the vocabulary.
"""

from functools import lru_cache
from math import gcd

import torch
from torch import Tensor

# The length to which logits are brought before the temperature divides them.
LOGIT_LENGTH = 0.1
# Logits shorter than this are not stretched, which keeps the gradient at zero logits moderate.
SHORT_LOGITS = 0.1
# The head start of scale 1. Random scales scramble the classes and trap training.
UNIT_SCALE_BONUS = 0.5


@lru_cache(maxsize=32)
def _coprimes(vocab_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    scales = tuple(scale for scale in range(vocab_size) if gcd(scale, vocab_size) == 1)
    return scales, tuple(pow(scale, -1, vocab_size) for scale in scales)


def straight_through(logits: Tensor, temperature: float) -> Tensor:
    """Zeros with the gradient of a softmax, to add to the one-hot choice among ``logits``.

    The softmax sees only the direction of the logits, as the argmax does. On raw logits it would
    saturate on the first choice that is any good, and learning would end there.
    """
    length = (logits.square().sum(-1, keepdim=True) + SHORT_LOGITS**2).sqrt()
    soft = (logits * (LOGIT_LENGTH / temperature / length)).softmax(-1)
    # Without this factor, gradients at large vocabularies would sink below Adam's epsilon.
    return (soft - soft.detach()) * logits.shape[-1]


class ModularAffine:
    """Reads a network's ``outputs`` as a location, or a location and a scale, for each row.

    ``outputs`` has shape ``(..., vocab_size)`` or ``(..., 2 * vocab_size)``, locations first.
    ``codes`` has shape ``(..., 1)``, and ``values`` holds the same classes as one-hot rows.
    """

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.vocab_size = vocab_size
        self.classes = torch.arange(vocab_size, device=device)
        self.scales, self.inverses = torch.tensor(_coprimes(vocab_size), device=device)

    def forward_codes(self, codes: Tensor, outputs: Tensor) -> Tensor:
        location, scale, _ = self._choose(outputs)
        return (location + scale * codes) % self.vocab_size

    def reverse_codes(self, codes: Tensor, outputs: Tensor) -> Tensor:
        location, _, inverse = self._choose(outputs)
        return inverse * (codes - location) % self.vocab_size

    def forward(self, values: Tensor, codes: Tensor, outputs: Tensor, temperature: float) -> Tensor:
        size = self.vocab_size
        location, scale, inverse = self._choose(outputs)
        moved = values.gather(-1, inverse * (self.classes - location) % size)
        soft = straight_through(outputs[..., :size], temperature)
        moved = moved + soft.gather(-1, (self.classes - scale * codes) % size)
        if outputs.shape[-1] == size:
            return moved
        soft = straight_through(self._scale_logits(outputs), temperature)
        return moved.scatter_add(-1, (location + self.scales * codes) % size, soft)

    def reverse(self, values: Tensor, codes: Tensor, outputs: Tensor, temperature: float) -> Tensor:
        size = self.vocab_size
        location, scale, _ = self._choose(outputs)
        scaled = scale * self.classes
        moved = values.gather(-1, (location + scaled) % size)
        soft = straight_through(outputs[..., :size], temperature)
        moved = moved + soft.gather(-1, (codes - scaled) % size)
        if outputs.shape[-1] == size:
            return moved
        soft = straight_through(self._scale_logits(outputs), temperature)
        return moved.scatter_add(-1, self.inverses * (codes - location) % size, soft)

    def _scale_logits(self, outputs: Tensor) -> Tensor:
        """Only a scale that is coprime to the vocabulary size has an inverse."""
        logits = outputs.index_select(-1, self.vocab_size + self.scales)
        return logits + UNIT_SCALE_BONUS * (self.scales == 1).to(logits.dtype)

    def _choose(self, outputs: Tensor) -> tuple[Tensor, Tensor | int, Tensor | int]:
        """The location, the scale and the scale's inverse."""
        outputs = outputs.detach()
        if not outputs.sum(dtype=torch.promote_types(outputs.dtype, torch.float32)).isfinite():
            raise ValueError(
                "The flow's network returned NaN or infinite logits. Check its weights and context."
            )
        location = outputs[..., : self.vocab_size].max(-1, keepdim=True).indices
        if outputs.shape[-1] == self.vocab_size:
            return location, 1, 1
        choice = self._scale_logits(outputs).max(-1, keepdim=True).indices
        return location, self.scales[choice], self.inverses[choice]
