"""Results on disk, one file for each engine and model, so that a benchmark can go on later."""

import json
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1

Result = dict[str, Any]


def save(folder: Path, engine: str, model: str, result: Result) -> None:
    path = folder / engine / f"{model}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps({"format": FORMAT_VERSION, **result}, indent=1))
    partial.replace(path)


def load(folder: Path, engine: str, model: str) -> Result | None:
    """The stored result, or None if there is none in today's format."""
    path = folder / engine / f"{model}.json"
    if not path.exists():
        return None
    result = json.loads(path.read_text())
    return result if result["format"] == FORMAT_VERSION else None
