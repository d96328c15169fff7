"""Checks, made once, that a guide fits its model."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from pyro.distributions.util import broadcast_shape
from pyro.infer.autoguide import AutoDelta, AutoGuide, AutoGuideList, AutoNormal
from torch import Tensor

from inference.program import ModelError, check_names
from inference.program.sites import value_shape
from inference.variational.guides import covered_sites, single_guides
from inference.variational.sites import (
    Recorder,
    Site,
    Sites,
    frame_of,
    is_point_mass,
    latents,
)
from inference.variational.support_checks import check_bounds, check_support, check_true_support
from inference.variational.supports import (
    overstates_support,
)

if TYPE_CHECKING:
    from inference.variational.pair import Pair


def check_sites(pair: "Pair", prior: Sites, guide_run: Recorder) -> None:
    """Refuse guide sites that the model lacks, or whose shape, plates or support are wrong."""
    if pair.guide_runs_model:
        return
    drawn = {
        name: site
        for name, site in latents(guide_run.sites).items()
        if not site["infer"].get("is_auxiliary")
    }
    if not pair.inspection.branches:
        check_names(drawn, prior, "the guide")
    covered = {name for guide in pair.autoguides for name in covered_sites(guide)}
    check_bounds(pair, prior, drawn)
    for name in filter(prior.__contains__, drawn):
        guide_site, model_site = drawn[name], prior[name]
        if model_site["is_observed"]:
            raise ModelError(f"The guide draws {name!r}, which the model observes. Remove it.")
        _check_shape(guide_site, model_site)
        if name not in covered and "prior" not in guide_site["infer"]:
            check_true_support(
                guide_site, model_site, name in pair.bounds.moving | pair.bounds.by_row
            )
        if not overstates_support(model_site["fn"]):
            check_support(guide_site, model_site)


def check_plates(model_run: Recorder, guide_run: Recorder) -> None:
    """Refuse a latent whose prior is rescaled for a batch while its guide is not."""
    for name in filter(guide_run.sites.__contains__, latents(model_run.sites)):
        for frame in model_run.sites[name]["cond_indep_stack"]:
            other = frame_of(guide_run.sites[name], frame.name)
            if frame.full_size != frame.size and (
                other is None or other.full_size != frame.full_size
            ):
                raise ModelError(
                    f"Site {name!r} is drawn for {frame.size} of {frame.full_size} rows, but the "
                    f"guide does not draw it inside the same pyro.plate({frame.name!r}, ...), so "
                    "its entropy would be weighted wrongly. Declare that plate in the guide too."
                )


def check_splittable(guides: list[AutoGuide], plate_sizes: Mapping[str, int]) -> None:
    """Refuse an autoguide that holds all rows jointly, if the rows come in batches."""
    for guide in guides:
        if isinstance(guide, AutoNormal | AutoDelta | AutoGuideList):
            continue
        for name, site in covered_sites(guide).items():
            for frame in site["cond_indep_stack"]:
                if (frame.full_size or frame.size) > plate_sizes.get(frame.name, math.inf):
                    raise ModelError(
                        f"{type(guide).__name__} cannot draw site {name!r} for a batch of the rows "
                        f"of plate {frame.name!r}. Give that site to AutoNormal through "
                        "combine_guides or, if it is discrete, leave it out; use guide=None; or "
                        "fit without batches."
                    )


def missing_discrete(model_run: Recorder, guide_run: Recorder) -> list[str]:
    """The latents to sum out. Any other latent that the guide lacks is refused."""
    missing = {
        name: site
        for name, site in latents(model_run.sites).items()
        if name not in guide_run.sites and not is_point_mass(site["fn"])
    }
    for name, site in missing.items():
        if not site["fn"].has_enumerate_support:
            raise ModelError(
                f"The guide does not draw the latent {name!r}, and it cannot be summed out. Write "
                "a guide for it, and join that to the others with combine_guides."
            )
    return list(missing)


def masks_to_share(pair: "Pair", model_run: Recorder, guide_run: Recorder) -> list[tuple[str, str]]:
    """Pairs of a masked latent and a guide site that must take its mask.

    Otherwise the entries that the model ignores would earn entropy without bound.
    """
    shared = []
    for name, site in latents(model_run.sites).items():
        guide_site = guide_run.sites.get(name)
        if not isinstance(site["mask"], Tensor) or not guide_site or guide_site["mask"] is not None:
            continue
        holder = next(
            (guide for guide in single_guides(pair.autoguides) if name in covered_sites(guide)),
            None,
        )
        if isinstance(holder, AutoNormal):
            shared.append((name, f"{name}_unconstrained"))
        elif holder is not None and not isinstance(holder, AutoDelta):
            raise ModelError(
                f"Site {name!r} is partly masked, which {type(holder).__name__} cannot follow. "
                "Give that site to AutoNormal through combine_guides, or use guide=None."
            )
        shared.append((name, name))
    return shared


def _check_shape(guide_site: Site, model_site: Site) -> None:
    drawn, expected = tuple(guide_site["value"].shape), tuple(value_shape(model_site))
    try:
        sizes = {math.prod(shape) for shape in (drawn, expected, broadcast_shape(drawn, expected))}
    except ValueError:
        sizes = set()
    if len(sizes) != 1:
        raise ModelError(
            f"The guide draws {model_site['name']!r} with shape {drawn}, but the model expects "
            f"{expected}. A parameter with one entry a row needs pyro.param(..., event_dim=...) "
            "inside the plate; an autoguide keeps the sizes of the data that it first saw."
        )
