"""Where values live: the caller's workspace for results, and the program's own copy of data."""

import math

import numpy as np

from inference.compiler.emit.builder import Function, absolute_address
from inference.compiler.ir.graph import Node

# Doubles in a cache line, which is also the widest SIMD register.
_LINE = 8


def aligned_zeros(size: int, dtype: type = np.float64) -> np.ndarray:
    """A vector that starts on a cache line and shares its last one with nothing."""
    padded: np.ndarray = np.zeros(size + 4 * _LINE, dtype)
    start = -padded.ctypes.data % (8 * _LINE) // padded.itemsize
    return padded[start : start + size]


class Buffers:
    """Assigns memory while code is emitted. `data` must outlive the code."""

    def __init__(self) -> None:
        self.workspace_size = 0
        self.data: dict[object, np.ndarray] = {}
        self._places: dict[Node, tuple[str, int]] = {}

    def bind(self, node: Node, pointer: str) -> None:
        self._places[node] = pointer, 0

    def reserve(self, size: int) -> int:
        """The offset of `size` fresh doubles of workspace."""
        start = self.workspace_size if size < _LINE else -(-self.workspace_size // _LINE) * _LINE
        self.workspace_size = start + size
        return start

    def pointer(self, code: Function, node: Node, offset: int = 0) -> str:
        """The address of element `offset` of a node that lies in row-major order."""
        if node.op == "take":
            return self.pointer(code, node.args[0], offset + node.attr.offset)
        if node.op == "const":
            return code.pointer(self.tiled(node, node.attr.reshape(-1), [], [0], 1), offset)
        if node not in self._places:
            self._places[node] = "%workspace", self.reserve(node.size)
        base, start = self._places[node]
        return code.pointer(base, start + offset)

    def tiled(
        self, owner: object, array: np.ndarray, unrolled: list[int], looped: list[int], width: int
    ) -> str:
        """The address of `array` in the order that a kernel reads it.

        That is (outer loops, blocks of the last loop, unrolled axes, `width` lanes).
        """
        key = owner, tuple(unrolled), tuple(looped), width
        if key not in self.data:
            *outer, inner = looped
            source = array.transpose(*outer, *unrolled, inner)
            blocks, rest = divmod(array.shape[inner], width)
            shape = (
                *source.shape[: len(outer)],
                blocks + bool(rest),
                *source.shape[len(outer) : -1],
                width,
            )
            self.data[key] = aligned_zeros(
                math.prod(shape), np.float64 if array.dtype.kind == "f" else np.int32
            )
            target = np.moveaxis(self.data[key].reshape(shape), len(outer), -2)
            whole = source[..., : blocks * width]
            target[..., :blocks, :] = whole.reshape(*source.shape[:-1], blocks, width)
            if rest:
                target[..., blocks, :rest] = source[..., blocks * width :]
        return absolute_address(self.data[key].ctypes.data)
