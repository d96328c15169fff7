"""What the bounds of each latent are computed from, and so whether they can change in a fit."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from inference.program import Inspection, seeded
from inference.program.arguments import map_arguments
from inference.program.dependence import LATENT
from inference.program.repair_mode import RepairMode
from inference.program.run import Run
from inference.program.sites import is_plate
from inference.variational.sites import Site, Sites, feasible_value
from inference.variational.supports import confined, has_moving_support, has_own_bounds

# Sources of a bound, besides those of ``inference.program.dependence``.
ARGUMENT, BRANCH = 2**10, 2**11


@dataclass(frozen=True)
class BoundSources:
    """Which latents have bounds that are not constants.

    Attributes:
        flags: For each latent with bounds of its own, what they are computed from.
        moving: The latents whose bounds follow other latents or parameters.
        by_row: Those whose bounds differ from one batch of rows to the next.
    """

    flags: dict[str, int]
    moving: set[str]
    by_row: set[str]

    def can_change(self, arguments_vary: bool) -> bool:
        changing = BRANCH | (ARGUMENT if arguments_vary else 0)
        return bool(self.moving or self.by_row) or any(
            flags & changing for flags in self.flags.values()
        )


def study_bounds(inspection: Inspection, prior: Sites) -> BoundSources:
    """``prior`` holds the latents of a run whose values ask for gradients."""
    prior = {name: {**site, "fn": confined(site["fn"])} for name, site in prior.items()}
    bounded = {name: site for name, site in prior.items() if has_own_bounds(site["fn"])}
    flags = _trace_sources(inspection) if bounded else {}
    moving = {
        name
        for name, site in bounded.items()
        if flags.get(name, 0) & LATENT or has_moving_support(site)
    }
    by_row = {
        name
        for name, site in bounded.items()
        if flags.get(name, 0) & ARGUMENT
        and any(f.full_size not in (None, f.size) for f in site["cond_indep_stack"])
    }
    return BoundSources(flags, moving, by_row)


def _trace_sources(inspection: Inspection) -> dict[str, int]:
    """For each latent with bounds of its own, the flags of what they are computed from."""
    run = _SourcesRun(inspection)
    with seeded(0), torch.no_grad():
        map_arguments(run.mark_argument, run.program.args, run.program.kwargs)
        run.run()
    return run.sources


class _SourcesRun(Run):
    """Gradients alone would miss comparisons, discrete latents and data."""

    validate = False
    mode: RepairMode

    def __init__(self, inspection: Inspection) -> None:
        super().__init__(inspection.program)
        self.mode, self.skips_mode = RepairMode(self.dtype, inspection.repairs.fill_nan), False
        self.sites = inspection.sites
        self.sources: dict[str, int] = {}

    def mark_argument(self, value: Any, _label: str = "") -> Any:
        if isinstance(value, Tensor) and value.layout is torch.strided:
            self.mode.dependence.mark(value, ARGUMENT)
        return value

    def _pyro_post_sample(self, msg: Site) -> None:
        if is_plate(msg):
            self.mark_argument(msg["value"])

    def latent(self, msg: Site) -> Tensor:
        prior, dependence = confined(msg["fn"]), self.mode.dependence
        with suppress(NotImplementedError):  # no bijection to this support
            if has_own_bounds(prior):
                sources = dependence.of(feasible_value(msg)) & (LATENT | ARGUMENT)
                self.sources[msg["name"]] = sources | (BRANCH if dependence.branched_on else 0)
        known = self.sites.get(msg["name"])
        return msg["fn"].sample() if known is None else known.value.clone()
