"""Sharing each step among the processes that ``torchrun`` starts.

Every process holds all the data and the same random stream, and scores its own part of each batch.
The weighted mean of their gradients is then the gradient that one process would have found.
"""

import atexit
import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import DistributedSampler

from inference.program import ModelError
from inference.program.sites import is_plate
from inference.variational.batches import Data, Loaded, Slices, Whole, cover
from inference.variational.elbo import Loss
from inference.variational.pair import Pair
from inference.variational.row_binding import RowBinding
from inference.variational.rows import Batch
from inference.variational.sites import Site, frame_of


def join_team() -> "Team | None":
    """This process's team, if it is one of several. Joins a process group if there is none yet."""
    if not dist.is_available():
        return None
    launched = dist.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1
    if launched and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(_leave)
    return Team() if dist.is_initialized() and dist.get_world_size() > 1 else None


def _leave() -> None:
    """A thread of the group that frees a tensor while Python shuts down aborts the process."""
    if dist.is_initialized():
        dist.destroy_process_group()
    # Parts of torch keep the group alive, and its threads with it, so give them time to finish.
    time.sleep(0.3)


@dataclass
class Shards(Slices):
    """This process's ``size`` rows, from ``offset`` on, of each batch of ``together`` rows."""

    together: int = 0
    offset: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.steps_per_epoch = math.ceil(self.available / self.together)

    def epoch(self) -> Iterator[Batch]:
        order = torch.arange if self.together == self.available else torch.randperm
        batches = cover(order(self.available), self.together)
        return map(self.take, batches[:, self.offset : self.offset + self.size])


class Team:
    """The processes of one fit. Each must make the same calls in the same order."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._share = 1 / self.size
        # NCCL carries only CUDA tensors.
        self._device = "cuda" if dist.get_backend() == "nccl" else "cpu"

    def follow_first(self, tensors: list[Tensor]) -> None:
        """Take on the first process's random stream, and its values of ``tensors``."""
        state = torch.get_rng_state().to(self._device)
        for tensor in (state, *tensors):
            dist.broadcast(tensor.detach(), 0)
        torch.set_rng_state(state.cpu())

    def split(self, data: Data, pair: Pair, in_batches_of: Callable[[int], Data]) -> Data:
        """This process's part of ``data``."""
        if isinstance(data, Loaded):
            if isinstance(getattr(data.loader, "sampler", None), DistributedSampler):
                data.split.total *= self.size
            else:
                self._require_same(data.first_batch(), "Give the loader a DistributedSampler")
            return data
        self._require_same(data.whole, "Pass all the rows in each process; fit divides them")
        if isinstance(data, Slices):
            together, rows = data.size, data.available
        else:
            plate = pair.declared_plates(data.first_batch()).get(pair.plate)
            together = rows = plate["fn"].size if plate and plate["value"] is None else 0
        if isinstance(data, Slices) and data.fixed_size:
            together *= self.size  # the plate takes no other size, so each has a batch of its own
        if not self.size <= together <= rows:
            return data  # nothing to divide: every process takes the same step
        edges = [together * k // self.size for k in range(self.size + 1)]
        own = edges[self.rank + 1] - edges[self.rank]
        part = data if isinstance(data, Slices) else in_batches_of(own)
        assert not isinstance(part, Whole | Loaded)
        self._share = own / together
        fields = part.whole, part.keys, part.split, own, part.transform, part.fixed_size
        return Shards(*fields, together, edges[self.rank])

    def _require_same(self, batch: Batch, remedy: str) -> None:
        found: list[Any] = [None] * self.size
        dist.all_gather_object(found, RowBinding.to(batch).checksums)
        if any(checksums != found[0] for checksums in found):
            raise ModelError(f"The processes were given different data. {remedy}.")

    def average(self, loss: float, parameters: list[Tensor], buffers: list[Tensor]) -> float:
        """Replace gradients, buffers and the loss by their weighted means over the team."""
        gradients = [
            torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters
        ]
        tensors = [*gradients, *(buffer for buffer in buffers if buffer.is_floating_point())]
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors]) * self._share
        summary = [self._share * loss, *(p.grad is not None for p in parameters)]
        totals = torch.tensor(summary, dtype=torch.float64, device=self._device)
        dist.all_reduce(flat)
        dist.all_reduce(totals)
        for tensor, mean in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))
        loss, *used = totals.tolist()
        for parameter, gradient, count in zip(parameters, gradients, used, strict=True):
            parameter.grad = gradient if count else None
        # Draws whose number depends on the rows, as in rejection sampling, part the streams.
        self.follow_first([])
        return loss

    def any(self, flag: bool) -> bool:
        flags = torch.tensor(float(flag), device=self._device)
        dist.all_reduce(flags)
        return bool(flags)


def with_own_noise(loss: Loss, data: Data) -> Loss:
    """Give each row the normal noise that it would have had in the undivided batch."""
    return _OwnNoise(data)(loss) if isinstance(data, Shards) else loss


class _OwnNoise(Messenger):
    def __init__(self, shards: Shards) -> None:
        self.shards = shards

    def _pyro_sample(self, msg: Site) -> None:
        frame = frame_of(msg, self.shards.split.plate)
        if frame and frame.dim and msg["value"] is None and not msg["done"] and not is_plate(msg):
            with _WiderNoise(self.shards, frame.dim - msg["fn"].event_dim):
                msg["value"] = msg["fn"](*msg["args"], **msg["kwargs"])


class _WiderNoise(TorchFunctionMode):
    def __init__(self, shards: Shards, axis: int) -> None:
        super().__init__()
        self.shards, self.axis = shards, axis

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        shards, axis = self.shards, self.axis
        if func is Tensor.normal_ and args[0].dim() >= -axis and args[0].shape[axis] == shards.size:
            shape = list(args[0].shape)
            shape[axis] = shards.together
            noise = func(args[0].new_empty(shape), *args[1:], **(kwargs or {}))
            return args[0].copy_(noise.narrow(axis, shards.offset, shards.size))
        return func(*args, **(kwargs or {}))
