"""Loads and stores for one block of SIMD lanes at a kernel's current position."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from inference.compiler.emit.buffers import Buffers
from inference.compiler.emit.builder import INTEGER, REAL, TRUTH, Function, Value
from inference.compiler.ir.graph import Node
from inference.compiler.ir.index import Index
from inference.compiler.schedule import Coordinates, narrowed

# Lanes this close together are loaded as one vector and then picked out.
_LONGEST_SHUFFLED_STRIDE = 4
# In doubles: data that is likely to come from main memory, and how far ahead to ask for it.
_LARGEST_CACHED = 1 << 20
_PREFETCH_DISTANCE = 1024


@dataclass(frozen=True)
class Address:
    """Lane k is `step * k`, plus `offset_of(k)` if given, doubles past `pointer`.

    With `in_runs` the offsets are sorted, as for rows ordered by group, and mostly repeat.
    """

    pointer: str
    step: int
    offset_of: Callable[[int], Value] | None = None
    in_runs: bool = False


@dataclass(frozen=True)
class Position:
    """The loop counters, the last of which is the first of `width` lanes in a block of `block`."""

    code: Function
    buffers: Buffers
    counters: tuple[Value, ...]
    width: int
    block: int

    @property
    def lanes(self) -> str:
        """The name of the loop that runs in lanes."""
        return str(len(self.counters) - 1)

    def _data(self, owner: object, array: np.ndarray, point: Coordinates) -> tuple[str, bool]:
        """A pointer to the entry of constant data at `point`, and whether it varies by lane."""
        looped = sorted(
            (a for a, at in enumerate(point) if isinstance(at, str)), key=lambda a: point[a]
        )
        unrolled = [axis for axis in range(len(point)) if axis not in looped]
        by_lane = point[looped[-1]] == self.lanes
        block = self.block if by_lane else 1
        kind = REAL if array.dtype.kind == "f" else "i32"
        stride, offset = 1, 0
        for axis in reversed(unrolled):
            offset, stride = offset + int(point[axis]) * stride, stride * array.shape[axis]
        pointer = self.buffers.tiled(owner, array, unrolled, looped, block)
        for axis in reversed(looped):
            pointer = self.code.pointer(pointer, self.counters[int(point[axis])] * stride, kind)
            size = array.shape[axis]
            stride *= -(-size // block) * block if axis == looped[-1] else size
        return self.code.pointer(pointer, offset * block, kind), by_lane

    def constant(self, node: Node, point: Coordinates, afresh: bool = False) -> Value:
        """Data at `point`; `afresh` stops LLVM from keeping an earlier load's copy instead."""
        if all(isinstance(at, int) for at in point):
            return self.code.constant(float(node.attr[point]), self.width)
        pointer, by_lane = self._data(node, node.attr, point)
        if by_lane and node.size > _LARGEST_CACHED:
            # Bursts of loads between stretches of arithmetic defeat the hardware's prefetcher.
            for line in range(0, self.width, 8):
                self.code.prefetch(self.code.pointer(pointer, _PREFETCH_DISTANCE + line))
        if by_lane:
            return self.code.load(pointer, self.width, flags="volatile" if afresh else "")
        return self.code.load(pointer).splat(self.width)

    def address(self, node: Node, index: Index, point: Coordinates) -> Address:
        """Where in `node`'s buffer `index` sends `point`."""
        code, table = self.code, index.table
        pointer, step = self.buffers.pointer(code, node, fixed_offset(index, point)), 0
        for at, stride in zip(point, index.strides, strict=True):
            if isinstance(at, str) and stride:
                pointer = code.pointer(pointer, self.counters[int(at)] * stride)
                step += stride * (at == self.lanes)
        if table is not None and any(isinstance(at, str) for at in narrowed(point, table.shape)):
            entries, by_lane = self._data(index, table, narrowed(point, table.shape))

            def offset_of(k: int) -> Value:
                return code.load(code.pointer(entries, k, "i32"), 1, "i32").cast("sext", INTEGER)

            if not by_lane:
                return Address(code.pointer(pointer, offset_of(0)), step)
            steps = np.diff(table, axis=point.index(self.lanes))
            in_runs = (steps >= 0).all() and 2 * self.width * np.count_nonzero(steps) < steps.size
            return Address(pointer, step, offset_of, bool(in_runs) and step == 0)
        return Address(pointer, step)

    def computed_address(self, node: Node, flat: Value) -> Address:
        """Positions known only at run time; whatever they hold, they stay inside the buffer."""
        flat = (flat > 0.0).select(flat, 0.0)
        flat = (flat < float(node.size)).select(flat, 0.0).cast("fptosi", INTEGER)
        return Address(self.buffers.pointer(self.code, node), 0, flat.lane)

    def _lane_pointer(self, address: Address, k: int) -> str:
        pointer = self.code.pointer(address.pointer, address.step * k)
        return self.code.pointer(pointer, address.offset_of(k)) if address.offset_of else pointer

    def _in_one_run(self, address: Address) -> Value:
        assert address.offset_of is not None
        return address.offset_of(0).binary("icmp eq", address.offset_of(self.width - 1), TRUTH)

    def load(self, address: Address) -> Value:
        code, width, step = self.code, self.width, address.step
        if address.in_runs:
            result = code.variable(code.constant(0.0, width))
            code.either(
                self._in_one_run(address),
                lambda: code.store(code.load(self._lane_pointer(address, 0)).splat(width), result),
                lambda: code.store(self.load(replace(address, in_runs=False)), result),
            )
            return code.load(result, width)
        if address.offset_of or abs(step) > _LONGEST_SHUFFLED_STRIDE:
            return code.vector([code.load(self._lane_pointer(address, k)) for k in range(width)])
        if step == 1 or width == 1:
            return code.load(address.pointer, width)
        lowest = min(0, step * (width - 1))
        span = code.load(code.pointer(address.pointer, lowest), abs(step) * (width - 1) + 1)
        return span.shuffled([step * k - lowest for k in range(width)])

    def store(
        self, value: Value, address: Address, combine: Callable[[Value, Value], Value] | None = None
    ) -> None:
        """Write the lanes, or `combine` them with what is there; lanes may share a place."""
        code = self.code

        def write(part: Value, pointer: str) -> None:
            code.store(combine(code.load(pointer, part.width), part) if combine else part, pointer)

        if address.in_runs and combine is Value.__add__:
            # Adding lane after lane to one place would make each wait for the last.
            code.either(
                self._in_one_run(address),
                lambda: write(value.sum(), self._lane_pointer(address, 0)),
                lambda: self.store(value, replace(address, in_runs=False), combine),
            )
        elif address.offset_of or (address.step != 1 and value.width > 1):
            for k in range(value.width):
                write(value.lane(k), self._lane_pointer(address, k))
        else:
            write(value, address.pointer)


def fixed_offset(index: Index, point: Coordinates) -> int:
    """The part of a position that does not depend on any loop."""
    offset = index.offset
    for at, stride in zip(point, index.strides, strict=True):
        offset += at * stride if isinstance(at, int) else 0
    if index.table is not None:
        entry = narrowed(point, index.table.shape)
        if all(isinstance(at, int) for at in entry):
            offset += int(index.table[entry])  # type: ignore[index]
    return offset
