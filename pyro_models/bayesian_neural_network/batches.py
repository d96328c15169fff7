"""Arrays and ``DataLoader``s as one stream of ``(x, y)`` batches."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

_INPUTS_PER_CHUNK, _ROWS_PER_CHUNK = 2**18, 2**12


def as_batches(x: Any, y: Any, *, labelled: bool) -> Iterator[tuple[Any, Any]]:
    """The arrays as one batch, or a loader's batches. Unless ``labelled``, ``y`` is None."""
    if not isinstance(x, DataLoader):
        if labelled and y is None:
            raise ValueError("This needs the targets y, or a DataLoader of (x, y) batches.")
        yield x, y
        return
    if y is not None:
        raise ValueError("A DataLoader supplies the targets, so leave out y.")
    parts = None
    for batch in x:
        parts = list(batch) if isinstance(batch, list | tuple) else [batch]
        if not isinstance(parts[0], Tensor) or len(parts) not in ((2,) if labelled else (1, 2)):
            kinds = ", ".join(type(part).__name__ for part in parts)
            raise ValueError(f"The DataLoader must yield pairs of tensors (x, y); got ({kinds}).")
        yield parts[0], parts[1] if labelled else None
    if parts is None:
        raise ValueError("The DataLoader yields no batches.")


def require_every_row_in_order(x: Any) -> None:
    """Refuse a loader whose results could not be matched to the rows of its data set."""
    if isinstance(x, DataLoader) and not _keeps_rows(x):
        raise ValueError(
            "The DataLoader reorders, repeats or drops rows, so the results could not be matched "
            "to them. Build one with shuffle=False, drop_last=False and no sampler (use a Subset "
            "for some of the rows), and over an IterableDataset with at most one worker."
        )


def _keeps_rows(loader: DataLoader) -> bool:
    if isinstance(loader.dataset, IterableDataset):
        return loader.num_workers < 2 and not loader.drop_last
    if loader.num_workers > 1 and not getattr(loader, "in_order", True):
        return False
    batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    rows = (row for batch in batches for row in np.ravel(batch).tolist())
    expected = range(len(loader.dataset))  # type: ignore[arg-type]
    return all(row == due for row, due in zip_longest(rows, expected))


def chunked(batches: Iterable[tuple[Tensor, Any]]) -> Iterator[tuple[Tensor, Any]]:
    """The same rows, in pieces of bounded size."""
    for x, y in batches:
        size = min(max(_INPUTS_PER_CHUNK // x[0].numel(), 1), _ROWS_PER_CHUNK)
        for start in range(0, len(x), size):
            yield x[start : start + size], None if y is None else y[start : start + size]
