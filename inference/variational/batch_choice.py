"""Decide which arguments are cut into batches, and of what size."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from pyro.poutine.messenger import unwrap
from torch.utils.data import DataLoader

from inference.program import ModelError
from inference.variational.batches import (
    CHECKED_ROWS,
    Data,
    Key,
    Loaded,
    Slices,
    Transform,
    Whole,
    arguments_of,
    as_batch,
    batch_length,
    keys_of_length,
    lengths,
)
from inference.variational.pair import Pair
from inference.variational.rows import Batch, Split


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
            rows = batch_length(given)
        else:
            keys = keys_of_length(data.whole, total)
            rows = next((size for key, size in lengths(given).items() if key in keys), 0)
        if not rows:
            raise ValueError("validation needs the model's arguments, in a tuple, with new rows.")
        batch = batch._replace(size=rows)
        keys = keys_of_length(given, rows)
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
