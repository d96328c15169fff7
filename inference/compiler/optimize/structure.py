"""Rules about where elements are: broadcasts float outwards, and index maps compose."""

import math
from collections import defaultdict

import numpy as np

from inference.compiler.ir import graph as g
from inference.compiler.ir.graph import Node
from inference.compiler.ir.index import Index, broadcast_positions, compress, pad
from inference.compiler.ir.primitives import ELEMENTWISE
from inference.compiler.optimize.simplify import Rule

_MOST_SLABS = 12


def _compact(node: Node) -> Node:
    return node.args[0] if node.op == "expand" else node


def _const(node: Node) -> Node | None:
    smaller = compress(node.attr) if node.size > 1 else node.attr
    return g.const(smaller) if smaller.size < node.size else None


def _expand(node: Node) -> Node | None:
    (x,) = node.args
    return _compact(x) if x.op == "expand" or x.shape == node.shape else None


def _before_broadcast(node: Node) -> Node | None:
    if all(arg.op != "expand" for arg in node.args):
        return None
    args = [_compact(arg) for arg in node.args]
    return Node(node.op, args, g.broadcast_shape(*args), node.attr)


def _before_repeating(node: Node) -> Node | None:
    """f(x[groups]) = f(x)[groups]: once a group, not once a row."""
    arrays = [arg for arg in node.args if arg.shape]
    if not arrays or any(arg.op != "take" or arg.attr != arrays[0].attr for arg in arrays):
        return None
    index, source = arrays[0].attr, arrays[0].args[0]
    if index.size < 2 * source.size or any(arg.args[0].shape != source.shape for arg in arrays):
        return None
    # An unused element could be outside the function's domain, and poison the gradient.
    if node.op not in ("add", "sub", "mul", "neg") and index.distinct < source.size:
        return None
    args = [arg.args[0] if arg.shape else arg for arg in node.args]
    return g.take(Node(node.op, args, source.shape, node.attr), index)


def _take(node: Node) -> Node | None:
    (x,), index = node.args, node.attr
    if x.op == "take":
        return g.take(x.args[0], x.attr.at(index.array))
    if x.op == "expand":
        return g.take(x.args[0], broadcast_positions(index.array, x.shape, x.args[0].shape))
    if index.shape == x.shape and index.is_dense:
        return x
    if any(size > 1 and not index.varies(axis) for axis, size in enumerate(index.shape)):
        return g.take(x, compress(index.array))
    if x.op == "assemble":
        return _from_one_piece(x, index)
    if x.op == "where" and x.args[0].op == "const" and x.args[0].size <= _MOST_SLABS:
        chosen = x.args[0].attr.flat[broadcast_positions(index.array, x.shape, x.args[0].shape)]
        if np.all(chosen) or not np.any(chosen):
            return g.take(g.expand(x.args[1 if np.all(chosen) else 2], x.shape), index)
    return None


def _from_one_piece(whole: Node, index: Index) -> Node | None:
    # The search costs as much as the whole, which many small reads could not afford.
    if len(whole.args) > 64 or whole.size > 64 * max(index.size, 64):
        return None
    wanted, found = index.array, None
    for piece, slots in zip(whole.args, whole.attr, strict=True):
        source = np.full(whole.size, -1)
        source[slots.array.ravel()] = np.arange(piece.size)
        if (source[wanted] >= 0).any():
            if found or (source[wanted] < 0).any() or slots.distinct < slots.size:
                return None
            found = g.take(piece, source[wanted])
    return found or g.const(0.0)


def _merge_pieces(node: Node) -> Node | None:
    """Drop zeros, open nested assemblies, and join constants or many reads of one source."""
    pieces: list[tuple[Node, Index]] = []
    joinable: dict[Node | None, list[tuple[Node, Index]]] = defaultdict(list)
    changed = False
    for piece, slots in zip(node.args, node.attr, strict=True):
        if g.scalar_value(_compact(piece)) == 0:
            changed = True
        elif piece.op == "assemble" and len(piece.args) <= 64 and _is_disjoint(piece):
            changed = True
            pieces += [
                (part, Index.of(slots.at(at.array)))
                for part, at in zip(piece.args, piece.attr, strict=True)
            ]
        elif piece.op == "const" or piece.op == "take":
            joinable[piece.args[0] if piece.args else None].append((piece, slots))
        else:
            pieces.append((piece, slots))
    for source, group in joinable.items():
        if len(group) <= (_MOST_SLABS if node.size > 4 * _MOST_SLABS else 4):
            pieces += group
            continue
        changed = True
        slots = np.concatenate([at.array.ravel() for _, at in group])
        order = np.argsort(slots, kind="stable")
        parts = [piece.attr.array if source else piece.attr for piece, _ in group]
        content = np.concatenate([part.ravel() for part in parts])[order]
        pieces.append(
            (g.take(source, content) if source else g.const(content), Index.of(slots[order]))
        )
    return g.assemble(node.shape, pieces) if changed else None


def _is_disjoint(node: Node) -> bool:
    slots = np.concatenate([index.array.ravel() for index in node.attr])
    return bool(slots.size <= node.size and np.bincount(slots).max() == 1)


def _as_selection(node: Node) -> Node | None:
    """A permutation is a read. So are a few slabs across a short axis, which then fuse."""
    if len(node.args) > _MOST_SLABS:
        return None
    result, filled = g.const(0.0), np.zeros((), bool)
    for piece, slots in zip(node.args, node.attr, strict=True):
        whole = piece.size == node.size and len(node.args) == 1
        is_slab = piece.size > _MOST_SLABS and node.size <= _MOST_SLABS * piece.size
        if not (whole or is_slab) or slots.distinct < slots.size:
            return None
        source = np.full(node.size, -1)
        source[slots.array.ravel()] = np.arange(piece.size)
        source = source.reshape(node.shape)
        mask = compress(source >= 0)
        if mask.size > _MOST_SLABS:
            return None
        for at in np.argwhere(mask):
            here = tuple(
                slice(k, k + 1) if n > 1 else slice(None)
                for k, n in zip(at, mask.shape, strict=True)
            )
            chosen = np.zeros(mask.shape, bool)
            chosen[here] = True
            slab = g.take(piece, source[here])
            result = g.where(chosen, slab + result if (filled & chosen).any() else slab, result)
            filled = filled | chosen
    return result


def _choice_in_each_row(node: Node) -> Node | None:
    """x[i, choice[i]] among a few columns, as a masked sum that fuses with what computes x."""
    (x,), index = node.args, node.attr
    if index.table is None or len(x.shape) < 2 or x.op == "input":
        return None
    columns = x.shape[-1]
    if columns > _MOST_SLABS or index.size * columns != x.size:
        return None
    rows, choices = np.divmod(index.array.ravel(), columns)
    if not np.array_equal(rows, np.arange(index.size)):
        return None
    if x.op == "log":
        return g.log(g.take(x.args[0], index))
    chosen = (choices[:, None] == np.arange(columns)).reshape(x.shape)
    return g.reshape(g.total(g.where(chosen, x, 0.0), [-1]), node.shape)


def _gather(node: Node) -> Node | None:
    x, flat = node.args
    if flat.op == "expand":
        return g.gather(x, flat.args[0])
    return g.take(x, flat.attr.astype(np.int64)) if flat.op == "const" else None


def _scatter(node: Node) -> Node | None:
    values, flat = node.args
    if _compact(flat).op != "const":
        return None
    slots = np.broadcast_to(_compact(flat).attr, flat.shape).astype(np.int64)
    return g.assemble(node.shape, [(values, Index.of(slots))])


def _reduce_broadcast(node: Node) -> Node | None:
    """A sum over a broadcast axis is a product with its length."""
    args = [_compact(arg) for arg in node.args]
    if args == list(node.args):
        return None
    full = g.broadcast_shape(*node.args)
    compact = pad(g.broadcast_shape(*args), len(full))
    repeats = math.prod(full[axis] // compact[axis] for axis in node.attr)
    return g.reduce(node.op, args, node.attr) * (1.0 if node.op == "max" else float(repeats))


def _reduce_all(node: Node) -> Node | None:
    """A reduction of everything ignores how the elements are arranged."""
    (x,) = node.args
    if node.shape:
        return None
    if x.op == node.op or (x.op == "take" and x.size == x.args[0].size == x.attr.distinct):
        return g.reduce(node.op, x.args)
    return None


def _dot(node: Node) -> Node | None:
    """A dot product with an operand that is constant along the summed axes is a plain sum."""
    rank = max(len(arg.shape) for arg in node.args)
    if any(all(pad(arg.shape, rank)[axis] == 1 for axis in node.attr) for arg in node.args):
        return g.total(node.args[0] * node.args[1], node.attr)
    return None


STRUCTURE: dict[str, list[Rule]] = {
    **{op: [_before_broadcast, _before_repeating] for op in ELEMENTWISE},
    "const": [_const],
    "expand": [_expand],
    "take": [_take, _choice_in_each_row],
    "assemble": [_merge_pieces, _as_selection],
    "gather": [_gather],
    "scatter": [_scatter],
    "sum": [_reduce_broadcast, _reduce_all],
    "max": [_reduce_broadcast, _reduce_all],
    "dot": [_reduce_broadcast, _dot],
}
