"""What each tensor holds, tracked by storage so that views and in-place writes are seen."""

import numpy as np
import torch
from torch import Tensor

from inference.compiler.errors import Unsupported
from inference.compiler.ir import graph as g
from inference.compiler.ir.graph import Node
from inference.compiler.ir.index import Index

_Geometry = tuple[tuple[int, ...], tuple[int, ...], int]

# Constants with more elements are borrowed, not copied, until something writes to them.
_LARGEST_COPIED = 1 << 16


def _key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _geometry(tensor: Tensor) -> _Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _cells(geometry: _Geometry) -> np.ndarray:
    shape, strides, offset = geometry
    return Index(shape, offset, strides).array


class _Storage:
    """The contents of one storage: a single node, until a part of it is read or written."""

    def __init__(self, tensor: Tensor, node: Node, geometry: _Geometry) -> None:
        # Holding the tensor keeps its address from being reused.
        self.tensor = tensor
        self.sources = [node]
        self.reads = {geometry: node}
        self._geometry = geometry
        self._map: tuple[np.ndarray, np.ndarray] | None = None

    def _owner_and_position(self) -> tuple[np.ndarray, np.ndarray]:
        if self._map is None:
            size = self.tensor.untyped_storage().nbytes() // self.tensor.element_size()
            self._map = np.zeros(size, np.int64), np.zeros(size, np.int64)
            self._map[1][_cells(self._geometry).ravel()] = np.arange(self.sources[0].size)
        return self._map

    def read(self, geometry: _Geometry) -> Node:
        if geometry not in self.reads:
            owner, position = self._owner_and_position()
            cells = _cells(geometry)
            self.reads[geometry] = g.collect(self.sources, owner[cells], position[cells])
        return self.reads[geometry]

    def write(self, cells: np.ndarray, node: Node) -> None:
        owner, position = self._owner_and_position()
        owner[cells.ravel()] = len(self.sources)
        position[cells.ravel()] = np.arange(node.size)
        self.sources.append(node)
        self.reads = {}


class Memory:
    """Maps tensors to nodes. A tensor that was never bound or written to is a constant."""

    def __init__(self) -> None:
        self._storages: dict[int, _Storage] = {}
        self._borrowed: dict[int, list[Node]] = {}
        self._detached: dict[int, tuple[Tensor, Tensor]] = {}

    def tracks(self, tensor: Tensor) -> bool:
        """Whether the tensor may depend on the graph's inputs."""
        return (
            tensor.layout == torch.strided and _key(tensor) in self._storages and tensor.numel() > 0
        )

    def read(self, tensor: Tensor) -> Node:
        if not self.tracks(tensor):
            return self._constant(tensor)
        storage = self._storages[_key(tensor)]
        if storage.tensor.dtype != tensor.dtype:
            raise Unsupported("complex numbers, or bytes viewed as another type")
        return storage.read(_geometry(tensor))

    def bind(self, tensor: Tensor, node: Node) -> None:
        """Record the contents of a newly made tensor."""
        if tensor.numel():
            self._storages[_key(tensor)] = _Storage(tensor, node, _geometry(tensor))

    def adopt(self, tensor: Tensor, node: Node) -> None:
        """Record the contents of an existing tensor, which may share its storage with others."""
        is_alone = tensor.untyped_storage().nbytes() == tensor.nbytes and not self.tracks(tensor)
        (self.bind if is_alone else self.write)(tensor, node)

    def detach(self, tensor: Tensor, node: Node) -> Tensor:
        """A copy that holds `node`: one storage cannot hold values with and without gradient."""
        copy = tensor.clone()
        self.bind(copy, node)
        self._detached[_key(copy)] = copy, tensor
        return copy

    def detached(self, tensor: Tensor) -> tuple[Tensor, Tensor] | None:
        """If `tensor` views a result of `detach`, that copy and its original."""
        return self._detached.get(_key(tensor))

    def before_write(self, tensor: Tensor) -> None:
        """Give borrowed constants their own copy of a storage that is about to change."""
        if self._borrowed and tensor.layout == torch.strided:
            for node in self._borrowed.pop(_key(tensor), ()):
                node.attr = node.attr.copy()

    def write(self, tensor: Tensor, node: Node) -> None:
        """Record new contents for a tensor that may be a view of a larger one."""
        if not tensor.numel():
            return
        if _key(tensor) not in self._storages:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            whole = tensor.as_strided((size,), (1,), 0)
            self.bind(whole, g.const(whole.detach().double().numpy().copy()))
        storage = self._storages[_key(tensor)]
        storage.write(_cells(_geometry(tensor)), node)
        storage.reads[_geometry(tensor)] = node

    def _constant(self, tensor: Tensor) -> Node:
        if tensor.layout != torch.strided or tensor.device.type != "cpu" or tensor.is_complex():
            raise Unsupported(f"a {tensor.layout} {tensor.dtype} tensor on {tensor.device} is used")
        if tensor.dim() == 0:
            return g.const(tensor.item())
        compact = tensor.detach()
        if 0 in tensor.stride():
            compact = compact[tuple(slice(None if step else 1) for step in tensor.stride())]
        array = compact.double().numpy(force=True)
        if array.size <= _LARGEST_COPIED:
            node = g.const(array.copy())
        else:
            node = g.const(array)
            self._borrowed.setdefault(_key(tensor), []).append(node)
        return g.expand(node, tuple(tensor.shape))
