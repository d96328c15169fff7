"""The repairs that a model needs, and how they are applied under any Pyro handlers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from inference.program.arguments import as_tensor
from inference.program.corrections import Corrections
from inference.program.dependence import (
    CONTINUOUS,
    DISCRETE,
)
from inference.program.repair_mode import NARROW, RepairMode
from inference.program.sites import Message, is_plate, kind_of, scorable_value
from inference.program.transforms import base_support


def observed_tensor(msg: Message, dtype: torch.dtype) -> Tensor:
    """A site's given value as a tensor, be it a number, a list or a captured array."""
    value = msg["value"]
    if not isinstance(value, Tensor):
        label = f"the value of site {msg['name']!r}"
        return as_tensor(torch.as_tensor(as_tensor(value, dtype, label)), dtype, label)
    if value.dtype in NARROW and dtype == torch.float64:
        # Unseen by the interceptor, which a model then need not pay for.
        with torch._C.DisableTorchFunction():
            return value.double()
    return value


@dataclass(frozen=True)
class Repairs:
    """The repairs that a model needs. `repairs(model)` is the model with them applied.

    Attributes:
        dtype: The floating dtype to compute in.
        values: Observed values must be made floats or replaced where masked, or a distribution
            must be corrected.
        operations: Torch calls must be intercepted, which slows each by some microseconds.
        fill_nan: Covariates hold NaN in rows that are masked.
        overwrites: The model writes in place, perhaps over values that a gradient needs.
        only_dtypes: No intercepted call needs to know what depends on a latent.
        only_between_sites: Scoring a site makes no call that needs repair.
    """

    dtype: torch.dtype
    values: bool = False
    operations: bool = False
    fill_nan: bool = False
    overwrites: bool = False
    only_dtypes: bool = False
    only_between_sites: bool = False

    def mode(self) -> RepairMode | None:
        """A fresh interceptor for one run, if one is needed."""
        if not self.operations:
            return None
        return RepairMode(self.dtype, self.fill_nan, follow=not self.only_dtypes)

    def saving(self) -> AbstractContextManager[Any]:
        """Makes autograd save copies, so that `x[t] = f(x[t - 1])` has a gradient."""
        if not (self.overwrites and torch.is_grad_enabled()):
            return nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(_snapshot, lambda tensor: tensor)

    def __call__(self, model: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `model` for use under any Pyro handlers; unchanged if it needs no repair."""
        if not (self.values or self.operations or self.overwrites):
            return model

        @wraps(model, updated=())
        def repaired(*args: Any, **kwargs: Any) -> Any:
            mode = self.mode()
            with _RepairMessenger(self.dtype, mode), self.saving():
                if mode is None:
                    return model(*args, **kwargs)
                with mode:
                    return model(*args, **kwargs)

        return repaired


def _snapshot(tensor: Tensor) -> Tensor:
    with torch._C.DisableTorchFunction():
        return tensor.detach().clone()


class _RepairMessenger(Messenger):
    """Shows outer handlers a site that scores rightly, and the model the value that it gave."""

    def __init__(self, dtype: torch.dtype, mode: RepairMode | None) -> None:
        super().__init__()
        self.dtype, self.mode, self.correct = dtype, mode, Corrections(mode)

    def _pyro_sample(self, msg: Message) -> None:
        if is_plate(msg):
            return
        self.correct(msg)
        if not msg["is_observed"] or kind_of(msg) != "observed":
            return
        given = msg["value"] = observed_tensor(msg, self.dtype)
        scorable = msg["value"] = scorable_value(msg, self.dtype)

        def restore(msg: Message) -> None:
            if msg["value"] is scorable:
                msg["value"] = given

        if msg["continuation"] is None:
            msg["continuation"] = restore

    def _pyro_post_sample(self, msg: Message) -> None:
        if self.mode is not None and not msg["is_observed"] and not is_plate(msg):
            discrete = getattr(base_support(msg["fn"]), "is_discrete", False)
            self.mode.dependence.mark(msg["value"], DISCRETE if discrete else CONTINUOUS)
