"""Guides made of other guides, and the one that ``guide=None`` stands for."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch
from pyro import poutine
from pyro.infer.autoguide import (
    AutoGuide,
    AutoNormal,
    AutoNormalMessenger,
)
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import constraints

from inference.program import ModelError
from inference.program.modules import owner, reachable_modules
from inference.program.sites import is_plate
from inference.variational.adapters import as_plain_guide
from inference.variational.joint_normal import JointNormal, MovingJointNormal
from inference.variational.sites import (
    Site,
    Sites,
    feasible_value,
    is_point_mass,
    latents,
    runs_model,
)
from inference.variational.supports import support_of

# Past this many numbers a full covariance takes many more steps to learn than its diagonal.
MAX_JOINT_SIZE = 64
# Further sites get a slope on each of those numbers, until there are this many slopes.
MAX_SLOPES = 2**16


class CombinedGuide(nn.Module):
    """Runs several guides in turn. Plates of one name share their rows."""

    def __init__(self, guides: tuple[Callable, ...]) -> None:
        super().__init__()
        self.combined_guides = guides
        self.parts = nn.ModuleList(part for part in map(owner, guides) if part is not None)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        with _SharedPlates() as shared:
            for guide in self.combined_guides:
                (as_plain_guide(guide) if runs_model(guide) else guide)(*args, **kwargs)
        return shared.values


def combine_guides(*guides: Callable) -> CombinedGuide:
    """One guide from several, each covering its own sites and taking the model's arguments.

    Give an autoguide its sites with ``poutine.block(model, expose=[...])``. The result is an
    ordinary Pyro guide, which returns its draws by name.
    """
    names: set[str] = set()
    for index, guide in enumerate(guides):
        if not isinstance(guide, AutoGuide):
            continue
        # An autoguide names its parameters after its class, so two of a kind would share them.
        if guide._pyro_name in names and guide.prototype_trace is None:
            guide._pyro_name += f"_{index}"
        elif guide._pyro_name in names and isinstance(getattr(guide, "loc", None), Tensor):
            raise ModelError(
                f"Two guides have already run under the name {guide._pyro_name!r} and would "
                "share parameters. Combine them before their first call."
            )
        names.add(guide._pyro_name)
    return CombinedGuide(guides)


class _SharedPlates(Messenger):
    def __init__(self) -> None:
        self.rows: dict[str, Tensor] = {}
        self.values: dict[str, Tensor] = {}

    def _pyro_sample(self, msg: Site) -> None:
        name = msg["name"]
        if is_plate(msg) and name in self.rows:
            if len(self.rows[name]) == (msg["fn"].subsample_size or len(self.rows[name])):
                msg["value"] = self.rows[name]
            msg["stop"] = True
        elif name in self.values:
            raise ModelError(f"Two of the combined guides draw {name!r}. Leave it to one of them.")

    def _pyro_post_sample(self, msg: Site) -> None:
        (self.rows if is_plate(msg) else self.values)[msg["name"]] = msg["value"]


def autoguides(guide: Callable) -> list[AutoGuide]:
    """Pyro's autoguides anywhere within ``guide``, outermost first."""
    found: Iterator[nn.Module] = (
        module for root in reachable_modules(guide, "").values() for module in root.modules()
    )
    return [module for module in dict.fromkeys(found) if isinstance(module, AutoGuide)]


def messenger_guides(guide: Callable) -> list[Any]:
    """The guides that run a model: ``guide`` itself, or those combined in it."""
    parts = getattr(guide, "combined_guides", None)
    if parts is None:
        return [poutine.messenger.unwrap(guide)] if runs_model(guide) else []
    return [messenger for part in parts for messenger in messenger_guides(part)]


def covered_sites(guide: AutoGuide) -> Sites:
    """The latents of an autoguide's model. Some autoguides keep only a few fields of each."""
    nodes = {} if guide.prototype_trace is None else guide.prototype_trace.nodes
    return {
        name: site
        for name, site in nodes.items()
        if site.get("type") == "sample" and not site.get("is_observed")
    }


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


def unit_free_parameters(guide: AutoGuide) -> list[Tensor]:
    """An autoguide's parameters that are logarithms or ratios, whatever the units of the data."""
    sites = covered_sites(guide)
    bounded = {name for name, s in sites.items() if support_of(s["fn"]) is not constraints.real}
    if isinstance(guide, JointNormal) and guide.conditional:
        located = [guide.conditional_loc] if guide.conditional <= bounded else []
        return [guide.slopes, guide.conditional_log_scale, *located]
    if not isinstance(guide, AutoNormal):
        return []
    paths = {path for n in bounded for path in (f"locs.{n}", f"scales.{n}_unconstrained")}
    return [tensor for path, tensor in guide.named_parameters() if path in paths]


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
