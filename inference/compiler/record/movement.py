"""Lowerings of ATen operations that only move elements.

Torch itself says where each element goes: the operation is run again on element numbers.
"""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.compiler.errors import Unsupported
from inference.compiler.ir import graph as g
from inference.compiler.ir.graph import Node
from inference.compiler.ir.index import Index, first_along, positions, row_major_strides
from inference.compiler.record.call import Call, lowers
from inference.nested import tensors_in

# Arguments that hold the elements to move; a number in their place is a fill value.
_CONTENT = ("self", "tensors", "src", "source", "values", "value")
_SELECTORS = ("index", "indices", "mask", "repeats")


def _freeze_selectors(call: Call) -> None:
    for name in _SELECTORS:
        for tensor in tensors_in([call[name]]):
            call.context.freeze(tensor)


@lowers("cat", "stack", "flip", "roll", "repeat", "tril", "triu", "diag_embed", "block_diag")
@lowers("constant_pad_nd", "reflection_pad1d", "replication_pad1d", "im2col", "index_copy")
@lowers("index_fill", "masked_select", "masked_scatter", "slice_scatter", "select_scatter")
@lowers("diagonal_scatter", "diagonal_copy", "view_copy", "permute_copy", "expand_copy")
def _move(call: Call) -> Node | None:
    _freeze_selectors(call)
    # Number 0 is the zero that operations such as `tril` fill with.
    sources, starts = [g.const(0.0)], [0, 1]

    def numbered(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [numbered(item) for item in value]
        if isinstance(value, Tensor) and not value.numel():
            return value.double()
        sources.append(call.context.node(value))
        start = starts[-1]
        starts.append(start + sources[-1].size)
        if isinstance(value, Tensor):
            return torch.arange(start, starts[-1], dtype=torch.float64).reshape(value.shape)
        return float(start)

    arguments = {
        name: numbered(value) if name in _CONTENT else value
        for name, value in call.arguments.items()
    }
    numbers = _run(call, arguments).long().numpy()
    if not numbers.size:
        return None
    owner = np.asarray(np.searchsorted(starts, numbers, side="right") - 1)
    return g.collect(sources, owner, np.asarray(numbers - np.asarray(starts)[owner]))


def _run(call: Call, arguments: dict[str, Any]) -> Tensor:
    schema = call.function._schema.arguments
    keywords = {item.name: arguments[item.name] for item in schema if item.kwarg_only}
    return call.function(*(arguments[i.name] for i in schema if not i.kwarg_only), **keywords)


def _checked(call: Call, index: Tensor, size: int, wraps: bool = False) -> Node:
    """A coordinate along an axis. Out of range, torch takes over to raise its own error."""
    node = call.context.node(index)
    if wraps:
        node = g.where(node < 0.0, node + float(size), node)
    if not call.context.tracks(index):
        return node
    valid = (node >= 0.0) & (node < float(size))
    call.context.guard(valid)
    return g.where(valid, node, 0.0)


def _along(call: Call, shape: tuple[int, ...], index: Tensor, spread: bool) -> Node:
    """Flat positions for `gather` or, if the index is `spread` over other axes, `index_select`."""
    shape = shape or (1,)
    dim = call["dim"] % len(shape)
    coordinate = _checked(call, index, shape[dim])
    starts = first_along(positions(shape), dim)
    if spread:
        coordinate = g.reshape(coordinate, (index.numel(),) + (1,) * (len(shape) - dim - 1))
    else:
        starts = starts[tuple(slice(size) for size in index.shape)]
    return starts + coordinate * float(row_major_strides(shape)[dim])


def _advanced(call: Call) -> Node:
    """Flat positions for NumPy-style indexing by integer tensors."""
    shape, indices = tuple(call.subject.shape), call["indices"]
    used = [dim for dim, index in enumerate(indices) if index is not None]
    strides = row_major_strides(shape)
    offsets = g.add_all(
        [_checked(call, indices[d], shape[d], wraps=True) * float(strides[d]) for d in used]
    )
    picked = np.broadcast_shapes(*(indices[dim].shape for dim in used))
    starts = positions(shape)[tuple(0 if d in used else slice(None) for d in range(len(shape)))]
    # Adjacent indices put their axes in place; separated ones put them first.
    before = used[0] if all(b - a == 1 for a, b in itertools.pairwise(used)) else 0
    after = np.shape(starts)[before:]
    starts = np.reshape(starts, np.shape(starts)[:before] + (1,) * len(picked) + after)
    return starts + g.reshape(offsets, picked + (1,) * len(after))


def _is_computed(call: Call) -> bool:
    """Whether positions depend on the inputs, in a way that leaves the result's shape fixed."""
    selectors = [tensor for name in _SELECTORS for tensor in tensors_in([call[name]])]
    return any(map(call.context.tracks, selectors)) and not any(
        tensor.dtype == torch.bool for tensor in selectors
    )


@lowers("index", "_unsafe_index", "gather", "index_select", "take")
def _read(call: Call) -> Node | None:
    if not _is_computed(call):
        return _move(call)
    source, name = call.subject, call.function.overloadpacket.__name__
    if name == "take":
        flat = _checked(call, call["index"], source.numel(), wraps=True)
    elif "indices" in call.arguments:
        flat = _advanced(call)
    else:
        flat = _along(call, tuple(source.shape), call["index"], spread=name == "index_select")
    return g.gather(call.context.node(source), flat)


def _add_at(call: Call, values: Node, flat: Node) -> Node:
    return call.node("self") + g.scatter(values, flat, tuple(call.subject.shape))


@lowers("index_add")
def _index_add(call: Call) -> Node:
    flat = _along(call, tuple(call.subject.shape), call["index"], spread=True)
    return _add_at(call, call.node("source") * float(call["alpha"]), flat)


@lowers("scatter", "scatter_add")
def _scatter(call: Call) -> Node | None:
    adds = call["reduce"] == "add" or "add" in call.function.__name__
    if call["reduce"] and not adds:
        raise Unsupported("a scatter that multiplies")
    if not adds and not (_is_computed(call) and "value" in call.arguments):
        return _move(call)
    shape, index = tuple(call.subject.shape), call["index"]
    flat = _along(call, shape, index, spread=False)
    if "value" in call.arguments:
        values = call.node("value")
    else:
        used = positions(tuple(call["src"].shape))[tuple(slice(size) for size in index.shape)]
        values = g.take(call.node("src"), used)
    if adds:
        return _add_at(call, values, flat)
    return g.where(g.scatter(g.const(1.0), flat, shape), values, call.node("self"))


@lowers("index_put", "_index_put_impl")
def _index_put(call: Call) -> Node | None:
    target, (mask, *others) = call.subject, call["indices"]
    by_mask = not others and mask.dtype == torch.bool
    if by_mask and call["values"].numel() == 1 and not call["accumulate"]:
        trailing = (1,) * (target.dim() - mask.dim())
        condition = g.reshape(call.context.node(mask), (*mask.shape, *trailing))
        return g.where(condition, call.node("values"), call.node("self"))
    if not call["accumulate"]:
        return _move(call)
    if _is_computed(call):
        return _add_at(call, call.node("values"), _advanced(call))
    _freeze_selectors(call)
    numbers = torch.arange(target.numel()).reshape(target.shape)
    slots = torch.ops.aten.index(numbers, call["indices"]).numpy()
    pieces = [(g.expand(call.node("values"), slots.shape), Index.of(slots))] if slots.size else []
    return call.node("self") + g.assemble(tuple(target.shape), pieces)


@lowers("embedding")
def _embedding(call: Call) -> Node:
    (count, width), indices = call["weight"].shape, call["indices"]
    rows = g.reshape(_checked(call, indices, count), (*indices.shape, 1))
    result = g.gather(call.node("weight"), rows * float(width) + np.arange(width))
    return g.where(g.equal(rows, float(call["padding_idx"])), g.stop(result), result)


@lowers("nonzero", "repeat_interleave", "bincount", "_unique2")
def _shaped_by_values(call: Call) -> None:
    for value in call.arguments.values():
        for tensor in tensors_in([value]):
            call.context.freeze(tensor)
