"""Normal guides with a full covariance, whose factor the optimiser can step in."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions.util import sum_rightmost
from pyro.infer.autoguide import AutoContinuous
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import biject_to

from inference.variational.adapters import latents_only, without_discrete
from inference.variational.sites import Site

INITIAL_SCALE = 0.1


class JointNormal(AutoContinuous):
    """N(loc, L L^T) in unconstrained space. ``factor`` is L with its diagonal in log space.

    The sites named in ``conditional`` are independent given the others, with means that are
    linear in them (Tan and Nott 2018). That keeps the link between a hierarchy and its groups,
    at a cost linear in the number of groups.
    """

    follows_bounds = False  # whether it runs the model, for bounds that depend on other latents

    def __init__(
        self, model: Callable, init_loc_fn: Callable, conditional: Collection[str] = ()
    ) -> None:
        super().__init__(model, init_loc_fn)
        self.conditional = frozenset(conditional)

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        self._parts = self._partition({n: s.numel() for n, s in self._unconstrained_shapes.items()})
        self._create_parameters(self._init_loc())

    def _partition(self, sizes: dict[str, int]) -> list[tuple[bool, int]]:
        """Runs of numbers in site order: whether each is conditional, and its length."""
        return [(name in self.conditional, size) for name, size in sizes.items()]

    def _create_parameters(self, start: Tensor) -> None:
        apart = torch.cat([torch.full((size,), flag) for flag, size in self._parts])
        loc, other = start[~apart], start[apart]
        self.loc = nn.Parameter(loc)
        self.factor = nn.Parameter(torch.full_like(loc, INITIAL_SCALE).log().diag())
        if self.conditional:
            self.conditional_loc = nn.Parameter(other)
            self.conditional_log_scale = nn.Parameter(torch.full_like(other, INITIAL_SCALE).log())
            self.slopes = nn.Parameter(other.new_zeros(len(other), len(loc)))

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor:
        name = f"_{self._pyro_name}_latent"
        auxiliary: Any = {"is_auxiliary": True}
        loc, cholesky = self.loc, to_cholesky(self.factor)
        joint = pyro.sample(
            name, dist.MultivariateNormal(loc, scale_tril=cholesky), infer=auxiliary
        )
        if not self.conditional:
            return joint
        noise = torch.linalg.solve_triangular(cholesky, (joint - loc)[..., None], upper=False)
        mean, scale = self._given(noise[..., 0])
        others = pyro.sample(f"{name}_given", dist.Normal(mean, scale).to_event(1), infer=auxiliary)
        return self._in_site_order(joint, others)

    def flow_weights(self) -> list[Tensor]:
        """What a subclass trains to reshape the noise. It is no network of the user's."""
        return []

    def _given(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and sd of the conditional numbers, given the joint ones in standard units."""
        scale = self.conditional_log_scale.exp()
        return self.conditional_loc + scale * (noise @ self._slopes().T), scale

    def _slopes(self) -> Tensor:
        """In units of both sds, and damped, since the noise of a row's steps adds up."""
        return self.slopes / self.slopes.shape[1] ** 0.5

    def _in_site_order(self, joint: Tensor, others: Tensor) -> Tensor:
        pieces = {
            flag: iter(whole.split([size for f, size in self._parts if f == flag], -1))
            for flag, whole in ((False, joint), (True, others))
        }
        return torch.cat([next(pieces[flag]) for flag, _ in self._parts], -1)

    def _loc_scale(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        loc, scale = self.loc, to_cholesky(self.factor).norm(dim=-1)
        if not self.conditional:
            return loc, scale
        others = self.conditional_log_scale.exp() * (1 + self._slopes().square().sum(-1)).sqrt()
        return self._in_site_order(loc, self.conditional_loc), self._in_site_order(scale, others)


class MovingJointNormal(JointNormal):
    """The same for all of a model's continuous latents, when bounds depend on other latents.

    It runs the model up to its last latent, to map each draw into the bounds that hold then.
    """

    follows_bounds = True

    def __init__(
        self, model: Callable, init_loc_fn: Callable, conditional: Collection[str] = ()
    ) -> None:
        super().__init__(model, init_loc_fn, conditional)
        self._followed = (model,)  # in a tuple, so that a module does not become a part of this

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        if not self.follows_bounds:
            return super().forward(*args, **kwargs)
        return self._constrained(self.sample_latent(), args, kwargs)

    @torch.no_grad()
    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The latents at the centre of the normal. It takes the model's arguments."""
        return self._constrained(self._loc_scale()[0], args, kwargs)

    def quantiles(self, quantiles: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("Bounds that move have no fixed quantiles. Use fit.sample.")

    def _constrained(self, latent: Tensor, args: tuple, kwargs: dict) -> dict[str, Tensor]:
        values = {site["name"]: free for site, free in self._unpack_latent(latent)}
        placing = _Placing(values)
        with suppress(_AllPlaced), placing:
            latents_only(without_discrete(self._followed[0]))(*args, **kwargs)
        return placing.values


class _AllPlaced(Exception):
    pass


class _Placing(Messenger):
    def __init__(self, free: dict[str, Tensor]) -> None:
        self.free = free
        self.values: dict[str, Tensor] = {}

    def _process_message(self, msg: Site) -> None:
        if len(self.values) == len(self.free):
            raise _AllPlaced
        if msg["type"] != "sample" or msg["name"] not in self.free:
            return
        prior, free = msg["fn"], self.free[msg["name"]]
        transform = biject_to(prior.support)
        value = self.values[msg["name"]] = transform(free)
        jacobian = transform.log_abs_det_jacobian(free, value)
        jacobian = sum_rightmost(jacobian, jacobian.dim() - value.dim() + prior.event_dim)
        msg["fn"] = dist.Delta(value, -jacobian, prior.event_dim)
        msg["scale"] = 1.0  # the model's poutine.scale must not weigh a part of the guide

    def _pyro_post_sample(self, msg: Site) -> None:
        if msg["name"] in self.values:
            self.values[msg["name"]] = msg["value"]


def follows_bounds(guide: Any) -> bool:
    return isinstance(guide, JointNormal) and guide.follows_bounds


def to_cholesky(factor: Tensor) -> Tensor:
    return factor.tril(-1) + factor.diagonal().exp().diag()
