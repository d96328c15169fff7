"""The runs of a model that a potential is made of."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributions.transforms import identity_transform

from inference.program.errors import ModelError, UnseenSite
from inference.program.inspection import Inspection
from inference.program.run import Run
from inference.program.sites import Message, Site, masked, value_shape, weigh
from inference.program.transforms import bijection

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
        return masked(self.log_prob(msg), msg)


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
