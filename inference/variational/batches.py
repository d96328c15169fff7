"""Where each step's arguments come from: the whole data, slices of it, or a loader."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import scipy.sparse
import torch
from pyro.poutine.messenger import unwrap
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from inference.program import ModelError
from inference.variational.pair import Pair
from inference.variational.rows import Batch, Split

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
        self._sources = {key: _sliceable(arguments_of(self.whole)[key]) for key in self.keys}
        self.available = self.whole.size or self.split.total
        self.steps_per_epoch = math.ceil(self.available / self.size)

    def take(self, rows: Tensor) -> Batch:
        arguments = arguments_of(self.whole)
        for key, source in self._sources.items():
            arguments[key] = _take(source, rows, like=arguments[key])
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
        keys = [
            key for key in _keys_of_length(batch, count) if arguments[key] is not given.get(key)
        ]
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
            sizes = [_batch_length(as_batch(item)) for item in loader]
            self.steps_per_epoch, total = len(sizes), sum(sizes)
        if not self.steps_per_epoch:
            raise ValueError("loader yields no batches.")
        self.split = Split(pair.plate, total)
        self._first = next(self._untransformed())

    def _untransformed(self) -> Iterator[Batch]:
        for item in self.loader:
            batch = as_batch(item)
            args, kwargs, *_ = self.pair.arguments(batch.args, batch.kwargs)
            yield Batch(args, {**self.kwargs, **kwargs}, self.split, _batch_length(batch))

    def first_batch(self) -> Batch:
        return self.transform(self._first)

    def epoch(self) -> Iterator[Batch]:
        return map(self.transform, self._untransformed())

    chunks = epoch

    def slices(self) -> Slices:
        """Parts of the first batch, for the checks that need several sizes."""
        batch = self._first
        keys = [key for key in _keys_of_length(batch, batch.size) if key not in self.kwargs]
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


def length(value: Any) -> int | None:
    """The number of rows of an array-like argument."""
    if isinstance(value, list):
        return len(value)
    shape: Any = getattr(value, "shape", [])
    return shape[0] if len(shape) else None


def lengths(batch: Batch) -> dict[Key, int]:
    found = {key: length(value) for key, value in arguments_of(batch).items()}
    return {key: size for key, size in found.items() if size is not None}


def choose_batches(
    pair: Pair,
    whole: Batch,
    batch_size: int | None,
    batched: list[Key] | None,
    transform: Transform,
) -> Whole | Slices:
    """Decide how the data is split, from the way that the model declares its plate."""
    plate = pair.plate
    if batch_size is None:
        declared = pair.declared_plates(transform(whole))
        for name in sorted(declared, key=lambda name: name != plate):
            if size := _own_batch_size(declared[name]):
                split = Split(name, declared[name]["fn"].size)
                return Slices(whole, [], split, size, transform, fixed_size=True)
        return Whole(whole, transform)

    sizes = lengths(whole)
    if batched is not None:
        if len(distinct := {sizes.get(key) for key in batched}) > 1 or None in distinct:
            found = {key: sizes.get(key) for key in batched}
            raise ValueError(f"The batched arguments need the same number of rows; got {found}.")
        sizes = {key: sizes[key] for key in batched}
    total, own_size = _plate_size(pair, whole, sizes, batch_size, transform)
    split, keys = Split(plate, total), [key for key, size in sizes.items() if size == total]
    if own_size not in (None, batch_size):
        warnings.warn(
            f"Plate {plate!r} draws its own batches of {own_size} rows, so batch_size="
            f"{batch_size} is not used.",
            stacklevel=4,
        )
        return Slices(whole, [], split, own_size, transform, fixed_size=True)
    if batch_size >= total > 0:
        return Whole(whole, transform)
    sliced = Slices(whole, keys, split, batch_size, transform, own_size is not None)
    if total and (batched is None or keys or not batched) and pair.accepts(sliced.first_batch()):
        return sliced
    indexed = Slices(whole, [], split, batch_size, transform, own_size is not None)
    if total and not batched and pair.accepts(indexed.first_batch()):
        return indexed
    if not keys:
        raise ModelError(
            f"No argument has as many rows as plate {plate!r} ({total}); their lengths are "
            f"{sizes}. Pass one array for each quantity in the plate, lags included, row by row."
        )
    return sliced  # the checks will say what is wrong with it


def _plate_size(
    pair: Pair, whole: Batch, sizes: dict, batch_size: int, transform: Transform
) -> tuple[int, int | None]:
    """The plate's size, and the size of the batches that it draws by itself."""
    # Running on all the data may not fit in memory, so a slice is tried first.
    probe_size, longest = batch_size + 1, max(sizes.values(), default=0)
    if longest > probe_size:
        keys = [key for key, size in sizes.items() if size == longest]
        probe = Slices(whole, keys, Split(pair.plate, longest), probe_size, transform).first_batch()
        site = pair.declared_plates(probe).get(pair.plate)
        if site is not None and site["fn"].size in (probe_size, longest):
            own_size = site["fn"].subsample_size if site["value"] is None else None
            return longest, None if own_size == probe_size else own_size
    site = pair.declared_plates(transform(whole)).get(pair.plate)
    if site is None:  # a plate without a size announces nothing
        return longest, None
    return site["fn"].size, _own_batch_size(site)


def held_out_batches(pair: Pair, data: Data, validation: Any) -> list[Batch]:
    """Validation arguments in batches, each weighted to stand for the training rows."""
    constants = data.kwargs if isinstance(data, Loaded) else data.whole.kwargs
    total = pair.plate_size()
    batches = []
    for item in validation if isinstance(validation, DataLoader) else [validation]:
        given = pair.arguments(*as_batch(item)[:2])
        batch = Batch(given.args, {**constants, **given.kwargs})
        if total is None:
            batches.append(data.transform(batch))
            continue
        if isinstance(data, Loaded):
            rows = _batch_length(given)
        else:
            keys = _keys_of_length(data.whole, total)
            rows = next((size for key, size in lengths(given).items() if key in keys), 0)
        if not rows:
            raise ValueError("validation needs the model's arguments, in a tuple, with new rows.")
        batch = batch._replace(size=rows)
        keys = _keys_of_length(given, rows)
        slices = Slices(batch, keys, Split(pair.plate, total), rows, data.transform)
        batches += map(slices.take, torch.arange(rows).split(CHECKED_ROWS))
    return batches


def _own_batch_size(site: Any) -> int | None:
    size = site["fn"].subsample_size
    return size if site["value"] is None and size is not None and size < site["fn"].size else None


def resolve_keys(batched: Any, whole: Batch, model: Callable) -> list[Key]:
    """Turn the names and positions in ``batched`` into keys of the arguments."""
    function = unwrap(model)
    positional_names = inspect.signature(getattr(function, "forward", function)).parameters
    positions = dict(zip(positional_names, range(len(whole.args)), strict=False))
    known: dict = {**{key: key for key in arguments_of(whole)}, **positions}
    wanted = [batched] if isinstance(batched, int | str) else list(batched)
    if unknown := [key for key in wanted if key not in known]:
        raise ValueError(
            f"batched names {unknown}, but the model's arguments are {[*positions, *whole.kwargs]}."
        )
    return [known[key] for key in wanted]


def arguments_of(batch: Batch) -> dict:
    return {**dict(enumerate(batch.args)), **batch.kwargs}


def _keys_of_length(batch: Batch, rows: int) -> list[Key]:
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


def _batch_length(batch: Batch) -> int:
    sizes = list(lengths(batch).values())
    if not sizes:
        raise ValueError("Each item of loader must be an array, or a tuple or dict of arrays.")
    return sizes[0]


@contextmanager
def _quiet_about_csr() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        yield


def _sliceable(value: Any) -> Any:
    """Sparse matrices go to SciPy's CSR, the one format whose rows are cheap to select."""
    if isinstance(value, Tensor) and value.layout is not torch.strided:
        with _quiet_about_csr():
            csr = value.detach().cpu().to_sparse_csr()
        parts = csr.values(), csr.col_indices(), csr.crow_indices()
        return scipy.sparse.csr_array(tuple(part.numpy() for part in parts), shape=csr.shape)
    return value.tocsr() if scipy.sparse.issparse(value) else value


def _take(source: Any, rows: Tensor, like: Any) -> Any:
    if isinstance(source, Tensor):
        return source.index_select(0, rows.to(source.device))
    if isinstance(source, list):
        return [source[row] for row in rows.tolist()]
    taken = getattr(source, "iloc", source)[rows.numpy()]
    if not isinstance(like, Tensor):
        return taken
    offsets, columns, values = map(torch.from_numpy, (taken.indptr, taken.indices, taken.data))
    with _quiet_about_csr():
        csr = torch.sparse_csr_tensor(offsets, columns, values, taken.shape, check_invariants=False)
    return csr.to_sparse(layout=like.layout).to(like.device)
