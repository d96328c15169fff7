"""Prior and posterior predictions, and the pointwise log-likelihood."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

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
from inference.results.categories import (
    categorical_arguments,
    categories_of,
    check_codes,
    check_label_order,
)
from inference.results.export import MODULE_STATE, read_group, stored_params, to_arviz
from inference.results.module_state import lent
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
    if isinstance(draws, bool) or not isinstance(draws, int | np.integer) or draws < 1:
        raise ModelError(f"draws must be a positive whole number, not {draws!r}.")
    check_label_order(categories_of(categorical_arguments(model, args, kwargs)), coords)
    with PYRO_LOCK, evaluation_mode(model), seeded(seed):
        inspection = _inspect(model, args, kwargs, torch.float64, check_data=False)
        redrawn = [n for n in inspection.names("observed") if not inspection.sites[n].pinned]
        names = _select([*inspection.names("latent", "deterministic"), *redrawn], keep)
        arrays, sites = simulate(inspection, {}, (1, int(draws)), names, redrawn)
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
    posterior = _Posterior(post, resample)
    posterior.check_categories(categorical_arguments(model, args, kwargs), coords)
    with PYRO_LOCK, lent(posterior.module_state, model), evaluation_mode(model), seeded(seed):
        inspection = posterior.inspect(model, args, kwargs, check_data=False)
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
    posterior = _Posterior(post, resample)
    posterior.check_categories(categorical_arguments(model, args, kwargs), coords)
    with PYRO_LOCK, lent(posterior.module_state, model), evaluation_mode(model), seeded(seed):
        inspection = posterior.inspect(model, args, kwargs, check_data=True)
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
        "observed_data": _dense_data(inspection),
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


def _select(names: list[str], keep: Sequence[str] | None) -> list[str]:
    if keep is None:
        return names
    check_names(keep, names, "keep")
    return _as_names(keep)


def _as_names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _dense_data(inspection: Inspection) -> dict[str, torch.Tensor]:
    data = inspection.observed_data
    return {name: value for name, value in data.items() if value.layout == torch.strided}


def _matching_data(inspection: Inspection, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The data that a prediction can be compared with."""
    return {
        name: value
        for name, value in _dense_data(inspection).items()
        if name in arrays and arrays[name].shape[2:] == value.shape
    }


class _Posterior:
    """The draws and learned parameters of a result, less those named in `resample`."""

    def __init__(self, result: Any, resample: Sequence[str]) -> None:
        dataset = read_group(result, "posterior")
        if not dataset and (statistics := read_group(result, "sample_stats")):
            dataset = statistics.drop_vars(statistics.data_vars)  # a model without latents
        self.params = stored_params(result)
        self.module_state = stored_params(result, MODULE_STATE)
        self.data = read_group(result, "observed_data")
        if dataset is None or not {"chain", "draw"} <= set(getattr(dataset, "dims", ())):
            raise ModelError(
                "The second argument must be an ArviZ result whose posterior has chain and draw "
                f"axes, as inference.sample and fit.sample return; got {type(result).__name__}."
            )
        self.dataset = dataset.transpose("chain", "draw", ...)
        self.shape = dataset.sizes["chain"], dataset.sizes["draw"]
        if 0 in self.shape:
            raise ModelError("The posterior holds no draws.")
        self.draws = self.dataset.data_vars
        self.resample = _as_names(resample)
        self.categories = json.loads(dataset.attrs.get("categories", "{}"))
        self.observed = set(dataset.attrs.get("observed_sites", "").splitlines())
        self.observed.update(self.data.data_vars if self.data is not None else ())
        self.params = {n: value for n, value in self.params.items() if n not in self.resample}
        dtypes = {str(item.dtype) for item in (*self.draws.values(), *self.params.values())}
        single = any("float32" in d for d in dtypes) and not any("float64" in d for d in dtypes)
        self.dtype = torch.float32 if single else torch.float64

    def check_categories(
        self, columns: Mapping[str, Any], coords: Mapping[str, Any] | None
    ) -> None:
        """Codes keep their meaning, unless they number an axis whose effects are drawn afresh."""
        check_label_order(categories_of(columns), coords)
        axes = {
            dim for name in self.resample if name in self.draws for dim in self.draws[name].dims
        }
        fresh = {self.dataset.sizes[dim] for dim in axes - {"chain", "draw"}}
        held = {place: old for place, old in self.categories.items() if len(old) not in fresh}
        check_codes(columns, held)

    def inspect(
        self,
        model: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        check_data: bool,
    ) -> Inspection:
        """Check the model at the first draw, and refuse a parameter that the result lacks."""
        values = {
            name: torch.tensor(array[0, 0].values)
            for name, array in self.draws.items()
            if name not in self.resample and array.dtype.kind in "biuf"
        }
        inspection = _inspect(
            model, args, kwargs, self.dtype, check_data, params=self.params, values=values
        )
        allowed = [*inspection.names("latent", "observed"), *inspection.free_params]
        check_names(self.resample, allowed, "resample")
        for name in inspection.free_params:
            if name not in self.params and name not in self.resample:
                raise ModelError(
                    f"The result does not carry the learned parameter {name!r}, which would "
                    "restart from its initial value. Use the whole result of fit.sample(...), or "
                    f"pass resample=[{name!r}] if the initial value is what you want."
                )
        return inspection

    def latents(self, inspection: Inspection, also_fresh: Iterable[str] = ()) -> dict[str, Any]:
        """Draws of the latents that are not resampled, as (chains * draws, *site shape)."""
        latents, fresh = {}, {*self.resample, *also_fresh}
        for name in inspection.names("latent"):
            if name in fresh:
                continue
            if name not in self.draws:
                raise ModelError(
                    f"The result has no draws of the latent site {name!r}. Keep it when sampling, "
                    f"or pass resample=[{name!r}] to draw it afresh from the model."
                )
            array, shape = self.draws[name].values, inspection.sites[name].shape
            if array.shape[2:] != shape:
                raise ModelError(
                    f"Site {name!r} has shape {shape} with these arguments, but {array.shape[2:]} "
                    f"in the result. For new groups or rows, pass resample=[{name!r}] to draw "
                    "fresh values. For some of the training groups, keep their plate at its full "
                    "size: make the number of groups an argument of the model."
                )
            latents[name] = array.reshape(self.shape[0] * self.shape[1], *shape)
        return latents

    def labels(
        self, inspection: Inspection, latents: Iterable[str], dims: Mapping[str, Any] | None
    ) -> dict[str, np.ndarray]:
        """The result's coordinates that still apply: along reused latents and unchanged data."""
        sources = {name: self.draws[name] for name in latents}
        for name, value in _dense_data(inspection).items():
            old = None if self.data is None else self.data.get(name)
            if old is not None and np.array_equal(old.values, value.cpu(), equal_nan=True):
                sources[name] = old
        labels = {dim: self.dataset[dim].values for dim in ("chain", "draw")}
        for name, array in sources.items():
            if name not in (dims or {}):
                shared = set(inspection.sites[name].dims) & set(array.dims)
                labels |= {dim: array[dim].values for dim in shared}
        return labels
