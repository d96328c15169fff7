"""Lowerings of ATen operations that combine elements along an axis."""

import math
from collections.abc import Callable

import numpy as np

from inference.compiler.errors import Unsupported
from inference.compiler.ir import graph as g
from inference.compiler.ir.graph import Node, apply, where
from inference.compiler.ir.index import first_along, pad, positions, row_major_strides
from inference.compiler.ir.loops import accumulate
from inference.compiler.record.call import LOWERINGS, Call, Lowering, lowers

# Ranks come from comparing all pairs.
_LONGEST_SORT = 512


def _count(x: Node, axes: list[int]) -> int:
    return math.prod(pad(x.shape, -axis)[axis] for axis in axes)


def _maximum(x: Node, axes: list[int]) -> Node:
    return g.reduce("max", (x,), axes)


def _mean(x: Node, axes: list[int]) -> Node:
    return g.total(x, axes) / _count(x, axes)


def _logsumexp(x: Node, axes: list[int]) -> Node:
    if _count(x, axes) == 1:
        return x
    if len(axes) == 1 and _count(x, axes) == 2:
        pair = [g.select(x, axes[0], k) for k in range(2)]
        return Node("logaddexp", pair, pair[0].shape, "rounded")
    top = _maximum(g.stop(x), axes)
    top = where(g.absolute(top) < math.inf, top, 0.0)
    return g.log(g.total(g.exp(x - top), axes)) + top


def _log_softmax(x: Node, axes: list[int]) -> Node:
    shifted = x - _maximum(g.stop(x), axes)
    return shifted - g.log(g.total(g.exp(shifted), axes))


def softmax(x: Node, axes: list[int]) -> Node:
    weights = g.exp(x - _maximum(g.stop(x), axes))
    return weights / g.total(weights, axes)


def _product(x: Node, axes: list[int]) -> Node:
    for axis in axes:
        x = g.select(accumulate(Node.__mul__, x, axis), axis, _count(x, [axis]) - 1)
    return x


def _running(op: str) -> Callable[[Node, list[int]], Node]:
    return lambda x, axes: accumulate(lambda a, b: apply(op, a, b), x, axes[0])


def _counter(x: Node, axes: list[int]) -> np.ndarray:
    """Each element's flat position among the reduced axes."""
    shape = pad(x.shape, -min(axes))
    return positions(tuple(shape[axis] if axis in axes else 1 for axis in range(-len(shape), 0)))


def _argmax(x: Node, axes: list[int]) -> Node:
    x = g.stop(x)
    hit = g.equal(x, _maximum(x, axes)) | apply("ne", x, x)
    return -_maximum(where(hit, -_counter(x, axes), -math.inf), axes)


_ALONG_AXES: dict[str, Callable[[Node, list[int]], Node]] = {
    "sum": g.total,
    "nansum": lambda x, axes: g.total(where(apply("ne", x, x), 0.0, x), axes),
    "mean": _mean,
    "prod": _product,
    "amax": _maximum,
    "amin": lambda x, axes: -_maximum(-x, axes),
    "argmax": _argmax,
    "argmin": lambda x, axes: _argmax(-x, axes),
    "any": lambda x, axes: ~g.equal(g.total(~~x, axes), 0.0),
    "all": lambda x, axes: g.equal(g.total(~x, axes), 0.0),
    "count_nonzero": lambda x, axes: g.total(~~x, axes),
    "logsumexp": _logsumexp,
    "_log_softmax": _log_softmax,
    "_softmax": softmax,
    "cumsum": _running("add"),
    "cumprod": _running("mul"),
    "logcumsumexp": _running("logaddexp"),
}


def _along_axes(formula: Callable[[Node, list[int]], Node]) -> Lowering:
    return lambda call: formula(call.node("self"), call.axes())


LOWERINGS.update({name: _along_axes(formula) for name, formula in _ALONG_AXES.items()})


def first_maximum(x: Node, axes: list[int]) -> tuple[Node, Node]:
    """The largest value and its place. The whole gradient goes to the first of several."""
    index = _argmax(x, axes)
    chosen = g.total(where(g.equal(index, _counter(x, axes)), x, 0.0), axes)
    return apply("with_gradient", _maximum(x, axes), chosen), index


def _extreme(direction: float) -> Lowering:
    def lower(call: Call) -> Node | tuple[Node, Node]:
        x, axes = direction * call.node("self"), call.axes()
        if call["dim"] is None:
            return direction * _maximum(x, axes)
        value, index = first_maximum(x, axes)
        return direction * value, index

    return lower


LOWERINGS.update(max=_extreme(1.0), min=_extreme(-1.0))


@lowers("var", "std", "var_mean", "std_mean")
def _spread(call: Call) -> Node | tuple[Node, Node]:
    x, axes, name = call.node("self"), call.axes(), call.function.__name__
    correction = 1 if call["correction"] is None else call["correction"]
    mean = _mean(x, axes)
    spread = g.total(g.square(x - mean), axes) / max(_count(x, axes) - correction, 0)
    spread = _root(spread) if name.startswith("std") else spread
    return (spread, mean) if "mean" in name else spread


def _root(squares: Node) -> Node:
    """A square root with torch's zero subgradient for the norm of zero."""
    zero = g.equal(squares, 0.0)
    return where(zero, 0.0, g.sqrt(where(zero, 1.0, squares)))


def _norm(x: Node, order: float, axes: list[int]) -> Node:
    if order == 2:
        return _root(g.total(g.square(x), axes))
    if order == 0:
        return g.total(~~x, axes)
    if math.isinf(order):
        return _ALONG_AXES["amax" if order > 0 else "amin"](g.absolute(x), axes)
    return apply("pow", g.total(apply("pow", g.absolute(x), order), axes), 1 / order)


@lowers("linalg_vector_norm")
def _vector_norm(call: Call) -> Node:
    return _norm(call.node("self"), call["ord"], call.axes())


@lowers("_cdist_forward", "_euclidean_dist")
def _distances(call: Call) -> Node:
    a = g.rearrange(call.node("x1"), 2, lambda at: at[..., :, None, :])
    b = g.rearrange(call.node("x2"), 2, lambda at: at[..., None, :, :])
    return _norm(a - b, 2 if call["p"] is None else call["p"], [-1])


def _sorted(call: Call, x: Node, axis: int, descending: bool) -> tuple[Node, Node]:
    shape = pad(x.shape, -axis)
    length = shape[axis]
    if length > _LONGEST_SORT:
        raise Unsupported(f"sorting more than {_LONGEST_SORT} values")
    key = g.stop(-x if descending else x)
    call.context.guard(~apply("ne", key, key))
    own = g.reshape(key, (*shape, 1))
    others = g.rearrange(key, len(shape), lambda at: at[..., None].swapaxes(axis - 1, -1))
    counter = _counter(x, [axis])
    ahead = (others < own) | (g.equal(others, own) & (np.arange(length) < counter[..., None]))
    rank = g.reshape(g.total(ahead, [-1]), shape)
    starts = first_along(positions(shape), len(shape) + axis)
    slots = starts + rank * float(row_major_strides(shape)[axis])
    return g.scatter(x, slots, shape), g.scatter(g.const(counter), slots, shape)


@lowers("sort", "topk")
def _sort(call: Call) -> list[Node]:
    x, (axis,) = call.node("self"), call.axes()
    parts = _sorted(call, x, axis, bool(call["descending"] or call["largest"]))
    return [g.select(part, axis, 0, call["k"] or _count(x, [axis])) for part in parts]


@lowers("median")
def _median(call: Call) -> Node | list[Node]:
    x, axis = call.node("self"), call.axes()[-1]
    if call["dim"] is None:
        x = g.reshape(x, (x.size,))
    middle = (_count(x, [axis]) - 1) // 2
    return [g.select(part, axis, middle) for part in _sorted(call, x, axis, False)]


@lowers("cummax", "cummin")
def _running_extreme(call: Call) -> tuple[Node, Node]:
    x, axes = call.node("self"), call.axes()
    values = _running("maximum" if "max" in call.function.__name__ else "minimum")(x, axes)
    return values, _running("maximum")(g.equal(values, x) * _counter(x, axes), axes)


@lowers("searchsorted", "bucketize")
def _search(call: Call) -> Node:
    if call["sorter"] is not None:
        raise Unsupported("searchsorted with a sorter")
    edges = call.node("boundaries" if "boundaries" in call.arguments else "sorted_sequence")
    edges = g.rearrange(edges, 1, lambda at: at[..., None, :])
    x = g.rearrange(call.node("self"), 1, lambda at: at[..., None])
    right = call["right"] or call["side"] == "right"
    return g.total(~(x < edges) if right else ~(x <= edges), [-1])
