"""Checks, made once, that batches of the data stand for all of it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch
from torch import Tensor

from inference.program import ModelError, Repairs
from inference.program.sites import masked
from inference.variational.batches import CHECKED_ROWS, Data, Loaded, Slices
from inference.variational.pair import Pair
from inference.variational.rows import Batch, with_rows
from inference.variational.sites import (
    Recorder,
    SetValues,
    Site,
    frame_of,
    is_deterministic,
    latents,
    log_prob,
    record,
)


@contextmanager
def explaining_shapes(pair: Pair, data: Data) -> Iterator[None]:
    """Around the checks: say that a program failed on a batch, which its author never saw."""
    try:
        yield
    except (RuntimeError, IndexError, ValueError) as error:
        if isinstance(error, ModelError) or not isinstance(data, Slices) or data.fixed_size:
            raise
        if not pair.accepts(data.transform(data.whole)):
            raise  # the batches are not the cause
        raise ModelError(
            f"The model or guide fails on a batch of the {data.split.total} rows: {error}\nIf it "
            "runs on all of them, it cannot be split as written. Pass whatever has one entry a row "
            f"as an argument, use it row by row inside plate {data.split.plate!r}, "
            "and name the arguments to slice in `batched`; or fit without batch_size."
        ) from error


def check_all_rows(pair: Pair, data: Slices | Loaded) -> Repairs:
    """Inspect the model on every row, and return the repairs that any of them needs."""
    repairs = Repairs(pair.dtype)
    for number, chunk in enumerate(data.chunks(), 1):
        try:
            needed = pair.inspect(chunk).repairs
        except ModelError as error:
            if chunk.split is None or (chunk.rows is not None and chunk.rows[0] == 0):
                raise
            start = f"batch {number}" if chunk.rows is None else f"row {int(chunk.rows[0])}"
            raise ModelError(f"Counting from the start of {start}: {error}") from error
        repairs = replace(
            repairs,
            values=repairs.values or needed.values,
            operations=repairs.operations or needed.operations,
            fill_nan=repairs.fill_nan or needed.fill_nan,
        )
    return repairs


def find_row_axes(pair: Pair, slices: Slices) -> dict[str, int]:
    """Parameters whose size follows the number of rows, with the axis that does."""
    if slices.fixed_size or slices.available < 2:
        return {}
    size = min(slices.size, slices.available - 1)
    first, second = slices.take(torch.arange(size)), slices.take(torch.arange(size + 1))
    shapes, others = pair.parameter_shapes(first), pair.parameter_shapes(second)
    return {
        name: axis
        for name, shape in shapes.items()
        for axis, sizes in enumerate(zip(shape, others.get(name, ()), strict=False))
        if sizes == (first.size, second.size)
    }


def check_split(pair: Pair, slices: Slices, batch: Batch) -> None:
    """Refuse batches unless, rescaled, they average to the log joint of their union."""
    plate, sites = slices.split.plate, pair.first_run[0].sites
    if not any(frame_of(site, plate) for site in sites.values()):
        plates = {frame.name for site in sites.values() for frame in site["cond_indep_stack"]}
        raise ModelError(
            f"Batches need the rows inside pyro.plate({plate!r}, len(data)), but the model's "
            f"plates are {sorted(plates)}. Add that plate, or name another with plate=."
        )
    for name, site in latents(sites).items():
        if (frame := frame_of(site, plate)) and not frame.vectorized:
            raise ModelError(
                f"Site {name!r} is drawn in a Python loop over plate {plate!r}, so its name does "
                "not follow its row. Use `with pyro.plate(...)`, or fit without batches."
            )
    count = min(slices.available, max(slices.size, CHECKED_ROWS))
    _check_parameter_rows(pair, batch)
    if not slices.fixed_size and count > 1:
        _check_average(pair, slices.head(count), count)


@torch.no_grad()
def _check_average(pair: Pair, slices: Slices, count: int) -> None:
    plate, union = slices.split.plate, slices.take(torch.arange(count))
    whole, _ = pair.run(union)
    terms = _terms(whole)
    # Noise drawn outside any site, as in dynamic binarisation, cannot be compared.
    again = _terms(_rerun(pair, union, whole, torch.arange(count)))
    terms = {
        name: term
        for name, term in terms.items()
        if name in again and _close(term, again[name]) and term.isfinite().all()
    }
    shared = {name: term.new_zeros(()) for name, term in terms.items()}
    for rows in torch.randperm(count).tensor_split([(2 * count + 2) // 5 or 1]):
        run = _rerun(pair, slices.take(rows), whole, rows)
        share = len(rows) / count
        for name, term in _terms(run).items():
            frame = frame_of(run.sites[name], plate)
            if frame is not None and not frame.vectorized:
                continue  # such sites are named by their position in the batch
            if name in terms and frame is not None:
                expected = _select(terms[name], frame.dim, rows, count)
                if not _close(term * share, expected):
                    raise _not_additive(name, plate)
                shared.pop(name, None)
            elif name in terms:
                shared[name] += share * term.sum()
    for name, average in shared.items():
        if frame_of(whole.sites[name], plate) is None and not _close(average, terms[name].sum()):
            raise _not_additive(name, plate)


def _rerun(pair: Pair, batch: Batch, whole: Recorder, rows: Tensor) -> Recorder:
    """The model on a batch, at the latent values that those rows had in ``whole``."""
    plate = pair.plate if batch.split is None else batch.split.plate
    count = next(f.size for s in whole.sites.values() if (f := frame_of(s, plate)))
    values = {name: site["value"] for name, site in whole.plates.items() if name != plate}
    for name, site in latents(whole.sites).items():
        values[name] = site["value"]
        if frame := frame_of(site, plate):
            axis = frame.dim - len(site["fn"].event_shape)
            values[name] = _select(site["value"], axis, rows, count)
    return record(with_rows(SetValues(values)(pair.model), batch), *batch[:2])


def _terms(run: Recorder) -> dict[str, Tensor]:
    return {name: _term(site) for name, site in run.sites.items() if not is_deterministic(site)}


def _term(site: Site) -> Tensor:
    return masked(log_prob(site), site) * site["scale"]


def _select(values: Tensor, axis: int, rows: Tensor, count: int) -> Tensor:
    if values.dim() < -axis or values.shape[axis] != count:
        return values
    return values.index_select(axis, rows.to(values.device))


def _close(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    # Matrix products round differently at other sizes; a square root leaves room for that.
    tolerance = torch.finfo(second.dtype).eps ** 0.5
    return bool(((first - second).abs() <= tolerance * (second.abs() + second.abs().mean())).all())


def _not_additive(name: str, plate: str) -> ModelError:
    return ModelError(
        f"Rescaled batches do not average to the full log joint at site {name!r}. Each row's "
        f"term must lie inside plate {plate!r} and depend on that row alone: compute lags, means "
        "and other summaries beforehand and pass them as arguments, and remove any scaling of "
        "your own. Check `batched`, or fit without batches."
    )


def _check_parameter_rows(pair: Pair, batch: Batch) -> None:
    """Refuse a table of local parameters that is read at the batch's positions, not its rows."""
    assert batch.split is not None
    total = batch.split.total
    tables = {
        name: tensor
        for name, tensor in pair.parameters.unconstrained.items()
        if total in tensor.shape and tensor.requires_grad
    }
    if (
        not tables
        or batch.size >= total
        or (batch.rows is not None and batch.rows.max() < batch.size)
    ):
        return
    with torch.enable_grad():
        runs = pair.run(batch)
        if batch.rows is None and batch.split.plate in pair.plates_with_given_rows(batch):
            return
        density = sum(term.sum() for run in runs for term in _terms(run).values())
    gradients: tuple = ()
    with suppress(RuntimeError):  # nothing needs a gradient
        gradients = torch.autograd.grad(density, list(tables.values()), allow_unused=True)  # type: ignore[arg-type]
    for name, gradient in zip(tables, gradients, strict=False):
        if gradient is None or not gradient.any():
            continue
        by_row = gradient.to_dense().movedim(gradient.shape.index(total), 0)
        if not by_row[batch.size :].any():
            raise ModelError(
                f"Parameter {name!r} has one entry a row, but every batch reads its first "
                f"{batch.size}. Declare it inside the plate with pyro.param(..., event_dim=...), "
                "which selects the batch's rows."
            )
