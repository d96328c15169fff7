"""Lets Pyro enumerate a network that has more variables than a tensor has axes.

A table involves one family, so only variables that share a family need different axes: a colouring
of the moral graph. Each site names those variables as its Markov scope, which is the means by which
``pyro.markov`` reuses axes, so Pyro's own engines understand it.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pyro.poutine.markov_messenger import MarkovMessenger
from pyro.poutine.runtime import _ENUM_ALLOCATOR, _PYRO_STACK
from torch import Tensor

from pyro_models.bayesian_network.variables import NetworkError

_UNSHARED_AXES = 12
_TORCH_AXES = 64


class Axes:
    """The enumeration axes of one run of a network, whose ``parents`` are given by variable."""

    def __init__(self, parents: Mapping[str, Sequence[str]]) -> None:
        self.parents = parents
        self.first = getattr(_ENUM_ALLOCATOR, "next_available_dim", -1)
        crowded = len(parents) - self.first > _UNSHARED_AXES
        # Inside the user's own pyro.markov, its scopes hold.
        self.shares = crowded and not any(isinstance(h, MarkovMessenger) for h in _PYRO_STACK)
        self.sites: dict[str, str] = {}
        self.ids: dict[str, int] = {}
        self.partners: dict[str, list[str]] = {name: [] for name in parents}
        for family in parents.values() if self.shares else ():
            for name in family:
                self.partners[name] += family

    def infer(self, name: str) -> Any:
        """The ``infer`` settings for the next site of the variable ``name``."""
        self._next_id = getattr(_ENUM_ALLOCATOR, "next_available_id", 0)
        if not self.shares:
            return {}
        # Of two sites in scope with the same axis, Pyro takes the later: that must be the parent.
        parents = self.parents[name]
        near = [*(other for other in self.partners[name] if other not in parents), *parents]
        scope = Counter({self.sites[other]: 1 for other in near if other in self.sites})
        return {"_markov_scope": scope, "_markov_depth": 1, "expand": False}

    def note(self, name: str, site: str, value: Tensor) -> None:
        """Record whether the site that followed ``infer`` was given a shared axis."""
        allocated = getattr(_ENUM_ALLOCATOR, "next_available_id", 0) > self._next_id
        if self.shares and allocated and -value.dim() <= self.first:
            self.sites[name], self.ids[name] = site, self._next_id

    def values(self, values: dict[str, Tensor]) -> Mapping[str, Tensor]:
        """The values in a form that the rest of a model can combine."""
        return _SharingValues(values, self.ids) if self.ids else values


class _SharingValues(Mapping[str, Tensor]):
    """Moves a value to an axis of its own when it is first read."""

    def __init__(self, values: dict[str, Tensor], ids: dict[str, int]) -> None:
        self._values, self._ids = values, ids

    def __getitem__(self, name: str) -> Tensor:
        value = self._values[name]
        if name in self._ids:
            dim = _ENUM_ALLOCATOR.next_available_dim
            if -dim >= _TORCH_AXES:
                raise NetworkError(
                    f"No tensor axis is left for {name!r}. While a network is enumerated, each "
                    "value that the model reads takes one, so read only those that it needs."
                )
            _ENUM_ALLOCATOR.dim_to_id[dim] = self._ids.pop(name)
            _ENUM_ALLOCATOR.next_available_dim -= 1
            plates = list(value.shape[1:])
            while plates and plates[0] == 1:
                del plates[0]
            value = value.reshape(len(value), *[1] * (-1 - dim - len(plates)), *plates)
            self._values[name] = value
        return value

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
