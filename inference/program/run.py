"""One run of a model under our control: the base of every handler in this package."""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily

from inference.program.corrections import Corrections
from inference.program.dependence import CONTINUOUS, DISCRETE, PARAMETER
from inference.program.errors import ModelError
from inference.program.mixtures import allow_partial_support
from inference.program.repair_mode import RepairMode
from inference.program.repairs import Repairs, observed_tensor
from inference.program.scopes import model_scope
from inference.program.sites import Message, is_plate, kind_of, scorable_value


@dataclass
class Program:
    """A model bound to its arguments, its repairs and fixed values for its `pyro.param`s.

    A parameter that `params` lacks is initialised by the model's first run and added to it.
    """

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    repairs: Repairs
    params: dict[str, Tensor] = field(default_factory=dict)


class Run(Messenger):
    """Runs a program once. Subclasses choose latent values and look at the other sites."""

    validate = True
    scores = True  # whether any log-probability is read

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.dtype = program.repairs.dtype
        self.mode: RepairMode | None = program.repairs.mode()
        self.skips_mode = program.repairs.only_between_sites
        # A later `x += 1` in the model must not reach the value kept for a site.
        self.overwrites = program.repairs.overwrites
        self.current: str | None = None
        self._weights: dict[str, Tensor] = {}

    def run(self) -> None:
        """Call the model, leaving no trace in any global state but the random streams."""
        self._correct = Corrections(self.mode)
        with model_scope(self.dtype, self.validate), ExitStack() as self.cleanup, self:
            self.cleanup.enter_context(self.program.repairs.saving())
            if self.mode is not None:
                self.cleanup.enter_context(self.mode)
            # Otherwise its kernels use hand-written gradients, which cannot be compiled or batched.
            if (gpytorch := sys.modules.get("gpytorch")) is not None:
                self.cleanup.enter_context(gpytorch.settings.trace_mode(True))
            self.program.model(*self.program.args, **self.program.kwargs)

    def latent(self, msg: Message) -> Tensor:
        """The value of a latent site."""
        raise NotImplementedError

    def observed(self, msg: Message) -> None:
        """Visit an observed site."""

    def factor(self, msg: Message) -> None:
        """Visit a `pyro.factor`."""

    def deterministic(self, msg: Message) -> None:
        """Visit a deterministic site."""

    def log_prob(self, msg: Message) -> Tensor:
        """The log-probability of an observed site, before scale and mask."""
        return allow_partial_support(msg["fn"]).log_prob(scorable_value(msg, self.dtype))

    def _pyro_sample(self, msg: Message) -> None:
        if is_plate(msg):
            return
        if self.skips_mode and self.mode is not None and _get_current_function_mode() is self.mode:
            with _pop_mode_temporarily():
                self._visit(msg)
        else:
            self._visit(msg)

    def _visit(self, msg: Message) -> None:
        self.current = msg["name"]
        if self.scores:
            self._correct(msg)
        kind = kind_of(msg)
        if kind == "latent":
            value = self.latent(msg)
            value = msg["value"] = value.clone() if self.overwrites else value
            if self.mode is not None:
                discrete = not value.is_floating_point() or self.is_discrete(msg)
                self.mode.dependence.mark(value, DISCRETE if discrete else CONTINUOUS)
        elif kind == "factor":
            self.factor(msg)
        else:
            given = msg["value"] is not None
            msg["value"] = observed_tensor(msg, self.dtype) if given else msg["fn"].rsample()
            if kind == "observed":
                self.observed(msg)
            else:
                self.deterministic(
                    {**msg, "value": msg["value"].clone()} if self.overwrites else msg
                )
                if not given:
                    self.factor(msg)  # A Delta may carry a log_density.
        self.current = None

    @staticmethod
    def is_discrete(msg: Message) -> bool:
        """Whether a site's distribution is discrete."""
        try:
            return bool(msg["fn"].support.is_discrete)
        except (AttributeError, NotImplementedError):
            return False

    def _pyro_param(self, msg: Message) -> None:
        name, params = msg["name"], self.program.params
        if msg["value"] is not None:
            return
        if name not in params:
            params[name] = msg["fn"](*msg["args"], **msg["kwargs"]).detach()
        value = params[name].to(self.dtype) if params[name].is_floating_point() else params[name]
        weight = msg["args"][-1] if msg["args"] else None
        if "$$$" in name and isinstance(weight, torch.nn.Parameter):
            if self._weights.setdefault(name, weight) is not weight:
                raise ModelError(
                    f"Two different modules are named {name.partition('$$$')[0]!r}, so they would "
                    "share their weights. Give each its own name in pyro.module."
                )
            # pyro.module ignores the value returned to it, so lend the value to the module.
            self._lend(weight, params[name])
        if self.mode is not None:
            self.mode.dependence.mark(value, PARAMETER)
        msg["value"] = value

    def _lend(self, weight: Tensor, value: Tensor) -> None:
        with torch._C.DisableTorchFunction():
            if weight.data_ptr() != value.data_ptr():
                self.cleanup.callback(_set_data, weight, weight.data)
                weight.data = value.to(weight)


def _set_data(weight: Tensor, value: Tensor) -> None:
    with torch._C.DisableTorchFunction():
        weight.data = value


def is_owned_by_module(msg: Message) -> bool:
    """Whether a parameter lives in an `nn.Module`, so that it needs no store to persist."""
    store = pyro.get_param_store()
    if getattr(msg["fn"], "__self__", None) is not store:
        return True  # Pyro's module_local_params setting bypasses the store.
    # A PyroModule files a constrained parameter in the (otherwise empty) store before asking.
    return isinstance(msg["args"][-1], torch.nn.Parameter) or (
        len(msg["args"]) == 1 and msg["name"] in store
    )
