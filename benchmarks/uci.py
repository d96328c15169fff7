"""Mean test log-likelihood on the UCI regression splits of Hernández-Lobato and Adams (2015).

    python -m benchmarks.uci [sets ...] [--splits 20]

On each split, a network and a Gaussian process are fitted to nine tenths of the training rows. The
one that scores better on the last tenth is given all the training rows, and only then sees the test
rows. Every set has the same settings. Each split's result is stored, so a run can go on later.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import torch
from gpytorch import constraints, kernels, priors
from torch import Tensor, nn

from benchmarks.nuts import store
from pyro_models import BayesianNeuralNetwork, layers

ROOT = Path(__file__).parents[1]
DIRECTORY = Path(os.environ.get("UCI_DIR", ROOT.parent / "shared" / "data" / "uci"))
SPLITS = 20
# Published for the same splits: tuned MC dropout, and a deep Gaussian process.
MC_DROPOUT = {
    "yacht": -1.25,
    "energy": -1.21,
    "concrete": -2.93,
    "wine": -0.93,
    "kin8nm": 1.14,
    "power": -2.80,
}
DEEP_GP = {"yacht": -0.46, "energy": -0.72}
HYPERPARAMETER_ROWS = 1000


class Network:
    """One hidden layer of 50 units, with noise that depends on the input."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.learn(x, y)

    def learn(self, x: Tensor, y: Tensor) -> None:
        net = nn.Sequential(
            layers.LinearLocalReparameterization(x.shape[1], 50),
            nn.ReLU(),
            layers.LinearLocalReparameterization(50, 2, weight_prior=layers.NormalPrior(scale=0.5)),
        )
        self.model = BayesianNeuralNetwork(net, "heteroscedastic")
        options = {"batch_size": min(256, len(x)), "progress": False}
        annealing = layers.KLAnnealing(net, steps=1000)
        self.model.fit(x, y, steps=1500, lr=0.02, callbacks=annealing, **options)
        self.model.fit(x, y, steps=500, **options)  # settles at the default, falling rate

    def score(self, x: Tensor, y: Tensor) -> Tensor:
        return self.model.log_predictive(x, y, draws=200)


class Process:
    """An exact Gaussian process: a smooth trend plus a rough, short-range Matérn term."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x_loc, self.x_scale = x.mean(0), x.std(0)
        self.y_loc, self.y_scale = y.mean(), y.std()
        width = x.shape[1]
        smooth = scaled(kernels.RBFKernel, width, lengthscale=3.0, variance=1.0)
        rough = scaled(kernels.MaternKernel, width, lengthscale=1.0, variance=0.05, nu=1.5)
        self.model = layers.GaussianProcess(width, kernel=smooth + rough, noise=0.05).double()
        # Rows that were recorded twice would drive the noise to zero.
        rows = np.sort(np.unique(np.column_stack([x, y]), axis=0, return_index=True)[1])
        rows = rows[:HYPERPARAMETER_ROWS]
        self.model.fit(*self.standardized(x[rows], y[rows]), steps=40)
        self.learn(x, y)

    def standardized(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return (x - self.x_loc) / self.x_scale, (y - self.y_loc) / self.y_scale

    def learn(self, x: Tensor, y: Tensor) -> None:
        self.model.condition(*self.standardized(x, y))

    @torch.no_grad()
    def score(self, x: Tensor, y: Tensor) -> Tensor:
        x, y = self.standardized(x, y)
        return self.model.predict(x, noise=True).log_prob(y[:, None])[:, 0] - self.y_scale.log()


def scaled(family: type, width: int, lengthscale: float, variance: float, **options):
    """A kernel with one lengthscale an input, under a wide prior around its start."""

    def positive():
        return constraints.Positive(transform=torch.exp, inv_transform=torch.log)

    shape = family(
        ard_num_dims=width,
        lengthscale_constraint=positive(),
        lengthscale_prior=priors.LogNormalPrior(float(np.log(lengthscale)), 3.0),
        **options,
    )
    kernel = kernels.ScaleKernel(shape, outputscale_constraint=positive())
    shape.lengthscale, kernel.outputscale = lengthscale, variance
    return kernel


def read_split(name: str, split: int) -> tuple[Tensor, Tensor, np.ndarray, np.ndarray]:
    """All inputs and targets, the training rows in a random order, and the test rows."""
    with np.load(DIRECTORY / f"{name}.npz") as data:
        training = np.random.default_rng(split).permutation(data["train_idx"][split])
        return torch.tensor(data["X"]), torch.tensor(data["y"]), training, data["test_idx"][split]


def run_split(name: str, split: int) -> store.Result:
    x, y, training, test = read_split(name, split)
    held_out, fitted = np.split(training, [len(training) // 10])
    started = time.process_time()
    torch.manual_seed(split)
    models = {"network": Network(x[fitted], y[fitted]), "gp": Process(x[fitted], y[fitted])}
    validation = {
        label: model.score(x[held_out], y[held_out]).mean().item()
        for label, model in models.items()
    }
    chosen = max(validation, key=validation.__getitem__)
    models[chosen].learn(x[training], y[training])
    scores = models[chosen].score(x[test], y[test])
    seen = set(map(tuple, x[training].tolist()))
    is_new = torch.tensor([tuple(row) not in seen for row in x[test].tolist()])
    return {
        "validation": validation,
        "chosen": chosen,
        "test": scores.mean().item(),
        "test_new_inputs": scores[is_new].mean().item(),
        "cpu_seconds": time.process_time() - started,
    }


def table_row(name: str, results: list[store.Result]) -> str:
    def mean(key: str) -> str:
        values = np.array([result[key] for result in results])
        error = f" ± {values.std(ddof=1) / len(values) ** 0.5:.2f}" if len(values) > 1 else ""
        return f"{values.mean():.2f}{error}"

    cells = [
        name,
        len(results),
        mean("test"),
        mean("test_new_inputs"),
        f"{MC_DROPOUT[name]:.2f}",
        DEEP_GP.get(name, ""),
        sum(result["chosen"] == "gp" for result in results),
        f"{np.mean([result['cpu_seconds'] for result in results]):.0f}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sets", nargs="*", help=f"of {', '.join(MC_DROPOUT)} (default: all)")
    parser.add_argument("--splits", type=int, default=SPLITS, choices=range(1, SPLITS + 1))
    parser.add_argument("--output", type=Path, default=ROOT / "output" / "uci")
    options = parser.parse_args()
    names = options.sets or list(MC_DROPOUT)
    for name in names:
        if name not in MC_DROPOUT:
            parser.error(f"{name!r} is not one of {', '.join(MC_DROPOUT)}.")
        if not (DIRECTORY / f"{name}.npz").exists():
            parser.error(f"{DIRECTORY} has no {name}.npz. Set UCI_DIR to the folder of the splits.")

    print(
        "| Set | Splits | Test log-likelihood | On inputs not in training | MC dropout | Deep GP "
        "| GP chosen | CPU seconds a split |\n" + "| --- " * 8 + "|"
    )
    for name in names:
        results = []
        for split in range(options.splits):
            result = store.load(options.output, name, str(split))
            if result is None:
                result = run_split(name, split)
                store.save(options.output, name, str(split), result)
            results.append(result)
        print(table_row(name, results), flush=True)


if __name__ == "__main__":
    main()
