"""Sparse matrices, between torch and SciPy."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import scipy.sparse
import torch
from torch import Tensor


def csr_tensor(offsets: Tensor, columns: Tensor, values: Tensor, shape: Any) -> Tensor:
    """A CSR tensor from valid parts."""
    with _quiet_about_beta():
        return torch.sparse_csr_tensor(offsets, columns, values, shape, check_invariants=False)


def as_scipy(matrix: Tensor) -> scipy.sparse.csr_array:
    """A tensor of any layout as a SciPy matrix, whose rows can be sliced cheaply."""
    matrix = matrix.detach().cpu()
    if matrix.layout == torch.strided:
        return scipy.sparse.csr_array(matrix.numpy())
    with _quiet_about_beta():
        csr = matrix.to_sparse_csr()
    parts = csr.values(), csr.col_indices(), csr.crow_indices()
    return scipy.sparse.csr_array(tuple(part.numpy() for part in parts), shape=csr.shape)


@contextmanager
def _quiet_about_beta() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        yield
