"""Run a model forward at given values of its latents, for many draws."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from pyro.distributions.util import broadcast_shape
from torch import Tensor

from inference.program import Inspection, ModelError, Site, is_rejection, map_draws
from inference.program.checks import check_observed_shape
from inference.program.errors import UnseenSite
from inference.program.run import Run
from inference.program.sites import Message, masked, name_axes, value_shape
from inference.program.vectorise import draw
from inference.results.memory import check_memory


class _ForwardRun(Run):
    """Latents take their `given` values or are drawn. So do the observed sites in `redrawn`."""

    def __init__(
        self,
        inspection: Inspection,
        given: Mapping[str, Tensor],
        redrawn: frozenset[str],
        score: bool,
    ) -> None:
        super().__init__(inspection.program)
        self.inspection, self.given, self.redrawn, self.scores = inspection, given, redrawn, score
        self.skips_mode = False  # The inspection may not have drawn or scored these sites.
        self.values: dict[str, Tensor] = {}
        self.drawn: dict[str, Tensor] = {}
        self.log_probs: dict[str, Tensor] = {}

    def run(self) -> None:
        try:
            super().run()
        except Exception as error:
            if not is_rejection(error):
                raise
            name = self.current or next(
                (n for n in self.inspection.sites if n not in self.values), None
            )
            reason = str(error).partition(", but found")[0]
            raise ModelError(
                f"A draw cannot be carried through to site {name!r}: {reason}. Check the "
                "arguments, and narrow any prior so wide that its draws overflow."
            ) from error

    def _site(self, msg: Message) -> Site:
        if msg["name"] not in self.inspection.sites:
            raise UnseenSite(msg["name"], self.values)
        return self.inspection.sites[msg["name"]]

    def _value(self, msg: Message, shape: tuple[int, ...]) -> Tensor:
        name = msg["name"]
        if name in self.given:
            return self.given[name]
        try:
            self.drawn[name] = draw(msg["fn"], shape)
        except NotImplementedError:
            raise ModelError(
                f"Site {name!r} cannot be drawn, as its distribution is improper or has no "
                "sampler. Give it a proper distribution."
            ) from None
        return self.drawn[name]

    def latent(self, msg: Message) -> Tensor:
        value = self.values[self._site(msg).name] = self._value(msg, value_shape(msg))
        if self.scores and msg["name"] in self.redrawn:
            self.log_probs[msg["name"]] = msg["fn"].log_prob(value)
        return value

    def observed(self, msg: Message) -> None:
        site = self._site(msg)
        if site.name in self.redrawn:
            value = self._value(msg, _redrawn_shape(msg))
            # Later statements may index with the value, so it keeps an integer dtype.
            integer = site.discrete and msg["value"].dtype == torch.int64
            msg["value"] = value.long() if integer else value
        self.values[site.name] = msg["value"]
        if self.scores and site.kind == "observed":
            if site.name in self.redrawn:
                self.log_probs[site.name] = msg["fn"].log_prob(value)
            else:
                self.log_probs[site.name] = masked(self.log_prob(msg), msg)

    def factor(self, msg: Message) -> None:
        self.values.setdefault(msg["name"], msg["value"])

    def deterministic(self, msg: Message) -> None:
        self.values[msg["name"]] = self.inspection.restore_nan(msg["name"], msg["value"])


def _redrawn_shape(msg: Message) -> tuple[int, ...]:
    """The distribution's shape, widened to the data's where no plate says otherwise."""
    shape = tuple(value_shape(msg))
    try:
        joint = list(broadcast_shape(shape, msg["value"].shape))
    except ValueError:
        return shape  # The old data was passed along with new covariates.
    check_observed_shape(msg)
    for plate in msg["cond_indep_stack"]:
        if plate.vectorized and plate.size > 0:
            joint[plate.dim - len(msg["fn"].event_shape)] = plate.size
    return tuple(joint)


def simulate(
    inspection: Inspection,
    latents: Mapping[str, np.ndarray],
    shape: tuple[int, int],
    names: Sequence[str],
    redrawn: Sequence[str] = (),
    pointwise: bool = False,
) -> tuple[dict[str, np.ndarray], dict[str, Site]]:
    """The values, or the `pointwise` log-likelihoods, of the sites in `names` at each draw.

    Args:
        latents: Arrays of shape (chains * draws, *site shape). Other latents are drawn.
        shape: (chains, draws), which leads the shape of each array returned.
        redrawn: The observed sites to draw afresh.

    Returns:
        The arrays, and the sites' descriptions with the shapes that were drawn.
    """
    sites, dtype = dict(inspection.sites), inspection.repairs.dtype
    fresh = [name for name in inspection.names("latent") if name not in latents]
    to_draw = frozenset([*redrawn, *fresh])

    def run_at(given: Mapping[str, Tensor], score: bool) -> _ForwardRun:
        run = _ForwardRun(inspection, given, to_draw, score)
        run.run()
        return run

    def named(row: Sequence[Tensor]) -> dict[str, Tensor]:
        return {name: value.to(sites[name].value) for name, value in zip(latents, row, strict=True)}

    def outputs(run: _ForwardRun) -> dict[str, Tensor]:
        if pointwise:
            skipped = torch.zeros((), dtype=dtype)  # in a branch that this draw did not take
            return {name: sites[name].pointwise(run.log_probs.get(name, skipped)) for name in names}
        values = {name: run.values[name] for name in names if name in run.values}
        if inspection.repairs.fill_nan:
            # A masked entry may lack its covariates, and then there is nothing to predict.
            for name, value in values.items():
                kept = sites[name].kept
                if kept is not None and name not in latents:
                    kept = kept.reshape(kept.shape + (1,) * (value.dim() - kept.dim()))
                    values[name] = torch.where(kept, value.to(dtype), math.nan)
        return values

    with torch.no_grad():
        given = named([torch.tensor(array[0]) for array in latents.values()])
        first = run_at(given, score=True)
        # Noise from outside any site, such as NumPy's, would be shared by a whole chunk.
        repeatable = _same(first, run_at(given | first.drawn, score=True))
    shapes = {name: tuple(value.shape) for name, value in outputs(first).items()}
    remedy = "Thin the draws, pass fewer rows at a time, or name the sites you need in keep."
    needed = check_memory(shapes, math.prod(shape), remedy, dtype.itemsize)
    arrays = map_draws(
        lambda *row: outputs(run_at(named(row), score=pointwise)),
        list(latents.values()),
        count=math.prod(shape),
        bytes_per_draw=inspection.bytes_per_run + 4 * needed // math.prod(shape),
        sites=len(sites),
        random=bool(to_draw),
        vectorise=repeatable,
    )
    for name, drawn in shapes.items():
        site = sites[name]
        if not pointwise and drawn != site.shape:
            event_dim = len(drawn) - first.log_probs.get(name, first.values[name]).dim()
            sites[name] = replace(
                site, shape=drawn, dims=name_axes(name, drawn, site.plates, event_dim)
            )
    return {name: a.reshape(*shape, *a.shape[1:]) for name, a in arrays.items()}, sites


def _same(first: _ForwardRun, second: _ForwardRun) -> bool:
    pairs = ((first.values, second.values), (first.log_probs, second.log_probs))
    return all(
        a.keys() == b.keys()
        and all(
            a[name].shape == b[name].shape
            and torch.allclose(a[name].to_dense(), b[name].to_dense(), 0, 0, equal_nan=True)
            for name in a
        )
        for a, b in pairs
    )
