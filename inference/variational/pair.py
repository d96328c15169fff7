"""A model and a guide, checked against each other once and then run together at every step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import pyro
import torch
from pyro.infer.autoguide import AutoGuide, AutoGuideList

from inference.program import Inspection, Repairs, evaluation_mode, inspect_model, prepare_arguments
from inference.program.scopes import model_scope
from inference.variational import adapters, guide_checks, guide_setup, structure, supports
from inference.variational.automatic import automatic_guide, plan_automatic_guide, resumable_plan
from inference.variational.bound_sources import study_bounds
from inference.variational.guides import autoguides, covered_sites, messenger_guides
from inference.variational.logarithms import log_parameters
from inference.variational.parameters import Parameters
from inference.variational.rows import Batch, Rows, declared_plates, resized_plates, with_rows
from inference.variational.sites import (
    Feasible,
    Recorder,
    SetValues,
    Sites,
    latents,
    record,
    runs_model,
    split_run,
)
from inference.variational.support_checks import fixed_sites


class Pair:
    """Owns the parameters of a model and guide. Its methods run inside :meth:`scope`.

    :meth:`prepare` sets ``model`` and ``guide`` (the programs with any repairs), ``inspection``,
    ``summed_out`` (discrete latents that the guide lacks) and ``first_run``.
    """

    def __init__(self, model: Callable, guide: Callable | None, plate: str) -> None:
        if not callable(model) or not (guide is None or callable(guide)):
            raise TypeError(
                "The model and the guide come first, and must be functions or modules; got "
                f"{type(model).__name__} and {type(guide).__name__}. Pass None for an automatic "
                "guide."
            )
        if isinstance(guide, type):
            raise TypeError(f"Pass a guide, such as {guide.__name__}(model), and not its class.")
        self.given_model, self.plate = model, plate
        self.given_guide: Any = None
        self.parameters = Parameters()
        self.parameters.watch("model", model)
        self.automatic_plan: dict[str, list[str]] | None = None
        self.resumed_plan: dict[str, list[str]] | None = None  # that of a checkpoint
        self.dtype = torch.get_default_dtype()
        self.autoguides: list[AutoGuide] = []
        # Whether autoguides see true supports in place of torch's; None until the model has run.
        self.true_supports: bool | None = None
        # The bounds that autoguides were built on, where those do not follow the model.
        self.fixed_bounds: dict[str, list[float]] = {}
        self.arguments_vary = False  # from step to step, other than by taking rows
        if guide is not None:
            self._set_guide(guide)

    def _set_guide(self, guide: Callable) -> None:
        self.given_guide, self.autoguides = guide, autoguides(guide)
        self.guide_runs_model = runs_model(guide)
        self.parameters.watch("guide", guide)

    def use_automatic_guide(self, plan: dict[str, list[str]]) -> None:
        self.automatic_plan = plan
        self._set_guide(automatic_guide(self.given_model, plan))

    def use_true_supports(self, needed: bool) -> None:
        self.true_supports = needed
        fresh = [guide for guide in self.autoguides if guide.prototype_trace is None]
        messengers = filter(adapters.needs_discrete_hidden, messenger_guides(self.given_guide))
        for guide in (*fresh, *messengers) if needed else ():
            adapters.declare_true_supports(guide)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Our parameters and dtype, no outer handlers, and none of Pyro's checks at each step."""
        with (
            model_scope(self.dtype, False),
            pyro.validation_enabled(False),
            self.parameters.scope(),
        ):
            yield

    def evaluating(self) -> AbstractContextManager[None]:
        """Eval mode, in which checks and draws leave BatchNorm's statistics alone."""
        return evaluation_mode(self.given_model, self.given_guide)

    @contextmanager
    def rehearsal(self) -> Iterator[Parameters]:
        """A scope whose new parameters are thrown away."""
        scratch = Parameters()
        scratch.unconstrained.update(self.parameters.unconstrained)
        scratch.constraints.update(self.parameters.constraints)
        with model_scope(self.dtype, False), pyro.validation_enabled(False), scratch.scope():
            yield scratch

    def arguments(self, args: tuple, kwargs: Any) -> Batch:
        return Batch(*prepare_arguments(args, kwargs, self.dtype))

    def adopt_dtype(self, batch: Batch | None = None) -> bool:
        """Compute in the dtype of the parameters; with a batch, also of those it would create."""
        dtypes = [self.parameters.floating_dtype()]
        if batch is not None:
            with self.rehearsal() as scratch:
                self.create_parameters(batch)
            dtypes.append(scratch.floating_dtype())
        known = [dtype for dtype in dtypes if dtype is not None]
        before, self.dtype = self.dtype, max(known, key=lambda d: d.itemsize, default=self.dtype)
        return self.dtype != before

    def accepts(self, batch: Batch) -> bool:
        """Whether the shapes of a batch suit the model."""
        try:
            self.inspect(batch)
        except (ValueError, RuntimeError, IndexError):
            return False
        return True

    def declared_plates(self, batch: Batch) -> Sites:
        """The model's plates as it declares them, up to any fault, which the checks will raise."""
        with self.rehearsal():
            self.create_parameters(batch)
            repairs = Repairs(self.dtype, values=True, operations=True)
            return declared_plates(repairs(self.given_model), batch, ignore_errors=True)

    def plates_with_given_rows(self, batch: Batch) -> set[str]:
        """The plates to which the model passes ``subsample=``."""
        plates = declared_plates(self.model, batch)
        return {name for name, site in plates.items() if site["value"] is not None}

    def inspect(self, batch: Batch) -> Inspection:
        """Check the model on a batch."""
        with self.rehearsal():
            self.create_parameters(batch)  # the model may read the guide's
            return inspect_model(with_rows(self.given_model, batch), *batch[:2], dtype=self.dtype)

    def prepare(self, batch: Batch, repairs: Any = None) -> None:
        """Check both programs and create their parameters. Call it outside :meth:`scope`."""
        self.inspection = self.inspect(batch)
        repairs = repairs or self.inspection.repairs
        self.model = repairs(self.given_model)
        with self.rehearsal(), torch.enable_grad():
            self.create_parameters(batch)
            with Feasible():
                prior = record(with_rows(self.model, batch), *batch[:2])
            self.bounds = study_bounds(self.inspection, latents(prior.sites))
            if self.given_guide is None:
                to_follow = self.bounds.can_change(self.arguments_vary)
                plan = plan_automatic_guide(prior.sites, self.plate, to_follow)
                self.use_automatic_guide(resumable_plan(plan, self.resumed_plan))
            if self.true_supports is None:
                priors = (site["fn"] for site in latents(prior.sites).values())
                self.use_true_supports(any(map(supports.overstates_support, priors)))
            self.guide = guide_setup.repaired_guide(self, batch, prior.sites, repairs)
        frames = (frame for site in prior.sites.values() for frame in site["cond_indep_stack"])
        self.plate_sizes = {frame.name: frame.size for frame in frames if frame.size > 0}
        self._chosen_by_model: set[str] = set()
        self.shared_masks: list[tuple[str, str]] = []
        self._known_sites: tuple | None = None
        with self.scope():
            self.create_parameters(batch)
            guide_setup.adapt_messengers(self, batch, prior.sites, repairs)
            if not self.guide_runs_model:
                self._chosen_by_model = self.plates_with_given_rows(batch)
            guide_setup.prime_autoguides(self, batch, repairs)
            self._chosen_by_model &= self._plates_drawn_by_guide(batch)
            with torch.no_grad():
                self._hold_model_to_guide()
                with self.on(batch), torch.enable_grad():
                    guide_run = record(self.guide, *batch[:2])
                self.log_parameters = log_parameters(guide_run.sites)
                guide_checks.check_sites(self, prior.sites, guide_run)
                self.first_run = self.run(batch)
            guide_checks.check_plates(*self.first_run)
            self.summed_out = guide_checks.missing_discrete(*self.first_run)
            if not self.guide_runs_model:
                structure.check_same_latents(*self.first_run, self.summed_out)
                self._known_sites = tuple(set(run.sites) for run in self.first_run)
            self.shared_masks = guide_checks.masks_to_share(self, *self.first_run)
            self.parameters.bind_module_state()

    @contextmanager
    def on(self, batch: Batch) -> Iterator[None]:
        """Within it, both programs see the same rows, weighted to stand for the whole data."""
        sizes = dict(self.plate_sizes)
        with ExitStack() as stack:
            rows = {}
            if self._chosen_by_model:
                plates = declared_plates(self.model, batch, self._chosen_by_model)
                rows = {name: site["value"] for name, site in plates.items()}
            if batch.split is not None:
                sizes[batch.split.plate] = batch.size
                stack.enter_context(Rows(batch))
            if rows:
                sizes.update({name: len(value) for name, value in rows.items()})
                stack.enter_context(SetValues(rows))
            if self.autoguides:
                stack.enter_context(resized_plates(self.autoguides, sizes))
            yield

    def run(self, batch: Batch, model: Callable | None = None) -> tuple[Recorder, Recorder]:
        """The sites of the model, or of ``model``, and of the guide, at one draw from the guide."""
        with self.on(batch):
            guide_run = record(self.guide, batch.args, batch.kwargs)
            if self.guide_runs_model:
                return split_run(guide_run)
            model_run = record(self.model if model is None else model, *batch[:2], guide_run)
        if self._known_sites not in (None, (model_run.sites.keys(), guide_run.sites.keys())):
            structure.check_same_latents(model_run, guide_run, self.summed_out)
        for model_name, guide_name in self.shared_masks:
            guide_run.sites[guide_name]["mask"] = model_run.sites[model_name]["mask"]
        return model_run, guide_run

    def plate_size(self) -> int | None:
        """How many rows the data plate stands for, if the model has one."""
        frames = (frame for site in self.inspection.sites.values() for frame in site.plates)
        sizes = (frame.full_size for frame in frames if frame.name == self.plate)
        return next((size for size in sizes if size and size > 0), None)

    def _hold_model_to_guide(self) -> None:
        """Note what autoguides took from their first run, and watch it if it could change."""
        fixed, branches = fixed_sites(self.autoguides), self.inspection.branches
        bounds = {
            name: supports.summarise_bounds(supports.confined(site["fn"]))
            for name, site in fixed.items()
            if not site["fn"].support.is_discrete
            and (branches or supports.has_own_bounds(site["fn"]))
        }
        self.fixed_bounds = bounds | self.fixed_bounds
        if self.autoguides and (branches or (bounds and self.arguments_vary)):
            drawn = [name for guide in self.autoguides for name in covered_sites(guide)]
            parts = getattr(self.given_guide, "combined_guides", [self.given_guide])
            closed = all(
                isinstance(part, AutoGuide) and not isinstance(part, AutoGuideList)
                for part in parts
            )
            self.model = structure.held_to(self.model, dict.fromkeys(drawn), closed, bounds)

    def create_parameters(self, batch: Batch) -> None:
        """Run the programs that make their own parameters. Autoguides wait for the checks."""
        parts = getattr(self.given_guide, "combined_guides", [self.given_guide])
        guides = [
            part for part in parts if callable(part) and not (autoguides(part) or runs_model(part))
        ]
        for program in (*guides, self.given_model):
            # A fault is raised again, and better explained, by the checks that follow.
            with suppress(Exception), torch.no_grad(), Feasible():
                with_rows(program, batch)(*batch.args, **batch.kwargs)

    def parameter_shapes(self, batch: Batch) -> dict[str, torch.Size]:
        """The shapes that new parameters would get if ``batch`` came first."""
        with self.rehearsal() as scratch:
            self.create_parameters(batch)
        return {name: tensor.shape for name, tensor in scratch.unconstrained.items()}

    def _plates_drawn_by_guide(self, batch: Batch) -> set[str]:
        """The plates whose rows the guide would draw at random, whatever the model passes."""
        if not self._chosen_by_model:
            return set()
        with resized_plates(self.autoguides, self.plate_sizes):
            plates = declared_plates(self.guide, batch._replace(rows=torch.arange(batch.size)))
        return {name for name, site in plates.items() if site["value"] is None}
