"""Running one small graph over many steps: all at once where possible, else as a recurrence."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from inference.compiler.ir import graph as g
from inference.compiler.ir import linalg
from inference.compiler.ir.graph import Node
from inference.compiler.ir.index import Index, Shape, pad


class Stepped(NamedTuple):
    """A value over all steps: with a leading step axis if it `varies`, else shared by them."""

    node: Node
    varies: bool


@dataclass(frozen=True, eq=False)
class Loop:
    """The attribute of a `scan` node, whose operands are the first state and then `inputs`.

    The node has shape (steps + 1, state size). Row t + 1 is `update` of row t and of step t of
    the inputs; in `reverse`, the last row is the first state and row t comes from row t + 1.
    """

    steps: int
    reverse: bool
    state: Node
    inputs: tuple[Node, ...]
    varies: tuple[bool, ...]
    update: Node


def _stack_indices(indices: Sequence[Index], steps: int, row_size: int) -> Index:
    """One index per step, or one for all, each shifted into that step's row."""
    rows = np.stack([index.array for index in indices])
    shifts = (np.arange(steps) * row_size).reshape((steps,) + (1,) * (rows.ndim - 1))
    return Index.of(rows + shifts)


def batch(members: Sequence[Node], operands: Sequence[Stepped], steps: int) -> Node:
    """Do at once what `members` do, one a step or one for every step: (steps, *shape)."""
    node = members[0]
    shape = (steps, *node.shape)

    def aligned(rank: int) -> list[Node]:
        return [
            g.reshape(operand.node, (steps, *pad(arg.shape, rank)))
            if operand.varies
            else operand.node
            for operand, arg in zip(operands, node.args, strict=True)
        ]

    def row_starts(row_size: int, rank: int) -> np.ndarray:
        return (np.arange(steps) * row_size).reshape((steps,) + (1,) * rank)

    if node.op == "take":
        row_size = node.args[0].size * operands[0].varies
        return g.take(operands[0].node, _stack_indices([m.attr for m in members], steps, row_size))
    if node.op == "assemble":
        indices = [
            _stack_indices([m.attr[k] for m in members], steps, node.size)
            for k in range(len(operands))
        ]
        return g.assemble(
            shape,
            [(g.expand(x.node, at.shape), at) for x, at in zip(operands, indices, strict=True)],
        )
    if node.op == "gather":
        starts = row_starts(node.args[0].size * operands[0].varies, len(node.shape))
        return g.gather(operands[0].node, operands[1].node + starts)
    if node.op == "scatter":
        starts = row_starts(node.size, len(node.args[1].shape))
        return g.scatter(operands[0].node, operands[1].node + starts, shape)
    rank = max(len(x.shape) for x in (node, *node.args))
    if node.op in linalg.ROUTINES:
        return g.reshape(linalg.routine(node.op, aligned(max(rank, 2)), node.attr), shape)
    if node.op in g.REDUCTIONS:
        return g.reshape(g.reduce(node.op, aligned(rank), node.attr), shape)
    return Node(node.op, aligned(rank), shape, node.attr)


def vectorize(outputs: Sequence[Node], bound: Mapping[Node, Stepped], steps: int) -> list[Stepped]:
    """Evaluate `outputs` for all steps at once, given the values of their placeholders."""
    values = dict(bound)
    for node in g.topological(outputs, bound.__contains__):
        operands = [values[arg] for arg in node.args]
        if any(operand.varies for operand in operands):
            values[node] = Stepped(batch([node], operands, steps), True)
        else:
            values[node] = Stepped(node.with_args([operand.node for operand in operands]), False)
    return [values[output] for output in outputs]


def scan(
    first: Node,
    state: Node,
    update: Node,
    bound: Mapping[Node, Stepped],
    steps: int,
    reverse: bool = False,
) -> Node:
    """A recurrence over a vector `state`. Work that does not need the state is done before it."""
    inside: dict[Node, Node] = {state: state}
    outside: dict[Node, Node] = {}

    def operand(node: Node) -> Node:
        if node in inside or node.op == "const":
            return inside.get(node, node)
        if node.op == "expand":
            return node.with_args([operand(node.args[0])])
        if node not in outside:
            outside[node] = g.placeholder(node.shape)
        return outside[node]

    for node in g.topological([update]):
        if any(arg in inside for arg in node.args):
            inside[node] = node.with_args([operand(arg) for arg in node.args])
    body = operand(update)
    inputs = vectorize(list(outside), bound, steps)
    varies = tuple(value.varies for value in inputs)
    loop = Loop(steps, reverse, state, tuple(outside.values()), varies, body)
    return Node("scan", (first, *(value.node for value in inputs)), (steps + 1, state.size), loop)


def state_rows(states: Node, start: int, steps: int, shape: Shape) -> Node:
    """`steps` consecutive rows of a scan's result, each with the given shape."""
    return g.reshape(g.select(states, -2, start, steps), (steps, *shape))


_LONGEST_SPELT_OUT = 8


def accumulate(combine: Callable[[Node, Node], Node], x: Node, axis: int) -> Node:
    """Running totals of `combine` along a negative axis."""
    rank = max(len(x.shape), -axis)
    length = pad(x.shape, rank)[axis]
    if length <= _LONGEST_SPELT_OUT:
        totals = [g.select(x, axis, 0)]
        for k in range(1, length):
            totals.append(combine(totals[-1], g.select(x, axis, k)))
        return g.join(totals, axis)
    order = np.moveaxis(np.arange(x.size).reshape(x.shape), axis, 0).reshape(length, -1)
    state, item = g.placeholder(order.shape[1:]), g.placeholder(order.shape[1:])
    items = Stepped(g.reshape(g.take(x, order[1:]), (length - 1, *item.shape)), True)
    states = scan(g.take(x, order[0]), state, combine(state, item), {item: items}, length - 1)
    return g.take(states, np.argsort(order, axis=None).reshape(x.shape))
