"""Many draws of a network: several at a time if it is small, and otherwise one by one."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from inference.nested import tensors_in
from inference.program.vectorise import draws_with_torch_alone, map_draws
from pyro_models.bayesian_neural_network.summaries import Statistics

# Larger groups fall out of the cache, and in smaller ones vmap costs more than it saves.
_GROUP_BYTES, _FEWEST_TOGETHER = 2**24, 8


def in_groups(draw: Callable[[], Statistics], count: int) -> Iterator[Statistics]:
    """``count`` results of ``draw``, in groups along a leading axis."""
    with _Allocations() as allocations:
        first = draw()
    yield _as_group(first)
    left, device = count - 1, next(iter(first.values())).device
    together = min(_GROUP_BYTES // max(allocations.bytes, 1), left)
    if together < _FEWEST_TOGETHER or not draws_with_torch_alone(draw):
        yield from (_as_group(draw()) for _ in range(left))
        return
    for done in range(1, left, together):
        arrays = map_draws(draw, [], count=min(together, left - done), random=True)
        yield {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    yield _as_group(draw())  # a layer may keep its last output, which must not be one of vmap's


def _as_group(statistics: Statistics) -> Statistics:
    return {name: values[None] for name, values in statistics.items()}


class _Allocations(TorchFunctionMode):
    """Adds up the sizes of the tensors that are made within it."""

    bytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = (tensor for tensor in tensors_in([result]) if tensor._base is None)
        self.bytes += sum(tensor.numel() * tensor.element_size() for tensor in made)
        return result
