"""Find the ``nn.Module`` objects behind a model or guide."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from pyro.infer.autoguide import AutoContinuous
from pyro.poutine.messenger import unwrap
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from inference.variational.joint_normal import JointNormal

_CONTAINERS = ("torch.nn.modules.module", "torch.nn.modules.container", "torch.nn.modules.lazy")


def owner(program: Any) -> nn.Module | None:
    """The module that ``program`` is, or is a method of, looking through handlers and partials."""
    program = _innermost(program)
    candidate = getattr(program, "__self__", program)
    return candidate if isinstance(candidate, nn.Module) else None


def reachable_modules(program: Any, label: str) -> dict[str, nn.Module]:
    """The program's owner and the modules it names, under labels that are stable across runs."""
    return dict(_walk(program, label, set()))


def layer_weights(modules: Iterable[nn.Module]) -> set[Tensor]:
    """The parameters of the ``torch.nn`` layers, and their subclasses, within ``modules``.

    The biases of an autoguide's flow are left out: they are its locations and scales. So is all of
    a ``JointNormal``, which has steps of its own.
    """
    parts = [module for root in modules for module in root.modules()]
    flows = (module for module in parts if isinstance(module, AutoContinuous))
    biases: set[Tensor] = {
        parameter for flow in flows for parameter in flow.parameters() if parameter.dim() < 2
    }
    weights: set[Tensor] = {
        parameter
        for module in parts
        if any(
            base.__module__.startswith("torch.nn.modules") and base.__module__ not in _CONTAINERS
            for base in type(module).__mro__
        )
        for parameter in module.parameters(recurse=False)
    }
    normals = (module for module in parts if isinstance(module, JointNormal))
    return weights - biases - {weight for normal in normals for weight in normal.flow_weights()}


def renew_derived_state(modules: Iterable[nn.Module]) -> None:
    """Run the hooks that follow ``load_state_dict``, after state was set in another way."""
    for part in (part for module in modules for part in module.modules()):
        for hook in part._load_state_dict_post_hooks.values():
            hook(part, _IncompatibleKeys([], []))


def _innermost(program: Any) -> Any:
    program = unwrap(program)
    return _innermost(program.func) if isinstance(program, functools.partial) else program


def _walk(program: Any, label: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    program = _innermost(program)
    if id(program) in seen:
        return
    seen.add(id(program))
    if (module := owner(program)) is not None:
        yield label, module
        parts = vars(module).get("combined_guides", ())
        named = {str(index): part for index, part in enumerate(parts)}
    elif inspect.isfunction(program):
        variables = inspect.getclosurevars(program)
        named = {
            name: value
            for name, value in {**variables.globals, **variables.nonlocals}.items()
            if isinstance(value, nn.Module)
            or (inspect.isfunction(value) and value.__module__ == program.__module__)
        }
    else:
        attributes = getattr(getattr(program, "__self__", program), "__dict__", {})
        named = {name: value for name, value in attributes.items() if isinstance(value, nn.Module)}
    for name in sorted(named):
        yield from _walk(named[name], f"{label}/{name}", seen)
