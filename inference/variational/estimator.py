"""An unbiased estimate of the ELBO and of its gradient from one draw of the guide."""

from typing import Any, NamedTuple

import torch
from pyro.distributions import MaskedDistribution
from torch import Tensor
from torch.distributions import kl_divergence

from inference.program.sites import masked
from inference.variational.sites import (
    Site,
    Sites,
    base_of,
    is_deterministic,
    is_point_mass,
    log_prob,
)

BASELINE_DECAY = 0.9


class Term(NamedTuple):
    """One site's part of the ELBO: ``sign * scale * values``, one value a batch entry."""

    site: Site
    values: Tensor
    sign: int
    # Position in the guide of the last draw that the term can depend on.
    last_draw: int

    def total(self) -> Tensor:
        scale = self.site["scale"]
        if isinstance(scale, Tensor):
            return (self.values * scale).sum() * self.sign
        weight = scale * self.sign
        return self.values.sum() if weight == 1 else self.values.sum() * weight


class Estimator:
    """ELBO = E_q[log p(x, z) - log q(z)], with the best valid treatment of each site.

    A site's KL(q(z | .) || p(z | .)) is analytic if torch has the formula and the prior's parents
    cannot depend on z under the guide. That holds if the guide draws them all before z, or if it
    never reads z. A site without ``rsample`` gets the score-function gradient, weighted only by
    the later terms of its own plate entry, less a running mean (Ranganath et al. 2014, "Black box
    variational inference"; Schulman et al. 2015, "Gradient estimation using stochastic
    computation graphs").
    """

    def __init__(
        self, guide_order: tuple[str, ...], unread: frozenset[str], baselines: dict[str, Tensor]
    ) -> None:
        self.guide_order, self.unread = guide_order, unread
        self._without_formula: set[str] = set()
        self._baselines = baselines

    def loss(self, model_sites: Sites, guide_sites: Sites, kl_weight: Any = None) -> Tensor:
        """The negative ELBO. A ``kl_weight`` changes its gradient, and never its value."""
        terms, scores = self.terms(model_sites, guide_sites)
        elbo = _total(terms)
        if torch.is_grad_enabled():
            if kl_weight is not None:
                terms = [
                    term
                    if term.site["is_observed"] and term.sign > 0
                    else term._replace(values=term.values * kl_weight)
                    for term in terms
                ]
                annealed = _total(terms)
                elbo = elbo.detach() + (annealed - annealed.detach())
            for score in scores:
                surrogate = (score.values * self._advantage(score, terms)).sum()
                elbo = elbo + (surrogate - surrogate.detach())
        return -elbo

    def terms(self, model_sites: Sites, guide_sites: Sites) -> tuple[list[Term], list[Term]]:
        """The terms of the ELBO, and the score functions of the sites that need one."""
        position = {name: index for index, name in enumerate(guide_sites)}
        # What was learned about one path through the guide says nothing about another.
        unread = self.unread if tuple(guide_sites) == self.guide_order else frozenset()
        terms, scores, analytic, last_draw = [], [], set(), -1
        for name, site in model_sites.items():
            if is_deterministic(site):
                continue
            divergence, drawn = None, position.get(name, -1)
            if drawn >= 0 and (last_draw < drawn or name in unread):
                divergence = self._divergence(guide_sites[name], site)
            if divergence is None:
                terms.append(Term(site, masked(log_prob(site), site), 1, max(last_draw, drawn)))
            else:
                analytic.add(name)
                terms.append(Term(site, masked(divergence, site), -1, max(last_draw, drawn - 1)))
            last_draw = max(last_draw, drawn)
        for name, site in guide_sites.items():
            if is_deterministic(site):
                continue
            if site["is_observed"] or site["fn"].has_rsample:
                if name not in analytic:
                    terms.append(Term(site, masked(log_prob(site), site), -1, position[name]))
                continue
            density, score, pathwise = site["fn"].score_parts(site["value"])
            # The draw was made whether or not it is masked, so its score is never masked.
            scores.append(Term(site, score, 1, position[name]))
            if name not in analytic:
                # Without a pathwise part, the gradient of log q is noise with mean zero.
                density = density if isinstance(pathwise, Tensor) else density.detach()
                terms.append(Term(site, masked(density, site), -1, position[name]))
        return terms, scores

    def _divergence(self, guide_site: Site, model_site: Site) -> Tensor | None:
        name, posterior, prior = model_site["name"], guide_site["fn"], model_site["fn"]
        if name in self._without_formula:
            return None
        if (
            posterior.batch_shape != prior.batch_shape
            or posterior.event_shape != prior.event_shape
            or not _same(guide_site["scale"], model_site["scale"])
            or not _same(guide_site["mask"], model_site["mask"])
        ):
            return None
        # Pyro's rules drop a point mass's log_density, and merge two masks into one.
        if not is_point_mass(posterior) and not any(
            isinstance(base_of(fn), MaskedDistribution) for fn in (posterior, prior)
        ):
            try:
                return kl_divergence(posterior, prior)
            except NotImplementedError:
                pass
        self._without_formula.add(name)
        return None

    @torch.no_grad()
    def _advantage(self, score: Term, terms: list[Term]) -> Tensor:
        frames = [frame for frame in score.site["cond_indep_stack"] if frame.vectorized]
        reward = torch.zeros_like(score.values)
        for term in terms:
            if term.last_draw < score.last_draw:
                continue
            values = term.values * (term.site["scale"] * term.sign)
            shared = {frame.dim for frame in frames if frame in term.site["cond_indep_stack"]}
            summed = [dim for dim in range(-values.dim(), 0) if dim not in shared]
            values = values.sum(summed, keepdim=True) if summed else values
            reward = reward + values.reshape(values.shape[max(values.dim() - reward.dim(), 0) :])
        # A batch holds other rows at each step, so its entries share one baseline.
        subsampled = any(frame.size != frame.full_size for frame in frames)
        level = reward.mean() if subsampled else reward
        name = score.site["name"]
        baseline = self._baselines.get(name)
        if baseline is not None and baseline.shape == level.shape:
            reward, level = reward - baseline, level.lerp(baseline, BASELINE_DECAY)
        if level.isfinite().all():
            self._baselines[name] = level
        return reward


def _total(terms: list[Term]) -> Tensor:
    return sum((term.total() for term in terms[1:]), terms[0].total())


def _same(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first is second or torch.equal(first, second)
    return not isinstance(first, Tensor) and not isinstance(second, Tensor) and first == second
