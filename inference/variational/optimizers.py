"""One interface to the built-in Adam and to the optimisers that users bring."""

from typing import Any, Protocol

import torch
from pyro.optim import PyroOptim
from torch import Tensor


class Optimizer(Protocol):
    def add(self, parameters: list[Tensor]) -> None:
        """Take on parameters that have just been created."""

    def step(self, parameters: list[Tensor], rate_factor: float) -> None:
        """Update those parameters, which have gradients, at a multiple of the starting rate."""


def wrap_optimizer(optimizer: Any, lr: float | None) -> Optimizer:
    if lr is not None and isinstance(optimizer, PyroOptim | torch.optim.Optimizer):
        raise ValueError("The optimizer already has a learning rate. Leave out lr.")
    if isinstance(optimizer, PyroOptim):
        return _PyroOptimizer(optimizer)
    return _TorchOptimizer(optimizer, lr)


class _TorchOptimizer:
    def __init__(self, optimizer: Any, lr: float | None) -> None:
        self.optimizer, self.options = optimizer, {} if lr is None else {"lr": lr}
        self.rate_factor = 1.0

    def add(self, parameters: list[Tensor]) -> None:
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            self.optimizer = self.optimizer(parameters, **self.options)
            return
        known = {tensor for group in self.optimizer.param_groups for tensor in group["params"]}
        if new := [parameter for parameter in parameters if parameter not in known]:
            self.optimizer.add_param_group({"params": new})
            self.optimizer.param_groups[-1]["lr"] *= self.rate_factor

    def step(self, parameters: list[Tensor], rate_factor: float) -> None:
        if rate_factor != self.rate_factor:
            for group in self.optimizer.param_groups:
                group["lr"] *= rate_factor / self.rate_factor
            self.rate_factor = rate_factor
        self.optimizer.step()
        self.optimizer.zero_grad()  # it may hold parameters that the programs never register


class _PyroOptimizer:
    """A Pyro optimiser keeps its own rates, so a lower rate is a shorter part of its step."""

    def __init__(self, optimizer: PyroOptim) -> None:
        self.optimizer = optimizer

    def add(self, parameters: list[Tensor]) -> None:
        """Pyro's optimisers take on each parameter when they first see it."""

    def step(self, parameters: list[Tensor], rate_factor: float) -> None:
        before = [parameter.clone() for parameter in parameters]
        self.optimizer(parameters)
        if rate_factor != 1:
            torch._foreach_lerp_(parameters, before, 1 - rate_factor)
