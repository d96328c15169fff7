"""The rows of an argument, whether it is a tensor, a sparse matrix, a table or a list."""

from typing import Any

import scipy.sparse
import torch
from torch import Tensor

from inference.program.sparse import as_scipy, csr_tensor


def length(value: Any) -> int | None:
    """The number of rows of an array-like argument."""
    if isinstance(value, list):
        return len(value)
    shape: Any = getattr(value, "shape", [])
    return shape[0] if len(shape) else None


def sliceable(value: Any) -> Any:
    """Sparse matrices go to SciPy's CSR, the one format whose rows are cheap to select."""
    if isinstance(value, Tensor) and value.layout is not torch.strided:
        return as_scipy(value)
    return value.tocsr() if scipy.sparse.issparse(value) else value


def take_rows(source: Any, rows: Tensor, like: Any) -> Any:
    """Rows of ``source``, which is ``sliceable(like)``, in the form of ``like``."""
    if isinstance(source, Tensor):
        return source.index_select(0, rows.to(source.device))
    if isinstance(source, list):
        return [source[row] for row in rows.tolist()]
    taken = getattr(source, "iloc", source)[rows.numpy()]
    if not isinstance(like, Tensor):
        return taken
    offsets, columns, values = map(torch.from_numpy, (taken.indptr, taken.indices, taken.data))
    csr = csr_tensor(offsets, columns, values, taken.shape)
    return csr.to_sparse(layout=like.layout).to(like.device)
