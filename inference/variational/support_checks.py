"""Checks, made once, that a guide draws only where the prior lies."""

import math
from typing import TYPE_CHECKING

import torch
from pyro.infer.autoguide import AutoGuide
from torch.distributions import TransformedDistribution, constraints

from inference.program import ModelError
from inference.program.constraints import bounds
from inference.program.dependence import DISCRETE
from inference.variational.guides import covered_sites, single_guides
from inference.variational.joint_normal import follows_bounds
from inference.variational.sites import (
    Site,
    Sites,
    base_of,
    is_point_mass,
    runs_model,
)
from inference.variational.structure import check_same_bounds
from inference.variational.supports import (
    has_moving_support,
    overstates_support,
    support_of,
    true_support,
)

if TYPE_CHECKING:
    from inference.variational.pair import Pair


def fixed_sites(guides: list[AutoGuide]) -> Sites:
    """The priors whose supports the autoguides took from their first run, once and for all."""
    fixed = (guide for guide in single_guides(guides) if not follows_bounds(guide))
    return {name: site for guide in fixed for name, site in covered_sites(guide).items()}


def check_bounds(pair: "Pair", prior: Sites, drawn: Sites) -> None:
    """Refuse bounds that an autoguide would not follow."""
    fixed = fixed_sites(pair.autoguides)
    following = {name for name, site in drawn.items() if "prior" in site["infer"]}
    # As one of several, a guide cannot see the others' draws.
    blind = set() if runs_model(pair.given_guide) else set(following)
    for guide in filter(follows_bounds, pair.autoguides):
        following |= (own := covered_sites(guide).keys())
        blind |= set() if drawn.keys() <= own else own
    remedy = "Use guide=None, or AutoNormalMessenger for the whole model."
    if pair.automatic_plan is not None:  # only one from a file can fail to follow
        remedy = "The saved guide holds them fixed: fit again, without its checkpoint."
    for name in filter({*fixed, *following}.__contains__, prior):
        if pair.bounds.flags.get(name, 0) & DISCRETE:
            raise ModelError(
                f"The bounds of site {name!r} depend on a discrete latent, which an autoguide "
                "cannot follow. Sample it between fixed bounds, and shift or scale the draw."
            )
        if (name in fixed or name in blind) and name in pair.bounds.moving:
            raise ModelError(
                f"The bounds of site {name!r} depend on other latents or parameters, but the "
                f"autoguide would not follow them. {remedy}"
            )
        if name in fixed and name in pair.bounds.by_row:
            raise ModelError(
                f"The bounds of site {name!r} differ from row to row, but the autoguide would keep "
                f"those of its first batch. {remedy}"
            )
        if name in fixed and pair.true_supports and overstates_support(fixed[name]["fn"]):
            raise ModelError(
                f"Torch declares too wide a support for site {name!r}, and the guide has already "
                "run with it. Pass a guide that has not been called yet."
            )
        if name in pair.fixed_bounds:
            check_same_bounds(name, prior[name]["fn"], pair.fixed_bounds[name])


def check_true_support(guide_site: Site, model_site: Site, moves: bool) -> None:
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


def check_support(guide_site: Site, model_site: Site) -> None:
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
