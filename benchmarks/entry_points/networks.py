"""Sampling, learning and writing the alarm network, and most probable states of a chain."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.datasets import DIRECTORY
from benchmarks.entry_points.case import Case
from benchmarks.entry_points.sizes import EVIDENCE, network_cases
from pyro_models import BayesianNetwork


def alarm() -> BayesianNetwork:
    return BayesianNetwork.read(DIRECTORY / "bif" / "alarm.bif.gz")


def chain(scale: int) -> BayesianNetwork:
    """Each variable has three states, and the two before it as parents."""
    network, rng = BayesianNetwork(), np.random.default_rng(0)
    for index in range(10 * scale):
        parents = [f"v{parent}" for parent in range(max(index - 2, 0), index)]
        table = rng.dirichlet(np.ones(3), (3,) * len(parents))
        network.add(f"v{index}", ["a", "b", "c"], table, parents)
    return network


def export(folder: Path, scale: int) -> None:
    """Write the same jobs for the peers."""
    alarm().write(folder / "alarm.bif")
    alarm().sample(network_cases(scale), seed=0).to_csv(folder / f"cases{scale}.csv", index=False)
    chain(scale).write(folder / f"chain{scale}.bif")


def bayesian_network(scale: int) -> Iterator[Case]:
    network, count = alarm(), network_cases(scale)
    cases, size = network.sample(count, seed=0), f"{count:,} cases"
    yield Case("network.sample", size, partial(network.sample, count))
    weigh = partial(network.likelihood_weighting, evidence=EVIDENCE, draws=count)
    yield Case("network.likelihood_weighting", size, weigh)
    yield Case("network.fit", size, lambda: network.fit(cases).network)
    long = chain(scale)
    size = f"{len(long):,} variables"
    yield Case("network.most_probable", size, partial(long.most_probable, {"v5": "a"}))
    with tempfile.TemporaryDirectory() as folder:
        yield Case("network.write", size, partial(long.write, Path(folder, "chain.bif")))


GROUPS = (bayesian_network,)
