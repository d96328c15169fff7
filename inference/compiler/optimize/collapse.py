"""Shrinks the data in a sum, exactly.

The sum is opened into weighted terms. Weights alone absorb whatever is linear in the data. Equal
rows are then counted once, rows that differ only in what a square is measured from need only their
mean, and a sum of squares of something linear needs only a QR factor. No step squares the data
before centring it, so precision is that of the original.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from inference.compiler.ir import graph as g
from inference.compiler.ir.graph import Node
from inference.compiler.ir.index import compress, pad
from inference.compiler.optimize.rows import CHUNK, equal_rows, has_repeats, linear_form, restrict

_FEWEST_ROWS = 16
# Grouping brings gathers, so it must remove most rows to pay.
_LEAST_GAIN = 3
# Splitting `data - latent` loses about 1e-16 of the data's total, in nats.
_LARGEST_SPLIT_TOTAL = 1e9
_QR_FLOPS = 4e9
_MOST_QR_BLOCKS = 16
_SIGNS = {"neg": (-1.0,), "sub": (1.0, -1.0)}

# Scalar nodes whose product multiplies a term.
_Scale = tuple[Node, ...]
_Term = tuple[Node, _Scale, np.ndarray]


def collapse(output: Node) -> Node:
    """An equal scalar that reads less data. `output` must be simplified."""
    reach: dict[Node, int] = {}
    for node in g.topological([output]):
        own = 0 if node.op == "input" else node.size
        reach[node] = max([own, *(reach[arg] for arg in node.args)])
    weights: dict[Node, dict[_Scale, np.ndarray]] = {output: {(): np.ones(())}}
    pending, terms = [(-output.serial, output)], defaultdict(list)
    with np.errstate(all="ignore"):
        while pending:
            node = heapq.heappop(pending)[1]
            for scale, weight in weights.pop(node).items():
                opened = _open(node, scale, weight, reach) if reach[node] >= _FEWEST_ROWS else None
                if opened is None:
                    terms[scale].append(_term(node, weight))
                for arg, inner_scale, inner_weight in opened or ():
                    if not inner_weight.any():
                        continue
                    if arg not in weights:
                        heapq.heappush(pending, (-arg.serial, arg))
                    known = weights.setdefault(arg, {})
                    known[inner_scale] = known.get(inner_scale, 0.0) + inner_weight
    return g.add_all([_product([g.add_all(parts), *scale]) for scale, parts in terms.items()])


def _product(factors: list[Node]) -> Node:
    return math.prod(factors[1:], start=factors[0]) if factors else g.const(1.0)


def _onto(operand: Node, shape: tuple[int, ...], *factors: np.ndarray) -> np.ndarray:
    """The product of `factors` over `shape`, summed down to the operand's shape."""
    axes = list(range(len(shape)))
    kept = [axis for axis in axes if pad(operand.shape, len(shape))[axis] > 1]
    terms = [part for f in factors for part in (np.broadcast_to(f, shape), axes)]
    return compress(np.einsum(*terms, kept).reshape(operand.shape))


def _open(
    node: Node, scale: _Scale, weight: np.ndarray, reach: dict[Node, int]
) -> list[_Term] | None:
    """The weighted operands of a node that is linear in them; None for any other."""
    op, args = node.op, node.args
    shape = g.broadcast_shape(*args) if op in ("sum", "dot") else node.shape
    known = next((arg for arg in args if arg.op == "const"), None)
    if op in ("add", "sub", "neg", "sum", "expand"):
        if known and (
            scale or not np.abs(weight * known.attr).max() * node.size < _LARGEST_SPLIT_TOTAL
        ):
            return None
        signs = _SIGNS.get(op, (1.0, 1.0))
        return [(a, scale, _onto(a, shape, s * weight)) for a, s in zip(args, signs, strict=False)]
    if op in ("mul", "dot"):
        factor, rest = sorted(args, key=lambda arg: (arg is not known, arg.size, reach[arg]))
        if factor is known and np.isfinite(known.attr.sum()):
            return [(rest, scale, _onto(rest, shape, weight, known.attr))]
        return [(rest, (*scale, factor), weight)] if factor.size == 1 and len(scale) < 8 else None
    if op == "where" and args[0].op == "const":
        masks = (args[0].attr != 0, args[0].attr == 0)
        return [
            (a, scale, _onto(a, shape, weight * m)) for a, m in zip(args[1:], masks, strict=True)
        ]
    if op == "scan":
        return _open_running_total(node, scale, weight)
    if op == "take" and args[0].op != "input":
        spread = np.bincount(
            node.attr.array.ravel(), np.broadcast_to(weight, shape).ravel(), args[0].size
        )
        return [(args[0], scale, compress(spread.reshape(args[0].shape)))]
    if op == "assemble":
        flat = np.broadcast_to(weight, shape).ravel()
        return [
            (a, scale, compress(np.asarray(flat[at.array])))
            for a, at in zip(args, node.attr, strict=True)
        ]
    return None


def _addends(node: Node) -> dict[Node, float] | None:
    """For a scan that only adds its inputs to its state, how many times it adds each."""
    if node.op != "scan":
        return None
    loop, counts = node.attr, defaultdict(float, {node.attr.update: 1.0})
    for part in reversed(g.topological([loop.update])):
        if part.shape != loop.state.shape or part.op not in ("add", "sub", "neg", "input"):
            return None
        for arg, sign in zip(part.args, _SIGNS.get(part.op, (1.0, 1.0)), strict=False):
            counts[arg] += sign * counts[part]
    return counts if counts[loop.state] == 1 and not loop.reverse else None


def _open_running_total(node: Node, scale: _Scale, weight: np.ndarray) -> list[_Term] | None:
    """`total = total + term` in a Python loop: a term counts in every later total."""
    counts, loop = _addends(node), node.attr
    if counts is None:
        return None
    later = np.broadcast_to(weight, node.shape)[::-1].cumsum(0)[::-1]
    terms = [(node.args[0], scale, np.reshape(later[0], node.args[0].shape))]
    for inner, outer, varies in zip(loop.inputs, node.args[1:], loop.varies, strict=True):
        own = later[1:] if varies else later[1:].sum(0)
        terms.append((outer, scale, compress(np.asarray(counts[inner] * own).reshape(outer.shape))))
    return terms


def _weighted(node: Node, weight: np.ndarray) -> Node:
    # A row of weight zero is masked out, and may hold anything.
    return g.total(weight * g.where(weight != 0, node, 0.0))


def _term(node: Node, weight: np.ndarray) -> Node:
    """`sum(weight * node)`, over as few rows as possible."""
    if node.size < _FEWEST_ROWS or node.op in ("const", "input"):
        return _weighted(node, weight)
    weights, small = np.broadcast_to(weight, node.shape).ravel(), node.size // 2
    rows = np.flatnonzero(weights)
    if not rows.size:
        return g.const(0.0)
    shorter = _squares(node, weights, rows)
    if shorter is not None:
        return shorter
    first, kind = _kinds(node, rows, small)
    if len(first) * _LEAST_GAIN > node.size:
        return _weighted(node, weight)
    return _weighted(restrict(node, rows[first], small), np.bincount(kind, weights[rows]))


def _kinds(node: Node, rows: np.ndarray, small: int) -> tuple[np.ndarray, np.ndarray]:
    if has_repeats(node, rows, small):
        return equal_rows(node, rows, small)
    return np.arange(len(rows)), np.arange(len(rows))


def _factors(x: Node, depth: int = 8) -> Iterator[Node]:
    """The factors of a product, with the square of a product opened too."""
    op, args = x.op, x.args
    if depth and op == "square" and args[0].op in ("mul", "div"):
        op, args = args[0].op, tuple(map(g.square, args[0].args))
    if not depth or op not in ("mul", "div", "neg"):
        yield x
        return
    yield from _factors(args[0], depth - 1)
    if op == "mul":
        yield from _factors(args[1], depth - 1)
    else:
        yield g.const(-1.0) if op == "neg" else g.reciprocal(args[1])


def _without_data(x: Node, depth: int = 16) -> tuple[Node, np.ndarray]:
    """`x` as a node plus a constant."""
    if x.op == "const":
        return g.const(0.0), x.attr
    if not depth or x.op not in ("add", "sub") or x.size == 1:
        return x, np.zeros(())
    (a, data_a), (b, data_b) = (_without_data(arg, depth - 1) for arg in x.args)
    return g.apply(x.op, a, b), data_a + data_b if x.op == "add" else data_a - data_b


def _squares(node: Node, weights: np.ndarray, rows: np.ndarray) -> Node | None:
    """A shorter form of `sum(weights * precision * square(mean + data))`, if there is one."""
    factors = list(_factors(node))
    squares = [
        f for f in factors if f.op == "square" and f.size == node.size and f.args[0].op != "const"
    ]
    signs = np.sign(weights[rows])
    if not squares or (signs != signs[0]).any():
        return None
    residual = next((f for f in squares if f.args[0].op in ("add", "sub")), squares[0])
    factors.remove(residual)
    precision = g.expand(_product(factors), node.shape)
    mean, data = _without_data(residual.args[0])
    mean, data = g.expand(mean, node.shape), np.broadcast_to(data, node.shape).ravel()[rows]
    if not np.isfinite(data).all():
        return None
    small, sizes = node.size // 2, np.abs(weights[rows])
    first, kind = _kinds(mean * precision, rows, small)
    rows, totals = rows[first], np.bincount(kind, sizes)
    # Averaging departures from a member of the group keeps data far from zero exact.
    centres = data[first] + np.bincount(kind, sizes * (data - data[first][kind])) / totals
    spreads = np.bincount(kind, sizes * np.square(data - centres[kind]))

    leaders, block = _kinds(precision, rows, small)
    if len(leaders) <= _MOST_QR_BLOCKS:
        parts = []
        for k, leader in enumerate(leaders):
            own = block == k
            form = _triangular_form(mean, rows[own], centres[own], totals[own], small)
            if form is None:
                break
            parts.append(restrict(precision, rows[[leader]], small) * (form + spreads[own].sum()))
        else:
            return g.add_all(parts) * signs[0]
    if len(rows) * _LEAST_GAIN > node.size:
        return None
    sums = totals * g.square(restrict(mean, rows, small) + centres) + spreads
    return g.total(restrict(precision, rows, small) * sums) * signs[0]


def _triangular_form(
    mean: Node, rows: np.ndarray, data: np.ndarray, weights: np.ndarray, small: int
) -> Node | None:
    """`sum(weights * square(mean[rows] + data))` through a QR factor, if that is cheaper."""
    widest = min(2 * len(rows) // 3, math.isqrt(int(_QR_FLOPS / len(rows))))
    factor: Any = None
    for chunk in np.array_split(np.arange(len(rows)), math.ceil(len(rows) / CHUNK)):
        form = linear_form(restrict(mean, rows[chunk], small), widest)
        if form is None:
            return None
        sources, matrix = form
        # A gather costs about as much as eight entries of a dense product.
        work = 8 * np.count_nonzero(matrix) * len(rows) / len(chunk)
        if not sources or matrix.shape[1] ** 2 > work or not np.isfinite(matrix).all():
            return None
        matrix[:, -1] += data[chunk]
        matrix *= np.sqrt(weights[chunk])[:, None]
        factor = np.linalg.qr(matrix if factor is None else np.vstack([factor, matrix]), mode="r")
    used = np.flatnonzero(factor[:, :-1].any(0))
    if not used.size:
        return None
    latents = g.reshape(g.take(g.concatenate(sources), used), (used.size, 1))
    return g.total(
        g.square(g.reduce("dot", (g.const(factor[:, used].T), latents), [-2]) + factor[:, -1])
    )
