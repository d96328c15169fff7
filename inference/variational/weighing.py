"""Draw the importance weights by which a trained guide is judged."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from pyro.distributions import MultivariateNormal
from torch import Tensor

from inference.program import elbo_scope, map_draws, seeded
from inference.program.vectorise import draws_with_torch_alone
from inference.variational.batch_checks import check_split
from inference.variational.batch_choice import choose_batches
from inference.variational.batches import Slices, cover, lengths
from inference.variational.diagnosis import Weights
from inference.variational.drawing import explaining_rounding, prepare_trained
from inference.variational.joint_normal import JointNormal
from inference.variational.pair import Pair
from inference.variational.rows import Batch
from inference.variational.sites import SetValues, frame_of, is_point_mass, latents
from inference.variational.weights import Draw, Weigher, own_scale, subsampled_plates

ROWS = 100  # how many are examined when each row has a weight of its own


def draw_weights(pair: Pair, whole: Batch, draws: int, seed: int | None) -> Weights:
    with pair.evaluating(), torch.no_grad(), elbo_scope(False), explaining_rounding(pair):
        with seeded(0):
            batch, weigher = _prepare(pair, whole)
        with pair.scope(), seeded(seed):
            return _weights(weigher, batch, draws)


def _prepare(pair: Pair, whole: Batch) -> tuple[Batch, Weigher]:
    """Some of the rows, if they can stand alone, since each draw runs a network on all given."""
    has_network = bool(pair.parameters.layer_weights())
    if has_network and not pair.autoguides and max(lengths(whole).values(), default=0) > ROWS:
        with suppress(ValueError, RuntimeError, IndexError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            data = choose_batches(pair, whole, ROWS, None, lambda batch: batch)
            if isinstance(data, Slices):
                batch = data.take(data.epoch_rows()[0])
                prepare_trained(pair, batch)
                with pair.scope():
                    if (weigher := Weigher(pair, batch)).plate == pair.plate:
                        check_split(pair, data, batch)
                        return batch, weigher
    prepare_trained(pair, whole)
    with pair.scope():
        return whole, Weigher(pair, whole)


def _weights(weigher: Weigher, batch: Batch, draws: int) -> Weights:
    pair, plate = weigher.pair, weigher.plate
    first = weigher.draw(batch)
    if not first.proposal:
        return Weights(
            missing="the guide draws nothing at random, so it gives a point and no uncertainty",
            remedy="For uncertainty, fit with guide=None or use inference.sample.",
        )
    parts = {f.name: f for site, _ in first.log_weight() for f in subsampled_plates(site)}
    parts.pop(plate, None)
    frame = next(iter(parts.values()), None)
    given = pair.plates_with_given_rows(batch)
    if frame is not None and (
        plate or len(parts) > 1 or not frame.vectorized or frame.name in given
    ):
        return Weights(
            missing=f"a weight needs all the rows of {sorted(parts)}, but a run sees only some",
            remedy="Call diagnose with arguments that turn subsampling off.",
        )
    rows = {name: site["value"] for name, site in first.plates.items()}

    def log_weights() -> dict[str, Tensor]:
        if frame is not None:
            return {"": _over_all_rows(weigher, batch, frame)}
        with SetValues(rows):
            inside, outside = _totals(weigher, weigher.draw(batch), plate)
        return {"": inside[:: -(-len(inside) // ROWS)] if plate else outside[None]}

    size = sum(value.numel() for value in first.values().values())
    found = map_draws(
        log_weights,
        [],
        count=draws,
        bytes_per_draw=2 * pair.inspection.bytes_per_run + 64 * size,
        sites=len(first.target),
        random=True,
        vectorise=draws_with_torch_alone(log_weights),
    )
    log_weights()  # a flow caches its last draw, which must not be one of vmap's tensors
    return Weights(
        np.asarray(found[""], float),
        by_row=plate is not None,
        point_estimates=_point_estimates(pair, batch, rows),
        size=size,
        full_covariance=len(first.proposal) == 1
        and isinstance(first.proposal[0][0]["fn"], MultivariateNormal),
        has_flow=any(isinstance(g, JointNormal) and g.flow_weights() for g in pair.autoguides),
    )


def _totals(weigher: Weigher, draw: Draw, plate: str | None) -> tuple[Any, Any]:
    """The log weight of each row of the plate, and that of the sites outside it, in float64."""
    # A scale that all sites share changes the loss and not the posterior.
    unit = own_scale(draw.proposal[0][0])
    unit = unit if torch.as_tensor(unit).numel() == 1 else 1.0
    inside: Any = 0.0
    outside: Any = 0.0
    for site, values in draw.log_weight():
        total = weigher.by_row((site, values.double() * (own_scale(site) / unit)), plate)[0]
        if plate and frame_of(site, plate):
            inside = inside + total
        else:
            outside = outside + total[0]
    return inside, outside


def _over_all_rows(weigher: Weigher, batch: Batch, frame: Any) -> Tensor:
    """One log weight from a plate that takes its own batches, which are visited in turn."""
    shared: dict[str, Tensor] = {}
    total: Any = 0.0
    for index, rows in enumerate(cover(torch.arange(frame.full_size), frame.size)):
        with SetValues({**shared, frame.name: rows}):
            draw = weigher.draw(batch)
        shared = {s["name"]: s["value"] for s, _ in draw.proposal if not frame_of(s, frame.name)}
        inside, outside = _totals(weigher, draw, frame.name)
        unseen = min(frame.size, frame.full_size - index * frame.size)
        total = total + inside[-unseen:].sum()
    return (total + outside)[None]


def _point_estimates(pair: Pair, batch: Batch, rows: dict[str, Tensor]) -> tuple[str, ...]:
    with SetValues(rows):
        first, second = (latents(pair.run(batch)[1].sites) for _ in range(2))
    return tuple(
        name
        for name, site in first.items()
        if name in second
        and name in pair.inspection.sites
        and is_point_mass(site["fn"])
        and torch.equal(site["value"], second[name]["value"])
    )
