"""Checked count matrices, dense or sparse."""

from typing import Any

import scipy.sparse
import torch
from torch import Tensor

from inference.program.sparse import csr_tensor
from pyro_models.arrays import as_float_tensor, check_width, entry_error, refuse_entries

_REMEDY = "Counts must be whole numbers, zero or more: pass raw counts, not weights such as tf-idf."


def as_counts(data: Any, feature_size: int, like: Tensor) -> Tensor:
    """Counts of shape ``(rows, feature_size)`` in the dtype and on the device of ``like``.

    SciPy and torch sparse matrices become CSR tensors, and anything else a dense tensor.
    """
    if isinstance(data[0] if isinstance(data, list | tuple) and data else data, str):
        raise ValueError(
            "Expected counts of words, and got text. Count them with scikit-learn's "
            "CountVectorizer, using the same vocabulary for training and for new documents."
        )
    if scipy.sparse.issparse(data):
        check_width(data.shape, feature_size, "feature_size")
        counts = _from_scipy(data).to(like.device, like.dtype)
    else:
        counts = as_float_tensor(data, like)
        check_width(counts.shape, feature_size, "feature_size")
    if counts.layout == torch.strided:
        refuse_entries(counts, _not_counts(counts), _REMEDY)
        return counts

    counts = counts.to_sparse_csr()
    invalid = _not_counts(counts.values())
    if invalid.any():
        entry = invalid.nonzero()[0, 0]
        row = torch.searchsorted(counts.crow_indices(), entry, right=True) - 1
        index = int(row), int(counts.col_indices()[entry])
        raise entry_error(counts.values()[entry].item(), index, _REMEDY)
    return counts


def _from_scipy(matrix: Any) -> Tensor:
    matrix = matrix.tocsr()
    if not matrix.has_canonical_format:  # two entries for one cell are one count
        matrix = matrix.astype(float)
        matrix.sum_duplicates()
    parts = matrix.indptr, matrix.indices, matrix.data.astype(float)
    offsets, columns, values = map(torch.tensor, parts)
    return csr_tensor(offsets, columns, values, matrix.shape)


def _not_counts(values: Tensor) -> Tensor:
    return (values < 0) | (values.frac() != 0)  # the fraction of NaN or infinity is NaN
