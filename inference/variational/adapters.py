"""Let Pyro's autoguides take discrete latents, flat priors and priors without a mean."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from pyro import poutine
from pyro.distributions import ImproperUniform
from pyro.infer.autoguide import (
    AutoGuide,
    AutoHierarchicalNormalMessenger,
    AutoNormalMessenger,
    AutoRegressiveMessenger,
)
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.poutine.block_messenger import BlockMessenger
from pyro.poutine.messenger import Messenger, _context_wrap
from torch import Tensor
from torch.distributions import biject_to

from inference.program import ModelError
from inference.program.sites import is_plate, unwrap
from inference.variational.sites import Site, Sites, feasible_value, is_point_mass, latents
from inference.variational.supports import TrueSupports, with_true_supports

_CONTINUOUS_ONLY = {
    kind.get_posterior
    for kind in (AutoNormalMessenger, AutoHierarchicalNormalMessenger, AutoRegressiveMessenger)
}


def is_discrete_latent(site: Site) -> bool:
    if site["is_observed"] or is_plate(site) or is_point_mass(site["fn"]):
        return False
    return bool(site["fn"].support.is_discrete)


class _WithoutDiscrete(Messenger):
    def _pyro_sample(self, msg: Site) -> None:
        if is_discrete_latent(msg):
            msg["stop"] = True
            if msg["value"] is None and msg["fn"].has_enumerate_support:
                msg["value"] = msg["fn"].enumerate_support()[0]  # a draw would not compile


def without_discrete(model: Callable) -> Callable:
    """The model with its discrete latents hidden, so that a guide leaves them to be summed out."""
    return _WithoutDiscrete()(model)


def latents_only(program: Callable) -> Callable:
    return poutine.block(
        program, hide_fn=lambda msg: msg["type"] == "sample" and msg["is_observed"]
    )


def needs_discrete_hidden(messenger: Any) -> bool:
    return getattr(type(messenger), "get_posterior", None) in _CONTINUOUS_ONLY


def as_plain_guide(messenger: Any) -> Callable:
    """A guide that runs a model, as one that only draws its latents."""

    def guide(*args: Any, **kwargs: Any) -> Any:
        given: Any = poutine.messenger.unwrap(messenger)
        model = given._model
        runnable = _with_hidden_flat_priors(model[0])
        given._model = (without_discrete(runnable) if needs_discrete_hidden(given) else runnable,)
        try:
            return latents_only(messenger)(*args, **kwargs)
        finally:
            given._model = model

    return guide


class _StartFlatPriors(Messenger):
    def __init__(self, chosen: Callable[[Site], bool | None] = lambda site: True) -> None:
        self.chosen = chosen

    def _pyro_sample(self, msg: Site) -> None:
        if msg["value"] is None and _is_flat(msg) and self.chosen(msg):
            msg["value"] = feasible_value(msg)


def with_flat_priors(model: Callable) -> Callable:
    """The model with a value for each flat prior, from which it could not draw one."""
    return _StartFlatPriors()(_with_hidden_flat_priors(model))


def _with_hidden_flat_priors(model: Callable) -> Callable:
    """No handler outside a ``poutine.block`` sees what it hides, so one is put inside it."""
    handler, inner = _layers(model)
    if handler is None:
        return model
    inner = _with_hidden_flat_priors(inner)
    if isinstance(handler, BlockMessenger):
        inner = _StartFlatPriors(handler.hide_fn)(inner)
    return handler(inner)


def declare_true_supports(guide: Any) -> None:
    """From now on an autoguide sees the true support of each prior, wherever it runs its model."""
    for field in ("_model", "_followed"):
        if hasattr(guide, field):
            setattr(guide, field, (_inside_start(getattr(guide, field)[0]),))


def _inside_start(model: Callable) -> Callable:
    """The starting value must lie in the true support too."""
    handler, inner = _layers(model)
    if isinstance(handler, InitMessenger):
        return handler(_inside_start(inner))
    return model if isinstance(handler, TrueSupports) else with_true_supports(model)


def _layers(model: Callable) -> tuple[Any, Callable]:
    """The outermost handler that wraps a program, if any, and what it wraps."""
    wrapper: Any = getattr(model, "func", None)
    if getattr(wrapper, "func", None) is _context_wrap:
        return wrapper.args
    return None, model


class _WithoutLoops(Messenger):
    """Pyro's messenger guides size a new parameter by its plates, and fail on a Python loop."""

    def _pyro_inspect(self, msg: Site) -> None:
        msg["cond_indep_stack"] = tuple(f for f in msg["cond_indep_stack"] if f.vectorized)


def _is_flat(site: Site) -> bool:
    return isinstance(unwrap(site["fn"]), ImproperUniform)


def _or_feasible(start: Callable) -> Callable:
    """Pyro starts a latent at a draw or the mean of its prior, which not every prior has."""

    def safe_start(site: Site) -> Tensor | None:
        if site["fn"].support.is_discrete:
            return None
        with suppress(NotImplementedError):
            value = start(site)
            if value is None or value.isfinite().all():
                return value
        return feasible_value(site)

    return safe_start


@contextmanager
def starting_safely(guide: Any) -> Iterator[None]:
    """Around the first run of an autoguide, or of a guide that runs the model."""
    holder, field = guide, "init_loc_fn"
    if isinstance(guide, AutoGuide):
        holder, field = _layers(guide.model)[0], "init_fn"
        # Some guides run the model once more, to find which sites depend on which.
        if original := getattr(guide, "_original_model", None):
            guide._original_model = (without_discrete(with_flat_priors(original[0])),)
    if not (isinstance(holder, InitMessenger) or needs_discrete_hidden(holder)):
        yield
        return
    given = getattr(holder, field)
    setattr(holder, field, _or_feasible(given))
    try:
        with _WithoutLoops():
            yield
    finally:
        setattr(holder, field, given)


def suit_to_priors(messenger: Any, prior: Sites) -> None:
    """Two of Pyro's guides are built on the prior's mean or draws, which it may lack."""
    sites = {n: site for n, site in latents(prior).items() if not is_discrete_latent(site)}
    if isinstance(messenger, AutoHierarchicalNormalMessenger):
        with_mean = [name for name, site in sites.items() if _has_mean(site)]
        if messenger._hierarchical_sites is None and len(with_mean) < len(sites):
            messenger._hierarchical_sites = with_mean
    elif isinstance(messenger, AutoRegressiveMessenger):
        for name in (name for name, site in sites.items() if _is_flat(site)):
            raise ModelError(
                f"AutoRegressiveMessenger shifts draws from the prior, but that of {name!r} is "
                "flat. Use AutoNormalMessenger, or a proper prior."
            )


@torch.no_grad()
def _has_mean(site: Site) -> bool:
    try:
        return bool(biject_to(site["fn"].support).inv(site["fn"].mean).isfinite().all())
    except NotImplementedError:
        return False
