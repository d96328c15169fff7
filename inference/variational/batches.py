"""Where each step's arguments come from: the whole data, slices of it, or a loader."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from inference.variational.pair import Pair
from inference.variational.rows import Batch, Split
from inference.variational.slicing import length, sliceable, take_rows

CHECKED_ROWS = 2048  # checks see this many rows at once, so their memory is bounded

Key = int | str  # an argument's position or keyword
Transform = Callable[[Batch], Batch]


class Whole:
    """Every step sees all the data."""

    steps_per_epoch = 1

    def __init__(self, whole: Batch, transform: Transform) -> None:
        self.whole, self.transform = whole, transform

    def first_batch(self) -> Batch:
        """The batch on which the programs are checked."""
        return self.transform(self.whole)

    def epoch(self) -> Iterator[Batch]:
        yield self.transform(self.whole)


@dataclass
class Slices:
    """Random batches of ``size`` rows, without replacement within an epoch.

    With no ``keys`` nothing is sliced, and the model picks the rows that its plate names.
    ``fixed_size`` says that the model declares that batch size and can take no other.
    """

    whole: Batch
    keys: list[Key]
    split: Split
    size: int
    transform: Transform
    fixed_size: bool = False

    def __post_init__(self) -> None:
        self._sources = {key: sliceable(arguments_of(self.whole)[key]) for key in self.keys}
        self.available = self.whole.size or self.split.total
        self.steps_per_epoch = math.ceil(self.available / self.size)

    def take(self, rows: Tensor) -> Batch:
        arguments = arguments_of(self.whole)
        for key, source in self._sources.items():
            arguments[key] = take_rows(source, rows, like=arguments[key])
        args = tuple(arguments.pop(index) for index in range(len(self.whole.args)))
        numbers = None if self.whole.size else rows  # part of a part has no row numbers
        return self.transform(Batch(args, arguments, self.split, len(rows), numbers))

    def first_batch(self) -> Batch:
        """The last rows, whose numbers differ most from their positions in the batch."""
        return self.take(torch.arange(self.available - self.size, self.available))

    def epoch(self) -> Iterator[Batch]:
        return map(self.take, self.epoch_rows())

    def epoch_rows(self) -> Tensor:
        """The rows of each batch of one epoch: (steps, size)."""
        return cover(torch.randperm(self.available), self.size)

    def chunks(self) -> Iterator[Batch]:
        """Batches that cover the data once, in order, for checking it."""
        size = self.size if self.fixed_size else max(self.size, CHECKED_ROWS)
        return map(self.take, cover(torch.arange(self.available), size))

    def slices(self) -> "Slices":
        return self

    def head(self, count: int) -> "Slices":
        """The first rows, transformed once, so that a random transform leaves parts comparable."""
        batch, given = self.take(torch.arange(count)), arguments_of(self.whole)
        arguments = arguments_of(batch)
        keys = [key for key in keys_of_length(batch, count) if arguments[key] is not given.get(key)]
        whole = batch._replace(size=count if self.whole.size else 0)
        return Slices(whole, keys if self.keys else [], self.split, count, lambda batch: batch)


class Loaded:
    """Batches from an iterable that can be run through more than once."""

    def __init__(self, loader: Any, kwargs: dict, pair: Pair, transform: Transform) -> None:
        if isinstance(loader, Iterator):
            raise TypeError(
                "loader is used up after one pass. Pass a DataLoader or a list of batches."
            )
        self.loader, self.kwargs, self.pair, self.transform = loader, kwargs, pair, transform
        if (total := _rows_sampled_from(loader)) is not None:
            self.steps_per_epoch = len(loader)
        else:
            sizes = [batch_length(as_batch(item)) for item in loader]
            self.steps_per_epoch, total = len(sizes), sum(sizes)
        if not self.steps_per_epoch:
            raise ValueError("loader yields no batches.")
        self.split = Split(pair.plate, total)
        self._first = next(self._untransformed())

    def _untransformed(self) -> Iterator[Batch]:
        for item in self.loader:
            batch = as_batch(item)
            args, kwargs, *_ = self.pair.arguments(batch.args, batch.kwargs)
            yield Batch(args, {**self.kwargs, **kwargs}, self.split, batch_length(batch))

    def first_batch(self) -> Batch:
        return self.transform(self._first)

    def epoch(self) -> Iterator[Batch]:
        return map(self.transform, self._untransformed())

    chunks = epoch

    def slices(self) -> Slices:
        """Parts of the first batch, for the checks that need several sizes."""
        batch = self._first
        keys = [key for key in keys_of_length(batch, batch.size) if key not in self.kwargs]
        slices = Slices(batch, keys, self.split, batch.size, self.transform)
        slices.fixed_size = batch.size < 2 or not self.pair.accepts(
            slices.take(torch.arange(batch.size - 1))
        )
        return slices


Data = Whole | Slices | Loaded


def as_batch(item: Any) -> Batch:
    """A tuple or list holds positional arguments, a mapping keywords, and anything else is one."""
    if isinstance(item, Mapping):
        return Batch((), dict(item))
    return Batch(tuple(item) if isinstance(item, tuple | list) else (item,), {})


def cover(rows: Tensor, size: int) -> Tensor:
    """Runs of exactly ``size`` rows. The last reaches back, as a tiny batch would be very noisy."""
    size = min(size, len(rows))
    whole = (len(rows) - 1) // size * size
    return torch.cat([rows[:whole], rows[-size:]]).view(-1, size)


def lengths(batch: Batch) -> dict[Key, int]:
    found = {key: length(value) for key, value in arguments_of(batch).items()}
    return {key: size for key, size in found.items() if size is not None}


def arguments_of(batch: Batch) -> dict:
    return {**dict(enumerate(batch.args)), **batch.kwargs}


def keys_of_length(batch: Batch, rows: int) -> list[Key]:
    return [key for key, size in lengths(batch).items() if size == rows]


def _rows_sampled_from(loader: Any) -> int | None:
    """How many rows the batches stand for, or None if they must be counted."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    batches = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(batches) is not BatchSampler:
        return None
    sampler: Any = batches.sampler
    # These two draw num_samples rows an epoch, which says nothing of how much data there is.
    if isinstance(sampler, RandomSampler):
        return len(sampler.data_source)
    if isinstance(sampler, WeightedRandomSampler):
        return int(sampler.weights.count_nonzero())
    if isinstance(sampler, SequentialSampler) and batches.drop_last:
        return len(batches) * batches.batch_size  # the last rows are never seen
    return len(sampler)


def batch_length(batch: Batch) -> int:
    sizes = list(lengths(batch).values())
    if not sizes:
        raise ValueError("Each item of loader must be an array, or a tuple or dict of arrays.")
    return sizes[0]
