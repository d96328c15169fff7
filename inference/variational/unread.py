"""Find the draws that a guide never reads again."""

from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from inference.program.sites import is_plate
from inference.variational.sites import Site

_METADATA = {"__get__", "dim", "size", "numel", "stride", "__len__", "is_floating_point"}


def unread_draws(guide: Callable, args: tuple, kwargs: dict) -> frozenset[str]:
    """Names of the guide's sites whose values reach no later computation in the guide.

    Every torch call is watched, so comparisons, ``detach`` and Python branches count as reads.
    """
    reads = _Reads()
    with pyro.validation_enabled(False), torch.no_grad(), _Draws(reads), reads:
        guide(*args, **kwargs)
    return frozenset(reads.draws.keys() - reads.read)


def _address(value: object) -> int | None:
    if isinstance(value, Tensor) and value.layout is torch.strided:
        return value.untyped_storage().data_ptr()
    return None


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.draws: dict[str, Tensor] = {}  # holding each value keeps its address from reuse
        self.names: dict[int | None, list[str]] = {}
        self.read: set[str] = set()

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") not in _METADATA:
            inputs = {_address(leaf) for leaf in tree_leaves((args, kwargs))}
            # A view of a draw shares its address, so reads of the view are seen in turn.
            for address in inputs - {None, _address(result)}:
                self.read.update(self.names.get(address, ()))
        return result


class _Draws(Messenger):
    def __init__(self, reads: _Reads) -> None:
        self.reads = reads

    def _pyro_post_sample(self, msg: Site) -> None:
        if not msg["is_observed"] and not is_plate(msg):
            with torch._C.DisableTorchFunction():
                self.reads.names.setdefault(_address(msg["value"]), []).append(msg["name"])
            self.reads.draws[msg["name"]] = msg["value"]
