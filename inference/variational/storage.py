"""The file format of a saved fit: safetensors, with a JSON description in its header."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributions import Transform, constraints
from torch.distributions.transforms import _InverseTransform

from inference.files import replacing
from inference.program import ModelError
from inference.variational.parameters import Parameters

FORMAT, VERSION = "pyro-models fit", 1


def write_fit(
    path: str | os.PathLike,
    parameters: Parameters,
    series: dict[str, Tensor],
    notes: dict,
    training: Any = None,
) -> None:
    """Write the file beside ``path`` and then move it there, so a failure loses nothing."""
    keys: dict[Tensor, str] = {}

    def key_of(tensor: Tensor) -> str:
        return keys.setdefault(tensor, str(len(keys)))

    with parameters.scope():
        state = {**parameters.module_state(), **parameters.unbound_state}
        description = {
            "params": {name: key_of(value) for name, value in parameters.unconstrained.items()},
            "constraints": {
                name: _describe(parameters.constraints[name], key_of)
                for name in parameters.unconstrained
            },
            "modules": {name: key_of(value) for name, value in state.items()},
            "series": {name: key_of(value) for name, value in series.items()},
            "notes": notes,
        }
        if training is not None:
            description["training"] = _describe(training, key_of)
        tensors = {
            key: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            for tensor, key in keys.items()
        }
    text = json.dumps(description)
    header = {"format": FORMAT, "version": str(VERSION), "fit": text}
    with replacing(path) as draft:
        save_file(tensors, draft, metadata={**header, "checksum": _checksum(text, tensors)})


def _checksum(text: str, tensors: dict[str, Tensor]) -> str:
    """Safetensors notices a cut-off file, but not changed bytes."""
    checksum = zlib.crc32(text.encode())
    for key in sorted(tensors):
        tensor = tensors[key]
        checksum = zlib.crc32(f"{key} {tensor.dtype} {tuple(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return str(checksum)


def read_fit(path: str | os.PathLike) -> tuple[dict, dict[str, Tensor]]:
    """The description and the tensors that it refers to."""
    if os.path.isdir(path):
        raise IsADirectoryError(f"{path} is a folder. Give the file that fit.save wrote.")
    try:
        with safe_open(os.fspath(path), framework="pt") as file:
            header = file.metadata() or {}
            if header.get("format") != FORMAT:
                raise ValueError(f"{path} holds tensors, but was not written by fit.save.")
            if header.get("version") != str(VERSION):
                raise ValueError(
                    f"{path} has format version {header.get('version')}, and this release reads "
                    f"version {VERSION}. Upgrade pyro-models."
                )
            names = file.keys()
            tensors = {key: file.get_tensor(key).clone() for key in names}
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or was not written by fit.save: {error}") from error
    if _checksum(header.get("fit", ""), tensors) != header.get("checksum"):
        raise ValueError(f"{path} is damaged: its checksum is wrong. Restore it, or fit again.")
    return json.loads(header["fit"]), tensors


@torch.no_grad()
def overwrite_parameters(parameters: Parameters, description: dict, tensors: dict) -> str | None:
    """Load into parameters that exist already. If one does not fit, name it and change nothing."""
    saved = {
        name: tensors[key]
        for part in ("params", "modules")
        for name, key in description[part].items()
    }
    live = {**parameters.unconstrained, **parameters.module_state()}
    for name, tensor in live.items():
        if name not in saved or saved[name].shape != tensor.shape:
            return name
    for name, tensor in live.items():
        tensor.copy_(saved[name])
    for name in description["params"]:
        if name not in live:  # a branch made it later in the run
            constraint = rebuild(description["constraints"][name], tensors)
            parameters.add(name, nn.Parameter(saved[name]), constraint)
    return None


def restore_parameters(parameters: Parameters, description: dict, tensors: dict) -> None:
    """Fill the modules that exist now; the rest are filled when the programs first run."""
    saved = {name: tensors[key] for name, key in description["modules"].items()}
    _resize_buffers(parameters, saved)
    live = parameters.module_state()
    for name, tensor in live.items():
        # Modules that a function merely names may be renamed; their registered parameters
        # still arrive through the store.
        if name not in saved and name.partition(":")[0] in ("model", "guide"):
            raise ModelError(
                f"The file has no value for {name!r}. Pass the model and guide that were fitted."
            )
        if name in saved and saved[name].shape != tensor.shape:
            raise ModelError(
                f"The saved {name!r} has shape {tuple(saved[name].shape)}, but this model or guide "
                f"has {tuple(tensor.shape)}. Build them with the sizes that were used for the fit."
            )
    parameters.unbound_state = saved
    parameters.bind_module_state()
    live = parameters.module_state()
    owned = {key: live[name] for name, key in description["modules"].items() if name in live}
    for name, key in description["params"].items():
        if key not in owned:
            parameters.unbound_names.add(name)
        parameters.unconstrained[name] = owned[key] if key in owned else nn.Parameter(tensors[key])
        parameters.constraints[name] = rebuild(description["constraints"][name], tensors)


def _resize_buffers(parameters: Parameters, saved: dict[str, Tensor]) -> None:
    """Offer buffers of another size to their modules, some of which hold data of any length."""
    for label, module in parameters.modules.items():
        resized = {
            path: saved[f"{label}:{path}"]
            for path, buffer in module.named_buffers()
            if saved.get(f"{label}:{path}", buffer).shape != buffer.shape
        }
        if resized:
            with suppress(RuntimeError):  # the caller names what still does not fit
                module.load_state_dict(resized, strict=False)


def _describe(value: Any, key_of: Any) -> Any:
    if isinstance(value, constraints.Constraint):
        fields = {name: _describe(field, key_of) for name, field in vars(value).items()}
        return {"constraint": _class_name(type(value)), "fields": fields}
    if isinstance(value, Transform):  # within a constraint
        state = {**vars(value), "_cached_x_y": (None, None)}
        if not isinstance(value, _InverseTransform):
            state["_inv"] = None  # only a cache
        return {"transform": _class_name(type(value)), "fields": _describe(state, key_of)}
    if isinstance(value, Tensor):
        return {"tensor": key_of(value)}
    if isinstance(value, np.ndarray):
        return {
            "array": key_of(
                torch.from_numpy(value.astype(np.int64) if value.dtype.kind == "u" else value)
            )
        }
    if isinstance(value, dict):
        return {"dict": _describe(list(map(list, value.items())), key_of)}
    if isinstance(value, tuple):
        return {"tuple": _describe(list(value), key_of)}
    if isinstance(value, list):
        return [_describe(item, key_of) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"Cannot save {value!r}: a state may hold only tensors and plain values.")
    return value


def rebuild(description: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(description, list):
        return [rebuild(item, tensors) for item in description]
    if not isinstance(description, dict):
        return description
    if "tensor" in description:
        return tensors[description["tensor"]]
    if "array" in description:
        return tensors[description["array"]].numpy()
    for container in (dict, tuple):
        if container.__name__ in description:
            return container(rebuild(description[container.__name__], tensors))
    # Only classes that are already defined can be named: nothing is imported or run.
    if "transform" in description:
        known = {_class_name(kind): kind for kind in _subclasses(Transform)}
        if description["transform"] not in known:
            raise ValueError(f"Import the transform {description['transform']} before loading.")
        transform: Any = object.__new__(known[description["transform"]])
        vars(transform).update(rebuild(description["fields"], tensors))
        return transform
    kinds = {_class_name(kind): kind for kind in _subclasses(constraints.Constraint)}
    if (kind := kinds.get(description["constraint"])) is None:
        raise ValueError(f"Import the constraint {description['constraint']} before loading.")
    if kind is type(constraints.real):
        return constraints.real
    constraint: Any = object.__new__(kind)
    vars(constraint).update(
        {name: rebuild(field, tensors) for name, field in description["fields"].items()}
    )
    return constraint


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
