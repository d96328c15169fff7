"""Guides made of other guides, and how to look inside them."""

from collections.abc import Callable, Iterator
from typing import Any

from pyro import poutine
from pyro.infer.autoguide import (
    AutoGuide,
    AutoGuideList,
    AutoNormal,
)
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import constraints

from inference.program import ModelError
from inference.program.modules import owner, reachable_modules
from inference.program.sites import is_plate
from inference.variational.adapters import as_plain_guide
from inference.variational.joint_normal import JointNormal
from inference.variational.sites import (
    Site,
    Sites,
    runs_model,
)
from inference.variational.supports import support_of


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


def single_guides(guides: list[AutoGuide]) -> list[AutoGuide]:
    """Those that draw sites themselves, as a list of guides does not."""
    return [guide for guide in guides if not isinstance(guide, AutoGuideList)]
