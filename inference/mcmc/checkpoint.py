"""The file format of a saved run: safetensors, with a JSON description in its header."""

import dataclasses
import json
import os
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from inference.files import TensorFormat, replacing
from inference.mcmc.layout import METRIC_NAMES, RANDOM_WORDS, STATISTIC_COUNT
from inference.mcmc.state import ChainState, Metric, Run, Settings

FORMAT = TensorFormat("pyro-models run", 1, "inference.sample(checkpoint=...)")


class Checkpoint(NamedTuple):
    runs: list[Run]
    settings: Settings
    seed: int
    sites: list[list]  # [name, shape] of each sampled site, in the order of a position
    points: np.ndarray  # where the compiled code is recorded and checked
    probes: np.ndarray  # the log density at each chain's position, to recognise model and data
    sampling_time: float


def write_checkpoint(path: str | os.PathLike, checkpoint: Checkpoint) -> None:
    """Write the file beside `path` and then move it there, so a failure loses nothing."""
    arrays, chains = {"points": checkpoint.points, "probes": checkpoint.probes}, []
    for index, (state, draws, statistics) in enumerate(checkpoint.runs):
        fields = {"draws": draws, "statistics": statistics, **state._asdict()}
        fields |= fields.pop("metric")._asdict()
        chains.append({k: v for k, v in fields.items() if not isinstance(v, np.ndarray)})
        arrays |= {f"{index}.{k}": v for k, v in fields.items() if isinstance(v, np.ndarray)}
    description = {
        "chains": chains,
        "settings": dataclasses.asdict(checkpoint.settings),
        "seed": checkpoint.seed,
        "sites": checkpoint.sites,
        "sampling_time": checkpoint.sampling_time,
    }
    text = json.dumps(description, default=lambda number: number.item())
    with replacing(path) as draft:
        save_file(arrays, draft, metadata=FORMAT.header(run=text))


def _run_from(fields: dict) -> Run:
    metric = Metric(*(fields[name] for name in Metric._fields))
    state = ChainState(*({**fields, "metric": metric}[name] for name in ChainState._fields))
    run = Run(state, fields["draws"], fields["statistics"])
    # Native code trusts these sizes.
    size, rank, count = len(state.position), len(metric.weights), len(run.draws)
    expected = [
        (state.position, (size,)),
        (state.random, (len(RANDOM_WORDS),)),
        (metric.scale, (size,)),
        (metric.basis, (size if metric.kind == "dense" else rank, size)),
        (run.draws, (count, size)),
        (run.statistics, (count, STATISTIC_COUNT)),
    ]
    if (
        any(array.shape != shape for array, shape in expected)
        or metric.kind not in METRIC_NAMES
        or state.iteration < 0
    ):
        raise TypeError("its arrays do not fit together")
    return run


def read_checkpoint(path: str | os.PathLike) -> Checkpoint:
    header, arrays = FORMAT.read(path, "numpy")
    try:
        description = json.loads(header["run"])
        chains = description["chains"]
        points, probes = arrays.pop("points"), arrays.pop("probes")
        for key, array in arrays.items():
            index, name = key.split(".")
            chains[int(index)][name] = array
        return Checkpoint(
            runs=[_run_from(fields) for fields in chains],
            settings=Settings(**description["settings"]),
            seed=description["seed"],
            sites=description["sites"],
            points=points,
            probes=probes,
            sampling_time=description["sampling_time"],
        )
    except (json.JSONDecodeError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is damaged or is not a saved run: {error}") from error
