"""Apply a function of one draw to many draws."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from inference.program.errors import ModelError

_CHUNK_BYTES = 2**26


def chunk_size(bytes_per_draw: int) -> int:
    """How many draws to work on at a time."""
    return max(1, _CHUNK_BYTES // max(bytes_per_draw, 2**14))


def map_draws(
    function: Callable[..., dict[str, Tensor]],
    arrays: Sequence[np.ndarray | Tensor],
    *,
    bytes_per_draw: int = 0,
    count: int | None = None,
    random: bool = False,
) -> dict[str, np.ndarray]:
    """Stack `function(*rows)` over the leading axis of `arrays`, a chunk at a time.

    Chunks run under `torch.func.vmap`, which gives what a loop would or raises; then the loop
    takes over. Unless the function is `random`, the two are also compared on one draw.

    Args:
        bytes_per_draw: Working memory of one call, which sets the size of a chunk.
        count: Number of draws; needed only if `arrays` is empty.
    """
    count = len(arrays[0]) if count is None else count
    results: dict[str, np.ndarray] = {}

    def store(rows: int | slice, values: dict[str, Tensor], leading: int) -> None:
        if results and values.keys() != results.keys():
            name = min(values.keys() ^ results.keys())
            raise ModelError(f"Site {name!r} exists in some draws only. Move it out of its branch.")
        for name, value in values.items():
            array = value.detach().cpu().numpy()
            if name not in results:
                results[name] = np.empty((count, *array.shape[leading:]), array.dtype)
            if array.shape[leading:] != results[name].shape[1:]:
                raise ModelError(f"Site {name!r} changes shape between draws. Pad it to one shape.")
            results[name][rows] = array

    def rows_of(rows: int | slice) -> list[Tensor]:
        return [a[rows] if isinstance(a, Tensor) else torch.tensor(a[rows]) for a in arrays]

    batched = torch.func.vmap(
        lambda _, *row: function(*row), randomness="different" if random else "error"
    )
    with torch.no_grad():
        step, done = chunk_size(bytes_per_draw), 0
        while step > 1 and count - done > 1:
            rows = slice(done, min(done + step, count))
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    values = batched(torch.empty(rows.stop - done), *rows_of(rows))
            except Exception:
                break  # If the model is at fault, the loop raises the error in its plain form.
            if done == 0 and not random and not _agree(values, function(*rows_of(rows.stop - 1))):
                break
            store(rows, values, 1)
            done = rows.stop
        for row in range(done, count):
            store(row, function(*rows_of(row)), 0)
    return results


def _agree(batch: dict[str, Tensor], last: dict[str, Tensor]) -> bool:
    return batch.keys() == last.keys() and all(
        batch[name].shape[1:] == value.shape
        and torch.allclose(batch[name][-1], value, rtol=1e-4, atol=1e-6, equal_nan=True)
        for name, value in last.items()
    )
