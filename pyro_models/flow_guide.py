"""A normalising flow as the guide of any continuous Pyro model."""

from collections.abc import Callable
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import Transform

from inference.program import ModelError
from inference.program.sites import is_plate
from inference.variational.adapters import is_discrete_latent, without_discrete
from inference.variational.automatic import smallest_sites, starting_value
from inference.variational.guides import covered_sites
from inference.variational.joint_normal import MovingJointNormal, to_cholesky
from inference.variational.sites import is_point_mass
from inference.variational.supports import (
    has_own_bounds,
    same_bounds,
    summarise_bounds,
    with_true_supports,
)
from pyro_models.default_flow import default_flow
from pyro_models.layers import Reversible, as_layer
from pyro_models.layers.reversible.base import maps_real_vectors
from pyro_models.modules import register_parameters

_LEADING = 8  # how many numbers lead when every site is too large for a full covariance


class FlowGuide(MovingJointNormal):
    """``latents = constrain(loc + L flow(noise))``, with standard normal noise.

    A Pyro autoguide for all of a model's continuous latents (Rezende and Mohamed 2015,
    Variational Inference with Normalizing Flows). ``loc`` and ``L`` carry the units and the
    correlations, so the flow only learns the shape. ``L`` is a full Cholesky factor for the
    smallest sites, up to 64 numbers; the others are linear in those. Only the flow's forward
    direction is ever run. The parameters stay in this module and out of Pyro's global store.

    Args:
        model: A Pyro model. Its discrete latents are left to be summed out.
        flow: A bijection of ``(..., latent_dim)`` real numbers: a reversible layer, a torch, Pyro
            or zuko transform, or a function from ``latent_dim`` to one. By default, two inverse
            autoregressive layers (Kingma et al. 2016) after a reshaping of each number.
    """

    # A PyroModule would file its parameters in the global store, where two guides share them.
    __getattr__ = nn.Module.__getattr__
    __setattr__ = nn.Module.__setattr__

    def __init__(self, model: Callable, flow: Any = None) -> None:
        if not callable(model) or isinstance(model, Reversible | Transform):
            raise TypeError(f"The model comes first, and then the flow; got {model!r}.")
        super().__init__(with_true_supports(model), _start)
        # The dtype and device to build in, for ``.double()`` before the first call.
        self.like = nn.Parameter(torch.empty(0), requires_grad=False)
        is_made_later = flow is None or _is_factory(flow)
        self._make_flow: Any = flow if is_made_later else None
        self.flow: Any = None if is_made_later else as_layer(flow)

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor:
        """All the latents in unconstrained space, ``(..., latent_dim)``."""
        register_parameters(self, self._pyro_name)
        name = f"_{self._pyro_name}"
        auxiliary: Any = {"is_auxiliary": True}
        standard = dist.Normal(self.loc.new_zeros(self.latent_dim), 1.0).to_event(1)
        latent, log_det = self._push(pyro.sample(f"{name}_noise", standard, infer=auxiliary))
        # A point mass carries the Jacobian, so no density ever needs the flow's inverse.
        return pyro.sample(f"{name}_latent", dist.Delta(latent, -log_det, 1), infer=auxiliary)

    def flow_weights(self) -> list[Tensor]:
        weights = () if self.flow is None else self.flow.parameters()
        return [weight for weight in weights if weight.requires_grad]

    def median(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            "A flow has no closed-form median or quantiles. Take them from the draws of "
            "fit.sample or pyro.infer.Predictive."
        )

    quantiles = median

    def _push(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        shaped, log_det = self.flow.forward_and_log_det(noise)
        if self.flow.event_dim == 0:
            log_det = log_det.sum(-1)
        leading = shaped[..., : len(self.loc)]
        latent = self.loc + leading @ to_cholesky(self.factor).T
        log_det = log_det + self.factor.diagonal().sum()
        if not self.conditional:
            return latent, log_det
        mean, scale = self._given(leading)
        others = mean + scale * shaped[..., len(self.loc) :]
        return self._in_site_order(latent, others), log_det + self.conditional_log_scale.sum()

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        given = self._model
        self._model = (_Covered()(without_discrete(self.model)),)
        try:
            super()._setup_prototype(*args, **kwargs)
            sites = covered_sites(self)
            self.follows_bounds = any(has_own_bounds(site["fn"]) for site in sites.values())
            if self.follows_bounds:
                with poutine.block(), torch.no_grad(), _SameBounds(sites):
                    self._followed[0](*args, **kwargs)
        except BaseException:
            self.prototype_trace = None  # or the next call would take the guide for ready
            raise
        finally:
            self._model = given

    def _partition(self, sizes: dict[str, int]) -> list[tuple[bool, int]]:
        joint = {name: sizes[name] for name in smallest_sites(sizes)}
        if not sum(joint.values()):
            joint = {min(filter(sizes.get, sizes), key=sizes.__getitem__): _LEADING}
        self.conditional = frozenset(n for n, size in sizes.items() if size > joint.get(n, 0))
        return [
            part
            for name, size in sizes.items()
            for part in ((False, joint.get(name, 0)), (True, size - joint.get(name, 0)))
            if part[1]
        ]

    def _create_parameters(self, start: Tensor) -> None:
        if "loc" in self._parameters:
            return self._check_loaded_sizes()
        dtype = torch.promote_types(start.dtype, self.like.dtype)
        flow = self.flow
        if flow is None and self._make_flow is None:
            flow = default_flow(len(start), sum(n for apart, n in self._parts if not apart))
        elif flow is None:
            flow = as_layer(self._make_flow(len(start)))
        start = start.to(dtype)
        _check_flow(flow.to(start), start)
        self.flow = flow
        super()._create_parameters(start)

    def _check_loaded_sizes(self) -> None:
        leading = sum(size for apart, size in self._parts if not apart)
        others = len(getattr(self, "conditional_loc", ()))
        if (len(self.loc), others) != (leading, self.latent_dim - leading):
            raise ModelError(
                f"The loaded state is for {len(self.loc) + others} latent numbers, laid out "
                f"otherwise than this model's {self.latent_dim}. Use the model that was fitted."
            )

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        """A guide that has not run yet takes its sizes from the state."""
        if "loc" not in self._parameters and f"{prefix}loc" in state:
            loc = state[f"{prefix}loc"]
            others = len(state.get(f"{prefix}conditional_loc", ()))
            self._parts = [(False, len(loc)), (True, others)]
            self.conditional = frozenset(["unknown until it runs"] if others else [])
            self._create_parameters(loc.new_zeros(len(loc) + others, device=self.like.device))
        super()._load_from_state_dict(state, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        """Pyro's version takes the model away from the original. A copy traces it afresh."""
        return {**vars(self), "master": None, "prototype_trace": None, "plates": {}}


class _Covered(Messenger):
    """Refuses latents that the guide would get wrong, and hides point masses and Python loops."""

    def _pyro_sample(self, msg: Any) -> None:
        if msg["is_observed"] or is_plate(msg):
            return
        if is_point_mass(msg["fn"]):
            msg["stop"] = True
            return
        for frame in msg["cond_indep_stack"]:
            if frame.full_size not in (None, frame.size):
                raise ModelError(
                    f"FlowGuide cannot draw site {msg['name']!r} for a batch of the rows of plate "
                    f"{frame.name!r}, since it holds all rows jointly. Give that site to "
                    "AutoNormal through combine_guides, or fit without batches."
                )
        msg["cond_indep_stack"] = tuple(f for f in msg["cond_indep_stack"] if f.vectorized)


class _SameBounds(Messenger):
    """Refuses bounds that change with the latents that the guide does not draw."""

    def __init__(self, sites: dict[str, Any]) -> None:
        self.sites = sites

    def _pyro_sample(self, msg: Any) -> None:
        if is_discrete_latent(msg) and msg["fn"].has_enumerate_support:
            msg["value"] = msg["fn"].enumerate_support()[-1]  # the prototype took the first
        elif site := self.sites.get(msg["name"]):
            msg["value"] = site["value"]
            if not same_bounds(summarise_bounds(site["fn"]), summarise_bounds(msg["fn"])):
                raise ModelError(
                    f"The bounds of site {msg['name']!r} depend on a discrete latent or on another "
                    "guide's, which FlowGuide cannot follow. Sample it between fixed bounds, and "
                    "shift or scale the draw."
                )


def _start(site: Any) -> Tensor | None:
    is_covered = not (site["fn"].support.is_discrete or is_point_mass(site["fn"]))
    return starting_value(site) if is_covered else None


def _is_factory(flow: Any) -> bool:
    return callable(flow) and not (isinstance(flow, nn.Module | Transform))


@torch.no_grad()
def _check_flow(flow: Reversible, start: Tensor) -> None:
    """Refuse a flow that does not map this many real numbers onto all real numbers."""
    size = len(start)
    remedy = "Pass a function of the size, such as flow=lambda size: layers.SplineCoupling(size)."
    if not maps_real_vectors(flow):
        raise ModelError(
            "The flow must map all real numbers onto all real numbers. Leave out layers such as "
            "Exp and Sigmoid: the guide itself puts each latent into its support."
        )
    noise = torch.randn(256, size, dtype=start.dtype, device=start.device)
    try:
        shaped, log_det = flow.forward_and_log_det(noise)
    except (ValueError, RuntimeError, IndexError) as error:
        raise ModelError(
            f"The flow fails on the model's {size} latent numbers ({error}). {remedy}"
        ) from error
    if shaped.shape != noise.shape or log_det.shape != noise.shape[: 2 - flow.event_dim]:
        raise ModelError(f"The flow does not keep the shape of {size} latent numbers. {remedy}")
