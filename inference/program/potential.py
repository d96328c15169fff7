"""A model's log density as a function of one unconstrained vector."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.program.arguments import prepare_arguments
from inference.program.captured import Widened, widen_captured
from inference.program.density import DensityRun, LikelihoodRun, ValuesRun
from inference.program.elimination import Elimination, finite
from inference.program.enumerated import EnumeratedRun
from inference.program.errors import ModelError, UnseenSite, check_names, is_rejection
from inference.program.inspection import Inspection, inspect_model
from inference.program.inverse import InverseRun
from inference.program.scopes import PYRO_LOCK, seeded
from inference.program.vectorise import chunk_size, map_draws
from inference.program.verification import check_sites, verify


class Potential:
    """The log joint density of a model over its continuous latents, in float64.

    A *position* is a vector of `size` unconstrained values. Discrete latents are summed out.
    `log_density`, `site_values` and `pointwise_log_likelihood` are pure torch functions.

    Attributes:
        sites: Every site's description, in order.
        slices: Where each continuous latent lies in a position.
        discrete_sites: Names of the latents that are summed out.
        noise_size: Number of uniforms that `site_values` needs to draw those.
        params: The fixed values of the model's `pyro.param`s, for a result to carry.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        args, kwargs = prepare_arguments(args, kwargs, torch.float64)
        self.inspection = inspect_model(model, args, kwargs, dtype=torch.float64)
        self.sites = self.inspection.sites
        self.params = {name: p.clone() for name, p in self.inspection.program.params.items()}
        latents = [self.sites[name] for name in self.inspection.names("latent")]
        check_sites(self.inspection)
        self.device = latents[0].value.device if latents else torch.device("cpu")
        self._shapes = self.inspection.unconstrained_shapes
        self._sizes = [math.prod(shape) for shape in self._shapes.values()]
        self.size = sum(self._sizes)
        ends = np.cumsum(self._sizes).tolist()
        self.slices = {
            name: slice(end - size, end)
            for name, size, end in zip(self._shapes, self._sizes, ends, strict=True)
        }
        self.discrete_sites = [site.name for site in latents if site.discrete]
        self._noise_sizes = [math.prod(self.sites[n].batch_shape) for n in self.discrete_sites]
        self.noise_size = sum(self._noise_sizes)
        with PYRO_LOCK, seeded(2**31):
            self._idle, table_bytes = verify(self.inspection)
        self._bytes_per_draw = self.inspection.bytes_per_run + table_bytes
        self._widened: Widened | None = None

    @property
    def observed_data(self) -> dict[str, Tensor]:
        """The value of each observed site."""
        return self.inspection.observed_data

    def log_density(self, position: Tensor) -> Tensor:
        """Log joint plus log-Jacobian: (size,) to a scalar. Invalid points may raise."""
        return self._log_density(self.inspection, position)

    def _log_density(self, inspection: Inspection, position: Tensor) -> Tensor:
        run = self._new_density_run(inspection, self._split(position))
        run.run()
        terms = [*run.terms.values(), *run.jacobians]
        if isinstance(run, EnumeratedRun):
            terms += Elimination(run.variables, run.factors).terms
        return torch.stack(terms).sum() if terms else position.new_zeros(())

    def value_and_gradient(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """`log_density` and its gradient; minus infinity and zeros at an invalid point."""
        position = position.detach().requires_grad_()
        try:
            with PYRO_LOCK, torch.enable_grad():
                if self._widened is None:
                    self._widened = widen_captured(self.inspection, self._split(position))
                with self._widened.lent():
                    value = self._log_density(self._widened.inspection, position)
                    if math.isfinite(value.item()):
                        return value.detach(), _gradient(value, position)
        except Exception as error:
            if not is_rejection(error):
                raise
        return position.new_full((), -math.inf), torch.zeros_like(position)

    def site_values(self, position: Tensor, noise: Tensor | None = None) -> dict[str, Tensor]:
        """Latent and deterministic sites on their natural scale.

        Discrete latents, and deterministic sites that depend on them, are included only if
        `noise` is given: `noise_size` uniforms on [0, 1), which draw them from their posterior.
        """
        pieces, states = self._split(position), None
        if noise is not None and self.discrete_sites:
            enumerated = self._enumerate(pieces)
            variables = enumerated.variables
            parts = zip(self.discrete_sites, noise.split(self._noise_sizes), strict=True)
            uniforms = {name: part.reshape(variables[name].batch_shape) for name, part in parts}
            states = Elimination(variables, enumerated.factors).draw(uniforms)
        run = ValuesRun(self.inspection, pieces, states)
        run.run()
        return {
            name: value
            for name, value in run.values.items()
            if name in self.sites and (states or not self.sites[name].follows_discrete)
        }

    def draw_discrete(
        self, positions: np.ndarray | Tensor, seed: int | None = None
    ) -> dict[str, np.ndarray]:
        """For positions (draws, size), the sites that `site_values` gives only with noise."""

        def draw(position: Tensor, noise: Tensor) -> dict[str, Tensor]:
            values = self.site_values(position.to(self.device), noise)
            return {name: v for name, v in values.items() if self.sites[name].follows_discrete}

        results: dict[str, np.ndarray] = {}
        step = chunk_size(8 * self.noise_size)
        with PYRO_LOCK, seeded(seed):
            for start in range(0, len(positions), step):
                rows = positions[start : start + step]
                noise = torch.rand(len(rows), self.noise_size, dtype=torch.float64)
                block = map_draws(
                    draw,
                    [rows, noise.to(self.device)],
                    bytes_per_draw=self._bytes_per_draw,
                    sites=len(self.sites),
                )
                for name, values in block.items():
                    if name not in results:
                        results[name] = np.empty((len(positions), *values.shape[1:]), values.dtype)
                    results[name][start : start + step] = values
        return results

    def pointwise_log_likelihood(self, position: Tensor) -> dict[str, Tensor]:
        """Log-likelihood of each unmasked observation; axes are `Site.pointwise_dims`.

        Discrete latents z are summed out given the other observations, as leave-one-out
        needs: log sum_z p(y_i | z) p(z | y_-i). For a mixture that is the mixture density.
        """
        pieces = self._split(position)
        if not self.discrete_sites:
            plain = LikelihoodRun(self.inspection, pieces)
            plain.run()
            return plain.pointwise
        run = self._enumerate(pieces)
        for name in run.log_likelihoods.keys() - self.sites.keys():
            raise UnseenSite(name, run.values)
        factors = [finite(factor) for factor in run.factors]
        sites = {name: site for name, site in self.sites.items() if site.has_likelihood}
        summed = Elimination(run.variables, factors).leave_one_out(
            [factor for factor in factors if factor.site in sites]
        )
        log_probs = run.log_likelihoods | {
            name: value.reshape(sites[name].batch_shape) for name, value in summed.items()
        }
        skipped = position.new_zeros(())
        return {name: site.pointwise(log_probs.get(name, skipped)) for name, site in sites.items()}

    def position(self, values: Mapping[str, Any], default: Tensor | None = None) -> Tensor:
        """The position at which latents have the given natural-scale `values`.

        Values are broadcast to their site's shape. Other sites keep their unconstrained
        values in the position `default`, or zero.
        """
        check_names(values, [*self._shapes, *self.discrete_sites], "the starting values")
        run = InverseRun(
            self.inspection, self._split(self._zeros() if default is None else default)
        )
        run.given = values
        return self._join(run)

    def draw_prior(self) -> Tensor:
        """A position drawn from the prior with torch's global generator.

        Entries that an improper prior leaves open are uniform on (-2, 2).
        """
        run = InverseRun(self.inspection, self._split(self._zeros().uniform_(-2, 2)))
        run.from_prior = True
        return self._join(run)

    def explain(self, position: Tensor) -> str | None:
        """A sentence naming the site that makes the density or its gradient not finite."""
        position = position.detach().requires_grad_()
        run = self._new_density_run(self.inspection, self._split(position))
        try:
            with torch.enable_grad():
                run.run()
        except Exception as error:
            if not is_rejection(error):
                raise
            reason = str(error).partition(", but found")[0].partition("\n")[0]
            if run.current is not None:
                return f"Site {run.current!r} cannot be scored: {reason}"
            done = {*run.terms, *run.values, *(f.site for f in getattr(run, "factors", ()))}
            scored = self.inspection.names("latent", "observed", "factor")
            name = next((name for name in scored if name not in done), scored[-1])
            return f"The model fails on the way to site {name!r}: {reason}"
        totals = dict(run.terms)
        for factor in getattr(run, "factors", ()):
            totals[factor.site] = factor.table.flatten(0, len(factor.variables) - 1).amax(0).sum()
        for name in self.sites:
            if name in totals and not totals[name].isfinite():
                return f"Site {name!r} has a log-probability of {totals[name].item()}."
        value, gradient = self.value_and_gradient(position)
        if not value.isfinite():
            return f"No values of {self.discrete_sites or list(self._shapes)} explain the data."
        for name, entries in self.slices.items():
            if not gradient[entries].isfinite().all():
                return f"The gradient with respect to site {name!r} is not finite."
        return None

    def _zeros(self) -> Tensor:
        return torch.zeros(self.size, dtype=torch.float64, device=self.device)

    def _split(self, position: Tensor) -> dict[str, Tensor]:
        if position.shape != (self.size,):
            raise ModelError(f"A position has shape ({self.size},), not {tuple(position.shape)}.")
        if position.dtype != torch.float64:
            position = position.double()
        parts = position.split_with_sizes(self._sizes) if self._sizes else ()
        return {
            name: part if len(shape) == 1 else part.reshape(shape)
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }

    def _join(self, run: InverseRun) -> Tensor:
        with torch.no_grad():
            run.run()
        return torch.cat([self._zeros()[:0], *(run.pieces[n].reshape(-1) for n in self._shapes)])

    def _new_density_run(self, inspection: Inspection, pieces: dict[str, Tensor]) -> DensityRun:
        kind = EnumeratedRun if self.discrete_sites else DensityRun
        return kind(inspection, pieces, idle=self._idle)

    def _enumerate(self, pieces: dict[str, Tensor]) -> EnumeratedRun:
        run = EnumeratedRun(self.inspection, pieces, idle=self._idle)
        run.run()
        return run


def _gradient(value: Tensor, position: Tensor) -> Tensor:
    if not value.requires_grad:
        return torch.zeros_like(position)
    return torch.autograd.grad(value, position, materialize_grads=True)[0]
