"""Run a guide and then its model, and keep their sample sites."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from pyro.distributions import Delta
from pyro.poutine.guide import GuideMessenger
from pyro.poutine.messenger import Messenger, unwrap
from torch import Tensor
from torch.distributions import Independent

from inference.program import ModelError
from inference.program.sites import is_plate
from inference.program.sites import unwrap as unwrap_distribution
from inference.program.transforms import bijection, unconstrained_shape

Site = Any  # a Pyro message
Sites = dict[str, Site]


class Recorder(Messenger):
    """``poutine.trace`` and ``poutine.replay`` in one handler, without building a graph."""

    def __init__(self, replayed: "Recorder | None" = None) -> None:
        self.sites: Sites = {}
        self.plates: Sites = {}
        self.replayed = replayed

    def _process_message(self, msg: Site) -> None:
        if self.replayed is None or msg["type"] != "sample" or msg["is_observed"]:
            return
        known = self.replayed.plates if is_plate(msg) else self.replayed.sites
        if (site := known.get(msg["name"])) is not None:
            msg["value"], msg["done"] = site["value"], True

    def _postprocess_message(self, msg: Site) -> None:
        if msg["type"] != "sample":
            return
        if is_plate(msg):
            self.plates[msg["name"]] = msg
        elif msg["name"] in self.sites:
            raise ModelError(f"Two sites are named {msg['name']!r}. Give each its own name.")
        else:
            self.sites[msg["name"]] = msg.copy()


class SetValues(Messenger):
    """Give latent sites and plates the values listed under their names."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        self.values = values

    def _pyro_sample(self, msg: Site) -> None:
        if not msg["is_observed"] and msg["name"] in self.values:
            msg["value"] = self.values[msg["name"]]


class Feasible(Messenger):
    """Put continuous latents at a tame point, since a draw from a vague prior may break a model.

    The values ask for gradients, which shows what is computed from them.
    """

    def _pyro_sample(self, msg: Site) -> None:
        if msg["value"] is not None or is_plate(msg) or is_point_mass(msg["fn"]):
            return
        try:
            value = feasible_value(msg)
        except NotImplementedError:  # no bijection to this support
            return
        msg["value"] = value.requires_grad_(torch.is_grad_enabled())


def feasible_value(site: Site) -> Tensor:
    """The point of a site's support that lies at zero in unconstrained space."""
    transform = bijection(site["fn"])
    fields = vars(unwrap_distribution(site["fn"])).values()
    device = next((field.device for field in fields if isinstance(field, Tensor)), None)
    shape = unconstrained_shape(transform, site["fn"].batch_shape + site["fn"].event_shape)
    return transform(torch.zeros(shape, device=device)).detach()


def record(program: Callable, args: tuple, kwargs: dict, replayed: Any = None) -> Recorder:
    with Recorder(replayed) as recorder:
        program(*args, **kwargs)
    return recorder


def split_run(both: Recorder) -> tuple[Recorder, Recorder]:
    """The model's sites and the guide's, from one run of a guide that runs the model."""
    model_run, guide_run = Recorder(), Recorder()
    model_run.plates = guide_run.plates = both.plates
    model_run.sites = {
        name: {**site, "fn": site["infer"].get("prior", site["fn"])}
        for name, site in both.sites.items()
    }
    guide_run.sites = latents(both.sites)
    return model_run, guide_run


def runs_model(guide: Callable) -> bool:
    """Whether the guide works by running the model and replacing each prior."""
    return isinstance(unwrap(guide), GuideMessenger)


def is_deterministic(site: Site) -> bool:
    return bool(site["infer"].get("_deterministic"))


def is_point_mass(distribution: Any) -> bool:
    return isinstance(base_of(distribution), Delta)


def base_of(distribution: Any) -> Any:
    while isinstance(distribution, Independent):
        distribution = distribution.base_dist
    return distribution


def latents(sites: Sites) -> Sites:
    return {name: site for name, site in sites.items() if not site["is_observed"]}


def frame_of(site: Site, plate: str) -> Any:
    """The site's frame for the named plate, or None outside it."""
    return next((frame for frame in site["cond_indep_stack"] if frame.name == plate), None)


def log_prob(site: Site) -> Tensor:
    """The site's log density for each batch entry, before masking and scaling."""
    return site["fn"].log_prob(site["value"], *site["args"], **site["kwargs"])
