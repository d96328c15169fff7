"""Keep a guide that has parameters for particular rows from being run on other rows."""

import zlib
from dataclasses import dataclass, field
from typing import Any

import scipy.sparse
import torch
from torch import Tensor

from inference.program import ModelError
from inference.variational.batches import arguments_of
from inference.variational.guides import covered_sites
from inference.variational.pair import Pair
from inference.variational.rows import Batch
from inference.variational.sites import frame_of
from inference.variational.slicing import length


def is_row_bound(pair: Pair, batch: Batch) -> bool:
    """Whether the guide draws a local latent from parameters held for each row."""
    frames = [frame_of(site, pair.plate) for site in pair.first_run[1].sites.values()]
    frame = next(filter(None, frames), None)
    if frame is None or (batch.split is None and frame.size != frame.full_size):
        return False  # in the second case the program names its rows itself
    covered = (site for guide in pair.autoguides for site in covered_sites(guide).values())
    if any(frame_of(site, pair.plate) for site in covered):
        return True
    return frame.full_size > 1 and bool(row_tables(pair, frame.full_size))


def row_tables(pair: Pair, rows: int) -> list[Tensor]:
    """The parameters that have one entry a row."""
    weights = pair.parameters.layer_weights()
    trainable = pair.parameters.trainable()
    return [tensor for tensor in trainable if rows in tensor.shape and tensor not in weights]


@dataclass
class RowBinding:
    """Checksums of the arguments that hold the rows; empty if the guide takes any rows."""

    checksums: dict[str, int] = field(default_factory=dict)

    @classmethod
    def to(cls, batch: Batch) -> "RowBinding":
        sums = {str(key): _checksum(value) for key, value in arguments_of(batch).items()}
        return cls({key: value for key, value in sums.items() if value is not None})

    def check(self, batch: Batch) -> None:
        if not self.checksums:
            return
        given = RowBinding.to(batch).checksums
        if any(given.get(key, value) != value for key, value in self.checksums.items()):
            raise ModelError(
                "The guide has separate parameters for each row that it was first given, and these "
                "rows differ. Use an amortised guide for new rows; for minibatches, use "
                "inference.fit(..., batch_size=...)."
            )


def _checksum(value: Any) -> int | None:
    """The same for dense and sparse forms of the same numbers, in any precision."""
    if scipy.sparse.issparse(value):
        totals = torch.as_tensor(value.astype("float32") @ _weights(value.shape[1]).numpy())
    elif isinstance(value, Tensor) and length(value):
        rows = value.detach().cpu().float()
        rows = rows.reshape(len(rows), -1).nan_to_num() if rows.layout is torch.strided else rows
        totals = rows.double() @ _weights(rows.shape[1])
    else:
        return None
    return zlib.crc32(totals.float().numpy().tobytes())


def _weights(columns: int) -> Tensor:
    return torch.arange(1, columns + 1, dtype=torch.float64)
