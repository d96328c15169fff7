"""Exact sums over discrete latents, by tensor variable elimination."""

from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import TraceEnum_ELBO
from pyro.poutine.messenger import Messenger
from torch import Tensor

from inference.program import ModelError, seeded
from inference.program.sites import masked
from inference.variational.pair import Pair
from inference.variational.pyro_sums import with_exact_sums
from inference.variational.rows import Batch
from inference.variational.sites import (
    SetValues,
    Sites,
    is_deterministic,
    latents,
    log_prob,
    record,
)
from inference.variational.summing import Enumerate, sum_out


def needs_enumeration(pair: Pair) -> bool:
    guide_sites = pair.first_run[1].sites.values()
    return bool(pair.summed_out) or any(
        site["infer"].get("enumerate") and not pair.guide_runs_model for site in guide_sites
    )


class _WithoutDivergence(Messenger):
    """Leave out the guide's sites, and the priors of those that it draws."""

    def __init__(self, guide_sites: Sites) -> None:
        self.guide_sites = guide_sites

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.guide_sites:
            # With a plain False, a model without observations would leave nothing to differentiate.
            msg["mask"] = torch.tensor(False)


class Enumeration:
    """Sums out the latents that the guide lacks, and those that it marks for enumeration."""

    def __init__(self, pair: Pair, batch: Batch) -> None:
        self.pair = pair
        sites = [site for run in pair.first_run for site in run.sites.values()]
        self.batch_dims = max(log_prob(site).dim() for site in sites if not is_deterministic(site))
        self.model = self._marking(pair.model, set(pair.summed_out))
        self.objective = with_exact_sums(TraceEnum_ELBO(max_plate_nesting=self.batch_dims))
        self._pathwise = not pair.guide_runs_model and all(
            site["fn"].has_rsample and not site["infer"].get("enumerate")
            for site in latents(pair.first_run[1].sites).values()
        )
        self._check_supported()
        with torch.no_grad(), pair.on(batch):
            self._check_broadcasting(batch)
            with pyro.validation_enabled():
                self.objective.loss(self.model, pair.guide, *batch.args, **batch.kwargs)

    def loss(self, batch: Batch, kl_weight: Any = None) -> Tensor:
        """The negative ELBO. A ``kl_weight`` changes its gradient, and never its value."""
        loss = self._estimate(batch)
        if kl_weight is None or not torch.is_grad_enabled():
            return loss
        # Sites within one sum cannot be scaled apart, so the likelihood gets a run of its own.
        with _WithoutDivergence(self.pair.first_run[1].sites):
            misfit = self._estimate(batch)
        annealed = kl_weight * loss + (1 - kl_weight) * misfit
        return loss.detach() + (annealed - annealed.detach())

    def posterior_model(self, values: dict[str, Tensor]) -> Callable:
        """The model given the guide's ``values``, with the other latents drawn conditionally."""

        def model(*args: Any, **kwargs: Any) -> Any:
            enumerated = Enumerate(-1 - self.batch_dims)(SetValues(values)(self.model))
            with poutine.block():
                run = record(enumerated, args, kwargs)
            elimination = sum_out(self.pair, run, self.batch_dims)[1]
            uniforms = {
                name: torch.rand(v.batch_shape, dtype=torch.float64, device=table.device)
                for name, v in elimination.variables.items()
                for table in [elimination.joints[name].table]
            }
            drawn = {name: site["value"] for name, site in run.plates.items()}
            for name, state in elimination.draw(uniforms).items():
                site = run.sites[name]
                value = site["value"].reshape(-1, *site["fn"].event_shape)[state]
                extra = value.dim() - len(self.pair.inspection.sites[name].shape)
                drawn[name] = value.reshape(value.shape[extra:])
            return SetValues({**drawn, **values})(self.pair.model)(*args, **kwargs)

        return model

    def _estimate(self, batch: Batch) -> Tensor:
        """Our own sums compile; Pyro's objective serves a guide with discrete sites."""
        if self._pathwise:
            enumerated = Enumerate(-1 - self.batch_dims)(self.model)
            model_run, guide_run = self.pair.run(batch, enumerated)
            terms = sum_out(self.pair, model_run, self.batch_dims)[0]
            for site in guide_run.sites.values():
                if not is_deterministic(site):
                    terms.append((site, -masked(log_prob(site), site)))
            return -torch.stack([(site["scale"] * values).sum() for site, values in terms]).sum()
        arguments = self.model, self.pair.guide, *batch.args
        with self.pair.on(batch):
            if not torch.is_grad_enabled():
                return torch.tensor(self.objective.loss(*arguments, **batch.kwargs))
            return self.objective.differentiable_loss(*arguments, **batch.kwargs)

    @staticmethod
    def _marking(model: Callable, names: set[str]) -> Callable:
        def configure(site: Any) -> Any:
            if site["type"] != "sample":
                return {}
            if site["name"] in names:
                return {"enumerate": "parallel", "expand": False, "num_samples": None}
            return {"enumerate": None}

        return poutine.infer_config(model, config_fn=configure)

    def _check_supported(self) -> None:
        model_run, guide_run = self.pair.first_run
        if self.pair.shared_masks:
            raise ModelError(
                f"Site {self.pair.shared_masks[0][0]!r} is masked in the model. When discrete "
                "latents are summed out, the guide needs the same poutine.mask."
            )
        # Pyro's estimator gives a sampled site no credit for terms outside its plates.
        scored: dict[str, set] = {}
        for name, site in model_run.sites.items():
            plates = {frame.name for frame in site["cond_indep_stack"] if frame.vectorized}
            for earlier, needed in scored.items():
                if not needed <= plates and not is_deterministic(site):
                    raise ModelError(
                        f"Site {name!r} comes after {earlier!r} but outside its plate, which would "
                        "bias the gradient when other latents are summed out. Give the guide "
                        "every discrete latent, and mark none for enumeration."
                    )
            drawn = guide_run.sites.get(name)
            if drawn and not drawn["fn"].has_rsample and not drawn["infer"].get("enumerate"):
                scored[name] = plates

    def _check_broadcasting(self, batch: Batch) -> None:
        """At the first and last states, each table must agree with a plain run of the model."""
        guide_run = record(self.pair.guide, *batch[:2])
        names = set(self.pair.summed_out) | {
            name
            for name, site in latents(guide_run.sites).items()
            if site["infer"].get("enumerate") == "parallel" and not site["infer"].get("num_samples")
        }
        values = {
            name: site["value"]
            for name, site in {**guide_run.plates, **guide_run.sites}.items()
            if name not in names
        }
        remedy = (
            f"The model must broadcast over extra left axes of {sorted(names)} for them to be "
            "summed out: use them elementwise, inside their plates, and index with "
            "pyro.ops.indexing.Vindex. Or draw them in the guide."
        )
        model = SetValues(values)(self._marking(self.pair.model, names))
        try:
            with seeded(0):
                tables = record(poutine.enum(model, -1 - self.batch_dims), *batch[:2])
            terms = {
                name: log_prob(site)
                for name, site in tables.sites.items()
                if not is_deterministic(site)
            }
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            raise ModelError(f"{remedy} It raised: {error}") from error
        for end in (0, -1):
            states = {name: site["value"] for name, site in tables.plates.items()}
            for name in names & tables.sites.keys():
                site = tables.sites[name]
                state = site["value"].reshape(-1, *site["fn"].event_shape)[end]
                states[name] = state.expand(self.pair.inspection.sites[name].shape)
            with seeded(0):
                plain = record(SetValues({**values, **states})(self.pair.model), *batch[:2]).sites
            for name, table in terms.items():
                entry = table[(end,) * max(table.dim() - self.batch_dims, 0)]
                expected = log_prob(plain[name])
                if entry.numel() > expected.numel() or not torch.allclose(
                    entry, expected, rtol=1e-3, atol=1e-4, equal_nan=True
                ):
                    raise ModelError(f"Site {name!r} changes under enumeration. {remedy}")
