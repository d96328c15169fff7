"""What an autoencoder accepts as data."""

from typing import Any

import scipy.sparse
import torch
from torch import Tensor

from pyro_models.arrays import as_float_tensor, check_width, refuse_entries

_GREY = (
    "A Bernoulli likelihood needs zeros and ones. For grey values scaled to [0, 1], use "
    ".fit(data, binarize=True), which redraws the pixels at every step, and score binarised "
    "data; or build the model with likelihood='normal'."
)


def as_matrix(x: Any, width: int, like: Tensor) -> Tensor:
    """``x`` as a dense ``(rows, width)`` tensor with the dtype and device of ``like``."""
    x = as_float_tensor(x.toarray() if scipy.sparse.issparse(x) else x, like)
    if x.dim() > 2 and x.shape[1:].numel() == width:
        x = x.flatten(1)
    check_width(x.shape, width, "input_dim")
    return x


def check_finite(x: Tensor) -> None:
    refuse_entries(x, ~x.isfinite(), "Drop or fill in missing values.")


def check_scorable(x: Tensor, likelihood: str) -> None:
    """Refuse entries that the likelihood cannot score."""
    # One pass decides; the slower search for the entry runs only on bad data.
    residue = x.addcmul(x, x, value=-1).abs_() if likelihood == "bernoulli" else x * 0
    if residue.sum() != 0:
        check_finite(x)
        refuse_entries(x, residue != 0, _GREY)


def check_probabilities(x: Tensor) -> None:
    refuse_entries(x, ~((x >= 0) & (x <= 1)), "Scale the data to [0, 1] to binarise it.")


def binarized(x: Tensor) -> Tensor:
    """The same distribution as ``torch.bernoulli(x)``, in a fifth of the time."""
    return torch.rand_like(x).lt_(x)


def check_same_rows(x: Tensor, result: Any, likelihood: str) -> None:
    """Refuse an ArviZ result that holds the codes of other rows."""
    seen = getattr(result, "observed_data", {})
    if "x" not in seen or seen["x"].shape != x.shape:
        return
    differs = ~torch.isclose(x, as_float_tensor(seen["x"].values, x))
    if likelihood == "bernoulli":
        differs &= (x == 0) | (x == 1)  # grey pixels were binarised
    refuse_entries(x, differs, "The result was drawn for other rows. Pass those, or the fit.")
