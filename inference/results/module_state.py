"""The weights and buffers that a model's modules had when a result was drawn."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from inference.program import Inspection, ModelError
from inference.program.modules import reachable_modules, renew_derived_state

State = Mapping[str, Tensor]  # by "<module's label>:<path within it>"


def capture(model: Callable, inspection: Inspection, registered: Collection[Tensor]) -> State:
    """Copies of the state that no ``pyro.param`` holds. Buffers of the data's rows are left out."""
    observed = (inspection.sites[name] for name in inspection.names("observed"))
    rows = {n for s in observed for n in (*s.shape[:1], *(p.full_size for p in s.plates))}
    held, state = {tensor.data_ptr() for tensor in registered}, {}
    for label, module in reachable_modules(model, "model").items():
        for path, tensor in _tensors(module).items():
            holder = module.get_submodule(path.rpartition(".")[0])
            is_learned = isinstance(tensor, nn.Parameter) or hasattr(holder, "running_mean")
            if tensor.data_ptr() not in held and (is_learned or rows.isdisjoint(tensor.shape[:1])):
                dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
                state[f"{label}:{path}"] = tensor.detach().to(dtype, copy=True)
    return state


@contextmanager
def lent(state: State, model: Callable) -> Iterator[None]:
    """Within it, the model's modules have ``state``."""
    modules = reachable_modules(model, "model") if state else {}
    changes = {
        tensor: value.to(tensor)
        for tensor, value in _matches(state, modules)
        if not torch.equal(tensor, value.to(tensor))
    }
    before = {tensor: tensor.data for tensor in changes}

    def assign(values: Mapping[Tensor, Tensor]) -> None:
        for tensor, value in values.items():
            tensor.data = value
        if values:
            renew_derived_state(modules.values())

    try:
        assign(changes)
        yield
    finally:
        assign(before)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    saved = module.state_dict(keep_vars=True)
    return {
        path: tensor
        for path, tensor in (*module.named_parameters(), *module.named_buffers())
        if path in saved and not nn.parameter.is_lazy(tensor) and tensor.layout is torch.strided
    }


def _matches(state: State, modules: Mapping[str, nn.Module]) -> Iterator[tuple[Tensor, Tensor]]:
    """Live tensors with their stored values. A wrapper or a new variable name changes a label."""
    stored: dict[str, dict[str, Tensor]] = {}
    for key, value in state.items():
        label, _, path = key.partition(":")
        stored.setdefault(label, {})[path] = value
    live = {label: _tensors(module) for label, module in modules.items()}
    for label, values in stored.items():
        alike = [other for other, tensors in live.items() if values.keys() <= tensors.keys()]
        named = [other for other in alike if other.split("/")[-1] == label.split("/")[-1]]
        renamed = [
            other
            for other in alike
            if other not in stored and all(live[other][p].shape == values[p].shape for p in values)
        ]
        found = [label] if label in alike else named or renamed
        if len({modules[other] for other in found}) > 1:
            raise ModelError(
                f"The result holds the state of the module {label!r}, which could be any of "
                f"{found}. Give the modules the names that they had in the fit."
            )
        for path, value in values.items() if found else ():
            tensor = live[found[0]][path]
            if tensor.shape == value.shape:
                yield tensor, value
            elif isinstance(tensor, nn.Parameter):
                raise ModelError(
                    f"The result's {label}:{path} has shape {tuple(value.shape)}, but the model's "
                    f"has {tuple(tensor.shape)}. Build it with the sizes that were fitted."
                )
