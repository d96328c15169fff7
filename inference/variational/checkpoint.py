"""Saving a run as it goes. A checkpoint is a saved fit that also holds the state of training."""

import glob
import math
import os
import shutil
import time
import warnings
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from inference.files import check_writable
from inference.program import ModelError
from inference.variational.descriptions import rebuild
from inference.variational.fitted import Fit, write_with_state
from inference.variational.guides import messenger_guides
from inference.variational.storage import overwrite_parameters, read_fit

SECONDS_BETWEEN_SAVES = 5.0
MOST_TIME_SAVING = 0.05  # as a share of the run


def _remove_drafts(path: Path) -> None:
    """A process that is killed while it saves leaves the folder in which it was writing."""
    for folder in path.parent.glob(f".{glob.escape(path.name)}.{'[a-z0-9_]' * 8}/"):
        names = [file.name for file in folder.glob("*")]
        if all(name == path.name or name.startswith(".tmp") for name in names):
            shutil.rmtree(folder, ignore_errors=True)


class Checkpoint:
    """The file at ``path``. Only a ``writer`` saves."""

    def __init__(self, path: str | os.PathLike, writer: bool) -> None:
        check_writable(path)
        self.path = Path(path)
        self._settings: dict[str, Any] = {}
        self._next_save = -math.inf if writer else math.inf
        if writer:
            _remove_drafts(self.path)
        self._saved = read_fit(path) if self.path.exists() else None
        if self._saved and "training" not in self._saved[0]:
            raise ValueError(f"{path} is a saved fit, not a checkpoint. Choose another path.")

    def require(self, settings: dict[str, Any]) -> None:
        """Add to the run's settings, and refuse a file that was written under others."""
        self._settings = {**self._settings, **settings}
        if self._saved:
            description, tensors = self._saved
            for name, value in rebuild(description["training"], tensors)["settings"].items():
                if settings.get(name, value) != value:
                    raise self.refusal(f"its {name} differs")

    def refusal(self, reason: str) -> ModelError:
        return ModelError(
            f"The checkpoint {self.path} belongs to another run: {reason}. Repeat the call that "
            "wrote it, or choose another path to start afresh."
        )

    @property
    def exists(self) -> bool:
        return self._saved is not None

    @property
    def automatic_plan(self) -> dict[str, list[str]] | None:
        return self._saved[0]["notes"]["automatic_guide"] if self._saved else None

    def restore(self, fit: Fit) -> dict[str, Any]:
        """Put the saved parameters and losses into ``fit``, and give the state of training."""
        assert self._saved is not None
        (description, tensors), self._saved = self._saved, None
        pair = fit._pair
        maps_supports = pair.autoguides or messenger_guides(pair.given_guide)
        if maps_supports and pair.true_supports and not description["notes"].get("true_supports"):
            raise ModelError(
                f"The guide in the checkpoint {self.path} was not confined to the support of this "
                "model's VonMises or transformed priors. Choose another path to start afresh."
            )
        if misfit := overwrite_parameters(pair.parameters, description, tensors):
            raise self.refusal(f"it has no {misfit!r} of that shape")
        for name, key in description["series"].items():
            setattr(fit, name, tensors[key].numpy())
        fit.backend = description["notes"]["backend"]
        return rebuild(description["training"], tensors)

    def is_due(self, last: bool) -> bool:
        return time.monotonic() >= self._next_save or (last and self._next_save < math.inf)

    def save(self, fit: Fit, state: dict[str, Any]) -> None:
        start = time.monotonic()
        try:
            write_with_state(fit, self.path, {**state, "settings": self._settings})
        except (OSError, SafetensorError) as error:
            # Raising would lose the run as well; the last checkpoint is still whole.
            warnings.warn(f"{self.path} was not updated: {error}", RuntimeWarning, stacklevel=2)
        end = time.monotonic()
        self._next_save = end + max(SECONDS_BETWEEN_SAVES, (end - start) / MOST_TIME_SAVING)
