"""The file format of a saved fit: safetensors, with a JSON description in its header."""

import json
import os
import zlib
from contextlib import suppress
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from inference.files import TensorFormat, replacing
from inference.program import ModelError
from inference.variational.descriptions import describe, rebuild
from inference.variational.parameters import Parameters

FORMAT = TensorFormat("pyro-models fit", 1, "fit.save")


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
                name: describe(parameters.constraints[name], key_of)
                for name in parameters.unconstrained
            },
            "modules": {name: key_of(value) for name, value in state.items()},
            "series": {name: key_of(value) for name, value in series.items()},
            "notes": notes,
        }
        if training is not None:
            description["training"] = describe(training, key_of)
        tensors = {
            key: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            for tensor, key in keys.items()
        }
    text = json.dumps(description)
    header = FORMAT.header(fit=text, checksum=_checksum(text, tensors))
    with replacing(path) as draft:
        save_file(tensors, draft, metadata=header)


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
    header, mapped = FORMAT.read(path, "pt")
    tensors = {key: tensor.clone() for key, tensor in mapped.items()}  # the file may be replaced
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
                f"has {tuple(tensor.shape)}. Build them with the sizes and priors that were used "
                "for the fit."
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
