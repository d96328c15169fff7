"""Static index maps: every view, slice, permutation and constant gather is one of these."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

Shape = tuple[int, ...]


def strip(shape: Shape) -> Shape:
    """Drop leading axes of size one, which broadcasting makes meaningless."""
    start = 0
    while start < len(shape) and shape[start] == 1:
        start += 1
    return tuple(shape[start:])


def pad(shape: Shape, rank: int) -> Shape:
    """Put back leading axes of size one, up to `rank` axes."""
    return (1,) * (rank - len(shape)) + shape


def row_major_strides(shape: Shape) -> Shape:
    """Element strides of a dense array; zero on axes of size one."""
    return tuple(math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape))


def positions(shape: Shape) -> np.ndarray:
    """The flat position of every element of a dense array."""
    return np.arange(math.prod(shape)).reshape(shape)


def first_along(array: np.ndarray, axis: int) -> np.ndarray:
    """The first slice along `axis`, keeping the axis."""
    return array[(slice(None),) * axis + (slice(0, 1),)]


def compress(array: np.ndarray) -> np.ndarray:
    """Shrink to size one every axis along which `array` does not vary."""
    for axis, size in enumerate(array.shape):
        if size > 1:
            first = first_along(array, axis)
            # Comparing one slice first settles nearly all data without a full pass.
            if (first == first_along(np.flip(array, axis), axis)).all() and (first == array).all():
                array = first
    return array


@dataclass(frozen=True)
class Index:
    """Flat positions `offset + strides @ coordinates + table[coordinates]` over `shape`.

    The table has size one on each axis that a stride describes, and is None when all are.
    """

    shape: Shape
    offset: int
    strides: Shape
    table: np.ndarray | None = field(default=None, compare=False)
    table_key: tuple[Shape, bytes] | None = field(default=None, repr=False)

    @staticmethod
    def of(array: np.ndarray) -> Index:
        """The canonical description of an array of flat positions."""
        shape = strip(array.shape)
        if not shape:
            return Index((), int(array.item()), ())
        table = array.reshape(shape).astype(np.int64, copy=False)
        strides = [0] * len(shape)
        for axis, size in enumerate(shape):
            if size > 1:
                steps = np.diff(table, axis=axis)
                if (steps == steps.flat[0]).all():
                    strides[axis] = int(steps.flat[0])
                    table = first_along(table, axis)
        if table.size == 1:
            return Index(shape, int(table.item()), tuple(strides))
        return Index(shape, 0, tuple(strides), table.copy(), (table.shape, table.tobytes()))

    @staticmethod
    def dense(shape: Shape, offset: int = 0) -> Index:
        """Consecutive positions, in row-major order."""
        shape = strip(shape)
        return Index(shape, offset, row_major_strides(shape))

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def array(self) -> np.ndarray:
        """All positions, with shape `self.shape`."""
        result = np.asarray(self.offset) if self.table is None else self.table + self.offset
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            result = result + (np.arange(size) * stride).reshape(
                (size,) + (1,) * (len(self.shape) - axis - 1)
            )
        return result

    def at(self, flat: np.ndarray) -> np.ndarray:
        """`self.array.flat[flat]`, at a cost that follows `flat` alone."""
        if not self.shape:
            return np.full(flat.shape, self.offset)
        coordinates = unravel(flat, self.shape)
        result = self.offset + sum(c * s for c, s in zip(coordinates, self.strides, strict=True))
        if self.table is not None:
            result = result + np.broadcast_to(self.table, self.shape)[coordinates]
        return np.asarray(result)

    def varies(self, axis: int) -> bool:
        """Whether the position changes along `axis`."""
        return self.strides[axis] != 0 or (self.table is not None and self.table.shape[axis] > 1)

    @cached_property
    def distinct(self) -> int:
        """How many different positions there are."""
        if self.is_dense:
            return self.size
        flat = self.array.ravel()
        return int(np.count_nonzero(np.bincount(flat - flat.min())))

    @property
    def is_dense(self) -> bool:
        """Whether the positions are consecutive, so that this is a reshaped slice."""
        return self.table is None and self.strides == row_major_strides(self.shape)


def unravel(flat: np.ndarray, shape: Shape) -> tuple[np.ndarray, ...]:
    """Coordinates of flat positions; `shape` may be empty."""
    return tuple(flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def broadcast_positions(flat: np.ndarray, shape: Shape, operand: Shape) -> np.ndarray:
    """Where the elements `flat` of an array of `shape` are in an operand broadcast to it."""
    if shape == operand:
        return flat
    return Index(shape, 0, row_major_strides(pad(operand, len(shape)))).at(flat)
