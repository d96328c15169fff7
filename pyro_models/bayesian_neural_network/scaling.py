"""The means and spreads by which a network's data is standardised."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pyro_models.modules import param

# Refuse data whose rounding to the network's dtype may pass this share of its spread.
_LARGEST_ROUNDING = 0.01


class Moments(NamedTuple):
    loc: Tensor
    scale: Tensor


class Tally:
    """Running moments of each column of a table, or of all entries of a larger array."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = self.squares = self.origin = torch.zeros((), dtype=torch.float64)

    def add(self, batch: Tensor) -> None:
        columns = batch.double() if batch.dim() == 2 else batch.double().flatten()
        if not self.count:
            self.origin = columns[0].clone()  # about it, a constant column has no spread at all
        variance, mean = torch.var_mean(columns - self.origin, 0, correction=0)
        shift, share = mean - self.mean, len(columns) / (self.count + len(columns))
        self.squares = self.squares + len(columns) * variance + self.count * share * shift**2
        self.mean = self.mean + share * shift
        self.count += len(columns)


class Scaling(nn.Module):
    """Holds nothing until :meth:`measure` or a saved file gives it a shape and values.

    Its tensors are frozen parameters rather than buffers, so that they travel in results: a
    posterior is always read with the scaling under which it was made, or with none.
    ``moments`` may never get a shape, which would break loops over ``parameters()``, so it is not
    registered; the last three methods cast, save and load it.
    """

    moments: Any

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.active = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.forget()

    def current(self) -> Moments | None:
        """The moments in force for this run, if there are any."""
        if not self.declare("active"):
            return None
        return Moments(*self.declare("moments"))

    def declare(self, attribute: str) -> Tensor:
        """Show Pyro one of the tensors, and return the value and dtype that the run gives it."""
        return param(f"{self.name}.{attribute}", getattr(self, attribute))

    def as_params(self) -> dict[str, Tensor]:
        """What a result made now would carry."""
        attributes = ("active", "moments") if self.active else ("active",)
        return {f"{self.name}.{name}": getattr(self, name) for name in attributes}

    def measure(self, tally: Tally) -> Tensor:
        """The tallied means and spreads, if the network's dtype can resolve them."""
        varies = tally.squares > 0
        loc = tally.origin + tally.mean
        scale = (tally.squares / tally.count).sqrt().where(varies, 1.0)
        coarse = varies & (
            loc.abs() * torch.finfo(self.active.dtype).eps > _LARGEST_ROUNDING * scale
        )
        if coarse.any():
            column = int(coarse.flatten().nonzero()[0])
            raise ValueError(
                f"Column {column} of {self.name} has mean {loc.flatten()[column]:g} and spread "
                f"{scale.flatten()[column]:g}, which {self.active.dtype} cannot resolve. Subtract "
                "a constant from it, or call .double() on the model."
            )
        return torch.stack([loc, scale])

    @torch.no_grad()
    def adopt(self, moments: Tensor) -> None:
        """Standardise by what :meth:`measure` returned."""
        if nn.parameter.is_lazy(self.moments):
            self.moments.materialize(moments.shape)
        self.moments.copy_(moments)
        self.active.fill_(1)

    @torch.no_grad()
    def forget(self) -> None:
        """Leave the data as it is."""
        self.active.zero_()
        vars(self)["moments"] = nn.UninitializedParameter(requires_grad=False)
        self.moments.data = self.moments.data.to(self.active)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Scaling":
        self.moments.data = fn(self.moments.data)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars:  # inference.load fills it through this reference
            destination[f"{prefix}moments"] = self.moments
        elif not nn.parameter.is_lazy(self.moments):
            destination[f"{prefix}moments"] = self.moments.detach()

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if (saved := state_dict.pop(f"{prefix}moments", None)) is not None:
            self.adopt(saved)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
