"""Log importance weights, log p(x, z) - log q(z): of all rows together, or of each on its own."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inference.program.sites import masked
from inference.variational.enumeration import Enumeration
from inference.variational.pair import Pair
from inference.variational.rows import Batch
from inference.variational.sites import (
    SetValues,
    Site,
    Sites,
    frame_of,
    is_deterministic,
    is_point_mass,
    latents,
    log_prob,
    record,
)
from inference.variational.summing import Density, Enumerate, sum_out


class Draw(NamedTuple):
    """One run of the guide and the model.

    ``proposal`` has the guide's random sites. ``target`` has the model's sites, less what the
    guide adds without drawing: the Jacobians of its point masses, and its factors.
    """

    target: list[Density]
    proposal: list[Density]
    plates: Sites

    def values(self) -> dict[str, Tensor]:
        return {site["name"]: site["value"] for site, _ in self.proposal}

    def log_weight(self) -> list[Density]:
        return [*self.target, *((site, -values) for site, values in self.proposal)]


def is_random(site: Site) -> bool:
    return not site["is_observed"] and not is_point_mass(site["fn"])


def subsampled_plates(site: Site) -> list[Any]:
    return [f for f in site["cond_indep_stack"] if f.full_size not in (None, f.size)]


def own_scale(site: Site) -> Any:
    """The site's scale without the factors that make batches stand for all rows."""
    return site["scale"] * math.prod(f.size / f.full_size for f in subsampled_plates(site))


class Weigher:
    """Runs a prepared pair for its weights, with the latents that the guide lacks summed out.

    Attributes:
        batch_dims: How many batch axes the sites use.
        plate: A plate whose rows have independent weights, or None if they share one.
    """

    def __init__(self, pair: Pair, batch: Batch) -> None:
        self.pair = pair
        self._marked = Enumeration(pair, batch).model if pair.summed_out else None
        with torch.no_grad():
            sites = [site for run in pair.run(batch) for site in run.sites.values()]
            self.batch_dims = max(log_prob(s).dim() for s in sites if not is_deterministic(s))
        self.plate = self._row_plate(batch)

    def draw(self, batch: Batch, particle_dims: int = 0) -> Draw:
        dims = self.batch_dims + particle_dims
        model_run, guide_run = self.pair.run(batch, self._model(dims))
        target, proposal = sum_out(self.pair, model_run, dims)[0], []
        for site in guide_run.sites.values():
            if is_random(site):
                proposal.append((site, masked(log_prob(site), site)))
            elif not is_deterministic(site):
                target.append((site, -masked(log_prob(site), site)))
        return Draw(target, proposal, {**guide_run.plates, **model_run.plates})

    def by_row(self, density: Density, plate: str | None) -> Tensor:
        """Sum over all but particles and rows: ``(particles, rows)``, with 1 for an absent axis."""
        site, values = density
        values = _padded(values, self.batch_dims + 1)
        frame = frame_of(site, plate) if plate else None
        if frame is None:
            return values.reshape(len(values), -1).sum(-1, keepdim=True)
        values = values.movedim(frame.dim, 1)
        return values.reshape(*values.shape[:2], -1).sum(-1)

    def _model(self, dims: int) -> Callable:
        return self.pair.model if self._marked is None else Enumerate(-1 - dims)(self._marked)

    def _row_plate(self, batch: Batch) -> str | None:
        with torch.no_grad():
            first = self.draw(batch)
        sites = [site for site, _ in first.proposal]
        names = [
            frame.name
            for frame in (sites[0]["cond_indep_stack"] if sites else ())
            if frame.vectorized and frame.size > 0 and all(frame_of(s, frame.name) for s in sites)
        ]
        names.sort(key=lambda name: name != self.pair.plate)
        rows = {name: site["value"] for name, site in first.plates.items()}
        with SetValues(rows):
            return next((name for name in names if self._rows_are_apart(batch, name)), None)

    def _rows_are_apart(self, batch: Batch, plate: str) -> bool:
        """Whether new values for some rows leave the other rows, and all else, as they were."""
        pair = self.pair
        with torch.no_grad():
            first, second = (latents(pair.run(batch)[1].sites) for _ in range(2))
        if first.keys() != second.keys():
            return False
        frames = {name: frame for name in first if (frame := frame_of(first[name], plate))}
        others = first.keys() - frames.keys()
        if not frames or not all(first[n]["value"].equal(second[n]["value"]) for n in others):
            return False
        size = next(iter(frames.values())).size

        def totals(changed: Tensor) -> tuple[Tensor, bool]:
            values = {name: site["value"].detach() for name, site in first.items()}
            for name, frame in frames.items():
                old, new = values[name], second[name]["value"]
                if -frame.dim + first[name]["fn"].event_dim <= old.dim():
                    axes = -1 - frame.dim + first[name]["fn"].event_dim
                    values[name] = new.where(changed.to(old.device).view(-1, *[1] * axes), old)
            local = [values[n].requires_grad_() for n in frames if values[n].is_floating_point()]
            with torch.enable_grad(), torch.random.fork_rng(), pair.on(batch), SetValues(values):
                model = pair.guide if pair.guide_runs_model else self._model(self.batch_dims)
                run = record(model, batch.args, batch.kwargs)
                for site in run.sites.values():
                    site["fn"] = site["infer"].get("prior", site["fn"])
                densities = sum_out(pair, run, self.batch_dims)[0]
                inside = sum(self.by_row(d, plate) for d in densities if frame_of(d[0], plate))
                outside = sum(d[1].sum() for d in densities if not frame_of(d[0], plate))
            outside = torch.as_tensor(outside)
            slopes: tuple = ()
            if local and outside.requires_grad:
                slopes = torch.autograd.grad(outside, local, allow_unused=True)
            row_totals = torch.zeros(1, size) if isinstance(inside, int) else inside.detach().cpu()
            found = torch.cat([row_totals[0], outside.detach().cpu().view(1).to(row_totals)])
            return found, any(slope is not None for slope in slopes)

        some = torch.rand(size) < 0.5
        some[0], some[-1] = True, False
        before, reads_rows = totals(torch.zeros_like(some))
        return not reads_rows and all(
            torch.allclose(totals(changed)[0][kept], before[kept], 1e-5, 1e-6, equal_nan=True)
            for changed in (some, ~some)
            for kept in [torch.cat([~changed, torch.tensor([True])])]
        )


def _padded(values: Tensor, dims: int) -> Tensor:
    return values.reshape((1,) * (dims - values.dim()) + values.shape)
