"""An endless run of batches that can say where it is, and go back there."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from inference.variational.batches import Data
from inference.variational.rows import Batch


class BatchStream:
    """Epoch after epoch. Its state includes every random stream that a step may draw from."""

    def __init__(self, data: Data, resumable: bool) -> None:
        self._data, self._resumable = data, resumable
        loader = getattr(data, "loader", None)
        self._generator = getattr(loader, "generator", None)
        self._set_epoch = getattr(getattr(loader, "sampler", None), "set_epoch", lambda epoch: None)
        self._epoch: Iterator[Batch] = iter(())
        self._epochs = self._taken = 0
        self._epoch_start: Any = None

    def __next__(self) -> Batch:
        batch = next(self._epoch, None)
        if batch is None:
            self._epochs += 1
            self._begin_epoch()
            batch = next(self._epoch)
        self._taken += 1
        return batch

    def _begin_epoch(self) -> None:
        if self._resumable and self._data.steps_per_epoch > 1:
            self._epoch_start = self._random_state()
        self._set_epoch(self._epochs - 1)
        self._epoch, self._taken = self._data.epoch(), 0

    def state_dict(self) -> list[Any]:
        return [self._epochs, self._taken, self._epoch_start, self._random_state()]

    def load_state_dict(self, state: list[Any]) -> None:
        self._epochs, taken, epoch_start, now = state
        self._epoch = iter(())
        if epoch_start is not None:  # shuffle as then, and pass over the batches already used
            self._set_random_state(epoch_start)
            self._begin_epoch()
            self._taken = sum(1 for _ in itertools.islice(self._epoch, taken))
        self._set_random_state(now)

    def _random_state(self) -> list[Any]:
        own = None if self._generator is None else self._generator.get_state()
        cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return [torch.get_rng_state(), np.random.get_state(), random.getstate(), own, cuda]

    def _set_random_state(self, state: list[Any]) -> None:
        of_torch, of_numpy, of_python, own, cuda = state
        torch.set_rng_state(of_torch)
        np.random.set_state(of_numpy)
        random.setstate(of_python)
        if self._generator is not None:
            self._generator.set_state(own)
        if cuda:
            torch.cuda.set_rng_state_all(cuda)
