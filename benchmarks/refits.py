"""Resident memory over many refits in one process, each on new data of a new size."""

import argparse
import warnings
from collections.abc import Callable

import psutil
import torch
from pyro.infer.autoguide import AutoNormal

import inference
from benchmarks import processes
from benchmarks.entry_points.models import tanh_network
from benchmarks.entry_points.networks import chain
from benchmarks.entry_points.programs import model, simulate
from benchmarks.tables import row
from pyro_models import BayesianNeuralNetwork, DeepExponentialFamily, VariationalAutoencoder, layers

QUIET = {"progress": False}
ROWS = 1000


def nuts(rows: int) -> None:
    data = simulate(rows, 10)
    post = inference.sample(model, *data, draws=200, warmup=200, chains=2, **QUIET)
    inference.predict(model, post, *data[:3])


def compiled_fit(rows: int) -> None:
    fit = inference.fit(model, AutoNormal(model), *simulate(rows, 10), steps=2000, **QUIET)
    assert fit.backend == "native"
    fit.sample()


def autoencoder(rows: int) -> None:
    VariationalAutoencoder(100, [100], 10).fit(torch.rand(rows, 100).round(), steps=20, **QUIET)


def topic_model(rows: int) -> None:
    counts = torch.poisson(torch.full((rows, 200), 0.1))
    DeepExponentialFamily(200, [10, 5]).fit(counts, steps=20, **QUIET)


def neural_network(rows: int) -> None:
    x = torch.randn(rows, 10)
    bnn = BayesianNeuralNetwork(layers.bayesianize(tanh_network(10, 50, 1)))
    bnn.fit(x, x[:, 0], steps=20, **QUIET)
    bnn.predict(x, draws=20)


def bayesian_network(rows: int) -> None:
    network = chain(5)
    network.fit(network.sample(rows)).network.query(evidence={"v5": "a"})


JOBS: dict[str, Callable[[int], None]] = {
    "`sample` and `predict`": nuts,
    "`fit`, compiled, and `fit.sample`": compiled_fit,
    "VAE": autoencoder,
    "Deep exponential family": topic_model,
    "Bayesian neural network": neural_network,
    "Bayesian network": bayesian_network,
}


def measure(_: str, job: str, marks: list[int]) -> list[float]:
    """Megabytes after each of the numbers of refits in ``marks``."""
    warnings.simplefilter("ignore")  # the runs are too short to converge
    torch.manual_seed(0)
    resident = []
    for refit in range(1, marks[-1] + 1):
        JOBS[job](ROWS + refit)
        if refit in marks:
            resident.append(psutil.Process().memory_info().rss / 1e6)
    return resident


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--refits", type=int, default=200)
    processes.add_peers_option(parser)
    options = parser.parse_args()
    marks = [options.refits // 10, options.refits // 2, options.refits]
    print(row("Megabytes after", *(f"{mark} refits" for mark in marks)))
    print(row("---", *["---:"] * len(marks)))
    log = processes.OUTPUT / "refits.log"
    for job in JOBS:
        sizes = processes.measure_apart(__spec__.name, "ours", [job, marks], options.peers, log)
        print(row(job, *(f"{size:.0f}" for size in sizes)), flush=True)


if __name__ == "__main__":
    main()
