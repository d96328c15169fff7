"""Prior and posterior predictions, and the pointwise log-likelihood."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from inference.options import check_count
from inference.program import (
    PYRO_LOCK,
    Inspection,
    ModelError,
    Site,
    check_names,
    evaluation_mode,
    inspect_model,
    prepare_arguments,
    seeded,
)
from inference.results.categories import categorical_arguments, categories_of, check_label_order
from inference.results.export import to_arviz
from inference.results.module_state import lent
from inference.results.posterior import Posterior, dense_data
from inference.results.simulation import simulate


def prior_predictive(
    model: Callable[..., Any],
    *args: Any,
    draws: int = 500,
    kwargs: Mapping[str, Any] | None = None,
    seed: int | None = None,
    keep: Sequence[str] | None = None,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
) -> Any:
    """Draw every site from the prior, in float64; observed sites are redrawn.

    Returns:
        An ArviZ result with groups `prior` (latent and deterministic sites),
        `prior_predictive` (observed sites) and `observed_data`. Each site in the first two
        has shape (1, draws, *site shape).
    """
    draws = check_count("draws", draws)
    check_label_order(categories_of(categorical_arguments(model, args, kwargs)), coords)
    with PYRO_LOCK, evaluation_mode(model), seeded(seed):
        inspection = _inspect(model, args, kwargs, torch.float64, check_data=False)
        redrawn = [n for n in inspection.names("observed") if not inspection.sites[n].pinned]
        names = _select([*inspection.names("latent", "deterministic"), *redrawn], keep)
        arrays, sites = simulate(inspection, {}, (1, draws), names, redrawn)
    groups = {
        "prior": {name: array for name, array in arrays.items() if name not in redrawn},
        "prior_predictive": {name: array for name, array in arrays.items() if name in redrawn},
        "observed_data": _matching_data(inspection, arrays),
    }
    return to_arviz(groups, sites, coords=coords, dims=dims)


def predict(
    model: Callable[..., Any],
    post: Any,
    *args: Any,
    resample: Sequence[str] = (),
    kwargs: Mapping[str, Any] | None = None,
    seed: int | None = None,
    keep: Sequence[str] | None = None,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
) -> Any:
    """Redraw the observed sites once for each posterior draw, with modules in eval mode.

    Args:
        post: A result from `sample` or `fit.sample`, or any ArviZ result with a posterior.
        *args: The model's arguments, old or new. Observed values may be left out, and those
            passed are not copied into the prediction.
        resample: Latents to draw afresh from the model, such as the effects of new groups.
        keep: The sites to return; by default all.

    Returns:
        An ArviZ result whose `posterior_predictive` group holds the observed, deterministic
        and resampled sites, each of shape (chain, draw, *site shape).
    """
    posterior = Posterior(post, resample)
    posterior.check_categories(categorical_arguments(model, args, kwargs), coords)
    with PYRO_LOCK, lent(posterior.module_state, model), evaluation_mode(model), seeded(seed):
        inspection = _inspect_at(posterior, model, args, kwargs, check_data=False)
        latents = posterior.latents(inspection, also_fresh=posterior.observed)
        # A former latent that is now conditioned on is a what-if, to be held at its value.
        redrawn = [
            name
            for name in inspection.names("observed")
            if name in posterior.resample
            or not (inspection.sites[name].pinned or name in posterior.draws)
        ]
        fresh = [name for name in inspection.names("latent") if name not in latents]
        names = _select([*redrawn, *fresh, *inspection.names("deterministic")], keep)
        if not names:
            raise ModelError("The model has no observed or deterministic site to predict.")
        arrays, sites = simulate(inspection, latents, posterior.shape, names, redrawn)
    groups = {"posterior_predictive": arrays, "observed_data": _matching_data(inspection, arrays)}
    coords = posterior.labels(inspection, latents, dims) | dict(coords or {})
    return to_arviz(groups, sites, coords=coords, dims=dims)


def log_likelihood(
    model: Callable[..., Any],
    post: Any,
    *args: Any,
    resample: Sequence[str] = (),
    kwargs: Mapping[str, Any] | None = None,
    seed: int | None = None,
    keep: Sequence[str] | None = None,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
) -> Any:
    """log p(y_i | latents) for each observation and posterior draw; arguments as in `predict`.

    Factors, deterministic sites and masked entries are left out, and scales are not applied.

    Returns:
        An ArviZ result that `arviz.loo` accepts. In its `log_likelihood` group each observed
        site has shape (chain, draw, *batch shape), or (chain, draw, unmasked entries).
    """
    posterior = Posterior(post, resample)
    posterior.check_categories(categorical_arguments(model, args, kwargs), coords)
    with PYRO_LOCK, lent(posterior.module_state, model), evaluation_mode(model), seeded(seed):
        inspection = _inspect_at(posterior, model, args, kwargs, check_data=True)
        for name in inspection.names("latent"):
            if name in posterior.observed:
                raise ModelError(f"Site {name!r} has no data to score. Pass its observed values.")
        latents = posterior.latents(inspection)

        def score() -> tuple[dict[str, np.ndarray], dict[str, Site]]:
            scored = [name for name, site in inspection.sites.items() if site.has_likelihood]
            names = _select([name for name in scored if name not in posterior.draws], keep)
            return simulate(inspection, latents, posterior.shape, names, pointwise=True)

        arrays, sites = inspection.with_all_branches(score)
        if not arrays:
            raise ModelError("The model has no observed site to score. Pass its data as obs=.")
    groups = {
        "posterior": {n: a.reshape(*posterior.shape, *a.shape[1:]) for n, a in latents.items()},
        "log_likelihood": arrays,
        "observed_data": dense_data(inspection),
    }
    coords = posterior.labels(inspection, latents, dims) | dict(coords or {})
    return to_arviz(
        groups,
        sites,
        coords=coords,
        dims=dims,
        params=posterior.params,
        module_state=posterior.module_state,
        categories=posterior.categories,
    )


def _inspect(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    dtype: torch.dtype,
    check_data: bool,
    **known: Any,
) -> Inspection:
    args, kwargs = prepare_arguments(args, kwargs, dtype)
    inspection = inspect_model(model, args, kwargs, dtype=dtype, check_data=check_data, **known)
    if inspection.met_nan and not check_data:
        # Only the full check can tell whether the missing covariates are all masked.
        inspection = inspect_model(model, args, kwargs, dtype=dtype, **known)
    for site in inspection.sites.values():
        for plate in site.plates:
            if plate.name in inspection.random_plates:
                raise ModelError(
                    f"Plate {plate.name!r} picks {plate.size} of its {plate.full_size} rows at "
                    "random, so draws would not line up with the data. Make subsample_size an "
                    "argument of the model and pass None here."
                )
    return inspection


def _inspect_at(
    posterior: Posterior,
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    check_data: bool,
) -> Inspection:
    known = {"params": posterior.params, "values": posterior.first_draw()}
    inspection = _inspect(model, args, kwargs, posterior.dtype, check_data, **known)
    posterior.check_params(inspection)
    return inspection


def _select(names: list[str], keep: Sequence[str] | None) -> list[str]:
    return names if keep is None else check_names(keep, names, "keep")


def _matching_data(inspection: Inspection, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The data that a prediction can be compared with."""
    return {
        name: value
        for name, value in dense_data(inspection).items()
        if name in arrays and arrays[name].shape[2:] == value.shape
    }
