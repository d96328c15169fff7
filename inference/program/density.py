"""The runs of a model that a potential is made of."""

import math
from collections.abc import Mapping

import pyro.distributions as dist
import torch
from pyro.distributions.util import is_identically_one
from pyro.poutine.enum_messenger import EnumMessenger
from torch import Tensor
from torch.distributions.transforms import identity_transform

from inference.program.elimination import Factor, Variable
from inference.program.errors import ModelError, UnseenSite
from inference.program.inspection import Inspection
from inference.program.run import Run
from inference.program.scopes import PYRO_LOCK
from inference.program.sites import Message, Site, entry_mask, is_plate, value_shape, weigh
from inference.program.transforms import base_support, bijection

_MOST_AXES = 25
_FIXED_SITES = (
    "MCMC needs the same latents, with the same shapes, at every point. Sample them all before "
    "any branch."
)


class ValuesRun(Run):
    """Maps unconstrained `pieces` to the natural scale, and collects `values`.

    Discrete latents take the given `states`, or else their values from the inspection.
    """

    def __init__(
        self,
        inspection: Inspection,
        pieces: Mapping[str, Tensor],
        states: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__(inspection.program)
        self.sites, self.pieces, self.states = inspection.sites, pieces, states or {}
        self.restore_nan = inspection.restore_nan
        self.values: dict[str, Tensor] = {}

    def run(self) -> None:
        super().run()
        for name in self.pieces:
            if name not in self.values:
                raise ModelError(f"Site {name!r} is sampled at some points only. {_FIXED_SITES}")
        self.fill_skipped()

    def fill_skipped(self) -> None:
        """A deterministic site in a branch that was not taken is NaN."""
        for name, site in self.sites.items():
            if site.kind == "deterministic" and name not in self.values:
                self.values[name] = site.value.new_full(site.shape, math.nan, dtype=self.dtype)

    def site(self, msg: Message) -> Site:
        """The description of a latent site."""
        site = self.sites.get(msg["name"])
        if site is None or site.kind != "latent":
            raise ModelError(f"Site {msg['name']!r} is sampled at some points only. {_FIXED_SITES}")
        return site

    def latent(self, msg: Message) -> Tensor:
        site = self.site(msg)
        self.check_shape(msg, site)
        value = self.discrete(msg, site) if site.discrete else self.continuous(msg, site)
        self.values[site.name] = value
        return value

    def check_shape(self, msg: Message, site: Site) -> None:
        """Refuse a latent whose shape has changed since the inspection."""
        if value_shape(msg) != site.shape:
            raise ModelError(f"Site {site.name!r} changes shape between runs. {_FIXED_SITES}")

    def continuous(self, msg: Message, site: Site) -> Tensor:
        """The value of a continuous latent."""
        return bijection(msg["fn"])(self.pieces[site.name])

    def discrete(self, msg: Message, site: Site) -> Tensor:
        """The value of a discrete latent."""
        if site.name not in self.states:
            return site.value
        support = msg["fn"].enumerate_support(expand=False)
        support = support.reshape(len(support), *msg["fn"].event_shape)
        return support.index_select(0, self.states[site.name].reshape(-1)).reshape(site.shape)

    def deterministic(self, msg: Message) -> None:
        self.values[msg["name"]] = self.restore_nan(msg["name"], msg["value"])

    def observed(self, msg: Message) -> None:
        site = self.sites.get(msg["name"])
        if site is not None and site.kind == "deterministic":
            self.deterministic(msg)


class LikelihoodRun(ValuesRun):
    """Also collects the `pointwise` log-likelihood."""

    def run(self) -> None:
        self.pointwise: dict[str, Tensor] = {}
        super().run()

    def fill_skipped(self) -> None:
        """An observation in a branch that was not taken adds nothing to the density."""
        for name, site in self.sites.items():
            if site.has_likelihood and name not in self.pointwise:
                self.pointwise[name] = site.pointwise(site.value.new_zeros((), dtype=self.dtype))

    def observed(self, msg: Message) -> None:
        site = self.sites.get(msg["name"])
        if site is None:
            raise UnseenSite(msg["name"], self.values)
        if site.has_likelihood:
            self.pointwise[site.name] = site.pointwise(self.unscaled(msg))

    def unscaled(self, msg: Message) -> Tensor:
        """The masked log-probability of an observed site."""
        return weigh({"scale": 1.0, "mask": msg["mask"]}, self.log_prob(msg))


class DensityRun(ValuesRun):
    """Also collects scalar `terms` (by site) and `jacobians` that add up to the log density.

    `idle` marks, by site, the unconstrained entries that nothing in the model reads or scores.
    They get a standard normal density, since a flat one could not be sampled.
    """

    def __init__(
        self,
        inspection: Inspection,
        pieces: Mapping[str, Tensor],
        states: Mapping[str, Tensor] | None = None,
        idle: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__(inspection, pieces, states)
        self.idle = idle or {}
        self.terms: dict[str, Tensor] = {}
        self.jacobians: list[Tensor] = []

    def deterministic(self, msg: Message) -> None:
        """Deterministic sites add nothing to the density."""

    def fill_skipped(self) -> None:
        """Nor do sites that were skipped."""

    def add(self, msg: Message, log_prob: Tensor) -> None:
        """Count a site's log-probability, before its scale and mask."""
        log_prob = weigh(msg, log_prob)
        self.terms[msg["name"]] = log_prob.sum() if log_prob.dim() else log_prob

    def continuous(self, msg: Message, site: Site) -> Tensor:
        fn, value = msg["fn"], self.pieces[site.name]
        piece, transform = value, bijection(fn)
        idle = self.idle.get(site.name)
        if idle is not None:
            normal = -0.5 * (piece.square() + math.log(2 * math.pi))
            self.jacobians.append(torch.where(idle, normal, 0.0).sum())
        if transform is not identity_transform:
            value = transform(piece)
            if value.shape != site.shape:
                raise ModelError(
                    f"The support of site {site.name!r} depends on a discrete latent, which "
                    "therefore cannot be summed out. Sample on a fixed support and rescale."
                )
            jacobian = transform.log_abs_det_jacobian(piece, value)
            if idle is not None:
                whole = idle.reshape(*jacobian.shape, -1).all(-1)
                jacobian = torch.where(whole, 0.0, jacobian)
            self.jacobians.append(jacobian.sum() if jacobian.dim() else jacobian)
        self.add(msg, fn.log_prob(value))
        return value

    def discrete(self, msg: Message, site: Site) -> Tensor:
        value = super().discrete(msg, site)
        self.add(msg, msg["fn"].log_prob(value))
        return value

    def observed(self, msg: Message) -> None:
        self.add(msg, self.log_prob(msg))

    def factor(self, msg: Message) -> None:
        self.add(msg, msg["fn"].log_prob(msg["value"]))


class EnumeratedRun(DensityRun):
    """Gives each discrete latent all its values along an axis of its own, as Pyro does.

    Log-probabilities that depend on such an axis become `factors` instead of `terms`.
    """

    def run(self) -> None:
        scored = (site for site in self.sites.values() if site.kind != "deterministic")
        self.batch_dims = max(len(site.batch_shape) for site in scored)
        self.variables: dict[str, Variable] = {}
        self.factors: list[Factor] = []
        self.log_likelihoods: dict[str, Tensor] = {}
        self._names: dict[int, str] = {}
        # It is driven by hand rather than stacked, to act in the middle of our own handling.
        self._enumerator = EnumMessenger(-1 - self.batch_dims)
        with PYRO_LOCK:
            with self._enumerator:
                pass  # Entering it resets Pyro's allocation of axes.
            super().run()

    def _pyro_sample(self, msg: Message) -> None:
        if is_plate(msg):
            return
        site = self.sites.get(msg["name"])
        if site is None or not (site.discrete and site.kind == "latent"):
            msg["infer"].pop("enumerate", None)
            self._enumerator._pyro_sample(msg)
        super()._pyro_sample(msg)
        # A later site may use any discrete site in its Markov scope, but only through those.
        self._enumerator._value_dims[msg["name"]] = self._axes(
            msg, msg["value"].dim() - len(msg["fn"].event_shape), msg["value"].shape
        )

    def _axes(self, msg: Message, batch_dims: int, shape: torch.Size) -> dict[int, int]:
        """Pyro's ids of the variables along whose axes a tensor of `shape` varies, by axis."""
        known = {
            **self._enumerator._param_dims.get(msg["name"], {}),
            **msg["infer"].get("_dim_to_id", {}),
        }
        own = msg["infer"].get("_enumerate_dim")
        return {
            dim: known[dim]
            for dim in range(-batch_dims, -self.batch_dims)
            if dim in known and (shape[batch_dims + dim] > 1 or dim == own)
        }

    def check_shape(self, msg: Message, site: Site) -> None:
        """Shapes now include enumeration axes; the potential compares values instead."""

    def discrete(self, msg: Message, site: Site) -> Tensor:
        if not is_identically_one(msg["scale"]):
            raise ModelError(
                f"Discrete site {site.name!r} is under poutine.scale, where summing it out has no "
                "single meaning. Write the mixture with MixtureSameFamily and scale that."
            )
        msg["infer"].update(enumerate="parallel", expand=False, num_samples=None)
        self._enumerator._pyro_sample(msg)
        value, dim = msg["value"], msg["infer"]["_enumerate_dim"]
        if -dim > _MOST_AXES:
            raise ModelError(
                f"Too many discrete sites are in scope at {site.name!r}. Loop with "
                "`for t in pyro.markov(range(n))`, or use a vectorised pyro.plate."
            )
        states = value.shape[dim - len(msg["fn"].event_shape)]
        padding = (1,) * (self.batch_dims - len(site.batch_shape))
        self.variables[site.name] = Variable(site.name, states, padding + site.batch_shape)
        self._names[msg["infer"]["_dim_to_id"][dim]] = site.name
        log_prob = msg["fn"].log_prob(value)
        # As in Pyro, poutine.mask leaves an entry its distribution, which later sites may rely on
        # and which sums to one if none does. The distribution's own mask makes it uniform.
        msg = {**msg, "mask": None}
        scored = entry_mask(msg)
        if scored is not True:
            events = len(msg["fn"].event_shape) if isinstance(scored, Tensor) else 0
            scored = torch.as_tensor(scored, device=log_prob.device)
            for _ in range(events):
                scored = scored[..., 0]
            log_prob = torch.where(scored, log_prob, -math.log(states))
        self.add(msg, log_prob)
        return value

    def log_prob(self, msg: Message) -> Tensor:
        """Data that some states cannot produce rules out those states, not the whole point."""
        fn, value = msg["fn"], msg["value"]
        if len(fn.batch_shape) <= self.batch_dims:
            return super().log_prob(msg)
        if type(fn) is dist.Poisson:
            # A rate switched off by a discrete latent would give a gradient of 0 / 0.
            off = fn.rate == 0
            log_prob = super().log_prob({**msg, "fn": dist.Poisson(torch.where(off, 1.0, fn.rate))})
            return torch.where(off, torch.where(value > 0, -math.inf, 0.0), log_prob)
        bounds = getattr(base_support(fn), "__dict__", {}).values()
        if not any(isinstance(bound, Tensor) for bound in bounds):
            return super().log_prob(msg)
        valid = fn.support.check(value)
        mask = valid if msg["mask"] is None else valid & msg["mask"]
        log_prob = super().log_prob({**msg, "mask": mask})
        kept = torch.as_tensor(getattr(fn, "_mask", True), device=valid.device)
        return torch.where(valid | ~kept, log_prob, -math.inf)

    def observed(self, msg: Message) -> None:
        log_prob = self.log_likelihoods[msg["name"]] = self.log_prob(msg)
        self.add(msg, log_prob)

    def add(self, msg: Message, log_prob: Tensor) -> None:
        name, site = msg["name"], self.sites.get(msg["name"])
        table = weigh(msg, log_prob)
        axes = self._axes(msg, table.dim(), table.shape)
        if not axes:
            self.terms[name] = table.sum()
            return
        batch_shape = table.shape[table.dim() - self.batch_dims :]
        table = table.reshape(*(table.shape[dim] for dim in axes), *batch_shape)
        if (
            site is not None
            and site.kind != "deterministic"
            and math.prod(batch_shape) < math.prod(site.batch_shape)
        ):
            padding = (1,) * (self.batch_dims - len(site.batch_shape))
            table = table.expand(*table.shape[: len(axes)], *padding, *site.batch_shape)
        self.factors.append(Factor(name, tuple(self._names[key] for key in axes.values()), table))
