"""The importance-weighted bound, with doubly reparameterised gradients."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import TransformedDistribution, constraints

from inference.program import ModelError, elbo_scope
from inference.program.sites import masked, unwrap
from inference.variational.elbo import ELBO, Loss
from inference.variational.pair import Pair
from inference.variational.rows import Batch
from inference.variational.sites import SetValues, Site, frame_of, log_prob
from inference.variational.supports import has_moving_support, support_of
from inference.variational.unread import unread_draws
from inference.variational.weights import (
    Density,
    Draw,
    Weigher,
    is_random,
    own_scale,
    subsampled_plates,
)

# Pyro's own name for it, by which programs recognise an axis of particles.
PARTICLE_PLATE = "num_particles_vectorized"


class IWAE(ELBO):
    """``loss(*args)`` estimates -E[log mean_k p(x, z_k) / q(z_k)], with an unbiased gradient.

    The bound tightens as ``particles`` grows (Burda et al. 2016). If every latent lies in one
    plate, each row weights its own particles. Otherwise all rows share the weights, and
    minibatches are refused. Gradients are doubly reparameterised (Tucker et al. 2019) wherever
    that is valid; sites without ``rsample`` get a score function with the other particles as its
    baseline (Mnih and Rezende 2016). It is used as :class:`ELBO` is.
    """

    def __init__(self, model: Callable, guide: Callable | None, particles: int = 5) -> None:
        super().__init__(model, guide, particles)

    def loss_for(self, pair: Pair, batch: Batch) -> Loss:
        with elbo_scope(False), torch.enable_grad():
            return _Bound(pair, batch, self.particles).loss


class _Bound:
    def __init__(self, pair: Pair, batch: Batch, particles: int) -> None:
        self.weigher, self.particles = Weigher(pair, batch), particles
        self.plate = self.weigher.plate
        plain = self.weigher.draw(batch)
        self._scale(plain)
        self.vectorised = particles > 1 and self._broadcasts(batch, plain)
        self.doubly = self._can_reparameterise_twice(batch, plain)
        # Two passes compile to one, but on torch they would run a network twice.
        has_network = bool(pair.parameters.layer_weights())
        self.single_pass = self.doubly and has_network and _is_one_layer(pair, batch, plain)

    def loss(self, batch: Batch) -> Tensor:
        # A compiled step, whose weight is a tensor, would not see the single pass's hooks.
        single_pass = self.single_pass and not isinstance(batch.kl_weight, Tensor)
        doubly = self.doubly and torch.is_grad_enabled()
        repeated = doubly and not single_pass
        with elbo_scope(False):
            # A second pass must meet the same dropout masks.
            with torch.random.fork_rng() if repeated else nullcontext():
                draws = self._draws(batch)
            fixed = self._draws(batch, draws) if repeated else []
        target = self._total([draw.target for draw in draws])
        log_weights = target - self._total([draw.proposal for draw in draws])
        bound = log_weights.logsumexp(0).sum() - log_weights.shape[1] * math.log(self.particles)
        if doubly:
            weights = log_weights.detach().softmax(0)
            if single_pass:
                surrogate = self._single_pass(draws, log_weights, weights)
            else:
                surrogate = self._two_passes(fixed, log_weights, weights)
            bound = bound.detach() + _gradient_of(surrogate)
        elif torch.is_grad_enabled():
            bound = bound + self._score_function(draws, log_weights.detach())
        shared = [
            self.weigher.by_row(density, None).mean() * density[0]["scale"] / len(draws)
            for draw in draws
            for density in draw.target
            if not self._is_weighted(density[0])
        ]
        return -sum(shared, bound * self._scale(draws[0]))

    def _draws(self, batch: Batch, like: list[Draw] | None = None) -> list[Draw]:
        """All the particles, in one run or in one each; given ``like``, at its detached values."""
        draws: list[Draw] = []
        for index in range(1 if self.vectorised else self.particles):
            with (
                _Detached(like[index].values()) if like else nullcontext(),
                self._particle_plate() if self.vectorised else nullcontext(),
                SetValues(_rows_of(draws[0])) if draws else nullcontext(),
            ):
                draws.append(self.weigher.draw(batch, int(self.vectorised)))
        return draws

    def _particle_plate(self) -> AbstractContextManager:
        return pyro.plate(PARTICLE_PLATE, self.particles, dim=-1 - self.weigher.batch_dims)

    def _is_weighted(self, site: Site) -> bool:
        return self.plate is None or frame_of(site, self.plate) is not None

    def _total(self, runs: list[list[Density]]) -> Tensor:
        """The sum of the weighted sites, ``(particles, rows)``."""
        totals = []
        for densities in runs:
            parts = [
                self.weigher.by_row(d, self.plate) for d in densities if self._is_weighted(d[0])
            ]
            totals.append(sum(parts[1:], parts[0]) if parts else torch.zeros(1, 1))
        return torch.cat(torch.broadcast_tensors(*totals)).expand(self.particles, -1)

    def _two_passes(self, fixed: list[Draw], log_weights: Tensor, weights: Tensor) -> Tensor:
        """Squared weights for gradients that pass through a draw, and plain ones for the model's.

        At ``fixed`` draws only the direct gradients are left: the model's, and the guide's score.
        """
        squares = weights.square()
        target = self._total([draw.target for draw in fixed])
        proposal = self._total([draw.proposal for draw in fixed])
        return _weighted_sum(squares, log_weights + proposal) + _weighted_sum(
            weights - squares, target
        )

    def _single_pass(self, draws: list[Draw], log_weights: Tensor, weights: Tensor) -> Tensor:
        """The same gradient, with the second factor of the weights applied at each draw."""
        scores: list[list[Density]] = []
        for draw, own in zip(draws, weights.chunk(len(draws)), strict=True):
            scores.append([])
            for site, _ in draw.proposal:
                value = site["value"]
                scores[-1].append((site, masked(log_prob({**site, "value": value.detach()}), site)))
                if value.requires_grad:
                    factor = self._aligned(own, site)
                    value.register_hook(lambda gradient, factor=factor: gradient * factor)
        return _weighted_sum(weights, log_weights + self._total(scores))

    def _aligned(self, weights: Tensor, site: Site) -> Tensor:
        """``(particles, rows)`` with the axes of the site's value."""
        shape = [len(weights)] + [1] * self.weigher.batch_dims
        if self.plate is not None:
            shape[frame_of(site, self.plate).dim] = weights.shape[1]
        shape += [1] * site["fn"].event_dim
        return weights.reshape(shape[len(shape) - site["value"].dim() :])

    def _score_function(self, draws: list[Draw], log_weights: Tensor) -> Tensor | float:
        scores = [
            [
                (site, site["fn"].score_parts(site["value"]).score_function)
                for site, _ in draw.proposal
                if not site["fn"].has_rsample
            ]
            for draw in draws
        ]
        if not any(scores):
            return 0.0
        advantage = log_weights.logsumexp(0) - math.log(self.particles)
        if self.particles > 1:
            nothing = torch.full_like(log_weights[:1], -math.inf)
            before = torch.cat([nothing, log_weights[:-1]]).logcumsumexp(0)
            after = torch.cat([nothing, log_weights.flip(0)[:-1]]).logcumsumexp(0).flip(0)
            others = before.logaddexp(after) - math.log(self.particles - 1)
            advantage = advantage - others.nan_to_num(neginf=0.0)
        return _gradient_of((advantage * self._total(scores)).sum())

    def _scale(self, draw: Draw) -> Any:
        """The one scale of the weighted sites, which multiplies the bound and not the weights."""
        if outside := [site for site, _ in draw.proposal if not self._is_weighted(site)]:
            raise ModelError(
                f"Site {outside[0]['name']!r} lies outside plate {self.plate!r} in some draws "
                "only, so IWAE cannot weight each row. Use ELBO."
            )
        sites = [site for site, _ in (*draw.target, *draw.proposal) if self._is_weighted(site)]
        for site in sites:
            for frame in subsampled_plates(site):
                if frame.name != self.plate:
                    apart = [s["name"] for s, _ in draw.proposal if not frame_of(s, frame.name)]
                    cause = f"the latent {apart[0]!r} is" if apart else "its latents are"
                    raise ModelError(
                        f"IWAE cannot use batches of plate {frame.name!r}: {cause} shared between "
                        "rows, so the weights need all of them. Fit without batches, or use ELBO."
                    )
        for site in sites:
            scale = torch.as_tensor(own_scale(site))
            if scale.numel() > 1 or not math.isclose(scale, own_scale(sites[0]), rel_tol=1e-6):
                raise ModelError(
                    f"Site {site['name']!r} is scaled differently from the others, which IWAE "
                    "would take for a power of its density. Remove poutine.scale, or use ELBO."
                )
        return sites[0]["scale"]

    @torch.no_grad()
    def _broadcasts(self, batch: Batch, plain: Draw) -> bool:
        """Whether one run with an axis of particles gives what separate runs do."""
        shapes = {name: value.shape for name, value in plain.values().items()}
        try:
            with self._particle_plate():
                draw = self.weigher.draw(batch, 1)
            if any(values.dim() > self.weigher.batch_dims + 1 for _, values in draw.log_weight()):
                return False
            together = self._total([draw.log_weight()])
            for index in (0, -1):
                values = {name: v[index].reshape(shapes[name]) for name, v in draw.values().items()}
                with SetValues({**_rows_of(draw), **values}):
                    alone = self._total([self.weigher.draw(batch).log_weight()])[0]
                if alone.shape != together[index].shape or not _close(together[index], alone):
                    return False
        except Exception:  # programs that were not written to broadcast fail in many ways
            return False
        return True

    def _can_reparameterise_twice(self, batch: Batch, plain: Draw) -> bool:
        if not all(s["fn"].has_rsample and _has_fixed_support(s) for s, _ in plain.proposal):
            return False
        if not any(site["value"].requires_grad for site, _ in plain.proposal):
            return False  # a flow's fixed noise: the second pass would change nothing
        try:
            with _Detached(plain.values()), SetValues(_rows_of(plain)):
                again = self.weigher.draw(batch)
        except (NotImplementedError, KeyError):  # a flow without an inverse
            return False
        return _close(self._total([again.proposal]), self._total([plain.proposal]))


class _Detached(Messenger):
    """Replace draws after they are made, so that the random stream moves on as it did before."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        self.values = values

    def _pyro_post_sample(self, msg: Site) -> None:
        if msg["name"] in self.values:
            msg["value"] = self.values[msg["name"]].detach()


def _is_one_layer(pair: Pair, batch: Batch, plain: Draw) -> bool:
    """Whether each draw goes straight to the model, and reaches the loss in no other way."""
    if pair.guide_runs_model or pair.inspection.branches:
        return False
    # A transform's cache leads gradients round the value.
    if any(isinstance(unwrap(site["fn"]), TransformedDistribution) for site, _ in plain.proposal):
        return False
    if any(_is_scored_from_cache(*density) for density in plain.proposal):
        return False
    if not all(map(is_random, pair.first_run[1].sites.values())):
        return False
    with pair.on(batch):
        return plain.values().keys() <= unread_draws(pair.guide, batch.args, batch.kwargs)


def _is_scored_from_cache(site: Site, density: Tensor) -> bool:
    """Whether the density was computed without the value, as a flow does for its last draw."""
    value = site["value"]
    if not (value.requires_grad and density.requires_grad):
        return False
    (slope,) = torch.autograd.grad(density.sum(), value, retain_graph=True, allow_unused=True)
    return slope is None


def _has_fixed_support(site: Site) -> bool:
    """The second reparameterisation drops the terms that a moving edge of the density adds."""
    base = unwrap(site["fn"])
    if not isinstance(base, TransformedDistribution):
        return not has_moving_support(site)
    while isinstance(base, TransformedDistribution):
        base = unwrap(base.base_dist)
    return support_of(base) is constraints.real


def _rows_of(draw: Draw) -> dict[str, Tensor]:
    return {name: site["value"] for name, site in draw.plates.items()}


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-5, atol=1e-3)


def _weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    """A particle that the model rules out has no weight, and adds nothing."""
    return (weights * values.where(weights > 0, 0.0)).sum()


def _gradient_of(value: Tensor) -> Tensor:
    return value - value.detach()
