"""Stored files: written so that a crash loses nothing, and read only in a known format."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open


def check_writable(path: str | os.PathLike) -> None:
    """Fail before a long run, not after it."""
    path = Path(path)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"Cannot write the checkpoint {path}: give a file in a writable folder.")


@contextmanager
def replacing(path: str | os.PathLike) -> Iterator[Path]:
    """Yields a path beside ``path`` to write to, and then moves that file into place."""
    path = Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: create the folder {path.parent} first.")
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        os.replace(draft, path)


@dataclass(frozen=True)
class TensorFormat:
    """A kind of safetensors file. ``writer`` names the call that writes it, for messages."""

    name: str
    version: int
    writer: str

    def header(self, **fields: str) -> dict[str, str]:
        return {"format": self.name, "version": str(self.version), **fields}

    def read(
        self, path: str | os.PathLike, framework: str
    ) -> tuple[dict[str, str], dict[str, Any]]:
        """The header and the tensors. Refuses a damaged, foreign or newer file."""
        if os.path.isdir(path):
            raise IsADirectoryError(f"{path} is a folder. Give the file that {self.writer} wrote.")
        try:
            with safe_open(os.fspath(path), framework=framework) as file:
                header = file.metadata() or {}
                if header.get("format") != self.name:
                    raise ValueError(f"{path} holds tensors, but was not written by {self.writer}.")
                if header.get("version") != str(self.version):
                    raise ValueError(
                        f"{path} has format version {header.get('version')}, and this release "
                        f"reads version {self.version}. Upgrade pyro-models."
                    )
                names = file.keys()
                return header, {name: file.get_tensor(name) for name in names}
        except SafetensorError as error:
            raise ValueError(
                f"{path} is damaged or was not written by {self.writer}: {error}"
            ) from error
