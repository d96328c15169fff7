"""Make a batch of rows stand for the whole data set."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from pyro.infer.autoguide import AutoGuide
from pyro.poutine.messenger import Messenger
from torch import Tensor

from inference.program import ModelError
from inference.program.sites import is_plate
from inference.variational.sites import Feasible, Site, frame_of


@dataclass
class Split:
    """A plate of ``total`` rows that is visited in batches."""

    plate: str
    total: int
    # Parameters with one entry a row that do not say so through ``event_dim``, and their axis.
    row_axes: dict[str, int] = field(default_factory=dict)


class Batch(NamedTuple):
    """Arguments of one step. With a ``split`` they hold ``size`` rows, numbered if known."""

    args: tuple
    kwargs: dict
    split: Split | None = None
    size: int = 0
    rows: Tensor | None = None
    kl_weight: Tensor | float = 1.0


class Rows(Messenger):
    """Rescale the split plate and pick the batch's rows of local parameters, each exactly once.

    A plate declared with the size of the whole data set is handed the row numbers, and Pyro does
    the rest. A plate declared with the length of the batch is rescaled here.
    """

    def __init__(self, batch: Batch) -> None:
        assert batch.split is not None
        self.split, self.size, self.rows = batch.split, batch.size, batch.rows
        self._declared_size: int | None = None
        self._rows_are_made_up = False

    def _process_message(self, msg: Site) -> None:
        split = self.split
        if msg["name"] == split.plate and is_plate(msg):
            self._choose_rows(msg)
        frame = frame_of(msg, split.plate)
        if frame is not None and frame.full_size in (self.size, -1):
            msg["scale"] = msg["scale"] * (split.total / self.size)
            msg["rescaled"] = True
            whole = frame._replace(size=self.size, full_size=split.total)
            msg["cond_indep_stack"] = tuple(
                whole if other is frame else other for other in msg["cond_indep_stack"]
            )

    def _choose_rows(self, msg: Site) -> None:
        declared = msg["fn"]
        # Row numbers replayed from a guide that sizes its plate the other way mean nothing here.
        if msg["done"] and declared.size != self._declared_size:
            msg["value"] = declared.sample()
        elif msg["value"] is not None:
            self._declared_size = declared.size
            return
        self._declared_size = declared.size
        if declared.size != self.size and declared.subsample_size in (None, self.size):
            self._rows_are_made_up = self.rows is None
            rows = torch.arange(self.size) if self.rows is None else self.rows
            msg["value"] = rows.to(declared.device)

    def _postprocess_message(self, msg: Site) -> None:
        if msg["type"] not in ("param", "subsample"):
            return
        value, event_dim = msg["value"], msg["kwargs"].get("event_dim")
        frame = frame_of(msg, self.split.plate)
        if frame is None or frame.dim is None or event_dim is None:
            axis = self.split.row_axes.get(msg["name"])
        else:
            axis = frame.dim - event_dim
            if value.dim() < -axis or value.shape[axis] != self.split.total:
                return
            if "rescaled" not in msg:
                if self._rows_are_made_up:
                    raise _needs_row_numbers(msg["name"])
                return
        if axis is None:
            return
        if self.rows is None:
            raise _needs_row_numbers(msg["name"])
        msg["value"] = value.index_select(axis, self.rows.to(value.device))


def with_rows(program: Callable, batch: Batch) -> Callable:
    return program if batch.split is None else Rows(batch)(program)


def _needs_row_numbers(name: str) -> ModelError:
    return ModelError(
        f"{name!r} has one entry a row, but a loader does not say which rows it yields. Use "
        "batch_size instead, an amortised guide, or yield the row numbers and pass them to "
        "pyro.plate(name, size, subsample=rows)."
    )


@contextmanager
def resized_plates(guides: list[AutoGuide], sizes: Mapping[str, int]) -> Iterator[None]:
    """Let autoguides take other batch sizes than the one that they first saw."""
    changed = [
        (guide._prototype_frames, name, frame)
        for guide in guides
        for name, frame in guide._prototype_frames.items()
        if name in sizes and frame.size != sizes[name]
    ]
    for frames, name, frame in changed:
        frames[name] = frame._replace(size=sizes[name], full_size=frame.full_size or frame.size)
    try:
        yield
    finally:
        for frames, name, frame in changed:
            frames[name] = frame


class _Found(Exception):
    pass


class _PlateFinder(Messenger):
    def __init__(self, names: set[str] | None) -> None:
        self.names = names
        self.found: dict[str, Site] = {}

    def _pyro_sample(self, msg: Site) -> None:
        if is_plate(msg) and (self.names is None or msg["name"] in self.names):
            self.found[msg["name"]] = dict(msg)
            if self.found.keys() == self.names:
                raise _Found


def declared_plates(
    program: Callable, batch: Batch, names: set[str] | None = None, ignore_errors: bool = False
) -> dict[str, Site]:
    """Plates as a program declares them. Given ``names``, it runs no further than the last."""
    finder = _PlateFinder(names)
    with suppress(Exception if ignore_errors else _Found), torch.no_grad():
        with_rows(finder(Feasible()(program)), batch)(*batch.args, **batch.kwargs)
    return finder.found
