"""Arrays and ``DataLoader``s as one stream of ``(x, y)`` batches."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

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


def refuse_shuffling(x: Any) -> None:
    shuffling = RandomSampler | SubsetRandomSampler | WeightedRandomSampler
    if not isinstance(x, DataLoader):
        return
    if isinstance(getattr(x.batch_sampler, "sampler", x.sampler), shuffling):
        raise ValueError(
            "The DataLoader shuffles, so predictions could not be matched to its rows. Build one "
            "with shuffle=False."
        )


def chunked(batches: Iterable[tuple[Tensor, Any]]) -> Iterator[tuple[Tensor, Any]]:
    """The same rows, in pieces of bounded size."""
    for x, y in batches:
        size = min(max(_INPUTS_PER_CHUNK // x[0].numel(), 1), _ROWS_PER_CHUNK)
        for start in range(0, len(x), size):
            yield x[start : start + size], None if y is None else y[start : start + size]
