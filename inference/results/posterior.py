"""A result read as the posterior that a prediction starts from."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.program import Inspection, ModelError, check_names
from inference.results.categories import categories_of, check_codes, check_label_order
from inference.results.export import MODULE_STATE, read_group, stored_params


class Posterior:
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
        self.resample = [resample] if isinstance(resample, str) else list(resample)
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

    def first_draw(self) -> dict[str, Tensor]:
        """A point at which to check the model."""
        return {
            name: torch.tensor(array[0, 0].values)
            for name, array in self.draws.items()
            if name not in self.resample and array.dtype.kind in "biuf"
        }

    def check_params(self, inspection: Inspection) -> None:
        """Refuse an unknown name in `resample`, and a parameter that the result lacks."""
        allowed = [*inspection.names("latent", "observed"), *inspection.free_params]
        check_names(self.resample, allowed, "resample")
        for name in inspection.free_params:
            if name not in self.params and name not in self.resample:
                raise ModelError(
                    f"The result does not carry the learned parameter {name!r}, which would "
                    "restart from its initial value. Use the whole result of fit.sample(...), or "
                    f"pass resample=[{name!r}] if the initial value is what you want."
                )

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
        for name, value in dense_data(inspection).items():
            old = None if self.data is None else self.data.get(name)
            if old is not None and np.array_equal(old.values, value.cpu(), equal_nan=True):
                sources[name] = old
        labels = {dim: self.dataset[dim].values for dim in ("chain", "draw")}
        for name, array in sources.items():
            if name not in (dims or {}):
                shared = set(inspection.sites[name].dims) & set(array.dims)
                labels |= {dim: array[dim].values for dim in shared}
        return labels


def dense_data(inspection: Inspection) -> dict[str, Tensor]:
    """The observed values that a result can hold."""
    data = inspection.observed_data
    return {name: value for name, value in data.items() if value.layout == torch.strided}
