"""Making and checking one-hot sequences."""

import torch
from torch import Tensor

# Straight-through draws, such as those of gumbel_softmax, are one-hot only up to rounding.
ROUNDING = 1e-4
REMEDY = "Encode integer codes with torch.nn.functional.one_hot(codes, vocab_size)."


def one_hot(codes: Tensor, vocab_size: int, dtype: torch.dtype) -> Tensor:
    """Codes ``(..., 1)`` as rows ``(..., vocab_size)``, with no detour through int64 rows."""
    rows = torch.zeros(*codes.shape[:-1], vocab_size, dtype=dtype, device=codes.device)
    return rows.scatter_(-1, codes, 1)


def check_shape(shape: torch.Size, length: int | None, vocab_size: int | None) -> None:
    """Refuse all but ``(..., length, vocab_size)``, where None stands for any size."""
    if len(shape) < 2 or length not in (None, shape[-2]) or vocab_size not in (None, shape[-1]):
        raise ValueError(
            f"Expected one-hot sequences of shape (..., {length or 'length'}, "
            f"{vocab_size or 'vocab_size'}), but got shape {tuple(shape)}. {REMEDY}"
        )


def codes_of(values: Tensor) -> Tensor:
    """The classes ``(..., 1)`` of floating one-hot rows. Any other row is refused."""
    values = values.detach()
    largest, codes = values.max(-1, keepdim=True)
    total = values.abs().sum(-1, keepdim=True)
    valid = ((largest - 1).abs() + (total - largest) <= ROUNDING).squeeze(-1)
    if not valid.all():
        raise ValueError(
            f"Expected one-hot values, but the row at index {(~valid).nonzero()[0].tolist()} of "
            f"shape {tuple(values.shape)} is not a single 1 among 0s. {REMEDY}"
        )
    return codes
