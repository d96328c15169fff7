"""The guide that ``guide=None`` stands for."""

from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate, chain

import torch
from pyro import poutine
from pyro.infer.autoguide import (
    AutoNormal,
    AutoNormalMessenger,
)
from torch import Tensor
from torch.distributions import constraints

from inference.program.sites import is_plate
from inference.variational.guides import combine_guides
from inference.variational.joint_normal import JointNormal, MovingJointNormal
from inference.variational.sites import (
    Site,
    Sites,
    feasible_value,
    is_point_mass,
    latents,
)
from inference.variational.supports import support_of

# Past this many numbers a full covariance takes many more steps to learn than its diagonal.
MAX_JOINT_SIZE = 64
# Further sites get a slope on each of those numbers, until there are this many slopes.
MAX_SLOPES = 2**16


def plan_automatic_guide(sites: Sites, plate: str, moving: bool) -> dict[str, list[str]]:
    """Group a model's continuous latents by the kind of normal guide that suits them.

    With ``moving``, the guide must run the model to learn the bounds of some.
    """
    continuous = {
        name: site
        for name, site in latents(sites).items()
        if not site["fn"].support.is_discrete and not is_point_mass(site["fn"])
    }
    frames = [frame for site in continuous.values() for frame in site["cond_indep_stack"]]
    sizes = {name: site["value"].numel() for name, site in continuous.items()}
    whole = [name for name, site in continuous.items() if not _is_by_row(site, plate)]
    whole.sort(key=sizes.__getitem__)
    joint = smallest_sites({name: sizes[name] for name in whole})
    slopes = sum(sizes[name] for name in joint)
    conditional = _within(whole[len(joint) :], sizes, MAX_SLOPES // slopes) if joint else []
    independent = [name for name in continuous if name not in {*joint, *conditional}]
    if (moving and independent) or not all(frame.vectorized for frame in frames):
        return {"sequential": list(continuous)}
    if moving:
        return {"moving": joint, "conditional": conditional}
    return {"joint": joint, "conditional": conditional, "independent": independent}


def resumable_plan(
    plan: dict[str, list[str]], saved: dict[str, list[str]] | None
) -> dict[str, list[str]]:
    """A resumed run keeps the guide that it began with, if that covers the same sites."""
    return saved if saved and set(chain(*saved.values())) == set(chain(*plan.values())) else plan


def _is_by_row(site: Site, plate: str) -> bool:
    return isinstance(site["mask"], Tensor) or any(
        frame.name == plate or frame.full_size not in (None, frame.size)
        for frame in site["cond_indep_stack"]
    )


def smallest_sites(sizes: dict[str, int]) -> list[str]:
    """The sites that get a full covariance. The small ones are what the others depend on."""
    return _within(sorted(sizes, key=sizes.__getitem__), sizes, MAX_JOINT_SIZE)


def _within(names: list[str], sizes: dict[str, int], limit: int) -> list[str]:
    """As many of the first names as hold ``limit`` numbers together."""
    totals = accumulate(sizes[name] for name in names)
    return [name for name, total in zip(names, totals, strict=True) if total <= limit]


def automatic_guide(model: Callable, plan: dict[str, list[str]]) -> Callable:
    """Normal guides in unconstrained space (Kucukelbir et al. 2017, ADVI), following ``plan``."""
    if "sequential" in plan:
        return AutoNormalMessenger(model, init_loc_fn=starting_value)
    conditional = plan.get("conditional", [])
    if "moving" in plan:
        return MovingJointNormal(model, starting_value, conditional)
    parts: list[Callable] = []
    if plan["joint"]:
        shown = _showing(model, {*plan["joint"], *conditional})
        parts.append(JointNormal(shown, starting_value, conditional))
    if plan["independent"]:
        shown = _showing(model, set(plan["independent"]))
        parts.append(AutoNormal(shown, init_loc_fn=starting_value))
    return combine_guides(*parts)


def _showing(model: Callable, names: set[str]) -> Callable:
    return poutine.block(
        model,
        hide_fn=lambda msg: (
            msg["type"] == "sample"
            and not (msg["name"] in names or msg["is_observed"] or is_plate(msg))
        ),
    )


def starting_value(site: Site) -> Tensor:
    """The prior mean, but at most one for a positive site, as vague priors reach far too high."""
    value, support = feasible_value(site), support_of(site["fn"])
    with suppress(NotImplementedError):
        if support is constraints.real:
            mean = site["fn"].mean.detach()
            return torch.where(mean.isfinite(), mean, value)
        if support is constraints.positive or support is constraints.nonnegative:
            mean = site["fn"].mean.detach()
            return torch.where((mean > 0) & (mean < value), mean, value)
    return value
