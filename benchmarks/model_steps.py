"""Time of a training step of the VAE and the DEF, beside Pyro's SVI and a plain torch loop.

The peers use only torch's and Pyro's own layers and distributions, with their default settings.
"""

import argparse
import time
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from benchmarks import datasets
from pyro_models import DeepExponentialFamily, VariationalAutoencoder

BATCH_SIZE, UNITS, WARM_UP = 128, [100, 30, 15], 3
# Takes that many steps, and calls its second argument after each.
Run = Callable[[int, Callable], object]


def perceptron(*sizes: int) -> nn.Module:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def loop(step: Callable[[], object]) -> Run:
    def run(steps: int, after_step: Callable) -> None:
        for _ in range(steps):
            step()
            after_step(None)

    return run


def through_fit(model, data) -> Run:
    return lambda steps, after: model.fit(data, steps=steps, callbacks=[after], progress=False)


def stock_svi(model: Callable, guide: Callable, batch: Callable[[], Tensor], lr: float) -> Run:
    optimizer, objective = pyro.optim.Adam({"lr": lr}), pyro.infer.TraceMeanField_ELBO()
    svi = pyro.infer.SVI(model, guide, optimizer, objective)
    return loop(lambda: svi.step(batch()))


def pyro_vae(batch: Callable[[], Tensor]) -> Run:
    encoder, decoder = perceptron(784, 200, 200, 100), perceptron(50, 200, 200, 784)

    def model(x):
        pyro.module("decoder", decoder)
        with pyro.plate("data", len(x)):
            z = pyro.sample("z", dist.Normal(torch.zeros(50), 1.0).to_event(1))
            pyro.sample("x", dist.Bernoulli(logits=decoder(z)).to_event(1), obs=x)

    def guide(x):
        pyro.module("encoder", encoder)
        mean, log_variance = encoder(x).chunk(2, -1)
        with pyro.plate("data", len(x)):
            pyro.sample("z", dist.Normal(mean, (log_variance / 2).exp()).to_event(1))

    return stock_svi(model, guide, batch, 1e-3)


def torch_vae(batch: Callable[[], Tensor]) -> Run:
    encoder, decoder = perceptron(784, 200, 200, 100), perceptron(50, 200, 200, 784)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])

    def step():
        x = batch()
        mean, log_variance = encoder(x).chunk(2, -1)
        logits = decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        divergence = -0.5 * (1 + log_variance - mean**2 - log_variance.exp()).sum()
        optimizer.zero_grad()
        (binary_cross_entropy_with_logits(logits, x, reduction="sum") + divergence).backward()
        optimizer.step()

    return loop(step)


def vae_runs() -> dict[str, Run]:
    images = datasets.mnist("train").bernoulli()
    ours, lent = (VariationalAutoencoder(784, [200, 200], 50) for _ in range(2))

    def batch():
        return images[torch.randint(len(images), [BATCH_SIZE])]

    return {
        "inference.fit": through_fit(ours, images),
        "Pyro's SVI": pyro_vae(batch),
        "plain torch loop": torch_vae(batch),
        "our model under Pyro's SVI": stock_svi(lent.model, lent.guide, batch, 1e-3),
    }


def pyro_def(counts: Tensor) -> Run:
    shapes = [(size, below) for below, size in pairwise([counts.shape[1], *UNITS])]

    def model(x):
        w = [
            pyro.sample(f"w{layer}", dist.Gamma(0.1, 0.3).expand(shape).to_event(2))
            for layer, shape in enumerate(shapes)
        ]
        with pyro.plate("data", len(x)):
            z = pyro.sample("z2", dist.Gamma(0.1, 0.1).expand(UNITS[-1:]).to_event(1))
            for layer in (1, 0):
                z = pyro.sample(f"z{layer}", dist.Gamma(0.1, 0.1 / (z @ w[layer + 1])).to_event(1))
            pyro.sample("x", dist.Poisson(z @ w[0]).to_event(1), obs=x)

    def factor(name, shape, event_dim):
        concentration = softplus(pyro.param(f"{name}.shape", lambda: 0.5 + torch.randn(shape) / 10))
        mean = softplus(pyro.param(f"{name}.mean", lambda: torch.randn(shape) / 10))
        pyro.sample(name, dist.Gamma(concentration, concentration / mean).to_event(event_dim))

    def guide(x):
        for layer, shape in enumerate(shapes):
            factor(f"w{layer}", shape, 2)
        with pyro.plate("data", len(x)):
            for layer in (2, 1, 0):
                factor(f"z{layer}", (len(x), UNITS[layer]), 1)

    return stock_svi(model, guide, lambda: counts, 0.05)


def def_runs() -> dict[str, Run]:
    counts = datasets.wikipedia()
    return {
        "inference.fit": through_fit(DeepExponentialFamily(counts.shape[1], UNITS), counts),
        "Pyro's SVI": pyro_def(torch.tensor(counts.toarray()).float()),
    }


def step_times(run: Run, steps: int) -> np.ndarray:
    """The CPU and wall milliseconds of each step after the first few, shape ``(steps, 2)``."""
    stamps = []
    run(steps + WARM_UP, lambda _: stamps.append((time.process_time(), time.perf_counter())))
    return 1e3 * np.diff(stamps[WARM_UP - 1 :], axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["vae", "def"])
    parser.add_argument("--rounds", type=int, default=3, help="turns that each engine takes")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    runs, steps = (vae_runs(), 200) if options.model == "vae" else (def_runs(), 10)
    rounds = [[step_times(run, steps) for run in runs.values()] for _ in range(options.rounds)]
    means = np.mean(rounds, axis=(0, 2))
    print("| Engine | CPU ms a step | Wall ms a step | CPU against ours |\n" + "| --- " * 4 + "|")
    for name, (cpu, wall) in zip(runs, means, strict=True):
        print(f"| {name} | {cpu:.2f} | {wall:.2f} | {cpu / means[0, 0]:.2f} |")


if __name__ == "__main__":
    main()
