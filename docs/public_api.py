"""Which names and methods are public, and their syntax trees.

Signatures and fields are read from the source, since the text of a live annotation differs
between versions of Python and torch.
"""

import ast
import functools
import inspect
import pkgutil
import sys
from collections.abc import Iterator
from typing import Any

from pyro_models import rv

PACKAGES = ("inference", "pyro_models")

# The modules whose ``__all__`` is listed, and classes that users only receive.
EXPORTING = [
    "inference",
    "pyro_models",
    "pyro_models.layers",
    "pyro_models.rv",
    "pyro_models.distributions",
    "pyro_models.bayesian_network",
    "pyro_models.bayesian_neural_network",
    "pyro_models.vae",
]
RETURNED = [
    "inference.variational.Fit",
    "inference.variational.diagnosis.Diagnosis",
    "inference.mcmc.stepwise.State",
    "inference.mcmc.stepwise.Info",
    "pyro_models.bayesian_network.weighting.Estimate",
    "pyro_models.bayesian_network.learning.posterior.Posterior",
]
# Methods without an underscore that only other modules of the packages call.
INTERNAL = {
    "inference.variational.elbo": {"loss_for"},
    "pyro_models.bayesian_network.network": {"layout"},
    "pyro_models.layers.bayesian.initializers": {"fill"},
    "pyro_models.layers.bayesian.priors": {"bijection", "posteriors", "prepare", "sites"},
    "pyro_models.layers.reversible.base": {"fills_reals", "prepare_base"},
    "pyro_models.layers.reversible.distribution": {"push"},
}


def is_ours(thing: Any) -> bool:
    return (getattr(thing, "__module__", None) or "").split(".")[0] in PACKAGES


@functools.cache
def constructors() -> set[str]:
    """The functions that ``rv`` makes, one a distribution. They share one entry."""
    made = (name for name in rv.__all__ if name not in vars(rv))
    return {f"pyro_models.rv.{name}" for name in made}


def public_objects() -> dict[Any, str]:
    """Each public class and function, with the first name under which it is exported."""
    names = [f"{m}.{name}" for m in EXPORTING for name in pkgutil.resolve_name(m).__all__]
    found: dict[Any, str] = {}
    for name in names + RETURNED:
        thing = pkgutil.resolve_name(name)
        if not inspect.ismodule(thing) and name not in constructors():
            found.setdefault(thing, name)
    return found


@functools.cache
def parsed(module: str) -> ast.Module:
    """A module's syntax, with the value in place of each default that names a number."""
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    for node in ast.walk(tree):
        if isinstance(node, ast.arguments):
            values = [vars(sys.modules[module]).get(ast.unparse(d)) for d in node.defaults]
            node.defaults = [
                ast.Constant(value) if isinstance(value, int | float) else default
                for value, default in zip(values, node.defaults, strict=True)
            ]
    return tree


def definition(thing: Any) -> Any:
    """The syntax of a class or function; of overloads, the implementation."""
    node: Any = parsed(thing.__module__)
    for name in thing.__qualname__.split("."):
        node = [child for child in node.body if getattr(child, "name", None) == name][-1]
    return node


def fields(cls: type) -> list[ast.AnnAssign]:
    """The public fields of a dataclass or a named tuple."""
    if not (hasattr(cls, "__dataclass_fields__") or hasattr(cls, "_fields")):
        return []
    declared = (node for node in definition(cls).body if isinstance(node, ast.AnnAssign))
    return [node for node in declared if not ast.unparse(node.target).startswith("_")]


def methods(cls: type) -> dict[str, ast.FunctionDef]:
    """The methods and properties that a class's own body defines, without setters."""
    return {
        node.name: node
        for node in definition(cls).body
        if isinstance(node, ast.FunctionDef)
        and not any(ast.unparse(mark).endswith(".setter") for mark in node.decorator_list)
    }


def members(cls: type, public: dict[Any, str]) -> Iterator[tuple[ast.FunctionDef, str | None]]:
    """The public methods with their docstrings, less those that a public base explains.

    An override without a docstring means what its base class says, here or in torch or Pyro.
    """
    bases = list(filter(is_ours, cls.__mro__))
    explained = {ancestor for base in bases[1:] if base in public for ancestor in base.__mro__}
    explained.update(base for base in cls.__mro__ if not is_ours(base))
    seen = set()
    for base in (base for base in bases if base not in explained):
        for name, node in methods(base).items():
            if name.startswith("_") or name in seen or name in INTERNAL.get(base.__module__, ()):
                continue
            seen.add(name)
            if not ast.get_docstring(node) and any(name in vars(other) for other in explained):
                continue
            versions = [methods(b).get(name) for b in bases if b not in explained]
            yield node, next(filter(None, map(ast.get_docstring, filter(None, versions))), None)


def undocumented() -> list[str]:
    """The public names and methods that have no docstring."""
    public = public_objects()
    missing = [name for thing, name in public.items() if not ast.get_docstring(definition(thing))]
    for cls in filter(inspect.isclass, public):
        missing += [f"{public[cls]}.{node.name}" for node, text in members(cls, public) if not text]
    return missing
