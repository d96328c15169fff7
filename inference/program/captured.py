"""Spare a model that captures float32 tensors the cost of intercepting each torch call."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from inference.nested import tensors_in
from inference.program.density import DensityRun
from inference.program.inspection import Inspection
from inference.program.repair_mode import NARROW, RepairMode


@dataclass(frozen=True)
class Widened:
    """Captured tensors with float64 copies, and the `inspection` to use while those are lent."""

    inspection: Inspection
    copies: list[tuple[Tensor, Tensor]]

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Lend each tensor its copy. Hold `PYRO_LOCK`, and finish any backward pass inside."""
        originals = [(tensor, tensor.data) for tensor, _ in self.copies]
        try:
            for tensor, copy in self.copies:
                tensor.data = copy
            yield
        finally:
            for tensor, original in originals:
                tensor.data = original


class _FindNarrow(RepairMode):
    """Also notes the narrow inputs of every call; those that outlive the run were captured."""

    def __init__(self) -> None:
        super().__init__(torch.float64, fill_nan=False, follow=False)
        self.seen: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def _call(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for tensor in tensors_in((args, list(kwargs.values()))):
            plain = tensor.layout == torch.strided and tensor.is_leaf and not tensor.is_inference()
            if plain and tensor.dtype in NARROW:
                self.seen[id(tensor)] = tensor
        return super()._call(func, name, args, kwargs)


@torch.no_grad()
def widen_captured(inspection: Inspection, pieces: Mapping[str, Tensor]) -> Widened:
    """Copies that make interception needless; none if the model needs it anyway."""
    repairs, unchanged = inspection.repairs, Widened(inspection, [])
    if not repairs.operations or not repairs.only_dtypes or repairs.overwrites:
        return unchanged

    def watch() -> _FindNarrow:
        run = DensityRun(inspection, pieces)
        finder = run.mode = _FindNarrow()
        run.validate = False
        run.run()
        return finder

    program = replace(inspection.program, repairs=replace(repairs, operations=False))
    copies = [(tensor, tensor.detach().double()) for tensor in watch().seen.values()]
    widened = Widened(replace(inspection, program=program), copies)
    with widened.lent():
        return unchanged if watch().used else widened
