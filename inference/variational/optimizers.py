"""One interface to the built-in Adam and to the optimisers and schedulers that users bring."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from pyro.optim import PyroOptim
from pyro.optim.lr_scheduler import PyroLRScheduler
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau


class Optimizer(Protocol):
    def add(self, parameters: list[Tensor]) -> None:
        """Take on parameters that have just been created."""

    def step(
        self, parameters: list[Tensor], rate_factor: float, again: Callable[[], float]
    ) -> None:
        """Update those parameters, which have gradients, at a multiple of the scheduled rate.

        ``again`` repeats the step's loss and gradients, with the same noise, where they are now.
        """

    def end_window(self, loss: float) -> None:
        """Hear the validation loss, or else the mean loss of the latest window of steps."""

    def describe(self) -> str:
        """Its kind and options, which loading a state would silently replace."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


def wrap_optimizer(optimizer: Any, scheduler: Any, lr: float | None) -> Optimizer:
    if isinstance(scheduler, LRScheduler):
        if optimizer not in (None, scheduler.optimizer):
            raise ValueError("The scheduler belongs to another optimizer. Leave out optimizer.")
        optimizer = scheduler.optimizer
    if lr is not None and isinstance(optimizer, PyroOptim | torch.optim.Optimizer):
        raise ValueError("The optimizer already has a learning rate. Leave out lr.")
    if not isinstance(optimizer, PyroOptim):
        return _TorchOptimizer(optimizer or torch.optim.Adam, scheduler, lr)
    if scheduler is not None:
        raise ValueError("Give one of Pyro's schedulers as the optimizer, and leave out scheduler.")
    return _PyroOptimizer(optimizer)


def _numbers(options: dict[str, Any]) -> list[tuple[str, Any]]:
    return sorted(item for item in options.items() if isinstance(item[1], int | float | tuple))


class _TorchOptimizer:
    def __init__(self, optimizer: Any, scheduler: Any, lr: float | None) -> None:
        self.optimizer, self.scheduler = optimizer, scheduler
        self.options = {} if lr is None else {"lr": lr}

    def add(self, parameters: list[Tensor]) -> None:
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            self.optimizer = self.optimizer(parameters, **self.options)
        groups = self.optimizer.param_groups
        known = {tensor for group in groups for tensor in group["params"]}
        new = [parameter for parameter in parameters if parameter not in known]
        if isinstance(self.scheduler, LRScheduler):  # it has no rate for a group that comes later
            groups[0]["params"] += new
        elif new:
            self.optimizer.add_param_group({"params": new})
        if not isinstance(self.scheduler, LRScheduler | None):
            self.scheduler = self.scheduler(self.optimizer)

    def step(
        self, parameters: list[Tensor], rate_factor: float, again: Callable[[], float]
    ) -> None:
        groups = self.optimizer.param_groups
        rates = [group["lr"] for group in groups]
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate * rate_factor
        self.optimizer.step(*[again] * isinstance(self.optimizer, torch.optim.LBFGS))
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        self.optimizer.zero_grad()  # it may hold parameters that the programs never register
        if not isinstance(self.scheduler, ReduceLROnPlateau | None):
            self.scheduler.step()

    def end_window(self, loss: float) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(loss)

    def describe(self) -> str:
        kinds = [type(part).__name__ for part in (self.optimizer, self.scheduler)]
        return f"{kinds} {_numbers(self.optimizer.defaults)}"

    def state_dict(self) -> Any:
        return [part.state_dict() for part in (self.optimizer, self.scheduler) if part]

    def load_state_dict(self, state: Any) -> None:
        parts = filter(None, (self.optimizer, self.scheduler))
        for part, saved in zip(parts, state, strict=True):
            part.load_state_dict(saved)


class _PyroOptimizer:
    """A Pyro optimiser keeps its own rates, so a lower rate is a shorter part of its step."""

    def __init__(self, optimizer: PyroOptim) -> None:
        self.optimizer: Any = optimizer
        self.on_plateau = getattr(optimizer, "pt_scheduler_constructor", None) is ReduceLROnPlateau

    def add(self, parameters: list[Tensor]) -> None:
        """Pyro's optimisers take on each parameter when they first see it."""

    def step(
        self, parameters: list[Tensor], rate_factor: float, again: Callable[[], float]
    ) -> None:
        before = [parameter.clone() for parameter in parameters]
        self.optimizer(parameters)
        if rate_factor != 1:
            torch._foreach_lerp_(parameters, before, 1 - rate_factor)
        if isinstance(self.optimizer, PyroLRScheduler) and not self.on_plateau:
            self.optimizer.step()

    def end_window(self, loss: float) -> None:
        if self.on_plateau:
            self.optimizer.step(loss)

    def describe(self) -> str:
        pyro_options = vars(self.optimizer)
        kinds = [getattr(value, "__name__", "") for value in pyro_options.values()]
        options = [pyro_options.get(name) for name in ("pt_optim_args", "pt_clip_args", "kwargs")]
        return f"{kinds} {[_numbers(o) for o in options if isinstance(o, dict)]}"

    def state_dict(self) -> Any:
        return self.optimizer.get_state()

    def load_state_dict(self, state: Any) -> None:
        # Pyro applies a state only to optimisers that it has yet to make.
        self.optimizer.optim_objs.clear()
        self.optimizer.set_state(state)
