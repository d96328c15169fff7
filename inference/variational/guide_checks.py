"""Checks, made once, that a guide fits its model."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from pyro.distributions.util import broadcast_shape
from pyro.infer.autoguide import AutoDelta, AutoGuide, AutoGuideList, AutoNormal
from torch import Tensor
from torch.distributions import TransformedDistribution, constraints

from inference.program import ModelError, check_names
from inference.program.dependence import DISCRETE
from inference.program.sites import value_shape
from inference.variational.guides import covered_sites
from inference.variational.joint_normal import follows_bounds
from inference.variational.sites import (
    Recorder,
    Site,
    Sites,
    base_of,
    frame_of,
    is_point_mass,
    latents,
    runs_model,
)
from inference.variational.structure import check_same_bounds
from inference.variational.supports import (
    bounds,
    has_moving_support,
    overstates_support,
    support_of,
    true_support,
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
    _check_bounds(pair, prior, drawn)
    for name in filter(prior.__contains__, drawn):
        guide_site, model_site = drawn[name], prior[name]
        if model_site["is_observed"]:
            raise ModelError(f"The guide draws {name!r}, which the model observes. Remove it.")
        _check_shape(guide_site, model_site)
        if name not in covered and "prior" not in guide_site["infer"]:
            _check_true_support(guide_site, model_site, name in pair.moving | pair.bounded_by_row)
        if not overstates_support(model_site["fn"]):
            _check_support(guide_site, model_site)


def fixed_sites(guides: list[AutoGuide]) -> Sites:
    """The priors whose supports the autoguides took from their first run, once and for all."""
    fixed = (guide for guide in _parts(guides) if not follows_bounds(guide))
    return {name: site for guide in fixed for name, site in covered_sites(guide).items()}


def _check_bounds(pair: "Pair", prior: Sites, drawn: Sites) -> None:
    """Refuse bounds that an autoguide would not follow."""
    fixed = fixed_sites(pair.autoguides)
    following = {name for name, site in drawn.items() if "prior" in site["infer"]}
    # As one of several, a guide cannot see the others' draws.
    blind = set() if runs_model(pair.given_guide) else set(following)
    for guide in filter(follows_bounds, pair.autoguides):
        following |= (own := covered_sites(guide).keys())
        blind |= set() if drawn.keys() <= own else own
    for name in filter({*fixed, *following}.__contains__, prior):
        if pair.bound_sources.get(name, 0) & DISCRETE:
            raise ModelError(
                f"The bounds of site {name!r} depend on a discrete latent, which an autoguide "
                "cannot follow. Sample it between fixed bounds, and shift or scale the draw."
            )
        if (name in fixed or name in blind) and name in pair.moving:
            raise ModelError(
                f"The bounds of site {name!r} depend on other latents or parameters, but the "
                "autoguide would not follow them. Use guide=None, or AutoNormalMessenger for the "
                "whole model."
            )
        if name in fixed and name in pair.bounded_by_row:
            raise ModelError(
                f"The bounds of site {name!r} differ from row to row, but the autoguide would keep "
                "those of its first batch. Use guide=None or AutoNormalMessenger."
            )
        if name in fixed and pair.true_supports and overstates_support(fixed[name]["fn"]):
            raise ModelError(
                f"Torch declares too wide a support for site {name!r}, and the guide has already "
                "run with it. Pass a guide that has not been called yet."
            )
        if name in pair.fixed_bounds:
            check_same_bounds(name, prior[name]["fn"], pair.fixed_bounds[name])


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
            (guide for guide in _parts(pair.autoguides) if name in covered_sites(guide)), None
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


def _parts(guides: list[AutoGuide]) -> list[AutoGuide]:
    return [guide for guide in guides if not isinstance(guide, AutoGuideList)]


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


def _check_true_support(guide_site: Site, model_site: Site, moves: bool) -> None:
    """Outside a support that torch overstates, the prior's formula goes on giving numbers."""
    posterior, prior = guide_site["fn"], model_site["fn"]
    if is_point_mass(posterior) or not overstates_support(prior):
        return
    try:
        (low, high), (lowest, highest) = (bounds(true_support(fn)) for fn in (posterior, prior))
    except NotImplementedError:  # no bijection to one of the supports
        return
    if moves:  # the two were drawn at different points, so only an open end shows a fault
        low, high = low.where(low.isinf(), math.inf), high.where(high.isinf(), -math.inf)
    if (
        (low < lowest - 1e-5 * (1 + lowest.abs())) | (high > highest + 1e-5 * (1 + highest.abs()))
    ).any():
        raise ModelError(
            f"The guide's {type(base_of(posterior)).__name__} can give {model_site['name']!r} "
            f"values outside ({lowest.min():.4g}, {highest.max():.4g}), where its prior lies, so "
            "the ELBO would be no bound. Transform the guide into that range, or use guide=None."
        )


def _check_support(guide_site: Site, model_site: Site) -> None:
    posterior, prior = base_of(guide_site["fn"]), model_site["fn"]
    # These report a wider support than they have.
    if is_point_mass(posterior) or isinstance(posterior, TransformedDistribution):
        return
    inner, outer = support_of(posterior), support_of(prior)
    if constraints.is_dependent(inner) or constraints.is_dependent(outer):
        return
    too_wide = outer.is_discrete and not inner.is_discrete
    if inner is constraints.real or not has_moving_support(model_site):
        low, high, lowest, highest = map(torch.as_tensor, (*bounds(inner), *bounds(outer)))
        too_wide |= bool((low < lowest).any() or (high > highest).any())
    if too_wide or (inner is constraints.real and outer.event_dim > 0):
        raise ModelError(
            f"The guide's {type(posterior).__name__} can give {model_site['name']!r} values that "
            f"the model's {type(base_of(prior)).__name__} rules out, so the ELBO is minus "
            f"infinity. Use a guide with support {outer}."
        )
