"""A model's log joint density as a plain function of its sites' values."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import pyro
import torch
from torch import Tensor

from inference.program.arguments import as_tensor, map_arguments, prepare_arguments
from inference.program.errors import ModelError, check_names
from inference.program.inspection import Inspection, inspect_model
from inference.program.run import Program, Run, is_owned_by_module
from inference.program.scopes import PYRO_LOCK
from inference.program.sites import Message, value_shape, weigh


def make_log_joint_fn(model: Callable[..., Any]) -> Callable[..., Tensor]:
    """Return `f(*args, kwargs=None, **site_values)`, the log joint density of `model`.

    Every latent needs a value, on its natural scale; no Jacobian is added. A value given for
    an observed site replaces its data. The scalar result is differentiable in the values and
    has their floating dtype. The model is checked on the first call, and again whenever its
    arguments or the shapes of the values change.

    Example:
        >>> log_joint = make_log_joint_fn(lambda: pyro.sample("z", dist.Normal(0.0, 1.0)))
        >>> log_joint(z=0.0)
        tensor(-0.9189)
    """
    checked: tuple[Any, Any, Inspection] | None = None

    def log_joint(*args: Any, kwargs: Mapping[str, Any] | None = None, **values: Any) -> Tensor:
        nonlocal checked
        dtype = _common_dtype(values)
        values = {name: _site_tensor(name, value, dtype) for name, value in values.items()}
        signature = (_identity(args, kwargs), dtype, {n: v.shape for n, v in values.items()})
        prepared = prepare_arguments(args, kwargs, dtype)
        if checked is None or checked[0] != signature:
            try:
                inspection = inspect_model(model, *prepared, dtype=dtype, values=values)
            except TypeError as error:
                error.add_note("Keywords are site values. Pass the model's own as kwargs={...}.")
                raise
            if not inspection.branches:
                check_names(values, inspection.names("latent", "observed"), "the site values")
            # Holding the arguments keeps their ids from being reused.
            checked = signature, (args, kwargs), inspection
        program = replace(checked[2].program, args=prepared[0], kwargs=prepared[1])
        with PYRO_LOCK:
            store = pyro.get_param_store()
            params = {name: store[name] for name in checked[2].free_params if name in store}
        run = _JointRun(program, values, params)
        run.run()
        return torch.stack(run.terms).sum() if run.terms else torch.zeros((), dtype=dtype)

    return log_joint


def _common_dtype(values: Mapping[str, Any]) -> torch.dtype:
    tensors = (value for value in values.values() if isinstance(value, Tensor))
    dtypes = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    return reduce(torch.promote_types, dtypes) if dtypes else torch.get_default_dtype()


def _site_tensor(name: str, value: Any, dtype: torch.dtype) -> Tensor:
    value = as_tensor(value, dtype, f"the value of {name!r}")
    if isinstance(value, Tensor):
        return value
    tensor = torch.as_tensor(value)
    return torch.as_tensor(value, dtype=dtype) if tensor.is_floating_point() else tensor


def _identity(args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> list[Any]:
    leaves = []

    def note(value: Any, label: str) -> Any:
        leaves.append((label, id(value), getattr(value, "_version", None)))
        return value

    map_arguments(note, args, kwargs)
    return leaves


class _JointRun(Run):
    def __init__(
        self, program: Program, values: Mapping[str, Tensor], params: Mapping[str, Tensor]
    ) -> None:
        super().__init__(program)
        self.values, self.params = values, params
        self.terms: list[Tensor] = []

    def _pyro_param(self, msg: Message) -> None:
        """Use parameters as they are now, so that they can be trained through the result."""
        if is_owned_by_module(msg):
            return
        if msg["name"] in self.params:
            msg["value"] = self.params[msg["name"]].to(self.dtype)
        else:
            super()._pyro_param(msg)

    def latent(self, msg: Message) -> Tensor:
        name, shape = msg["name"], tuple(value_shape(msg))
        if name not in self.values:
            raise ModelError(f"Site {name!r} is latent, so it needs a value: pass {name}=...")
        value = self.values[name]
        # Extra leading axes are independent draws, as when data is passed to an unplated site.
        extra = value.dim() - len(shape)
        if extra < 0 or value.shape[extra:] != shape:
            raise ModelError(
                f"The value given for site {name!r} has shape {tuple(value.shape)}, but the site "
                f"has shape {shape}."
            )
        if not value.is_floating_point() and not self.is_discrete(msg):
            value = value.to(self.dtype)
        msg["value"] = value
        self.terms.append(weigh(msg, self.log_prob(msg)).sum())
        return value

    def observed(self, msg: Message) -> None:
        if msg["name"] in self.values:
            self.latent(msg)
        else:
            self.terms.append(weigh(msg, self.log_prob(msg)).sum())

    def factor(self, msg: Message) -> None:
        self.terms.append(weigh(msg, msg["fn"].log_prob(msg["value"])).sum())
