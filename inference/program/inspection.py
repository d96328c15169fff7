"""What a checked run shows of a model: its sites, and the repairs that it needs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.do_messenger import DoMessenger
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor

from inference.program.errors import (
    ModelError,
    UnseenSite,
)
from inference.program.finite_run import can_fill_nan, find_finite_run
from inference.program.probe import Known
from inference.program.repairs import Repairs
from inference.program.run import Program
from inference.program.scopes import PYRO_LOCK
from inference.program.sites import (
    Kind,
    Site,
)


@dataclass(frozen=True)
class Inspection:
    """What one checked run showed of a model.

    Attributes:
        sites: Every sample statement, in order.
        program: The model with its arguments, repairs and parameter values.
        free_params: Names of the `pyro.param`s that no `nn.Module` holds.
        log_probs: Each site's total log-probability at the sites' `value`s.
        unconstrained_shapes: For each continuous latent whose support has a bijection.
        random_plates: Names of the plates that draw a random subsample.
        met_nan: Whether data holding NaN is combined with latents.
        branches: Whether Python control flow depends on a latent.
        selects: Whether the model chooses among latent values, as with `torch.where`.
        bytes_per_run: Size of the intermediate tensors that depend on latents.
    """

    sites: dict[str, Site]
    program: Program
    free_params: tuple[str, ...]
    log_probs: dict[str, float]
    unconstrained_shapes: dict[str, tuple[int, ...]]
    random_plates: frozenset[str]
    met_nan: bool
    branches: bool
    selects: bool
    bytes_per_run: int

    @property
    def repairs(self) -> Repairs:
        """Call this on the model to get one that any Pyro engine scores correctly."""
        return self.program.repairs

    def names(self, *kinds: Kind) -> list[str]:
        """Names of the sites of the given kinds, in order."""
        return [name for name, site in self.sites.items() if site.kind in kinds]

    def with_all_branches(self, compute: Callable[[], Any]) -> Any:
        """Repeat `compute` until `sites` has gained every observed site that it meets."""
        while True:
            try:
                return compute()
            except UnseenSite as unseen:
                known = Known(self.program.params, unseen.values, True)
                with PYRO_LOCK:
                    found = find_finite_run(self.program, known).sites
                site = found.get(unseen.name)
                if site is None or site.kind == "latent" or site.name in self.sites:
                    raise
                self.sites[site.name] = site

    def restore_nan(self, name: str, value: Tensor) -> Tensor:
        """A deterministic site's value, with NaN wherever a missing covariate was filled in."""
        if not self.repairs.fill_nan or name not in self.sites:
            return value
        missing = self.sites[name].value.isnan()
        return torch.where(missing, math.nan, value) if value.is_floating_point() else value

    @property
    def observed_data(self) -> dict[str, Tensor]:
        """The value of each observed site that is not computed from latents."""
        observed = (self.sites[name] for name in self.names("observed"))
        return {site.name: site.value for site in observed if not site.varies}


def inspect_model(
    model: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dtype: torch.dtype | None = None,
    params: Mapping[str, Tensor] | None = None,
    values: Mapping[str, Tensor] | None = None,
    check_data: bool = True,
) -> Inspection:
    """Check a model on arguments from `prepare_arguments`, and describe its sites.

    The model normally runs once; more often if the first point tried has no finite density.
    No global state changes, the random streams included.

    Args:
        dtype: Floating dtype to compute in; torch's default if None.
        params: Values for `pyro.param`s. By default, those now in Pyro's store.
        values: Values to try for latents; any of another shape is passed over.
        check_data: False when observed values are about to be redrawn, so do not matter.

    Raises:
        ModelError: Naming the site or line at fault, and the remedy.
    """
    if not callable(model):
        raise ModelError(f"The model must be a function or module, not {type(model).__name__}.")
    with PYRO_LOCK:
        if any(isinstance(handler, ConditionMessenger | DoMessenger) for handler in _PYRO_STACK):
            raise ModelError(
                "Inference cannot run inside a `with condition(...)` block. Wrap the model "
                "instead: pyro.condition(model, data={...})."
            )
        repairs = Repairs(dtype or torch.get_default_dtype())
        program = Program(model, tuple(args), kwargs or {}, repairs)
        known = Known(params, values or {}, check_data)
        probe = find_finite_run(program, known)
        assert probe.mode is not None
        branches = bool(probe.mode.dependence.branched_on)
        fill_nan = probe.mode.met_nan and check_data and can_fill_nan(program, known, probe)
    # A branch not taken in this run may need repairs, or hide a float escape.
    operations = probe.mode.used or branches or fill_nan
    repairs = replace(
        repairs,
        values=probe.repaired_values,
        operations=operations,
        fill_nan=fill_nan,
        overwrites=probe.mode.dependence.overwrites,
        only_dtypes=not (branches or fill_nan or probe.mode.stacked),
        only_between_sites=not (fill_nan or probe.repaired_in_sites),
    )
    return Inspection(
        probe.sites,
        replace(program, repairs=repairs),
        tuple(probe.free_params),
        probe.log_probs,
        probe.unconstrained_shapes,
        frozenset(probe.random_plates),
        probe.mode.met_nan,
        branches,
        probe.mode.dependence.selects,
        probe.mode.dependence.bytes,
    )
