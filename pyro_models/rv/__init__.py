"""Random variables: ``rv.Normal``, ``rv.Gamma`` and one for every other Pyro distribution."""

from collections.abc import Callable
from inspect import isabstract
from typing import Any

import pyro.distributions

from pyro_models import distributions
from pyro_models.rv.handlers import Tape, condition, tape
from pyro_models.rv.random_variable import RandomVariable
from pyro_models.rv.sites import constructor, random_variable

__all__ = ["RandomVariable", "Tape", "condition", "random_variable", "tape"]

_BASES = ("Distribution", "TorchDistribution", "ExponentialFamily")
_CONSTRUCTORS = {
    name: constructor(member)
    for module in (pyro.distributions, distributions)  # the corrected ones come last and win
    for name, member in vars(module).items()
    if isinstance(member, type)
    and issubclass(member, pyro.distributions.Distribution)
    and not isabstract(member)
    and name not in _BASES
}
__all__ += sorted(_CONSTRUCTORS)


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in _CONSTRUCTORS:
        raise AttributeError(f"module 'pyro_models.rv' has no attribute {name!r}")
    return _CONSTRUCTORS[name]


def __dir__() -> list[str]:
    return __all__
