"""One interface to the built-in Adam and to the optimisers that users bring."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from pyro.optim import PyroOptim
from torch import Tensor

NETWORK_RATE = 1e-3
DISTRIBUTION_RATE = 0.05


class Optimizer(Protocol):
    def add(self, parameters: list[Tensor]) -> None:
        """Take on parameters that have just been created."""

    def step(self, parameters: list[Tensor], rate_factor: float) -> None:
        """Update those parameters, which have gradients, at a multiple of the starting rate."""


def make_optimizer(optimizer: Any, lr: float | None, is_weight: Callable) -> Optimizer:
    if optimizer is None:
        return FusedAdam(lr, is_weight)
    if lr is not None and isinstance(optimizer, PyroOptim | torch.optim.Optimizer):
        raise ValueError("The optimizer already has a learning rate. Leave out lr.")
    if isinstance(optimizer, PyroOptim):
        return _PyroOptimizer(optimizer)
    return _TorchOptimizer(optimizer, lr)


class FusedAdam:
    """Adam (Kingma and Ba 2015) on torch's fused kernel.

    ``torch.optim`` would import the compiler stack first, which takes longer than a small fit.
    """

    def __init__(self, lr: float | None, is_weight: Callable[[Tensor], bool]) -> None:
        self.lr, self.is_weight = lr, is_weight
        self.groups: dict[tuple, list[tuple[Tensor, ...]]] = {}

    def add(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            key = self.is_weight(parameter), parameter.dtype, parameter.device
            count = torch.zeros((), dtype=torch.float32, device=parameter.device)
            state = parameter, torch.zeros_like(parameter), torch.zeros_like(parameter), count
            self.groups.setdefault(key, []).append(state)

    def step(self, parameters: list[Tensor], rate_factor: float) -> None:
        for (is_weight, *_), states in self.groups.items():
            states = [state for state in states if state[0].grad is not None]
            if not states:
                continue
            values, means, squares, counts = map(list, zip(*states, strict=True))
            rate = self.lr or (NETWORK_RATE if is_weight else DISTRIBUTION_RATE)
            torch._foreach_add_(counts, 1)
            torch._fused_adam_(
                values,
                [value.grad.to_dense() for value in values],
                means,
                squares,
                [],
                counts,
                lr=rate * rate_factor,
                beta1=0.9,
                # Gradients of a location or scale shrink by orders of magnitude early in a fit,
                # and a long memory of the first ones would stall it.
                beta2=0.999 if is_weight else 0.99,
                weight_decay=0.0,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )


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
