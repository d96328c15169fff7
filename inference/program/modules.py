"""Find the ``nn.Module`` objects behind a model or guide."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from pyro.poutine.messenger import unwrap
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys


def owner(program: Any) -> nn.Module | None:
    """The module that ``program`` is, or is a method of, looking through handlers and partials."""
    program = _innermost(program)
    candidate = getattr(program, "__self__", program)
    return candidate if isinstance(candidate, nn.Module) else None


def reachable_modules(program: Any, label: str) -> dict[str, nn.Module]:
    """The program's owner and the modules it names, under labels that are stable across runs."""
    return dict(_walk(program, label, set()))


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
