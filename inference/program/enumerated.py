"""The run of a model in which each discrete latent takes all its values at once."""

import math

import pyro.distributions as dist
import torch
from pyro.distributions.util import is_identically_one
from pyro.poutine.enum_messenger import EnumMessenger
from torch import Tensor

from inference.program.density import DensityRun
from inference.program.elimination import Factor, Variable
from inference.program.errors import ModelError
from inference.program.scopes import PYRO_LOCK
from inference.program.sites import Message, Site, entry_mask, is_plate, weigh
from inference.program.transforms import base_support

_MOST_AXES = 25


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
