"""What the ready models need of an ``nn.Module`` that runs inside Pyro programs."""

import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from pyro.params import param_with_module_name
from pyro.poutine.runtime import am_i_wrapped, effectful
from torch import Tensor, nn

from inference.program import evaluation_mode, seeded
from inference.variational import Fit


@effectful(type="param")
def _param_statement(label: str, parameter: nn.Parameter, **_: Any) -> Tensor:
    # Pyro's optimisers reach the parameter through this attribute. It goes on a view, because a
    # weak reference on the parameter itself would stop the module from being pickled.
    value: Any = parameter.view_as(parameter)
    value.unconstrained = weakref.ref(parameter)
    return value


def param(name: str, parameter: nn.Parameter, event_dim: int | None = None) -> Tensor:
    """``pyro.param`` for a parameter that its module owns.

    Every handler sees the statement, but the global store does not, so two models with the same
    parameter names never share or overwrite values.
    """
    return _param_statement(name, parameter, event_dim=event_dim, name=name)


def register_parameters(module: nn.Module, name: str, exclude: Collection[str] = ()) -> None:
    """Show Pyro the trainable parameters of ``module``, but not of the children in ``exclude``."""
    if not am_i_wrapped():
        return
    for path, parameter in module.named_parameters(remove_duplicate=False):
        trainable = parameter.requires_grad and not nn.parameter.is_lazy(parameter)
        if trainable and path.partition(".")[0] not in exclude:
            register_parameter(parameter, name, path)


def register_parameter(parameter: nn.Parameter, module_name: str, path: str) -> None:
    """Name it as ``pyro.module`` would, so that predictions lend it the value in their result."""
    param(param_with_module_name(module_name, path), parameter)


@contextmanager
def evaluating(module: nn.Module, seed: int | None = None, posterior: Any = None) -> Iterator[None]:
    """Run in eval mode without gradients. A ``seed`` leaves the caller's random state alone.

    A ``posterior`` that is a fit brings back its own weights, whatever was trained since.
    """
    as_fitted = posterior.scope if isinstance(posterior, Fit) else nullcontext
    with torch.no_grad(), evaluation_mode(module), seeded(seed), as_fitted():
        yield


def fingerprint(module: nn.Module) -> list[float]:
    """A few numbers that change when the module is trained or loaded."""
    return [weight.detach().cpu().double().sum().item() for weight in module.parameters()]
