"""Bring each kind of guide to the point where it can be run with its model."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from pyro.infer.autoguide import AutoDiscreteParallel, AutoGuideList

from inference.program import inspect_model
from inference.variational import adapters, guide_checks
from inference.variational.guides import messenger_guides
from inference.variational.joint_normal import MovingJointNormal
from inference.variational.rows import Batch, with_rows
from inference.variational.sites import (
    Sites,
    latents,
    record,
    runs_model,
)
from inference.variational.small_shapes import with_exact_draws

if TYPE_CHECKING:
    from inference.variational.pair import Pair


def repaired_guide(pair: "Pair", batch: Batch, prior: Sites, repairs: Any) -> Callable:
    """A guide that runs the model needs its repairs; a hand-written one needs its own."""
    may_run_model = any(isinstance(guide, MovingJointNormal) for guide in pair.autoguides)
    if may_run_model or messenger_guides(pair.given_guide):
        return repairs(pair.given_guide)
    if pair.autoguides:
        return with_exact_draws(pair.given_guide, prior)
    guide = with_rows(pair.given_guide, batch)
    own_repairs = inspect_model(guide, *batch[:2], dtype=pair.dtype).repairs
    return with_exact_draws(own_repairs(pair.given_guide), prior)


def adapt_messengers(pair: "Pair", batch: Batch, prior: Sites, repairs: Any) -> None:
    """Start the guides that run a model. That run stands for ours only if it has every site."""
    for messenger in messenger_guides(pair.given_guide):
        adapters.suit_to_priors(messenger, prior)
        plain = repairs(adapters.as_plain_guide(messenger))
        with adapters.starting_safely(messenger), torch.no_grad():
            drawn = record(with_rows(plain, batch), *batch[:2]).sites
        if runs_model(pair.given_guide):
            lacking = latents(prior).keys() - drawn.keys()
            own_model = messenger.model == pair.given_model
            hides = any(adapters.is_discrete_latent(prior[name]) for name in lacking)
            pair.guide_runs_model = own_model and not hides
            if not pair.guide_runs_model:
                pair.guide = repairs(adapters.as_plain_guide(pair.given_guide))


def prime_autoguides(pair: "Pair", batch: Batch, repairs: Any) -> None:
    """Autoguides hide their first run of the model from outer handlers, so wrap the model."""
    fresh = [guide for guide in pair.autoguides if guide.prototype_trace is None]
    models = [guide._model for guide in fresh]
    starts = ExitStack()
    try:
        for guide in fresh:
            starts.enter_context(adapters.starting_safely(guide))
            model = with_rows(repairs(adapters.with_flat_priors(guide.model)), batch)
            takes_discrete = isinstance(guide, AutoDiscreteParallel | AutoGuideList)
            guide._model = (model if takes_discrete else adapters.without_discrete(model),)
        if fresh:
            with torch.enable_grad(), pair.on(batch):
                pair.guide(*batch.args, **batch.kwargs)
    finally:
        starts.close()
        for guide, model in zip(fresh, models, strict=True):
            guide._model = model
        # This explains the shape error that such a guide may just have raised.
        guide_checks.check_splittable(pair.autoguides, pair.plate_sizes)
