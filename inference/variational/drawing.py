"""Posterior draws from a trained guide."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.program import ModelError, check_names, map_draws, seeded
from inference.program.vectorise import draws_with_torch_alone
from inference.results import check_memory, to_arviz
from inference.results.module_state import capture
from inference.results.posterior import dense_data
from inference.variational.batches import cover
from inference.variational.enumeration import Enumeration
from inference.variational.pair import Pair
from inference.variational.rows import Batch
from inference.variational.sites import SetValues, Sites, frame_of, latents, record


def draw_posterior(
    pair: Pair,
    batch: Batch,
    draws: int,
    keep: Sequence[str] | None,
    seed: int | None,
    **labels: Any,
) -> Any:
    """An ArviZ result; `labels` are the `coords`, `dims` and `categories` of `to_arviz`."""
    with pair.evaluating(), torch.no_grad(), explaining_rounding(pair):
        with seeded(0):  # a guide that has just been loaded draws more numbers here
            prepare_trained(pair, batch)
        names = pair.inspection.names("latent", "deterministic")
        if keep is not None:
            names = check_names(keep, names, "keep")
        with pair.scope(), seeded(seed):
            drawer = _Drawer(pair, batch, names, keep is None)
            sites = {
                name: replace(pair.inspection.sites[name], shape=tuple(value.shape))
                for name, value in drawer.draw().items()
            }
            shapes = {name: site.shape for name, site in sites.items()}
            check_memory(shapes, draws, itemsize=pair.dtype.itemsize)
            arrays = drawer.draw_many(draws)
            registered = set(pair.parameters.unconstrained.values())
            module_state = capture(pair.given_model, pair.inspection, registered)
    observed = {
        name: value
        for name, value in dense_data(pair.inspection).items()
        if all(frame.size == frame.full_size for frame in pair.inspection.sites[name].plates)
    }
    return to_arviz(
        {
            "posterior": {name: array[None] for name, array in arrays.items()},
            # ArviZ drops an empty posterior, but predictions still need the number of draws.
            "sample_stats": {} if arrays else {"latent_count": np.zeros((1, draws), int)},
            "observed_data": observed,
        },
        {**pair.inspection.sites, **sites},
        attrs={"method": "variational"},
        params=pair.parameters.constrained(),
        module_state=module_state,
        **labels,
    )


@contextmanager
def explaining_rounding(pair: Pair) -> Iterator[None]:
    """Compiled steps work in float64, so a fit can end where float32 cannot run the model."""
    try:
        yield
    except torch.linalg.LinAlgError as error:
        if pair.dtype == torch.float64:
            raise
        raise ModelError(
            f"The model cannot be run at the guide's draws in {pair.dtype}: {error} Call "
            "torch.set_default_dtype(torch.float64) and fit again, or add more to the diagonal."
        ) from error


def prepare_trained(pair: Pair, batch: Batch) -> None:
    store = pair.parameters.unconstrained
    trained = set(store)
    try:
        pair.prepare(batch)
    finally:
        untrained = [name for name in store if name not in trained]
        for name in untrained:
            del store[name]
    if untrained:
        raise ModelError(
            f"The fit has no value for the parameters {untrained[:5]}. Use the model and guide "
            "that were fitted."
        )


class _Drawer:
    """One joint draw. A plate that takes its own batches is visited batch by batch."""

    def __init__(self, pair: Pair, batch: Batch, names: list[str], keeps_all: bool) -> None:
        self.pair, self.batch, self.names, self.keeps_all = pair, batch, names, keeps_all
        guide_run = pair.first_run[1]
        self.needs_model = not set(names) <= guide_run.sites.keys()
        self.enumeration = Enumeration(pair, batch) if pair.summed_out else None
        chosen = pair.plates_with_given_rows(batch)
        frames = {
            frame.name: frame
            for name in names
            for frame in pair.inspection.sites[name].plates
            if frame.size != frame.full_size and frame.name not in chosen
        }
        if len(frames) > 1 or not all(frame.vectorized for frame in frames.values()):
            raise ModelError(
                f"Plates {sorted(frames)} each take a random part of their rows, so their sites "
                "cannot be drawn whole. Name other sites with keep=[...], or turn subsampling off."
            )
        self.frame = next(iter(frames.values()), None)

    def draw_many(self, count: int) -> dict[str, np.ndarray]:
        guide_sites = self.pair.first_run[1].sites
        # A guide's own working memory is not traced; allow it several copies of its draws.
        working = 64 * sum(site["value"].numel() for site in guide_sites.values())
        if self.needs_model or self.pair.guide_runs_model:
            working += self.pair.inspection.bytes_per_run
        arrays = map_draws(
            self.draw,
            [],
            count=count,
            bytes_per_draw=working,
            sites=len(guide_sites),
            random=True,
            vectorise=self.frame is None and draws_with_torch_alone(self.draw),
        )
        self.draw()  # a flow caches its last draw, which must not be one of vmap's tensors
        return arrays

    def draw(self) -> dict[str, Tensor]:
        if self.frame is None:
            sites = self._run({})
            return {name: _value(sites, name) for name in self.names}
        plate = self.frame.name
        shared: dict[str, Tensor] = {}
        values: dict[str, Tensor] = {}
        for rows in cover(torch.arange(self.frame.full_size), self.frame.size):
            sites = self._run({**shared, plate: rows})
            shared = {
                name: site["value"]
                for name, site in latents(sites).items()
                if not frame_of(site, plate)
            }
            for name in self.names:
                value, dims = _value(sites, name), self.pair.inspection.sites[name].dims
                if plate not in dims:
                    values[name] = value
                    continue
                axis, shape = dims.index(plate), list(value.shape)
                shape[axis] = self.frame.full_size
                if name not in values:
                    values[name] = value.new_empty(shape)
                values[name].index_copy_(axis, rows.to(value.device), value)
        return values

    def _run(self, given: dict[str, Tensor]) -> Sites:
        pair, (args, kwargs) = self.pair, self.batch[:2]
        with pair.on(self.batch), SetValues(given):
            guide_run = record(pair.guide, args, kwargs)
            for name, site in latents(guide_run.sites).items():
                declared = pair.inspection.sites.get(name)
                if declared is None and self.keeps_all and not site["infer"].get("is_auxiliary"):
                    raise _in_some_draws(name)
                # A guide may pad a site with axes of size one, as torch.zeros(1) does a scalar.
                if declared and site["value"].dim() != len(declared.shape):
                    site["value"] = site["value"].reshape(declared.shape)
            if pair.guide_runs_model or not self.needs_model:
                return guide_run.sites
            drawn = {**guide_run.plates, **latents(guide_run.sites)}
            values = {**given, **{name: site["value"] for name, site in drawn.items()}}
            if self.enumeration is None:
                model = SetValues(values)(pair.model)
            else:
                model = self.enumeration.posterior_model(values)
            return {**guide_run.sites, **record(model, args, kwargs).sites}


def _value(sites: Sites, name: str) -> Tensor:
    if name not in sites:
        raise _in_some_draws(name)
    return sites[name]["value"].as_subclass(Tensor)


def _in_some_draws(name: str) -> ModelError:
    return ModelError(f"Site {name!r} exists in some draws only. Leave it out with keep=[...].")
