"""Refuse a model whose latents, or their bounds, differ from those that its guide was built on."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from pyro.poutine.messenger import Messenger

from inference.program import ModelError
from inference.program.sites import is_plate
from inference.variational.sites import Recorder, Site, is_point_mass, latents
from inference.variational.supports import confined, same_bounds, summarise_bounds

Bounds = Mapping[str, list[float]]


def check_same_latents(model_run: Recorder, guide_run: Recorder, summed: Collection[str]) -> None:
    """A draw that only one of the programs scores would earn, or be spared, its entropy."""
    for name, site in latents(guide_run.sites).items():
        if name not in model_run.sites and not site["infer"].get("is_auxiliary"):
            raise _in_some_runs(name)
    for name, site in latents(model_run.sites).items():
        if not (name in guide_run.sites or name in summed or is_point_mass(site["fn"])):
            raise _in_some_runs(name)


def check_same_bounds(name: str, prior: Any, expected: list[float]) -> None:
    found = summarise_bounds(confined(prior))
    if not same_bounds(found, expected):
        raise ModelError(
            f"The bounds of site {name!r} are now ({found[0]:.6g}, {found[-1]:.6g}), but the guide "
            f"was built for ({expected[0]:.6g}, {expected[-1]:.6g}) and does not follow them. Pass "
            "the arguments that it was built on, make a new guide, or use AutoNormalMessenger."
        )


def held_to(model: Callable, drawn: Collection[str], closed: bool, bounds: Bounds) -> Callable:
    """The model, checked at each run against what its autoguides always draw.

    Args:
        drawn: The latents that must occur.
        closed: Whether no other continuous latent may.
        bounds: What ``summarise_bounds`` must give, by site.
    """

    def held(*args: Any, **kwargs: Any) -> Any:
        with _Watch(drawn, closed, bounds) as watch:
            result = model(*args, **kwargs)
        for name in drawn:
            if name not in watch.seen:
                raise _in_some_runs(name)
        return result

    return held


class _Watch(Messenger):
    def __init__(self, drawn: Collection[str], closed: bool, bounds: Bounds) -> None:
        self.drawn, self.closed, self.bounds = drawn, closed, bounds
        self.seen: set[str] = set()

    def _pyro_sample(self, msg: Site) -> None:
        if msg["is_observed"] or is_plate(msg):
            return
        name, prior = msg["name"], msg["fn"]
        self.seen.add(name)
        if name in self.bounds:
            check_same_bounds(name, prior, self.bounds[name])
        needs_guide = not (prior.has_enumerate_support or is_point_mass(prior))
        if self.closed and needs_guide and name not in self.drawn:
            raise _in_some_runs(name)


def _in_some_runs(name: str) -> ModelError:
    return ModelError(
        f"The latent {name!r} exists in some runs only, and the guide does not take the same "
        "branch as the model. Sample it before the branch, or give the guide that branch too."
    )
