"""Build an ArviZ result, and read one back."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from inference import collector
from inference.program import ModelError, Site, check_names
from inference.results.arviz_loading import load_arviz

_PARAMS, MODULE_STATE = "learned_params", "module_state"
_PARAMS_FORMAT = 1
_WITHOUT_DRAWS = ("observed_data", "constant_data", _PARAMS, MODULE_STATE)


def to_arviz(
    groups: Mapping[str, Mapping[str, Any]],
    sites: Mapping[str, Site] | None = None,
    *,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    attrs: Mapping[str, Any] | None = None,
    params: Mapping[str, Any] | None = None,
    module_state: Mapping[str, Any] | None = None,
    categories: Mapping[str, Sequence[Any]] | None = None,
) -> Any:
    """An `InferenceData` on ArviZ 0.x and a `DataTree` on 1.x. Arrays are not copied.

    Args:
        groups: Arrays by group and name, such as `{"posterior": {"mu": ...}}`. Each has shape
            (chain, draw, *site shape), except in `observed_data`. Empty groups are left out.
        sites: Site descriptions, whose plates name the axes.
        coords: Labels along named axes.
        dims: Names for the axes of a site, in place of those from its plates.
        attrs: Attributes of each group with draws. Booleans are stored as integers.
        params: Constrained values of `pyro.param`s, for `predict` and `log_likelihood`.
        module_state: Likewise, the other weights and buffers of the model's modules.
        categories: Likewise, what the codes of each categorical argument stood for.
    """
    arviz, xarray = load_arviz(), collector.load("xarray")
    sites, coords, dims = sites or {}, coords or {}, dims or {}
    check_labels(sites, coords, dims)
    attributes = {
        key: int(value) if isinstance(value, bool) else value
        for key, value in {"inference_library": "pyro-models", **(attrs or {})}.items()
        if value is not None
    }
    # Kept as text, since observed_data leaves out sparse data and may be dropped to save space.
    observed = [name for name, site in sites.items() if site.kind == "observed"]
    if observed:
        attributes["observed_sites"] = "\n".join(observed)
    if categories:
        attributes["categories"] = json.dumps(categories)
    datasets: dict[str, Any] = {}
    learned = {_PARAMS: params or {}, MODULE_STATE: module_state or {}}
    numbered = {
        group: {f"param_{i}": value for i, value in enumerate(values.values())}
        for group, values in learned.items()
    }
    for group, arrays in {**groups, **numbered}.items():
        if not arrays:
            continue
        leading = () if group in _WITHOUT_DRAWS else ("chain", "draw")
        for name in arrays if leading else ():
            if name in leading:
                raise ModelError(f"ArviZ reserves the name {name!r}. Rename that site.")
        variables = {}
        sizes: dict[str, int] = {}
        for name, value in arrays.items():
            array = _as_array(value)
            wanted = _wanted_dims(group, name, sites, dims)
            axes = list(leading)
            for axis, size in enumerate(array.shape[len(leading) :]):
                dim = wanted[axis] if len(wanted) == array.ndim - len(leading) else None
                if dim in arrays or dim in ("chain", "draw"):
                    dim = f"{dim}_dim"
                if dim is None or dim in axes or sizes.setdefault(dim, size) != size:
                    dim = f"{name}_dim_{axis}"
                axes.append(dim)
            variables[name] = axes, array
        if group in learned:
            # Parameter names hold characters that netCDF forbids, so they travel as text.
            notes = {"format_version": _PARAMS_FORMAT, "names": json.dumps(list(learned[group]))}
            datasets[group] = xarray.Dataset(variables, attrs=notes)
        else:
            labels = _labels(variables.values(), coords)
            datasets[group] = xarray.Dataset(variables, labels, attributes if leading else {})
    if not arviz.__version__.startswith("0."):
        return xarray.DataTree.from_dict(_without_slashes(datasets))
    return arviz.InferenceData(**datasets)


def _without_slashes(datasets: dict[str, Any]) -> dict[str, Any]:
    """A `DataTree` reads a slash as a path, so it becomes a dot, which `read_group` undoes."""
    names = {name for dataset in datasets.values() for name in dataset.variables}
    stored = {}
    for name in sorted(name for name in names if "/" in name):
        stored[name] = name.replace("/", ".")
        while stored[name] in names:
            stored[name] += "_"
        names.add(stored[name])
    if not stored:
        return datasets
    note = json.dumps({new: old for old, new in stored.items()})
    return {
        group: _renamed(dataset, stored).assign_attrs(original_names=note)
        for group, dataset in datasets.items()
    }


def _renamed(dataset: Any, names: Mapping[str, str]) -> Any:
    present = {*dataset.variables, *dataset.dims}
    return dataset.rename({old: new for old, new in names.items() if old in present})


def check_labels(
    sites: Mapping[str, Site],
    coords: Mapping[str, Any] | None,
    dims: Mapping[str, Sequence[str]] | None,
) -> None:
    """Refuse `coords` and `dims` that do not fit `sites`. Cheap enough to call before a run."""
    if not sites:
        return
    dims = dims or {}
    check_names(dims, sites, "dims")
    sizes: dict[str, set[int]] = {"chain": set(), "draw": set()}
    for name, site in sites.items():
        names = _wanted_dims("posterior", name, sites, dims)
        if len(names) != len(site.shape):
            raise ModelError(f"dims gives {list(names)} for site {name!r} of shape {site.shape}.")
        for dim, size in zip(names, site.shape, strict=True):
            sizes.setdefault(dim, set()).add(size)
    check_names(coords or {}, sizes, "coords")
    for dim, labels in (coords or {}).items():
        if sizes[dim] and len(labels) not in sizes[dim]:
            raise ModelError(
                f"coords gives {len(labels)} labels for {dim!r}, which has size {max(sizes[dim])}."
            )


def _labels(variables: Iterable[tuple], coords: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """For each axis, the labels given if they fit, and otherwise numbers."""
    return {
        dim: np.asarray(coords[dim]) if len(coords.get(dim, ())) == size > 0 else np.arange(size)
        for axes, array in variables
        for dim, size in zip(axes, array.shape, strict=True)
    }


def _wanted_dims(
    group: str, name: str, sites: Mapping[str, Site], dims: Mapping[str, Sequence[str]]
) -> Sequence[str]:
    if group in (_PARAMS, MODULE_STATE) or group.endswith("sample_stats"):
        return ()
    site, given = sites.get(name), dims.get(name)
    given = [given] if isinstance(given, str) else given
    if site is None:
        return given or ()
    if group != "log_likelihood":
        return site.dims if given is None else given
    renamed = dict(zip(site.dims, given or (), strict=False))
    return [renamed.get(dim, dim) for dim in site.pointwise_dims]


def _as_array(value: Any) -> np.ndarray:
    return value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)


def read_group(result: Any, group: str) -> Any:
    """One group of a result as an `xarray.Dataset`, or None if it has no such group."""
    if hasattr(result, "children"):
        dataset = result[group].to_dataset() if group in result.children else None
    else:
        dataset = getattr(result, group, None)
    note = getattr(dataset, "attrs", {}).get("original_names")
    return dataset if note is None else _renamed(dataset, json.loads(note))


def stored_params(result: Any, group: str = _PARAMS) -> dict[str, torch.Tensor]:
    """The `pyro.param` values that a result carries, or its `MODULE_STATE`."""
    dataset = read_group(result, group)
    if dataset is None:
        return {}
    if dataset.attrs.get("format_version") != _PARAMS_FORMAT:
        raise ModelError("This result's parameters are in a newer format. Upgrade pyro-models.")
    names = json.loads(dataset.attrs["names"])
    return {name: torch.tensor(dataset[f"param_{i}"].values) for i, name in enumerate(names)}
