"""The parameters of one model and guide, kept out of Pyro's global store."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor, nn
from torch.distributions import constraints, transform_to

from inference.program import PYRO_LOCK, ModelError
from inference.program.modules import owner, reachable_modules, renew_derived_state
from inference.variational.layer_weights import layer_weights


class Parameters(Messenger):
    """A private parameter store, plus the state of the modules that the programs use.

    As a handler it creates each ``pyro.param``: a module's own ``nn.Parameter`` is registered as
    it is, so it trains in place, and any other initial tensor is copied, so it is left alone.
    """

    def __init__(self) -> None:
        self.unconstrained: dict[str, Tensor] = {}
        self.constraints: dict[str, constraints.Constraint] = {}
        self.modules: dict[str, nn.Module] = {}
        self.owners: list[nn.Module] = []
        # Loaded values whose module has not shown itself yet: store names, and module state.
        self.unbound_names: set[str] = set()
        self.unbound_state: dict[str, Tensor] = {}
        self._kept: list[tuple[Tensor, Tensor]] = []
        self._active = False
        # Running means that an estimator keeps from step to step.
        self.baselines: dict[str, Tensor] = {}

    def watch(self, label: str, program: Callable) -> None:
        self.modules.update(reachable_modules(program, label))
        if (module := owner(program)) is not None:
            self.owners.append(module)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Make these the parameters that ``pyro.param`` sees."""
        with PYRO_LOCK:
            store = pyro.get_param_store()
            # Exchanging the tables costs far less than ``store.scope``, which copies them.
            outer = store._params, store._constraints, store._param_to_name
            store._params, store._constraints = self.unconstrained, self.constraints
            store._param_to_name = {tensor: name for name, tensor in self.unconstrained.items()}
            outermost, self._active = not self._active, True
            if outermost:
                self._exchange_kept()
            try:
                with nullcontext() if self in _PYRO_STACK else self:
                    yield
            finally:
                if outermost:
                    self._exchange_kept()
                    self._active = False
                store._params, store._constraints, store._param_to_name = outer

    def keep(self) -> None:
        """Remember today's values, so that later training of the same modules leaves them be."""
        tensors = dict.fromkeys([*self.unconstrained.values(), *self.module_state().values()])
        self._kept = [(tensor, tensor.detach().clone()) for tensor in tensors]

    def _exchange_kept(self) -> None:
        for index, (tensor, value) in enumerate(self._kept):
            self._kept[index] = tensor, tensor.data
            tensor.data = value

    def constrained(self) -> dict[str, Tensor]:
        """Copies of the ``pyro.param`` values on their natural scale."""
        with self.scope(), torch.no_grad():
            return {
                name: transform_to(self.constraints[name])(tensor).detach().clone()
                for name, tensor in self.unconstrained.items()
            }

    def trainable(self) -> list[Tensor]:
        owned = [parameter for module in self.owners for parameter in module.parameters()]
        tensors = dict.fromkeys([*self.unconstrained.values(), *owned])
        return [t for t in tensors if t.requires_grad and not nn.parameter.is_lazy(t)]

    def layer_weights(self) -> set[Tensor]:
        """The weights of ``torch.nn`` layers, which want smaller steps than other parameters."""
        return layer_weights(self.modules.values())

    def module_state(self, lazy: bool = False) -> dict[str, Tensor]:
        """The live parameters and buffers of every module, by label and path."""
        return {
            f"{label}:{path}": tensor
            for label, module in self.modules.items()
            for path, tensor in module.state_dict(keep_vars=True).items()
            if isinstance(tensor, Tensor) and (lazy or not nn.parameter.is_lazy(tensor))
        }

    def buffers(self) -> list[Tensor]:
        return list(dict.fromkeys(b for module in self.modules.values() for b in module.buffers()))

    def floating_dtype(self) -> torch.dtype | None:
        """The dtype of the parameters that exist so far."""
        tensors = [*self.unconstrained.values()]
        tensors += [tensor for module in self.modules.values() for tensor in module.parameters()]
        dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        return max(dtypes, key=lambda dtype: dtype.itemsize, default=None)

    def bind_module_state(self) -> None:
        """Copy loaded values into the module tensors that exist by now."""
        waiting = len(self.unbound_state)
        for key, tensor in self.module_state(lazy=True).items():
            if key in self.unbound_state:
                if nn.parameter.is_lazy(tensor):
                    tensor.materialize(self.unbound_state[key].shape)
                _overwrite(key, tensor, self.unbound_state.pop(key))
        if len(self.unbound_state) < waiting:
            renew_derived_state(self.modules.values())

    def _pyro_param(self, msg: Any) -> None:
        if self.unbound_state:
            self.bind_module_state()
        name, *rest = msg["args"]
        if not rest or rest[0] is None:
            store = pyro.get_param_store()
            if name not in self.unconstrained and name in store:  # filed by a PyroModule
                self.add(name, store._params[name], store._constraints[name])
            return
        initial, stored = rest[0], self.unconstrained.get(name)
        if initial is stored:
            return
        constraint = msg["kwargs"].get("constraint", constraints.real)
        is_own = isinstance(initial, nn.Parameter) and constraint is constraints.real
        if stored is None:
            tensor = initial if is_own else _unconstrain(initial, constraint)
            self.add(name, tensor, constraint)
        elif is_own and name in self.unbound_names:
            self.unbound_names.remove(name)
            _overwrite(name, initial, stored)
            self.add(name, initial, constraint)
        elif is_own and {initial, stored} <= set(self.module_state().values()):
            raise ModelError(
                f"Two different modules register the parameter {name!r}, so only one would be "
                "trained. Give each module its own name in pyro.module or PyroModule."
            )

    def add(self, name: str, tensor: Tensor, constraint: constraints.Constraint) -> None:
        self.unconstrained[name], self.constraints[name] = tensor, constraint
        # After a nested ``store.scope`` the store holds copies of our tables.
        store = pyro.get_param_store()
        store._params[name], store._constraints[name] = tensor, constraint
        store._param_to_name[tensor] = name


@torch.no_grad()
def _unconstrain(initial: Any, constraint: constraints.Constraint) -> nn.Parameter:
    value = (initial() if callable(initial) else initial).as_subclass(Tensor)
    if not value.is_floating_point():
        value = value.to(torch.get_default_dtype())
    free = transform_to(constraint).inv(value)
    return nn.Parameter(free.detach().clone(memory_format=torch.contiguous_format))


@torch.no_grad()
def _overwrite(name: str, tensor: Tensor, value: Tensor) -> None:
    if tensor.shape != value.shape:
        raise ModelError(
            f"The saved {name!r} has shape {tuple(value.shape)}, but this model or guide has "
            f"{tuple(tensor.shape)}. Build them with the sizes that were used for the fit."
        )
    tensor.copy_(value)
