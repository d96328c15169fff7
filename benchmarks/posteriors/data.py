"""Read the posteriors' data and prepare it once, so that every engine sees the same numbers.

The data is from posteriordb (Magnusson, Torgander, Bürkner, Zhang, Carpenter and Vehtari;
BSD 3-Clause). Set ``POSTERIORS_DIR`` to read it from another folder.
"""

import gzip
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]

ROOT = Path(__file__).resolve().parents[2]
DIRECTORY = Path(os.environ.get("POSTERIORS_DIR", ROOT.parent / "shared" / "posteriors"))


def _floats(data: Arrays, *names: str) -> Arrays:
    return {name: data[name].astype(float) for name in names}


def _centred(values: np.ndarray) -> np.ndarray:
    return values - values.mean(axis=0)


def _diamonds(data: Arrays) -> Arrays:
    return {"x": _centred(data["X"][:, 1:]), "y": data["Y"]}


def _ar_k(data: Arrays) -> Arrays:
    y, order = data["y"], int(data["K"])
    lagged = np.stack([y[order - lag : -lag] for lag in range(1, order + 1)], axis=1)
    return {"lagged": lagged, "y": y[order:]}


def _radon(data: Arrays) -> Arrays:
    return {
        "county": data["county_idx"] - 1,
        "floor": data["floor_measure"].astype(float),
        "y": data["log_radon"],
    }


def _wells(data: Arrays) -> Arrays:
    distance, arsenic = _centred(data["dist"]) / 100, _centred(data["arsenic"])
    return {"x": np.stack([distance, arsenic, distance * arsenic], axis=1), "y": data["switched"]}


_PREPARE: dict[str, Callable[[Arrays], Arrays]] = {
    "eight_schools": lambda data: _floats(data, "sigma", "y"),
    "diamonds": _diamonds,
    "gauss_mix": lambda data: _floats(data, "y"),
    "garch": lambda data: _floats(data, "sigma1", "y"),
    "ar_k": _ar_k,
    "gp_poisson": lambda data: {"x": data["x"].astype(float), "y": data["k"]},
    "hmm": lambda data: _floats(data, "y"),
    "radon": _radon,
    "wells": _wells,
    "irt": lambda data: {"y": data["y"]},
}
NAMES = tuple(_PREPARE)


def available() -> bool:
    """Whether the folder of posteriors is present."""
    return DIRECTORY.is_dir()


def read_file(name: str) -> dict[str, Any]:
    """One posterior's file as stored: ``data`` and, for some, ``reference``."""
    if not available():
        raise FileNotFoundError(f"No posteriors in {DIRECTORY}; set POSTERIORS_DIR to their folder")
    with gzip.open(DIRECTORY / f"{name}.json.gz") as file:
        return json.load(file)


def load_inputs(name: str) -> Arrays:
    """The model's arguments by name, in order. Indices start at 0; ``y`` is the outcome."""
    data = {key: np.asarray(value) for key, value in read_file(name)["data"].items()}
    return _PREPARE[name](data)
